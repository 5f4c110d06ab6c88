"""The CPU's weight layout.

A panel holds 32 rows, interleaved so that one load serves 16 of them and no sum ever crosses lanes. It takes
as many bytes as the rows did in the file.

    f32, f16, bf16    for each column: 32 values
    the others        for each block of 32 columns: for each scale or offset, those of 32 rows;
                      then for each 4 bytes of codes, or each byte of fp8, those of 32 rows

Q8_0 values have 128 added, since the dot-product instruction takes one side unsigned.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from warmslot.kernels.cpu.isa.emit import LANES
from warmslot.kernels.cpu.runtime.memory import reserve_bytes
from warmslot.kernels.layouts import BLOCK, LAYOUTS, Layout, WeightType
from warmslot.kernels.weights import BLOCK_BYTES, QUANTISED, Weight

PANEL_ROWS = 32
PANEL_VECTORS = PANEL_ROWS // LANES
PANEL_LAYOUTS: dict[WeightType, Layout] = {"q8_0": Layout((8,), zero=128), **LAYOUTS}

Stack = tuple[Weight, ...]
"""Weights of one type, which are multiplied as one. A weight with an order of columns is alone in its stack."""


@dataclass(frozen=True)
class Panels:
    type: WeightType
    columns: int
    data: NDArray[np.uint8]  # (panels, bytes of one)
    factors: NDArray[np.float32] | None  # one for each row of the panels
    order: NDArray[np.int32] | None  # see `Weight.read_order`


def zero_point(kind: WeightType) -> int:
    """Returns the number that is added to the levels to make them unsigned."""
    layout = PANEL_LAYOUTS[kind]
    return -min(layout.table) if layout.table else layout.zero


def pack_all(stacks: Iterable[Stack], show_progress: bool) -> dict[Stack, Panels]:
    """Packs the weights into one allocation, so that all of it can lie in huge pages.

    The largest are read first, while most of it is untouched: so the matrix in hand adds little to the peak of memory.
    """
    sizes = {stack: _packed_bytes(stack) for stack in stacks}
    room, packed = reserve_bytes(sum(sizes.values())), {}
    places = dict(zip(sizes, np.split(room, np.cumsum([*sizes.values()], dtype=int)), strict=False))
    with tqdm(desc="Loading weights", total=len(room), unit="B", unit_scale=True, disable=not show_progress) as bar:
        for stack in sorted(sizes, key=sizes.__getitem__, reverse=True):
            packed[stack] = _pack(stack, places[stack])
            bar.update(sizes[stack])
    return packed


def _packed_bytes(weights: Stack) -> int:
    return -(-sum(weight.rows for weight in weights) // PANEL_ROWS) * PANEL_ROWS * weights[0].blocks_bytes


def _pack(weights: Stack, room: NDArray[np.uint8]) -> Panels:
    """`room` is zeroed, so the rows that fill the last panel up are zeros."""
    kind, columns, row_bytes = weights[0].type, weights[0].columns, weights[0].blocks_bytes
    rows, filled = room.reshape(-1, row_bytes), 0
    factors = np.ones(len(rows), np.float32)
    for weight in weights:
        rows[filled : filled + weight.rows], factors[filled : filled + weight.rows] = weight.read_apart()
        filled += weight.rows
    data = room.reshape(-1, PANEL_ROWS * row_bytes)
    at_once = max(1, (1 << 18) // data.shape[1])  # a piece that stays in the cache
    for first in range(0, len(data), at_once):
        _interleave(kind, data[first : first + at_once])
    order = weights[0].read_order() if weights[0].read_order else None
    return Panels(kind, columns, data, factors if any(weight.has_factors for weight in weights) else None, order)


def _interleave(kind: WeightType, panels: NDArray[np.uint8]) -> None:
    count = len(panels)
    if kind not in QUANTISED:
        values = panels.view(f"u{BLOCK_BYTES[kind] // BLOCK}")
        values[:] = values.reshape(count, PANEL_ROWS, -1).transpose(0, 2, 1).reshape(count, -1)
        return
    blocks = panels.reshape(count, PANEL_ROWS, -1, BLOCK_BYTES[kind]).copy()
    target = panels.reshape(count, blocks.shape[2], -1)
    layout, start = PANEL_LAYOUTS[kind], 0
    ends = layout.groups * layout.scale_bytes, layout.head_bytes, layout.block_bytes
    for end, size in zip(ends, (layout.scale_bytes, layout.offset_bytes, 1 if layout.is_float else 4), strict=True):
        if end > start:
            fields = target[..., start * PANEL_ROWS : end * PANEL_ROWS].view(f"u{size}")
            fields = fields.reshape(count, blocks.shape[2], -1, PANEL_ROWS)
            fields[:] = blocks[..., start:end].view(f"u{size}").transpose(0, 2, 3, 1)
        start = end
    if kind == "q8_0":
        fields ^= np.uint32(0x80808080)
