import errno
import os
import stat

import pytest

from tests.disk.support import ROOT, TOKEN_BYTES, blob_of, text
from warmslot.cache.disk.file_format import preamble
from warmslot.cache.disk.slot_files import SlotFile, slot_file_path, write_slot_file
from warmslot.cache.hashes import Identity, chain
from warmslot.errors import GenerationError, InvalidRequestError

IDENTITY = Identity(b"weights", b"numerics")


def blobs(packed):
    return [blob_of(key) for key in chain(ROOT, packed)]


def write(path, packed):
    return write_slot_file(path, IDENTITY, packed, TOKEN_BYTES, blobs(packed))


def read(path):
    file = SlotFile(path)
    return file.identity, file.tokens, list(file.blobs())


@pytest.mark.parametrize(("count", "with_kv"), [(0, 0), (64, 64), (150, 150), (150, 128), (150, 70), (150, 0)])
def test_a_file_gives_back_what_was_written(tmp_path, count, with_kv):
    path, pages = slot_file_path(tmp_path, b"", "chat é.bin"), blobs(text(1, with_kv))
    size = write_slot_file(path, IDENTITY, text(1, count), TOKEN_BYTES, map(memoryview, pages))
    assert read(tmp_path / "chat é.bin") == (IDENTITY, text(1, count), pages)
    assert size == SlotFile(path).size == path.stat().st_size
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "name", ["", ".", "..", "../a", "/a", "a/b", "a\\b", "a\0", "a\n", "\ud800", "é" * 128, " a", "a.", "c:a", "a..b"]
)
def test_a_bad_name_is_refused(tmp_path, name):
    with pytest.raises(InvalidRequestError, match="filename"):
        slot_file_path(tmp_path, b"", name)


def test_each_tenant_has_a_space_that_no_other_can_name(tmp_path):
    paths = [slot_file_path(tmp_path, tenant, "x" * 255) for tenant in (b"", b"a", b"b")]
    for seed, path in enumerate(paths):
        write(path, text(seed, 10))
    assert [SlotFile(path).tokens for path in paths] == [text(seed, 10) for seed in range(3)]
    with pytest.raises(InvalidRequestError):
        slot_file_path(tmp_path, b"", paths[1].parent.name)


def test_links_are_not_followed(tmp_path):
    folder, outside = tmp_path / "slots", tmp_path / "outside" / "a"
    write(outside, text(1, 10))
    folder.mkdir()
    paths = [slot_file_path(folder, tenant, "a") for tenant in (b"", b"tenant")]
    paths[0].symlink_to(outside)
    paths[1].parent.symlink_to(outside.parent)
    for tenant in (b"", b"tenant"):
        with pytest.raises(InvalidRequestError, match="symbolic link"):
            slot_file_path(folder, tenant, "a")
    with pytest.raises(InvalidRequestError, match="not a plain file"):
        SlotFile(paths[0])
    with pytest.raises(InvalidRequestError, match="not a slot file"):
        write(paths[0], text(2, 10))
    assert SlotFile(outside).tokens == text(1, 10)


def test_the_users_own_file_is_not_replaced(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    with pytest.raises(InvalidRequestError, match="not a slot file"):
        write(tmp_path / "model.gguf", text(1, 10))
    assert (tmp_path / "model.gguf").read_bytes() == b"GGUF"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "not a plain file"),
        (os.mkfifo, "not a plain file"),
        (lambda path: path.write_bytes(b""), "not a Warmslot slot file"),
        (lambda path: path.write_bytes(0x67677371.to_bytes(4, "little") + bytes(40)), "llama-server wrote it"),
        (lambda path: path.write_bytes(preamble(b"WSLOTSEQ", 4) + bytes(40)), "format is version 4"),
    ],
)
def test_what_cannot_be_restored_says_why(tmp_path, make, message):
    make(tmp_path / "a")
    with pytest.raises(InvalidRequestError, match=message):
        SlotFile(tmp_path / "a")


def test_damage_to_any_byte_and_any_truncation_is_noticed(tmp_path):
    path = tmp_path / "a"
    write_slot_file(path, IDENTITY, text(1, 66), 2, [bytes(128), bytes(4)])
    sound = path.read_bytes()
    for at in range(len(sound)):
        for damaged in (sound[:at], sound[:at] + bytes([sound[at] ^ 0x41]) + sound[at + 1 :]):
            path.unlink()
            path.write_bytes(damaged)
            with pytest.raises(InvalidRequestError, match=r"damaged|truncated|not a Warmslot"):
                read(path)


def test_a_file_replaced_while_it_is_read_is_not_mixed_with_the_old_one(tmp_path):
    write(tmp_path / "a", text(1, 70))
    file = SlotFile(tmp_path / "a")
    write(tmp_path / "a", text(2, 70))
    with pytest.raises(InvalidRequestError):
        next(file.blobs())


def test_a_failed_save_leaves_the_old_file(tmp_path):
    def failing():
        yield bytes(64 * TOKEN_BYTES)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write(tmp_path / "a", text(1, 70))
    with pytest.raises(GenerationError, match="No space left"):
        write_slot_file(tmp_path / "a", IDENTITY, text(2, 200), TOKEN_BYTES, failing())
    assert read(tmp_path / "a") == (IDENTITY, text(1, 70), blobs(text(1, 70)))
    assert list(tmp_path.iterdir()) == [tmp_path / "a"]


def test_what_a_killed_save_left_is_removed_once_it_is_old(tmp_path):
    old, recent = tmp_path / "..warmslot-1.tmp", tmp_path / "..warmslot-2.tmp"
    old.touch()
    recent.touch()
    os.utime(old, (0, 0))
    write(tmp_path / "a", text(1, 1))
    assert set(tmp_path.iterdir()) == {recent, tmp_path / "a"}
