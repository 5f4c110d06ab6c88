"""Finds the damaged scales in a layout's blocks, which would otherwise show only as nonsense in a model's answers."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.bit_fields import Field
from warmslot.kernels.layouts import LAYOUTS, WeightType

_F16_EXPONENT = slice(10, 15)  # these bits are all set in an infinity or a NaN
_LARGEST_E8M0 = 140  # with a larger one, MXFP4's highest level would not fit the f16 in which a GPU holds it


def has_damaged_scale(kind: WeightType, rows: NDArray[np.uint8]) -> bool:
    """Looks at one or two bytes of each block. `rows` have no factors."""
    if not (layout := LAYOUTS.get(kind)) or layout.scale_type not in ("f16", "e8m0"):
        return False
    blocks = rows.reshape(len(rows), -1, layout.block_bytes)
    if layout.scale_type == "e8m0":
        return bool(blocks[..., 0].copy().max() > _LARGEST_E8M0)
    return any(
        np.logical_and.reduce([blocks[..., byte] & mask == mask for byte, mask in _exponent_masks(field)]).any()
        for field in filter(None, (layout.scales, layout.offsets))
    )


@cache
def _exponent_masks(field: Field) -> list[tuple[int, int]]:
    """Lists the bytes that hold a part of an f16's exponent, each with the mask of that part."""
    places, bits = np.divmod(field.bits[0, _F16_EXPONENT], 8)
    return [(int(byte), int((1 << bits[places == byte]).sum())) for byte in np.unique(places)]
