"""Turns a list of operations into kernel launches on memory whose place and size never change.

A matmul leaves split-K partials. The kernel after it adds them, the bias and the residual as it reads, and writes
16-bit rows if a matmul comes next. An `Add` or a `Scale` is left to the next kernel in the same way. A Llama block is
therefore ten launches, and the buffer between two fused operations is never filled.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial, singledispatchmethod
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from warmslot.kernels import ops
from warmslot.kernels.cuda import fast_prefill, rows
from warmslot.kernels.cuda.attention import launching, paged, rope
from warmslot.kernels.cuda.attention.pool import Pool
from warmslot.kernels.cuda.kv_quant.layers import QuantisedLayer
from warmslot.kernels.cuda.kv_quant.pool import QuantisedPool
from warmslot.kernels.cuda.kv_quant.store import undo_hadamard
from warmslot.kernels.cuda.kv_quant.tail_table import Tail, TailTable
from warmslot.kernels.cuda.matmul import adapters, ordering, plans, unpacking
from warmslot.kernels.cuda.matmul.activations import F32, INPUT_SCALE, Source, Target
from warmslot.kernels.cuda.matmul.packing import Packed, Stack, input_form, stacks
from warmslot.kernels.cuda.moe import clusters, experts
from warmslot.kernels.cuda.recurrent import delta_net
from warmslot.kernels.cuda.recurrent.states import States
from warmslot.kernels.cuda.runtime import device, step_inputs, switches
from warmslot.kernels.cuda.runtime.choices import Choices, tuned_or_first
from warmslot.kernels.cuda.runtime.dataflow import form_wanted, next_takes_source
from warmslot.kernels.cuda.runtime.kernel import Kernel
from warmslot.kernels.cuda.runtime.step_inputs import DECODE, PREFILL, Step, StepInputs
from warmslot.kernels.cuda.runtime.storage import Storage, stride_of
from warmslot.kernels.cuda.runtime.work_list import list_work
from warmslot.kernels.cuda.sampling import sampler as sampling
from warmslot.kernels.interface import EngineLimits, SequenceChunk, sampled_chunks
from warmslot.kernels.kv_format import KvFormat, is_quantised
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.low_rank import MAX_ADAPTERS
from warmslot.kernels.ops import Buffer, Op

if TYPE_CHECKING:
    from warmslot.kernels.cpu.moe.experts import HostExperts

Launch = Callable[[Step, int], None]
"""Launches an operation's kernels, given the step and the number of rows that its buffer has in that step."""


class _Emitted(NamedTuple):
    sampled_only: bool
    launch: Launch
    waits_for_host: bool = False  # so no graph can hold it


class _TableKey(NamedTuple):
    """Attention layers that agree in these share their tables."""

    sampled_only: bool
    sliding: bool
    group: int


def _launch_all(launches: Sequence[_Emitted], step: Step) -> None:
    for each in launches:
        each.launch(step, step.sampled_rows if each.sampled_only else step.rows)


def _list_work(inputs: StepInputs, step: Step, count: int) -> None:
    list_work.launch((step.chunks,), work=inputs.work, rows=inputs.rows, group=inputs.group, padded_rows=count)


