"""Limits, stop tokens, halts and lagging readers."""

from dataclasses import replace

import pytest

from tests.engine.rig import ROOMY, Rig, cold, make_request, prompt
from warmslot.engine.sequence import MAX_LEAD_TOKENS


@pytest.mark.parametrize("max_tokens", [0, 1, 2, 30])
def test_a_limit_is_met_with_no_step_past_it(rig, max_tokens):
    [result] = rig.run(limited := make_request(prompt(0), max_tokens))
    assert len(rig.tokens(limited)) == max_tokens
    assert [finish for *_, finish in result] == [None] * (max_tokens - 1) + ["limit"]
    assert rig.computed_tokens == rig.engine.regions()[0].cached_tokens == 40 + max(max_tokens - 1, 0)


@pytest.mark.parametrize(
    ("prompt_tokens", "max_tokens", "finish"),
    [(100, -1, "context"), (100, 29, "context"), (100, 28, "limit"), (127, -1, "context")],
)
def test_a_reply_ends_with_the_context(steps_in_flight, prompt_tokens, max_tokens, finish):
    rig = Rig(steps_in_flight, replace(ROOMY, context_tokens=128, pages=2))
    [result] = rig.run(make_request(prompt(0, prompt_tokens), max_tokens))
    assert len(result) == 128 - prompt_tokens and result[-1][-1] == finish
    assert rig.computed_tokens == 127


def test_a_step_past_a_stop_token_leaves_no_trace(rig):
    """The stop token is the first of a new page."""
    endless = next(
        each
        for each in (make_request(prompt(seed, 60), 6) for seed in range(100))
        if len({token for token, *_ in cold(each)}) == 6
    )
    reply = [token for token, *_ in cold(endless)][:5]
    [result] = rig.run(stopping := replace(endless, stop_tokens=frozenset(reply[-1:])))
    assert rig.tokens(stopping) == reply and result[-1][-1] == "eos"
    assert rig.computed_tokens == 63 + rig.runner.steps_in_flight
    assert rig.engine.regions()[0] == (64, (0,), 0) and rig.engine.pool.free_count == ROOMY.pages - 1

    follow_up = make_request([*stopping.prompt, *reply[:-1], (reply[-1] + 1) % 50, 7])
    assert rig.run(follow_up) == [cold(follow_up)]
    assert rig.outputs[follow_up.id][0].cached_tokens == 64


@pytest.mark.parametrize("steps", [0, 1, 3, 4, 9])
def test_a_halted_request_keeps_what_it_has_reported_and_no_more(rig, steps):
    halted = make_request(prompt(0, 100), 50)
    rig.begin(0, halted)
    for _ in range(steps):
        rig.step()
    last = rig.engine.halt(halted.id)
    assert last.finish == "halted" and rig.engine.halt(halted.id) is None and rig.step() == []
    assert rig.end(0, 1000) == halted.prompt[: last.read_tokens] + rig.tokens(halted)[:-1]
    again = make_request(halted.prompt, 50)
    assert rig.run(again) == [cold(again)]


def test_a_request_waits_for_a_lagging_reader_and_the_others_do_not(rig):
    lagging, other = make_request(prompt(0), 300), make_request(prompt(1), 300)
    rig.begin(0, lagging, reads=False)
    rig.begin(1, other)
    rig.settle()
    assert len(rig.tokens(lagging)) == MAX_LEAD_TOKENS and rig.result(other) == cold(other)
    rig.engine.acknowledge(lagging.id, 32)
    rig.settle()
    assert len(rig.tokens(lagging)) == MAX_LEAD_TOKENS + 32
    rig.engine.acknowledge(lagging.id, 300)
    rig.settle()
    assert rig.result(lagging) == cold(lagging)
