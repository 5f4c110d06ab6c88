"""Turns operations into launches on memory of a fixed place and size.

A matmul leaves planes of partial sums. The kernel after it adds those, the bias and the residual as it reads, and
writes 16-bit rows if a matmul is next. So a decoder block is ten launches, and a buffer between two fused operations
is never filled.
"""

from collections.abc import Callable, Sequence
from functools import singledispatchmethod

import torch

from warmslot.kernels import ops
from warmslot.kernels.cuda import attention, fast_prefill, matmul, rows, sampling, unpacking
from warmslot.kernels.cuda.activations import F32, INPUT_SCALE, Source, Target
from warmslot.kernels.cuda.dataflow import form_wanted, next_takes_planes
from warmslot.kernels.cuda.device import Allocate
from warmslot.kernels.cuda.kernel import Kernel
from warmslot.kernels.cuda.packing import input_form, stacks
from warmslot.kernels.cuda.pool import Pool
from warmslot.kernels.cuda.step_inputs import NARROW, WIDE, Step, StepInputs
from warmslot.kernels.cuda.storage import Storage, stride_of
from warmslot.kernels.interface import Capacity, KvShape
from warmslot.kernels.ops import Buffer, Op

Launch = Callable[[Step, int], None]
"""Also given how many rows its buffer has in that step."""


