"""Reads a block of 16 rows of a panel, of any type, as the vectors that the products take.

Few rows of input read a `PackedBlock` as they multiply. More rows have it unpacked into the cache once, and read an
`UnpackedBlock`. Both give the same vectors.
"""

from collections.abc import Callable, Iterator
from functools import cache, cached_property, reduce
from typing import Literal

import numpy as np
from llvmlite import ir

from warmslot.kernels.bit_fields import Addresses
from warmslot.kernels.cpu.isa.choice import ISA
from warmslot.kernels.cpu.isa.emit import (
    FLOATS,
    I8,
    INTS,
    LINE_BYTES,
    ROUNDER,
    SHORTS,
    VECTOR_BYTES,
    Emitter,
    Value,
    constant,
    vector,
)
from warmslot.kernels.cpu.matmul.packing import moves, packing_of
from warmslot.kernels.cpu.matmul.rounding import rounding_for
from warmslot.kernels.layouts import BLOCK, LAYOUTS, SUPERBLOCK, WeightType

Part = Literal["floats", "quads", "scales", "addends", "offsets", "sub_scales", "sub_offset_pairs"]
"""The methods of `PackedBlock` that the products read."""

_EACH_BYTE = 0x01010101
_BYTE_STARTS = 8 * np.arange(4)


