"""Holds the launches of a step, with the memory and the tables that they read. `lowering.py` fills it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from warmslot.kernels import ops
from warmslot.kernels.cuda import fast_prefill, rows
from warmslot.kernels.cuda.attention import launching
from warmslot.kernels.cuda.attention.pool import Pool
from warmslot.kernels.cuda.kv_quant.layers import QuantisedLayer
from warmslot.kernels.cuda.kv_quant.pool import QuantisedPool
from warmslot.kernels.cuda.kv_quant.tail_table import Tail, TailTable
from warmslot.kernels.cuda.matmul import adapters, plans
from warmslot.kernels.cuda.matmul.activations import F32, Source, Target
from warmslot.kernels.cuda.matmul.packing import Packed, Stack
from warmslot.kernels.cuda.recurrent.states import States
from warmslot.kernels.cuda.runtime import device, step_inputs, switches
from warmslot.kernels.cuda.runtime.choices import Choices
from warmslot.kernels.cuda.runtime.dataflow import form_wanted, next_takes_source
from warmslot.kernels.cuda.runtime.kernel import Kernel
from warmslot.kernels.cuda.runtime.step_inputs import Step, StepInputs
from warmslot.kernels.cuda.runtime.storage import Storage, stride_of
from warmslot.kernels.cuda.runtime.work_list import list_work
from warmslot.kernels.cuda.sampling import sampler as sampling
from warmslot.kernels.interface import EngineLimits, SequenceChunk, sampled_chunks
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.low_rank import MAX_ADAPTERS
from warmslot.kernels.ops import Buffer, Op

if TYPE_CHECKING:
    from warmslot.kernels.cpu.moe.experts import HostExperts
    from warmslot.kernels.ranks.group import Group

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


class LaunchList(ABC):
    """Allocates a runner's device memory, and holds the launches that make up a step."""

    def __init__(
        self,
        op_list: Sequence[Op],
        kv: KvShape,
        limits: EngineLimits,
        is_fast: bool,
        allocate: device.Allocate,
        borrowed: Mapping[Stack, Packed],
        owner: "LaunchList | None" = None,
        choices: Choices | None = None,
        ranks: "Group | None" = None,
    ) -> None:
        """`owner` has the pages and the states if the KV is borrowed. `ranks` are needed only to run collectives."""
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
        self.has_ngrams = any(isinstance(op, ops.LookUpNgrams) for op in op_list)
        self._joined = ranks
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
            self._lower(op, op_list[index + 1 :])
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

    def _columns(self, buffer: Buffer, first: int) -> Source:
        """Returns the buffer's stored rows from a column on."""
        return Source(self.storage.rows(buffer).flatten()[first:], stride_of(buffer))

    def _into_columns(self, buffer: Buffer, to: int) -> Target:
        out = self._target(buffer, F32)
        return out._replace(data=out.data.flatten()[to:])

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
        is_keys_only = self._kv.is_keys_only(op.layer, op.sliding)
        if is_keys_only and isinstance(op, ops.RopeStore):  # it reads only the rows, which all tables list alike
            return pool, self.inputs, None
        if (key := _TableKey(op.qkv.sampled_only, op.sliding, self._group(op))) not in self.tables:
            self.tables[key] = StepInputs(self._limits, key.group, self._allocate, ring, self._kv.window)
            if not key.sampled_only:
                self._loaders.append(self.tables[key].load)
        if is_keys_only or not isinstance(pool, QuantisedPool):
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

    @property
    def _ranks(self) -> "Group":
        assert self._joined
        return self._joined

    @cached_property
    def _coordinates(self) -> torch.Tensor:
        table = self._allocate(self._limits.batch_tokens, step_inputs.AXES, dtype=torch.int32)
        self._loaders.append(partial(step_inputs.load_coordinates, table))
        return table

    @abstractmethod
    def _lower(self, op: Op, later: Sequence[Op]) -> None:
        """Emits an operation's launches. `later` are the operations after it."""
