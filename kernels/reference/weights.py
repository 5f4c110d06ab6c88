"""Turns weights of any type into floats, by following their layout's description."""

import numpy as np
import torch
from numpy.typing import NDArray

from warmslot.kernels.layouts import LAYOUTS, Layout, fp8_levels
from warmslot.kernels.weights import Weight

Blocks = NDArray[np.uint8]  # (rows, blocks, bytes of one)
Floats = NDArray[np.float32]

FLOAT_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def as_floats(weight: Weight) -> Weight:
    return Weight("f32", weight.rows, weight.columns, lambda: dequantise(weight).numpy().view(np.uint8))


def dequantise(weight: Weight) -> torch.Tensor:
    """Returns the matrix with its columns in the order of the input's."""
    rows, factors = weight.read_apart()
    if layout := LAYOUTS.get(weight.type):
        values = torch.from_numpy(_values(layout, rows.reshape(len(rows), -1, layout.block_bytes), weight.codebook))
    else:
        values = torch.tensor(np.ascontiguousarray(rows)).view(FLOAT_DTYPES[weight.type]).float()
    values = values * torch.tensor(factors)[:, None]
    if weight.read_order:
        order = torch.tensor(weight.read_order()).argsort(1)
        values = values.gather(1, order.repeat_interleave(weight.rows // len(order), 0))
    return values


def _values(layout: Layout, blocks: Blocks, codebook: NDArray[np.uint8] | None) -> Floats:
    levels = layout.levels[_codes(layout, blocks, codebook)].reshape(*blocks.shape[:2], layout.groups, -1)
    scales = _scales(layout, blocks) * np.float32(layout.unit)
    if layout.sub_scales:
        scales = scales * layout.sub_scales.values(blocks).astype(np.float32)
    if layout.zero_points:
        levels -= layout.zero_points.numbers(blocks)[..., None]
    values = scales[..., None] * levels
    if layout.offsets:
        offsets = layout.offsets.numbers(blocks).view(np.float16).astype(np.float32)
        values += (-offsets * layout.sub_offsets.numbers(blocks) if layout.sub_offsets else offsets)[..., None]
    return values.reshape(len(blocks), -1)


def _codes(layout: Layout, blocks: Blocks, codebook: NDArray[np.uint8] | None) -> NDArray[np.unsignedinteger]:
    if layout.codes:
        return layout.codes.numbers(blocks)
    assert layout.entries and layout.signs and codebook is not None
    shape, signs = (*blocks.shape[:2], -1), layout.signs.numbers(blocks)
    if layout.has_parity:
        sevens = signs.reshape(*shape, 7)
        signs = np.concatenate([sevens, np.bitwise_xor.reduce(sevens, -1, keepdims=True)], -1).reshape(shape)
    return (
        codebook[layout.entries.numbers(blocks)].reshape(shape)
        | signs.repeat(layout.columns // signs.shape[-1], -1) << 3
    )


def _scales(layout: Layout, blocks: Blocks) -> Floats:
    stored = layout.scales.numbers(blocks)
    if layout.scale_type == "e8m0":
        return np.ldexp(np.float32(1), stored.astype(np.int32) - 127)
    if layout.scale_type == "ue4m3":
        return 256 * fp8_levels(stored)
    return stored.view(np.float16 if layout.scale_type == "f16" else np.float32).astype(np.float32)
