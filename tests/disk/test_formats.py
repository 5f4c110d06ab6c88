"""Files as released versions wrote them. A change of format adds fixtures, and changes none."""

import shutil
from pathlib import Path

import pytest

from warmslot.cache.disk.slot_files import SlotFile, write_slot_file
from warmslot.cache.disk.store import DiskStore
from warmslot.cache.hashes import Identity, pack

FIXTURES = Path(__file__).parent / "fixtures"
IDENTITY = Identity(b"weights", b"numerics")
TOKENS = pack(range(70))
BLOBS = [bytes(range(128)), bytes(range(12))]
CHECKPOINT = 67, BLOBS[1][:6] + b"a state"


@pytest.mark.parametrize("ignored", ["nothing", "index.sqlite"])
def test_pages_of_version_1_are_read(tmp_path, caplog, ignored):
    name = "warmslot-pages-v1"
    shutil.copytree(FIXTURES / name, tmp_path / name, ignore=shutil.ignore_patterns(ignored))
    store, buffer = DiskStore(tmp_path, 1 << 20), memoryview(bytearray(128))
    found = store.find(IDENTITY.namespace(b"tenant"), TOKENS)
    assert [bytes(buffer[: store.read(key, buffer)]) for key in found.keys] == BLOBS
    assert not caplog.records


def test_a_slot_file_of_version_1_is_read():
    file = SlotFile(FIXTURES / "slot-v1.bin")
    assert (file.identity, file.tokens, list(file.blobs())) == (IDENTITY, TOKENS, BLOBS)


def test_a_checkpoint_of_version_1_is_read(tmp_path, caplog):
    shutil.copytree(FIXTURES / "checkpoint-v1", tmp_path / "warmslot-pages-v1")
    store, buffer = DiskStore(tmp_path, 1 << 20), memoryview(bytearray(128))
    (checkpoint,) = store.checkpoints(IDENTITY.namespace(b"tenant"), TOKENS)
    assert (checkpoint.position, buffer[: store.read(checkpoint.key, buffer)]) == CHECKPOINT
    assert not caplog.records


def test_a_slot_file_of_version_2_is_read():
    file = SlotFile(FIXTURES / "slot-v2.bin")
    assert (file.identity, file.tokens, list(file.blobs())) == (IDENTITY, TOKENS, BLOBS)
    assert list(file.checkpoints()) == [CHECKPOINT]


def test_a_slot_file_of_version_3_is_read_and_is_what_is_written(tmp_path):
    file = SlotFile(FIXTURES / "slot-v3.bin")
    assert (file.identity, file.identity.stored, file.tokens) == (IDENTITY, b"stored", TOKENS)
    assert (list(file.blobs()), list(file.checkpoints())) == (BLOBS, [CHECKPOINT])
    write_slot_file(tmp_path / "slot", file.identity, TOKENS, 2, BLOBS, [(CHECKPOINT[0], [CHECKPOINT[1]])])
    assert (tmp_path / "slot").read_bytes() == (FIXTURES / "slot-v3.bin").read_bytes()


@pytest.mark.parametrize(
    ("server", "versions"),
    [
        (Identity(b"weights", b"other numerics", b"stored"), {1, 2, 3}),
        (Identity(b"converted otherwise", b"numerics", b"stored", frozenset([b"weights"])), {1, 2, 3}),
        (Identity(b"configured otherwise", b"numerics", b"stored"), {3}),
        (Identity(b"other", b"numerics", b"other", frozenset([b"other too"])), set()),
    ],
)
def test_which_servers_take_a_slot_file_for_their_models(server, versions):
    saved = {version: SlotFile(FIXTURES / f"slot-v{version}.bin").identity for version in (1, 2, 3)}
    assert {version for version in saved if server.is_model_of(saved[version])} == versions
    assert server not in saved.values()  # so the tokens are computed again
