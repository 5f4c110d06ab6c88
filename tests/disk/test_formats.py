"""Files as released versions wrote them. A change of format adds fixtures, and changes none."""

import shutil
from pathlib import Path

import pytest

from warmslot.cache.disk import DiskStore
from warmslot.cache.names import Identity, pack
from warmslot.cache.slot_files import SlotFile

FIXTURES = Path(__file__).parent / "fixtures"
IDENTITY = Identity(b"weights", b"numerics")
TOKENS = pack(range(70))
IMAGES = [bytes(range(128)), bytes(range(12))]
CHECKPOINT = 67, IMAGES[1][:6] + b"a state"


@pytest.mark.parametrize("ignored", ["nothing", "index.sqlite"])
def test_pages_of_version_1_are_read(tmp_path, caplog, ignored):
    name = "warmslot-pages-v1"
    shutil.copytree(FIXTURES / name, tmp_path / name, ignore=shutil.ignore_patterns(ignored))
    store, buffer = DiskStore(tmp_path, 1 << 20), memoryview(bytearray(128))
    found = store.find(IDENTITY.root(b"tenant"), TOKENS)
    assert [bytes(buffer[: store.read(key, buffer)]) for key in found.keys] == IMAGES
    assert not caplog.records


def test_a_slot_file_of_version_1_is_read():
    file = SlotFile(FIXTURES / "slot-v1.bin")
    assert (file.identity, file.tokens, list(file.images())) == (IDENTITY, TOKENS, IMAGES)


def test_a_checkpoint_of_version_1_is_read(tmp_path, caplog):
    shutil.copytree(FIXTURES / "checkpoint-v1", tmp_path / "warmslot-pages-v1")
    store, buffer = DiskStore(tmp_path, 1 << 20), memoryview(bytearray(128))
    (place,) = store.checkpoints(IDENTITY.root(b"tenant"), TOKENS)
    assert (place.position, buffer[: store.read(place.key, buffer)]) == CHECKPOINT
    assert not caplog.records


def test_a_slot_file_of_version_2_is_read():
    file = SlotFile(FIXTURES / "slot-v2.bin")
    assert (file.identity, file.tokens, list(file.images())) == (IDENTITY, TOKENS, IMAGES)
    assert list(file.checkpoints()) == [CHECKPOINT]
