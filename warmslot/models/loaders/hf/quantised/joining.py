"""Finds the tensors that belong to each quantised module, checks their types and shapes, and joins them."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from warmslot.errors import StartupError
from warmslot.kernels.layouts import WeightType
from warmslot.models.loaders.hf.quantised.by_columns import Awq, Gptq
from warmslot.models.loaders.hf.quantised.by_rows import ByRows, Nvfp4
from warmslot.models.loaders.hf.quantised.config import Quantisation, read_quantisation
from warmslot.models.loaders.hf.safetensors_files import FLOAT_DTYPES, require_plain
from warmslot.models.loaders.tensors import StoredTensor, Tensor
from warmslot.models.quant import Scheme

_OF_ACTIVATIONS = re.compile(
    r"[._](?:input|output|activation|q|k|v|kv|prob)_(?:global_)?(?:scale|zero_point)(?:_ub)?$|\.(?:qscale_act|[kv]_bias)$"
)
"""Matches what only serves to quantise activations and KV, which keep their own types here."""

_SCALES = ("weight_scale", "weight_scale_inv", "qscale_weight")  # each multiplies, whatever its name says
_EXPONENT_DTYPES = ("U8", "F8_E8M0")
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")


def with_joined_matrices(
    folder: Path, stored: Collection[StoredTensor], own_methods: Collection[str] = ()
) -> list[Tensor]:
    """Makes each quantised module's tensors one, under the name that its float weight would have."""
    if all(tensor.dtype in FLOAT_DTYPES and not _OF_ACTIVATIONS.search(tensor.name) for tensor in stored):
        return [*stored]  # a quantiser's file may be left over beside them
    quantisation, left, joined = read_quantisation(folder, own_methods), {}, []
    for tensor in stored:
        if tensor.name in left:
            raise StartupError(f"tensor {tensor.name} is stored twice")
        if not (quantisation and _OF_ACTIVATIONS.search(tensor.name)):
            left[tensor.name] = tensor
    for codes in [tensor for tensor in left.values() if tensor.dtype not in FLOAT_DTYPES]:
        if quantisation and (matrix := _Module(codes, left, quantisation).matrix()):
            joined.append(matrix)
            del left[codes.name]
    return [*require_plain(left.values()), *joined]


