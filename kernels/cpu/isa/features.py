"""Chooses the instruction set of the kernels, and holds the tile sizes that suit each one.

The choice follows what numba compiles for: the host, unless NUMBA_CPU_NAME and NUMBA_CPU_FEATURES say otherwise.
"""

from typing import Literal, NamedTuple

from numba.core.registry import cpu_target

Isa = Literal["avx512-vnni", "avx512", "avx2", "portable"]


class Tuning(NamedTuple):
    """How much work each kernel keeps in registers. None of these sizes affects a bit of any result."""

    float_rows: int  # in a tile of a matmul with float weights
    quantised_rows: int  # in a tile of a matmul with quantised weights
    streams: int  # the places at which a matmul of few rows reads its weights at once, since memory is faster so
    attention_tile: tuple[int, int]  # the queries and the vectors of a tile over float KV
    code_tile: tuple[int, int]  # the queries and the lanes of a register, in a tile over quantised KV
    strip_vectors: int  # in a strip of a delta-net's state


TUNINGS: dict[Isa, Tuning] = {
    "avx512-vnni": Tuning(8, 4, streams=4, attention_tile=(6, 4), code_tile=(6, 16), strip_vectors=4),
    "avx512": Tuning(12, 1, streams=4, attention_tile=(6, 4), code_tile=(6, 16), strip_vectors=4),
    "avx2": Tuning(2, 1, streams=2, attention_tile=(6, 1), code_tile=(3, 8), strip_vectors=2),
    "portable": Tuning(1, 1, streams=4, attention_tile=(3, 1), code_tile=(1, 16), strip_vectors=1),
}

_triple, _cpu_name, _feature_list = cpu_target.target_context.codegen().magic_tuple()
FEATURES = {feature[1:] for feature in _feature_list.split(",") if feature.startswith("+")}


def choose_isa(features: set[str]) -> Isa:
    if not {"avx2", "fma", "f16c"} <= features:
        return "portable"
    if not {"avx512f", "avx512bw"} <= features:
        return "avx2"
    return "avx512-vnni" if "avx512vnni" in features else "avx512"


ISA = choose_isa(FEATURES)
TUNING = TUNINGS[ISA]
HAS_SHORT_SUMS = ISA in ("avx512", "avx2")  # quantised products are added in 16 bits: see `short_sums.py`

IS_ZEN = _cpu_name.startswith("znver")
IS_X86 = _triple.startswith("x86")
CONVERTS_F16 = not IS_X86 or "f16c" in FEATURES
