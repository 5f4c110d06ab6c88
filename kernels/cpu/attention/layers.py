"""Adds the kernels of an attention layer to a step: those that store its KV in any format, and those that attend."""

from functools import partial

import numpy as np
from numpy.lib.stride_tricks import as_strided

from warmslot.kernels import ops
from warmslot.kernels.cpu import rows
from warmslot.kernels.cpu.attention import kv_store, paged, selection
from warmslot.kernels.cpu.attention.kv_readers import SPLIT_PAGES, SPLIT_TOKENS, reader
from warmslot.kernels.cpu.attention.page_inputs import PREFETCHED_PAGES
from warmslot.kernels.cpu.attention.pool import Pool
from warmslot.kernels.cpu.isa.emit import LANES
from warmslot.kernels.cpu.isa.simd import LOG2_E
from warmslot.kernels.cpu.kv_quant import kv_groups
from warmslot.kernels.cpu.runtime.kernel import Argument
from warmslot.kernels.cpu.runtime.plan import Plan, floats
from warmslot.kernels.cpu.runtime.step_inputs import Count, RowInputs
from warmslot.kernels.cpu.runtime.thread_pool import Phase
from warmslot.kernels.kv_codec import KEYS, VALUES, Floats, hadamard_size
from warmslot.kernels.kv_format import is_grouped, is_quantised
from warmslot.kernels.paging import PAGE_TOKENS

TASKS_PER_THREAD = 16


