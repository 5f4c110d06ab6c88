"""The CPU that numba compiles for: the host, unless NUMBA_CPU_NAME and NUMBA_CPU_FEATURES say otherwise."""

from numba.core.registry import cpu_target

_triple, _cpu_name, _feature_list = cpu_target.target_context.codegen().magic_tuple()
FEATURES = {feature[1:] for feature in _feature_list.split(",") if feature.startswith("+")}

IS_X86 = _triple.startswith("x86")
IS_ZEN = _cpu_name.startswith("znver")
CONVERTS_F16 = not IS_X86 or "f16c" in FEATURES
HAS_FMA = _triple.startswith(("aarch64", "arm64")) or "fma" in FEATURES
