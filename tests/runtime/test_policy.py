import subprocess
import sys

import pytest

from warmslot.engine.leases import Lease
from warmslot.jobs import Job, Sampling
from warmslot.scheduling.messages import Release, issue_tickets
from warmslot.scheduling.placement import Placement, choose_slot
from warmslot.scheduling.scheduler import Scheduler
from warmslot.scheduling.slot import Slot
from warmslot.scheduling.status import QueueFullError, SlotStatus

PROMPT = list(range(10))


def new_scheduler(slots, **options):
    scheduler = Scheduler(slots, 0.1, **options)
    for slot_id in range(slots):
        scheduler.add_slot(slot_id)
    return scheduler


def submit(scheduler, *job_ids, prompt=PROMPT, **fields):
    scheduler.submit(issue_tickets([Job(job_id, prompt, Sampling(), **fields) for job_id in job_ids]))
    return dispatch(scheduler)


def release(scheduler, *fields):
    scheduler.release(Release(*fields))
    return dispatch(scheduler)


def dispatch(scheduler):
    return [placement for placement, _ in scheduler.dispatch()]


@pytest.mark.parametrize(
    ("idle", "threshold", "choice"),
    [
        ({0: [0, 1], 1: [0, 1, 2, 99], 2: []}, 0.1, (1, "prefix")),
        ({2: [0, 1, 7], 1: [0, 1, 8]}, 0.1, (1, "prefix")),  # a tie
        ({0: [0, 1, *[99] * 500], 1: []}, 0.1, (0, "prefix")),  # the share is of the new prompt
        ({0: [0], 2: [], 1: []}, 0.1, (1, "empty")),  # exactly at the threshold
        ({0: PROMPT, 1: []}, 0, (1, "empty")),
        ({2: [99], 0: [0], 1: [98]}, 0.1, (2, "evicted")),
        ({1: [99], 0: PROMPT}, 0, (1, "evicted")),
    ],
)
def test_choice_of_slot(idle, threshold, choice):
    assert choose_slot(PROMPT, idle, threshold) == choice


def test_the_next_turn_reuses_the_prompt_and_the_reply():
    scheduler = new_scheduler(2)
    submit(scheduler, 0, slot_id=1)
    release(scheduler, 0, 12, [50, 51, 52])
    assert scheduler.statuses()[1] == SlotStatus(1, False, 12, 0, Sampling(), -1, 3)
    assert submit(scheduler, 1, prompt=[*PROMPT, 50, 51, 52, 7]) == [Placement(1, 1, 12, "prefix")]


@pytest.mark.parametrize(("cache_prompt", "reused_tokens"), [(True, 9), (False, 0)])
def test_a_repeated_prompt(cache_prompt, reused_tokens):
    scheduler = new_scheduler(2)
    submit(scheduler, 0)
    release(scheduler, 0, 10)
    assert submit(scheduler, 1, cache_prompt=cache_prompt) == [Placement(1, 0, reused_tokens, "prefix")]


def test_a_busy_slot_lends_nothing_and_a_cancelled_one_keeps_nothing():
    scheduler = new_scheduler(2)
    assert submit(scheduler, 0, 1) == [Placement(0, 0, 0, "empty"), Placement(1, 1, 0, "empty")]
    release(scheduler, 1)
    assert scheduler.statuses()[1] == SlotStatus(1, is_processing=False, cached_tokens=0)
    assert submit(scheduler, 2) == [Placement(2, 1, 0, "empty")]


def test_the_least_recently_released_slot_is_evicted():
    scheduler = new_scheduler(3)
    submit(scheduler, 0, 1, 2)
    for job_id in (1, 2, 0):
        release(scheduler, job_id, 10)
    assert [placement.slot_id for placement in submit(scheduler, 3, 4, 5, prompt=[77, 78])] == [1, 2, 0]


def test_the_queue_is_first_in_first_out_without_the_cancelled():
    scheduler = new_scheduler(1)
    submit(scheduler, 0, 1, 2)
    submit(scheduler, 3)
    assert release(scheduler, 2) == []
    assert [release(scheduler, job_id)[0].job_id for job_id in (0, 1)] == [1, 3]
    assert release(scheduler, 0) == []  # a second release must not free the slot of job 3
    assert scheduler.statuses()[0].job_id == 3


def test_a_pinned_job_waits_for_its_slot_blocks_nobody_and_goes_first():
    scheduler = new_scheduler(2)
    assert submit(scheduler, 0, slot_id=5) == [Placement(0, 1, 0, "pinned")]
    assert submit(scheduler, 1, slot_id=1) == []
    assert submit(scheduler, 2, 3) == [Placement(2, 0, 0, "empty")]
    submit(scheduler, 4, slot_id=0)
    assert release(scheduler, 2) == [Placement(4, 0, 0, "pinned")]
    assert release(scheduler, 0, 10) == [Placement(1, 1, 9, "pinned")]


def test_a_full_queue_refuses_a_whole_request():
    scheduler = new_scheduler(1, max_queued=3)
    submit(scheduler, 0, 1, 2)
    with pytest.raises(QueueFullError, match="2 jobs wait, the request adds 2, and the limit is 3"):
        submit(scheduler, 3, 4)
    submit(scheduler, 5)
    assert scheduler.queued_jobs == 3


def test_a_lost_slot_takes_a_begun_job_with_it_and_returns_any_other():
    scheduler = new_scheduler(1)
    submit(scheduler, 0, 1, 2)
    assert scheduler.lose_slot(0, begun_job_id=0) == 0
    assert dispatch(scheduler) == []
    scheduler.add_slot(0)
    assert dispatch(scheduler) == [Placement(1, 0, 0, "empty")]
    assert scheduler.lose_slot(0, begun_job_id=None) is None
    scheduler.add_slot(0)
    assert dispatch(scheduler) == [Placement(1, 0, 0, "empty")]


def test_a_slot_ends_only_its_running_job_and_only_once():
    slot = Slot(slot_id=3, incarnation=2)
    first, second = slot.begin(10), slot.begin(11)
    assert Lease(3, 1, 1000) < first < second
    assert [slot.end(10), slot.end(11), slot.end(11)] == [None, second, None]


def test_tickets_share_a_prompt_and_give_the_jobs_back():
    jobs = [Job(0, PROMPT, Sampling(seed=1)), Job(1, PROMPT, Sampling(seed=2)), Job(2, [151_000], Sampling())]
    tickets = issue_tickets(jobs)
    assert tickets[0].prompt is tickets[1].prompt
    assert [ticket.unpack() for ticket in tickets] == jobs


def test_the_policy_imports_nothing_heavy():
    imports = "import sys, warmslot.scheduling.scheduler, warmslot.scheduling.slot; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", imports], text=True).split()
    assert not {"ray", "torch", "numba", "numpy"} & set(modules)
