"""Cache reuse and context shift: approximate, opt-in, and never seen by another sequence."""

from array import array
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.programs import ROW
from tests.engine.rig import LOOKING_BACK, PLAIN, ROOMY, Rig, cold, make_request, prompt
from warmslot.cache.shift.kv_shift import common_stretches
from warmslot.requests import ContextShift

HEAD, MIDDLE, END = [*prompt(0, 99), 50], [51, *prompt(1, 68), 52], [53, *prompt(2, 149)]
TIGHT = replace(ROOMY, context_tokens=256, pages=5)


def rows(rig, slot_id):
    """(token, shift) for each position."""
    length, pages, _ = rig.engine.regions()[slot_id]
    return list(ROW.iter_unpack(b"".join(rig.runner.read_rows(page, 64) for page in pages)))[:length]


def shifted(tokens, shift=0):
    return [(token, shift % 10_000) for token in tokens]


@pytest.mark.parametrize(
    ("old", "new", "shift"), [(HEAD + MIDDLE + END, HEAD + END, -70), (HEAD + END, HEAD + MIDDLE + END, 70)]
)
def test_reuse_survives_a_deletion_and_an_insertion_and_disturbs_no_sharer(rig, old, new, shift):
    rig.serve(make_request(old, 1))
    rig.begin(1, sharer := make_request([*old, 1], 100))
    rig.step(3)
    last = rig.serve(make_request([*new, 54], 1, cache_reuse=32))
    assert last.is_approximate and last.cached_tokens == 250
    assert rows(rig, 0) == shifted(new[:-150]) + shifted(END, shift) + shifted([54])
    assert rig.result(sharer) == cold(sharer)
    exact = make_request([*new, 54])
    assert rig.serve(exact, 2).cached_tokens == len(new) - 150 and rig.result(exact) == cold(exact)


@pytest.mark.parametrize("cache_reuse", [0, 32])
def test_shifted_kv_serves_the_next_turn_only_if_that_asks_for_it(rig, cache_reuse):
    rig.serve(make_request(HEAD + MIDDLE + END, 1))
    rig.serve(make_request([*HEAD, *END, 54], 1, cache_reuse=32))
    last = rig.serve(turn := make_request([*HEAD, *END, 54, 55], cache_reuse=cache_reuse))
    assert (last.cached_tokens, last.is_approximate) == ((251, True) if cache_reuse else (100, False))
    assert (rig.result(turn) == cold(turn)) == (not cache_reuse)


def test_shifted_kv_can_be_shifted_again(rig):
    rig.serve(make_request(HEAD + MIDDLE + END, 1))
    rig.serve(make_request([*HEAD, *END, 54], 1, cache_reuse=32))
    assert rig.serve(make_request([*HEAD[:30], *END, 55], 1, cache_reuse=32)).cached_tokens == 180
    assert rows(rig, 0)[30:180] == shifted(END, -140)


def test_a_run_shorter_than_asked_is_computed(rig):
    rig.serve(make_request(HEAD + MIDDLE + END, 1))
    last = rig.serve(edited := make_request([*HEAD, *END, 54], cache_reuse=151))
    assert not last.is_approximate and rig.result(edited) == cold(edited)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 2), max_size=60), st.lists(st.integers(0, 2), max_size=60), st.integers(1, 7))
def test_stretches_are_equal_long_enough_and_in_order(old, new, least):
    reached = 2
    for source, target, tokens in common_stretches(array("i", old), array("i", new), reached, least):
        assert tokens >= least and target >= reached
        assert old[source : source + tokens] == new[target : target + tokens]
        reached = target + tokens


@pytest.mark.parametrize(("keep", "discard"), [(0, 0), (10, 0), (64, 30), (100, 1000), (1000, 0)])
def test_a_context_shift_keeps_the_start_and_the_end(steps_in_flight, keep, discard):
    rig, shift = Rig(steps_in_flight, replace(TIGHT, pages=4)), ContextShift(keep, discard)
    last = rig.serve(long := make_request(prompt(0, 200), 400, context_shift=shift))
    assert (last.finish, last.is_truncated, len(rig.tokens(long))) == ("limit", True, 400)
    history, kept, held = long.prompt + rig.tokens(long)[:-1], min(keep, 252), shift.held_tokens(599, 256)
    assert rig.engine.regions()[0].cached_tokens == held
    assert last.is_approximate == (discard != 1000)
    if last.is_approximate:
        assert [token for token, _ in rows(rig, 0)] == history[:kept] + history[kept - held :]
    exact = make_request(history[:kept] + history[kept - held :][:3], 1)
    rig.serve(exact, 1)
    assert rig.result(exact) == cold(exact, 256)


@pytest.mark.parametrize("sampling", [PLAIN[1], LOOKING_BACK[0]])
@pytest.mark.parametrize("cache_prompt", [False, True])
def test_shifted_requests_are_preempted_with_unchanged_output(steps_in_flight, sampling, cache_prompt):
    fields = {"context_shift": ContextShift(70), "cache_prompt": cache_prompt}
    rig, requests = (
        Rig(steps_in_flight, TIGHT),
        [make_request(prompt(seed, 100), 400, sampling, **fields) for seed in range(3)],
    )
    rig.begin(0, requests[0], reads=False)
    rig.engine.acknowledge(requests[0].id, 100)
    rig.settle()
    assert rig.outputs[requests[0].id][-1].is_approximate
    rig.begin(1, requests[1])
    rig.begin(2, requests[2])
    rig.step(300)
    assert len(rig.engine.regions()[0].pages) < 2
    rig.engine.acknowledge(requests[0].id, 400)
    rig.settle()
    assert [rig.result(each) for each in requests] == [cold(each, 256) for each in requests]
