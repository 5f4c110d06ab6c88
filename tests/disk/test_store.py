import random
import shutil
import stat
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.disk.support import (
    ROOT,
    Clock,
    assert_sound,
    blob_of,
    budget,
    bytes_on_disk,
    load,
    open_store,
    page_files,
    pages_folder,
    save,
    text,
    use,
)
from warmslot.cache.disk.store import DiskStore, prepare_folder
from warmslot.cache.hashes import Identity, chain, pack, shared_tokens
from warmslot.errors import StartupError
from warmslot.settings import DiskSettings

HOUR_S = 3600


def test_the_longest_prefix_is_found_to_the_token(tmp_path):
    rng, store, saved = random.Random(0), open_store(tmp_path, 1000), [b""]
    for _ in range(150):
        stem = rng.choice(saved)
        tail = pack(rng.choice([1, 2, 256, 257, 65536]) for _ in range(rng.choice([0, 1, 3, 64, 70])))
        packed = stem[: 4 * rng.choice([len(stem), rng.randrange(200)])] + tail
        assert load(store, packed) == max(shared_tokens(packed, other) for other in saved)
        assert save(store, packed)
        assert store.missing(list(chain(ROOT, packed))) == []
        saved.append(packed)
    keys = {key for packed in saved for key in chain(ROOT, packed)}
    superseded = {a for a in keys for b in keys if a != b and a.parent == b.parent and b.tokens.startswith(a.tokens)}
    assert superseded
    assert {path.stem for path in page_files(tmp_path)} == {key.hash.hex() for key in keys - superseded}
    assert_sound(tmp_path)


@pytest.mark.parametrize(
    "root",
    [
        Identity(b"other", b"numerics").namespace(b""),
        Identity(b"weights", b"other").namespace(b""),
        Identity(b"weights", b"numerics").namespace(b"tenant"),
    ],
)
def test_other_weights_numerics_and_tenants_miss(tmp_path, root):
    store = open_store(tmp_path)
    save(store, text(1, 100))
    assert store.find(root, text(1, 100)) == ([], 0)
    store.forget(root, text(1, 100))
    assert load(store, text(1, 100)) == 100


def test_only_the_owner_can_read(tmp_path):
    prepare_folder(DiskSettings(str(tmp_path / "cache")))
    save(open_store(tmp_path / "cache"), text(1, 100))
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_forgetting_keeps_what_others_continue_from(tmp_path):
    store, system = open_store(tmp_path), text(1, 128)
    save(store, system + text(2, 100))
    save(store, system + text(3, 100))
    store.forget(ROOT, system + text(2, 101))
    assert (load(store, system + text(2, 100)), load(store, system + text(3, 100))) == (128, 228)
    store.forget(ROOT, system + text(3, 100))
    assert page_files(tmp_path) == []


def test_the_budget_holds_on_the_disk_itself(tmp_path):
    rng, store, saved = random.Random(1), open_store(tmp_path, 40), [b""]
    for seed in range(120):
        saved.append(rng.choice(saved)[: 4 * rng.randrange(600)] + text(seed, rng.randrange(1, 300)))
        assert save(store, saved[-1])
        use(store, rng.choice(saved))
        assert bytes_on_disk(tmp_path) <= budget(40)
    assert len(page_files(tmp_path)) >= 38
    assert_sound(tmp_path)


def test_a_sequence_larger_than_the_budget_keeps_its_longest_prefix(tmp_path):
    store = open_store(tmp_path, 10)
    save(store, text(1, 300))
    assert not save(store, text(2, 2000))
    assert load(store, text(2, 2000)) == 640
    assert_sound(tmp_path)


@pytest.mark.parametrize("chats", [[128] * 20, [5000]], ids=["many", "huge"])
def test_a_popular_system_prompt_outlives_one_off_chats(tmp_path, chats):
    clock = Clock()
    store, popular, ignored = open_store(tmp_path, 20, clock), text(1, 256), text(2, 256)
    save(store, popular)
    save(store, ignored)
    for _ in range(10):
        use(store, popular)
    for seed, count in enumerate(chats, 10):
        clock.now_s += 60
        save(store, text(seed, count))
        assert load(store, text(seed, count)) == min(count, 16 * 64)
    assert (load(store, popular), load(store, ignored)) == (256, 0)


