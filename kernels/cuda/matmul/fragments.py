"""Copies the slabs of `slabs.py` to shared memory, and reads their fragments from there as f16.

A *stage* is what one tile has in shared memory for some blocks of columns: whole slabs, or a superblock's head and some
of its fragments.
"""

from typing import Any

import numpy as np

from warmslot.kernels.bit_fields import Field
from warmslot.kernels.cuda.matmul.levels import PLUS_1024, from_fp8, level_reader, twice
from warmslot.kernels.cuda.matmul.records import record_reader, shifted
from warmslot.kernels.cuda.matmul.slabs import COPY_BYTES, SLABS, Slab
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function
from warmslot.kernels.layouts import LAYOUTS, Layout, ScaleType, WeightType

WARP_COPY_BYTES = 32 * COPY_BYTES
_ONES, _TIMES_256, _NO_OFFSETS = twice(1), twice(256), np.uint32(twice(-0.0))


def stage_bytes(kind: WeightType, depth: int) -> int:
    """Returns the room for a stage of `depth` blocks."""
    slab = SLABS[kind]
    used = slab.head_bytes + depth // slab.fragment_blocks * slab.fragment_bytes
    return -(-used // WARP_COPY_BYTES) * WARP_COPY_BYTES


def stage_copier(kind: WeightType, depth: int) -> Any:
    """Makes a function with which a warp starts to copy a stage. It fills the rest of the room with zeros."""
    slab, room = SLABS[kind], stage_bytes(kind, depth)
    slab_blocks, slab_bytes, head_bytes, fragment_bytes = slab.blocks, slab.nbytes, slab.head_bytes, slab.fragment_bytes
    slab_shift, fragment_shift = slab_blocks.bit_length() - 1, slab.fragment_blocks.bit_length() - 1
    is_part = depth < slab_blocks
    assert depth % slab.fragment_blocks == 0 and (not head_bytes or slab_blocks % depth == 0)

    @device_function
    def copy_stage(stage: Any, weights: Any, tile: Any, blocks: Any, block: Any, is_there: Any) -> None:
        """The matrix has `blocks` blocks of columns, and the stage begins at `block`."""
        own = COPY_BYTES * (p.thread_index() & 31)
        start = tile * (blocks >> slab_shift) * slab_bytes + own + (block >> slab_shift) * slab_bytes
        skipped = ((block & slab_blocks - 1) >> fragment_shift) * fragment_bytes if is_part else 0
        count = head_bytes + ((depth if head_bytes else min(depth, blocks - block)) >> fragment_shift) * fragment_bytes
        left = np.int32((count if is_there else 0) - own)
        for offset in range(0, room, WARP_COPY_BYTES):
            at = start + offset + skipped * (own + offset >= head_bytes)
            p.copy_async(stage + own + offset, weights, at, left > offset)

    return copy_stage


@device_function
def copy_codebook(address: Any, codebook: Any, count: Any) -> None:
    """The block starts to copy `count` bytes, which is constant and may be 0."""
    at = p.warp_index() * WARP_COPY_BYTES
    while at < count:
        own = at + COPY_BYTES * (p.thread_index() & 31)
        p.copy_async(address + own, codebook, own >> 2, True)
        at += COPY_BYTES * p.block_size()


@device_function
def _from_f16(record: Any) -> Any:
    return record[0]


@device_function
def _from_f32(record: Any) -> Any:
    return p.pack_f16(p.bits_float(record[0]), p.bits_float(record[1]))


@device_function
def _from_e8m0(record: Any) -> Any:
    first, second = p.and_or(record[0] << 23, 0x7F800000, 0), p.and_or(record[0] << 15, 0x7F800000, 0)
    return p.pack_f16(p.bits_float(first), p.bits_float(second))


@device_function
def _from_ue4m3(record: Any) -> Any:
    return p.fma_f16x2(from_fp8(p.pick_bytes(record[0], 0, 0x1404)), _TIMES_256, _NO_OFFSETS)


_SCALES: dict[ScaleType, Any] = {"f16": _from_f16, "f32": _from_f32, "e8m0": _from_e8m0, "ue4m3": _from_ue4m3}
"""These turn a record's scales of rows g and g + 8 into the two f16 of a word."""


def _integers(field: Field, start: int, sign: int) -> Any:
    """Makes a function that turns the two rows' values, from bit `start` of a word on, into f16 with this sign."""
    width, mask = field.width, (1 << field.width) - 1
    step, bias = twice(sign * field.step), twice(sign * (-1024 * field.step - field.zero))
    assert start + 2 * width <= 32

    @device_function
    def convert(word: Any) -> Any:
        if width == 8:
            both = p.pick_bytes(word >> start, PLUS_1024, 0x5150)
        else:
            both = p.and_or(word >> start, mask, p.and_or(shifted(word, 16 - width - start), mask << 16, PLUS_1024))
        return p.fma_f16x2(both, step, bias)

    return convert


def _scale_reader(layout: Layout, slab: Slab) -> Any:
    """Makes a function that gives a word with the scales of the lane's two rows, and one with their offsets."""
    read_scales, to_f16 = record_reader(slab.sections["scales"]), _SCALES[layout.scale_type]
    has_offsets, has_sub_offsets = bool(layout.offsets), bool(layout.sub_offsets)
    assert not has_offsets or layout.scale_type == "f16"

    @device_function
    def read_plain(place: Any) -> Any:
        record = read_scales(place)
        return to_f16(record), record[1] if has_offsets else _NO_OFFSETS

    if not layout.sub_scales:
        return read_plain
    read_sub_scales, sub_scales = record_reader(slab.sections["sub-scales"]), _integers(layout.sub_scales, 0, 1)
    sub_offsets = _integers(layout.sub_offsets, 2 * layout.sub_scales.width, -1) if layout.sub_offsets else sub_scales

    @device_function
    def read(place: Any) -> Any:
        (scales, offsets), word = read_plain(place), read_sub_scales(place)[0]
        if has_sub_offsets:
            offsets = p.fma_f16x2(offsets, sub_offsets(word), _NO_OFFSETS)
        return p.fma_f16x2(scales, sub_scales(word), _NO_OFFSETS), offsets

    return read


@device_function
def _of_each_row(both: Any) -> Any:
    return p.pick_bytes(both, both, 0x1010), p.pick_bytes(both, both, 0x3232)


def _less_zero_points(read_levels: Any, zero_points: Field, slab: Slab) -> Any:
    read_zero_points, negated = record_reader(slab.sections["zero points"]), _integers(zero_points, 0, -1)
    count = slab.lane_words

    @device_function
    def read(levels: Any, place: Any, codebook: Any) -> None:
        read_levels(levels, place, codebook)
        steps = _of_each_row(negated(read_zero_points(place)[0]))
        for i in range(count):
            levels[i] = p.fma_f16x2(levels[i], _ONES, steps[i & 1])

    return read


def _quantised(layout: Layout, slab: Slab) -> Any:
    """A group's scale and offset are rounded to f16. Levels are exact, so each weight is then rounded once."""
    read_levels, read_scales = level_reader(layout, slab), _scale_reader(layout, slab)
    count, has_offsets = slab.lane_words, bool(layout.offsets)
    if layout.zero_points:
        assert layout.unit == 1
        read_levels = _less_zero_points(read_levels, layout.zero_points, slab)

    @device_function
    def read(words: Any, place: Any, codebook: Any) -> None:
        read_levels(words, place, codebook)
        both_scales, both_offsets = read_scales(place)
        scales = _of_each_row(both_scales)
        offsets = _of_each_row(both_offsets) if has_offsets else (_NO_OFFSETS, _NO_OFFSETS)
        for i in range(count):
            words[i] = p.fma_f16x2(words[i], scales[i & 1], offsets[i & 1])

    return read


def _floats(slab: Slab) -> Any:
    read_left, read_right = record_reader(slab.sections["left"]), record_reader(slab.sections["right"])

    @device_function
    def read(words: Any, place: Any, codebook: Any) -> None:
        both = read_left(place) + read_right(place)
        for i in range(8):
            words[i] = both[i]

    return read


def _fragment_reader(kind: WeightType) -> Any:
    slab = SLABS[kind]
    read = _quantised(LAYOUTS[kind], slab) if kind in LAYOUTS else _floats(slab)
    head_bytes, fragment_bytes, last = slab.head_bytes, slab.fragment_bytes, slab.fragments - 1
    fragment_shift = slab.fragment_blocks.bit_length() - 1

    @device_function
    def read_fragment(words: Any, stage: Any, block: Any, index: Any, codebook: Any) -> None:
        fragment, number = stage + head_bytes + index * fragment_bytes, (block >> fragment_shift & last) + index
        read(words, (stage, fragment, number, p.thread_index() & 31), codebook)

    return read_fragment


READ_FRAGMENT = {kind: _fragment_reader(kind) for kind in SLABS}
"""Each fills a lane's words from fragment `index` of a stage that begins at `block`."""
