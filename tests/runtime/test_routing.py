"""The choice of a replica, and what a replica takes of a cluster."""

import pytest

from benchmarks.cluster_policy import Scenario, simulate
from tests.runtime.test_policy import LONG, dispatch, fill, page_hashes, release, submit
from warmslot.actors.supervision.resources import choose_resources
from warmslot.flags.parsing import parse_flags
from warmslot.scheduler.plan import FromReplica
from warmslot.scheduler.routing import Link
from warmslot.scheduler.scheduler import Scheduler


def new_scheduler(replicas=3, slots=2, link=None):
    scheduler = Scheduler(slots, 0.1)
    scheduler.router.link = link
    for slot_id in range(replicas * slots):
        scheduler.add_slot(slot_id)
    return scheduler


def test_unrelated_prompts_go_to_the_least_busy_replica():
    scheduler = new_scheduler()
    assert [submit(scheduler, n, prompt=[n] * 100)[0].slot_id // 2 for n in range(6)] == [0, 1, 2, 0, 1, 2]


def test_a_conversation_stays_on_its_busy_replica_and_only_its_tenant_follows_it():
    scheduler = new_scheduler(link=Link(1e-9))
    fill(scheduler, 2, LONG)
    submit(scheduler, 0, slot_id=3)
    assert submit(scheduler, 1, prompt=[*LONG, 1], tenant=b"other")[0].slot_id not in (2, 3)
    assert submit(scheduler, 2, prompt=[*LONG, 1])[0].slot_id == 2


@pytest.mark.parametrize(
    ("link", "source"), [(Link(1e-6), FromReplica(1, 1984, False)), (Link(1e-2), None), (None, None)]
)
def test_from_a_full_replica_kv_moves_if_that_is_cheaper(link, source):
    scheduler = new_scheduler(link=link)
    scheduler.router.request_s = 100
    scheduler.update_index(dict.fromkeys(page_hashes(LONG), "device"), 1)
    submit(scheduler, 0, slot_id=2), submit(scheduler, 1, slot_id=3)
    (placement,) = submit(scheduler, 2, prompt=[*LONG, 1])
    assert placement.slot_id not in (2, 3) and placement.plan.restore == source


@pytest.mark.parametrize("ending", ["a slot comes free", "time is up", "the replica dies", "it is cancelled"])
def test_it_waits_for_a_full_replica_no_longer_than_leaving_would_take(ending):
    scheduler = new_scheduler()
    scheduler.update_index(dict.fromkeys(page_hashes(LONG), "device"), 1)
    submit(scheduler, 0, slot_id=2), submit(scheduler, 1, slot_id=3)
    assert submit(scheduler, 2, prompt=[*LONG, 1]) == [] and scheduler.due_at_s == pytest.approx(1.984)
    if ending == "a slot comes free":
        assert [placement.slot_id for placement in release(scheduler, 1)] == [3]
    elif ending == "time is up":
        assert not scheduler.dispatch(1.9) and scheduler.dispatch(2)[0][0].slot_id not in (2, 3)
    elif ending == "the replica dies":
        assert scheduler.lose_replica(1) == [0, 1] and [placement.request_id for placement in dispatch(scheduler)] == [
            2
        ]
    else:
        assert release(scheduler, 2) == release(scheduler, 1) == []
    assert scheduler.due_at_s is None and not scheduler.queued_requests


def test_simulated_chats_reuse_their_history_where_round_robin_does_not():
    scenario = Scenario(replicas=4, slots=4, chats=14, turns=8)
    assert simulate(scenario).reused >= 0.95 > 0.8 > simulate(scenario._replace(routing="round-robin")).reused


@pytest.mark.parametrize(
    ("flags", "nodes", "resources"),
    [
        ("--replicas auto", [{"CPU": 8}, {"GPU": 6, "CPU": 8}], "1 GPU, 2 GPUs, 4 GPUs, 6 GPUs"),
        ("--replicas 4", [{"GPU": 4}, {"GPU": 4}], "1 GPU, 2 GPUs"),
        ("--replicas 2 -sm layer", [{"GPU": 8}], "4 GPUs"),
        ("--replicas 2 -sm tensor", [{"GPU": 6}], "2 GPUs"),
        ("--replicas 2 -sm none", [{"GPU": 8}], "1 GPU"),
        ("--replicas 2 -ts 3,0,1", [{"GPU": 8}], "2 GPUs"),
        ("--replicas auto --device cuda", [{"CPU": 8}], "1 GPU"),
        ("--replicas auto", [{}, {"CPU": 4}, {"CPU": 48}, {"CPU": 64}], "48 CPUs"),
        ("--replicas auto", [{"GPU": 1}, {"GPU": 4}], "1 GPU, 2 GPUs, 4 GPUs"),
        ("--replicas 3 -ngl 0", [{"CPU": 8, "GPU": 1}, {"CPU": 4}], "4 CPUs"),
        ("--replicas 3 -t 1", [{"CPU": 8}], "1 CPU"),
    ],
)
def test_the_resources_of_a_replica(flags, nodes, resources):
    assert ", ".join(map(str, choose_resources(parse_flags(flags.split(), {})[0], nodes))) == resources