def test_the_older_of_two_equals_goes_first_and_from_its_end(tmp_path):
    clock = Clock()
    store = open_store(tmp_path, 8, clock)
    for seed in (1, 2):
        save(store, text(seed, 256))
    for seed in (2, 1):
        clock.now_s += 3 * HOUR_S
        use(store, text(seed, 256))
    save(store, text(3, 128))
    assert [load(store, text(seed, 256)) for seed in (1, 2, 3)] == [256, 128, 128]


def test_a_page_that_saves_little_compute_goes_first(tmp_path):
    store = open_store(tmp_path, 2)
    for seed, count in ((1, 64), (2, 2), (3, 64)):
        save(store, text(seed, count))
    assert [load(store, text(seed, 64)) for seed in (1, 2, 3)] == [64, 0, 64]


def test_a_longer_page_inherits_the_hits_of_the_one_that_it_supersedes(tmp_path):
    store = open_store(tmp_path, 2)
    save(store, text(1, 40))
    for _ in range(8):
        use(store, text(1, 40))
    for seed in (1, 2, 3):
        save(store, text(seed, 64))
    assert [load(store, text(seed, 64)) for seed in (1, 2, 3)] == [64, 0, 64]


@pytest.mark.parametrize(("idle_s", "kept"), [(0, 15), (48 * HOUR_S, 20), (-1e8, 15)])
def test_old_favourites_do_not_block_a_new_sequence(tmp_path, idle_s, kept):
    clock = Clock()
    store = open_store(tmp_path, 20, clock)
    save(store, text(1, 1280))
    for _ in range(100):
        use(store, text(1, 1280))
    clock.now_s += idle_s
    save(store, text(5, 1280))
    assert load(store, text(5, 1280)) == kept * 64


def test_two_live_chats_soon_displace_a_dead_favourite(tmp_path):
    store = open_store(tmp_path, 12)
    save(store, text(1, 768))
    for _ in range(100):
        use(store, text(1, 768))
    for seed in (2, 3) * 10:
        use(store, text(seed, 320))
        save(store, text(seed, 320))
    assert [load(store, text(seed, 320)) for seed in (2, 3)] == [320, 320]


def test_a_save_stops_when_another_process_evicts_its_start(tmp_path):
    store, other, keys = open_store(tmp_path), open_store(tmp_path), list(chain(ROOT, text(1, 256)))
    save(other, text(1, 128))
    assert store.missing(keys) == [2, 3]
    other.forget(ROOT, text(1, 128))
    assert not store.write(keys[2], blob_of(keys[2]))
    assert page_files(tmp_path) == []


def test_a_restart_with_a_smaller_budget_evicts_at_once(tmp_path):
    save(open_store(tmp_path, 200), text(1, 6400))
    assert prepare_folder(DiskSettings(str(tmp_path), space_mb=1)) == 1 << 20
    assert load(DiskStore(tmp_path, 1 << 20), text(1, 6400)) == 74 * 64
    assert bytes_on_disk(tmp_path) <= 1 << 20


@pytest.mark.parametrize(("free", "expected"), [(20 << 30, 10 << 30), (4000 << 30, 64 << 30)])
def test_the_default_budget_follows_the_free_space_but_not_its_own_use_of_it(tmp_path, monkeypatch, free, expected):
    def usage(_):
        return SimpleNamespace(free=free - sum(path.stat().st_size for path in pages_folder(tmp_path).iterdir()))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    assert prepare_folder(DiskSettings(str(tmp_path))) == expected
    save(open_store(tmp_path), text(1, 640))
    assert prepare_folder(DiskSettings(str(tmp_path))) == expected


def test_an_unusable_folder_is_refused_at_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=r"--kv-disk-dir .*Not a directory"):
        prepare_folder(DiskSettings(str(tmp_path / "file" / "cache")))


def test_slots_can_import_it_without_numpy():
    code = "import sys, warmslot.cache.disk.store, warmslot.cache.disk.slot_files; assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
