"""Says where each bit of a weight lies on the device. `packing.py` puts it there, and `fragments.py` reads it.

A *slab* holds one of the type's blocks for each row of a tile of 16 rows. That is one *fragment* of 32 columns, or for
a superblock a head and four fragments of 64. Lane 4 * g + t of a warp has quarter t of a fragment's columns, in rows g
and g + 8. A sum may take its columns in any order, and in this one a lane needs one scale for each row, and whole
entries of a codebook.

A lane turns its part into words of two f16. Word 8 * s + 2 * j + h has columns 8 * s + 2 * j and the next of its
quarter, in row g + 8 * h. Every four words are the first operand of an mma.

A *section* has one field's bits, as a *record* for each lane, or for each run of lanes that need the same values.
"""

from typing import NamedTuple

import numpy as np

from warmslot.kernels.bit_fields import Addresses, Field, addresses
from warmslot.kernels.layouts import BLOCK, LAYOUTS, SUPERBLOCK, Layout, WeightType

TILE_ROWS = 16
COPY_BYTES = 16
"""The size and the alignment of a thread's copy to shared memory. Heads and fragments are multiples of it."""

PACKED_TYPES: tuple[WeightType, ...] = ("f16", "bf16", *LAYOUTS)


class Section(NamedTuple):
    is_in_head: bool
    at: int  # in bytes, from the start of the head or the fragment
    step: int  # in the head, the bytes from one fragment's records to those of the next
    record_bits: int
    sharers: int  # the lanes that read each record


class Slab(NamedTuple):
    blocks: int  # its columns, in blocks of 32
    fragments: int
    head_bytes: int
    fragment_bytes: int
    codebook_bytes: int  # a word for each entry, which all slabs share
    sections: dict[str, Section]
    sources: Addresses  # for each bit, its address in the file's blocks of the 16 rows, laid end to end

    @property
    def nbytes(self) -> int:
        return self.head_bytes + self.fragments * self.fragment_bytes

    @property
    def fragment_blocks(self) -> int:
        return self.blocks // self.fragments

    @property
    def lane_words(self) -> int:
        return 8 * self.fragment_blocks


def plane_widths(layout: Layout) -> tuple[int, int]:
    """Cuts a code into a low part and a high part, whose widths divide a byte. The second may be 0."""
    low = 1 << layout.code_bits.bit_length() - 1
    assert layout.code_bits - low in (0, 1, 2)
    return low, layout.code_bits - low


