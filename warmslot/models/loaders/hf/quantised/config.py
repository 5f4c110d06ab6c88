"""Reads how a checkpoint was quantised, and refuses the variants that cannot be served.

The tensors themselves say which modules are quantised, and mostly how. So lists of ignored modules are never read.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from warmslot.errors import StartupError
from warmslot.models.loaders.fields import Fields
from warmslot.models.loaders.files import read_optional_json
from warmslot.models.loaders.hf.config import CONFIG_FILE

QUANTISER_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}
"""Older checkpoints keep the settings of these methods in files of their own."""

ZeroPoints = Literal["plain", "fields less 1", "words less 1"]
"""GPTQ's first format stores each zero point less 1. Some writers subtract from a whole word, so that a 0 borrows."""

_LAST_GPTQMODEL_THAT_BORROWS = (7, 7)
_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
)
_MODELOPT_ALGORITHMS = (
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "MXFP8",
    "NVFP4",
    "W4A16_NVFP4",
    "W4A8_NVFP4_FP8",
    "W8A16",
)
_ROTATION_KEYS = ("rotation", "rotation_config", "hadamard_config", "spinquant_config")


class IntegerGroup(NamedTuple):
    """One of compressed-tensors' config groups whose weights are integers."""

    bits: int
    size: int  # the columns that share a scale, or 0 for all
    targets: tuple[str, ...]

    def match(self, module: str) -> int:
        """Returns 3 if a target is the module's name, 2 for a pattern that it matches, and 1 for a class."""
        patterns = [target[3:] for target in self.targets if target.startswith("re:")]
        has_class = any(target.isidentifier() and target[0].isupper() for target in self.targets)
        try:
            return 3 if module in self.targets else 2 if any(re.match(p, module) for p in patterns) else has_class
        except re.error as error:
            raise StartupError(f"{CONFIG_FILE}: the target {error.pattern!r} is no regular expression") from error


class Quantisation(NamedTuple):
    """Holds what the tensors' types and shapes leave open."""

    group_sizes: tuple[int, ...]  # the columns in a group or block, of which a row's last may be cut short
    block_rows: tuple[int, ...] = ()
    bits: int = 4  # those of most GPTQ or AWQ matrices
    symmetries: frozenset[bool] = frozenset({True})  # whether the integer matrices are symmetric; some may be, some not
    zero_points: ZeroPoints = "plain"
    has_act_order: bool = False
    integer_groups: tuple[IntegerGroup, ...] = ()


def read_quantisation(
    folder: Path, own_methods: Collection[str] = (), files: Mapping[str, str] = QUANTISER_FILES
) -> Quantisation | None:
    """Returns None for a checkpoint that is not quantised, or only with a method that its family reads itself.

    `files` are read if config.json names no method.
    """
    config = Fields(read_optional_json(folder / CONFIG_FILE), CONFIG_FILE)
    values = config.section("quantization_config") or config.section("compression_config")
    values, origin = values or Fields(config.section("text_config"), CONFIG_FILE).section("quantization_config"), ""
    method = values.get("quant_method")
    for file, usual_method in files.items():
        if not method and (own := read_optional_json(folder / file)):
            values, origin, method = own, file, own.get("quant_method") or usual_method
    if not values or (isinstance(method, str) and method in own_methods):
        return None
    method = str(method or ("modelopt" if "quant_algo" in values else "an unnamed method")).lower()
    if not (reader := _READERS.get(_ALIASES.get(method, method))):
        raise StartupError(f"weights quantised with {method} are not supported (supported: {', '.join(_READERS)})")
    fields = Fields(values, origin or f"{CONFIG_FILE}, quantization_config")
    if rotation := next((key for key in _ROTATION_KEYS if values.get(key)), None):
        raise StartupError(f"{method} with rotated activations ({rotation}) is not supported")
    return reader(fields)


def _require(what: str, value: object, supported: Collection[object]) -> None:
    if value not in supported:
        raise StartupError(f"{what} {value!r:.80} is not supported (supported: {', '.join(map(str, supported))})")


def _sections(fields: Fields, key: str) -> list[Fields]:
    """Returns the values of an object that are objects themselves."""
    return [Fields(each, fields.origin) for each in fields.section(key).values() if isinstance(each, dict)]


def _sizes(values: Iterable[Any]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(value for value in values if type(value) is int and value > 0))


def _gptq_like(method: str, fields: Fields, overrides: list[Fields], zero_points: ZeroPoints) -> Quantisation:
    """`overrides` are the settings of particular modules. Those of 16 bits are not quantised."""
    _require(f"{method} with the bits", bits := fields.index("bits", fields.index("w_bit", 4)), (4, 8))
    _require(f"{method} with the pack_dtype", fields.text("pack_dtype", "int32").removeprefix("torch."), ("int32",))
    quantised = [fields, *(each for each in overrides if each.index("bits", bits) < 16)]
    for each in quantised:
        _require(f"{method} with the bits", each.index("bits", bits), (4, 8))
        _require(f"{method} with the data_type", each.text("data_type", "int").removesuffix("_sym"), ("int",))
    sizes = _sizes(each.values.get(key) for each in quantised for key in ("group_size", "q_group_size"))
    symmetries = frozenset(each.flag("sym", fields.flag("sym", method != "AWQ")) for each in quantised)
    # AutoGPTQ assumes act-order, and only its static groups keep their neighbouring columns.
    has_act_order = any(each.flag("desc_act", each is fields and method == "GPTQ") for each in quantised)
    return Quantisation(sizes, (), bits, symmetries, zero_points, has_act_order and not fields.flag("static_groups"))


