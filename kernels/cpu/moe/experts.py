"""Builds the phases of a mixture of experts, within a CPU's step or on their own for a GPU's."""

from collections.abc import Sequence
from functools import partial
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.cpu.matmul.gemm import matmul_kernel, task_count, weight_arguments
from warmslot.kernels.cpu.matmul.inputs import MatmulInput, can_share_input, matmul_input
from warmslot.kernels.cpu.matmul.packing import PANEL_ROWS
from warmslot.kernels.cpu.matmul.panels import Panels, Stack, pack_all
from warmslot.kernels.cpu.moe import routing
from warmslot.kernels.cpu.runtime.plan import Counters, Plan, floats, row_floats
from warmslot.kernels.cpu.runtime.thread_pool import Phase, Workers
from warmslot.kernels.layouts import INTEGER_TYPES
from warmslot.kernels.ops import ClusteredLogits, Experts, SigmoidRouting, Vector
from warmslot.kernels.ranks.spans import EXPERT_SPANS

Routed = TypeVar("Routed", Experts, ClusteredLogits)


def expert_stacks(op: Experts) -> list[Stack]:
    return [(weight,) for weight in (*op.ups, op.down)]


class RoutedPhases(Generic[Routed]):
    """Adds the phases that choose each row's experts, and that multiply by only those experts' weights."""

    def __init__(self, plan: Plan, op: Routed, counters: Counters) -> None:
        if op.out.width % PANEL_ROWS or not 0 < op.used <= op.scores.width:
            raise ValueError(f"cannot mix {op.used} of {op.scores.width} experts with {op.out.width} outputs each")
        self._plan, self._counters = plan, counters
        self._op: Routed = op
        self._held = op.held if isinstance(op, Experts) else range(op.scores.width)
        self._choice_count = len(plan.array(op.x)) * op.used
        tables = plan.scratch("places", 5, self._choice_count)
        self._routing_weights = tables[0]
        self._choices, self._places, self._sorted_rows, self._sorted_experts = tables[1:].view(np.int32)
        self._groups = plan.scratch("groups", 1, 2 * (1 + op.scores.width * routing.GROUP_FIELDS)).view(np.int64)

    def _route(self, renormalises: bool = True, scales: Vector | None = None, by: SigmoidRouting | None = None) -> None:
        plan, op, experts = self._plan, self._op, self._op.scores.width
        bind = routing.choose.bind
        if by:
            scratch, groups = plan.scratch("sigmoids", plan.threads, row_floats(3 * experts)), by.groups
            bind = partial(
                routing.choose_by_sigmoid.bind, bias=by.bias, groups=groups, used_groups=by.used_groups, scratch=scratch
            )
        choose = bind(
            scores=plan.array(op.scores),
            experts=experts,
            used=op.used,
            renormalises=renormalises,
            scales=scales,
            choices=self._choices,
            routing_weights=self._routing_weights,
        )
        sort_by_expert = routing.sort_by_expert.bind(
            row_count=plan.counts[self._counters.rows :],
            first=self._held.start,
            experts=len(self._held),
            used=op.used,
            choices=self._choices,
            counts=plan.scratch("counts", 1, experts),
            groups=self._groups,
            places=self._places,
            sorted_rows=self._sorted_rows,
            sorted_experts=self._sorted_experts,
        )
        plan.by_rows(self._counters.rows, choose)
        plan.phases.append(Phase(self._counters.any_rows, 1, 1, [sort_by_expert]))

    def _multiply(self, products: list[tuple[Panels, MatmulInput, NDArray[np.float32]]]) -> None:
        """Tasks are fixed before the rows are routed, so they are counted as if no two rows shared an expert."""
        plan, experts = self._plan, len(self._held)
        all_bytes = sum(weights.data.nbytes for weights, _, _ in products)
        row_units = task_count(all_bytes * self._op.used // self._op.scores.width, plan.threads)
        kernels = [
            routing.multiply.bind(
                row_count=plan.counts[self._counters.rows :],
                row_units=row_units,
                groups=self._groups,
                matmul=matmul_kernel(weights.type),
                **weight_arguments(weights),
                panels=len(weights.data) // experts,
                panel_bytes=weights.data.shape[1],
                x=x.data,
                x_stride=x.data.strides[0],
                row_step=x.row_step,
                out=out,
            )
            for weights, x, out in products
        ]
        plan.phases.append(Phase(self._counters.rows, row_units, task_count(all_bytes, plan.threads), kernels))


class ExpertPhases(RoutedPhases[Experts]):
    """Adds the phases of one `Experts` operation to a plan."""

    def add(self, packed: dict[Stack, Panels]) -> None:
        *ups, down = (packed[stack] for stack in expert_stacks(self._op))
        gate, up = ups[0], ups[-1]
        plan, op, width = self._plan, self._op, down.columns
        gate_bias, up_bias, down_bias = op.biases or (None, None, None)
        x, stride = plan.array(op.x), row_floats(max(2 * width, op.out.width))
        both = plan.scratch("gate and up of experts", self._choice_count, stride)
        # Once the activations are rounded, their rows are free for the results.
        is_rounded = down.type in INTEGER_TYPES
        results = both if is_rounded else plan.scratch("results of experts", self._choice_count, stride)
        self._route(op.renormalises, op.scales, op.routing)

        for_gate = for_up = matmul_input(plan, "for gates", x, gate, self._sorted_rows, self._sorted_experts)
        plan.phases.append(Phase(self._counters.rows, op.used, plan.threads, [*for_gate.kernels]))
        if op.gate and not can_share_input(up, gate):
            for_up = matmul_input(plan, "for ups", x, up, self._sorted_rows, self._sorted_experts)
            plan.phases[-1].kernels += for_up.kernels
        self._multiply([(gate, for_gate, both), (up, for_up, both[:, width:])][: len(ups)])

        activate = routing.activate.bind(
            x=both,
            width=width,
            sorted_experts=self._sorted_experts,
            gate_bias=gate_bias,
            up_bias=up_bias,
            limit=floats(op.limit),
            alpha=floats(op.alpha),
            is_gelu=op.activation == "gelu_tanh",
            caps=floats(*op.caps) if op.caps else None,
            has_gate=bool(op.gate),
        )
        for_down = matmul_input(plan, "for downs", both, down, experts=self._sorted_experts)
        plan.phases.append(Phase(self._counters.rows, op.used, plan.threads, [activate, *for_down.kernels]))
        self._multiply([(down, for_down, results)])

        combine = routing.combine.bind(
            results=results,
            experts=op.scores.width,
            sorted_experts=self._sorted_experts,
            scratch=plan.scratch("spans of experts", plan.threads, EXPERT_SPANS * op.out.width),
            used=op.used,
            choices=self._choices,
            places=self._places,
            routing_weights=self._routing_weights,
            bias=down_bias,
            width=op.out.width,
            residual=op.residual,
            out=plan.array(op.out),
        )
        plan.by_rows(self._counters.rows, combine)


class HostExperts:
    """Computes one operation's experts at a time, with one pool of threads for all. Calls must not overlap."""

    def __init__(self, ops: Sequence[Experts], max_rows: int, threads: int, show_progress: bool = False) -> None:
        packed = pack_all((stack for op in ops for stack in expert_stacks(op)), threads, show_progress)
        self._counters = {op: Counters(2 * index, 2 * index + 1) for index, op in enumerate(ops)}
        self._plan = Plan(np.zeros(2 * len(ops), np.int64), max_rows, max_rows, threads)
        for op, counters in self._counters.items():
            ExpertPhases(self._plan, op, counters).add(packed)
        self._workers = Workers(self._plan.phases, self._plan.counts, threads)

    def compute(self, op: Experts, x: NDArray[np.float32], scores: NDArray[np.float32]) -> NDArray[np.float32]:
        """Returns the sum that `op` would add to each row."""
        plan, rows = self._plan, len(x)
        if rows > len(plan.array(op.x)):
            raise ValueError(f"{rows} rows are more than the {len(plan.array(op.x))} that the experts were built for")
        out = plan.array(op.out)[:rows, : op.out.width]
        out[:] = 0
        plan.array(op.x)[:rows, : op.x.width] = x
        plan.array(op.scores)[:rows, : op.scores.width] = scores
        plan.counts[:] = 0
        plan.counts[list(self._counters[op])] = rows, bool(rows)
        self._workers.run()
        return out.copy()

    def close(self) -> None:
        self._workers.close()