class Lowering:
    def __init__(
        self, program: Sequence[Op], kv: KvShape, capacity: Capacity, is_fast: bool, allocate: Allocate
    ) -> None:
        self._kv, self._capacity, self._is_fast, self._allocate = kv, capacity, is_fast, allocate
        self.storage, self.pool = Storage(capacity, allocate), Pool(kv, capacity.pages, allocate)
        head_counts = {op.heads for op in program if isinstance(op, ops.Attention)} or {kv.kv_heads}
        if len(head_counts) > 1:
            raise ValueError("on a GPU, every layer must have the same number of heads")
        self.inputs = StepInputs(capacity, head_counts.pop() // kv.kv_heads, allocate)
        self.sampler: sampling.Sampler | None = None
        self.launches: list[tuple[Buffer, Launch]] = []
        self.state_launches: list[tuple[Buffer, Launch]] = []
        self.states: Buffer | None = None
        self.kernels: set[Kernel] = set()
        self._in_planes: dict[Buffer, Callable[[Step, int], Source]] = {}
        self._frequencies: dict[Buffer, ops.Vector] = {}
        self._forms: dict[Buffer, int] = {}  # in which each was last written
        for index, op in enumerate(program):
            self._add(op, program[index + 1 :])
        self.storage.allocate_scratch()

    def launch(self, step: Step) -> None:
        for buffer, launch in self.launches:
            if count := step.sampled_rows if buffer.sampled_only else step.rows:
                launch(step, count)

    def launch_states(self, step: Step) -> torch.Tensor:
        """Answers with their rows, padding included."""
        assert self.states
        for _, launch in self.state_launches:
            launch(step, step.rows)
        return self.storage.rows(self.states)[:, : self.states.width]

    def _emit(self, buffer: Buffer, launch: Launch, *kernels: Kernel) -> None:
        (self.state_launches if self.states else self.launches).append((buffer, launch))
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

    @singledispatchmethod
    def _add(self, op: Op, later: Sequence[Op]) -> None:
        raise TypeError(f"no CUDA kernel for {type(op).__name__}")

    @_add.register
    def _embed(self, op: ops.Embed, later: Sequence[Op]) -> None:
        assert op.table
        table, out = self.storage.packed((op.table,)), self._target(op.out, F32).data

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
    def _gate(self, op: ops.Gate, later: Sequence[Op]) -> None:
        x, out = self._source(op.x), self._target(op.out, form_wanted(op.out, later))
        self._emit(op.x, lambda step, count: rows.open_gates(count, x(step, count), op.out.width, out), rows.gate)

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
        inputs = {form: storage.rows(op.x, form) for form in sorted({input_form(part.type) for part in parts})}
        if self._forms.get(op.x, F32) == F32:
            for form, x in inputs.items():
                self._copy(op.x, Target(x, stride_of(op.x), form))
        storage.reserve("planes", stride * matmul.plane_rows(op.out.width, op.x.width, storage.most_rows(op.out)))
        for part in parts:
            self.kernels.update(matmul.kernels_for(part.type, storage.most_rows(op.out)))
            if self._is_fast and storage.most_rows(op.out) >= fast_prefill.LEAST_ROWS:
                storage.reserve("torch", fast_prefill.unpacked_elements(part) // 2)
                self.kernels.add(unpacking.KERNELS[part.type][1])

        def launch(step: Step, count: int) -> None:
            planes, first, spans = storage.scratch["planes"], 0, matmul.spans_of(op.out.width, op.x.width, count)
            for part in parts:
                x = inputs[input_form(part.type)]
                if self._uses_torch(step, count):
                    out = planes[: count * stride].view(count, stride)[:, first:]
                    fast_prefill.multiply(part, x[:count], out, storage.scratch["torch"].view(torch.int16))
                else:
                    matmul.multiply(part, x, count, spans, planes[first:], stride)
                first += part.rows

        bias = None if op.bias is None else storage.vector(op.bias)
        residual = storage.rows(op.out) if op.residual else None
        extras = float(1 / INPUT_SCALE), bias, int(bias is not None), residual, int(op.residual)

        def product(step: Step, count: int) -> Source:
            planes = 1 if self._uses_torch(step, count) else matmul.spans_of(op.out.width, op.x.width, count).planes
            return Source(storage.scratch["planes"], stride, planes, count * stride, *extras)

        self._emit(op.out, launch)
        self._in_planes[op.out], self._forms[op.out] = product, F32
        if not next_takes_planes(op.out, later):
            self._copy(op.out, self._target(op.out, F32))

    @_add.register
    def _rope_angles(self, op: ops.RopeAngles, later: Sequence[Op]) -> None:
        self._frequencies[op.out] = op.frequencies
        frequencies, out = self.storage.vector(op.frequencies), self._target(op.out, F32).data

        def launch(step: Step, count: int) -> None:
            rows.find_angles(count, self.inputs.rows, frequencies, len(op.frequencies), op.gain, out)

        self._emit(op.out, launch, rows.rope_angles)

    @_add.register
    def _rope_store(self, op: ops.RopeStore, later: Sequence[Op]) -> None:
        self.pool.frequencies[op.layer] = self._frequencies.get(op.angles, 0)
        x, qkv, angles = self._source(op.qkv), self.storage.rows(op.qkv), self.storage.rows(op.angles)
        query_norm, key_norm = (None if v is None else self.storage.vector(v) for v in (op.query_norm, op.key_norm))
        norms, keys = rows.HeadNorms.of(query_norm, key_norm, op.eps), self.pool.keys(op.layer)

        def launch(step: Step, count: int) -> None:
            rows.rotate_and_store(count, x(step, count), qkv, angles, op.heads, norms, self.inputs.rows, keys)

        self._emit(op.qkv, launch, rows.rope_store)

    @_add.register
    def _attention(self, op: ops.Attention, later: Sequence[Op]) -> None:
        storage, inputs, head_size = self.storage, self.inputs, self._kv.head_size
        qkv, out = storage.rows(op.qkv), self._target(op.out, form_wanted(op.out, later))
        queries = attention.queries_of(qkv, op.heads // self._kv.kv_heads, head_size)
        keys, head_class = self.pool.keys(op.layer, op.window), attention.head_class(head_size)
        storage.reserve("share sums", inputs.max_shares * op.heads * head_size)
        storage.reserve("share weights", inputs.max_shares * op.heads * 2)
        if self._is_fast:
            storage.reserve("torch", fast_prefill.gathered_elements(self._kv, self._capacity) // 2)

        def launch(step: Step, count: int) -> None:
            shares = attention.Shares(storage.scratch["share sums"], storage.scratch["share weights"])
            if step.narrow_pieces:
                attention.attend(NARROW, step.narrow_pieces, inputs.work, queries, keys, shares, out)
                attention.fold(count, inputs.rows, shares, op.heads, keys, out)
            sees_all = all(segment.position + segment.length <= keys.window for segment in step.wide_segments)
            if self._uses_torch(step, count) and sees_all:
                for segment in step.wide_segments:
                    scratch = storage.scratch["torch"]
                    fast_prefill.attend(segment, inputs.work, qkv, op.heads, self.pool, op.layer, out, scratch)
            elif step.wide_pieces:
                attention.attend(WIDE, step.wide_pieces, inputs.work, queries, keys, shares, out)

        self._emit(op.qkv, launch, attention.fold_shares, *(attention.KERNELS[head_class, k] for k in (NARROW, WIDE)))

    @_add.register
    def _sample(self, op: ops.Sample, later: Sequence[Op]) -> None:
        self.sampler = sampler = sampling.Sampler(self.storage.rows(op.logits), op.logits.width, self._allocate)
        self._emit(op.logits, lambda step, count: sampler.launch(count), *sampling.KERNELS)

    @_add.register
    def _hidden_states(self, op: ops.HiddenStates, later: Sequence[Op]) -> None:
        self.states = op.out
        for index, part in enumerate(op.ops):
            self._add(part, op.ops[index + 1 :])