def plane_places(low: int, width: int, words: int) -> tuple[int, ...]:
    """Returns where each word's parts of this width lie. Place p is bit p % 16 of both halves of word p // 16.

    Parts whose low parts share a byte are as far apart as those, so one shift aligns them all.
    """
    in_byte, rounds = 8 // low, low // width
    return tuple(
        low * (i % in_byte) + width * (i // in_byte % rounds) + i // in_byte // rounds * 8 for i in range(words)
    )


def top_bytes(layout: Layout) -> bytes | None:
    """Returns the f16 top bytes of a table's first half, if they hold its levels and the second half negates them."""
    levels = (layout.levels * layout.unit).astype(np.float16)
    low, top = levels.view(np.uint8).reshape(-1, 2).T
    is_fit = layout.codes and layout.table and not low.any() and min(levels[:8]) >= 0
    return top[:8].tobytes() if is_fit and np.array_equal(levels[8:], -levels[:8]) else None


def _by_lane(field: Field, block_bytes: int, fragments: int) -> Addresses:
    """Returns the field's addresses as (fragments, records, the two rows, values, width)."""
    fragments = min(fragments, field.count)
    quarters = min(4, field.count // fragments)
    shape = field.count // fragments // quarters, field.width
    rows = 8 * block_bytes * np.arange(TILE_ROWS).reshape(2, 8, 1, 1, 1, 1)
    by_row = rows + field.bits.reshape(fragments, quarters, *shape)
    return by_row.transpose(2, 1, 3, 0, 4, 5).reshape(fragments, 8 * quarters, 2, *shape)


def _records(values: Addresses) -> Addresses:
    return values.reshape(*values.shape[:2], values[0, 0].size)


def _plane(parts: Addresses, places: tuple[int, ...]) -> Addresses:
    """Puts the part of each word's first column in low halves, and that of its second in high halves."""
    *records, _, _, width = parts.shape
    by_word = parts.reshape(*records, 2, -1, 2, width).swapaxes(2, 4).reshape(*records, 2, -1, width)
    halves = _records(by_word[:, :, :, np.argsort(places)])
    return _records(halves.reshape(*records, 2, -1, min(16, len(places) * width)).swapaxes(2, 3))


def _nibbles(codes: Addresses, moves_signs: bool) -> Addresses:
    """Gives word 2 * s + h eight columns. Moved signs lie at the tops of its bytes, those of the last four below."""
    eights = codes.reshape(*codes.shape[:3], -1, 8, 4).swapaxes(2, 3).copy()
    if moves_signs:
        eights[..., 3] = eights[..., [4, 0, 5, 1, 6, 2, 7, 3], 3]
    return _records(eights)


def _signs(signs: Addresses) -> Addresses:
    """Puts sign k of columns 8 * s to 8 * s + 7 of row h at bit 4 * k + 2 * s + h."""
    return _records(signs.reshape(*signs.shape[:3], min(2, signs.shape[3]), -1).swapaxes(2, 4))


def _quantised_records(layout: Layout, fragments: int) -> dict[str, Addresses]:
    """Returns each section's addresses as (fragments, records, bits), with the largest alignment first."""

    def by_lane(field: Field) -> Addresses:
        return _by_lane(field, layout.block_bytes, fragments)

    def one_for_each_row(*fields: Field | None) -> Addresses:
        values = [by_lane(field) for field in fields if field]
        assert all(each.shape[3] == 1 for each in values)
        return np.concatenate(list(map(_records, values)), 2)

    if layout.codes and layout.table:
        records = {"codes": _nibbles(by_lane(layout.codes), top_bytes(layout) is not None)}
    elif layout.codes:
        codes, (low, high) = by_lane(layout.codes), plane_widths(layout)
        records = {"low": _plane(codes[..., :low], plane_places(low, low, codes.shape[3]))}
        if high:
            records["high"] = _plane(codes[..., low:], plane_places(low, high, codes.shape[3]))
    else:
        assert layout.entries and layout.signs
        records = {"entries": _records(by_lane(layout.entries)), "signs": _signs(by_lane(layout.signs))}
    records["scales"] = one_for_each_row(layout.scales, layout.offsets)
    if layout.sub_scales:
        records["sub-scales"] = one_for_each_row(layout.sub_scales, layout.sub_offsets)
    if layout.zero_points:
        records["zero points"] = one_for_each_row(layout.zero_points)
    return records


def _float_records() -> dict[str, Addresses]:
    values = _by_lane(Field(addresses(2 * BLOCK).reshape(BLOCK, 16)), 2 * BLOCK, 1)
    left, right = np.split(_plane(values, tuple(range(0, 128, 16))), 2, 2)
    return {"left": left, "right": right}


def _slab(layout: Layout | None) -> Slab:
    """The head has what all fragments share, and any section whose size would break their alignment."""
    columns = layout.columns if layout else BLOCK
    fragments = 4 if columns == SUPERBLOCK else 1
    sections, head, body = {}, np.empty(0, np.int64), np.empty((fragments, 0), np.int64)
    for name, records in (_quantised_records(layout, fragments) if layout else _float_records()).items():
        count, (lanes, bits), size = len(records), records.shape[1:], records[0].size // 8
        if count < fragments or size % COPY_BYTES:
            sections[name] = Section(True, len(head) // 8, size * (count > 1), bits, 32 // lanes)
            head = np.append(head, records)
        else:
            sections[name] = Section(False, body.shape[1] // 8, 0, bits, 32 // lanes)
            body = np.hstack([body, records.reshape(count, 8 * size)])
    head_bytes, entries = len(head) // 8, layout.codebook_shape[0] if layout and layout.codebook_shape else 0
    assert head_bytes % COPY_BYTES == 0 and (fragments > 1 or not head_bytes)
    sources = np.append(head, body)
    return Slab(columns // BLOCK, fragments, head_bytes, body.shape[1] // 8, 4 * entries, sections, sources)


SLABS = {kind: _slab(LAYOUTS.get(kind)) for kind in PACKED_TYPES}
