"""Says which of the kernels' layouts each GGUF type loads in. Nearly all load as the file holds them."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, get_args

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType

from warmslot.kernels.layouts import LAYOUTS, WeightType, bytes_of
from warmslot.kernels.weights import FACTOR_BYTES
from warmslot.models.quant import reshuffled
from warmslot.models.quant.reshuffled import Bytes

VERSION = 2
"""Raise it with any change to the bytes that come out, since it enters the hashes of stored pages."""


class Scheme(NamedTuple):
    """The type of a matrix in quantised safetensors. Such a tensor gives its rows in a layout already."""

    name: str
    layout: WeightType
    has_factors: bool
    has_order: bool
    details: str  # whatever else the meaning of the stored bytes depends on

    def row_bytes(self, columns: int) -> int:
        return bytes_of(self.layout, columns) + FACTOR_BYTES * self.has_factors


class Unpacking(NamedTuple):
    layout: WeightType
    unpack: Callable[[Bytes, Bytes], None] | None = None  # fills the layout's blocks; None if they are the stored ones


UNPACKINGS: dict[TensorType, Unpacking] = {
    **{TensorType[kind.upper()]: Unpacking(kind) for kind in get_args(WeightType) if hasattr(TensorType, kind.upper())},
    TensorType.NVFP4: Unpacking("nvfp4", reshuffled.nvfp4),
    TensorType.TQ1_0: Unpacking("tq2_0", reshuffled.tq1_0),
}


def is_supported(kind: TensorType | Scheme) -> bool:
    """A later gguf package may read types that have no entry above. Those load through it, as Q8_0."""
    if isinstance(kind, Scheme) or kind in UNPACKINGS:
        return True
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def unpacking_of(kind: TensorType | Scheme) -> Unpacking:
    if isinstance(kind, Scheme):
        return Unpacking(kind.layout)
    return UNPACKINGS.get(kind, Unpacking("q8_0"))


def unpacking_to(layout: WeightType, kind: TensorType | Scheme) -> Unpacking | None:
    """Returns None if the gguf package has to quantise the type to that layout."""
    own = unpacking_of(kind) if isinstance(kind, Scheme) or kind in UNPACKINGS else None
    return own if own and own.layout == layout else None


@cache
def codebook_of(kind: WeightType) -> Bytes | None:
    """Returns `Weight.codebook`: the gguf package's grid, with each level replaced by its rank among the levels."""
    if kind not in LAYOUTS or not (shape := LAYOUTS[kind].codebook_shape):
        return None
    quant = getattr(gguf.quants, kind.upper())
    quant.init_grid()
    return np.unique(quant.grid, return_inverse=True)[1].astype(np.uint8).reshape(shape)


def unsupported(type_name: str) -> str:
    supported = ", ".join(kind.name for kind in TensorType if is_supported(kind))
    return f"{type_name} weights are not supported (supported: {supported})"
