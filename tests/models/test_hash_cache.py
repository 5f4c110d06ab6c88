"""An unchanged file is hashed once, and the cache never gives the hashes of other bytes."""

import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from gguf import GGMLQuantizationType as TensorType
from xxhash import xxh3_128_hexdigest

from tests.models.support import load
from tests.tiny_models import write_tiny_model
from warmslot.models.identity import Digests
from warmslot.models.loaders import hash_cache
from warmslot.models.loaders.hash_cache import tensor_hashes
from warmslot.models.loaders.tensors import StoredTensor, Tensor
from warmslot.models.loaders.views import Picked

SIZE = 1 << 20
UNSAMPLED = 5000  # an offset that the stamp's samples do not cover


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The cache's folder. Its clock is a minute ahead, so no file counts as just written."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(hash_cache, "time", SimpleNamespace(time_ns=lambda: time.time_ns() + 60 * 10**9))
    return tmp_path / "cache/warmslot/hashes"


@pytest.fixture
def hashed(monkeypatch):
    """The names of the tensors that have been read for their hashes."""
    names, real = [], Tensor.hashed
    monkeypatch.setattr(Tensor, "hashed", lambda tensor: names.append(tensor.name) or real(tensor))
    return names


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "weights").write_bytes(np.random.default_rng(0).bytes(SIZE))
    return path


def whole(file):
    return [StoredTensor("all", TensorType.F32, (SIZE // 1024, 256), str(file), 0)]


def true_hashes(file):
    return [xxh3_128_hexdigest(file.read_bytes())]


def await_the_next_tick(file):
    while (probe := file.with_name("probe")).touch() or probe.stat().st_ctime_ns <= file.stat().st_ctime_ns:
        time.sleep(0.001)


def rewrite_in_place(file):
    before = file.stat()
    await_the_next_tick(file)
    with file.open("r+b") as opened:
        opened.seek(UNSAMPLED)
        opened.write(b"other bytes")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_second_start_reads_no_matrix(tmp_path, hashed):
    model = write_tiny_model(tmp_path)
    first = Digests(load(model).weights)
    assert hashed
    hashed.clear()
    second = Digests(load(model).weights)
    assert not hashed
    assert (second.stored(), second.loaded()) == (first.stored(), first.loaded())


def test_a_file_rewritten_in_place_under_its_old_mtime_is_hashed_again(file, folder):
    before = tensor_hashes(whole(file))
    rewrite_in_place(file)
    assert before != tensor_hashes(whole(file)) == true_hashes(file)
    assert len(list(folder.iterdir())) == 1


def test_a_write_through_a_map_that_was_already_open_is_noticed(file):
    with file.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as content:
        content[UNSAMPLED] ^= 1
        tensor_hashes(whole(file))
        await_the_next_tick(file)
        stamped_ns = file.stat().st_ctime_ns
        content[UNSAMPLED] ^= 1
    if file.stat().st_ctime_ns == stamped_ns and "tmpfs" in filesystem_of(file):
        pytest.skip("tmpfs does not track writes through a map")
    assert tensor_hashes(whole(file)) == true_hashes(file)


def filesystem_of(file):
    mounts = [each for each in psutil.disk_partitions(all=True) if file.is_relative_to(each.mountpoint)]
    return max(mounts, key=lambda each: len(each.mountpoint)).fstype


def test_a_file_that_changes_while_it_is_hashed_is_not_kept(file, folder, monkeypatch):
    real = Tensor.hashed
    monkeypatch.setattr(Tensor, "hashed", lambda tensor: (real(tensor), rewrite_in_place(file))[0])
    tensor_hashes(whole(file))
    assert not folder.exists()


def test_a_file_that_was_just_written_is_not_kept(file, folder, monkeypatch):
    monkeypatch.setattr(hash_cache, "time", SimpleNamespace(time_ns=lambda: file.stat().st_ctime_ns + 1_000_000))
    assert tensor_hashes(whole(file)) == true_hashes(file)
    assert not folder.exists()


def test_other_rows_or_factors_of_the_same_file_have_their_own_hashes(file):
    [tensor] = whole(file)
    views = [tensor, replace(tensor, factors=(2.0,)), *(Picked.of(tensor, 2, range(at, at + 1)) for at in (0, 1))]
    assert len({tensor_hashes([view])[0] for view in views}) == len(views)


@pytest.mark.parametrize("fault", ["empty", "flipped", "another version"])
def test_a_bad_entry_is_replaced(file, folder, hashed, monkeypatch, fault):
    tensor_hashes(whole(file))
    [entry] = folder.iterdir()
    if fault == "another version":
        monkeypatch.setattr(hash_cache, "FORMAT_VERSION", hash_cache.FORMAT_VERSION + 1)
    else:
        entry.write_bytes(b"" if fault == "empty" else entry.read_bytes()[:-1] + b"x")
    assert tensor_hashes(whole(file)) == tensor_hashes(whole(file)) == true_hashes(file)
    assert len(hashed) == 2


def test_a_cache_that_cannot_be_written_costs_a_warning(file, tmp_path, caplog):
    (tmp_path / "cache").touch()  # permissions would not stop root
    assert tensor_hashes(whole(file)) == true_hashes(file)
    assert "hashes the weights again" in caplog.text


def test_starts_at_the_same_time_agree(file, folder, caplog):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(tensor_hashes, [whole(file)] * 32)) == [true_hashes(file)] * 32
    assert len(list(folder.iterdir())) == 1 and not caplog.text


def test_the_cache_is_bounded(file, folder, monkeypatch):
    monkeypatch.setattr(hash_cache, "MAX_ENTRIES", 2)
    for name in "abc":
        tensor_hashes([replace(whole(file)[0], name=name)])
    assert len(list(folder.iterdir())) == 2
