import random
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from warmslot.cache.hashes import HashedTokens, Identity, common_prefix_length, pack, unpack
from warmslot.cache.messages import IndexedCheckpoint
from warmslot.engine.commands import DeviceCommands
from warmslot.engine.messages import Lease
from warmslot.requests import EngineRequest, SamplingParams
from warmslot.scheduler.messages import QueueFullError, Release, SlotAction, SlotStatus, make_queued_requests
from warmslot.scheduler.placement import HALF_LIFE_RELEASES, Placement
from warmslot.scheduler.plan import RegionPlan, ReusePlan
from warmslot.scheduler.scheduler import Scheduler
from warmslot.settings import DiskSettings
from warmslot.slot.slot import Slot
from warmslot.slot.transfers import KvCacheInfo

PROMPT = list(range(10))
LONG = list(range(2000))


def new_scheduler(slots, similarity=0.1, **options):
    scheduler = Scheduler(slots, similarity, **options)
    for slot_id in range(slots):
        scheduler.add_slot(slot_id)
    return scheduler


def submit(scheduler, *request_ids, prompt=PROMPT, **fields):
    scheduler.submit(
        make_queued_requests(
            [EngineRequest(request_id, prompt, SamplingParams(), **fields) for request_id in request_ids], Identity()
        )
    )
    return dispatch(scheduler)


def release(scheduler, *fields):
    scheduler.release(Release(*fields))
    return dispatch(scheduler)


def dispatch(scheduler):
    return [placement for placement, _ in scheduler.dispatch()]


def fill(scheduler, slot_id, tokens, is_shifted=False, **fields):
    submit(scheduler, -1, prompt=tokens, slot_id=slot_id, **fields)
    release(scheduler, -1, len(tokens), (), is_shifted)


def choice(scheduler, prompt, **fields):
    (placement,) = submit(scheduler, 0, prompt=prompt, **fields)
    return placement.slot_id, placement.reason


def page_hashes(tokens):
    return HashedTokens(Identity().namespace(b"")).extended(tokens).page_hashes()


def order_of_service(scheduler, running):
    """With one slot."""
    order = []
    while placed := release(scheduler, running):
        order.append(running := placed[0].request_id)
    return order


@pytest.mark.parametrize(
    ("held", "threshold", "prompt", "expected"),
    [
        ({0: [0, 1], 1: [0, 1, 2, 99]}, 0.1, PROMPT, (1, "prefix")),
        ({2: [0, 1, 7], 1: [0, 1, 8]}, 0.1, PROMPT, (1, "prefix")),  # a tie
        ({1: [0, 1, *[99] * 500]}, 0.1, PROMPT, (1, "prefix")),  # the share is of the new prompt
        ({0: [0]}, 0.1, PROMPT, (1, "empty")),  # exactly at the threshold
        ({0: PROMPT}, 0, PROMPT, (1, "empty")),
        ({2: [99], 0: [97], 1: [98]}, 0.1, PROMPT, (2, "cheapest")),  # the oldest
        ({0: [7] * 300, 1: [8] * 20, 2: [9] * 90}, 0.1, PROMPT, (1, "cheapest")),
        ({0: LONG}, 0.1, [*LONG[:300], 7], (1, "empty")),  # a side request with the same system prompt
        ({0: LONG, 1: [8] * 900, 2: LONG[::-1]}, 0.1, [*LONG[:300], 7], (1, "cheapest")),
        ({1: LONG}, 0.1, [*LONG[:1500], 7], (1, "prefix")),  # an edited turn
    ],
)
def test_choice_of_slot(held, threshold, prompt, expected):
    scheduler = new_scheduler(3, threshold)
    for slot_id, tokens in held.items():
        fill(scheduler, slot_id, tokens)
    assert choice(scheduler, prompt) == expected


def test_another_tenant_s_slot_is_not_similar():
    scheduler = new_scheduler(2)
    fill(scheduler, 0, PROMPT, tenant=b"a")
    assert scheduler.statuses()[0].tenant == b"a"
    assert submit(scheduler, 0, 1, tenant=b"b") == [
        Placement(0, 1, "empty"),
        Placement(1, 0, "cheapest", ReusePlan(RegionPlan("adopt", 0, 10))),
    ]


def test_shifted_kv_is_dear():
    scheduler = new_scheduler(2)
    fill(scheduler, 0, [7] * 100, is_shifted=True)
    fill(scheduler, 1, LONG)
    assert choice(scheduler, [5]) == (1, "cheapest")


def test_a_conversation_that_has_left_memory_is_cheap():
    scheduler = new_scheduler(2)
    fill(scheduler, 0, [7] * 200)
    fill(scheduler, 1, LONG)
    scheduler.update_index(dict.fromkeys(page_hashes(LONG)[10:]))
    scheduler.update_index(dict.fromkeys(page_hashes(LONG)[2:10]))
    assert choice(scheduler, [5]) == (1, "cheapest")


