"""What can be checked of NEON quickly and without an emulator."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from benchmarks.instructions import parse
from tests.arm.sysroot import ROOT
from warmslot.kernels.cpu.isa import arm_features
from warmslot.kernels.cpu.runtime import darwin

CHOOSE = """
import sys
from tests.arm.cross_compiler import retarget
retarget("aarch64-unknown-linux-gnu", sys.argv[1], "+dotprod,+i8mm")
from warmslot.kernels.cpu.isa.choice import ISA
print(ISA.name)
"""

ASSEMBLY = """
f:
\tldr\tq0, [x0]
.LBB0_1:                                // =>This Loop Header: Depth=1
\tsdot\tv1.4s, v0.16b, v2.4b[0]
.LBB0_2:                                //   Parent Loop BB0_1 Depth=1
                                        // =>  This Inner Loop Header: Depth=2
\tprfm\tpldl1keep, [x1]
// %bb.3:                               //   in Loop: Header=BB0_1 Depth=1
\tstr\tq1, [sp]                         // 16-byte Spill
// %bb.4:
\tret
.Lfunc_end0:
"""


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize(("has_i8mm", "features"), [(b"\0", ["dotprod"]), (b"\1", ["dotprod", "i8mm"])])
def test_macos_is_asked_for_the_features(monkeypatch, has_i8mm, features):
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    monkeypatch.setattr(arm_features, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(
        darwin, "sysctl", {"hw.optional.arm.FEAT_DotProd": b"\1", "hw.optional.arm.FEAT_I8MM": has_i8mm}.get
    )
    assert arm_features.arm_features() == features


def test_apples_chips_leave_i8mm_unused():
    assert python("-c", CHOOSE, "apple-m2") == "neon-dotprod\n"


def test_a_loop_that_multiplies_counts_once_for_each_chunk():
    assert parse(ASSEMBLY, "f").executed() == {"ldr": 1, "ret": 1, "sdot": 8, "prfm": 8, "str": 8, "spill": 8}


@pytest.mark.slow
def test_every_product_is_an_sdot_or_an_smmla():
    """The benchmark fails if those instructions do not add up to the products."""
    assert "| `neon-i8mm` | prefill |" in python("-m", "benchmarks.instructions", "--isa=neon-i8mm", "--types=q4_0")
