import fcntl
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys

import pytest

from tests.disk.support import (
    ROOT,
    Clock,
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
    use,
)
from warmslot.cache.disk import folder as disk_folder
from warmslot.cache.disk.file_format import HEADER_BYTES, preamble
from warmslot.cache.disk.store import prepare_folder
from warmslot.cache.hashes import chain
from warmslot.settings import DiskSettings

CHAT, OTHER = text(1, 250), text(2, 100)

PROCESSES = multiprocessing.get_context("forkserver")


def start(target, *arguments):
    PROCESSES.set_forkserver_preload([__name__])
    process = PROCESSES.Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


def exit_code(process):
    process.join(60)
    return process.exitcode


def restart(folder):
    prepare_folder(DiskSettings(str(folder), space_mb=100))


def flip(path, at):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 0x10]), at)


@pytest.fixture
def store(tmp_path):
    store = open_store(tmp_path)
    assert save(store, CHAT) and save(store, OTHER)
    yield store
    store.close()


DAMAGE = {
    **{f"byte {at}": lambda path, at=at: flip(path, at) for at in (0, 8, 12, 16, 48, 52, 56, 64, 320, 336, 8000)},
    **{f"length {size}": lambda path, size=size: os.truncate(path, size) for size in (0, HEADER_BYTES, 8000, 9000)},
    "deleted": lambda path: path.unlink(),
    "swapped": lambda path: shutil.copy(page_file(path.parent.parent, OTHER, 0), path),
    "pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_page_is_discarded_with_those_after_it(store, tmp_path, damage):
    DAMAGE[damage](page_file(tmp_path, CHAT, 1))
    assert load(store, CHAT) == 64
    assert (store.find(ROOT, CHAT).tokens, len(page_files(tmp_path)), load(store, OTHER)) == (64, 3, 100)
    assert_sound(tmp_path)
    assert save(store, CHAT) and load(store, CHAT) == 250


def test_a_save_replaces_a_deleted_page(store, tmp_path):
    page_file(tmp_path, CHAT, 1).unlink()
    assert store.missing(list(chain(ROOT, CHAT))) == [1]
    assert save(store, CHAT) and load(store, CHAT) == 250


@pytest.mark.parametrize(
    "damage",
    [lambda path: path.unlink(), lambda path: os.truncate(path, 0), lambda path: path.write_bytes(b"junk" * 9000)],
    ids=["deleted", "emptied", "overwritten"],
)
def test_a_lost_index_is_rebuilt_under_running_stores(store, tmp_path, damage):
    other = open_store(tmp_path)
    assert load(other, CHAT) == 250
    page_file(tmp_path, CHAT, 2).unlink()
    damage(pages_folder(tmp_path) / "index.sqlite")
    assert (store.find(ROOT, CHAT).tokens, load(other, OTHER)) == (128, 100)
    assert save(other, text(3, 70)) and load(store, text(3, 70)) == 70
    assert_sound(tmp_path)


def test_no_damage_to_the_index_raises_gives_wrong_data_or_survives_a_restart(store, tmp_path):
    rng, index = random.Random(0), pages_folder(tmp_path) / "index.sqlite"
    for _ in range(int(os.environ.get("WARMSLOT_INDEX_FLIPS", 40))):
        flip(index, rng.choice([at for at, byte in enumerate(index.read_bytes()) if byte]))
        running = open_store(tmp_path, 7)
        load(running, CHAT)
        use(running, OTHER)
        save(running, text(3, 130))
        running.forget(ROOT, text(3, 130))
        restart(tmp_path)
        assert_sound(tmp_path)
        running = open_store(tmp_path)
        assert save(running, CHAT) and save(running, OTHER) and load(running, CHAT) == 250


def test_the_folder_may_be_deleted_under_a_running_store(store, tmp_path):
    shutil.rmtree(tmp_path)
    assert load(store, CHAT) == 0
    assert save(store, CHAT) and load(store, CHAT) == 250


def test_other_versions_and_the_users_files_are_left_alone(store, tmp_path):
    page = page_file(tmp_path, CHAT, 1)
    foreign = {
        page: preamble(b"WSLOTPAG", 2) + page.read_bytes()[16:],
        tmp_path / page.name: b"the user's",
        tmp_path / "warmslot-pages-v2" / page.name: b"a later release's",
        pages_folder(tmp_path) / "notes.kv": b"the user's",
    }
    for path, content in foreign.items():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    assert load(store, CHAT) == 64
    assert not save(store, CHAT)
    (pages_folder(tmp_path) / "index.sqlite").unlink()
    restart(tmp_path)
    assert store.find(ROOT, CHAT).tokens == 64
    assert save(open_store(tmp_path, 4), text(3, 256))
    assert {path: path.read_bytes() for path in foreign} == foreign


def test_a_suspended_writer_stops_saves_but_not_loads(store, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_folder, "LOCK_TIMEOUT_S", 0.01)
    descriptor = os.open(pages_folder(tmp_path), os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    assert not save(store, text(3, 64))
    assert load(store, CHAT) == 250
    os.close(descriptor)
    assert save(store, text(3, 64))


def write_on_a_full_disk(folder, limit_bytes):
    store, (key,) = open_store(folder, 1000), chain(ROOT, text(3, 64))
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit_bytes, resource.RLIM_INFINITY))
    assert not store.write(key, bytes(1 << 20))
    use(store, CHAT)
    restart(folder)
    assert load(store, CHAT) == 250
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert save(store, text(4, 64))


