"""Turns operations into phases of kernels, bound to their memory."""

from collections.abc import Iterator, Sequence
from functools import partial, singledispatchmethod
from itertools import groupby
from mmap import PAGESIZE
from typing import TYPE_CHECKING

import numpy as np

from warmslot.kernels import ops
from warmslot.kernels.cpu import parts, rows
from warmslot.kernels.cpu.attention.layers import AttentionLayers
from warmslot.kernels.cpu.attention.pool import Pool
from warmslot.kernels.cpu.matmul.adapters import add_adapters
from warmslot.kernels.cpu.matmul.embed import embed_kernel
from warmslot.kernels.cpu.matmul.gemm import matmul_kernel, task_count, weight_arguments
from warmslot.kernels.cpu.matmul.heads import add_matmul_by_head
from warmslot.kernels.cpu.matmul.inputs import can_share_input, matmul_input
from warmslot.kernels.cpu.matmul.panels import Panels, Stack
from warmslot.kernels.cpu.matmul.words import add_word_matmul, takes_words
from warmslot.kernels.cpu.moe.clusters import ClusterPhases
from warmslot.kernels.cpu.moe.experts import ExpertPhases, expert_stacks
from warmslot.kernels.cpu.recurrent import convolution, linear_attention
from warmslot.kernels.cpu.recurrent.states import States
from warmslot.kernels.cpu.runtime.kernel import Argument, BoundKernel, Kernel
from warmslot.kernels.cpu.runtime.new_pages import fill_pages
from warmslot.kernels.cpu.runtime.plan import Counters, Plan, floats, row_floats
from warmslot.kernels.cpu.runtime.step_inputs import Count, StepInputs
from warmslot.kernels.cpu.runtime.thread_pool import Phase
from warmslot.kernels.cpu.sampling.sampler import Sampler
from warmslot.kernels.interface import EngineLimits
from warmslot.kernels.kv_spec import KvShape

if TYPE_CHECKING:
    from warmslot.kernels.ranks.group import Group

SCAN_TASKS_PER_THREAD = 2


def weight_stacks(op: ops.Op) -> Iterator[Stack]:
    """Yields the operation's weights. Neighbouring weights of one type are stacked, and multiplied as one."""
    if isinstance(op, ops.Embed) and op.table:
        yield (op.table,)
    elif isinstance(op, ops.Matmul) and not takes_words(op):
        runs = groupby(op.weights, lambda weight: weight if weight.read_order else weight.type)
        yield from (tuple(stack) for _, stack in runs)
    elif isinstance(op, ops.Experts):
        yield from expert_stacks(op)
    elif isinstance(op, ops.ClusteredLogits | ops.MatmulByHead):
        yield (op.weight,)
    elif isinstance(op, ops.HiddenStates):
        yield from (stack for part in op.ops for stack in weight_stacks(part))