def test_an_abandoned_conversation_gives_way_in_the_end():
    scheduler = new_scheduler(2)
    fill(scheduler, 0, LONG)
    for _ in range(5 * HALF_LIFE_RELEASES):
        fill(scheduler, 1, [7] * 100)
    assert choice(scheduler, [5]) == (0, "cheapest")


def test_the_plan_gives_the_slowest_tier_that_it_needs():
    scheduler = new_scheduler(4)
    scheduler.update_index(
        dict.fromkeys(page_hashes(LONG)[:5], "device") | dict.fromkeys(page_hashes(LONG)[5:8], "ram")
    )
    assert submit(scheduler, 0, prompt=LONG) == [Placement(0, 0, "empty", ReusePlan(cached_tokens=8 * 64, tier="ram"))]
    assert submit(scheduler, 1, prompt=LONG[:128]) == [
        Placement(1, 1, "empty", ReusePlan(cached_tokens=127, tier="device"))
    ]
    assert submit(scheduler, 2, prompt=LONG, tenant=b"other") == [Placement(2, 2, "empty", ReusePlan())]
    scheduler.update_index(dict.fromkeys(page_hashes(LONG)[3:]))
    assert submit(scheduler, 3, prompt=LONG) == [
        Placement(3, 3, "empty", ReusePlan(cached_tokens=3 * 64, tier="device"))
    ]
    assert len(scheduler.replicas[0].index) == 3


def test_the_planned_reuse_of_a_slot_is_exact_to_the_token():
    rng, scheduler = random.Random(0), new_scheduler(1)
    for _ in range(300):
        prompt_tokens, reply_tokens, shared = rng.randint(1, 200), rng.randint(0, 200), rng.randint(0, 420)
        keep_tokens = rng.randint(1, prompt_tokens + reply_tokens)
        submit(scheduler, 0, prompt=LONG[:prompt_tokens])
        release(scheduler, 0, keep_tokens, LONG[prompt_tokens : prompt_tokens + reply_tokens])
        prompt = LONG[:shared] + [9999] * rng.randint(1, 100)
        (placement,) = submit(scheduler, 1, prompt=prompt)
        assert placement.plan.cached_tokens == common_prefix_length(LONG[:keep_tokens], prompt)
        release(scheduler, 1)


def test_the_next_turn_reuses_the_prompt_and_the_reply():
    scheduler = new_scheduler(2)
    submit(scheduler, 0, slot_id=1)
    release(scheduler, 0, 12, [50, 51, 52])
    assert scheduler.statuses()[1] == SlotStatus(1, False, 12, 0, SamplingParams(), -1, 3)
    assert submit(scheduler, 1, prompt=[*PROMPT, 50, 51, 52, 7]) == [
        Placement(1, 1, "prefix", ReusePlan(RegionPlan("keep", 12, 12), 12))
    ]


@pytest.mark.parametrize(
    ("cache_prompt", "reuse"), [(True, (RegionPlan("keep", 10, 10), 9)), (False, (RegionPlan("adopt", 0, 10), 0))]
)
def test_a_repeated_prompt(cache_prompt, reuse):
    scheduler = new_scheduler(2)
    fill(scheduler, 0, PROMPT)
    assert submit(scheduler, 1, cache_prompt=cache_prompt) == [Placement(1, 0, "prefix", ReusePlan(*reuse))]


def test_a_cancelled_slot_is_empty():
    scheduler = new_scheduler(2)
    submit(scheduler, 0, 1)
    release(scheduler, 1)
    assert scheduler.statuses()[1] == SlotStatus(1, is_processing=False, cached_tokens=0)
    assert submit(scheduler, 2) == [Placement(2, 1, "empty")]


def test_requests_are_served_in_order_whether_pinned_or_not_without_the_cancelled():
    scheduler = new_scheduler(1)
    for request_id, slot_id in enumerate([None, None, 0, 0, None, None, 0]):
        submit(scheduler, request_id, slot_id=slot_id)
    assert release(scheduler, 4) == release(scheduler, 4) == []
    assert order_of_service(scheduler, running=0) == [1, 2, 3, 5, 6]


@pytest.mark.parametrize(("first_pin", "second_pin"), [(None, None), (None, 0), (0, None)])
def test_a_request_with_many_choices_takes_turns_with_later_ones(first_pin, second_pin):
    scheduler = new_scheduler(1)
    submit(scheduler, *range(6), slot_id=first_pin)
    submit(scheduler, 10, 11, slot_id=second_pin)
    submit(scheduler, 20)
    assert order_of_service(scheduler, running=0) == [1, 10, 20, 2, 11, 3, 4, 5]


def test_a_pinned_request_waits_for_its_slot_and_blocks_nobody():
    scheduler = new_scheduler(2)
    assert submit(scheduler, 0, slot_id=5) == [Placement(0, 1, "pinned")]
    assert submit(scheduler, 1, slot_id=1) == []
    assert submit(scheduler, 2) == [Placement(2, 0, "empty")]
    assert release(scheduler, 0, 10) == [Placement(1, 1, "pinned", ReusePlan(RegionPlan("keep", 10, 10), 9))]


