"""Which instructions the kernels may use: those that numba compiles for, which are the host's unless
NUMBA_CPU_NAME and NUMBA_CPU_FEATURES say otherwise."""

from typing import Literal

from numba.core.registry import cpu_target

Isa = Literal["avx512-vnni", "avx512", "avx2", "portable"]

_triple, _cpu_name, _feature_list = cpu_target.target_context.codegen().magic_tuple()
FEATURES = {feature[1:] for feature in _feature_list.split(",") if feature.startswith("+")}


def choose_isa(features: set[str]) -> Isa:
    if not {"avx2", "fma", "f16c"} <= features:
        return "portable"
    if not {"avx512f", "avx512bw"} <= features:
        return "avx2"
    return "avx512-vnni" if "avx512vnni" in features else "avx512"


ISA = choose_isa(FEATURES)
HAS_SHORT_SUMS = ISA in ("avx512", "avx2")

IS_ZEN = _cpu_name.startswith("znver")
IS_X86 = _triple.startswith("x86")
CONVERTS_HALVES = not IS_X86 or "f16c" in FEATURES