class Lowering:
    """Collects the phases of `plan`, one operation at a time."""

    def __init__(
        self,
        op_list: Sequence[ops.Op],
        packed: dict[Stack, Panels],
        kv: KvShape,
        limits: EngineLimits,
        threads: int,
        owner: "Lowering | None" = None,
        group: "Group | None" = None,
    ) -> None:
        """`owner` has the pages and the states if the KV is borrowed."""
        self._packed, self._kv, self._limits, self._threads, self._group = packed, kv, limits, threads, group
        self.pool: Pool = owner.pool if owner else Pool(kv, limits.pages, ops.key_frequencies(op_list, len(kv.paged)))
        self.states: States = States(kv, limits, owner.states if owner else None)
        self.inputs = inputs = StepInputs(limits, kv, self.states)
        self.plan = Plan(inputs.counts, limits.batch_tokens, limits.draws, threads)
        fill = fill_pages.bind(addresses=self.inputs.fill_addresses, page_bytes=PAGESIZE)
        self.plan.phases.append(Phase(Count.FILLED_PAGES, 1, threads, [fill]))
        self.sampler: Sampler | None = None
        self.hidden: ops.Buffer | None = None  # the output of HiddenStates, once that is being lowered
        for op in op_list:
            self._lower(op)

    def _counters(self, buffer: ops.Buffer) -> Counters:
        if self.hidden:
            return Counters(Count.HIDDEN, Count.ANY_HIDDEN)
        if buffer.sampled_only:
            return Counters(Count.SAMPLED, Count.ANY_SAMPLED)
        return Counters(Count.TOKENS, Count.ANY_TOKENS)

    def _by_rows(self, buffer: ops.Buffer, kernel: BoundKernel) -> None:
        self.plan.by_rows(self._counters(buffer).rows, kernel)

    def _row_to_row(self, kernel: Kernel, x: ops.Buffer, out: ops.Buffer, **arguments: Argument) -> None:
        self._by_rows(out, kernel.bind(x=self.plan.array(x), width=out.width, out=self.plan.array(out), **arguments))

    def _layers(self, op: ops.RopeStore | ops.Attention) -> AttentionLayers:
        self.inputs.attends_sampled |= op.qkv.sampled_only
        inputs = self.inputs.of_sampled if op.qkv.sampled_only else self.inputs.of_all
        pool = self.states.window.pool if op.sliding else self.pool
        return AttentionLayers(self.plan, inputs, self._counters(op.qkv).rows, op.sliding, pool)

    @singledispatchmethod
    def _lower(self, op: ops.Op) -> None:
        raise TypeError(f"no CPU kernel for {type(op).__name__}")

    @_lower.register
    def _embed(self, op: ops.Embed) -> None:
        out, stand_in = self.plan.array(op.out), -1 if op.stand_in is None else op.stand_in
        if op.stand_in is None:
            self.inputs.inserted.append((0, out[:, : op.out.width]))
        if op.table:
            kernel = embed_kernel(self._packed[op.table,], tokens=self.inputs.tokens, stand_in=stand_in, out=out)
            self._by_rows(op.out, kernel)

    @_lower.register
    def _inserted_columns(self, op: ops.InsertedColumns) -> None:
        self.inputs.inserted.append((op.first, self.plan.array(op.out)[:, : op.out.width]))

    @_lower.register
    def _look_up(self, op: ops.LookUp) -> None:
        self.inputs.has_axes = True
        table, coordinates = np.ascontiguousarray(op.table), self.inputs.coordinates.ravel()[op.axis :]
        kernel = rows.look_up.bind(
            table=table, coordinates=coordinates, width=op.out.width, out=self.plan.array(op.out)
        )
        self._by_rows(op.out, kernel)

    @_lower.register
    def _layer_norm(self, op: ops.LayerNorm) -> None:
        self._row_to_row(rows.layer_norm, op.x, op.out, weight=op.weight, bias=op.bias, eps=floats(op.eps))

    @_lower.register
    def _activate(self, op: ops.Activate) -> None:
        self._row_to_row(rows.activate, op.x, op.out, is_gelu=op.activation == "gelu", is_silu=op.activation == "silu")

    @_lower.register
    def _rms_norm(self, op: ops.RmsNorm) -> None:
        size = op.size or len(op.weight)
        self._row_to_row(
            rows.rms_norm, op.x, op.out, weight=op.weight, is_wide=len(op.weight) > size, size=size, eps=floats(op.eps)
        )

    @_lower.register
    def _clip_length(self, op: ops.ClipLength) -> None:
        x, out = self.plan.array(op.x)[:, op.first :], self.plan.array(op.out)[:, op.to :]
        clip = partial(parts.clip_length.bind, x=x, weight=op.weight, size=op.size, width=len(op.weight), out=out)
        self._by_rows(
            op.out, clip(limits=floats(op.limit, op.growth, op.period), positions=self.inputs.of_all.positions)
        )

    @_lower.register
    def _compare_parts(self, op: ops.CompareParts) -> None:
        self._row_to_row(parts.compare_parts, op.x, op.out, y=self.plan.array(op.y), size=op.x.width // op.out.width)

    @_lower.register
    def _attend_to_parts(self, op: ops.AttendToParts) -> None:
        width, count = len(op.query), len(op.parts)
        x, out = self.plan.array(op.x)[:, op.parts.start * width :], self.plan.array(op.out)[:, op.to :]
        attend = partial(parts.attend_to_parts.bind, x=x, parts=count, query=op.query, width=width, out=out)
        self._by_rows(
            op.out,
            attend(eps=floats(op.eps), scratch=self.plan.scratch("shares", self._threads, row_floats(2 * count))),
        )

    @_lower.register
    def _matmul_by_head(self, op: ops.MatmulByHead) -> None:
        add_matmul_by_head(self.plan, op, self._counters(op.x), self._packed[op.weight,])

    @_lower.register
    def _matmul(self, op: ops.Matmul) -> None:
        out, column, before = self.plan.array(op.out), 0, None
        counter, any_rows = self._counters(op.x)
        if takes_words(op):
            add_word_matmul(self.plan, op, self._counters(op.x))
        for stack in weight_stacks(op):
            panels = self._packed[stack]
            if not before or not can_share_input(before, panels):
                x, before = matmul_input(self.plan, "quantised", self.plan.array(op.x), panels), panels
                for kernel in x.kernels:
                    self._by_rows(op.x, kernel)
            kernel = matmul_kernel(panels.type).bind(
                **weight_arguments(panels, op.spans),
                x=x.data,
                x_stride=x.data.strides[0],
                row_count=self.inputs.counts[counter:],
                out=out[:, column:],
                residual=op.residual,
            )
            tasks = task_count(panels.data.nbytes, self._threads, len(panels.data))
            self.plan.phases.append(Phase(any_rows, len(panels.data), tasks, [kernel]))
            column += sum(weight.rows for weight in stack)
        if op.adapters:
            add_adapters(self.plan, op, self._counters(op.x), self.inputs.scales_of(op.x.sampled_only))
        if op.bias is not None:
            self._by_rows(op.out, rows.add_bias.bind(x=out, bias=op.bias, width=op.out.width))

    @_lower.register
    def _experts(self, op: ops.Experts) -> None:
        ExpertPhases(self.plan, op, self._counters(op.x)).add(self._packed)

    @_lower.register
    def _act_and_mul(self, op: ops.ActAndMul) -> None:
        ups = self.plan.array(op.up or op.x)[:, op.up_start if op.up else op.out.width :]
        self._row_to_row(rows.act_and_mul, op.x, op.out, ups=ups, is_gelu=op.activation == "gelu_tanh")

    @_lower.register
    def _copy_columns(self, op: ops.CopyColumns) -> None:
        x, out = self.plan.array(op.x)[:, op.first :], self.plan.array(op.out)[:, op.to :]
        self._by_rows(op.out, rows.scale.bind(x=x, width=op.width, factor=floats(1), out=out))

    @_lower.register
    def _pick_columns(self, op: ops.PickColumns) -> None:
        pick = partial(rows.pick_columns.bind, sources=op.sources, targets=op.targets, count=len(op.sources))
        self._by_rows(op.out, pick(x=self.plan.array(op.x), out=self.plan.array(op.out)))

    @_lower.register
    def _add(self, op: ops.Add) -> None:
        self._row_to_row(rows.add, op.x, op.out)

    @_lower.register
    def _scale(self, op: ops.Scale) -> None:
        self._row_to_row(rows.scale, op.x, op.out, factor=floats(op.factor))

    @_lower.register
    def _soft_cap(self, op: ops.SoftCap) -> None:
        self._row_to_row(rows.soft_cap, op.x, op.out, cap=floats(op.cap))

    @_lower.register
    def _sigmoid_gate(self, op: ops.SigmoidGate) -> None:
        how: dict[str, Argument] = {"span": op.span, "gain": floats(op.gain), "residual": op.residual}
        gates = self.plan.array(op.gate)[:, op.gate_start :]
        self._row_to_row(parts.sigmoid_gate, op.x, op.out, x_width=op.x.width, gates=gates, **how)

    @_lower.register
    def _tanh_gates(self, op: ops.TanhGates) -> None:
        self._row_to_row(parts.tanh_gates, op.x, op.out, gates=self.plan.array(op.gates))

    @_lower.register
    def _send_to_host(self, op: ops.SendToHost) -> None:
        """The rows are on the host already."""

    @_lower.register
    def _look_up_ngrams(self, op: ops.LookUpNgrams) -> None:
        self.inputs.ngrams.append((self.states.history.ngram_reader(op), self.plan.array(op.out)[:, : op.out.width]))

    @_lower.register
    def _convolve(self, op: ops.Convolve) -> None:
        (taps, width), history = op.weights.shape, self.states.history
        common: dict[str, Argument] = {
            "x": self.plan.array(op.x)[:, op.first :],
            "places": self.inputs.places,
            "history": history.rows.reshape(-1, history.shape.width)[:, op.column :],
            "capacity": history.capacity,
            "width": width,
        }
        convolve = convolution.convolve.bind(
            weights=np.ascontiguousarray(op.weights),
            taps=taps,
            dilation=op.dilation,
            heads=op.heads,
            gain=floats(op.gain),
            has_silu=op.has_silu,
            residual=op.residual,
            scratch=self.plan.scratch("taps", self._threads, width),
            out=self.plan.array(op.out)[:, op.to :],
            **common,
        )
        for kernel in convolve, convolution.keep_inputs.bind(**common):
            self.plan.barrier()
            self._by_rows(op.out, kernel)

    @_lower.register
    def _linear_attention(self, op: ops.LinearAttention) -> None:
        shape, x, state = self._kv.recurrent, self.plan.array(op.x), self.states.recurrent[:, op.layer]
        heads, tasks = 2 * shape.key_heads + shape.value_heads, self._threads * SCAN_TASKS_PER_THREAD
        most_replayed, draft_inputs = self._limits.sequences * self._limits.draft_tokens, self.states.draft_inputs
        mixed = self.plan.scratch("convolved", heads, (len(x) + most_replayed) * linear_attention.mixed_floats(shape))
        scratch = self.plan.scratch("strips", self._threads, linear_attention.scratch_floats(shape))
        common: dict[str, Argument] = {
            "scans": self.inputs.scans,
            "scan_count": self.inputs.counts[Count.SCANS :],
            "key_heads": shape.key_heads,
            "key_size": shape.key_size,
            "value_size": shape.value_size,
            "mixed": mixed,
            "row_stride": linear_attention.mixed_floats(shape),
        }
        convolve = linear_attention.convolve.bind(
            x=x,
            histories=state,
            draft_inputs=draft_inputs[op.layer],
            weights=np.ascontiguousarray(op.convolution, np.float32),
            bias=op.bias,
            taps=shape.taps,
            is_mamba=shape.is_mamba,
            value_heads=shape.value_heads,
            decay=op.decay,
            time_bias=op.time_bias,
            **common,
        )
        recur = linear_attention.recur.bind(
            memories=state[:, (shape.taps - 1) * shape.channels :],
            key_head_of=np.array(op.key_head_of, np.int32),
            gates=x[:, shape.channels :],
            norm=op.norm,
            skip=op.skip,
            has_sigmoid_gate=op.has_sigmoid_gate,
            eps=floats(op.eps),
            scratch=scratch,
            out=self.plan.array(op.out),
            **common,
        )
        self.plan.phases += (
            Phase(Count.SCANS, heads, tasks, [convolve]),
            Phase(Count.SCANS, shape.value_heads, tasks, [recur]),
        )

    @_lower.register
    def _rope_angles(self, op: ops.RopeAngles) -> None:
        self.inputs.has_axes |= bool(op.axes)
        kernel = rows.rope_angles.bind(
            positions=self.inputs.coordinates if op.axes else self.inputs.of_all.positions,
            axes=np.array(op.axes, np.int32) if op.axes else None,
            rates=op.frequencies,
            pairs=len(op.frequencies),
            gain=floats(op.gain),
            out=self.plan.array(op.out),
        )
        self._by_rows(op.out, kernel)

    @_lower.register
    def _rope_store(self, op: ops.RopeStore) -> None:
        self._layers(op).rope_and_store(op)

    @_lower.register
    def _select_tokens(self, op: ops.SelectTokens) -> None:
        AttentionLayers(self.plan, self.inputs.of_all, Count.TOKENS, False, self.pool).select(op)

    @_lower.register
    def _attention(self, op: ops.Attention) -> None:
        self._layers(op).attend(op)

    @_lower.register
    def _select_sampled(self, op: ops.SelectSampled) -> None:
        self._row_to_row(rows.select_rows, op.x, op.out, sources=self.inputs.sampled_rows)

    @_lower.register
    def _clustered_logits(self, op: ops.ClusteredLogits) -> None:
        ClusterPhases(self.plan, op, self._counters(op.x)).add(self._packed[op.weight,])

    @_lower.register
    def _sample(self, op: ops.Sample) -> None:
        self.sampler = Sampler(self.plan.array(op.logits), op.logits.width, self._threads)
        self._by_rows(op.logits, self.sampler.kernel)

    @_lower.register
    def _collective(self, op: ops.Collective) -> None:
        from warmslot.kernels.cpu.collectives import exchange  # it needs torch

        assert self._group
        buffer = op.x if isinstance(op, ops.Send) else vars(op)["out"]
        self.plan.pause(self._counters(buffer).rows, exchange(op, self.plan, self._group))

    @_lower.register
    def _hidden_states(self, op: ops.HiddenStates) -> None:
        self.hidden = op.out
        for part in op.ops:
            self._lower(part)
