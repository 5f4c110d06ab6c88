"""Turns operations into launches on memory of a fixed place and size.

A matmul leaves planes of partial sums. The kernel after it adds those, the bias and the residual as it reads, and
writes 16-bit rows if a matmul is next. So a decoder block is ten launches, and a buffer between two fused operations
is never filled.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial, singledispatchmethod

import numpy as np
import torch

from warmslot.kernels import ops
from warmslot.kernels.cuda import fast_prefill, rows
from warmslot.kernels.cuda.attention import paged, rope
from warmslot.kernels.cuda.attention.pool import Pool
from warmslot.kernels.cuda.kv_quant.layers import CompactCache
from warmslot.kernels.cuda.kv_quant.pool import CompactPool
from warmslot.kernels.cuda.kv_quant.store import spread_back
from warmslot.kernels.cuda.matmul import gemm, unpacking
from warmslot.kernels.cuda.matmul.activations import F32, INPUT_SCALE, Source, Target
from warmslot.kernels.cuda.matmul.packing import Packed, Stack, input_form, stacks
from warmslot.kernels.cuda.moe import experts
from warmslot.kernels.cuda.moe.host_experts import HostMixtures
from warmslot.kernels.cuda.recurrent import delta_net
from warmslot.kernels.cuda.recurrent.states import States
from warmslot.kernels.cuda.runtime import switches
from warmslot.kernels.cuda.runtime.dataflow import form_wanted, next_takes_planes
from warmslot.kernels.cuda.runtime.device import Allocate
from warmslot.kernels.cuda.runtime.kernel import Kernel
from warmslot.kernels.cuda.runtime.step_inputs import (
    AXES,
    NARROW,
    POSITION,
    ROW_FIELDS,
    WIDE,
    RingInputs,
    Step,
    StepInputs,
    load_coordinates,
    load_inserted,
)
from warmslot.kernels.cuda.runtime.storage import Storage, stride_of
from warmslot.kernels.cuda.sampling import sampler as sampling
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_format import KvFormat, is_quantised
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.ops import Buffer, Op

Launch = Callable[[Step, int], None]
"""Also given how many rows its buffer has in that step."""


class Lowering:
    def __init__(
        self,
        op_list: Sequence[Op],
        kv: KvShape,
        limits: EngineLimits,
        is_fast: bool,
        allocate: Allocate,
        lent: Mapping[Stack, Packed],
    ) -> None:
        self._kv, self._limits, self._is_fast, self._allocate = kv, limits, is_fast, allocate
        self.storage = Storage(limits, allocate, lent)
        self.pool = (Pool if kv.format == KvFormat() else CompactPool)(kv, limits.pages, allocate)
        head_counts = {op.heads for op in op_list if isinstance(op, ops.Attention)} or {kv.kv_heads}
        if len(head_counts) > 1:
            raise ValueError("on a GPU, every layer must have the same number of heads")
        self.states, self.host = States(kv, limits, allocate), HostMixtures(op_list)
        group = head_counts.pop() // kv.kv_heads
        has_graphs = not self.host.ops and not switches.is_set(switches.NO_GRAPHS)
        self.inputs = StepInputs(limits, group, allocate, has_graphs)
        self.ring_inputs = None
        if kv.sliding:
            self.ring_inputs = RingInputs(self.states.window.ring, kv.window, limits, group, allocate, has_graphs)
        self._loaders: list[Callable[[Sequence[SequenceChunk]], object]] = (
            [self.ring_inputs.load] if self.ring_inputs else []
        )
        self._compact = None
        if isinstance(self.pool, CompactPool) and kv.layers:
            self._compact = CompactCache(self.pool, self.states.tail, limits, allocate)
            self._loaders.append(self._compact.load)
        self.sampler: sampling.Sampler | None = None
        self.launches: list[tuple[Buffer, Launch]] = []
        self.hidden_launches: list[tuple[Buffer, Launch]] = []
        self.hidden: Buffer | None = None
        self.kernels: set[Kernel] = set()
        self._in_planes: dict[Buffer, Callable[[Step, int], Source]] = {}
        self._frequencies: dict[Buffer, ops.Vector] = {}
        self._forms: dict[Buffer, int] = {}  # in which each was last written
        for index, op in enumerate(op_list):
            self._add(op, op_list[index + 1 :])
        self.storage.allocate_scratch()

    def load(self, batch: Sequence[SequenceChunk]) -> Step:
        """Queues the copies of all that the launches read."""
        step = self.inputs.load(batch)
        self.states.begin_step(batch)
        for load in self._loaders:
            load(batch)
        self.states.end_step(batch)
        return step

    def launch(self, step: Step) -> None:
        for buffer, launch in self.launches:
            if count := step.sampled_rows if buffer.sampled_only else step.rows:
                launch(step, count)

    def launch_hidden(self, step: Step) -> torch.Tensor:
        """Answers with their rows, padding included."""
        assert self.hidden
        for _, launch in self.hidden_launches:
            launch(step, step.rows)
        return self.storage.rows(self.hidden)[:, : self.hidden.width]

    def _emit(self, buffer: Buffer, launch: Launch, *kernels: Kernel) -> None:
        (self.hidden_launches if self.hidden else self.launches).append((buffer, launch))
        self.kernels.update(kernels)

    def _source(self, buffer: Buffer) -> Callable[[Step, int], Source]:
        stored = Source(self.storage.rows(buffer), stride_of(buffer))
        return self._in_planes.pop(buffer, lambda step, count: stored)

    def _target(self, buffer: Buffer, form: int) -> Target:
        self._forms[buffer] = form
        return Target(self.storage.rows(buffer, form), stride_of(buffer), form)

    def _uses_torch(self, step: Step, count: int) -> bool:
        return self._is_fast and step.wide_pieces > 0 and count >= fast_prefill.LEAST_ROWS

    def _copy(self, buffer: Buffer, out: Target) -> None:
        x = self._source(buffer)
        self._emit(buffer, lambda step, count: rows.copy(count, x(step, count), buffer.width, out), rows.copy_rows)

    def _halves(self, buffer: Buffer, forms: Iterable[int]) -> dict[int, torch.Tensor]:
        """Its rows in these forms, for a matmul."""
        inputs = {form: self.storage.rows(buffer, form) for form in sorted(forms)}
        if self._forms.get(buffer, F32) == F32:
            for form, x in inputs.items():
                self._copy(buffer, Target(x, stride_of(buffer), form))
        return inputs

    def _paging(self, sliding: bool) -> tuple[Pool, StepInputs]:
        if not sliding:
            return self.pool, self.inputs
        assert self.ring_inputs
        return self.states.window.pool, self.ring_inputs

    @cached_property
    def _coordinates(self) -> torch.Tensor:
        table = self._allocate(self._limits.batch_tokens, AXES, dtype=torch.int32)
        self._loaders.append(partial(load_coordinates, table))
        return table

    @singledispatchmethod
    def _add(self, op: Op, later: Sequence[Op]) -> None:
        raise TypeError(f"no CUDA kernel for {type(op).__name__}")

    @_add.register
    def _embed(self, op: ops.Embed, later: Sequence[Op]) -> None:
        out = self._target(op.out, F32).data
        self._loaders.append(partial(load_inserted, out[:, : op.out.width]))
        if not op.table:
            return
        table = self.storage.packed((op.table,))

        def launch(step: Step, count: int) -> None:
            unpacking.embed(table, count, self.inputs.rows, self.sampler.tokens if self.sampler else None, out)

        self._emit(op.out, launch, unpacking.KERNELS[table.type][0])

    @_add.register
    def _rms_norm(self, op: ops.RmsNorm, later: Sequence[Op]) -> None:
        x, stream, weight = self._source(op.x), self.storage.rows(op.x), self.storage.vector(op.weight)
        out = self._target(op.out, form_wanted(op.out, later))

        def launch(step: Step, count: int) -> None:
            rows.normalise(count, x(step, count), op.x.width, stream, weight, op.eps, out)

        self._emit(op.x, launch, rows.rms_norm)

    @_add.register
    def _gate(self, op: ops.ActAndMul, later: Sequence[Op]) -> None:
        x, out = self._source(op.x), self._target(op.out, form_wanted(op.out, later))
        self._emit(op.x, lambda step, count: rows.open_gates(count, x(step, count), op.out.width, out), rows.gate)

    @_add.register
    def _sigmoid_gate(self, op: ops.SigmoidGate, later: Sequence[Op]) -> None:
        x, gate, is_one = self._source(op.x), self._source(op.gate), op.gate.width == 1
        residual = self.storage.rows(op.out) if op.residual else None
        out = self._target(op.out, form_wanted(op.out, later))

        def launch(step: Step, count: int) -> None:
            rows.apply_sigmoid_gates(count, x(step, count), gate(step, count), is_one, op.x.width, residual, out)

        self._emit(op.x, launch, rows.sigmoid_gate)

    @_add.register
    def _experts(self, op: ops.Experts, later: Sequence[Op]) -> None:
        if op.on_host:
            x, scored, out = map(self.storage.rows, (op.x, op.scores, op.out))
            self._emit(op.x, lambda step, count: self.host.add(op, x[:count], scored[:count], out[:count]))
            return
        mixture = experts.Mixture(op, self.storage, self.inputs.counts[int(op.x.sampled_only) :])
        scores, inputs = self._source(op.scores), self._halves(op.x, mixture.input_forms)
        self._emit(op.x, lambda step, count: mixture.launch(count, inputs, scores(step, count)), *mixture.kernels)

    @_add.register
    def _delta_net(self, op: ops.DeltaNet, later: Sequence[Op]) -> None:
        layer = self.states.recurrent.add_layer(op, self.storage)
        x, out = self._source(op.x), self._target(op.out, form_wanted(op.out, later))
        self._emit(op.x, lambda step, count: layer.launch(count, step.chunks, x(step, count), out), *delta_net.KERNELS)

    @_add.register
    def _select_sampled(self, op: ops.SelectSampled, later: Sequence[Op]) -> None:
        x, out = self._source(op.x), self._target(op.out, form_wanted(op.out, later))

        def launch(step: Step, count: int) -> None:
            rows.copy(count, x(step, step.rows), op.x.width, out, self.inputs.sampled_rows)

        self._emit(op.out, launch, rows.copy_rows)

    @_add.register
    def _matmul(self, op: ops.Matmul, later: Sequence[Op]) -> None:
        storage, stride = self.storage, stride_of(op.out)
        parts = [storage.packed(stack) for stack in stacks(op.weights)]
        inputs = self._halves(op.x, {input_form(part.type) for part in parts})
        storage.reserve("planes", stride * gemm.plane_rows(op.out.width, op.x.width, storage.most_rows(op.out)))
        for part in parts:
            self.kernels.update(gemm.kernels_for(part.type, storage.most_rows(op.out)))
            if self._is_fast and storage.most_rows(op.out) >= fast_prefill.LEAST_ROWS:
                storage.reserve("torch", fast_prefill.unpacked_elements(part) // 2)
                self.kernels.add(unpacking.KERNELS[part.type][1])

        def launch(step: Step, count: int) -> None:
            planes, first, spans = storage.scratch["planes"], 0, gemm.spans_of(op.out.width, op.x.width, count)
            for part in parts:
                x = inputs[input_form(part.type)]
                if self._uses_torch(step, count):
                    out = planes[: count * stride].view(count, stride)[:, first:]
                    fast_prefill.multiply(part, x[:count], out, storage.scratch["torch"].view(torch.int16))
                else:
                    gemm.multiply(part, x, count, spans, planes[first:], stride)
                first += part.rows

        bias = None if op.bias is None else storage.vector(op.bias)
        residual = storage.rows(op.out) if op.residual else None
        extras = float(1 / INPUT_SCALE), bias, int(bias is not None), residual, int(op.residual)

        def product(step: Step, count: int) -> Source:
            planes = 1 if self._uses_torch(step, count) else gemm.spans_of(op.out.width, op.x.width, count).planes
            return Source(storage.scratch["planes"], stride, planes, count * stride, *extras)

        self._emit(op.out, launch)
        self._in_planes[op.out], self._forms[op.out] = product, F32
        if not next_takes_planes(op.out, later):
            self._copy(op.out, self._target(op.out, F32))

    @_add.register
    def _rope_angles(self, op: ops.RopeAngles, later: Sequence[Op]) -> None:
        self._frequencies[op.out] = op.frequencies
        frequencies, out = self.storage.vector(op.frequencies), self._target(op.out, F32).data
        positions = rope.Positions(self.inputs.rows[POSITION:], ROW_FIELDS)
        if op.axes:
            positions = rope.Positions(self._coordinates, AXES, self.storage.vector(np.array(op.axes, np.float32)), 1)

        def launch(step: Step, count: int) -> None:
            rope.find_angles(count, positions, frequencies, len(op.frequencies), op.gain, out)

        self._emit(op.out, launch, rope.rope_angles)

    @_add.register
    def _rope_store(self, op: ops.RopeStore, later: Sequence[Op]) -> None:
        (pool, inputs), width = self._paging(op.sliding), op.angles.width
        if width % 8:
            raise ValueError(f"the GPU kernels rotate a multiple of 8 channels of a head, not {width}")
        if op.angles in self._frequencies:
            pool.note_frequencies(op.layer, self._frequencies[op.angles])
        x, qkv, angles = self._source(op.qkv), self.storage.rows(op.qkv), self.storage.rows(op.angles)
        query_norm, key_norm = (None if v is None else self.storage.vector(v) for v in (op.query_norm, op.key_norm))
        norms, keys = rope.HeadNorms.of(query_norm, key_norm, op.eps), pool.keys(op.layer)
        if compact := None if op.sliding else self._compact:
            keys = keys._replace(page_stride=0)
            self.kernels.update(compact.store_kernels)

        def launch(step: Step, count: int) -> None:
            rope.rotate_and_store(count, x(step, count), qkv, angles, width, op.heads, norms, inputs.rows, keys)
            if compact:
                compact.store(op.layer, step, qkv, op.heads, inputs.rows)

        self._emit(op.qkv, launch, rope.rope_store)

    @_add.register
    def _attention(self, op: ops.Attention, later: Sequence[Op]) -> None:
        storage, (pool, inputs), head_size = self.storage, self._paging(op.sliding), self._kv.head_size
        qkv, out = storage.rows(op.qkv), self._target(op.out, form_wanted(op.out, later))
        queries = paged.queries_of(qkv, op.heads // self._kv.kv_heads, head_size)
        keys, compact = pool.keys(op.layer, self._kv.window if op.sliding else op.window), None
        narrow, wide = (paged.plain_attender(head_size, kind) for kind in (NARROW, WIDE))
        if self._compact and not op.sliding:
            keys, compact = self._compact.tail_keys(op.layer, op.window), self._compact
            narrow, wide = (compact.attender(op.layer, kind) for kind in (NARROW, WIDE))
        sinks = None if op.sinks is None else storage.vector(op.sinks)
        storage.reserve("share sums", inputs.max_shares * op.heads * head_size)
        storage.reserve("share weights", inputs.max_shares * op.heads * 2)
        if suits_torch := self._is_fast and not op.sliding and sinks is None and not compact:
            storage.reserve("torch", fast_prefill.gathered_elements(self._kv, self._limits) // 2)
        if spreader := compact if is_quantised(self._kv.format.values) else None:
            storage.reserve("planes", storage.most_rows(op.out) * out.stride)
            self.kernels.add(spread_back)

        def launch(step: Step, count: int) -> None:
            sums, weights = storage.scratch["share sums"], storage.scratch["share weights"]
            shares = paged.Shares(sums, weights, sinks, int(sinks is not None))
            mixed = Target(storage.scratch["planes"], out.stride, F32) if spreader else out
            if step.narrow_pieces:
                narrow.launch(step.narrow_pieces, inputs.work, queries, keys, shares, mixed)
                paged.fold(count, inputs.rows, shares, op.heads, keys, mixed)
            sees_all = all(chunk.position + chunk.length <= keys.window for chunk in step.wide_chunks)
            if suits_torch and self._uses_torch(step, count) and sees_all:
                for chunk in step.wide_chunks:
                    scratch = storage.scratch["torch"]
                    fast_prefill.attend(chunk, inputs.work, qkv, op.heads, pool, op.layer, out, scratch)
            elif step.wide_pieces:
                wide.launch(step.wide_pieces, inputs.work, queries, keys, shares, mixed)
            if spreader:
                spreader.spread_back(count, mixed.data, op.heads, out)

        self._emit(op.qkv, launch, paged.fold_shares, narrow.kernel, wide.kernel)

    @_add.register
    def _sample(self, op: ops.Sample, later: Sequence[Op]) -> None:
        self.sampler = sampler = sampling.Sampler(self.storage.rows(op.logits), op.logits.width, self._allocate)
        self._emit(op.logits, lambda step, count: sampler.launch(count), *sampling.KERNELS)

    @_add.register
    def _hidden_states(self, op: ops.HiddenStates, later: Sequence[Op]) -> None:
        self.hidden = op.out
        for index, part in enumerate(op.ops):
            self._add(part, op.ops[index + 1 :])
