"""Weights in the order in which tensor cores take them: how they are packed at load, and read in a kernel.

A unit holds one block of 32 columns for a tile of 16 rows, and a tile's units lie in a row. A unit has the values of
each lane side by side, then, if quantised, the scales of rows g and g + 8 for each g. It is no larger than the blocks
that it came from.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from warmslot.kernels.cuda import primitives as p
from warmslot.kernels.cuda.activations import BF16, F16, LARGEST_F16
from warmslot.kernels.cuda.compiler import device_function
from warmslot.kernels.weights import BLOCK, BLOCK_BYTES, Weight, WeightType

TILE_ROWS = 16
PACKED_TYPES: tuple[WeightType, ...] = ("f16", "bf16", "q8_0", "q4_0")
UNIT_BYTES = {kind: TILE_ROWS * BLOCK_BYTES[kind] for kind in PACKED_TYPES}
WARP_COPY_BYTES = 32 * 16
UPLOAD_BYTES = 16 << 20

Stack = tuple[Weight, ...]


def packed_type(weight: Weight) -> WeightType:
    return "f16" if weight.type == "f32" else weight.type


def input_form(kind: WeightType) -> int:
    return BF16 if kind == "bf16" else F16


class Packed(NamedTuple):
    type: WeightType
    rows: int
    data: torch.Tensor  # (tiles, blocks, unit bytes)

    @property
    def blocks(self) -> int:
        return self.data.shape[1]


def stacks(weights: Sequence[Weight]) -> list[Stack]:
    """Neighbouring weights of one type are multiplied as one, if they fill their tiles."""
    groups = groupby(weights, lambda weight: weight if weight.rows % TILE_ROWS else packed_type(weight))
    return [tuple(stack) for _, stack in groups]


def packed_shape(stack: Stack) -> tuple[int, int, int]:
    tiles = -(-sum(weight.rows for weight in stack) // TILE_ROWS)
    return tiles, stack[0].columns // BLOCK, UNIT_BYTES[packed_type(stack[0])]


def pack(stack: Stack, units: torch.Tensor) -> Iterator[int]:
    """Fills `units`, and yields the bytes of each piece. The host holds one matrix at a time; the device reorders."""
    for weight in stack:
        data, step = weight.read(), max(1, UPLOAD_BYTES // weight.row_bytes // TILE_ROWS) * TILE_ROWS
        for first in range(0, weight.rows, step):
            rows = torch.tensor(data[first : first + step], device=units.device)
            tiles = _as_units(weight.type, torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % TILE_ROWS)))
            units[: len(tiles)] = tiles
            units = units[len(tiles) :]
            yield tiles.numel()


def _as_units(kind: WeightType, rows: torch.Tensor) -> torch.Tensor:
    """A row is 8 * h + g of tile T, and a column 16 * s + 8 * c + 2 * t + e of block B. The lane is 4 * g + t."""
    if kind == "f32":
        kind, rows = (
            "f16",
            rows.view(torch.float32).clamp(-float(LARGEST_F16), float(LARGEST_F16)).half().view(torch.uint8),
        )
    blocks = rows.view(len(rows) // TILE_ROWS, 2, 8, -1, BLOCK_BYTES[kind])
    if kind in ("f16", "bf16"):
        return _reordered(blocks, "TBsgtche")
    scales, values = blocks[..., :2].permute(0, 3, 2, 1, 4).flatten(2), blocks[..., 2:]
    if kind == "q8_0":
        return torch.cat([_reordered(values ^ 0x80, "TBgtsche"), scales], 2)
    nibbles = _reordered(torch.cat([values & 15, values >> 4], -1), "TBgtsech")
    return torch.cat([nibbles[..., ::2] | nibbles[..., 1::2] << 4, scales], 2)


def _reordered(blocks: torch.Tensor, order: str) -> torch.Tensor:
    return blocks.unflatten(-1, (2, 2, 4, 2, -1)).permute(*map("ThgBscte".index, order), 8).flatten(2)


def shared_tile_bytes(kind: WeightType, blocks: int) -> int:
    return -(-blocks * UNIT_BYTES[kind] // WARP_COPY_BYTES) * WARP_COPY_BYTES


@device_function
def copy_units(address: Any, weights: Any, start: Any, count: Any, room: Any, lane: Any) -> None:
    """A warp starts to copy `count` bytes, and fills the rest of `room` with zeros. `room` is constant."""
    left = np.int32(count - 16 * lane)
    for offset in range(0, room, WARP_COPY_BYTES):
        p.copy_async(address + 16 * lane + offset, weights, start + 16 * lane + offset, left > offset)


# A small integer in the low bits of 1024.0 is that much more, so it becomes an f16 with no conversion.
_ONES, _SIXTEENTHS, _MINUS_ZEROS, _PLUS_1024 = 0x3C003C00, 0x2C002C00, 0x80008000, 0x64006400
_MINUS_1152, _MINUS_1032, _MINUS_72 = 0xE480E480, 0xE408E408, 0xD480D480


@device_function
def _scaled(biased: Any, factor: Any, offset: Any, scale: Any) -> Any:
    return p.fma_halves(p.fma_halves(biased, factor, offset), scale, _MINUS_ZEROS)


@device_function
def _scales(address: Any, lane: Any) -> Any:
    both = p.shared_word(address + (lane & 28))
    return p.pick_bytes(both, both, 0x1010), p.pick_bytes(both, both, 0x3232)


@device_function
def _from_bytes(word: Any, scales: Any) -> Any:
    return (
        _scaled(p.pick_bytes(word, _PLUS_1024, 0x5150), _ONES, _MINUS_1152, scales[0]),
        _scaled(p.pick_bytes(word, _PLUS_1024, 0x5352), _ONES, _MINUS_1152, scales[1]),
    )


@device_function
def _from_nibbles(word: Any, scales: Any) -> Any:
    return (
        _scaled(p.and_or(word, 0x000F000F, _PLUS_1024), _ONES, _MINUS_1032, scales[0]),
        _scaled(p.and_or(word, 0x00F000F0, _PLUS_1024), _SIXTEENTHS, _MINUS_72, scales[1]),
    )


@device_function
def _read_halves(unit: Any, lane: Any) -> Any:
    return p.shared_4_words(unit + 16 * lane), p.shared_4_words(unit + 16 * lane + 512)


@device_function
def _read_q8(unit: Any, lane: Any) -> Any:
    (a, b, c, d), scales = p.shared_4_words(unit + 16 * lane), _scales(unit + 512, lane)
    return _from_bytes(a, scales) + _from_bytes(b, scales), _from_bytes(c, scales) + _from_bytes(d, scales)


@device_function
def _read_q4(unit: Any, lane: Any) -> Any:
    (a, b), scales = p.shared_2_words(unit + 8 * lane), _scales(unit + 256, lane)
    return (
        _from_nibbles(a, scales) + _from_nibbles(a >> 8, scales),
        _from_nibbles(b, scales) + _from_nibbles(b >> 8, scales),
    )


READ_UNIT = {"f16": _read_halves, "bf16": _read_halves, "q8_0": _read_q8, "q4_0": _read_q4}
"""From a unit in shared memory, the first operands of the two mma that cover it."""
