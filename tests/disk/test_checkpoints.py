"""Checkpoints in the disk tier and in slot files."""

import pytest

from tests.disk.support import (
    ROOT,
    assert_sound,
    budget,
    bytes_on_disk,
    load,
    open_store,
    page_file,
    page_files,
    pages_folder,
    save,
    text,
)
from warmslot.cache.checkpoints.keys import CheckpointKey, parents_along
from warmslot.cache.disk.slot_files import SlotFile, write_slot_file
from warmslot.cache.hashes import Identity
from warmslot.errors import InvalidRequestError

CHAT = text(1, 640)
STATE = bytes(range(256)) * 30


def keep(store, packed, *positions, limit=32):
    for position in positions:
        checkpoint = CheckpointKey.within(parents_along(ROOT, packed), packed, position)
        if store.needs_checkpoint(checkpoint):
            store.write(checkpoint.key, b"rows", STATE, follows_page=position >= 64)
            store.prune_checkpoints(ROOT, packed, limit)


def positions(store, packed):
    return [checkpoint.position for checkpoint in store.checkpoints(ROOT, packed)]


@pytest.fixture
def store(tmp_path):
    store = open_store(tmp_path)
    save(store, CHAT)
    keep(store, CHAT, 10, 63, 64, 65, 127, 300, 310, 640)
    return store


def test_they_are_found_by_the_tokens_before_them_and_disturb_no_page(store, tmp_path):
    assert positions(store, CHAT) == [10, 63, 64, 65, 127, 300, 310, 640]
    assert positions(store, CHAT[: 4 * 305] + text(2, 100)) == [10, 63, 64, 65, 127, 300]
    assert positions(store, CHAT[: 4 * 64]) == [10, 63, 64]
    assert not store.checkpoints(Identity().namespace(b""), CHAT)
    assert [load(store, CHAT[: 4 * count] + text(2, 5)) for count in (0, 1, 65, 305)] == [0, 1, 65, 305]
    (pages_folder(tmp_path) / "index.sqlite").unlink()
    assert len(positions(open_store(tmp_path), CHAT)) == 8
    assert_sound(tmp_path)


def test_a_damaged_one_is_discarded_alone_and_a_damaged_page_takes_the_later_ones(store, tmp_path):
    buffer, last = memoryview(bytearray(1 << 14)), store.checkpoints(ROOT, CHAT)[-1]
    assert buffer[: store.read(last.key, buffer)] == b"rows" + STATE
    path = pages_folder(tmp_path) / f"{last.key.hash.hex()}.kv"
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert store.read(last.key, buffer) is None
    assert (positions(store, CHAT)[-1], load(store, CHAT)) == (310, 640)
    page_file(tmp_path, CHAT, 2).unlink()
    assert (load(store, CHAT), positions(store, CHAT)[-1]) == (128, 127)
    keep(store, CHAT, 500)
    assert positions(store, CHAT)[-1] == 127
    assert_sound(tmp_path)


def test_erasing_leaves_only_what_another_sequence_passes(store, tmp_path):
    save(store, other := CHAT[: 4 * 305] + text(2, 100))
    store.forget(ROOT, CHAT)
    assert positions(store, CHAT) == [10, 63, 64, 65, 127, 300]
    store.forget(ROOT, other)
    assert not page_files(tmp_path)


def test_a_sequence_keeps_its_limit(tmp_path):
    save(store := open_store(tmp_path), CHAT)
    keep(store, CHAT, *range(100, 641, 20), limit=5)
    kept = positions(store, CHAT)
    assert (len(kept), kept[0], kept[-2:]) == (5, 100, [620, 640])


def test_a_sequence_that_fills_the_budget_gives_up_its_end_for_one(tmp_path):
    store = open_store(tmp_path, pages=8)
    assert not save(store, CHAT)
    keep(store, CHAT, 100, 300, 600)
    assert positions(store, CHAT)[-1] == 300 <= load(store, CHAT)
    assert bytes_on_disk(tmp_path) <= budget(8)
    assert_sound(tmp_path)


def test_any_damage_to_a_slot_file_is_noticed(tmp_path):
    path, checkpoints = tmp_path / "slot", [(2, [b"ab", b"state"]), (3, [b"abc", b"later"])]
    write_slot_file(path, Identity(b"w", b"n", b"s"), text(1, 4), 1, [b"abcd"], checkpoints)
    assert list(SlotFile(path).checkpoints()) == [(2, b"abstate"), (3, b"abclater")]
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x80]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(InvalidRequestError):
                file = SlotFile(path)
                list(file.blobs()), list(file.checkpoints())
