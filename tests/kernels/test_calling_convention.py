"""Kernels are called with a table of words, so their C functions must take only words, on any target."""

import llvmlite.binding as llvm
import numpy as np
import pytest

from warmslot.kernels.cpu import rows
from warmslot.kernels.cpu.runtime.kernel import Heads, Kernel, Longs, Rows, Work


def echo(work: Work, x: Rows, heads: Heads, out: Longs) -> None:
    out[0], out[1], out[2], out[3], out[4], out[5] = work.first, work.last, work.thread, x[1], heads[1], heads[2]


def test_a_tuple_is_passed_as_its_members(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # a kernel from the cache has no IR to look at
    kernel, out = Kernel(echo), np.zeros(6, np.int64)
    x, heads = np.zeros((2, 7), np.float32)[:, 1:], np.zeros((2, 3, 5), np.uint16)
    kernel.as_function(*Work(11, 12, 13), *kernel.bind(x=x, heads=heads, out=out).arguments)()
    assert out.tolist() == [11, 12, 13, 7, 15, 5]
    module = llvm.parse_assembly(kernel.compiled.inspect_llvm())
    parameters = [str(each.type) for each in module.get_function(kernel.compiled.native_name).arguments]
    assert parameters == ["i64", "i64", "i64", "ptr", "i64", "ptr", "i64", "i64", "ptr"]


def test_an_array_with_gaps_in_its_rows_is_refused():
    x = np.zeros((2, 32), np.float32)
    rows.add.bind(x=x[:, 16:], width=16, out=x)
    with pytest.raises(AssertionError):
        rows.add.bind(x=x[:, ::2], width=16, out=x)
