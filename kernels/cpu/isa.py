"""Which instructions the kernels may use: those that numba compiles for, which are the host's unless
NUMBA_CPU_NAME and NUMBA_CPU_FEATURES say otherwise."""

from typing import Literal

from numba.core.registry import cpu_target

Isa = Literal["avx512-vnni", "avx2", "portable"]

_triple, _, _feature_list = cpu_target.target_context.codegen().magic_tuple()
_features = {feature[1:] for feature in _feature_list.split(",") if feature.startswith("+")}


def choose_isa(features: set[str]) -> Isa:
    if not {"avx2", "fma", "f16c"} <= features:
        return "portable"
    return "avx512-vnni" if {"avx512f", "avx512bw", "avx512vnni"} <= features else "avx2"


ISA = choose_isa(_features)
IS_X86 = _triple.startswith("x86")
CONVERTS_HALVES = not IS_X86 or "f16c" in _features
