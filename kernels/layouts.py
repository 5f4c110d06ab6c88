"""Describes each quantised type once, as the places of its fields in a block.

A GGUF type's block is the file's own. Each backend moves its bits into an order that suits it.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.bit_fields import Addresses, Field, addresses, planes

BLOCK, SUPERBLOCK = 32, 256
"""The columns in a block of the plain types, and in one of the K-quants and their relatives."""

BlockType = Literal["q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl", "mxfp4", "nvfp4", "q8_z", "q4_z", "fp8"]
KQuantType = Literal["q6_k", "q5_k", "q4_k", "q3_k", "q2_k", "iq4_xs", "tq2_0"]
CodebookType = Literal["iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s"]
WeightType = Literal["f32", "f16", "bf16", BlockType, KQuantType, CodebookType]

ScaleType = Literal["f32", "f16", "e8m0", "ue4m3"]
"""The last two are single bytes: a power of two, and an FP8 number without a sign."""


@dataclass(frozen=True, eq=False)
class Layout:
    """A block of weights. Each weight is `unit * scale * sub_scale * level + offset`.

    A field with fewer values than the block has columns gives each value to an equal run of neighbouring columns.

    A level is a code's value, or its entry in `table`. A codebook type stores no codes. Their low three bits come from
    the rows of `Weight.codebook` that `entries` name, and their fourth from `signs`. Where eight columns have seven
    signs, the eighth is the parity of those.
    """

    columns: int
    block_bytes: int
    scales: Field
    _: KW_ONLY
    scale_type: ScaleType = "f16"
    unit: float = 1  # a power of two
    codes: Field | None = None
    table: tuple[int, ...] = ()
    is_float: bool = False  # a code is an FP8 (E4M3) number, and its level is 1/256 of that
    entries: Field | None = None
    signs: Field | None = None
    sub_scales: Field | None = None  # the integers that every superblock has, and no plain block
    offsets: Field | None = None  # f16; with `sub_offsets`, the offset is minus the product of the two
    sub_offsets: Field | None = None
    zero_points: Field | None = None  # the offset is minus the scale times this

    @property
    def groups(self) -> int:
        """The number of runs of columns in a block that each have a scale or a sub-scale of their own."""
        return (self.sub_scales or self.scales).count

    @property
    def has_offsets(self) -> bool:
        return bool(self.offsets or self.zero_points)

    @property
    def has_parity(self) -> bool:
        return self.signs is not None and self.signs.count == self.columns // 8 * 7

    @property
    def code_bits(self) -> int:
        return self.codes.width if self.codes else 4

    @property
    def codebook_shape(self) -> tuple[int, int] | None:
        """The number of entries in the type's codebook, and of the columns that one covers."""
        return (1 << self.entries.width, self.columns // self.entries.count) if self.entries else None

    @property
    def levels(self) -> NDArray[np.float32]:
        """The level of each code, by its unsigned number."""
        codes = np.arange(1 << self.code_bits)
        if self.is_float:
            return fp8_levels(codes)
        return np.array(self.table or codes - (self.codes.zero if self.codes else 0), np.float32)


def fp8_levels(codes: NDArray[np.integer]) -> NDArray[np.float32]:
    """Returns 1/256 of each E4M3 number: f16 has one more bit of exponent, and a bias that is 8 higher."""
    wide = codes.astype(np.uint16)
    return ((wide & 0x80) << 8 | (wide & 0x7F) << 7).view(np.float16).astype(np.float32)


_TWICE_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _number(stored: Addresses) -> Field:
    return Field(stored.reshape(1, -1))


def _joined(*parts: Addresses) -> Addresses:
    """Puts the parts of each value together, lowest bits first."""
    return np.concatenate(parts, axis=1)


def _block_layouts() -> dict[WeightType, Layout]:
    at = addresses(36)
    half, second_half = _number(at[:2]), _number(at[2:4])

    def nibbles(first: int) -> Addresses:
        return planes(at[first : first + 16], 4, run=16)

    def five_bits(first: int) -> Addresses:
        return _joined(nibbles(first + 4), planes(at[first : first + 4], 1))

    return {
        "q8_0": Layout(BLOCK, 34, half, codes=Field(at[2:34], zero=128, is_signed=True)),
        "q5_1": Layout(BLOCK, 24, half, codes=Field(five_bits(4)), offsets=second_half),
        "q5_0": Layout(BLOCK, 22, half, codes=Field(five_bits(2), zero=16)),
        "q4_1": Layout(BLOCK, 20, half, codes=Field(nibbles(4)), offsets=second_half),
        "q4_0": Layout(BLOCK, 18, half, codes=Field(nibbles(2), zero=8)),
        "iq4_nl": Layout(BLOCK, 18, half, codes=Field(nibbles(2)), table=_NON_LINEAR),
        "mxfp4": Layout(
            BLOCK, 17, Field(at[:1]), scale_type="e8m0", unit=0.5, codes=Field(nibbles(1)), table=_TWICE_FP4
        ),
        # GGUF's block of NVFP4 has 64 columns, which safetensors' rows need not fill. This is half of one.
        "nvfp4": Layout(
            BLOCK,
            18,
            Field(at[:2]),
            scale_type="ue4m3",
            unit=0.5,
            codes=Field(planes(at[2:18], 4, run=8)),
            table=_TWICE_FP4,
        ),
        # These three are for quantised safetensors.
        "q8_z": Layout(BLOCK, 35, half, codes=Field(at[3:35]), zero_points=Field(at[2:3])),
        "q4_z": Layout(BLOCK, 19, half, codes=Field(nibbles(3)), zero_points=Field(at[2:3])),
        "fp8": Layout(BLOCK, 36, _number(at[:4]), scale_type="f32", codes=Field(at[4:36]), is_float=True),
    }


def _k_quant_layouts() -> dict[WeightType, Layout]:
    at = addresses(210)

    def with_six_bit_head(block_bytes: int, codes: Addresses) -> Layout:
        """The last four sub-scales and sub-offsets have their top bits in the spare bits of the first four."""
        sub_scales = np.concatenate([at[4:8, :6], _joined(at[12:16, :4], at[4:8, 6:])])
        sub_offsets = np.concatenate([at[8:12, :6], _joined(at[12:16, 4:], at[8:12, 6:])])
        return Layout(
            SUPERBLOCK,
            block_bytes,
            _number(at[:2]),
            codes=Field(codes),
            sub_scales=Field(sub_scales),
            offsets=_number(at[2:4]),
            sub_offsets=Field(sub_offsets),
        )

    return {
        "q6_k": Layout(
            SUPERBLOCK,
            210,
            _number(at[208:210]),
            codes=Field(_joined(planes(at[:128], 4, run=64), planes(at[128:192], 2, run=32)), zero=32),
            sub_scales=Field(at[192:208], zero=128, is_signed=True),
        ),
        "q5_k": with_six_bit_head(176, _joined(planes(at[48:176], 4, run=32), planes(at[16:48], 1, run=32))),
        "q4_k": with_six_bit_head(144, planes(at[16:144], 4, run=32)),
        "q3_k": Layout(
            SUPERBLOCK,
            110,
            _number(at[108:110]),
            codes=Field(_joined(planes(at[32:96], 2, run=32), planes(at[:32], 1, run=32)), zero=4),
            sub_scales=Field(_joined(planes(at[96:104], 4, run=8), planes(at[104:108], 2, run=4)), zero=32),
        ),
        "q2_k": Layout(
            SUPERBLOCK,
            84,
            _number(at[80:82]),
            codes=Field(planes(at[16:80], 2, run=32)),
            sub_scales=Field(at[:16, :4]),
            offsets=_number(at[82:84]),
            sub_offsets=Field(at[:16, 4:]),
        ),
        "iq4_xs": Layout(
            SUPERBLOCK,
            136,
            _number(at[:2]),
            codes=Field(planes(at[8:136], 4, run=16)),
            table=_NON_LINEAR,
            sub_scales=Field(_joined(planes(at[4:8], 4), planes(at[2:4], 2)), zero=32),
        ),
        "tq2_0": Layout(
            SUPERBLOCK,
            66,
            _number(at[64:66]),
            codes=Field(planes(at[:64], 2, run=32), zero=1),
            sub_scales=Field(at[:8, :0], zero=-1),  # they have no bits, and are all 1
        ),
    }


def _with_signs(*sizes: int) -> tuple[int, ...]:
    padded = (*sizes, *[0] * (8 - len(sizes)))
    return (*padded, *(-size for size in padded))


_IQ3_S, _IQ3_XXS = _with_signs(1, 3, 5, 7, 9, 11, 13, 15), _with_signs(2, 6, 10, 14, 18, 22, 26, 31)
_IQ2 = _with_signs(8, 25, 43)
_IQ1 = (-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0)
"""IQ1 has the levels -1, 0 and 1, which its sign moves up or down by an eighth. These count eighths."""


def _codebook_layouts() -> dict[WeightType, Layout]:
    at = addresses(110)

    def layout(
        block_bytes: int,
        table: tuple[int, ...],
        unit: float,
        *fields: Addresses,
        scale: Addresses = at[:2],
    ) -> Layout:
        """`fields` are the entries, the signs and the sub-scales, which are odd numbers."""
        entries, signs, sub_scales = fields
        return Layout(
            SUPERBLOCK,
            block_bytes,
            _number(scale),
            unit=unit,
            table=table,
            entries=Field(entries),
            signs=Field(signs.reshape(-1, 1)),
            sub_scales=Field(sub_scales, zero=-1, step=2),
        )

    iq3_s = _joined(at[2:66], planes(at[66:74], 1))
    iq2_s = _joined(at[2:34], planes(at[66:74], 2))
    iq3_xxs, iq2_xs, iq2_xxs = at[66:98].reshape(8, 32), at[2:66].reshape(32, 16), at[2:66].reshape(8, 64)
    iq1_s, iq1_m, iq1_m_head = at[34:50].reshape(8, 16), planes(at[32:48], 4), at[48:56].reshape(4, 16)
    iq1_s_entries, iq1_m_entries = _joined(at[2:34], iq1_s[:, :12].reshape(32, 3)), _joined(at[:32], iq1_m[:, :3])
    return {
        "iq3_s": layout(110, _IQ3_S, 1, iq3_s, at[74:106], planes(at[106:110], 4)),
        "iq3_xxs": layout(98, _IQ3_XXS, 1 / 2, at[2:66], iq3_xxs[:, :28], iq3_xxs[:, 28:]),
        "iq2_s": layout(82, _IQ2, 1 / 8, iq2_s, at[34:66], planes(at[74:82], 4)),
        "iq2_xs": layout(74, _IQ2, 1 / 8, iq2_xs[:, :9], iq2_xs[:, 9:], planes(at[66:74], 4)),
        "iq2_xxs": layout(66, _IQ2, 1 / 8, iq2_xxs[:, :32].reshape(32, 8), iq2_xxs[:, 32:60], iq2_xxs[:, 60:]),
        "iq1_m": layout(
            56, _IQ1, 1 / 8, iq1_m_entries, iq1_m[:, 3], iq1_m_head[:, :12].reshape(16, 3), scale=iq1_m_head[:, 12:]
        ),
        "iq1_s": layout(50, _IQ1, 1 / 8, iq1_s_entries, iq1_s[:, 15], iq1_s[:, 12:15]),
    }


LAYOUTS = _block_layouts() | _k_quant_layouts() | _codebook_layouts()
"""All the quantised types."""

FLOAT_BYTES: dict[WeightType, int] = {"f32": 4, "f16": 2, "bf16": 2}
assert (*FLOAT_BYTES, *LAYOUTS) == get_args(WeightType)

INTEGER_TYPES: tuple[WeightType, ...] = tuple(kind for kind, layout in LAYOUTS.items() if not layout.is_float)
"""The types whose levels are integers. A CPU multiplies them by an input that it has rounded to int8."""


def bytes_of(kind: WeightType, columns: int) -> int:
    """Returns the size of so many weights, which must fill whole blocks."""
    if kind in FLOAT_BYTES:
        return columns * FLOAT_BYTES[kind]
    return columns // LAYOUTS[kind].columns * LAYOUTS[kind].block_bytes
