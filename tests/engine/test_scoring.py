"""Prompt logprobs on the real kernels: the bits of generation, whatever is cached and whatever shares the step."""

from dataclasses import replace

import numpy as np
import pytest

from tests.engine.rig import LOOKING_BACK, make_request, prompt
from tests.engine.test_checkpoints_exact import real_rig
from tests.models.reference import TOLERANCES, reference_logits
from tests.tiny_models import write_tiny_model
from warmslot.cache.scores import MAX_KEPT_TOP, score_type
from warmslot.loading.model import open_model
from warmslot.settings import Settings

QUESTION = prompt(0, 150)
CHOICES = [[*QUESTION, token, *prompt(token, 9)] for token in range(3)]


@pytest.fixture(scope="module", params=["llama", "qwen3_5", "gemma4"])
def folder(request, tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def weights(folder):
    return open_model(Settings.of(model=str(folder))).weights


def scoring(tokens, top=3, max_tokens=0, **fields):
    return make_request(tokens, max_tokens, prompt_logprobs=top, **fields)


def scores(rig, request):
    (data,) = [output.scores for output in rig.outputs[request.id] if output.scores]
    found = np.frombuffer(data, score_type(request.prompt_logprobs))
    assert len(found) == len(request.prompt)
    return found


def cold(weights, request):
    with real_rig(weights, 1, batch_tokens=512, scored_tokens=512) as rig:
        rig.run(request)
        return scores(rig, request).tobytes(), rig.result(request)


def test_they_are_those_of_transformers(folder, weights):
    found = np.frombuffer(cold(weights, scoring(QUESTION))[0], score_type(3))[1:]
    logits = reference_logits(folder, QUESTION)[:-1].astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    own = expected[np.arange(len(expected)), QUESTION[1:]]
    assert np.abs(found["logprob"] - own).max() < 10 * TOLERANCES["f32"] * logits.std()
    assert np.mean(found["top_tokens"][:, 0] == expected.argmax(1)) > 0.98


def test_they_are_the_bits_that_generating_reported(weights, steps_in_flight):
    with real_rig(weights, steps_in_flight) as rig:
        rig.serve(first := make_request(prompt(1, 30), 70, LOOKING_BACK[0]))
        rig.serve(again := scoring(first.prompt + rig.tokens(first)))
        found = scores(rig, again)[30:].tolist()
        reported = [(logprob, top) for _, logprob, top, _ in rig.result(first)]
        assert [(own, tuple(zip(tokens, top, strict=True))) for own, tokens, top in found] == reported


@pytest.mark.parametrize(("batch_tokens", "pages"), [(3, 24), (37, 24), (37, 4)])
def test_batched_chunked_and_preempted(weights, steps_in_flight, batch_tokens, pages):
    requests = [scoring(prompt(2, 130), 0, 6), scoring(prompt(3, 100), 30, 20, sampling=LOOKING_BACK[0]), scoring([7])]
    with real_rig(weights, steps_in_flight, batch_tokens=batch_tokens, context_tokens=256, pages=pages) as rig:
        rig.run(*requests)
        assert [(scores(rig, each).tobytes(), rig.result(each)) for each in requests] == [
            cold(weights, each) for each in requests
        ]


@pytest.mark.parametrize("is_at_once", [False, True])
def test_the_choices_of_a_question_compute_it_once(weights, steps_in_flight, is_at_once):
    requests = [scoring(tokens, max_tokens=1) for tokens in CHOICES]
    with real_rig(weights, steps_in_flight) as rig:
        rig.run(*requests) if is_at_once else [rig.serve(each) for each in requests]
        # One after the other, the second choice is what shows a model with state where the question ends.
        passes = 2 if rig.engine.checkpoints and not is_at_once else 1
        assert rig.computed_tokens <= passes * len(QUESTION) + 3 * 11
        for each in requests:
            assert (scores(rig, each).tobytes(), rig.result(each)) == cold(weights, each)


def test_pages_keep_scores_in_ram_and_serve_only_those_who_ask_for_no_more(tmp_path):
    weights = open_model(Settings.of(model=str(write_tiny_model(tmp_path)))).weights
    with real_rig(weights, 1, ram_bytes=None, context_tokens=256, pages=4) as rig:
        rig.serve(make_request(QUESTION))
        assert rig.serve(scoring(QUESTION, 2)).cached_tokens == 0
        rig.serve(make_request(prompt(5, 240)))
        for top, cached_tokens in (2, 149), (0, 149), (5, 0), (5, 149), (MAX_KEPT_TOP + 1, 0), (MAX_KEPT_TOP + 1, 0):
            rig.serve(make_request([1], 1))
            assert rig.serve(each := scoring(QUESTION, top)).cached_tokens == cached_tokens, top
            assert scores(rig, each).tobytes() == cold(weights, each)[0]
        assert rig.serve(scoring(QUESTION, 2, tenant=b"other")).cached_tokens == 0
        assert rig.serve(replace(scoring(QUESTION, 2), cache_prompt=False)).cached_tokens == 0


def test_a_cancelled_request_leaves_the_scores_of_its_full_pages(weights, steps_in_flight):
    with real_rig(weights, steps_in_flight) as rig:
        rig.begin(0, scoring(QUESTION))
        rig.step(12)
        rig.end(0)
        cached_tokens = rig.serve(again := scoring(QUESTION)).cached_tokens
        assert scores(rig, again).tobytes() == cold(weights, again)[0]
        assert cached_tokens == 63 or rig.engine.checkpoints
