"""Turns blocks of any type into floats, by following their layout's description."""

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.layouts import LAYOUTS, Layout, WeightType, fp8_levels

Blocks = NDArray[np.uint8]  # (rows, blocks, bytes of one)
Floats = NDArray[np.float32]


def floats_of(kind: WeightType, rows: NDArray[np.uint8], codebook: NDArray[np.uint8] | None) -> Floats:
    if layout := LAYOUTS.get(kind):
        return _values(layout, rows.reshape(len(rows), -1, layout.block_bytes), codebook)
    rows = np.ascontiguousarray(rows)
    if kind == "bf16":
        return (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return rows.view(np.float16 if kind == "f16" else np.float32).astype(np.float32)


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
