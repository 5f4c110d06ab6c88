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
from warmslot.kernels.cuda import fast_prefill, rows
from warmslot.kernels.cuda.attention import launching, paged, rope
from warmslot.kernels.cuda.kv_quant.store import undo_hadamard
from warmslot.kernels.cuda.launch_list import LaunchList
from warmslot.kernels.cuda.matmul import ordering, plans, unpacking
from warmslot.kernels.cuda.matmul.activations import F32, INPUT_SCALE, Source, Target
from warmslot.kernels.cuda.matmul.packing import input_form, stacks
from warmslot.kernels.cuda.moe import clusters, experts
from warmslot.kernels.cuda.recurrent import delta_net
from warmslot.kernels.cuda.runtime import device, step_inputs
from warmslot.kernels.cuda.runtime.choices import tuned_or_first
from warmslot.kernels.cuda.runtime.step_inputs import DECODE, PREFILL, Step
from warmslot.kernels.cuda.runtime.storage import stride_of
from warmslot.kernels.cuda.sampling import sampler as sampling
from warmslot.kernels.kv_format import is_quantised
from warmslot.kernels.ops import Buffer, Op
from warmslot.kernels.ranks.group import add_neighbours
from warmslot.kernels.ranks.spans import MOST_GPU_SPANS


class Lowering(LaunchList):
    """Has a method for each kind of operation."""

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
        self.products.append((op, product := plans.Product(parts, storage.most_rows(op.out), self.choices, op.spans)))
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
