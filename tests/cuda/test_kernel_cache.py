import inspect
from pathlib import Path

import pytest

from warmslot.kernels import cuda
from warmslot.kernels.cuda.runtime import kernel_cache
from warmslot.kernels.cuda.runtime.compile_check import shipped_kernels


def test_the_digest_and_the_list_of_kernels_cover_every_subfolder(monkeypatch):
    sources, hashed = set(Path(cuda.__file__).parent.rglob("*.py")), set()
    declaring = {source for source in sources if "@kernel(" in source.read_text()}
    assert {Path(inspect.getfile(kernel.function)) for kernel in shipped_kernels()} == declaring
    monkeypatch.setattr(Path, "read_bytes", lambda source: hashed.add(source) or b"")
    kernel_cache._sources_digest.__wrapped__()
    assert sources < hashed


def test_no_two_kernels_have_the_name_under_which_they_are_cached():
    assert len({kernel.name for kernel in shipped_kernels()}) == len(shipped_kernels())


@pytest.mark.parametrize("damage", [lambda kept: b"", lambda kept: kept[:-1], lambda kept: kept[:-1] + b"?"])
def test_a_damaged_entry_is_made_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    kernel_cache.cached("a kernel", lambda: b"first")
    assert kernel_cache.cached("a kernel", lambda: b"second") == b"first"
    [entry] = kernel_cache.folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert kernel_cache.cached("a kernel", lambda: b"third") == b"third"
    assert kernel_cache.cached("a kernel", lambda: b"fourth") == b"third"


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert [kernel_cache.cached("a kernel", lambda made=made: made) for made in (b"1", b"2")] == [b"1", b"2"]


def test_a_user_without_a_home_gets_no_cache_in_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert kernel_cache.cached("a kernel", lambda: b"made") == b"made"
    assert not list(tmp_path.iterdir())
