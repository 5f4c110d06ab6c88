"""Turns a list of operations into kernel launches on memory whose place and size never change.

A matmul leaves split-K partials. The kernel after it adds them, the bias and the residual as it reads, and writes
16-bit rows if a matmul comes next. An `Add` or a `Scale` is left to the next kernel in the same way. A Llama block is
therefore ten launches, and the buffer between two fused operations is never filled.
"""

from collections.abc import Sequence
from functools import partial, singledispatchmethod

import numpy as np
import torch

from warmslot.kernels import ops
from warmslot.kernels.cuda import fast_prefill, parts, rows
from warmslot.kernels.cuda.attention_lowering import AttentionLowering
from warmslot.kernels.cuda.matmul import ordering, plans, unpacking
from warmslot.kernels.cuda.matmul.activations import F32, INPUT_SCALE, Source
from warmslot.kernels.cuda.matmul.packing import input_form, stacks
from warmslot.kernels.cuda.moe import clusters, experts, heads
from warmslot.kernels.cuda.recurrent import convolution, linear_attention
from warmslot.kernels.cuda.runtime import device, step_inputs
from warmslot.kernels.cuda.runtime.step_inputs import Step
from warmslot.kernels.cuda.runtime.storage import stride_of
from warmslot.kernels.cuda.sampling import sampler as sampling
from warmslot.kernels.ops import Buffer, Op
from warmslot.kernels.ranks.group import add_neighbours
from warmslot.kernels.ranks.spans import MOST_GPU_SPANS


