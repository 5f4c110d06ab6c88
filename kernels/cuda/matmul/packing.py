"""Repacks weights at load into the slabs of `slabs.py`, which are as large as the file's blocks.

The host only reads rows and uploads them. The device moves their bits, with a few passes of torch over each upload.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from warmslot.kernels.cuda.matmul.activations import BF16, F16, saturated_f16
from warmslot.kernels.cuda.matmul.slabs import SLABS, TILE_ROWS
from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.layouts import BLOCK, LAYOUTS, WeightType
from warmslot.kernels.weights import Weight

UPLOAD_BYTES = 16 << 20
_WIDER_FLOATS = {"f32": torch.float32, "bf16": torch.bfloat16}

Stack = tuple[Weight, ...]


def packed_type(weight: Weight) -> WeightType:
    """Floats that this GPU's tensor cores do not take are held as f16."""
    return "f16" if weight.type == "f32" or (weight.type == "bf16" and not device.is_ampere_or_newer()) else weight.type


def input_form(kind: WeightType) -> int:
    return BF16 if kind == "bf16" else F16


class Packed(NamedTuple):
    """A stack of weights on the device."""

    type: WeightType
    rows: int
    data: torch.Tensor  # (tiles, slabs, bytes of one)
    factors: torch.Tensor | None  # one for each row
    order: torch.Tensor | None  # see `Weight.read_order`
    codebook: torch.Tensor | None  # of `packed_codebook`

    @property
    def blocks(self) -> int:
        """The number of columns, in blocks of 32."""
        return self.data.shape[1] * SLABS[self.type].blocks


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
    tiles, slab = -(-sum(weight.rows for weight in stack) // TILE_ROWS), SLABS[packed_type(stack[0])]
    return tiles, stack[0].columns // (slab.blocks * BLOCK), slab.nbytes


def packed_codebook(codebook: NDArray[np.uint8]) -> NDArray[np.int32]:
    """Returns a word for each entry, with a nibble for each of its columns."""
    return (codebook.astype(np.int32) << 4 * np.arange(codebook.shape[1])).sum(1, np.int32)


def pack(stack: Stack, packed: Packed) -> Iterator[int]:
    """Fills `packed`, but for its codebook, and yields the size of each upload."""
    filled = 0
    for weight in stack:
        if packed.order is not None and weight.read_order:
            packed.order[:] = torch.tensor(weight.read_order())
        for blocks, factors in _uploads(weight):
            if packed.factors is not None:
                packed.factors[filled : filled + len(factors)] = torch.tensor(factors)
            rows = torch.tensor(blocks, device=packed.data.device)
            if weight.type != packed.type:
                rows = saturated_f16(rows.view(_WIDER_FLOATS[weight.type]).float()).view(torch.uint8)
            tiles = _as_slabs(packed.type, rows)
            packed.data[filled // TILE_ROWS :][: len(tiles)] = tiles
            filled += len(blocks)
            yield tiles.numel()


def _uploads(weight: Weight) -> Iterator[tuple[NDArray[np.uint8], NDArray[np.float32]]]:
    """Yields the blocks and the factors of some tiles at a time. It reads no more at once than the weight needs to."""
    wanted, grain = UPLOAD_BYTES // weight.row_bytes, math.lcm(weight.grain, TILE_ROWS)
    read_rows, upload_rows = (max(1, wanted // each) * each for each in (grain, TILE_ROWS))
    for start in range(0, weight.rows, read_rows):
        blocks, factors = weight.read_apart(start, min(start + read_rows, weight.rows))
        for first in range(0, len(blocks), upload_rows):
            yield blocks[first : first + upload_rows], factors[first : first + upload_rows]


class _Pass(NamedTuple):
    """Gives each of the first few bytes the bits that it takes from one byte of the file, by one shift."""

    sources: torch.Tensor
    ups: torch.Tensor
    downs: torch.Tensor
    masks: torch.Tensor


class _Plan(NamedTuple):
    flips: torch.Tensor  # the top bits of a block's signed numbers
    passes: list[_Pass]  # over the slab's bytes, sorted so that those which need the most come first
    unsorted: torch.Tensor


@cache
def _plan(kind: WeightType, where: torch.device) -> _Plan:
    def on_device(values: NDArray[np.integer], dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=where)

    sources, bits = np.divmod(SLABS[kind].sources.reshape(-1, 8), 8)
    ups = np.arange(8) - bits
    moves_with = (sources[:, :, None] == sources[:, None]) & (ups[:, :, None] == ups[:, None])
    masks, leads = moves_with @ (1 << np.arange(8)), moves_with.argmax(2) == np.arange(8)
    counts, leaders = leads.sum(1), np.argsort(~leads, 1, stable=True)
    order, passes = np.argsort(-counts, stable=True), []
    for number in range(counts.max()):
        chosen = order[counts[order] > number]
        at = chosen, leaders[chosen, number]
        shifts_and_masks = map(on_device, (ups[at].clip(0), (-ups[at]).clip(0), masks[at]))
        passes.append(_Pass(on_device(sources[at], torch.int64), *shifts_and_masks))

    flips = np.zeros(8 * len(sources) // TILE_ROWS, bool)
    if layout := LAYOUTS.get(kind):
        for field in layout.codes, layout.sub_scales:
            if field and field.is_signed:
                flips[field.bits[:, -1]] = True
    return _Plan(on_device(np.packbits(flips, bitorder="little")), passes, on_device(order.argsort(), torch.int64))


def _as_slabs(kind: WeightType, rows: torch.Tensor) -> torch.Tensor:
    flips, passes, unsorted = _plan(kind, rows.device)
    rows = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % TILE_ROWS))
    blocks = (rows.view(len(rows) // TILE_ROWS, TILE_ROWS, -1, len(flips)) ^ flips).transpose(1, 2)
    by_byte = blocks.reshape(-1, len(unsorted)).T.contiguous()  # so that a pass moves whole rows
    slabs = torch.zeros_like(by_byte)
    for sources, ups, downs, masks in passes:
        part = by_byte.index_select(0, sources)
        part <<= ups[:, None]
        part >>= downs[:, None]
        part &= masks[:, None]
        slabs[: len(part)] |= part
    return slabs.index_select(0, unsorted).T.unflatten(0, blocks.shape[:2])
