"""The next step is submitted while this one runs."""

from dataclasses import replace

import pytest

from tests.engine.rig import LOOKING_BACK, ROOMY, Rig, cold, job, prompt


def test_every_step_but_the_first_is_submitted_ahead():
    rig, jobs = Rig(2), [job(prompt(seed, 20 + 50 * seed), 90) for seed in range(3)]
    assert rig.run(*jobs) == [cold(each) for each in jobs]
    assert rig.program.overlapped_steps == len(rig.program.submitted) - 1


@pytest.mark.parametrize("sampling", LOOKING_BACK)
def test_a_job_that_looks_back_gets_its_lone_result_and_misses_no_step(sampling):
    rig, jobs = Rig(2), [job(prompt(0, 10), 30), job(prompt(1, 10), 30, sampling)]
    assert rig.run(*jobs) == [cold(each) for each in jobs]
    assert len(rig.program.submitted) == 30


def test_a_cancelled_jobs_pages_wait_for_the_step_in_flight():
    rig, successor = Rig(2), job(prompt(1))
    rig.begin(0, job(prompt(0, 100), 100))
    rig.step(6)
    in_use = set(rig.engine.regions()[0].pages)
    rig.end(0)
    assert rig.program.queue and rig.engine.pool.free_count == ROOMY.pages - len(in_use)
    assert rig.run(successor) == [cold(successor)]
    assert in_use.isdisjoint(rig.engine.regions()[0].pages)
    assert rig.engine.pool.free_count == ROOMY.pages - 2  # its first page stays cached


def test_waiting_for_such_pages_spares_another_slots_cache():
    rig, successor = Rig(2, replace(ROOMY, pages=4)), job(prompt(1, 100))
    rig.begin(2, job(prompt(2, 100)))
    rig.settle()
    cached = rig.engine.regions()[2]
    rig.begin(0, job(prompt(0, 100), 20))
    rig.step(6)
    assert rig.run(successor) == [cold(successor)]
    assert rig.engine.regions()[2] == cached


def test_the_pacer_sees_the_devices_own_time(rig, monkeypatch):
    def run(batch):
        rig.program.program.last_step_s = len(batch[0].tokens) / 1000
        return rig.program.program.compute(batch)

    monkeypatch.setattr(rig.program.program, "run", run)
    rig.run(job(prompt(0, 70)))
    assert rig.pacer.observed == [(32, 0.032), (32, 0.032), (6, 0.006)]


@pytest.mark.parametrize("phase", ["submit", "collect"])
@pytest.mark.parametrize("steps_before", range(1, 9))
def test_a_step_that_fails_loses_nothing(rig, monkeypatch, phase, steps_before):
    def fail(*_):
        monkeypatch.undo()
        raise MemoryError("no room")

    jobs = [job(prompt(0, 10), 20), job(prompt(1, 100), 20), job(prompt(2, 60), 20, LOOKING_BACK[1])]
    for slot_id, each in enumerate(jobs):
        rig.begin(slot_id, each)
    rig.step(steps_before)
    monkeypatch.setattr(*((rig.program, "submit") if phase == "submit" else (rig.program.program, "compute")), fail)
    with pytest.raises(MemoryError):
        rig.settle()
    assert not rig.program.queue and not rig.engine.pool.held_count
    rig.settle()
    assert [rig.result(each) for each in jobs] == [cold(each) for each in jobs]


def test_closing_waits_for_the_step_in_flight():
    rig = Rig(2)
    rig.begin(0, job(prompt(0), 50))
    rig.step(3)
    assert rig.program.queue
    rig.engine.close()
    assert not rig.program.queue
