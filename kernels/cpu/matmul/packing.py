"""Says where the bits of a block lie in the CPU's memory.

A *panel* holds 32 rows, interleaved so that one load serves 16 of them and no sum ever crosses lanes. The bits of a
row's block are dealt into *units* of 1, 2 or 4 bytes. A panel has, block after block and unit after unit, that unit of
each of its rows. Bit b of unit u has the address 32 u + b.
"""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np

from warmslot.kernels.bit_fields import Addresses, Field, addresses
from warmslot.kernels.cpu.isa.emit import LANES
from warmslot.kernels.layouts import BLOCK, FLOAT_BYTES, INTEGER_TYPES, LAYOUTS, WeightType, bytes_of

PANEL_ROWS = 32
PANEL_VECTORS = PANEL_ROWS // LANES
QUADS = BLOCK // 4
"""A lane multiplies four columns at once, and a *chunk* of 32 columns has this many such quads."""

SIGN_BITS = np.arange(4)[:, None] + np.array([0, 8, 16, 24, 4, 12, 20, 28])
"""The bit of a word for each sign of a chunk's four runs of 8 columns. A shift puts a run's on top of 4-bit codes."""

_FIELDS = ("scales", "offsets", "zero_points", "entries", "sub_scales", "sub_offsets", "signs", "codes")


class Packing(NamedTuple):
    columns: int
    fields: dict[str, Field]  # as `layouts.py` has them, by the names of its attributes
    places: dict[str, Addresses]  # where their bits go
    unit_bytes: list[int]

    @property
    def block_bytes(self) -> int:
        """The size of a block of all the panel's rows."""
        return PANEL_ROWS * sum(self.unit_bytes)

    @property
    def chunk_bytes(self) -> int:
        return self.block_bytes * BLOCK // self.columns

    def unit_start(self, unit: int) -> int:
        return PANEL_ROWS * sum(self.unit_bytes[:unit])


@cache
def packing_of(kind: WeightType) -> Packing:
    if kind in FLOAT_BYTES:
        columns, fields = BLOCK, {"codes": Field(addresses(bytes_of(kind, BLOCK)).reshape(BLOCK, -1))}
    else:
        columns, fields = LAYOUTS[kind].columns, {name: f for name in _FIELDS if (f := getattr(LAYOUTS[kind], name))}
    places: dict[str, Addresses] = {}
    unit_bytes: list[int] = []

    def new_units(count: int, size: int = 4) -> Addresses:
        unit_bytes.extend([size] * count)
        return addresses(4 * len(unit_bytes)).reshape(-1, 32)[len(unit_bytes) - count :, : 8 * size]

    small = {}
    for name, field in fields.items():
        if name in ("scales", "offsets", "zero_points") or kind not in INTEGER_TYPES:
            places[name] = new_units(field.count, field.width // 8)
        elif name == "entries":  # the even and the odd ones fill the two halves of the same words
            halves = new_units(field.bits.size // 32).reshape(-1, 2, 16).swapaxes(0, 1)
            places[name] = halves.reshape(2, -1, field.width).swapaxes(0, 1).reshape(field.bits.shape)
        elif name != "codes" and field.count <= columns // 4:
            small[name] = field
    # The small integers follow each other without gaps, and their last unit may be half a word.
    bits = sum(field.bits.size for field in small.values())
    free = new_units(-(-bits // 32)).ravel()
    if 0 < bits % 32 <= 16:
        unit_bytes[-1] = 2
    for name, field in small.items():
        places[name], free = free[: field.bits.size].reshape(field.bits.shape), free[field.bits.size :]
    if "signs" in fields and "signs" not in places:
        places["signs"] = _signs(new_units(fields["signs"].count // 32))
    if "codes" in fields and "codes" not in places:
        places["codes"] = np.concatenate([_quads(new_units(fields["codes"].width)) for _ in range(columns // BLOCK)])
    return Packing(columns, fields, places, unit_bytes)


def _quads(words: Addresses) -> Addresses:
    """Places a chunk's codes, with each column of a quad in another byte of the same words.

    As many codes as fit a byte lie there whole, and the bits that they leave make up the last quads.
    """
    width = len(words)
    whole = 8 - 8 % width
    in_first_bytes = np.concatenate([words[:, :whole].ravel(), words[:, whole:8].ravel()]).reshape(QUADS, 1, width)
    return (in_first_bytes + 8 * np.arange(4)[:, None]).reshape(BLOCK, width)


def _signs(words: Addresses) -> Addresses:
    """Gives each chunk a word. If the eighth signs are not stored, the last chunk takes their places in the others."""
    stored = len(words)
    places = words[:, SIGN_BITS[:, :stored]].reshape(-1, 1)
    return np.concatenate([places, words[:, SIGN_BITS[:, stored:]].swapaxes(0, 1).reshape(-1, 1)])


def moves(sources: Addresses, targets: Addresses) -> dict[tuple[int, int, int], int]:
    """Groups the bits that move alike. It maps (source unit, target unit, shift to the left) to the target's mask."""
    masks: dict[tuple[int, int, int], int] = defaultdict(int)
    for source, target in zip(sources.ravel().tolist(), targets.ravel().tolist(), strict=True):
        masks[source // 32, target // 32, target % 32 - source % 32] |= 1 << target % 32
    return masks
