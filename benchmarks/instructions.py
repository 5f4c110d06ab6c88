"""Counts the instructions that the CPU's matmul takes for each 1,024 products, in its assembly.

    python -m benchmarks.instructions [--isa NAME ...] [--types TYPE ...] [--keep FOLDER]

Kernels are cross-compiled and never run, so any host gives the figures of every instruction set. The unit is a step:
256 columns of a panel of 32 rows. Decode is the function for one row of input. Prefill is the loop over the tallest
tiles, and leaves out the unpacking that all rows share. A loop in there that multiplies runs once for each 32 columns.
The others prefetch or add up steps, and count once.
"""

import argparse
import os
import re
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

from tests.arm.cross_compiler import retarget


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    dots: dict[str, int]  # the products of each instruction that multiplies bytes


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_AVX2 = "+avx,+avx2,+fma,+f16c"
_AVX512 = _AVX2 + ",+avx512f,+avx512bw,+avx512dq,+avx512vl"
TARGETS = {
    "avx512-vnni": Target(_X86, "znver4", _AVX512 + ",+avx512vnni", {"vpdpbusd": 64}),
    "avx512": Target(_X86, "skylake-avx512", _AVX512, {"vpmaddubsw": 64}),
    "avx-vnni": Target(_X86, "alderlake", _AVX2 + ",+avxvnni", {"vpdpbusd": 32}),
    "avx2": Target(_X86, "znver3", _AVX2, {"vpmaddubsw": 32}),
    "neon-i8mm": Target(_ARM, "neoverse-v2", "+dotprod,+i8mm", {"sdot": 16, "smmla": 32}),
    "neon-dotprod": Target(_ARM, "apple-m1", "+dotprod", {"sdot": 16}),
    "portable": Target(_ARM, "cortex-a72", "", {}),
}
TYPES = "q8_0", "q6_k", "q4_k", "q4_0", "iq4_xs"
STEP_PRODUCTS, STEP_CHUNKS = 32 * 256, 8

_MULTIPLIES = re.compile(r"v?(p|f|s|u)?(mul|ml[as]|madd|dot|mmla|dp)")


class Loop:
    """A loop, or a whole function. An instruction belongs to the innermost loop around it."""

    def __init__(self) -> None:
        self.own: Counter[str] = Counter()  # by mnemonic; "spill" counts those that move a vector for lack of registers
        self.inner: list[Loop] = []

    def executed(self) -> Counter[str]:
        """Returns the instructions of one round, if it is a step."""
        total = self.own.copy()
        for loop in self.inner:
            counts = loop.executed()
            rounds = STEP_CHUNKS if any(map(_MULTIPLIES.match, counts)) else 1
            total.update({name: rounds * count for name, count in counts.items()})
        return total


def parse(assembly: str, function: str) -> Loop:
    """Reads the loops from the comments that LLVM writes at the start of each basic block."""
    body = re.search(rf"^{function}\b[^\n]*:.*?^\.Lfunc_end", assembly, re.M | re.S)
    assert body, f"the kernel has no function {function}"
    loops: dict[str, Loop] = defaultdict(Loop)
    for block in re.split(r"^(?=\.LBB\w+:|(?:#|//) %bb\.)", body[0], flags=re.M):
        if "Loop Header" in block:
            name, parents = block[2 : block.index(":")], re.findall(r"Parent Loop (\w+)", block)
            loops[parents[-1] if parents else ""].inner.append(loops[name])
        else:
            name = "".join(re.findall(r"in Loop: Header=(\w+)", block))
        loops[name].own.update(re.findall(r"^\t(?:\{\w+\}\s+)?([a-z]\w*)", block, re.M))
        loops[name].own["spill"] += len(re.findall(r"(?:16|32|64)-byte (?:Folded )?(?:Spill|Reload)", block))
    return loops[""]


def per_1024(counts: Counter[str], rows: int, dots: dict[str, int]) -> tuple[float, float]:
    """Returns the instructions and the spills among them. It fails if the dot products do not add up to the step's."""
    products, found = rows * STEP_PRODUCTS, sum(counts[name] * each for name, each in dots.items())
    assert not dots or found == products, f"the loops hold {found} products, and not {products}"
    return (counts.total() - counts["spill"]) * 1024 / products, counts["spill"] * 1024 / products


def measure(isa: str, kinds: list[str], keep: Path | None) -> list[tuple[tuple[float, float], ...]]:
    """Returns the figures of decode and of prefill for each type. It needs a process to itself."""
    target = TARGETS[isa]
    retarget(*target[:3])

    from numba.core.registry import cpu_target

    from warmslot.kernels.cpu.isa.choice import ISA, TUNING
    from warmslot.kernels.cpu.matmul.gemm import matmul_kernel
    from warmslot.kernels.layouts import INTEGER_TYPES

    assert ISA.name == isa
    cpu_target.target_context.codegen()._tm.set_asm_verbosity(True)
    figures = []
    for kind in kinds:
        with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:  # a cached kernel has no assembly
            assembly = matmul_kernel(kind).compiled._library.get_asm_str()
        if keep:
            (keep / f"{isa}-{kind}.s").write_text(assembly)
        rows, dots = (TUNING.integer_tile[0], target.dots) if kind in INTEGER_TYPES else (TUNING.float_tile[0], {})
        loops = [loop.executed() for loop in parse(assembly, f"rows_{kind}").inner]
        tiles = [counts for counts in loops if any(name.startswith(("prefetch", "prfm")) for name in counts)]
        decode, prefill = parse(assembly, f"row_{kind}").executed(), max(tiles, key=Counter.total)
        figures.append((per_1024(decode, 1, dots), per_1024(prefill, rows, dots)))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--isa", nargs="+", choices=TARGETS, default=[*TARGETS])
    parser.add_argument("--types", nargs="+", default=TYPES)
    parser.add_argument("--keep", type=Path, help="a folder for the assembly")
    arguments = parser.parse_args()
    if arguments.keep:
        arguments.keep.mkdir(parents=True, exist_ok=True)
    print("Instructions for each 1,024 products. Those in brackets spill or reload a vector, and are included.\n")
    print(f"| Instruction set | Work | {' | '.join(arguments.types)} |\n|---|---|{'---:|' * len(arguments.types)}")
    for isa in arguments.isa:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            figures = process.submit(measure, isa, arguments.types, arguments.keep).result()
        for work, row in zip(("decode", "prefill"), zip(*figures, strict=True), strict=True):
            cells = (f"{count:.0f}" + f" ({spills:.0f})" * (round(spills) > 0) for count, spills in row)
            print(f"| `{isa}` | {work} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
