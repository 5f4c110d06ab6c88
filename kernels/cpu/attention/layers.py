"""Adds the kernels of an attention layer to a step: those that store its KV in any format, and those that attend."""

from warmslot.kernels import ops
from warmslot.kernels.cpu import rows
from warmslot.kernels.cpu.attention import kv_store, paged
from warmslot.kernels.cpu.attention.kv_readers import reader
from warmslot.kernels.cpu.attention.page_inputs import PageInputs
from warmslot.kernels.cpu.attention.pool import LayerSide, Pool
from warmslot.kernels.cpu.kv_quant import kv_groups
from warmslot.kernels.cpu.runtime.kernel import Argument
from warmslot.kernels.cpu.runtime.plan import Plan, floats, row_floats
from warmslot.kernels.cpu.runtime.step_inputs import PACKS, TOKENS
from warmslot.kernels.cpu.runtime.thread_pool import Phase
from warmslot.kernels.kv_codec import KEYS, VALUES, hadamard_size
from warmslot.kernels.kv_format import is_grouped, is_quantised
from warmslot.kernels.paging import PAGE_TOKENS

TASKS_PER_THREAD = 16


class AttentionLayers:
    """Serves the layers of one pool: the paged ones, or those of the sliding-window cache."""

    def __init__(self, plan: Plan, positions: Argument, inputs: PageInputs, piece_counter: int, pool: Pool) -> None:
        self._plan, self._positions, self._inputs, self._counter = plan, positions, inputs, piece_counter
        self._pool, self._tail = pool, inputs.tail.pool if inputs.tail else None

    def rope_and_store(self, op: ops.RopeStore) -> None:
        plan, qkv, (kv_heads, head_size) = self._plan, self._plan.array(op.qkv), self._pool.kv.paged[op.layer]
        key_heads = 0 if op.queries_only else kv_heads
        kernel = rows.rope.bind(
            qkv=qkv,
            qkv_stride=qkv.shape[1],
            angles=plan.array(op.angles),
            angles_stride=row_floats(op.angles.width),
            pairs=op.angles.width // 2,
            heads=op.heads,
            kv_heads=key_heads,
            head_size=head_size,
            query_norm=op.query_norm,
            key_norm=op.key_norm,
            eps=floats(op.eps),
        )
        plan.by_rows(TOKENS, kernel)
        self._hadamard(op.layer, KEYS, op.qkv, 0, op.heads + key_heads)
        if not op.queries_only:
            self._hadamard(op.layer, VALUES, op.qkv, op.heads + kv_heads, kv_heads)
            self._store(op)

    def attend(self, op: ops.Attention) -> None:
        plan, inputs, (kv_heads, head_size) = self._plan, self._inputs, self._pool.kv.paged[op.layer]
        keys, values = (self._pool.side(op.layer, side) for side in (KEYS, VALUES))
        tail_keys, tail_values = ((self._tail or self._pool).side(op.layer, side) for side in (KEYS, VALUES))
        scratch = plan.scratch("attention", plan.threads, paged.scratch_floats(op.heads // kv_heads, head_size))
        common: dict[str, Argument] = {
            "positions": self._positions,
            "last_partials": inputs.last_partials,
            "heads": op.heads,
            "head_size": head_size,
            "window": inputs.window.shape.window if inputs.window else op.window,
            "sinks": op.sinks,
            "scratch": scratch,
            "scratch_stride": scratch.shape[1],
            "kept_partials": plan.scratch("partials", inputs.max_partials, op.heads * paged.partial_floats(head_size)),
            "out": plan.array(op.out),
            "out_stride": row_floats(op.out.width),
        }
        kernel = paged.attend.bind(
            pieces=inputs.pieces,
            piece_count=plan.counts[self._counter :],
            page_table=inputs.page_table,
            qkv=plan.array(op.qkv),
            qkv_stride=row_floats(op.qkv.width),
            group=op.heads // kv_heads,
            score=reader(keys.layout),
            mix=reader(values.layout),
            keys=keys.data,
            values=values.data,
            head_stride=keys.head_stride,
            page_stride=keys.page_stride,
            score_tail=reader(tail_keys.layout),
            mix_tail=reader(tail_values.layout),
            tail=tail_keys.data,
            tail_page_stride=tail_keys.page_stride,
            **common,
        )
        plan.phases.append(Phase(self._counter, kv_heads, plan.threads * TASKS_PER_THREAD, [kernel]))
        plan.by_rows(TOKENS, paged.merge_kept_partials.bind(**common))
        self._hadamard(op.layer, VALUES, op.out, 0, op.heads)

    def _store(self, op: ops.RopeStore) -> None:
        plan, inputs, (kv_heads, head_size) = self._plan, self._inputs, self._pool.kv.paged[op.layer]
        blocks, groups = (Phase(counter, kv_heads, plan.threads) for counter in (TOKENS, PACKS))
        qkv, scratch = plan.array(op.qkv), plan.scratch("packing", plan.threads, kv_groups.scratch_floats(head_size))
        for side in KEYS, VALUES:
            own, tail = self._pool.side(op.layer, side), self._tail.side(op.layer, side) if self._tail else None
            x = qkv[0, (op.heads + side * kv_heads) * head_size :]
            source: dict[str, Argument] = {"x": x, "x_stride": qkv.shape[1], "positions": self._positions}
            packing = _target(own)
            packing |= {"bits": own.layout.bits, "scratch": scratch, "scratch_stride": scratch.shape[1]}
            for target, row_pages in (own, inputs.row_pages), (tail, inputs.tail_row_pages):
                if target and not is_quantised(kind := target.layout.kind):
                    kernel = kv_store.store_floats.bind(
                        row_pages=row_pages, heads=kv_heads, is_bf16=kind == "bf16", **source, **_target(target)
                    )
                    plan.by_rows(TOKENS, kernel)
            if is_grouped(own.layout.kind):
                assert tail
                kernel = kv_groups.pack_groups.bind(
                    packs=inputs.packs,
                    pack_count=plan.counts[PACKS:],
                    tail=tail.data,
                    tail_head_stride=tail.head_stride,
                    tail_page_stride=tail.page_stride,
                    is_bf16=tail.layout.kind == "bf16",
                    side_words=PAGE_TOKENS * own.layout.row_words,
                    square=own.layout.square,
                    **packing,
                )
                groups.kernels.append(kernel)
            elif is_quantised(own.layout.kind):
                kernel = kv_store.store_blocks.bind(
                    row_pages=inputs.row_pages, row_count=plan.counts[TOKENS:], **source, **packing
                )
                blocks.kernels.append(kernel)
        plan.phases += [phase for phase in (blocks, groups) if phase.kernels]

    def _hadamard(self, layer: int, side: int, buffer: ops.Buffer, first_head: int, heads: int) -> None:
        """Rotates some heads of each row, if the layer stores that side quantised."""
        if is_quantised(self._pool.kv.format.types[side]):
            x, size = self._plan.array(buffer), self._pool.kv.paged[layer].head_size
            kernel = kv_store.hadamard.bind(
                x=x[0, first_head * size :], stride=x.shape[1], width=heads * size, size=hadamard_size(size)
            )
            self._plan.by_rows(TOKENS, kernel)


def _target(side: LayerSide) -> dict[str, Argument]:
    strides = {"head_stride": side.head_stride, "page_stride": side.page_stride}
    return {"side": side.data, "head_size": side.layout.head_size, "is_key": side.layout.is_key, **strides}
