"""Speculation as a client sees it. Drafts depend on the clock, so each check of a count repeats a text many times."""

import pytest

from tests.http.wire import fresh_salt, stream
from tests.server import Server
from tests.tiny_models import write_tiny_model

pytestmark = pytest.mark.slow

LINE = "one, two, three. "
REPEATING = {"grammar": f'root ::= ("{LINE}"){{20}} "four" [a-z]{{20}}', "temperature": 0}
WITHOUT = {"speculative.n_max": 0}
MESSAGES = [{"role": "user", "content": "count"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A hybrid, whose replies have a short lead and a trail of checkpoints."""
    model = write_tiny_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5")
    with Server("-m", model, "-np", 2, "-t", 1, "-c", 2048, "--spec-type", "ngram-simple") as server:
        yield server


def test_a_stop_string_within_a_draft_ends_the_same_reply_and_it_can_be_continued(server):
    body = REPEATING | {"prompt": [5, 6, 7], "n_probs": 2, "return_tokens": True, "stop": [LINE * 9 + "one, t"]}
    salt = fresh_salt()
    plain, drafted = server.json("/completion", body | WITHOUT | fresh_salt()), server.json("/completion", body | salt)
    assert plain["stop_type"] == "word" and "draft_n" not in plain["timings"]
    assert 0 < drafted["timings"]["draft_n_accepted"] <= drafted["timings"]["draft_n"]
    for name in ("content", "tokens", "completion_probabilities", "tokens_predicted", "tokens_cached"):
        assert drafted[name] == plain[name]

    again = {"prompt": [5, 6, 7, *drafted["tokens"]], "n_predict": 8, "n_probs": 2, "seed": 1}
    warm, cold = server.json("/completion", again | salt), server.json("/completion", again | WITHOUT | fresh_salt())
    assert warm["completion_probabilities"] == cold["completion_probabilities"]
    assert warm["timings"]["prompt_n"] <= 9


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "count"}),
        ("/v1/chat/completions", {"messages": MESSAGES}),
        ("/v1/responses", {"input": "count"}),
        ("/v1/messages", {"messages": MESSAGES}),
    ],
)
def test_every_dialect_counts_its_drafts(server, path, body):
    body = body | {"max_tokens": 100, "logit_bias": [[100, 1000]]}
    timings = server.json(path, body)["timings"]
    assert 50 < timings["draft_n_accepted"] <= timings["draft_n"] < timings["predicted_n"] == 100
    assert "draft_n" not in server.json(path, body | WITHOUT)["timings"]


def test_a_stream_still_has_a_chunk_for_each_token(server):
    body = {"prompt": "count", "n_predict": 60, "logit_bias": [[100, 1000]], "timings_per_token": True}
    chunks = stream(server, "/completion", body | {"speculative.n_min": 5, "speculative.p_min": 0.9})
    assert [chunk["timings"]["predicted_n"] for chunk in chunks] == [*range(1, 61), 60]
    assert chunks[-1]["timings"]["draft_n_accepted"] > 30
    assert [slot["speculative"] for slot in server.json("/slots")] == [True, True]