class _Module:
    """Takes the tensors that go with some codes out of those that are left."""

    def __init__(self, codes: StoredTensor, left: dict[str, StoredTensor], quantisation: Quantisation) -> None:
        self._codes, self._left, self._quantisation = codes, left, quantisation
        module = re.fullmatch(r"(.+)\.(?:weight|weight_packed|qweight)", codes.name)
        self._is_parameter = not module  # a stack of experts is no module, but a parameter of one
        self._stem = module[1] if module else codes.name.removesuffix("_packed")
        self._name = f"{self._stem}.weight" if module else self._stem

    def matrix(self) -> Tensor | None:
        """Returns None if the tensor holds no codes."""
        if self._codes.name.endswith(".qweight"):
            return self._by_columns()
        if scales := self._take(*_SCALES):
            return self._by_rows(scales)
        if not self._is_parameter:
            raise StartupError(f"tensor {self._codes.name} is {self._codes.dtype}, and has no weight_scale beside it")
        return None

    def _take(self, *parts: str) -> StoredTensor | None:
        names = [f"{self._stem}.{part}" for part in parts]
        if self._is_parameter:
            names = [f"{self._stem}_{each}" for part in parts for each in (part, part.removeprefix("weight_"))]
        return next((self._left.pop(name) for name in names if name in self._left), None)

    def _required(self, *parts: str) -> StoredTensor:
        if not (tensor := self._take(*parts)):
            raise StartupError(f"tensor {self._stem}.{parts[0]} is missing")
        return tensor

    def _by_columns(self) -> Tensor:
        codes, zero_points = _checked(self._codes, ["I32"], 2), _checked(self._required("qzeros"), ["I32"], 2)
        scales, settings = _checked(self._required("scales"), FLOAT_DTYPES, 2), self._quantisation
        count, rows = scales.shape
        fitting = [bits for bits in (settings.bits, 4, 8) if zero_points.shape == (count, -(-rows * bits // 32))]
        if not fitting or codes.shape[1] not in (rows, zero_points.shape[1]):
            raise StartupError(f"tensor {codes.name} and its qzeros and scales fit neither 4 nor 8 bits of GPTQ or AWQ")
        bits, is_awq = fitting[0], codes.shape[1] != rows
        columns = codes.shape[0] if is_awq else codes.shape[0] * 32 // bits
        size, groups = _block_side(columns, scales, 0, settings.group_sizes), self._groups("g_idx", columns)
        layout = _integer_layout(bits, has_zero_points=False in settings.symmetries)
        convention = "plain" if is_awq else settings.zero_points
        name = f"{'AWQ' if is_awq else 'GPTQ'} INT{bits}"
        has_order = bool(groups) and settings.has_act_order and count > 1
        scheme = Scheme(name, layout, scales.dtype != "F16", has_order, f"{scales.dtype} {size} {convention}")
        bias = self._take("bias") if _ONE_EXPERT.search(self._name) else None
        parts = codes, scales, scales.dtype, size, zero_points, groups
        return (Awq if is_awq else Gptq)(self._name, scheme, (rows, columns), *parts, bits, convention, bias)

    def _by_rows(self, scales: StoredTensor) -> Tensor:
        codes = _checked(self._codes, ["F8_E4M3", "I8", "U8", "I32"], 2, 3)
        bits = self._packed_bits(scales) if codes.dtype == "I32" else 4 if codes.dtype == "U8" else 8
        shape = (*codes.shape[:-1], codes.shape[-1] * (32 if codes.dtype == "I32" else 8) // bits)
        self._take("weight_shape")  # the model's configuration says that too
        if (groups := self._groups("weight_g_idx", shape[-1])) and len(shape) == 3:
            raise StartupError(f"tensor {codes.name} is a stack of experts in act-order, which is not supported")
        scales = _by_blocks(scales, shape)
        block_rows = _block_side(shape[-2], scales, 1, self._quantisation.block_rows)
        size = _block_side(shape[-1], scales, 2, self._quantisation.group_sizes)
        zero_points = self._zero_points_by_rows(shape, scales, bits)
        name, layout = self._kind_by_rows(bits, scales, bool(zero_points))
        details = f"{codes.dtype} {scales.dtype} {block_rows} {size}"
        matrix = ByRows(
            self._name,
            Scheme(name, layout, scales.dtype != "F16" or layout == "fp8", bool(groups), details),
            shape,
            codes,
            scales,
            scales.dtype,
            size,
            zero_points,
            groups,
            bits,
            is_signed=codes.dtype == "I8",
            block_rows=block_rows,
            packs_zero_points=zero_points is not None and zero_points.dtype == "I32",
        )
        return self._with_global_scale(matrix) if layout == "nvfp4" else matrix

    def _zero_points_by_rows(self, shape: tuple[int, ...], scales: StoredTensor, bits: int) -> StoredTensor | None:
        symmetries, stored = self._quantisation.symmetries, self._take("weight_zero_point")
        if self._codes.dtype in ("U8", "F8_E4M3") or False not in symmetries:
            return None  # older files hold zeros there
        if not stored:
            if True not in symmetries:
                raise StartupError(f"tensor {self._stem}.weight_zero_point is missing")
            return None
        zero_points = _by_blocks(_checked(stored, ["I8", "I32"]), shape)
        rows = -(-shape[-2] * bits // 32) if stored.dtype == "I32" else scales.shape[1]
        zero_points.require_shape((scales.shape[0], rows, scales.shape[2]))
        return zero_points

    def _with_global_scale(self, matrix: ByRows) -> Nvfp4:
        scale = _checked(self._required("weight_scale_2", "weight_global_scale", "amax"), FLOAT_DTYPES)
        denominator = self._required("outer_scale_denominator") if scale.name.endswith("amax") else None
        if denominator:
            _checked(denominator, FLOAT_DTYPES).require_shape((1,))
        if self._stem.endswith("gate_up_proj") and len(matrix.shape) == 3 and scale.shape == (matrix.shape[0], 2):
            scale = replace(scale, shape=(*scale.shape, 1))  # each expert's gate and up have one each
        else:
            scale = _by_blocks(scale, matrix.shape)
            scale.require_shape((scale.shape[0], 1, 1))
        divides = scale.name.endswith("global_scale")
        scheme = matrix.type._replace(details=f"{matrix.type.details} {'divided' if divides else 'multiplied'}")
        return Nvfp4(**vars(replace(matrix, type=scheme)), global_scale=scale, divides=divides, denominator=denominator)

    def _kind_by_rows(self, bits: int, scales: StoredTensor, has_zero_points: bool) -> tuple[str, WeightType]:
        """Returns the name of the codes' type, and their layout."""
        if self._codes.dtype == "U8":
            is_nvfp4 = _checked(scales, ["F8_E4M3", *_EXPONENT_DTYPES]).dtype == "F8_E4M3"
            return ("NVFP4", "nvfp4") if is_nvfp4 else ("MXFP4", "mxfp4")
        if self._codes.dtype == "F8_E4M3":
            _checked(scales, [*FLOAT_DTYPES, *_EXPONENT_DTYPES])
            return "FP8", "fp8"
        _checked(scales, FLOAT_DTYPES)
        return f"INT{bits}", _integer_layout(bits, has_zero_points)

    def _packed_bits(self, scales: StoredTensor) -> int:
        """Chooses among the config groups that the shapes fit. The model's own shapes later expose a wrong choice."""
        words, count, groups = self._codes.shape[-1], (1, *scales.shape)[-1], self._quantisation.integer_groups
        if not (
            fitting := [g for g in groups if count == (-(-words * 32 // g.bits // g.size) if g.size else 1)] or groups
        ):
            raise StartupError(f"tensor {self._codes.name} is packed, and no config group has integer weights")
        is_open = len({group.bits for group in fitting}) > 1
        return max(fitting, key=lambda group: is_open and group.match(self._stem)).bits

    def _groups(self, part: str, columns: int) -> StoredTensor | None:
        if groups := self._take(part):
            _checked(groups, ["I32"]).require_shape((columns,))
        return groups


def _block_side(length: int, scales: StoredTensor, axis: int, named: Iterable[int]) -> int:
    """Returns how many of `length` rows or columns share a scale. `named` are the sizes in the configuration."""
    if (count := scales.shape[axis]) in (1, length):
        return length // count
    fitting = [size for size in named if -(-length // size) == count]
    if not fitting and length % count:
        raise StartupError(f"tensor {scales.name} has {count} scales for {length} weights, which fits no group size")
    return min(fitting, key=lambda size: length % size) if fitting else length // count


def _checked(tensor: StoredTensor, dtypes: Collection[str], *dimensions: int) -> StoredTensor:
    if tensor.dtype not in dtypes:
        raise StartupError(
            f"tensor {tensor.name} is {tensor.dtype}, which is not supported (supported: {', '.join(dtypes)})"
        )
    if 0 in tensor.shape or (dimensions and len(tensor.shape) not in dimensions):
        raise StartupError(f"tensor {tensor.name} has shape {tensor.shape}, which is not that of a quantised matrix")
    return tensor


def _integer_layout(bits: int, has_zero_points: bool) -> WeightType:
    if has_zero_points:
        return "q4_z" if bits == 4 else "q8_z"
    return "q4_0" if bits == 4 else "q8_0"


def _by_blocks(tensor: StoredTensor, matrix: tuple[int, ...]) -> StoredTensor:
    """Gives scales or zero points the shape (experts or 1, blocks of rows, groups)."""
    shape, stack = tensor.shape, matrix[:-2]
    if math.prod(shape) == 1 or (stack and shape in (stack, (*stack, 1))):
        return replace(tensor, shape=(math.prod(shape), 1, 1))
    sides = shape[len(stack) :]
    sides = (*sides, 1) if sides == matrix[-2:-1] and not stack else sides[::2] if sides[1::2] == (1, 1) else sides
    if shape[: len(stack)] != stack or len(sides) != 2:
        raise StartupError(f"tensor {tensor.name} has shape {shape}, which does not fit a matrix of {matrix}")
    return replace(tensor, shape=(math.prod(stack), *sides))
