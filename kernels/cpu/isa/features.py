"""The CPU that numba compiles for: the host, unless NUMBA_CPU_NAME and NUMBA_CPU_FEATURES say otherwise."""

from numba.core import codegen, config
from numba.core.registry import cpu_target

from warmslot.kernels.cpu.isa.arm_features import arm_features

# numba reads this once, when its target is first used.
if config.CPU_FEATURES is None and (_optional := arm_features()):
    _flags = [codegen.get_host_cpu_features(), *(f"+{name}" for name in _optional)]
    config.CPU_FEATURES = ",".join(filter(None, _flags))

_triple, _cpu_name, _feature_list = cpu_target.target_context.codegen().magic_tuple()
FEATURES = {feature[1:] for feature in _feature_list.split(",") if feature.startswith("+")}
if _cpu_name.startswith("apple"):  # these take twice as long for `smmla` as for `sdot`, so it would gain nothing
    FEATURES.discard("i8mm")

IS_X86 = _triple.startswith("x86")
IS_ZEN = _cpu_name.startswith("znver")
CONVERTS_F16 = not IS_X86 or "f16c" in FEATURES
HAS_FMA = _triple.startswith(("aarch64", "arm64")) or "fma" in FEATURES
