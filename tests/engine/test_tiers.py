"""What stays on the device and in RAM, and what is handed to the disk."""

from dataclasses import replace

import pytest

from tests.engine.programs import ROW
from tests.engine.rig import ROOMY, Rig, cold, make_request, prompt
from warmslot.cache.disk import saves
from warmslot.cache.hashes import Identity, chain, pack, unpack
from warmslot.engine.commands import DeviceCommands, Loaded
from warmslot.engine.reuse import prefix
from warmslot.loading.cache_setup import ram_tier_bytes
from warmslot.settings import DiskSettings

PAGE_BYTES = 64 * ROW.size
SMALL = replace(ROOMY, pages=8)
DISK = DiskSettings("folder", None, 100, 450, 100, 32, 128)


def blob(tokens):
    return b"".join(ROW.pack(token, 0) for token in tokens)


def exported(rig, save):
    return b"".join(rig.engine.saves.export(save.id, range(len(list(chain(save.namespace, save.tokens))))))


def due(rig):
    """Also checks that each can be exported whole."""
    found = rig.new_saves()
    assert [exported(rig, save) for save in found] == [blob(unpack(save.tokens)) for save in found]
    return found


def summary(found):
    return [(save.reason, len(unpack(save.tokens))) for save in found]


@pytest.mark.parametrize(("ram_pages", "cached"), [(0, 0), (3, 192), (5.5, 320), (20, 400)])
def test_ram_keeps_the_longest_prefix_that_fits(steps_in_flight, ram_pages, cached):
    rig = Rig(steps_in_flight, SMALL, ram_bytes=int(ram_pages * PAGE_BYTES))
    rig.serve(make_request(prompt(0, 400), 1))
    rig.serve(make_request(prompt(1, 500), 1))
    assert rig.cached(prompt(0, 400)) == cached and rig.engine.cache.ram_bytes == cached * ROW.size
    rig.serve(again := make_request([*prompt(0, 400), 1]))
    assert rig.result(again) == cold(again) and rig.engine.cache.ram_bytes <= ram_pages * PAGE_BYTES
    assert rig.outputs[again.id][-1].cached_tokens == cached


def test_a_long_return_from_ram_does_not_hold_up_a_reply(steps_in_flight, monkeypatch):
    monkeypatch.setattr(prefix, "MAX_COPIED_BYTES", PAGE_BYTES)
    rig = Rig(steps_in_flight, replace(ROOMY, pages=9), ram_bytes=None)
    for seed in range(3):
        rig.serve(make_request(prompt(seed, 400), 1))
    rig.begin(0, replying := make_request(prompt(5, 5), 50))
    rig.begin(1, returning := make_request(prompt(0, 400)))
    rig.step(4)
    assert len(rig.tokens(replying)) == 4 and 0 < rig.outputs[returning.id][-1].read_tokens < 399
    rig.settle()
    assert rig.result(returning) == cold(returning) and rig.outputs[returning.id][-1].cached_tokens == 399


def test_side_requests_push_each_other_out_before_a_conversation(steps_in_flight):
    rig, history = Rig(steps_in_flight, SMALL), prompt(0, 280)
    for turn in range(10):
        last = rig.serve(asked := make_request(history + prompt(turn, 3), 2))
        assert not turn or last.cached_tokens == len(history) - 1
        history = asked.prompt + rig.tokens(asked)
        for side in range(2):
            rig.serve(make_request(prompt(100 + 2 * turn + side, 30), 2))


def test_a_stale_conversation_does_not_stay_for_good(steps_in_flight):
    rig = Rig(steps_in_flight, SMALL)
    for _ in range(50):
        rig.serve(make_request(prompt(0, 380), 1))
    for seed in range(1, 25):
        rig.serve(make_request(prompt(seed, 30), 1))
    assert rig.cached(prompt(0, 380)) == 0


@pytest.mark.parametrize("keeps", [False, True])
def test_an_idle_slot_can_keep_its_pages_until_all_others_have_gone(steps_in_flight, keeps):
    rig = Rig(steps_in_flight, SMALL, keeps_idle_pages=keeps)
    rig.serve(make_request(prompt(0, 150), 1), 1)
    for seed in range(1, 9):
        rig.serve(make_request(prompt(seed, 200), 1))
    assert rig.serve(make_request(prompt(0, 150), 1), 1).cached_tokens == (149 if keeps else 0)
    rig.serve(whole := make_request(prompt(9, 500)))
    assert rig.result(whole) == cold(whole)


def test_the_index_follows_full_pages(steps_in_flight):
    rig, index = Rig(steps_in_flight, SMALL, ram_bytes=2 * PAGE_BYTES), {}
    for seed, length in (0, 400), (1, 350):
        rig.serve(make_request(prompt(seed, length), 1))
        index |= rig.engine.cache.take_index_changes()
    names = [key.hash for key in chain(Identity().namespace(b""), pack(prompt(0, 384)))]
    assert [index[name] for name in names] == ["device"] * 2 + ["ram"] * 2 + [None] * 2