@pytest.mark.parametrize("limit_bytes", [0, 500_000], ids=["for the index", "for the page"])
def test_a_full_disk_costs_only_that_entry(store, tmp_path, limit_bytes):
    assert exit_code(start(write_on_a_full_disk, tmp_path, limit_bytes)) == 0
    assert [load(store, packed) for packed in (CHAT, OTHER, text(3, 64), text(4, 64))] == [250, 100, 0, 64]
    assert {path.name for path in pages_folder(tmp_path).iterdir() if path.suffix != ".kv"} == {"index.sqlite"}
    assert_sound(tmp_path)


def save_until_killed(folder, calls):
    """Dies just before its nth call that can change the folder."""

    def count(_frame, event, function):
        nonlocal calls
        if event != "c_call":
            return
        is_update = function.__name__ == "execute" and _frame.f_code.co_name in ("add", "remove")
        if is_update or function.__name__ in ("write", "replace", "unlink", "close"):
            calls -= 1
            if not calls:
                os.kill(os.getpid(), signal.SIGKILL)

    store = open_store(folder, 6, Clock())
    sys.setprofile(count)
    save(store, CHAT + text(3, 70))


def test_a_kill_at_any_point_of_a_save_costs_only_the_page_being_written(tmp_path):
    original, longer, orphans = tmp_path / "original", CHAT + text(3, 70), 0
    store = open_store(original)
    assert save(store, OTHER) and save(store, CHAT)
    for calls in range(1, 100):
        folder = shutil.copytree(original, tmp_path / str(calls))
        if (code := exit_code(start(save_until_killed, folder, calls))) == 0:
            break
        assert code == -signal.SIGKILL
        orphans += (pages_folder(folder) / "incoming.tmp").exists()
        assert len(page_files(folder)) + (pages_folder(folder) / "incoming.tmp").exists() <= 6
        store = open_store(folder, 6)
        if calls % 2:
            restart(folder)
            assert_sound(folder)
        assert load(store, longer) >= 192 and load(store, OTHER) >= 64
        assert save(store, longer) and load(store, longer) == 320
        assert not (pages_folder(folder) / "incoming.tmp").exists()
        assert_sound(folder)
    assert code == 0 and orphans


def serve(folder, seed):
    restart(folder)
    rng, store, hits = random.Random(seed), open_store(folder, 12), 0
    for _ in range(60):
        packed = text(rng.randrange(3), rng.choice([64, 128])) + text(rng.randrange(4), rng.randrange(200))
        hits += load(store, packed)
        use(store, packed)
        save(store, packed)
        if rng.random() < 0.1:
            store.forget(ROOT, packed)
    assert hits


def test_servers_share_a_folder_and_its_budget(tmp_path):
    assert [exit_code(server) for server in [start(serve, tmp_path, seed) for seed in range(3)]] == [0, 0, 0]
    assert page_files(tmp_path) and bytes_on_disk(tmp_path) <= budget(12)
    assert_sound(tmp_path)
