"""Says which of the kernels' layouts each GGUF type loads in, and which function unpacks its blocks."""

from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType

from warmslot.kernels.layouts import BLOCK, WeightType
from warmslot.kernels.weights import BLOCK_BYTES, FACTOR_BYTES
from warmslot.models.quant import native, widened
from warmslot.models.quant.blocks import Bytes

VERSION = 1
"""Raise it with any change to the bytes that come out, since it enters the hashes of stored pages."""


class Scheme(NamedTuple):
    """The type of a matrix in quantised safetensors. Such a tensor gives its rows in a layout already."""

    name: str
    layout: WeightType
    has_factors: bool
    has_order: bool
    details: str  # whatever else the meaning of the stored bytes depends on

    def row_bytes(self, columns: int) -> int:
        return columns // BLOCK * BLOCK_BYTES[self.layout] + FACTOR_BYTES * self.has_factors


class Unpacking(NamedTuple):
    layout: WeightType
    unpack: Callable[[Bytes, Bytes], None] | None = None  # fills the layout's blocks; None if they are the stored ones
    is_widened: bool = False  # no layout was made for the type, so it takes much more memory than in the file


UNPACKINGS: dict[TensorType, Unpacking] = {
    TensorType.F32: Unpacking("f32"),
    TensorType.F16: Unpacking("f16"),
    TensorType.BF16: Unpacking("bf16"),
    TensorType.Q8_0: Unpacking("q8_0"),
    TensorType.Q6_K: Unpacking("q6_h", native.q6_k),
    TensorType.Q5_K: Unpacking("q5_1", native.q5_k),
    TensorType.Q5_1: Unpacking("q5_1", native.q5_1),
    TensorType.Q5_0: Unpacking("q5_1", native.q5_0),
    TensorType.Q4_K: Unpacking("q4_1", native.q4_k),
    TensorType.Q4_1: Unpacking("q4_1"),
    TensorType.Q4_0: Unpacking("q4_0"),
    TensorType.IQ4_NL: Unpacking("iq4_nl"),
    TensorType.IQ4_XS: Unpacking("iq4_nl", native.iq4_xs),
    TensorType.MXFP4: Unpacking("mxfp4", native.mxfp4),
    TensorType.Q3_K: Unpacking("q3_h", native.q3_k),
    TensorType.Q2_K: Unpacking("q2_h", native.q2_k),
    TensorType.NVFP4: Unpacking("q6_h", widened.nvfp4, is_widened=True),
    TensorType.IQ3_S: Unpacking("q4_1", widened.iq3_s, is_widened=True),
    TensorType.IQ3_XXS: Unpacking("q6_h", widened.iq3_xxs, is_widened=True),
    TensorType.IQ2_S: Unpacking("q6_h", widened.iq2_s, is_widened=True),
    TensorType.IQ2_XS: Unpacking("q6_h", widened.iq2_xs, is_widened=True),
    TensorType.IQ2_XXS: Unpacking("q6_h", widened.iq2_xxs, is_widened=True),
    TensorType.IQ1_M: Unpacking("q6_h", widened.iq1_m, is_widened=True),
    TensorType.IQ1_S: Unpacking("q2_h", widened.iq1_s, is_widened=True),
    TensorType.TQ2_0: Unpacking("q2_h", widened.tq2_0, is_widened=True),
    TensorType.TQ1_0: Unpacking("q2_h", widened.tq1_0, is_widened=True),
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
    return UNPACKINGS.get(kind, Unpacking("q8_0", is_widened=True))


def unpacking_to(layout: WeightType, kind: TensorType | Scheme) -> Unpacking | None:
    """Returns None if the gguf package has to quantise the type to that layout."""
    own = unpacking_of(kind) if isinstance(kind, Scheme) or kind in UNPACKINGS else None
    return own if own and own.layout == layout else None


def unsupported(type_name: str) -> str:
    supported = ", ".join(kind.name for kind in TensorType if is_supported(kind))
    return f"{type_name} weights are not supported (supported: {supported})"
