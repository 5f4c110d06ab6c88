"""Reads a block of a type whose codes come from a codebook.

Each lane loads its own entries, which takes many instructions. So the chunks are a loop, whose code fits the CPU's
cache of decoded instructions, and the fields that lie differently in each chunk are first put on the stack.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from warmslot.kernels.cpu.isa.emit import I32, I64, INTS, LANES, VECTOR_BYTES, Emitter, Value, constant
from warmslot.kernels.cpu.matmul.packing import QUADS, SIGN_BITS
from warmslot.kernels.cpu.matmul.unpack import PackedBlock, Part
from warmslot.kernels.layouts import BLOCK, LAYOUTS, SUPERBLOCK, WeightType

_CHUNKS = SUPERBLOCK // BLOCK
_EACH_BYTE, _EACH_NIBBLE = 0x01010101, 0x11111111


def packed_block(e: Emitter, kind: WeightType, block: Value, codebook: Value, first_row: Value) -> PackedBlock:
    if kind in LAYOUTS and LAYOUTS[kind].entries:
        return _CodebookBlock(e, kind, block, codebook, first_row)
    return PackedBlock(e, kind, block, first_row)


class _CodebookBlock(PackedBlock):
    """Its quads and sub-scales can be read only inside its own `chunks`."""

    def __init__(self, e: Emitter, kind: WeightType, block: Value, codebook: Value, first_row: Value) -> None:
        super().__init__(e, kind, block, first_row)
        self._codebook, self._codes = codebook, cache(self._load_codes)
        self._entries, self._groups = self._packing.fields["entries"].count // _CHUNKS, LAYOUTS[kind].groups // _CHUNKS
        self._record: Value = None  # the chunk's signs, its sub-scales, and its numbers of entries as pairs of uint16

    def chunks(self) -> Iterator[Value]:
        e, size = self._e, 1 + self._groups + self._entries // 2
        room = e.stack_vectors(_CHUNKS * size + 1)  # the last load of numbers reaches past them
        for chunk in range(_CHUNKS):
            vectors = [self._signs(chunk), *(self.sub_scales(chunk * self._groups + i) for i in range(self._groups))]
            for pair in self._packing.places["entries"].reshape(_CHUNKS, self._entries // 2, 2, -1)[chunk]:
                vectors.append(self._bits(pair, np.array([[0], [16]]) + np.arange(pair.shape[1])))
            for index, each in enumerate(vectors):
                e.store(each, room, (chunk * size + index) * VECTOR_BYTES)
        for chunk in e.loop(_CHUNKS):
            self._record = e.at(room, chunk, size * VECTOR_BYTES)
            yield chunk

    def read(self, part: Part, index: int, chunk: Value = 0) -> Value:
        if part == "sub_scales":
            return self._e.load(INTS, self._record, (1 + index) * VECTOR_BYTES)
        if part != "quads":
            return super().read(part, index)
        if self._entries == QUADS:
            return self._levels(self._codes(index))
        codes = self._shifted(self._codes(index // 2), -4 * (index % 2))
        return self._levels(self._e.b.and_(codes, constant(INTS, 15 * _EACH_BYTE)))

    def _signs(self, chunk: int) -> Value:
        """Returns the sign of each column, at SIGN_BITS."""
        b, places = self._e.b, self._packing.places["signs"].reshape(_CHUNKS, -1)[chunk]
        if len(places) <= len(SIGN_BITS):  # a sign serves one run, or all four
            spread = _EACH_NIBBLE if len(places) > 1 else -1
            return b.mul(self._bits(places, np.arange(len(places))), constant(INTS, spread))
        signs = parity = self._bits(places, SIGN_BITS[:, : len(places) // len(SIGN_BITS)])
        if not LAYOUTS[self._kind].has_parity:
            return signs
        for distance in 16, 8, 4:
            parity = b.xor(parity, self._shifted(parity, distance))
        return b.or_(signs, b.and_(parity, constant(INTS, 0xF << 28)))

    def _load_codes(self, entry: int) -> Value:
        """Returns an entry with its signs, as a code in each byte or in each half of one."""
        e, b, found = self._e, self._e.b, INTS(None)
        numbers = e.at(self._record, (1 + self._groups + entry // 2) * VECTOR_BYTES + 2 * (entry % 2))
        for lane in range(LANES):  # this is faster than a gather instruction, and two lanes share a load
            number = b.and_(b.lshr(e.load(I64, numbers, lane // 2 * 8), I64(lane % 2 * 32)), I64(0xFFFF))
            found = b.insert_element(found, e.load(I32, e.at(self._codebook, number, 4)), I32(lane))
        first_bit = int(SIGN_BITS.reshape(self._entries, -1)[entry, 0])
        signs = self._shifted(e.load(INTS, self._record), 3 - first_bit)
        return b.or_(found, b.and_(signs, constant(INTS, 8 * (_EACH_BYTE if self._entries == QUADS else _EACH_NIBBLE))))
