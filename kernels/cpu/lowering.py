"""Turns operations into phases of kernels, bound to their memory."""

from collections.abc import Iterator, Sequence
from functools import singledispatchmethod
from itertools import groupby
from mmap import PAGESIZE

import numpy as np

from warmslot.kernels import ops
from warmslot.kernels.cpu import rows
from warmslot.kernels.cpu.attention.kv_blobs import touch_pages
from warmslot.kernels.cpu.attention.layers import AttentionLayers
from warmslot.kernels.cpu.attention.pool import Pool
from warmslot.kernels.cpu.matmul.embed import embed_kernel
from warmslot.kernels.cpu.matmul.gemm import matmul_kernel, task_count
from warmslot.kernels.cpu.matmul.inputs import input_form, matmul_input
from warmslot.kernels.cpu.matmul.panels import Panels, Stack
from warmslot.kernels.cpu.moe.experts import add_experts, expert_stacks
from warmslot.kernels.cpu.recurrent import delta_net
from warmslot.kernels.cpu.recurrent.states import States
from warmslot.kernels.cpu.runtime.kernel import Argument, BoundKernel, Kernel
from warmslot.kernels.cpu.runtime.plan import Counters, Plan, floats, row_floats
from warmslot.kernels.cpu.runtime.step_inputs import (
    ANY_HIDDEN,
    ANY_SAMPLED,
    ANY_TOKENS,
    FRESH,
    HIDDEN,
    PIECES,
    RUNS,
    SAMPLED,
    TOKENS,
    WINDOW_PIECES,
    StepInputs,
)
from warmslot.kernels.cpu.runtime.thread_pool import Phase
from warmslot.kernels.cpu.sampling.sampler import Sampler
from warmslot.kernels.interface import EngineLimits
from warmslot.kernels.kv_spec import KvShape

DELTA_NET_TASKS_PER_THREAD = 2


def weight_stacks(op: ops.Op) -> Iterator[Stack]:
    """Neighbouring weights of one type are multiplied as one."""
    if isinstance(op, ops.Embed) and op.table:
        yield (op.table,)
    elif isinstance(op, ops.Matmul):
        yield from (tuple(stack) for _, stack in groupby(op.weights, lambda weight: weight.type))
    elif isinstance(op, ops.Experts):
        yield from expert_stacks(op)
    elif isinstance(op, ops.HiddenStates):
        yield from (stack for part in op.ops for stack in weight_stacks(part))


