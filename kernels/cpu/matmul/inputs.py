"""Prepares activations in the form and order in which a matmul reads them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.cpu.isa.features import HAS_SHORT_SUMS
from warmslot.kernels.cpu.isa.simd import at, is_given, row_at
from warmslot.kernels.cpu.matmul.panels import Panels
from warmslot.kernels.cpu.matmul.quantise import Rounding, quantise, rounding_for
from warmslot.kernels.cpu.rows import select_rows
from warmslot.kernels.cpu.runtime.kernel import BoundKernel, Ints, Kernel, Rows, Work
from warmslot.kernels.cpu.runtime.plan import Plan, row_floats
from warmslot.kernels.layouts import BLOCK, INTEGER_TYPES


class MatmulInput(NamedTuple):
    data: NDArray[np.float32]  # a matmul strides over its first axis: blocks where sums are short, and rows otherwise
    row_step: int  # in bytes
    kernels: list[BoundKernel]  # the kernels that fill `data`, whose work units are its rows


def _rounding(weights: Panels) -> Rounding | None:
    return rounding_for(weights.type) if weights.type in INTEGER_TYPES else None


def can_share_input(a: Panels, b: Panels) -> bool:
    return _rounding(a) == _rounding(b) and a.order is None and b.order is None


@Kernel
def _order_columns(work: Work, x: Rows, sources: Ints, orders: Ints, experts: Ints, width: int, out: Rows) -> None:
    """Work units are the rows of `out`."""
    for row in range(work.first, work.last):
        source, target = row_at(x, sources[row] if is_given(sources) else row), row_at(out, row)
        order = at(orders, experts[row] * width if is_given(experts) else 0)
        for column in range(width):
            target[column] = source[order[column]]


def matmul_input(
    plan: Plan,
    purpose: str,
    x: NDArray[np.float32],
    weights: Panels,
    sources: NDArray[np.int32] | None = None,
    experts: NDArray[np.int32] | None = None,
) -> MatmulInput:
    """Returns an input with the rows of `x`, or with those that `sources` lists. `experts` has each row's expert."""
    if weights.order is None:
        return _rounded_input(plan, purpose, x, weights, sources)
    width = weights.columns
    out = plan.scratch(f"{purpose}, in order", len(x if sources is None else sources), row_floats(width))
    order = _order_columns.bind(x=x, sources=sources, orders=weights.order, experts=experts, width=width, out=out)
    rounded = _rounded_input(plan, purpose, out, weights, None)
    return rounded._replace(kernels=[order, *rounded.kernels])


def _rounded_input(
    plan: Plan, purpose: str, x: NDArray[np.float32], weights: Panels, sources: NDArray[np.int32] | None
) -> MatmulInput:
    count, blocks, rounding = len(x if sources is None else sources), weights.columns // BLOCK, _rounding(weights)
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
