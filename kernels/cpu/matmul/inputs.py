"""Prepares activations in the form and order in which a matmul reads them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.cpu.isa.simd import at, is_given, row_at
from warmslot.kernels.cpu.matmul.merges import STEP_COLUMNS
from warmslot.kernels.cpu.matmul.panels import Panels
from warmslot.kernels.cpu.matmul.round_blocks import round_blocks
from warmslot.kernels.cpu.matmul.round_superblocks import round_superblocks
from warmslot.kernels.cpu.matmul.rounding import rounding_for
from warmslot.kernels.cpu.rows import select_rows
from warmslot.kernels.cpu.runtime.kernel import BoundKernel, Ints, Kernel, Rows, Work
from warmslot.kernels.cpu.runtime.plan import Plan, row_floats
from warmslot.kernels.layouts import BLOCK


class MatmulInput(NamedTuple):
    data: NDArray[np.float32]  # a matmul strides over its first axis: steps if it is rounded, and rows otherwise
    row_step: int  # in bytes
    kernels: list[BoundKernel]  # the kernels that fill `data`, whose work units are its rows


def can_share_input(a: Panels, b: Panels) -> bool:
    return rounding_for(a.type) == rounding_for(b.type) and a.order is None and b.order is None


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
    count, rounding = len(x if sources is None else sources), rounding_for(weights.type)
    if rounding is None:
        if sources is None:
            return MatmulInput(x, x.strides[0], [])
        out = plan.scratch(purpose, count, x.shape[1])
        return MatmulInput(out, out.strides[0], [select_rows.bind(x=x, sources=sources, width=x.shape[1], out=out)])
    steps = -(-weights.columns // STEP_COLUMNS)
    out = plan.scratch(purpose, steps, count * rounding.step_bytes // 4)
    kernel = (round_blocks if rounding.columns == BLOCK else round_superblocks).bind(
        x=x,
        sources=sources,
        columns=weights.columns,
        rounding=np.array(rounding, np.int32),
        out=out,
        row_step=rounding.step_bytes,
        step_stride=out.strides[0],
    )
    return MatmulInput(out, rounding.step_bytes, [kernel])