def test_of_two_slots_that_come_free_a_request_leaves_the_one_that_another_needs():
    scheduler = new_scheduler(2)
    submit(scheduler, 0, 1, 2)
    submit(scheduler, 3, slot_id=0)
    scheduler.release(Release(0))
    assert release(scheduler, 1) == [Placement(2, 1, "empty"), Placement(3, 0, "pinned")]


def test_a_full_queue_refuses_a_whole_request():
    scheduler = new_scheduler(1)
    scheduler.queue.max_requests = 3
    submit(scheduler, 0, 1, 2)
    with pytest.raises(QueueFullError, match="2 jobs wait, the request adds 2, and the limit is 3"):
        submit(scheduler, 3, 4)
    submit(scheduler, 5)
    assert scheduler.queued_requests == 3


def test_the_queue_is_bounded_in_tokens_and_choices_count_once():
    scheduler = new_scheduler(1)
    scheduler.queue.max_tokens = 25
    submit(scheduler, 0, prompt=LONG)  # it would never fit, so an empty queue takes it
    submit(scheduler, 1, 2, 3)
    submit(scheduler, 4)
    with pytest.raises(QueueFullError, match="20 prompt tokens wait, the request adds 10, and the limit is 25"):
        submit(scheduler, 5)
    release(scheduler, 4)
    submit(scheduler, 5)
    assert scheduler.queued_requests == 4


def test_a_lost_slot_takes_a_begun_request_or_a_slot_action_with_it_and_returns_any_other():
    scheduler = new_scheduler(1)
    submit(scheduler, 0, 1)
    scheduler.submit([SlotAction(2, 0, "save", b"")])
    assert scheduler.lose_slot(0, begun_request_id=0) == 0
    assert dispatch(scheduler) == []
    for _ in range(2):
        scheduler.add_slot(0)
        assert dispatch(scheduler) == [Placement(1, 0, "empty")]
        assert scheduler.lose_slot(0, begun_request_id=None) is None
    scheduler.add_slot(0)
    dispatch(scheduler)
    assert scheduler.lose_slot(0, begun_request_id=None) == 1  # it may be what kills them
    scheduler.add_slot(0)
    assert dispatch(scheduler) == [Placement(2, 0, "pinned")]
    assert scheduler.lose_slot(0, begun_request_id=None) == 2


def test_without_a_disk_a_slot_sends_one_command_to_begin_and_one_to_end_only_its_running_request():
    sent, worker_that_cannot_run = [], SimpleNamespace(store=None)
    slot = Slot(
        Lease(3, 2, 0),
        KvCacheInfo(Identity(), 8, 256),
        DiskSettings(),
        sent.append,
        worker_that_cannot_run,
        worker_that_cannot_run,
    )
    first, second = make_queued_requests(
        [EngineRequest(request_id, PROMPT, SamplingParams()) for request_id in (10, 11)], Identity()
    )
    slot.begin(first)
    slot.begin(second)
    for request_id in (10, 11, 11):
        slot.end(Release(request_id, 5))
    older, newer = Lease(3, 2, 1), Lease(3, 2, 2)
    *begins, end = sent
    assert [(each.lease, each.start.request) for each in begins] == [(older, first.request), (newer, second.request)]
    assert (end.method, end.args) == (DeviceCommands.end, (newer, 5))


def test_queued_requests_share_a_prompt_and_give_the_requests_back():
    requests = [
        EngineRequest(0, LONG, SamplingParams(seed=1)),
        EngineRequest(1, LONG, SamplingParams(seed=2)),
        EngineRequest(2, [151_000], SamplingParams()),
    ]
    queued_requests = make_queued_requests(requests, Identity())
    assert queued_requests[0].prompt is queued_requests[1].prompt
    assert [replace(each.request, prompt=unpack(each.prompt.packed)) for each in queued_requests] == requests


def test_the_policy_imports_nothing_heavy():
    imports = "import sys, warmslot.scheduler.scheduler, warmslot.slot.slot; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", imports], text=True).split()
    assert not {"ray", "torch", "numba", "numpy"} & set(modules)


def test_a_model_with_state_is_planned_to_resume_at_a_checkpoint():
    def planned(scheduler, tokens):
        scheduler.submit(make_queued_requests([EngineRequest(0, tokens, SamplingParams())], Identity(), has_state=True))
        (placement,) = dispatch(scheduler)
        release(scheduler, 0)
        return placement.plan.cached_tokens

    scheduler, checkpoint = new_scheduler(1), IndexedCheckpoint(page_hashes(LONG)[9], pack(LONG[640:650]))
    scheduler.update_index(dict.fromkeys(page_hashes(LONG), "device"))
    assert planned(scheduler, LONG) == 0
    scheduler.update_index({checkpoint: "ram"})
    assert [planned(scheduler, tokens) for tokens in (LONG, [*LONG[:645], *LONG], LONG[:650])] == [650, 0, 0]
    scheduler.update_index({checkpoint: None})
    assert planned(scheduler, LONG) == 0
    fill(scheduler, 0, LONG[:1000])
    assert planned(scheduler, LONG) == 992