@pytest.mark.parametrize(
    ("flag", "spare", "expected"), [(None, 800, 400), (None, -5, 0), (0, 800, 0), (2, 8, 2 << 20), (-1, 8, None)]
)
def test_the_size_of_the_ram_tier(flag, spare, expected):
    assert ram_tier_bytes(flag, spare) == expected


@pytest.mark.parametrize(
    ("length", "anchor", "expected"),
    [
        (300, 170, [("continued", 128), ("cold", 170), ("continued", 256), ("finished", 309)]),
        (280, 90, [("cold", 128), ("continued", 128), ("continued", 256), ("finished", 289)]),
        (120, 0, [("cold", 120), ("continued", 128), ("finished", 129)]),
        (460, 170, [("continued", 128), ("continued", 256), ("continued", 384), ("finished", 469)]),
        (80, 0, []),
    ],
)
def test_saves_trail_a_request(steps_in_flight, length, anchor, expected):
    rig = Rig(steps_in_flight, disk=DISK)
    rig.serve(make_request(prompt(0, length), 10, anchor_tokens=anchor))
    assert summary(due(rig)) == expected


def test_nothing_is_saved_without_a_folder(rig):
    rig.serve(make_request(prompt(0, 500)))
    rig.engine.drain()
    assert rig.new_saves() == []


def test_a_save_outlives_the_eviction_of_its_pages_and_never_reads_a_recycled_one(steps_in_flight, monkeypatch):
    monkeypatch.setattr(saves, "MAX_RESCUED_BYTES", 2 * PAGE_BYTES)
    rig = Rig(steps_in_flight, SMALL, disk=DISK)
    rig.serve(make_request(prompt(0, 300), 1))
    save = rig.new_saves()[-1]
    rig.serve(make_request(prompt(1, 500), 1))
    assert rig.cached(prompt(0, 300)) == 0 and exported(rig, save) == blob(prompt(0, 128))


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("reason", ["evict", "shutdown"])
def test_a_failed_save_is_tried_once_more_before_the_pages_are_lost(steps_in_flight, reason, is_stored):
    rig = Rig(steps_in_flight, SMALL, disk=DISK)
    rig.serve(make_request(prompt(0, 300), 1))
    for save in due(rig):
        rig.engine.saves.finish(save.id, is_stored)
    rig.engine.drain() if reason == "shutdown" else rig.serve(make_request(prompt(1, 500), 1))
    assert [each for each in summary(due(rig)) if each[0] == reason] == ([] if is_stored else [(reason, 300)])


def test_a_shutdown_saves_a_running_request(steps_in_flight):
    rig = Rig(steps_in_flight, disk=DISK)
    rig.begin(0, make_request(prompt(0, 400)))
    rig.step(5)
    rig.engine.drain()
    assert summary(due(rig))[-1] == ("shutdown", 160) and rig.step() == []


@pytest.mark.parametrize(("pages", "ram_bytes", "taken"), [(24, 0, 5), (10, None, 5), (10, 0, 2), (10, PAGE_BYTES, 3)])
def test_loaded_pages_go_where_there_is_room(steps_in_flight, pages, ram_bytes, taken):
    rig = Rig(steps_in_flight, replace(ROOMY, pages=pages), ram_bytes=ram_bytes)
    rig.begin(1, other := make_request(prompt(1, 450), 50))
    rig.step(20)
    keys = list(chain(Identity().namespace(b"t"), pack(prompt(0, 300))))
    blobs, lease = [blob(unpack(key.tokens)) for key in keys], rig.new_lease(0)
    commands, namespace = DeviceCommands(rig.engine, print), keys[0].parent
    assert commands.load_pages(blobs[1:], lease, namespace, keys[1:], "disk") == Loaded(0)
    assert commands.load_pages(blobs, lease, namespace, keys, "disk") == Loaded(taken)
    assert rig.engine.begin(lease, resumed := make_request([*prompt(0, 300), 1], tenant=b"t")) == min(300, 64 * taken)
    rig.settle()
    assert [rig.result(resumed), rig.result(other)] == [cold(resumed), cold(other)]
    assert commands.load_pages(blobs, lease, namespace, keys, "disk") == Loaded(0)  # the lease has begun


@pytest.mark.parametrize("bad", [bytes(4), bytes(6) + b"\x00\x7e"], ids=["short", "nan"])
def test_an_unusable_blob_is_refused(rig, bad):
    with pytest.raises(ValueError, match="a page's KV"):
        rig.engine.prefixes.load_page(
            namespace := Identity().namespace(b""), *chain(namespace, pack([1, 2])), bad, "disk"
        )
    assert rig.cached([1, 2]) == 0
