"""On real hybrid and window models, resuming from a checkpoint changes no bit of a request's tokens or logprobs."""

from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from tests.engine.rig import ROOMY, Rig, make_request, prompt, with_states
from tests.engine.test_embeddings import embedding, embedding_request
from tests.engine.test_guidance import LINES, PIECES, guided
from tests.structured.support import vocabulary_of
from tests.tiny_models import WITH_NEW_STATE, write_tiny_model
from warmslot.cache.checkpoints.store import CheckpointSettings
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.loading.model import open_model
from warmslot.models.architecture import build_ops, kv_shape
from warmslot.settings import Settings

STEP_TOKENS = 50
WINDOW = 24
PROMPT_TOKENS, REPLY_TOKENS = 215, 60


FAMILIES = ["mistral", "qwen3_5", "qwen3_next", "gpt_oss", "gemma3", "gemma4", "gemma4_moe", *WITH_NEW_STATE]


@pytest.fixture(scope="module", params=FAMILIES)
def weights(request, tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp(request.param), request.param)
    weights = open_model(Settings.of(model=str(folder))).weights
    assert kv_shape(weights.spec).window in (0, WINDOW)
    return weights


@contextmanager
def real_rig(weights, steps_in_flight, per_sequence=32, ram_bytes=0, vocabulary=None, copies=0, **limits):
    capacity, kv = with_states(replace(ROOMY, **limits)), kv_shape(weights.spec)
    if not kv.has_state:
        capacity = replace(capacity, states=0)
    if copies:
        capacity = replace(capacity, states=capacity.sequences * (1 + copies))
    runner = CpuRunner(build_ops(weights, hidden_states=True), kv, capacity, threads=1)
    cache = {"ram_bytes": ram_bytes, "checkpoints": CheckpointSettings(kv, per_sequence, STEP_TOKENS, 1 << 30)}
    rig = Rig(steps_in_flight, capacity, runner, weights.spec.vocab_size, kv.token_bytes, vocabulary, **cache)
    with closing(rig.engine):
        yield rig


@pytest.fixture(scope="module")
def cold(weights):
    """Alone, in one step, and with no copy taken."""
    with real_rig(weights, 1, per_sequence=0, batch_tokens=512) as rig:

        def run(each):
            rig.serve(again := replace(each, id=-1, cache_prompt=False))
            return rig.result(again), rig.outputs.pop(-1)

        yield run


def test_every_prefix_around_a_boundary_gives_the_cold_logprobs(weights, cold, steps_in_flight):
    """The ring, of three pages, wraps at 192. One slot has so few copies that most come back from RAM."""
    first = make_request(prompt(0, PROMPT_TOKENS), REPLY_TOKENS)
    end = PROMPT_TOKENS + REPLY_TOKENS - 1
    with real_rig(weights, steps_in_flight, per_sequence=1000, sequences=1, pages=400) as rig:
        rig.serve(first)
        whole = first.prompt + rig.tokens(first)
        taken = [each.position for each in rig.engine.checkpoints or () if each.is_lasting]
        has_state = kv_shape(weights.spec).has_state
        assert {50, 100, 150, 200, PROMPT_TOKENS - 1} < set(taken) or not has_state
        boundaries = {1, WINDOW, 2 * WINDOW, 64, 128, 192, 256, end, *taken, *(at + WINDOW for at in taken)}
        lengths = {at + offset for at in boundaries for offset in (-1, 0, 1)} & set(range(1, end + 2))
        for length in sorted(lengths, reverse=True):  # so that none finds the checkpoint of the one before
            for each in (make_request([*whole[:length], 300, 301], 3), make_request(whole[:length], 3)):
                cached_tokens = rig.serve(each).cached_tokens
                assert rig.result(each) == cold(each)[0], length
                nearest = max(at for at in [0, *taken] if at <= min(length, len(each.prompt) - 1))
                assert (nearest if has_state else length - 1) <= cached_tokens <= length
        assert not has_state or rig.engine.checkpoints.ram_bytes


@pytest.mark.parametrize("ram_bytes", [0, None])
def test_sharing_and_pausing(weights, cold, steps_in_flight, ram_bytes):
    system = prompt(0, 70)
    requests = [
        make_request([*system, 100, *prompt(1, 20)], 70),
        make_request([*system, 101], 90),
        make_request(prompt(2, 63), 80),
    ]
    with real_rig(weights, steps_in_flight, ram_bytes=ram_bytes, context_tokens=256, pages=4) as rig:
        assert rig.run(*requests) == [cold(each)[0] for each in requests]
        assert max(rig.outputs[each.id][-1].cached_tokens for each in requests) == 70


@pytest.mark.parametrize("copies", [1, 2])
def test_with_few_copies_every_chat_resumes_near_its_end(weights, cold, steps_in_flight, copies):
    firsts = [make_request(prompt(seed, 60 + seed), 20 + seed) for seed in range(3)]
    with real_rig(weights, steps_in_flight, copies=copies, sequences=3) as rig:
        assert rig.run(*firsts) == [cold(each)[0] for each in firsts]
        for first in firsts:
            again, following = make_request(first.prompt, 3), make_request([*first.prompt, *rig.tokens(first), 7], 3)
            assert rig.serve(following).cached_tokens >= len(following.prompt) - 10
            assert rig.serve(again).cached_tokens == len(first.prompt) - 1
            assert [rig.result(each) for each in (following, again)] == [cold(each)[0] for each in (following, again)]


def test_an_embedding_and_a_grammar_beside_a_chat(weights, cold, steps_in_flight):
    pieces = [b"%dy" % number for number in range(weights.spec.vocab_size - len(PIECES))]
    vocabulary = vocabulary_of(PIECES + pieces, range(4))
    document, chat, lines = (
        embedding_request(prompt(0, 150), "mean"),
        make_request(prompt(0, 150), 30),
        guided(f"/{LINES}/", prompt(1)),
    )
    with real_rig(weights, 1, per_sequence=0, vocabulary=vocabulary) as rig:
        (expected,) = rig.run(lines)
    with real_rig(weights, steps_in_flight, vocabulary=vocabulary) as rig:
        assert rig.run(document, chat, lines)[1:] == [cold(chat)[0], expected]
        assert embedding(rig.outputs[document.id]) == embedding(cold(document)[1])
        again = guided(f"/{LINES}/", prompt(1))
        assert (rig.serve(again).cached_tokens, rig.result(again)) == (39, expected)
