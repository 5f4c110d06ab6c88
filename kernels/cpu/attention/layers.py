"""The stages that store an attention layer's KV and attend to it, in whatever format it has."""

from warmslot.kernels import ops
from warmslot.kernels.cpu import rows
from warmslot.kernels.cpu.attention import kv_store, paged
from warmslot.kernels.cpu.attention.kv_readers import reader
from warmslot.kernels.cpu.attention.page_inputs import PageInputs
from warmslot.kernels.cpu.attention.pool import KEYS, VALUES, Pool
from warmslot.kernels.cpu.kv_quant import kv_groups
from warmslot.kernels.cpu.runtime.kernel import Argument
from warmslot.kernels.cpu.runtime.plan import Plan, floats, row_floats
from warmslot.kernels.cpu.runtime.step_inputs import ENDINGS, TOKENS
from warmslot.kernels.cpu.runtime.thread_pool import Phase
from warmslot.kernels.kv_codec import hadamard_size
from warmslot.kernels.kv_format import is_grouped, is_quantised

TASKS_PER_THREAD = 16


class AttentionStages:
    """Of the paged layers, or else of those in the window's ring. `counter` is that of their pieces."""

    def __init__(self, plan: Plan, positions: Argument, inputs: PageInputs, counter: int, pool: Pool) -> None:
        self._plan, self._positions, self._inputs, self._counter, self._pool = plan, positions, inputs, counter, pool
        self._tail = inputs.tail.pool if inputs.tail else None
        self._kv_heads, self._head_size = pool.kv.kv_heads, pool.kv.head_size

    def store(self, op: ops.RopeStore) -> None:
        plan, qkv = self._plan, self._plan.array(op.qkv)
        stage = rows.rope.stage(
            qkv=qkv,
            qkv_stride=qkv.shape[1],
            angles=plan.array(op.angles),
            angles_stride=row_floats(op.angles.width),
            pairs=op.angles.width // 2,
            heads=op.heads,
            kv_heads=self._kv_heads,
            head_size=self._head_size,
            query_norm=op.query_norm,
            key_norm=op.key_norm,
            eps=floats(op.eps),
        )
        plan.by_rows(TOKENS, stage)
        self._spread(KEYS, op.qkv, 0, op.heads + self._kv_heads)
        self._spread(VALUES, op.qkv, op.heads + self._kv_heads, self._kv_heads)
        blocks, groups = (Phase(counter, self._kv_heads, plan.threads) for counter in (TOKENS, ENDINGS))
        scratch = plan.scratch("packing", plan.threads, kv_groups.scratch_floats(self._head_size))
        for index, side in enumerate(self._pool.sides):
            x = qkv[0, (op.heads + index * self._kv_heads) * self._head_size :]
            source: dict[str, Argument] = {"x": x, "x_stride": qkv.shape[1], "positions": self._positions}
            packing = self._target(self._pool, op.layer, index)
            packing |= {"bits": side.bits, "scratch": scratch, "scratch_stride": scratch.shape[1]}
            for pool, row_pages in (self._pool, self._inputs.row_pages), (self._tail, self._inputs.tail_row_pages):
                if pool and not is_quantised(kind := pool.sides[index].kind):
                    target = self._target(pool, op.layer, index)
                    stage = kv_store.store_floats.stage(
                        row_pages=row_pages, heads=self._kv_heads, is_bf16=kind == "bf16", **source, **target
                    )
                    plan.by_rows(TOKENS, stage)
            if is_grouped(side.kind):
                assert self._tail
                stage = kv_groups.pack_groups.stage(
                    endings=self._inputs.endings,
                    ending_count=plan.counts[ENDINGS:],
                    tail=self._tail.side(op.layer, index),
                    tail_head_stride=self._tail.head_stride,
                    tail_page_stride=self._tail.page_stride,
                    is_bf16=self._tail.sides[index].kind == "bf16",
                    side_halves=side.halves,
                    square=side.square,
                    **packing,
                )
                groups.stages.append(stage)
            elif is_quantised(side.kind):
                stage = kv_store.store_blocks.stage(
                    row_pages=self._inputs.row_pages, row_count=plan.counts[TOKENS:], **source, **packing
                )
                blocks.stages.append(stage)
        plan.phases += [phase for phase in (blocks, groups) if phase.stages]

    def attend(self, op: ops.Attention, window: int) -> None:
        plan, inputs, pool, tail = self._plan, self._inputs, self._pool, self._tail or self._pool
        group, share_floats = op.heads // self._kv_heads, paged.share_floats(self._head_size)
        scratch = plan.scratch("attention", plan.threads, paged.scratch_floats(group, self._head_size))
        common: dict[str, Argument] = {
            "positions": self._positions,
            "last_shares": inputs.last_shares,
            "heads": op.heads,
            "head_size": self._head_size,
            "window": window,
            "sinks": op.sinks,
            "scratch": scratch,
            "scratch_stride": scratch.shape[1],
            "kept_shares": plan.scratch("shares", inputs.max_shares, op.heads * share_floats),
            "out": plan.array(op.out),
            "out_stride": row_floats(op.out.width),
        }
        stage = paged.attend.stage(
            pieces=inputs.pieces,
            piece_count=plan.counts[self._counter :],
            page_table=inputs.page_table,
            qkv=plan.array(op.qkv),
            qkv_stride=row_floats(op.qkv.width),
            group=group,
            score=reader(pool.sides[KEYS]),
            mix=reader(pool.sides[VALUES]),
            keys=pool.side(op.layer, KEYS),
            values=pool.side(op.layer, VALUES),
            head_stride=pool.head_stride,
            page_stride=pool.page_stride,
            score_tail=reader(tail.sides[KEYS]),
            mix_tail=reader(tail.sides[VALUES]),
            tail=tail.side(op.layer, KEYS),
            tail_page_stride=tail.page_stride,
            **common,
        )
        plan.phases.append(Phase(self._counter, self._kv_heads, plan.threads * TASKS_PER_THREAD, [stage]))
        plan.by_rows(TOKENS, paged.fold_kept_shares.stage(**common))
        self._spread(VALUES, op.out, 0, op.heads)

    def _spread(self, side: int, buffer: ops.Buffer, first_head: int, heads: int) -> None:
        if is_quantised(self._pool.sides[side].kind):
            x, size = self._plan.array(buffer), self._head_size
            stage = kv_store.spread.stage(
                x=x[0, first_head * size :], stride=x.shape[1], width=heads * size, size=hadamard_size(size)
            )
            self._plan.by_rows(TOKENS, stage)

    def _target(self, pool: Pool, layer: int, side: int) -> dict[str, Argument]:
        strides = {"head_stride": pool.head_stride, "page_stride": pool.page_stride}
        return {"side": pool.side(layer, side), "head_size": self._head_size, "is_key": side == KEYS, **strides}