class Lowering(AttentionLowering):
    """Has a method for each kind of operation."""

    _has_sent = False  # whether the rows of the next offloaded experts are sent by an earlier launch
    _sent: tuple[list[torch.Tensor], device.Event]

    def _lower(self, op: Op, later: Sequence[Op]) -> None:
        self._add(op, later)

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
    def _activate(self, op: ops.Activate, later: Sequence[Op]) -> None:
        kind = {"is_gelu": int(op.activation == "gelu"), "is_silu": int(op.activation == "silu")}
        self._elementwise(op.out, rows.activate, x=self._source(op.x), out=self._output(op.out, later), **kind)

    @_add.register
    def _rms_norm(self, op: ops.RmsNorm, later: Sequence[Op]) -> None:
        x, stream, weight = self._source(op.x), self.storage.rows(op.x), self.storage.vector(op.weight)
        size = op.size or len(op.weight)
        threads = rows.threads_for(size, rows.NORM_THREADS)  # this orders the sum, so it must ignore the batch
        where = {"x": x, "stream": stream, "out": self._output(op.out, later), "is_wide": int(len(op.weight) > size)}
        self._emit_kernel(
            op.x, rows.rms_norm, op.x.width // size, threads, width=size, weight=weight, eps=op.eps, **where
        )

    @_add.register
    def _clip_length(self, op: ops.ClipLength, later: Sequence[Op]) -> None:
        where = {"x": self._columns(op.x, op.first), "out": self._into_columns(op.out, op.to), "rows": self.inputs.rows}
        where |= {"weight": self.storage.vector(op.weight), "how": parts.Clipping(op.limit, op.growth, op.period)}
        _, blocks = rows.by_heads(1, len(op.weight) // op.size)
        self._emit_kernel(op.out, parts.clip_length, blocks, size=op.size, width=len(op.weight), **where)

    @_add.register
    def _compare_parts(self, op: ops.CompareParts, later: Sequence[Op]) -> None:
        size, out = op.x.width // op.out.width, self._target(op.out, F32)
        where = {"x": self._source(op.x), "y": self._source(op.y), "out": out.data, "stride": out.stride}
        self._emit_kernel(op.out, parts.compare_parts, op.out.width, rows.threads_for(size), size=size, **where)

    @_add.register
    def _attend_to_parts(self, op: ops.AttendToParts, later: Sequence[Op]) -> None:
        if (count := len(op.parts)) > parts.MOST_PARTS:
            raise ValueError(f"the GPU kernels mix at most {parts.MOST_PARTS} residual streams, not {count}")
        width, query = len(op.query), self.storage.vector(op.query)
        where = {"x": self._columns(op.x, op.parts.start * width), "out": self._into_columns(op.out, op.to)}
        threads = rows.threads_for(width, rows.NORM_THREADS)
        self._emit_kernel(
            op.out, parts.attend_to_parts, 1, threads, parts=count, query=query, width=width, eps=op.eps, **where
        )

    @_add.register
    def _tanh_gates(self, op: ops.TanhGates, later: Sequence[Op]) -> None:
        where = {"x": self._source(op.x), "gates": self._source(op.gates), "out": self._output(op.out, later)}
        self._elementwise(op.out, parts.tanh_gates, **where)

    @_add.register
    def _pick_columns(self, op: ops.PickColumns, later: Sequence[Op]) -> None:
        count, out = len(op.sources), self._target(op.out, F32)
        where = {"x": self.storage.rows(op.x), "x_stride": stride_of(op.x), "out": out.data, "stride": out.stride}
        where |= {"sources": self.storage.vector(op.sources), "targets": self.storage.vector(op.targets)}
        (_, blocks), threads = rows.by_parts(1, 4 * count)
        self._emit_kernel(op.out, rows.pick_columns, blocks, threads, count=count, **where)

    @_add.register
    def _convolve(self, op: ops.Convolve, later: Sequence[Op]) -> None:
        (taps, width), out = op.weights.shape, self._into_columns(op.out, op.to)
        sizes = taps, op.dilation, op.heads and width // op.heads
        how = convolution.Taps(
            self.storage.vector(op.weights.ravel()), *sizes, op.gain, int(op.has_silu), int(op.residual), out.data
        )
        where = {"x": self._columns(op.x, op.first), "slots": self.states.slots(op.column), "how": how, "out": out}
        (_, blocks), threads = rows.by_parts(1, width)
        self._emit_kernel(op.out, convolution.convolve_rows, blocks, threads, width=width, **where)

    @_add.register
    def _look_up_ngrams(self, op: ops.LookUpNgrams, later: Sequence[Op]) -> None:
        out, read = self._target(op.out, F32).data[:, : op.out.width], self.states.history.ngram_reader(op)
        self._loaders.append(lambda batch: device.upload(out, read(batch)))

    @_add.register
    def _matmul_by_head(self, op: ops.MatmulByHead, later: Sequence[Op]) -> None:
        layer, storage = heads.HeadProducts(op, self.storage), self.storage
        [x] = self._matmul_inputs(op.x, [layer.input_form]).values()
        self._emit(op.out, lambda step, count: layer.launch(count, x), *layer.kernels)
        self._defer(
            op.out,
            lambda step, count: Source(storage.scratch["partials"], op.out.width, gain=float(1 / INPUT_SCALE)),
            later,
        )

    @_add.register
    def _act_and_mul(self, op: ops.ActAndMul, later: Sequence[Op]) -> None:
        x, is_gelu = self._source(op.x), {"silu": 0, "gelu_tanh": 1}[op.activation]
        ups, up_start = (self._source(op.up), op.up_start) if op.up else (x, op.out.width)
        where = {"x": x, "ups": ups, "up_start": up_start, "out": self._output(op.out, later)}
        self._elementwise(op.out, rows.act_and_mul, is_gelu=is_gelu, **where)

    @_add.register
    def _copy_columns(self, op: ops.CopyColumns, later: Sequence[Op]) -> None:
        (_, blocks), threads = rows.by_parts(1, op.width)
        where = {"x": self._columns(op.x, op.first), "out": self._into_columns(op.out, op.to)}
        self._emit_kernel(op.out, rows.copy_rows, blocks, threads, width=op.width, chosen=None, chooses=0, **where)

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
        x, gates, how = self._source(op.x), self._source(op.gate), parts.Gates(op.gate_start, op.span, op.gain)
        residual, out = self.storage.rows(op.out) if op.residual else None, self._output(op.out, later)
        where = {"x": x, "gates": gates, "residual": residual, "out": out}
        self._elementwise(op.out, parts.sigmoid_gate, x_width=op.x.width, how=how, adds=int(op.residual), **where)

    @_add.register
    def _send_to_host(self, op: ops.SendToHost, later: Sequence[Op]) -> None:
        sources = [self.storage.rows(buffer)[:, : buffer.width] for buffer in (op.x, op.scores)]

        def launch(step: Step, count: int) -> None:
            count = self.loaded.sampled_rows if op.x.sampled_only else self.loaded.rows
            self._sent = [device.download(source[:count]) for source in sources], device.Event()

        self._emit(op.x, launch, waits_for_host=True)
        self._has_sent = True

    def _offload(self, op: ops.Experts) -> None:
        """The host waits only for its rows, so the GPU meanwhile runs whatever has been queued since they were sent."""
        if not self._has_sent:
            self._add(ops.SendToHost(op.x, op.scores), [])
        out, self._has_sent = self.storage.rows(op.out)[:, : op.out.width], False

        def launch(step: Step, count: int) -> None:
            assert self.host
            (x, scores), arrived = self._sent
            arrived.wait()
            sums = device.to_device(self.host.compute(op, x.numpy(), scores.numpy()))
            (out[: len(x)].add_ if op.residual else out[: len(x)].copy_)(sums)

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
    def _linear_attention(self, op: ops.LinearAttention, later: Sequence[Op]) -> None:
        layer = self.states.add_layer(op, self.storage)
        x, out = self._source(op.x), self._output(op.out, later)
        self._emit(
            op.x, lambda step, count: layer.launch(count, step.chunks, x(step, count), out), *linear_attention.KERNELS
        )

    @_add.register
    def _select_sampled(self, op: ops.SelectSampled, later: Sequence[Op]) -> None:
        x, where = self._source(op.x), {"chosen": self.inputs.sampled_rows, "out": self._output(op.out, later)}
        self._elementwise(op.out, rows.copy_rows, x=lambda step, _: x(step, step.rows), chooses=1, **where)

    @_add.register
    def _matmul(self, op: ops.Matmul, later: Sequence[Op]) -> None:
        storage, stride = self.storage, stride_of(op.out)
        packed = [storage.packed(stack) for stack in stacks(op.weights)]
        inputs = self._matmul_inputs(op.x, {input_form(part.type) for part in packed})
        self.products.append((op, product := plans.Product(packed, storage.most_rows(op.out), self.choices, op.spans)))
        storage.reserve("partials", stride * product.partial_rows)
        self.kernels.update(product.kernels)
        low_rank = self._adapters(op) if op.adapters else None
        for part in packed:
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
            for part in packed:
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
    def _attention(
        self, op: ops.RopeAngles | ops.RopeStore | ops.SelectTokens | ops.Attention, later: Sequence[Op]
    ) -> None:
        self._add_attention(op, later)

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
    def _send(self, op: ops.Send, later: Sequence[Op]) -> None:
        x = self.storage.rows(op.x)
        self._emit(op.x, lambda step, count: self._ranks.send(x[:count]))

    @_add.register
    def _receive(self, op: ops.Receive, later: Sequence[Op]) -> None:
        out = self._target(op.out, F32).data
        self._emit(op.out, lambda step, count: self._ranks.receive(out[:count]))

    @_add.register
    def _broadcast(self, op: ops.Broadcast, later: Sequence[Op]) -> None:
        out = self._target(op.out, F32).data
        self._emit(op.out, lambda step, count: self._ranks.broadcast(out[:count]))

    @_add.register
    def _sum_ranks(self, op: ops.SumRanks, later: Sequence[Op]) -> None:
        """The ranks' rows become the partials of the next kernel's `Source`."""
        storage, x, stride = self.storage, self.storage.rows(op.x), stride_of(op.out)
        storage.reserve("partials", op.ranks * x.numel())
        bias = None if op.bias is None else storage.vector(op.bias)
        residual, splits = storage.rows(op.out) if op.residual else None, min(op.ranks, MOST_GPU_SPANS)
        extras = 1.0, bias, int(bias is not None), residual, int(op.residual)

        def launch(step: Step, count: int) -> None:
            add_neighbours(self._ranks.all_gather(x[:count], storage.scratch["partials"]), splits)

        def result(step: Step, count: int) -> Source:
            return Source(storage.scratch["partials"], stride, splits, op.ranks // splits * count * stride, *extras)

        self._emit(op.out, launch)
        self._defer(op.out, result, later)

    @_add.register
    def _gather_columns(self, op: ops.GatherColumns, later: Sequence[Op]) -> None:
        storage, x, out = self.storage, self.storage.rows(op.x), self._target(op.out, F32).data[:, : op.out.width]
        storage.reserve("partials", op.ranks * x.numel())

        def launch(step: Step, count: int) -> None:
            self._ranks.gather_columns(x[:count], op.x.width, storage.scratch["partials"], out[:count])

        self._emit(op.out, launch)

    @_add.register
    def _hidden_states(self, op: ops.HiddenStates, later: Sequence[Op]) -> None:
        self.hidden = op.out
        for index, part in enumerate(op.ops):
            self._add(part, op.ops[index + 1 :])
