"""The CPU's weight layout.

A panel holds 32 rows, interleaved so that one load serves 16 of them and no sum ever crosses lanes. It takes
as many bytes as the rows did in the file.

    f32, f16, bf16    for each column: 32 values
    q8_0, q4_0        for each block of 32 columns: 32 f16 scales, then for each 4 bytes of a block: those of 32 rows

Q8_0 values have 128 added, since the dot-product instruction takes one side unsigned.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.cpu.emit import LANES
from warmslot.kernels.weights import BLOCK, BLOCK_BYTES, QUANTISED, Weight, WeightType

PANEL_ROWS = 32
PANEL_VECTORS = PANEL_ROWS // LANES
SCALES_BYTES = PANEL_ROWS * 2
ZERO_POINT: dict[WeightType, int] = {"q8_0": 128, "q4_0": 8}


@dataclass(frozen=True)
class Panels:
    type: WeightType
    columns: int
    data: NDArray[np.uint8]  # (panels, bytes of one)


def packed_bytes(weights: Sequence[Weight]) -> int:
    return -(-sum(weight.rows for weight in weights) // PANEL_ROWS) * PANEL_ROWS * weights[0].row_bytes


def pack(weights: Sequence[Weight], room: NDArray[np.uint8]) -> Panels:
    """Stacks weights of one type into `room`, which is zeroed and has `packed_bytes` bytes."""
    kind, columns, row_bytes = weights[0].type, weights[0].columns, weights[0].row_bytes
    rows, filled = room.reshape(-1, row_bytes), 0
    for weight in weights:
        rows[filled : filled + weight.rows] = weight.read()
        filled += weight.rows
    data = room.reshape(-1, PANEL_ROWS * row_bytes)
    at_once = max(1, (1 << 18) // data.shape[1])  # a piece that stays in the cache
    for first in range(0, len(data), at_once):
        _interleave(kind, data[first : first + at_once])
    return Panels(kind, columns, data)


def _interleave(kind: WeightType, panels: NDArray[np.uint8]) -> None:
    count = len(panels)
    if kind not in QUANTISED:
        values = panels.view(f"u{BLOCK_BYTES[kind] // BLOCK}")
        values[:] = values.reshape(count, PANEL_ROWS, -1).transpose(0, 2, 1).reshape(count, -1)
        return
    blocks = panels.reshape(count, PANEL_ROWS, -1, BLOCK_BYTES[kind]).copy()
    target = panels.reshape(count, blocks.shape[2], -1)
    target[..., :SCALES_BYTES].view(np.uint16)[:] = blocks[..., :2].view(np.uint16)[..., 0].transpose(0, 2, 1)
    quads = target[..., SCALES_BYTES:].view(np.uint32).reshape(count, blocks.shape[2], -1, PANEL_ROWS)
    quads[:] = blocks[..., 2:].view(np.uint32).transpose(0, 2, 3, 1)
    if kind == "q8_0":
        quads ^= np.uint32(0x80808080)
