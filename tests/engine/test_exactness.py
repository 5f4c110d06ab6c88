"""On the real kernels, nothing that the engine does changes a bit of a request's tokens or logprobs."""

from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from tests.engine.rig import LOOKING_BACK, PLAIN, ROOMY, Rig, make_request, prompt
from tests.kernels.parts import random_model
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.models.architecture import build_ops, kv_shape

WEIGHTS = random_model("q8_0", window=90)
KV = kv_shape(WEIGHTS.spec)


@contextmanager
def real_rig(steps_in_flight, ram_bytes=0, vocabulary=None, **limits):
    capacity = replace(ROOMY, **limits)
    runner = CpuRunner(build_ops(WEIGHTS, hidden_states=True), KV, capacity, threads=1)
    rig = Rig(
        steps_in_flight, capacity, runner, WEIGHTS.spec.vocab_size, KV.token_bytes, vocabulary, ram_bytes=ram_bytes
    )
    with closing(rig.engine):
        yield rig


def cold(request):
    with real_rig(1, batch_tokens=512) as rig:
        return rig.run(request)[0]


@pytest.fixture(
    scope="module", params=PLAIN + LOOKING_BACK, ids=["greedy", "seeded", "penalties", "dry", "mirostat", "adaptive_p"]
)
def case(request):
    """Three requests, and what each draws alone. Their samplers differ, as they do in a real batch."""
    requests = [
        make_request(prompt(0, 100), 70, request.param),
        make_request(prompt(1, 7), 90),
        make_request(prompt(2, 63), 80, request.param),
    ]
    expected = [cold(each) for each in requests]
    assert all(len({logprob for _, logprob, *_ in result}) > 30 for result in expected)
    return requests, expected


@pytest.mark.parametrize("batch_tokens", [3, 17, 512])
def test_batched_and_chunked(steps_in_flight, case, batch_tokens):
    requests, expected = case
    with real_rig(steps_in_flight, batch_tokens=batch_tokens) as rig:
        assert rig.run(*requests) == expected


def test_preempted(steps_in_flight, case):
    requests, expected = case
    with real_rig(steps_in_flight, context_tokens=256, pages=4) as rig:
        assert rig.run(*requests) == expected
        assert rig.computed_tokens > sum(len(each.prompt) + each.max_tokens for each in requests)


def test_preempted_through_ram(steps_in_flight, case):
    requests, expected = case
    with real_rig(steps_in_flight, None, context_tokens=256, pages=4) as rig:
        assert rig.run(*requests) == expected
        assert rig.computed_tokens == sum(len(each.prompt) + each.max_tokens - 1 for each in requests)


def test_shared_while_it_is_computed(steps_in_flight, case):
    [first, *_], [expected, *_] = case
    same, branch = make_request(first.prompt, 70, first.sampling), make_request([*first.prompt[:90], 100, 101], 20)
    with real_rig(steps_in_flight) as rig:
        assert rig.run(first, same, branch) == [expected, expected, cold(branch)]
        assert [rig.outputs[each.id][-1].cached_tokens for each in (first, same, branch)] == [0, 99, 90]


def test_cached(steps_in_flight, case):
    [first, *_], [expected, *_] = case
    with real_rig(steps_in_flight) as rig:
        rig.run(first)
        next_turn = make_request(first.prompt + rig.tokens(first) + prompt(5, 9), 20, first.sampling)
        again = make_request(first.prompt, 70, first.sampling)
        edited = make_request([*first.prompt[:70], 100, 101], 20, first.sampling)
        for each, cached_tokens in (next_turn, 169), (again, 99), (edited, 70):
            assert rig.run(each) == [expected if each is again else cold(each)]
            assert rig.outputs[each.id][-1].cached_tokens == cached_tokens