class AttentionLayers:
    """Serves one set of rows in the layers of one pool: the paged ones, or those of the sliding-window cache."""

    def __init__(self, plan: Plan, inputs: RowInputs, row_counter: int, sliding: bool, pool: Pool) -> None:
        self._plan, self._positions, self._inputs = plan, inputs.positions, inputs.window if sliding else inputs.paged
        self._rows, self._counter = row_counter, row_counter + (Count.WINDOW_PIECES if sliding else Count.PIECES)
        self._pool, self._tail = pool, self._inputs.tail.pool if self._inputs.tail else None

    def rope_and_store(self, op: ops.RopeStore) -> None:
        plan, (kv_heads, head_size) = self._plan, self._pool.kv.paged[op.layer]
        queries, keys, values = np.hsplit(plan.array(op.qkv), [op.heads * head_size, (op.heads + kv_heads) * head_size])
        rope = partial(rows.rope.bind, angles=plan.array(op.angles), pairs=op.angles.width // 2, eps=floats(op.eps))
        plan.by_rows(self._rows, rope(x=queries, heads=op.heads, head_size=head_size, norm=op.query_norm))
        if (scale := op.query_scale) != ops.UNSCALED:
            scaled = partial(rows.scale_by_position.bind, x=queries, width=queries.shape[1], positions=self._positions)
            plan.by_rows(self._rows, scaled(scales=scale.table(self._inputs.context_tokens), period=scale.period))
        self._hadamard(op.layer, KEYS, queries, op.heads)
        if not op.queries_only:
            rope = partial(rope, angles=plan.array(op.key_angles or op.angles))
            plan.by_rows(self._rows, rope(x=keys, heads=kv_heads, head_size=head_size, norm=op.key_norm))
            if op.norms_values:
                norm = partial(rows.rms_norm.bind, weight=np.ones(head_size, np.float32), is_wide=0, eps=floats(op.eps))
                plan.by_rows(self._rows, norm(x=values, size=head_size, width=kv_heads * head_size, out=values))
            self._hadamard(op.layer, KEYS, keys, kv_heads)
            self._hadamard(op.layer, VALUES, values, kv_heads)
            self._store(op.layer, *(keys,) if op.layer in self._pool.kv.keys_only else (keys, values))

    def select(self, op: ops.SelectTokens) -> None:
        plan, inputs, keys = self._plan, self._inputs, self._pool.side(op.layer, KEYS)
        scratch = plan.scratch(
            "selection", plan.threads, selection.scratch_floats(inputs.context_tokens, op.group_size)
        )
        kernel = selection.select_tokens.bind(
            qkv=plan.array(op.qkv),
            heads=op.heads,
            head_size=keys.layout.head_size,
            positions=self._positions,
            row_tables=inputs.row_tables,
            page_table=inputs.page_table,
            score=reader(keys.layout),
            keys=keys.data,
            group_size=op.group_size,
            groups=op.groups,
            scratch=scratch,
            scratch_words=scratch,
            chosen=self._chosen,
            chosen_stride=self._chosen.shape[1],
        )
        plan.phases.append(Phase(self._rows, 1, plan.threads * TASKS_PER_THREAD, [kernel]))

    def attend(self, op: ops.Attention) -> None:
        plan, inputs, (kv_heads, head_size) = self._plan, self._inputs, self._pool.kv.paged[op.layer]
        keys, values = (self._pool.side(op.layer, side) for side in (KEYS, VALUES))
        tail_keys, tail_values = ((self._tail or self._pool).side(op.layer, side) for side in (KEYS, VALUES))
        scratch = plan.scratch("attention", plan.threads, paged.scratch_floats(op.heads // kv_heads, head_size))
        value_size, is_latent = op.out.width // op.heads, op.layer in self._pool.kv.keys_only
        sinks = None if op.sinks is None else as_strided(op.sinks, (len(self._positions), op.heads), (0, 4))
        common: dict[str, Argument] = {
            "positions": self._positions,
            "last_partials": inputs.last_partials,
            "heads": op.heads,
            "value_size": value_size,
            "window": inputs.window.shape.window if inputs.window else op.window,
            "sinks": plan.array(op.row_sinks) if op.row_sinks else sinks,
            "scratch": scratch,
            "kept_partials": plan.scratch("partials", inputs.max_partials, op.heads * paged.partial_floats(value_size)),
            "out": plan.array(op.out),
        }
        kernel = paged.attend.bind(
            pieces=inputs.pieces,
            piece_count=plan.counts[self._counter :],
            page_table=inputs.page_table,
            qkv=plan.array(op.qkv),
            group=op.heads // kv_heads,
            head_size=head_size,
            reach=op.reach,
            chosen=self._chosen if op.is_sparse else None,
            chosen_stride=self._chosen.shape[1] if op.is_sparse else 0,
            relative=plan.array(op.relative) if op.relative else None,
            relative_size=op.relative.width // op.heads if op.relative else 0,
            distances=None if op.distances is None else _backwards(op.distances),
            transposed=plan.scratch("values", plan.threads, SPLIT_TOKENS * value_size // 2) if is_latent else None,
            pages_in_order=np.arange(SPLIT_PAGES + PREFETCHED_PAGES, dtype=np.int32),
            score=reader(keys.layout),
            mix=reader(values.layout),
            keys=keys.data,
            values=values.data,
            score_tail=reader(tail_keys.layout),
            mix_tail=reader(tail_values.layout),
            tail_keys=tail_keys.data,
            tail_values=tail_values.data,
            **common,
        )
        plan.phases.append(Phase(self._counter, kv_heads, plan.threads * TASKS_PER_THREAD, [kernel]))
        plan.by_rows(self._rows, paged.merge_kept_partials.bind(**common))
        self._hadamard(op.layer, VALUES, plan.array(op.out), op.heads)

    @property
    def _chosen(self) -> Floats:
        return self._plan.scratch("chosen", len(self._positions), selection.choice_words(self._inputs.context_tokens))

    def _store(self, layer: int, *keys_and_values: Floats) -> None:
        plan, inputs, (kv_heads, head_size) = self._plan, self._inputs, self._pool.kv.paged[layer]
        heads, groups = (Phase(counter, kv_heads, plan.threads) for counter in (Count.TOKENS, Count.PACKS))
        scratch = plan.scratch("packing", plan.threads, kv_groups.scratch_floats(head_size))
        has_tail = layer not in self._pool.kv.keys_only
        for side, x in enumerate(keys_and_values):
            own, tail = self._pool.side(layer, side), self._tail.side(layer, side) if has_tail and self._tail else None
            shape: dict[str, Argument] = {"head_size": head_size, "is_key": side == KEYS}
            source: dict[str, Argument] = {"x": x, "positions": self._positions, **shape}
            source["row_count"] = plan.counts[Count.TOKENS :]
            packing: dict[str, Argument] = {"side": own.data, "bits": own.layout.bits, "scratch": scratch}
            for target, row_pages in (own, inputs.row_pages), (tail, inputs.tail_row_pages):
                if target and not is_quantised(kind := target.layout.kind):
                    store = partial(kv_store.store_floats.bind, side=target.data, **source)
                    heads.kernels.append(store(row_pages=row_pages, is_bf16=kind == "bf16"))
            if is_grouped(own.layout.kind):
                assert tail
                kernel = kv_groups.pack_groups.bind(
                    packs=inputs.packs,
                    pack_count=plan.counts[Count.PACKS :],
                    tail=tail.data,
                    is_bf16=tail.layout.kind == "bf16",
                    side_words=PAGE_TOKENS * own.layout.row_words,
                    square=own.layout.square,
                    **shape | packing,
                )
                groups.kernels.append(kernel)
            elif is_quantised(own.layout.kind):
                heads.kernels.append(kv_store.store_blocks.bind(row_pages=inputs.row_pages, **source, **packing))
        plan.phases += [phase for phase in (heads, groups) if phase.kernels]

    def _hadamard(self, layer: int, side: int, x: Floats, heads: int) -> None:
        """Rotates the first heads of each row, if the layer stores that side quantised."""
        if is_quantised(self._pool.kv.group_of(layer).format.types[side]):
            size = self._pool.kv.paged[layer].head_size
            self._plan.by_rows(self._rows, kv_store.hadamard.bind(x=x, width=heads * size, size=hadamard_size(size)))


def _backwards(distances: Floats) -> Floats:
    """Returns the table as `paged.py` reads it, for scores that are exponents of 2."""
    return np.ascontiguousarray(np.pad(distances[::-1].T * np.float32(LOG2_E), ((0, 0), (LANES, LANES))))
