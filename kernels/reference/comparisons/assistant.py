"""Compares what only an assistant needs: attention over another runner's KV, and logits by clusters."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any, cast

import numpy as np

from warmslot.kernels import ops
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.kv_spec import KvHeads, KvShape
from warmslot.kernels.layouts import WeightType
from warmslot.kernels.ops import Buffer
from warmslot.kernels.paging import pages_for
from warmslot.kernels.reference.comparisons.backend import Backend, floats, random_weight, require_close, require_equal
from warmslot.kernels.reference.comparisons.operations import blank_batch, read_pages, room_for

_HEAD_SIZE = 64


def clustered_logits(backend: Backend, kind: WeightType, clusters: int, size: int, counts: Sequence[int]) -> None:
    """Scores tie. The last row of each batch is the same."""
    rng, x, scores, out = np.random.default_rng(0), Buffer(64), Buffer(clusters), Buffer(clusters * size)
    weight, tokens = random_weight(rng, kind, out.width, x.width), rng.permutation(out.width).astype(np.int32)
    values = {x: floats(rng, max(counts), x.width), scores: floats(rng, max(counts), clusters).round(1)}
    op, last_rows = ops.ClusteredLogits(x, scores, -(-clusters // 8), weight, tokens, out), set()
    with backend.references([op], room_for(max(counts))) as pair:
        for count in counts:
            pair.compare(blank_batch(count), {buffer: rows[-count:] for buffer, rows in values.items()}, out, 8e-3)
            last_rows.add(pair.tested.read(out, count)[-1].tobytes())
    require_equal(len(last_rows), 1, "a row's results in batches of several sizes")


def borrowed_kv(backend: Backend, kv_format: KvFormat, window: int, steps: Sequence[int]) -> None:
    """Checks that a runner which reads another's KV sees what the other's next token sees, apart from that token.

    That token's key points away from its query, which leaves it no weight. Each state has been saved and restored.
    """
    rng, heads, length = np.random.default_rng(0), (KvHeads(1, _HEAD_SIZE),), sum(steps) + 1
    kv, pages = KvShape(heads, heads, window, format=kv_format), range(pages_for(length))
    (own, own_outs), (borrowing, outs) = _layers(window, is_owner=True), _layers(window - 1, is_owner=False)
    limits, position = EngineLimits(max(steps), 1, length, len(pages), 2), 0
    with (
        closing(backend.build(own, kv, limits)) as owner,
        closing(cast(Any, backend.build)(borrowing, kv.borrowed(), limits, beside=owner)) as tested,
    ):
        for size in steps:
            for qkv in own_outs:
                owner.write(qkv, floats(rng, size, qkv.width))
            owner.run([SequenceChunk([0] * size, position, pages)])
            position += size
            owner.write_state(1, position, state := owner.read_state(0, position))
            query, before = floats(rng, 1, _HEAD_SIZE), read_pages(owner, pages, position)
            for qkv, own_qkv in zip(outs, own_outs, strict=True):
                tested.write(qkv, query)
                owner.write(own_qkv, np.hstack([query, -8 * query, query]))
            tested.run([SequenceChunk([0], position - 1, pages, state=1)])
            after = read_pages(owner, pages, position), owner.read_state(1, position)
            require_equal(after, (before, state), "the KV before and after it was borrowed")
            owner.run([SequenceChunk([0], position, pages, state=1)])
            for out, expected in zip(outs.values(), own_outs.values(), strict=True):
                require_close(tested.read(out, 1), owner.read(expected, 1), 2e-3)


def _layers(window: int, is_owner: bool) -> tuple[list[ops.Op], dict[Buffer, Buffer]]:
    """Returns a paged layer and a sliding one without rotation, and the result of each one's input."""
    angles = ops.RopeAngles(np.zeros(_HEAD_SIZE // 2, np.float32), 1, Buffer(_HEAD_SIZE))
    op_list, outs = list[ops.Op]([angles]), {}
    for sliding in False, True:
        outs[qkv := Buffer(_HEAD_SIZE * (3 if is_owner else 1))] = out = Buffer(_HEAD_SIZE)
        op_list.append(ops.RopeStore(qkv, angles.out, 0, 1, sliding=sliding, queries_only=not is_owner))
        op_list.append(ops.Attention(qkv, 0, 1, out, window * sliding, sliding))
    return op_list, outs
