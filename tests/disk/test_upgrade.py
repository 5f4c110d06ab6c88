"""What a release that computes other bits does with the pages and slot files that users already have."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.disk.released import MODELS, PROMPT, RELEASED, write_model
from tests.disk.support import Clock, budget, load, page_files, pages_folder, save, text
from tests.http.wire import fresh_salt, sampled
from tests.server import Server, wait_until
from warmslot.cache.disk.folder import CacheFolder
from warmslot.cache.disk.index import HALF_LIFE_S
from warmslot.cache.disk.numerics import UNRECORDED, is_outdated
from warmslot.cache.disk.slot_files import SlotFile
from warmslot.cache.disk.store import DiskStore
from warmslot.cache.hashes import Identity, chain, pack
from warmslot.kernels.cpu.runner import NUMERICS_VERSION, CpuRunner

OLD, NEW = "cpu/avx512-vnni/2", "cpu/avx512-vnni/3"
TOKENS = text(1, 128)
STEPS = "llamacpp:n_decode_total"


def root(name):
    return Identity(name.encode(), b"numerics").namespace(b"")


def released_root(name):
    return SlotFile(RELEASED / f"{name}.bin").identity.namespace(b"")


def store_of(folder, numerics, pages=100, half_lives_ago=0):
    clock = Clock()
    clock.now_s -= half_lives_ago * HALF_LIFE_S
    return closing(DiskStore(folder, budget(pages), clock, numerics=numerics))


def saved_by(folder, numerics, name, **options):
    with store_of(folder, numerics, **options) as store:
        assert save(store, TOKENS, root(name))


def start(folder, numerics, own_root=b"no pages yet"):
    with store_of(folder, numerics) as store:
        store.mark_outdated(own_root)


def hit(folder, numerics, namespace, packed=TOKENS, times=1):
    with store_of(folder, numerics) as store:
        for _ in range(times):
            store.touch(store.find(namespace, packed).keys)


def eviction_order(folder):
    """Evicts everything, and returns the namespace of each page or checkpoint in the order in which they went."""
    with closing(cache := CacheFolder(folder, Clock())):
        index, order = cache.index(), []
        index.check()
        parents = {entry.hash: entry.parent for entry in index.entries()}
        while leaf := index.cheapest_leaf(but=()):
            cache.remove(index, namespace := leaf.hash)
            while namespace in parents:
                namespace = parents[namespace]
            order.append(namespace)
    return order


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "released")


@pytest.mark.parametrize(
    ("saved", "current", "expected"),
    [
        (OLD, NEW, True),
        ("cpu/avx2/9", "cpu/portable/10", True),
        ("cuda/sm_90/1/fast-prefill", "cuda/sm_120/2", True),
        ("cuda/sm_90/2/experts-3-on-cpu/avx2/2", "cuda/sm_90/2/experts-3-on-cpu/avx2/3", True),
        ("cpu/avx2/3 for 4 layers, then cuda/sm_90/1", "cuda/sm_90/2", True),
        ("cpu/avx2/2, drafted by cpu/avx2/2 with kv=f16", NEW, True),
        ("reference/avx512/short/1", "reference/avx2/long/2", True),
        (UNRECORDED, NEW, True),
        (UNRECORDED, "cuda/sm_90/2", True),
        (UNRECORDED, OLD, False),
        (NEW, OLD, False),
        ("cpu/avx2/3", NEW, False),
        ("cuda/sm_90/2", NEW, False),
        ("cuda/sm_90/2", "cuda/sm_90/2/experts-1-on-cpu/avx2/3", False),
    ],
)
def test_only_a_lower_version_of_the_same_backend_is_outdated(saved, current, expected):
    assert is_outdated(saved, current) == expected


def test_the_version_is_found_in_the_numerics_of_this_cpu():
    saved = [f"cpu/any/{version}" for version in (NUMERICS_VERSION - 1, NUMERICS_VERSION)]
    assert [is_outdated(each, CpuRunner.numerics) for each in saved] == [True, False]


def test_popular_old_pages_make_room_before_stale_ones_that_can_still_be_used(tmp_path):
    usable = {"another model": NEW, "another cpu": "cpu/avx2/3", "a gpu": "cuda/sm_90/2", "a later one": "cpu/avx2/4"}
    for name, numerics in usable.items():
        saved_by(tmp_path, numerics, name, half_lives_ago=100)
    saved_by(tmp_path, OLD, "old")
    hit(tmp_path, OLD, root("old"), times=20)
    start(tmp_path, NEW)
    saved_by(tmp_path, NEW, "own", pages=10)
    with store_of(tmp_path, NEW) as store:
        assert [name for name in [*usable, "old", "own"] if load(store, TOKENS, root(name)) < 128] == ["old"]
        assert load(store, TOKENS, root("old")) == 0


def test_old_pages_stay_while_there_is_room_and_a_server_that_still_hits_them_keeps_them(tmp_path):
    saved_by(tmp_path, NEW, "stale", half_lives_ago=100)
    saved_by(tmp_path, OLD, "in use")
    saved_by(tmp_path, OLD, "unused")
    start(tmp_path, NEW)
    start(tmp_path, NEW)
    hit(tmp_path, OLD, root("in use"))
    assert eviction_order(tmp_path) == [root(name) for name in ("unused", "stale", "in use") for _ in range(2)]


def test_a_released_index_is_migrated_in_place_and_its_pages_go_first(released, caplog):
    def schema_and_version():
        with closing(sqlite3.connect(pages_folder(released) / "index.sqlite")) as db:
            return {*db.execute("SELECT sql FROM sqlite_master")}, db.execute("PRAGMA user_version").fetchone()

    schema, version = schema_and_version()
    saved_by(released, NEW, "another model")
    for name in MODELS:  # so that, were they current, they would be the last to go
        hit(released, UNRECORDED, released_root(name), pack(PROMPT), times=20)
    start(released, NEW)
    new_schema, new_version = schema_and_version()
    assert new_schema > schema and new_version == version == (1,)  # so the release can still open it
    order = eviction_order(released)
    assert set(order[:5]) == set(map(released_root, MODELS)) and order[5:] == [root("another model")] * 2
    assert not caplog.records


@pytest.mark.parametrize("claims_by", ["starting", "a hit"])
def test_released_pages_get_their_rank_back_from_a_backend_that_has_not_changed(released, claims_by):
    start(released, NEW)
    if claims_by == "starting":
        start(released, "cuda/sm_90/1", released_root("hybrid"))
    else:
        hit(released, "cuda/sm_90/1", released_root("hybrid"), pack(PROMPT[:64]))
    start(released, NEW)
    with closing(cache := CacheFolder(released, Clock())):
        index = cache.index()
        marked = {entry.hash for entry in index.entries() if entry.heat < -1000}
    assert marked == {key.hash for key in chain(released_root("dense"), pack(PROMPT))}


def test_a_rebuilt_index_takes_no_page_for_old(tmp_path):
    saved_by(tmp_path, NEW, "another model")
    (pages_folder(tmp_path) / "index.sqlite").unlink()
    start(tmp_path, NEW)
    with closing(cache := CacheFolder(tmp_path, Clock())):
        assert [entry.heat > -1000 for entry in cache.index().entries()] == [True] * 2


def test_a_namespace_is_forgotten_with_its_last_page(tmp_path):
    saved_by(tmp_path, OLD, "old")
    start(tmp_path, NEW)
    assert len(eviction_order(tmp_path)) == 2
    with closing(sqlite3.connect(pages_folder(tmp_path) / "index.sqlite")) as db:
        assert db.execute("SELECT * FROM namespaces_v1").fetchall() == []


@pytest.mark.slow
@pytest.mark.parametrize(("name", "slot_file_version"), [("dense", 1), ("hybrid", 2)])
def test_a_server_recomputes_what_the_release_stored_and_evicts_it_first(released, tmp_path, name, slot_file_version):
    assert (released / f"{name}.bin").read_bytes()[8] == slot_file_version
    old_files = page_files(released)
    saved_by(released, CpuRunner.numerics, "another model")
    for each in MODELS:
        hit(released, UNRECORDED, released_root(each), pack(PROMPT), times=20)

    flags = "-m", write_model(tmp_path / "model", name), "--device", "cpu", "-np", 1, "-c", 256, "-b", 16, "-t", 1
    flags += "--kv-disk-dir", released, "--kv-cache-min-tokens", 64, "--slot-save-path", released, "--metrics"
    with Server(*flags) as server:
        body, salt = {"prompt": [*PROMPT, 5], "seed": 1, "ignore_eos": True}, fresh_salt()
        steps = server.metrics()[STEPS]
        assert server.json("/slots/0?action=restore", {"filename": f"{name}.bin"})["n_restored"] == len(PROMPT)
        wait_until(lambda: server.metrics()[STEPS] - steps > len(PROMPT) // 16)  # its KV was not used
        restored = sampled(server, body)
        server.json("/slots/0?action=erase", {})
        cold, cached_tokens = sampled(server, body)
        assert cached_tokens == 0 and restored == (cold, len(PROMPT)) and cold == sampled(server, body | salt)[0]
    assert not [line for line in server.log if " W " in line or "Traceback" in line]

    assert set(page_files(released)) > set(old_files)  # the erase would have found them, had they been this server's
    with closing(sqlite3.connect(pages_folder(released) / "index.sqlite")) as db:
        recorded = [numerics for (numerics,) in db.execute("SELECT numerics FROM namespaces_v1 WHERE NOT is_outdated")]
    assert recorded == [CpuRunner.numerics] * 3  # those of the other model and of the server's two tenants
    assert set(eviction_order(released)[len(old_files) :]).isdisjoint(map(released_root, MODELS))