@cache
def unpacked_parts(kind: WeightType) -> dict[Part, int]:
    """Returns the number of vectors in each part of a block that is worth unpacking."""
    rounding = rounding_for(kind)
    if not rounding:
        return {"floats": BLOCK} if kind in LAYOUTS else {}
    layout = LAYOUTS[kind]
    parts: dict[Part, int] = {"quads": layout.columns // 4 if layout.code_bits < 8 or ISA.interleaved else 0}
    if rounding.columns == SUPERBLOCK:
        parts |= {"sub_scales": layout.groups, "sub_offset_pairs": layout.groups // 2 * layout.has_offsets, "scales": 1}
    else:
        parts |= {"scales": layout.groups, "addends": layout.groups}
    parts["offsets"] = int(layout.has_offsets)
    return {part: count for part, count in parts.items() if count}


class PackedBlock:
    """Reads the rows from `first_row` on. It loads each unit once, so no read may lie in a branch."""

    def __init__(self, e: Emitter, kind: WeightType, block: Value, first_row: Value) -> None:
        self._e, self._kind, self._block, self._first_row = e, kind, block, first_row
        self._packing, self._rounding = packing_of(kind), rounding_for(kind)
        self._unit = cache(self._load_unit)

    def chunks(self) -> Iterator[Value]:
        return iter(range(self._packing.columns // BLOCK))

    def prefetch_scales(self) -> None:
        """A superblock's scales lie before its codes, but are needed later. Going back for them costs a Zen a tenth."""
        if self._packing.columns == SUPERBLOCK and "codes" in self._packing.places:
            first_unit = int(self._packing.places["codes"].min()) // 32
            for offset in range(0, self._packing.unit_start(first_unit), LINE_BYTES):
                self._e.prefetch(self._block, offset, is_near=True)

    def read(self, part: Part, index: int, chunk: Value = 0) -> Value:
        """`index` counts from the chunk's first vector of that part."""
        return getattr(self, part)(index + (chunk and chunk * per_chunk(self._kind, part)))

    def floats(self, column: int) -> Value:
        stored = self._value("codes", column)
        if self._kind in LAYOUTS:
            return self._e.b.fmul(self._from_fp8(stored), self._scale)
        return self._as_floats(self._kind, stored)

    def quads(self, quad: int) -> Value:
        """Returns the levels of four columns plus their bias, as the bytes of each lane."""
        places = self._packing.places["codes"][4 * quad : 4 * quad + 4]
        return self._levels(self._bits(places, _BYTE_STARTS[:, None] + np.arange(places.shape[1])))

    def _levels(self, codes: Value) -> Value:
        e, layout, bias = self._e, LAYOUTS[self._kind], self._bias
        if layout.table:
            return ISA.look_up(e, [(level + bias) % 256 for level in layout.table], codes)
        if layout.code_bits == 8:  # `repack.py` has moved them by their bias
            return codes
        as_bytes = e.b.bitcast(codes, vector(I8, VECTOR_BYTES))
        return e.b.bitcast(e.b.add(as_bytes, constant(as_bytes.type, int(layout.levels[0]) + bias)), INTS)

    def scales(self, group: int) -> Value:
        """Returns a superblock's scale, or the whole scale of a group if the input is rounded in blocks."""
        e, layout = self._e, LAYOUTS[self._kind]
        if layout.sub_scales and self._rounding and self._rounding.columns == BLOCK:
            return e.b.fmul(self._scale, e.b.sitofp(self.integers("sub_scales", group), FLOATS))
        return self._load_scale(group) if group else self._scale

    def addends(self, group: int) -> Value:
        """Returns minus ROUNDER times the scale. That is exact, as no scale has more than 17 bits."""
        return self._e.b.fmul(self.scales(group), constant(FLOATS, -ROUNDER))

    def offsets(self, index: int) -> Value:
        """Returns what is added to a block's weights, or what a superblock's sub-offsets multiply."""
        b, layout = self._e.b, LAYOUTS[self._kind]
        if layout.zero_points:
            level = b.sub(constant(INTS, -self._bias), self.integers("zero_points", index))
            return b.fmul(self._scale, b.sitofp(level, FLOATS))
        offsets = self._as_floats("f16", self._value("offsets", index))
        return b.fneg(offsets) if layout.sub_offsets else offsets

    def sub_scales(self, group: int) -> Value:
        """With 16-bit sums, a lane has the sub-scale twice."""
        value = self.integers("sub_scales", group)
        return self._pair(value, value) if ISA.has_short_sums else value

    def sub_offset_pairs(self, pair: int) -> Value:
        return self._pair(self.integers("sub_offsets", 2 * pair), self.integers("sub_offsets", 2 * pair + 1))

    def integers(self, name: str, index: int) -> Value:
        b, field, places = self._e.b, self._packing.fields[name], self._packing.places[name][index]
        numbers = self._bits(places, np.arange(field.width))
        return b.sub(b.mul(numbers, constant(INTS, field.step)), constant(INTS, field.zero))

    @property
    def _bias(self) -> int:
        return self._rounding.bias if self._rounding else 0

    @cached_property
    def _scale(self) -> Value:
        return self._load_scale(0)

    def _load_scale(self, index: int) -> Value:
        layout = LAYOUTS[self._kind]
        scales = self._as_floats(layout.scale_type, self._value("scales", index))
        return self._e.b.fmul(scales, constant(FLOATS, layout.unit * (256 if layout.scale_type == "ue4m3" else 1)))

    def _as_floats(self, kind: str, stored: Value) -> Value:
        e = self._e
        if kind == "e8m0":  # its least value, 2 ** -127, becomes zero
            return e.b.bitcast(e.b.shl(e.b.zext(stored, INTS), constant(INTS, 23)), FLOATS)
        if kind == "ue4m3":
            return self._from_fp8(stored)
        return e.b.bitcast(stored, FLOATS) if kind == "f32" else e.widen(kind, stored)

    def _from_fp8(self, codes: Value) -> Value:
        """Gives `fp8_levels`. The shift leaves a copy of the sign in the exponent's top bit, which the mask clears."""
        b = self._e.b
        shorts = b.and_(b.shl(b.sext(codes, SHORTS), constant(SHORTS, 7)), constant(SHORTS, ~0x4000))
        return self._e.widen("f16", shorts)

    def _pair(self, low: Value, high: Value) -> Value:
        b = self._e.b
        return b.or_(b.and_(low, constant(INTS, 0xFFFF)), b.shl(high, constant(INTS, 16)))

    def _value(self, name: str, index: int) -> Value:
        """Loads a value that has a unit to itself."""
        return self._unit(int(self._packing.places[name][index, 0]) // 32)

    def _load_unit(self, unit: int) -> Value:
        e, size = self._e, self._packing.unit_bytes[unit]
        rows = e.at(self._block, self._first_row, size)
        return e.load(vector(ir.IntType(8 * size)), rows, self._packing.unit_start(unit))

    def _bits(self, places: Addresses, targets: Addresses) -> Value:
        """Collects bits of each row in its lane."""
        b, masks = self._e.b, moves(places, targets)
        in_bytes = ISA.shifts_bytes and all(_stays_in_bytes(shift, mask) for (_, _, shift), mask in masks.items())
        kind, part = (vector(I8, VECTOR_BYTES), 0xFF) if in_bytes else (INTS, -1)
        parts = [
            b.and_(self._shifted(b.bitcast(b.zext(self._unit(unit), INTS), kind), shift), constant(kind, mask & part))
            for (unit, _, shift), mask in masks.items()
        ]
        return b.bitcast(reduce(b.or_, parts, kind(None)), INTS)

    def _shifted(self, words: Value, left: int) -> Value:
        return (self._e.b.shl if left > 0 else self._e.b.lshr)(words, constant(words.type, abs(left)))


class UnpackedBlock:
    """Reads a block from `room`, where its parts follow each other. The parts that are not there come from `packed`."""

    def __init__(self, e: Emitter, kind: WeightType, room: Value, packed: PackedBlock) -> None:
        self._e, self._kind, self._room, self._packed = e, kind, room, packed

    def fill(self, prefetch: Callable[[], None]) -> None:
        """Calls `prefetch` once for each chunk."""
        for chunk in self._packed.chunks():
            prefetch()
            for part in unpacked_parts(self._kind):
                for index in range(per_chunk(self._kind, part)):
                    self._e.store(self._unpacked(part, index, chunk), self._place(part, index, chunk))
        for part, count in unpacked_parts(self._kind).items():
            for index in range(0 if per_chunk(self._kind, part) else count):
                self._e.store(self._packed.read(part, index), self._place(part, index, 0))

    def chunks(self) -> Iterator[Value]:
        count = packing_of(self._kind).columns // BLOCK
        return self._e.loop(count) if count > 1 else iter([0])

    def read(self, part: Part, index: int, chunk: Value = 0) -> Value:
        if part not in unpacked_parts(self._kind):
            return self._packed.read(part, index, chunk)
        kind = INTS if part in ("quads", "sub_scales", "sub_offset_pairs") else FLOATS
        return self._e.load(kind, self._place(part, index, chunk))

    def _unpacked(self, part: Part, index: int, chunk: Value) -> Value:
        if part == "quads" and ISA.interleaved:
            pair = (self._packed.read(part, index - index % 2 + i, chunk) for i in (0, 1))
            return ISA.interleaved.arrange(self._e, *pair)[index % 2]
        return self._packed.read(part, index, chunk)

    def _place(self, part: Part, index: int, chunk: Value) -> Value:
        e, parts = self._e, unpacked_parts(self._kind)
        first = e.at(self._room, sum([*parts.values()][: [*parts].index(part)]) + index, VECTOR_BYTES)
        return e.at(first, chunk, per_chunk(self._kind, part) * VECTOR_BYTES)


def _stays_in_bytes(left: int, mask: int) -> bool:
    """Tells whether a move does the same in each byte of a word, and takes no bit from another byte."""
    return mask == (mask & 0xFF & (0xFF << left if left > 0 else 0xFF >> -left)) * _EACH_BYTE


def per_chunk(kind: WeightType, part: Part) -> int:
    """Returns the number of a part's vectors that belong to each chunk, or 0 if they belong to several."""
    return unpacked_parts(kind)[part] * BLOCK // packing_of(kind).columns
