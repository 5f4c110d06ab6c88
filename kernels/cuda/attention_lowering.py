"""Turns the operations of an attention layer into kernel launches, as `lowering.py` does the others."""

from collections.abc import Callable, Sequence
from functools import cache, partial, singledispatchmethod

import numpy as np

from warmslot.kernels import ops
from warmslot.kernels.cuda import fast_prefill, rows
from warmslot.kernels.cuda.attention import adjustments, launching, paged, rope
from warmslot.kernels.cuda.attention.tiles import Keys
from warmslot.kernels.cuda.kv_quant.store import undo_hadamard
from warmslot.kernels.cuda.launch_list import LaunchList
from warmslot.kernels.cuda.matmul.activations import F32, Target
from warmslot.kernels.cuda.runtime import device, step_inputs
from warmslot.kernels.cuda.runtime.choices import tuned_or_first
from warmslot.kernels.cuda.runtime.step_inputs import DECODE, PREFILL, Step
from warmslot.kernels.cuda.runtime.storage import stride_of
from warmslot.kernels.kv_format import is_quantised
from warmslot.kernels.ops import Op


class AttentionLowering(LaunchList):
    @singledispatchmethod
    def _add_attention(self, op: Op, later: Sequence[Op]) -> None:
        raise TypeError(f"no CUDA kernel for {type(op).__name__}")

    @_add_attention.register
    def _rope_angles(self, op: ops.RopeAngles, later: Sequence[Op]) -> None:
        frequencies, pairs = self.storage.vector(op.frequencies), len(op.frequencies)
        positions = rope.Positions(self.inputs.rows[step_inputs.POSITION :], step_inputs.ROW_FIELDS)
        if op.axes:
            axes = self.storage.vector(np.array(op.axes, np.float32))
            positions = rope.Positions(self._coordinates, step_inputs.AXES, axes, 1)
        out, threads = self._target(op.out, F32), rows.threads_for(4 * pairs)
        where = {"positions": positions, "frequencies": frequencies, "out": out.data, "stride": out.stride}
        self._emit_kernel(op.out, rope.rope_angles, 1, threads, pairs=pairs, gain=op.gain, **where)

    @_add_attention.register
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
        sides = 1 if self._kv.is_keys_only(op.layer, op.sliding) else 2
        _, parts = rows.by_heads(1, op.heads + sides * keys.kv_heads)
        where = {"x": x, "qkv": qkv, "angles": angles, "angles_stride": angles.shape[1], "rows": inputs.rows}
        where |= {"keys": keys, "norms": norms, "scales": rope.QueryScales(None, 0)}
        where |= {"key_angles": self.storage.rows(op.key_angles or op.angles), "sides": sides}
        if (scale := op.query_scale) != ops.UNSCALED:
            table = self.storage.vector(scale.table(self._limits.context_tokens))
            where["scales"] = rope.QueryScales(table, scale.period)
        self._emit_kernel(op.qkv, rope.rope_store, parts, heads=op.heads, rotated=width // 2, **where)
        if quantised:
            self._emit(op.qkv, quantised.storer(qkv, op.heads, keys.kv_heads, inputs.rows), *quantised.store_kernels)

    @_add_attention.register
    def _select_tokens(self, op: ops.SelectTokens, later: Sequence[Op]) -> None:
        selection = adjustments.Selection(
            op, self.storage, self.pool.keys(op.layer), self.inputs, self._limits.context_tokens
        )
        self._emit(op.qkv, lambda step, count: selection.launch(count), *selection.KERNELS)

    def _queries(self, op: ops.Attention, keys: Keys) -> Callable[[], paged.Queries]:
        """Emits what the queries' adjustments need. The result may be called once the scratch is allocated."""
        storage, queries = self.storage, launching.queries_of(self.storage.rows(op.qkv), op.heads, keys, op.reach)
        if op.relative:
            biases = adjustments.RelativeBiases(op, storage)
            self._emit(op.qkv, lambda step, count: biases.launch(count), adjustments.relative_biases)
            queries = queries._replace(extent=biases.extent)
        if op.is_sparse:
            queries = queries._replace(chosen_stride=adjustments.chosen_words(self._limits.context_tokens))
        return cache(
            lambda: queries._replace(
                biases=storage.scratch.get(adjustments.BIASES), chosen=storage.scratch.get(adjustments.CHOSEN)
            )
        )

    @_add_attention.register
    def _attend(self, op: ops.Attention, later: Sequence[Op]) -> None:
        storage, (pool, inputs, quantised) = self.storage, self._cache(op)
        qkv, out = storage.rows(op.qkv), self._output(op.out, later)
        window = self._kv.window if op.sliding else op.window
        keys = quantised.tail_keys(window) if quantised else pool.keys(op.layer, window)
        queries, value_size = self._queries(op, keys), op.out.width // op.heads
        is_adjusted, is_latent = bool(op.is_sparse or op.relative), self._kv.is_keys_only(op.layer, op.sliding)
        kernel_of = quantised.attention_kernel if quantised else partial(launching.f16_kernel, keys.head_size)
        decode, prefill = (
            launching.latent_kernel(keys.head_size, value_size, kind) if is_latent else kernel_of(kind, is_adjusted)
            for kind in (DECODE, PREFILL)
        )
        names = [f"{each.kernel.name}, {op.heads} heads on {keys.kv_heads}" for each in (decode, prefill)]
        self.attentions |= {names[DECODE]: (op, decode), names[PREFILL]: (op, prefill)}

        def plan(kind: int) -> launching.Plan:
            return tuned_or_first(self.choices, names[kind], (decode, prefill)[kind].plans())

        sinks = None if op.sinks is None else storage.vector(op.sinks)
        sinks, sinks_stride = (storage.rows(op.row_sinks), stride_of(op.row_sinks)) if op.row_sinks else (sinks, 0)
        storage.reserve("partial sums", inputs.max_partials * op.heads * value_size)
        storage.reserve("partial weights", inputs.max_partials * op.heads * 2)
        is_plain = (
            not (op.sliding or quantised or is_adjusted or is_latent) and sinks is None and device.is_ampere_or_newer()
        )
        if suits_torch := self._is_fast and is_plain and keys.head_size <= fast_prefill.MAX_HEAD_SIZE:
            storage.reserve("torch", fast_prefill.gathered_elements(self._kv.heads(op.layer), self._limits) // 2)
        if rotated := quantised if is_quantised(self._kv.format.values) else None:
            storage.reserve("partials", storage.most_rows(op.out) * out.stride)
            self.kernels.add(undo_hadamard)

        def launch(step: Step, count: int) -> None:
            step = (op.qkv.sampled_only and step.of_sampled) or step
            sums, weights = storage.scratch["partial sums"], storage.scratch["partial weights"]
            partials = paged.Partials(sums, weights, sinks, int(sinks is not None), sinks_stride, value_size)
            attended = Target(storage.scratch["partials"], out.stride, F32) if rotated else out
            where = {"work": inputs.work, "queries": queries(), "partials": partials, "out": attended}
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
