"""Any slot takes any cached prefix, also while it is being computed."""

from dataclasses import replace

import pytest

from tests.engine.rig import ROOMY, Rig, cold, make_request, prompt
from warmslot.cache.hashes import pack
from warmslot.engine.commands import DeviceCommands

SYSTEM = prompt(99, 300)


def sharers(count, own_tokens=20, **fields):
    return [make_request([*SYSTEM, seed, *prompt(seed, own_tokens - 1)], 5, **fields) for seed in range(count)]


@pytest.mark.parametrize("shared", [0, 1, 63, 64, 65, 128, 200, 204])
def test_another_slot_resumes_to_the_token(rig, shared):
    rig.serve(first := make_request(prompt(0, 200), 5))
    history = first.prompt + rig.tokens(first)
    second = make_request([*history[:shared], (history[shared] + 1) % 50, 7])
    assert rig.serve(second, 1).cached_tokens == shared and rig.result(second) == cold(second)
    assert rig.runner.copied_pages == bool(shared % 64)
    assert rig.cached(history) == 204


def test_simultaneous_requests_compute_a_prefix_once_and_hold_it_once(rig):
    requests = sharers(3)
    assert rig.run(*requests) == [cold(each) for each in requests]
    assert rig.computed_tokens == 300 + 3 * (20 + 4)
    assert len({region.pages[:4] for region in rig.engine.regions()}) == 1


@pytest.mark.parametrize("length", [2, 10, 64, 65, 200])
def test_choices_share_a_prefill(rig, length):
    requests = [make_request(prompt(0, length), 1) for _ in range(3)]
    assert rig.run(*requests) == [cold(each) for each in requests]
    assert rig.computed_tokens == length + 2


def test_sharers_run_together_in_a_pool_too_small_for_a_copy_each(steps_in_flight):
    rig, requests = (
        Rig(steps_in_flight, replace(ROOMY, pages=10)),
        [make_request([*SYSTEM, seed], 60) for seed in range(3)],
    )
    assert rig.run(*requests) == [cold(each) for each in requests]
    assert sum(len(batch) == 3 for batch in rig.runner.submitted) > 50


@pytest.mark.parametrize("steps", range(10))
def test_a_follower_takes_over_from_a_cancelled_leader(rig, steps):
    leader, *followers = sharers(3)
    for slot_id, each in enumerate([leader, *followers]):
        rig.begin(slot_id, each)
    for _ in range(steps):
        rig.step()
    rig.end(0)
    rig.settle()
    assert [rig.result(each) for each in followers] == [cold(each) for each in followers]
    assert rig.computed_tokens <= 300 + 2 * (20 + 4) + 64


def test_a_retry_resumes_at_the_last_full_page(rig):
    rig.begin(0, make_request(prompt(0, 400)))
    rig.step(7)
    assert rig.end(0) == [] and rig.engine.regions()[0] == (0, (), 0)
    assert rig.serve(retry := make_request(prompt(0, 400)), 1).cached_tokens == 192 and rig.result(retry) == cold(retry)


def test_a_short_common_opening_is_not_waited_for(rig):
    long, short = make_request(SYSTEM), make_request([*SYSTEM[:3], 50, 51])
    rig.begin(0, long)
    rig.begin(1, short)
    rig.step()
    assert len(rig.tokens(short)) == 1


def test_tenants_share_nothing(rig):
    requests = [make_request(SYSTEM, 1, tenant=tenant) for tenant in (b"", b"a", b"b")]
    rig.run(*requests)
    assert rig.computed_tokens == 900
    assert rig.serve(make_request(SYSTEM, tenant=b"c", cache_reuse=8)).cached_tokens == 0
    assert rig.serve(make_request(SYSTEM, tenant=b"a")).cached_tokens == 299


def test_a_request_without_cache_prompt_reads_only_its_own_pages_and_leaves_them_cached(rig):
    rig.serve(make_request(SYSTEM[:200]))
    for node in rig.engine.cache.tree:
        rig.runner.write_rows(node.page, 0, bytes(40))
    uncached = make_request(SYSTEM, cache_prompt=False)
    assert rig.serve(uncached).cached_tokens == 0 and rig.result(uncached) == cold(uncached)
    assert rig.cached(SYSTEM) == 300


def test_what_ran_past_a_stop_is_not_kept(rig):
    rig.run(long := make_request(prompt(0, 100), 120))
    rig.end(0, 110)
    assert rig.cached(long.prompt + rig.tokens(long)) == 110 and rig.engine.cache.device_pages == 2


def test_a_conversation_keeps_one_short_page(rig):
    history = []
    for turn in range(12):
        rig.serve(asked := make_request(history + prompt(turn, 9), 6), turn % 3)
        history = asked.prompt + rig.tokens(asked)
    assert rig.computed_tokens == len(history) - 1 and rig.engine.cache.device_pages == 3


def test_erasing_spares_what_another_sequence_needs(rig):
    erased, other = sharers(2, 100)
    rig.serve(other, 1)
    rig.run(erased)
    kept = rig.end(0, 1000)
    DeviceCommands(rig.engine, print).erase(rig.new_lease(0), rig.engine.identity.namespace(b""), pack(kept))
    assert (rig.cached(erased.prompt), rig.cached(other.prompt)) == (300, 400)
    assert rig.engine.regions()[0] == (0, (), 0)
