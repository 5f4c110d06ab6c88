"""Prepares activations in the form and order in which a matmul reads them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.cpu.isa.features import HAS_SHORT_SUMS
from warmslot.kernels.cpu.matmul.panels import Panels
from warmslot.kernels.cpu.matmul.quantise import Rounding, quantise, rounding_for
from warmslot.kernels.cpu.rows import select_rows
from warmslot.kernels.cpu.runtime.kernel import BoundKernel
from warmslot.kernels.cpu.runtime.plan import Plan
from warmslot.kernels.weights import BLOCK, QUANTISED


class MatmulInput(NamedTuple):
    data: NDArray[np.float32]  # a matmul strides over its first axis: blocks where sums are short, and rows otherwise
    row_step: int  # in bytes
    kernels: list[BoundKernel]  # the kernels that fill `data`, whose work units are its rows


def input_form(weights: Panels) -> Rounding | None:
    """Returns how the input is rounded, if at all. Weights that agree in this can share an input."""
    return rounding_for(weights.type) if weights.type in QUANTISED else None


def matmul_input(
    plan: Plan, purpose: str, x: NDArray[np.float32], weights: Panels, sources: NDArray[np.int32] | None = None
) -> MatmulInput:
    """Returns an input with the rows of `x`, or with those that `sources` lists."""
    count, blocks, rounding = len(x if sources is None else sources), weights.columns // BLOCK, input_form(weights)
    if rounding is None:
        if sources is None:
            return MatmulInput(x, x.strides[0], [])
        out = plan.scratch(purpose, count, x.shape[1])
        return MatmulInput(out, out.strides[0], [select_rows.bind(x=x, sources=sources, width=x.shape[1], out=out)])
    size = rounding.block_bytes
    if HAS_SHORT_SUMS:  # an odd count keeps a row's blocks out of each other's sets in the cache
        out = plan.scratch(purpose, blocks, (count | 1) * size // 4)
        row_step, block_step = size, out.strides[0]
    else:
        out = plan.scratch(purpose, count, blocks * size // 4)
        row_step, block_step = out.strides[0], size
    kernel = quantise.bind(
        x=x,
        sources=sources,
        blocks=blocks,
        rounding=np.array(rounding, np.int32),
        out=out,
        row_step=row_step,
        block_step=block_step,
    )
    return MatmulInput(out, row_step, [kernel])