class Lowering:
    """Allocates a runner's device memory, and holds the launches that make up a step."""

    def __init__(
        self,
        op_list: Sequence[Op],
        kv: KvShape,
        limits: EngineLimits,
        is_fast: bool,
        allocate: device.Allocate,
        borrowed: Mapping[Stack, Packed],
        owner: "Lowering | None" = None,
        choices: Choices | None = None,
    ) -> None:
        """`owner` has the pages and the states if the KV is borrowed."""
        self._kv, self._limits, self._is_fast, self._allocate = kv, limits, is_fast, allocate
        self.choices, self._has_graphs = dict(choices or {}), not switches.is_set(switches.NO_GRAPHS)
        self.storage = Storage(limits, allocate, borrowed)
        frequencies = ops.key_frequencies(op_list, len(kv.paged))
        make_pool = Pool if kv.format == KvFormat() else QuantisedPool
        self.pool: Pool = owner.pool if owner else make_pool(kv, limits.pages, allocate, frequencies)
        self.states: States = States(kv, limits, allocate, owner.states if owner else None)
        # The largest group has the most work items, so its `Step` bounds the launches of every layer.
        group = max((self._group(op) for op in op_list if isinstance(op, ops.Attention)), default=1)
        self.inputs = StepInputs(limits, group, allocate)
        self.tables = {_TableKey(False, False, group): self.inputs}
        self._tails: dict[bool, TailTable] = {}  # by whether they are for the sampled rows only
        self._scales: dict[bool, torch.Tensor] = {}  # likewise
        self._loaders: list[Callable[[Sequence[SequenceChunk]], object]] = []
        self.sampler: sampling.Sampler | None = None
        self.moe_ops: list[ops.Experts] = []
        self.host: HostExperts | None = None  # set by the runner if any experts are offloaded to the CPU
        self.products: list[tuple[ops.Matmul, plans.Product]] = []
        self.attentions: dict[str, tuple[ops.Attention, launching.AttentionKernel]] = {}  # by the name of their choice
        self._launches: list[_Emitted] = []
        self._hidden_launches: list[_Emitted] = []
        self.loaded = Step(0, 0, 0, 0)  # the last step, without padding
        self.hidden: Buffer | None = None
        self.kernels: set[Kernel] = {list_work}
        self._deferred: dict[Buffer, Callable[[Step, int], Source]] = {}
        self._forms: dict[Buffer, int] = {}  # the form in which each buffer was last written
        for index, op in enumerate(op_list):
            self._add(op, op_list[index + 1 :])
        self.storage.allocate_scratch()
        self._launches[:0] = [_Emitted(key.sampled_only, partial(_list_work, own)) for key, own in self.tables.items()]

    def load(self, batch: Sequence[SequenceChunk]) -> Step:
        """Queues the uploads of all tables that the launches read."""
        step = self.loaded = self.inputs.load(batch)
        if self._has_graphs and not self._uses_torch(step, step.rows):
            step = self.inputs.padded(step)
        self.states.begin_step(batch)
        for load in self._loaders:
            load(batch)
        if any(key.sampled_only for key in self.tables):
            step = self._load_sampled(sampled_chunks(batch), step)
        self.states.end_step(batch)
        return step

    def _load_sampled(self, chunks: Sequence[SequenceChunk], step: Step) -> Step:
        """Loads the tables of the layers that attend only at the sampled rows."""
        if (tail := self._tails.get(True)) and tail.tail.tokens:
            tail.load(chunks)
        tables = sorted((own for key, own in self.tables.items() if key.sampled_only), key=lambda own: own.group)
        *_, largest = [own.load(chunks) for own in tables]
        if not step.prefill_items:
            return step
        return step._replace(of_sampled=largest if step.prefill_chunks else tables[-1].padded(largest))

    def forget_tables(self) -> None:
        for table in self.tables.values():
            table.forget_tables()

    def calls(self, step: Step) -> list[Callable[[], None]]:
        """Returns what runs the step, again and again: a graph for each run of launches between the CPU's experts."""
        is_captured, calls = self._has_graphs and not step.prefill_chunks, []
        due = [each for each in self._launches if step.sampled_rows or not each.sampled_only]
        for waits_for_host, run in groupby(due, lambda each: each.waits_for_host):
            launch = partial(_launch_all, list(run), step)
            calls.append(device.capture(launch) if is_captured and not waits_for_host else launch)
        return calls

    def launch_hidden(self, step: Step) -> torch.Tensor:
        """Runs the `HiddenStates` operation and returns its rows, padding included."""
        assert self.hidden
        for each in self._hidden_launches:
            each.launch(step, step.rows)
        return self.storage.rows(self.hidden)[:, : self.hidden.width]

    def _emit(self, buffer: Buffer, launch: Launch, *kernels: Kernel, waits_for_host: bool = False) -> None:
        launches = self._hidden_launches if self.hidden else self._launches
        launches.append(_Emitted(buffer.sampled_only, launch, waits_for_host))
        self.kernels.update(kernels)

    def _emit_kernel(self, buffer: Buffer, kernel: Kernel, parts: int, threads: int = 0, /, **arguments: Any) -> None:
        """Emits a kernel with `parts` blocks for each row. A callable argument is called like a `Launch` each time."""
        varying = [(name, value) for name, value in arguments.items() if callable(value)]

        def launch(step: Step, count: int) -> None:
            kernel.launch((count, parts), threads, **arguments | {name: value(step, count) for name, value in varying})

        self._emit(buffer, launch, kernel)

    def _source(self, buffer: Buffer) -> Callable[[Step, int], Source]:
        stored = Source(self.storage.rows(buffer), stride_of(buffer))
        return self._deferred.pop(buffer, lambda step, count: stored)

    def _target(self, buffer: Buffer, form: int) -> Target:
        self._forms[buffer] = form
        return Target(self.storage.rows(buffer, form), stride_of(buffer), form)

    def _output(self, buffer: Buffer, later: Sequence[Op]) -> Target:
        return self._target(buffer, form_wanted(buffer, later))

    def _uses_torch(self, step: Step, count: int) -> bool:
        return self._is_fast and bool(step.prefill_chunks) and count >= fast_prefill.LEAST_ROWS

    def _copy(self, buffer: Buffer, out: Target) -> None:
        self._elementwise(buffer, rows.copy_rows, x=self._source(buffer), out=out, chosen=None, chooses=0)

    def _elementwise(self, buffer: Buffer, kernel: Kernel, /, **arguments: Any) -> None:
        """Emits a kernel in which each thread has four values of one of the buffer's rows."""
        (_, parts), threads = rows.by_parts(1, buffer.width)
        self._emit_kernel(buffer, kernel, parts, threads, width=buffer.width, **arguments)

    def _matmul_inputs(self, buffer: Buffer, forms: Iterable[int]) -> dict[int, torch.Tensor]:
        """Returns the buffer's rows in each of these 16-bit forms, converting them if they are float32."""
        inputs = {form: self.storage.rows(buffer, form) for form in sorted(forms)}
        if self._forms.get(buffer, F32) == F32:
            for form, x in inputs.items():
                self._copy(buffer, Target(x, stride_of(buffer), form))
        return inputs

    def _defer(self, buffer: Buffer, source: Callable[[Step, int], Source], later: Sequence[Op]) -> None:
        """Leaves the sum that fills a buffer to the next kernel, or launches a copy if that one cannot take it."""
        self._deferred[buffer], self._forms[buffer] = source, F32
        if not next_takes_source(buffer, later):
            self._copy(buffer, self._target(buffer, F32))

    def _group(self, op: ops.RopeStore | ops.Attention) -> int:
        """Returns how many query heads share a KV head."""
        return op.heads // self._kv.heads(op.layer, op.sliding).kv_heads

    def _cache(self, op: ops.RopeStore | ops.Attention) -> tuple[Pool, StepInputs, QuantisedLayer | None]:
        """Returns the layer's pool, the tables that index it, and its `QuantisedLayer` unless it is in plain f16."""
        pool, ring = (self.states.window.pool, self.states.window) if op.sliding else (self.pool, None)
        if (key := _TableKey(op.qkv.sampled_only, op.sliding, self._group(op))) not in self.tables:
            self.tables[key] = StepInputs(self._limits, key.group, self._allocate, ring, self._kv.window)
            if not key.sampled_only:
                self._loaders.append(self.tables[key].load)
        if not isinstance(pool, QuantisedPool):
            return pool, self.tables[key], None
        return (
            pool,
            self.tables[key],
            QuantisedLayer(pool, op.layer, self._tail(key.sampled_only), self.states.tail.pool),
        )

    def _tail(self, sampled_only: bool) -> Tail:
        if sampled_only not in self._tails:
            self._tails[sampled_only] = table = TailTable(self._kv, self._limits, self.states.tail, self._allocate)
            if table.tail.tokens and not sampled_only:
                self._loaders.append(table.load)
        return self._tails[sampled_only].tail

    def _adapters(self, op: ops.Matmul) -> adapters.Adapters:
        if (sampled_only := op.x.sampled_only) not in self._scales:
            self._scales[sampled_only] = self._allocate(self.storage.most_rows(op.x), MAX_ADAPTERS, dtype=torch.float32)
            self._loaders.append(partial(adapters.load_scales, self._scales[sampled_only], sampled_only))
        self.kernels.update(adapters.KERNELS)
        return adapters.Adapters(op, self.storage, self._scales[sampled_only])

    @cached_property
    def _coordinates(self) -> torch.Tensor:
        table = self._allocate(self._limits.batch_tokens, step_inputs.AXES, dtype=torch.int32)
        self._loaders.append(partial(step_inputs.load_coordinates, table))
        return table

    @singledispatchmethod
    def _add(self, op: Op, later: Sequence[Op]) -> None:
        raise TypeError(f"no CUDA kernel for {type(op).__name__}")

    @_add.register
    def _embed(self, op: ops.Embed, later: Sequence[Op]) -> None:
        out = self._target(op.out, F32).data
        if op.stand_in is None:
            self._loaders.append(partial(step_inputs.load_inserted, out[:, : op.out.width]))
        if not op.table:
            return
        table = self.storage.packed((op.table,))
        where = {"weights": table.data, "blocks": table.blocks, "out": out, "stride": out.shape[1]}
        where |= {"factors": table.factors, "has_factors": int(table.factors is not None), "codebook": table.codebook}
        where |= {"rows": self.inputs.rows, "drawn": lambda step, count: self.sampler and self.sampler.tokens}
        where["stand_in"] = step_inputs.INSERTED if op.stand_in is None else op.stand_in
        self._emit_kernel(op.out, unpacking.EMBED[table.type], unpacking.warps_for(table), **where)

    @_add.register
    def _inserted_columns(self, op: ops.InsertedColumns, later: Sequence[Op]) -> None:
        out = self._target(op.out, F32).data[:, : op.out.width]
        self._loaders.append(step_inputs.FurtherColumns(out, op.first).load)

    @_add.register
    def _look_up(self, op: ops.LookUp, later: Sequence[Op]) -> None:
        table, coordinates = self.storage.vector(op.table.ravel()), self._coordinates.flatten()[op.axis :]
        self._elementwise(op.out, rows.look_up, table=table, coordinates=coordinates, out=self._output(op.out, later))

    @_add.register
    def _layer_norm(self, op: ops.LayerNorm, later: Sequence[Op]) -> None:
        out = self._target(op.out, F32) if op.out is op.x else self._output(op.out, later)
        where = {"x": self._source(op.x), "stream": self.storage.rows(op.x), "out": out, "width": op.x.width}
        weight, bias, threads = *map(self.storage.vector, (op.weight, op.bias)), rows.threads_for(op.x.width)
        self._emit_kernel(op.x, rows.layer_norm, 1, threads, weight=weight, bias=bias, eps=op.eps, **where)

    @_add.register
    def _gelu(self, op: ops.Gelu, later: Sequence[Op]) -> None:
        self._elementwise(op.out, rows.exact_gelu, x=self._source(op.x), out=self._output(op.out, later))

    @_add.register
    def _rms_norm(self, op: ops.RmsNorm, later: Sequence[Op]) -> None:
        x, stream, weight = self._source(op.x), self.storage.rows(op.x), self.storage.vector(op.weight)
        size = len(op.weight)
        threads = rows.threads_for(size, rows.NORM_THREADS)  # this orders the sum, so it must ignore the batch
        where = {"x": x, "stream": stream, "out": self._output(op.out, later)}
        self._emit_kernel(
            op.x, rows.rms_norm, op.x.width // size, threads, width=size, weight=weight, eps=op.eps, **where
        )

    @_add.register
    def _act_and_mul(self, op: ops.ActAndMul, later: Sequence[Op]) -> None:
        x, is_gelu = self._source(op.x), {"silu": 0, "gelu_tanh": 1}[op.activation]
        ups, up_start = (self._source(op.up), op.up_start) if op.up else (x, op.out.width)
        where = {"x": x, "ups": ups, "up_start": up_start, "out": self._output(op.out, later)}
        self._elementwise(op.out, rows.act_and_mul, is_gelu=is_gelu, **where)

    @_add.register
    def _copy_columns(self, op: ops.CopyColumns, later: Sequence[Op]) -> None:
        x, out = Source(self.storage.rows(op.x).flatten()[op.first :], stride_of(op.x)), self._target(op.out, F32)
        (_, parts), threads = rows.by_parts(1, op.width)
        where = {"x": x, "out": out._replace(data=out.data.flatten()[op.to :]), "chosen": None, "chooses": 0}
        self._emit_kernel(op.out, rows.copy_rows, parts, threads, width=op.width, **where)

    @_add.register
    def _soft_cap(self, op: ops.SoftCap, later: Sequence[Op]) -> None:
        self._elementwise(op.out, rows.soft_cap, x=self._source(op.x), cap=op.cap, out=self._output(op.out, later))

    @_add.register
    def _scale(self, op: ops.Scale, later: Sequence[Op]) -> None:
        scaled = Source(self.storage.rows(op.x), stride_of(op.x), gain=op.factor)
        self._defer(op.out, lambda step, count: scaled, later)

    @_add.register
    def _sum(self, op: ops.Add, later: Sequence[Op]) -> None:
        total = Source(self.storage.rows(op.x), stride_of(op.x), residual=self.storage.rows(op.out), has_residual=1)
        self._defer(op.out, lambda step, count: total, later)

    @_add.register
    def _sigmoid_gate(self, op: ops.SigmoidGate, later: Sequence[Op]) -> None:
        x, gates, is_one = self._source(op.x), self._source(op.gate), int(op.gate.width == 1)
        residual, out = self.storage.rows(op.out) if op.residual else None, self._output(op.out, later)
        where = {"x": x, "gates": gates, "residual": residual, "out": out}
        self._elementwise(op.x, rows.sigmoid_gate, is_one=is_one, adds=int(op.residual), **where)

    def _offload(self, op: ops.Experts) -> None:
        x, scores, out = (self.storage.rows(buffer)[:, : buffer.width] for buffer in (op.x, op.scores, op.out))

        def launch(step: Step, count: int) -> None:
            assert self.host
            count = self.loaded.sampled_rows if op.x.sampled_only else self.loaded.rows
            sums = device.to_device(self.host.compute(op, *device.to_host(x[:count], scores[:count])))
            (out[:count].add_ if op.residual else out[:count].copy_)(sums)

        self._emit(op.x, launch, waits_for_host=True)

    @_add.register
    def _experts(self, op: ops.Experts, later: Sequence[Op]) -> None:
        self.moe_ops.append(op)
        if op.on_host:
            self._offload(op)
            return
        layer = experts.MoeLayer(op, self.storage, self.inputs.counts[int(op.x.sampled_only) :])
        scores, inputs = self._source(op.scores), self._matmul_inputs(op.x, layer.input_forms)
        self._emit(op.x, lambda step, count: layer.launch(count, inputs, scores(step, count)), *layer.kernels)

    @_add.register
    def _delta_net(self, op: ops.DeltaNet, later: Sequence[Op]) -> None:
        layer = self.states.add_layer(op, self.storage)
        x, out = self._source(op.x), self._output(op.out, later)
        self._emit(op.x, lambda step, count: layer.launch(count, step.chunks, x(step, count), out), *delta_net.KERNELS)

    @_add.register
    def _select_sampled(self, op: ops.SelectSampled, later: Sequence[Op]) -> None:
        x, where = self._source(op.x), {"chosen": self.inputs.sampled_rows, "out": self._output(op.out, later)}
        self._elementwise(op.out, rows.copy_rows, x=lambda step, _: x(step, step.rows), chooses=1, **where)

    @_add.register
    def _matmul(self, op: ops.Matmul, later: Sequence[Op]) -> None:
        storage, stride = self.storage, stride_of(op.out)
        parts = [storage.packed(stack) for stack in stacks(op.weights)]
        inputs = self._matmul_inputs(op.x, {input_form(part.type) for part in parts})
        self.products.append((op, product := plans.Product(parts, storage.most_rows(op.out), self.choices)))
        storage.reserve("partials", stride * product.partial_rows)
        self.kernels.update(product.kernels)
        low_rank = self._adapters(op) if op.adapters else None
        for part in parts:
            if self._is_fast and storage.most_rows(op.out) >= fast_prefill.LEAST_ROWS:
                storage.reserve("torch", fast_prefill.unpacked_elements(part) // 2)
                self.kernels.add(unpacking.UNPACK[part.type])
            if part.order is not None:
                storage.reserve(ordering.SCRATCH, storage.most_rows(op.out) * op.x.width // 2)
                self.kernels.add(ordering.order_columns)

        def splits(step: Step, count: int) -> int:
            return 1 if self._uses_torch(step, count) else product.plan(count).partials

        def launch(step: Step, count: int) -> None:
            partials, first = storage.scratch["partials"], 0
            for part in parts:
                x = inputs[input_form(part.type)]
                if part.order is not None:
                    x = ordering.in_order(x, count, part.order, storage.scratch[ordering.SCRATCH])
                if self._uses_torch(step, count):
                    out = partials[: count * stride].view(count, stride)[:, first:]
                    fast_prefill.multiply(part, x[:count], out, storage.scratch["torch"].view(torch.int16))
                else:
                    product.multiply(part, x, count, partials[first:], stride)
                first += part.rows
            if low_rank:
                low_rank.launch(inputs[min(inputs)], min(inputs), count, splits(step, count))

        bias = None if op.bias is None else storage.vector(op.bias)
        residual = storage.rows(op.out) if op.residual else None
        extras = float(1 / INPUT_SCALE), bias, int(bias is not None), residual, int(op.residual)

        def result(step: Step, count: int) -> Source:
            partials = 1 if low_rank else splits(step, count)
            return Source(storage.scratch["partials"], stride, partials, count * stride, *extras)

        self._emit(op.out, launch)
        self._defer(op.out, result, later)

    @_add.register
    def _rope_angles(self, op: ops.RopeAngles, later: Sequence[Op]) -> None:
        frequencies, pairs = self.storage.vector(op.frequencies), len(op.frequencies)
        positions = rope.Positions(self.inputs.rows[step_inputs.POSITION :], step_inputs.ROW_FIELDS)
        if op.axes:
            axes = self.storage.vector(np.array(op.axes, np.float32))
            positions = rope.Positions(self._coordinates, step_inputs.AXES, axes, 1)
        out, threads = self._target(op.out, F32), rows.threads_for(4 * pairs)
        where = {"positions": positions, "frequencies": frequencies, "out": out.data, "stride": out.stride}
        self._emit_kernel(op.out, rope.rope_angles, 1, threads, pairs=pairs, gain=op.gain, **where)

    @_add.register
    def _rope_store(self, op: ops.RopeStore, later: Sequence[Op]) -> None:
        (pool, inputs, quantised), width = self._cache(op), op.angles.width
        if width % 8:
            raise ValueError(f"the GPU kernels rotate a multiple of 8 channels of a head, not {width}")
        x, qkv, angles = self._source(op.qkv), self.storage.rows(op.qkv), self.storage.rows(op.angles)
        query_norm, key_norm = (None if v is None else self.storage.vector(v) for v in (op.query_norm, op.key_norm))
        has_query, has_key = int(query_norm is not None), int(key_norm is not None)
        norms = rope.HeadNorms(query_norm, has_query, key_norm, has_key, int(op.norms_values), op.eps)
        keys = pool.keys(op.layer)
        if op.queries_only:
            keys = keys._replace(kv_heads=0)
        if quantised:
            keys = keys._replace(page_stride=0)
        _, parts = rows.by_heads(1, op.heads + 2 * keys.kv_heads)
        where = {"x": x, "qkv": qkv, "angles": angles, "angles_stride": angles.shape[1], "rows": inputs.rows}
        where |= {"keys": keys, "norms": norms, "scales": rope.QueryScales(None, 0)}
        if (scale := op.query_scale) != ops.UNSCALED:
            table = self.storage.vector(scale.table(self._limits.context_tokens))
            where["scales"] = rope.QueryScales(table, scale.period)
        self._emit_kernel(op.qkv, rope.rope_store, parts, heads=op.heads, rotated=width // 2, **where)
        if quantised:
            self._emit(op.qkv, quantised.storer(qkv, op.heads, keys.kv_heads, inputs.rows), *quantised.store_kernels)

    @_add.register
    def _attention(self, op: ops.Attention, later: Sequence[Op]) -> None:
        storage, (pool, inputs, quantised) = self.storage, self._cache(op)
        qkv, out = storage.rows(op.qkv), self._output(op.out, later)
        window = self._kv.window if op.sliding else op.window
        keys = quantised.tail_keys(window) if quantised else pool.keys(op.layer, window)
        queries = launching.queries_of(qkv, self._group(op), keys.head_size, op.reach)
        kernel_of = quantised.attention_kernel if quantised else partial(launching.f16_kernel, keys.head_size)
        decode, prefill = kernel_of(DECODE), kernel_of(PREFILL)
        names = [f"{each.kernel.name}, {op.heads} heads on {keys.kv_heads}" for each in (decode, prefill)]
        self.attentions |= {names[DECODE]: (op, decode), names[PREFILL]: (op, prefill)}

        def plan(kind: int) -> launching.Plan:
            return tuned_or_first(self.choices, names[kind], (decode, prefill)[kind].plans())

        sinks = None if op.sinks is None else storage.vector(op.sinks)
        storage.reserve("partial sums", inputs.max_partials * op.heads * keys.head_size)
        storage.reserve("partial weights", inputs.max_partials * op.heads * 2)
        is_plain = not op.sliding and sinks is None and not quantised and device.is_ampere_or_newer()
        if suits_torch := self._is_fast and is_plain and keys.head_size <= fast_prefill.MAX_HEAD_SIZE:
            storage.reserve("torch", fast_prefill.gathered_elements(self._kv.heads(op.layer), self._limits) // 2)
        if rotated := quantised if is_quantised(self._kv.format.values) else None:
            storage.reserve("partials", storage.most_rows(op.out) * out.stride)
            self.kernels.add(undo_hadamard)

        def launch(step: Step, count: int) -> None:
            step = (op.qkv.sampled_only and step.of_sampled) or step
            sums, weights = storage.scratch["partial sums"], storage.scratch["partial weights"]
            partials = paged.Partials(sums, weights, sinks, int(sinks is not None))
            attended = Target(storage.scratch["partials"], out.stride, F32) if rotated else out
            where = {"work": inputs.work, "queries": queries, "partials": partials, "out": attended}
            if step.decode_items:
                decode.launch(plan(DECODE), step.decode_items, keys, **where)
                launching.merge(count, inputs.rows, partials, op.heads, keys, attended)
            sees_all = all(chunk.position + chunk.length <= keys.window for chunk in step.prefill_chunks)
            is_causal = not (op.is_two_way and any(chunk.two_way_end for chunk in step.prefill_chunks))
            if suits_torch and self._uses_torch(step, count) and sees_all and is_causal:
                for chunk in step.prefill_chunks:
                    scratch = storage.scratch["torch"]
                    fast_prefill.attend(chunk, inputs.work, qkv, op.heads, pool, op.layer, out, scratch)
            elif step.prefill_items:
                prefill.launch(plan(PREFILL), step.prefill_items, keys, **where)
            if rotated:
                rotated.undo_hadamard(count, attended.data, op.heads, out)

        self._emit(op.qkv, launch, paged.merge_partials, decode.kernel, prefill.kernel)

    @_add.register
    def _clustered_logits(self, op: ops.ClusteredLogits, later: Sequence[Op]) -> None:
        storage, count, products = self.storage, op.scores.width, Buffer(op.out.width, op.out.sampled_only)
        self._add(ops.Matmul(op.x, (op.weight,), products), [])
        where = {"scores": storage.rows(op.scores), "products": storage.rows(products), "out": storage.rows(op.out)}
        where["tokens"] = storage.vector(op.tokens.astype(np.float32))
        sizes = {"clusters": count, "used": float(op.used), "size": op.out.width // count}
        strides = {"scores_stride": stride_of(op.scores), "stride": stride_of(op.out)}
        self._emit_kernel(op.out, clusters.keep_clusters, count, **where, **sizes, **strides)

    @_add.register
    def _sample(self, op: ops.Sample, later: Sequence[Op]) -> None:
        self.sampler = sampler = sampling.Sampler(self.storage.rows(op.logits), op.logits.width, self._allocate)
        self._emit(op.logits, lambda step, count: sampler.launch(count) if step.samples else None, *sampling.KERNELS)

    @_add.register
    def _hidden_states(self, op: ops.HiddenStates, later: Sequence[Op]) -> None:
        self.hidden = op.out
        for index, part in enumerate(op.ops):
            self._add(part, op.ops[index + 1 :])
