"""Repacks weights at load into the order in which tensor cores take them. `fragments.py` reads them.

A *fragment* holds one block of 32 columns for a tile of 16 rows, and a tile's fragments are contiguous. It has the
values of each lane side by side, one bit plane after another. If quantised, each group's scales follow, then its
offsets, with those of rows g and g + 8 together. It is no larger than the blocks that it came from.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import torch

from warmslot.kernels.cuda.matmul.activations import BF16, F16, saturated_f16
from warmslot.kernels.layouts import BLOCK, LAYOUTS, Layout, WeightType
from warmslot.kernels.weights import BLOCK_BYTES, QUANTISED, Weight

TILE_ROWS = 16
PACKED_TYPES: tuple[WeightType, ...] = ("f16", "bf16", *QUANTISED)
FRAGMENT_BYTES = {kind: TILE_ROWS * BLOCK_BYTES[kind] for kind in PACKED_TYPES}
UPLOAD_BYTES = 16 << 20
Q8_0 = Layout((8,), zero=128)
"""The layout of q8_0 once the top bit of each byte is flipped."""

_BYTE_ORDER, _FIELD_ORDERS = "TBgtsche", {4: "TBgtsech", 2: "TBgtesch", 1: "TBgetsch"}

Stack = tuple[Weight, ...]


def packed_type(weight: Weight) -> WeightType:
    return "f16" if weight.type == "f32" else weight.type


def input_form(kind: WeightType) -> int:
    return BF16 if kind == "bf16" else F16


class Packed(NamedTuple):
    """A stack of weights on the device."""

    type: WeightType
    rows: int
    data: torch.Tensor  # (tiles, blocks, fragment bytes)
    factors: torch.Tensor | None  # one for each row
    order: torch.Tensor | None  # see `Weight.read_order`

    @property
    def blocks(self) -> int:
        return self.data.shape[1]


def stacks(weights: Sequence[Weight]) -> list[Stack]:
    """Groups neighbouring weights of one type to be multiplied as one, if all but the last fill their tiles.

    A weight with an order of columns stays alone.
    """
    found: list[Stack] = []
    for weight in weights:
        is_alike = found and packed_type(last := found[-1][-1]) == packed_type(weight)
        if is_alike and not last.rows % TILE_ROWS and not last.read_order and not weight.read_order:
            found[-1] += (weight,)
        else:
            found.append((weight,))
    return found


def packed_shape(stack: Stack) -> tuple[int, int, int]:
    tiles = -(-sum(weight.rows for weight in stack) // TILE_ROWS)
    return tiles, stack[0].columns // BLOCK, FRAGMENT_BYTES[packed_type(stack[0])]


def pack(stack: Stack, packed: Packed) -> Iterator[int]:
    """Fills `packed` and yields the size of each upload. The host holds one matrix, and the device reorders it."""
    fragments, filled = packed.data, 0
    for weight in stack:
        (data, factors), step = weight.read_apart(), max(1, UPLOAD_BYTES // weight.row_bytes // TILE_ROWS) * TILE_ROWS
        if packed.factors is not None:
            packed.factors[filled : (filled := filled + weight.rows)] = torch.tensor(factors)
        if packed.order is not None and weight.read_order:
            packed.order[:] = torch.tensor(weight.read_order())
        for first in range(0, weight.rows, step):
            rows = torch.tensor(data[first : first + step], device=fragments.device)
            tiles = _as_fragments(weight.type, torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % TILE_ROWS)))
            fragments[: len(tiles)] = tiles
            fragments = fragments[len(tiles) :]
            yield tiles.numel()


def _as_fragments(kind: WeightType, rows: torch.Tensor) -> torch.Tensor:
    """Reorders rows. Row 8 * h + g of tile T, column 16 * s + 8 * c + 2 * t + e of block B, goes to lane 4 * g + t."""
    if kind == "f32":
        kind, rows = "f16", saturated_f16(rows.view(torch.float32)).view(torch.uint8)
    blocks = rows.view(len(rows) // TILE_ROWS, 2, 8, -1, BLOCK_BYTES[kind])
    if kind in ("f16", "bf16"):
        return _reordered(blocks, "TBsgtche")
    layout = LAYOUTS.get(kind, Q8_0)
    scales, offsets, stored = blocks.tensor_split([layout.groups * layout.scale_bytes, layout.head_bytes], -1)
    head = [each.unflatten(-1, (layout.groups, -1)) for each in (scales, offsets) if each.numel()]
    head = [each.permute(0, 3, 4, 2, 1, 5).flatten(2) for each in head]
    if layout.planes == (8,):
        return torch.cat([_reordered(stored ^ 0x80 if layout is Q8_0 else stored, _BYTE_ORDER), *head], 2)
    planes = []
    for bits, plane in zip(layout.planes, stored.split([4 * bits for bits in layout.planes], -1), strict=True):
        fields = torch.cat([plane >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1)
        fields = _reordered(fields, _BYTE_ORDER if layout.table else _FIELD_ORDERS[bits]).unflatten(2, (-1, 8 // bits))
        planes.append(reduce(torch.bitwise_or, (field << bits * k for k, field in enumerate(fields.unbind(3)))))
    return torch.cat([*planes, *head], 2)


def _reordered(blocks: torch.Tensor, order: str) -> torch.Tensor:
    return blocks.unflatten(-1, (2, 2, 4, 2, -1)).permute(*map("ThgBscte".index, order), 8).flatten(2)