class Lowering:
    """Collects the phases of `plan`, one operation at a time."""

    def __init__(
        self, op_list: Sequence[ops.Op], packed: dict[Stack, Panels], kv: KvShape, limits: EngineLimits, threads: int
    ) -> None:
        self._packed, self._kv, self._limits, self._threads = packed, kv, limits, threads
        self.pool, self.states = Pool(kv, limits.pages, ops.key_frequencies(op_list, len(kv.paged))), States(kv, limits)
        self.inputs = inputs = StepInputs(limits, kv, self.states)
        self.plan = plan = Plan(inputs.counts, limits.batch_tokens, limits.draws, threads)
        self._paged = AttentionLayers(plan, inputs.positions, inputs.paged, PIECES, self.pool)
        self._sliding = AttentionLayers(plan, inputs.positions, inputs.window, WINDOW_PIECES, self.states.window.pool)
        touch = touch_pages.bind(address=self.inputs.fresh_address, page_bytes=PAGESIZE)
        self.plan.phases.append(Phase(FRESH, 1, threads, [touch]))
        self.sampler: Sampler | None = None
        self.hidden: ops.Buffer | None = None  # the output of HiddenStates, once that is being lowered
        for op in op_list:
            self._lower(op)

    def _counters(self, buffer: ops.Buffer) -> Counters:
        if self.hidden:
            return Counters(HIDDEN, ANY_HIDDEN)
        return Counters(SAMPLED, ANY_SAMPLED) if buffer.sampled_only else Counters(TOKENS, ANY_TOKENS)

    def _by_rows(self, buffer: ops.Buffer, kernel: BoundKernel) -> None:
        self.plan.by_rows(self._counters(buffer).rows, kernel)

    def _elementwise(self, kernel: Kernel, x: ops.Buffer, out: ops.Buffer, **arguments: Argument) -> None:
        arguments |= {"x": self.plan.array(x), "out": self.plan.array(out), "stride": row_floats(out.width)}
        self._by_rows(out, kernel.bind(width=out.width, **arguments))

    @singledispatchmethod
    def _lower(self, op: ops.Op) -> None:
        raise TypeError(f"no CPU kernel for {type(op).__name__}")

    @_lower.register
    def _embed(self, op: ops.Embed) -> None:
        self.inputs.embeddings.append(self.plan.array(op.out))
        if not op.table:
            return
        table, out = self._packed[op.table,], self.plan.array(op.out)
        kernel = embed_kernel(table, tokens=self.inputs.tokens, out=out, out_stride=out.shape[1])
        self._by_rows(op.out, kernel)

    @_lower.register
    def _rms_norm(self, op: ops.RmsNorm) -> None:
        self._elementwise(rows.rms_norm, op.x, op.out, weight=op.weight, eps=floats(op.eps))

    @_lower.register
    def _matmul(self, op: ops.Matmul) -> None:
        out, column, form = self.plan.array(op.out), 0, None
        counter, any_rows = self._counters(op.x)
        for stack in weight_stacks(op):
            panels = self._packed[stack]
            if not column or form != input_form(panels):
                x, form = matmul_input(self.plan, "quantised", self.plan.array(op.x), panels), input_form(panels)
                for kernel in x.kernels:
                    self._by_rows(op.x, kernel)
            kernel = matmul_kernel(panels.type).bind(
                weights=panels.data,
                columns=panels.columns,
                x=x.data,
                x_stride=x.data.strides[0],
                row_count=self.inputs.counts[counter:],
                out=out[0, column:],
                out_stride=out.shape[1],
                residual=op.residual,
            )
            tasks = task_count(panels.data.nbytes, self._threads)
            self.plan.phases.append(Phase(any_rows, len(panels.data), tasks, [kernel]))
            column += sum(weight.rows for weight in stack)
        if op.bias is not None:
            self._by_rows(op.out, rows.add_bias.bind(x=out, bias=op.bias, width=op.out.width, stride=out.shape[1]))

    @_lower.register
    def _experts(self, op: ops.Experts) -> None:
        add_experts(self.plan, op, self._packed, self._counters(op.x))

    @_lower.register
    def _act_and_mul(self, op: ops.ActAndMul) -> None:
        is_gelu = op.activation == "gelu_tanh"
        self._elementwise(rows.act_and_mul, op.x, op.out, x_stride=row_floats(op.x.width), is_gelu=is_gelu)

    @_lower.register
    def _add(self, op: ops.Add) -> None:
        self._elementwise(rows.add, op.x, op.out)

    @_lower.register
    def _scale(self, op: ops.Scale) -> None:
        self._elementwise(rows.scale, op.x, op.out, factor=floats(op.factor))

    @_lower.register
    def _soft_cap(self, op: ops.SoftCap) -> None:
        self._elementwise(rows.soft_cap, op.x, op.out, cap=floats(op.cap))

    @_lower.register
    def _sigmoid_gate(self, op: ops.SigmoidGate) -> None:
        gates: dict[str, Argument] = {"gates": self.plan.array(op.gate), "gates_stride": row_floats(op.gate.width)}
        is_one_column = op.gate.width == 1
        self._elementwise(rows.sigmoid_gate, op.x, op.out, is_one_column=is_one_column, residual=op.residual, **gates)

    @_lower.register
    def _delta_net(self, op: ops.DeltaNet) -> None:
        shape, x, state = self._kv.recurrent, self.plan.array(op.x), self.states.recurrent[0]
        heads, tasks = 2 * shape.key_heads + shape.value_heads, self._threads * DELTA_NET_TASKS_PER_THREAD
        most_replayed, draft_inputs = self._limits.sequences * self._limits.draft_tokens, self.states.draft_inputs
        mixed = self.plan.scratch("convolved", heads, (len(x) + most_replayed) * delta_net.mixed_floats(shape))
        scratch = self.plan.scratch("strips", self._threads, delta_net.scratch_floats(shape))
        common: dict[str, Argument] = {
            "runs": self.inputs.runs,
            "run_count": self.inputs.counts[RUNS:],
            "state_stride": state.size,
            "key_heads": shape.key_heads,
            "key_size": shape.key_size,
            "value_size": shape.value_size,
            "mixed": mixed,
            "head_stride": mixed.shape[1],
            "row_stride": delta_net.mixed_floats(shape),
        }
        convolve = delta_net.convolve.bind(
            x=x,
            x_stride=x.shape[1],
            histories=state[op.layer],
            draft_inputs=draft_inputs[op.layer],
            drafter_stride=draft_inputs.shape[2],
            weights=np.ascontiguousarray(op.convolution, np.float32),
            taps=shape.taps,
            value_heads=shape.value_heads,
            decay=op.decay,
            time_bias=op.time_bias,
            **common,
        )
        recur = delta_net.recur.bind(
            memories=state[op.layer, (shape.taps - 1) * shape.channels :],
            key_head_of=np.array(op.key_head_of, np.int32),
            gates=x[0, shape.channels :],
            gates_stride=x.shape[1],
            norm=op.norm,
            eps=floats(op.eps),
            scratch=scratch,
            scratch_stride=scratch.shape[1],
            out=self.plan.array(op.out),
            out_stride=row_floats(op.out.width),
            **common,
        )
        self.plan.phases += Phase(RUNS, heads, tasks, [convolve]), Phase(RUNS, shape.value_heads, tasks, [recur])

    @_lower.register
    def _rope_angles(self, op: ops.RopeAngles) -> None:
        self.inputs.has_axes |= bool(op.axes)
        kernel = rows.rope_angles.bind(
            coordinates=self.inputs.coordinates,
            axes=np.array(op.axes, np.int32) if op.axes else None,
            positions=self.inputs.positions,
            frequencies=op.frequencies,
            pairs=len(op.frequencies),
            gain=floats(op.gain),
            out=self.plan.array(op.out),
            stride=row_floats(op.out.width),
        )
        self._by_rows(op.out, kernel)

    @_lower.register
    def _rope_store(self, op: ops.RopeStore) -> None:
        (self._sliding if op.sliding else self._paged).rope_and_store(op)

    @_lower.register
    def _attention(self, op: ops.Attention) -> None:
        (self._sliding if op.sliding else self._paged).attend(op)

    @_lower.register
    def _select_sampled(self, op: ops.SelectSampled) -> None:
        kernel = rows.select_rows.bind(
            x=self.plan.array(op.x),
            sources=self.inputs.sampled_rows,
            stride=row_floats(op.x.width),
            out=self.plan.array(op.out),
        )
        self._by_rows(op.out, kernel)

    @_lower.register
    def _sample(self, op: ops.Sample) -> None:
        self.sampler = Sampler(self.plan.array(op.logits), op.logits.width, self._threads)
        self._by_rows(op.logits, self.sampler.kernel)

    @_lower.register
    def _hidden_states(self, op: ops.HiddenStates) -> None:
        self.hidden = op.out
        for part in op.ops:
            self._lower(part)
