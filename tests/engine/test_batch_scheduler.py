"""Who gets a step's tokens, and who gets the pages of a full pool."""

from dataclasses import replace

from tests.engine.rig import ROOMY, Rig, cold, make_request, prompt
from warmslot.engine.batch_scheduler import MAX_PASSED_OVER_STEPS
from warmslot.engine.step_budget import STEP_TARGET_S, StepBudget

TIGHT = replace(ROOMY, context_tokens=256, pages=4)


def test_a_long_prompt_holds_up_neither_a_reply_nor_a_short_prompt(rig):
    replying, long, short = make_request(prompt(0, 5), 100), make_request(prompt(1, 400)), make_request(prompt(2, 20))
    rig.begin(0, replying)
    rig.begin(1, long)
    rig.step(3)
    rig.begin(2, short)
    rig.step(rig.runner.steps_in_flight)
    assert len(rig.tokens(replying)) == 3 + rig.runner.steps_in_flight
    assert len(rig.tokens(short)) == 1 and not rig.tokens(long)
    assert max(sum(len(s.tokens) for s in batch) for batch in rig.runner.submitted) == ROOMY.batch_tokens


def test_a_stream_of_short_prompts_does_not_starve_a_long_one(rig):
    long, shorts = make_request(prompt(0, 320), 1), {}
    rig.begin(0, long)
    for _ in range(10 * (MAX_PASSED_OVER_STEPS + 1) + 2):
        for slot_id in 1, 2:
            if slot_id not in shorts or rig.tokens(shorts[slot_id]):
                shorts[slot_id] = make_request(prompt(slot_id, 64), 1)
                rig.begin(slot_id, shorts[slot_id])
        rig.step()
    assert rig.result(long) == cold(long)


def test_a_full_pool_takes_from_the_least_recently_used_slot_from_its_end(steps_in_flight):
    rig = Rig(steps_in_flight, TIGHT)
    for slot_id, length in (1, 100), (2, 100), (0, 40):
        rig.begin(slot_id, make_request(prompt(slot_id, length), 1))
        rig.settle()
    assert [region.cached_tokens for region in rig.engine.regions()] == [40, 64, 100]


def test_preemption_does_not_thrash(steps_in_flight):
    rig, requests = Rig(steps_in_flight, TIGHT), [make_request(prompt(seed), -1) for seed in range(3)]
    assert rig.run(*requests) == [cold(each, 256) for each in requests]
    assert 1 < rig.computed_tokens / (3 * 255) < 1.5


def test_a_reader_that_stalls_does_not_keep_the_pool(steps_in_flight):
    rig, stalled, other = (
        Rig(steps_in_flight, TIGHT),
        make_request(prompt(0, 100), -1),
        make_request(prompt(1, 200), 20),
    )
    rig.begin(0, stalled, reads=False)
    rig.step(10)
    rig.begin(1, other)
    rig.settle()
    assert rig.result(other) == cold(other)
    rig.engine.acknowledge(stalled.id, 128)
    rig.settle()
    assert rig.result(stalled) == cold(stalled, 256)


def test_a_small_request_passes_a_big_one_that_waits_for_pages(steps_in_flight):
    rig = Rig(steps_in_flight, TIGHT)
    requests = running, big, small = (
        make_request(prompt(0, 70), 50),
        make_request(prompt(1, 200)),
        make_request(prompt(2, 10), 3),
    )
    rig.begin(0, running)
    rig.step(5)
    rig.begin(1, big)
    rig.begin(2, small)
    rig.step(5)
    assert rig.result(small) == cold(small) and not rig.outputs[big.id]
    rig.settle()
    assert [rig.result(each) for each in requests] == [cold(each) for each in requests]


def test_a_prompt_takes_longer_steps_only_while_it_is_alone(rig, steps_in_flight):
    budget = StepBudget(1, 0)
    budget.observe(20, STEP_TARGET_S)
    assert [budget.affordable_tokens(0, 0, is_alone) for is_alone in (False, True)] == [16, 56]

    asked = []
    rig.budget.affordable_tokens = lambda position, work_planned, is_alone: asked.append(is_alone) or 1 << 20
    rig.begin(0, make_request(prompt(0, 70), 100))
    rig.step(6)
    assert set(asked) == {steps_in_flight == 1}
    asked.clear()
    rig.begin(1, make_request(prompt(1, 70)))
    rig.step(6)
    assert set(asked) == {False}
