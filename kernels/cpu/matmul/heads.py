"""Multiplies each head of a row by a matrix of its own, in one phase."""

import numpy as np

from warmslot.kernels.cpu.matmul.gemm import matmul_kernel, task_count, weight_arguments
from warmslot.kernels.cpu.matmul.inputs import matmul_input
from warmslot.kernels.cpu.matmul.panels import Panels
from warmslot.kernels.cpu.runtime.kernel import Bytes, Floats, Ints, Kernel, Longs, Rows, Work
from warmslot.kernels.cpu.runtime.native import call_address
from warmslot.kernels.cpu.runtime.plan import Counters, Plan
from warmslot.kernels.cpu.runtime.thread_pool import Phase
from warmslot.kernels.ops import MatmulByHead


def add_matmul_by_head(plan: Plan, op: MatmulByHead, counters: Counters, panels: Panels) -> None:
    x, step = plan.array(op.x), op.x.width // op.heads
    inputs = [matmul_input(plan, f"head {head}", x[:, head * step :], panels) for head in range(op.heads)]
    for kernel in (kernel for each in inputs for kernel in each.kernels):
        plan.by_rows(counters.rows, kernel)
    kernel = _multiply.bind(
        matmul=matmul_kernel(panels.type),
        **weight_arguments(panels),
        panels=len(panels.data) // op.heads,
        addresses=np.array([each.data.ctypes.data for each in inputs], np.int64),
        x_stride=inputs[0].data.strides[0],
        row_count=plan.counts[counters.rows :],
        out=plan.array(op.out),
    )
    tasks = task_count(panels.data.nbytes, plan.threads)
    plan.phases.append(Phase(counters.any_rows, len(panels.data), tasks, [kernel]))


@Kernel
def _multiply(
    work: Work,
    matmul: int,
    weights: Bytes,
    factors: Floats,
    codebook: Ints,
    merges: Longs,
    columns: int,
    panels: int,
    addresses: Longs,
    x_stride: int,
    row_count: Longs,
    out: Rows,
) -> None:
    """Work units are panels, of which a head has `panels`. `addresses` are those of the heads' inputs."""
    matrix, start = (weights, factors, codebook, merges, columns), work.first
    while start < work.last:
        head = start // panels
        end = min((head + 1) * panels, work.last)
        call_address(matmul, (start, end, 0, *matrix, addresses[head], x_stride, row_count, out[0], out[1], 0))
        start = end
