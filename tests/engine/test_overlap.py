"""The next step is submitted while this one runs."""

from dataclasses import replace

import pytest

from tests.engine.rig import LOOKING_BACK, ROOMY, Rig, cold, make_request, prompt
from warmslot.engine.sampling import sampler


def test_every_step_but_the_first_is_submitted_ahead():
    rig, requests = Rig(2), [make_request(prompt(seed, 20 + 50 * seed), 90) for seed in range(3)]
    assert rig.run(*requests) == [cold(each) for each in requests]
    assert rig.runner.overlapped_steps == len(rig.runner.submitted) - 1


@pytest.mark.parametrize("sampling", LOOKING_BACK)
def test_a_request_that_looks_back_gets_its_lone_result_and_misses_no_step(sampling):
    rig, requests = Rig(2), [make_request(prompt(0, 10), 30), make_request(prompt(1, 10), 30, sampling)]
    assert rig.run(*requests) == [cold(each) for each in requests]
    assert len(rig.runner.submitted) == 30 and rig.runner.overlapped_steps == 29 and not rig.runner.late_steps


@pytest.mark.parametrize("sampling", LOOKING_BACK[:2])
def test_a_window_that_outgrows_the_device_is_drawn_late(sampling, monkeypatch):
    monkeypatch.setattr(sampler, "longest_window", lambda vocab_size: 20)
    rig, request = Rig(2), make_request(prompt(0, 10), 30, sampling)
    assert rig.run(request) == [cold(request)]
    assert (rig.runner.overlapped_steps, rig.runner.late_steps) == (29, 19)


def test_a_long_prompt_is_cut_into_the_devices_step_sizes():
    rig, requests = Rig(2), [make_request(prompt(0, 3), 30), make_request(prompt(1, 100))]
    rig.runner.step_sizes = [8, 24, 48]
    assert rig.run(*requests) == [cold(each) for each in requests]
    assert [sum(len(chunk.tokens) for chunk in batch) for batch in rig.runner.submitted[:5]] == [24, 24, 24, 24, 11]


def test_a_cancelled_requests_pages_wait_for_the_step_in_flight():
    rig, successor = Rig(2), make_request(prompt(1))
    rig.begin(0, make_request(prompt(0, 100), 100))
    rig.step(6)
    in_use = set(rig.engine.regions()[0].pages)
    rig.end(0)
    assert rig.runner.queue and rig.engine.pool.free_count == ROOMY.pages - len(in_use)
    assert rig.run(successor) == [cold(successor)]
    assert in_use.isdisjoint(rig.engine.regions()[0].pages)
    assert rig.engine.pool.free_count == ROOMY.pages - 2  # its first page stays cached


def test_waiting_for_such_pages_spares_another_slots_cache():
    rig, successor = Rig(2, replace(ROOMY, pages=4)), make_request(prompt(1, 100))
    rig.begin(2, make_request(prompt(2, 100)))
    rig.settle()
    cached = rig.engine.regions()[2]
    rig.begin(0, make_request(prompt(0, 100), 20))
    rig.step(6)
    assert rig.run(successor) == [cold(successor)]
    assert rig.engine.regions()[2] == cached


def test_the_budget_sees_the_devices_own_time(rig, monkeypatch):
    def run(batch):
        rig.runner.runner.last_step_s = len(batch[0].tokens) / 1000
        return rig.runner.runner.compute(batch)

    monkeypatch.setattr(rig.runner.runner, "run", run)
    rig.run(make_request(prompt(0, 70)))
    assert rig.budget.observed == [(32, 0.032), (32, 0.032), (6, 0.006)]


@pytest.mark.parametrize("phase", ["submit", "collect"])
@pytest.mark.parametrize("steps_before", range(1, 9))
def test_a_step_that_fails_loses_nothing(rig, monkeypatch, phase, steps_before):
    def fail(*_):
        monkeypatch.undo()
        raise MemoryError("no room")

    requests = [
        make_request(prompt(0, 10), 20),
        make_request(prompt(1, 100), 20),
        make_request(prompt(2, 60), 20, LOOKING_BACK[1]),
    ]
    for slot_id, each in enumerate(requests):
        rig.begin(slot_id, each)
    rig.step(steps_before)
    monkeypatch.setattr(*((rig.runner, "submit") if phase == "submit" else (rig.runner.runner, "compute")), fail)
    with pytest.raises(MemoryError):
        rig.settle()
    assert not rig.runner.queue and not rig.engine.pool.held_count
    rig.settle()
    assert [rig.result(each) for each in requests] == [cold(each) for each in requests]


def test_closing_waits_for_the_step_in_flight():
    rig = Rig(2)
    rig.begin(0, make_request(prompt(0), 50))
    rig.step(3)
    assert rig.runner.queue
    rig.engine.close()
    assert not rig.runner.queue