def _gptq(fields: Fields) -> Quantisation:
    usual = "marlin" if fields.flag("is_marlin_format") else fields.text("format", "gptq")
    _require("GPTQ in the format", name := fields.text("checkpoint_format", usual).lower(), ("gptq", "gptq_v2"))
    writer = re.search(r"gptqmodel:(\d{1,9})\.(\d{1,9})", str(fields.values.get("meta")))
    borrows = writer and (int(writer[1]), int(writer[2])) <= _LAST_GPTQMODEL_THAT_BORROWS
    zero_points: ZeroPoints = "plain" if name == "gptq_v2" else "words less 1" if borrows else "fields less 1"
    return _gptq_like("GPTQ", fields, _sections(fields, "dynamic"), zero_points)


def _awq(fields: Fields) -> Quantisation:
    _require("AWQ in the version", fields.text("version", fields.text("format", "gemm")).lower(), ("gemm",))
    if fields.text("backend", "") == "llm-awq":
        raise StartupError("AWQ in the layout of llm-awq is not supported (supported: that of AutoAWQ)")
    return _gptq_like("AWQ", fields, _sections(fields, "dynamic"), "plain")


def _auto_round(fields: Fields) -> Quantisation:
    packing = fields.text("packing_format", fields.text("backend", "auto"))
    if not re.match("auto|gptq|awq", packing) or re.search("marlin|mlx|llm_compressor|fp8|fake", packing):
        raise StartupError(f"auto-round in the packing_format {packing!r} is not supported (supported: GPTQ's, AWQ's)")
    is_less_1 = packing == "auto" or "awq" in packing or "gptq" in packing.replace("gptqmodel", "")
    zero_points: ZeroPoints = "fields less 1" if is_less_1 else "plain"
    return _gptq_like("auto-round", fields, _sections(fields, "extra_config"), zero_points)


def _compressed_tensors(fields: Fields) -> Quantisation:
    sparsity = Fields(fields.section("sparsity_config"), fields.origin).text("format", "dense")
    _require("compressed-tensors with the sparsity format", sparsity, ("dense",))
    for transform in _sections(Fields(fields.section("transform_config"), fields.origin), "config_groups"):
        for step in transform.items("apply", dict):
            _require("compressed-tensors with a transform of", step.get("location"), ("weight_input", "weight_output"))
    sizes, block_rows, symmetries, integer_groups = [], [], set(), []
    for group in _sections(fields, "config_groups"):
        if not (weights := Fields(group.section("weights"), fields.origin)).values:
            continue
        if (name := group.text("format", fields.text("format", "dense"))) != "mixed-precision":
            _require("compressed-tensors in the format", name, _FORMATS)
        _require("compressed-tensors with the num_bits", bits := weights.index("num_bits", 8), (4, 8))
        sizes += [weights.values.get("group_size"), *weights.items("block_structure", int)[1:]]
        block_rows += weights.items("block_structure", int)[:1]
        if weights.text("type", "int") == "int":
            symmetries.add(weights.flag("symmetric", True))
            size = next(iter(_sizes([weights.values.get("group_size")])), 0)
            integer_groups.append(IntegerGroup(bits, size, tuple(group.items("targets", str))))
        elif not weights.flag("symmetric", True):
            raise StartupError("compressed-tensors with float weights that are not symmetric is not supported")
    return Quantisation(
        _sizes(sizes),
        _sizes(block_rows),
        symmetries=frozenset(symmetries or {True}),
        integer_groups=tuple(integer_groups),
    )


def _fp8(fields: Fields) -> Quantisation:
    _require("FP8 in the format", fields.text("fmt", "e4m3"), ("e4m3", "float8_e4m3fn"))
    block = fields.items("weight_block_size", int)
    return Quantisation(_sizes(block[1:]), _sizes(block[:1]))


def _modelopt(fields: Fields) -> Quantisation:
    fields = Fields(fields.section("quantization") or fields.values, fields.origin)
    each_setting = [fields, *_sections(fields, "quantized_layers")]
    for each in each_setting:
        if (algorithm := each.text("quant_algo", "").upper()) not in ("", "MIXED_PRECISION"):
            _require("ModelOpt with the quant_algo", algorithm, _MODELOPT_ALGORITHMS)
    sizes = _sizes([*(each.values.get("group_size") for each in each_setting), 128])
    return Quantisation(sizes, sizes)


_READERS: Mapping[str, Callable[[Fields], Quantisation]] = {
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "modelopt": _modelopt,
}
_ALIASES = {
    "compressed_tensors": "compressed-tensors",
    "intel/auto-round": "auto-round",
    "mxfp8": "fp8",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
}
