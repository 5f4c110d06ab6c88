"""The cache of compiled CPU kernels can save time, and can do nothing else."""

import fcntl
import importlib.util
import logging
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from warmslot.kernels.cpu.runtime import compile_cache

ROOT = Path(__file__).parents[2]
MODULE = """
from warmslot.kernels.cpu.runtime.kernel import Kernel, Longs
from warmslot.kernels.paging import PAGE_TOKENS

def variant(factor):
    def scale(out: Longs) -> None:
        out[0] = factor * PAGE_TOKENS

    return Kernel(scale)
"""
IN_A_PROCESS = f"""{MODULE}
import sys, numpy as np
for factor in map(int, sys.argv[1:]):
    kernel, out = variant(factor), np.zeros(1, np.int64)
    kernel.as_function(out)()
    print(out[0], "loaded" if kernel.compiled.cache_hits else "compiled", kernel.compiled.native_name)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    compile_cache._warn_once.cache_clear()
    return tmp_path / "cache/warmslot/kernels"


@pytest.fixture
def module(tmp_path, monkeypatch):
    (path := tmp_path / "scaling.py").write_text(MODULE)
    monkeypatch.setattr(compile_cache, "_IMPORTED_AT", time.time())
    spec = importlib.util.spec_from_file_location(tmp_path.name, path)
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


def is_loaded(module, factor=3):
    """Also checks what the kernel computes."""
    kernel, out = module.variant(factor), np.zeros(1, np.int64)
    kernel.as_function(out)()
    assert out[0] == factor * module.PAGE_TOKENS
    return bool(kernel.compiled.cache_hits)


def test_each_variant_is_compiled_once(module, folder):
    assert [is_loaded(module, factor) for factor in (2, 3, 2, 3)] == [False, False, True, True]


def flip_a_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("damage", [lambda _: b"", lambda old: old[:-100], lambda old: bytes(len(old)), flip_a_bit])
def test_a_damaged_file_is_replaced(module, folder, damage):
    is_loaded(module)
    [path] = folder.glob("*.kernel")
    path.write_bytes(damage(path.read_bytes()))
    assert [is_loaded(module), is_loaded(module)] == [False, True]


def test_another_kernels_file_is_not_run(module, folder):
    is_loaded(module, 2)
    [other] = folder.glob("*.kernel")
    is_loaded(module, 3)
    [path] = set(folder.glob("*.kernel")) - {other}
    other.replace(path)
    assert not is_loaded(module, 3)


def test_a_folder_that_cannot_be_made_costs_one_warning(module, folder, caplog):
    folder.parents[1].write_text("a file in the way stops root too")
    assert [is_loaded(module), is_loaded(module)] == [False, False]
    [record] = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert str(folder) in record.message and "XDG_CACHE_HOME" in record.message


def test_a_user_without_a_home_compiles(module, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "getuid", lambda: 2_000_000_123)
    assert [is_loaded(module), is_loaded(module)] == [False, False]


def test_a_stopped_holder_of_the_lock_is_not_waited_for(module, folder, monkeypatch):
    monkeypatch.setattr(compile_cache, "LOCK_TIMEOUT_S", 0.3)
    is_loaded(module)
    [path] = folder.glob("*.kernel")
    path.unlink()
    with path.with_suffix(".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        began = time.monotonic()
        assert [is_loaded(module), is_loaded(module)] == [False, True]
        assert time.monotonic() - began >= 0.3


def test_an_upgrade_under_a_running_process_stores_no_old_code_as_new(module, folder):
    time.sleep(0.05)  # a file's times come from a coarse clock
    Path(module.__file__).write_text(MODULE.replace("factor *", "factor +"))
    os.utime(module.__file__, (0, 0))  # as rsync, tar and uv leave it
    is_loaded(module)
    assert not list(folder.glob("*.kernel"))


def test_a_link_that_is_turned_to_another_release_stores_no_old_code_as_new(tmp_path, folder):
    copy_kernels(tmp_path / "old")
    copy_kernels(tmp_path / "new", edited="paging.py", addition="PAGE_TOKENS = 7\n")
    (link := tmp_path / "current").symlink_to("old")
    (tmp_path / "next").symlink_to("new")
    script = (
        "import os, runpy, sys; sys.path.insert(0, 'current');"
        "import warmslot.kernels.cpu.runtime.kernel, warmslot.kernels.paging;"
        "os.rename('next', 'current'); runpy.run_path('current/main.py', run_name='__main__')"
    )
    old = subprocess.check_output([sys.executable, "-c", script, "1"], cwd=tmp_path, text=True)
    assert old.split()[0] != "7" and run_in(link, 1)[0][0] == "7"


def test_another_cpu_gets_its_own_file(module, folder, monkeypatch):
    is_loaded(module)
    codegen = compile_cache.cpu_target.target_context.codegen()
    triple, name, features = codegen.magic_tuple()
    for other in ((triple, f"{name}2", features), (triple, name, f"{features},+more")):
        monkeypatch.setattr(codegen, "magic_tuple", lambda other=other: other)
        assert not is_loaded(module)


def copy_kernels(copy, edited="", addition=""):
    shutil.copytree(ROOT / "kernels", copy / "warmslot/kernels", copy_function=shutil.copy)
    (copy / "warmslot/__init__.py").touch()
    (copy / "main.py").write_text(IN_A_PROCESS)
    if edited:
        with (copy / "warmslot/kernels" / edited).open("a") as source:
            source.write(addition)
    return copy


def run_in(copy, *factors):
    output = subprocess.check_output([sys.executable, "main.py", *map(str, factors)], cwd=copy, text=True)
    return [line.split() for line in output.splitlines()]


def test_the_key_is_the_content_of_the_sources_and_not_their_place(tmp_path, folder):
    def run_a_copy(name, *factors, **edit):
        return run_in(copy_kernels(tmp_path / name, **edit), *factors)

    [[value, how, symbol]] = run_a_copy("first", 1)
    assert how == "compiled"
    other, same = run_a_copy("second", 2, 1, edited="draws.py", addition="UNRELATED = 1\n")
    assert same == [value, "loaded", symbol]
    assert other[2] != symbol  # though each was the first kernel of its process
    [changed] = run_a_copy("third", 1, edited="paging.py", addition="PAGE_TOKENS = 7\n")
    assert changed[:2] == ["7", "compiled"]
