"""Compares latent, sparse and relative attention with their references, and with themselves in other chunks."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from warmslot.kernels import ops
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_codec import Floats
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.kv_spec import KvHeads, KvShape
from warmslot.kernels.ops import Buffer, Op
from warmslot.kernels.paging import pages_for
from warmslot.kernels.reference.comparisons.backend import Backend, floats, require_equal
from warmslot.kernels.reference.comparisons.operations import F16_TOLERANCE, Heads, attention_ops

_INDEXER_HEADS, _INDEXER_SIZE = 3, 32


class _Layer(NamedTuple):
    op_list: list[Op]
    kv: KvShape
    inputs: dict[Buffer, Floats]  # a row for each token
    out: Buffer


def latent(backend: Backend, heads: int, rank: int, rotated: int, chunks: Sequence[int]) -> None:
    rng, size = np.random.default_rng(0), rank + rotated
    qk, angles, out = Buffer((heads + 1) * size), Buffer(rotated), Buffer(heads * rank)
    op_list = [ops.RopeAngles(rng.random(rotated // 2, np.float32), 1.0, angles), ops.RopeStore(qk, angles, 1, heads)]
    kv = KvShape((KvHeads(1, size),) * 2, keys_only=frozenset((0, 1)))
    inputs = {qk: floats(rng, sum(chunks), qk.width)}
    _check(backend, _Layer([*op_list, ops.Attention(qk, 1, heads, out)], kv, inputs, out), chunks)


def sparse(
    backend: Backend, heads: Heads, groups: int, chunks: Sequence[int], kv_format: KvFormat = KvFormat()
) -> None:
    """The indexer's rows are small whole numbers and are not rotated, so its scores are exact and often tie."""
    rng, length = np.random.default_rng(0), sum(chunks)
    (*op_list, attention), kv, qkv, out = attention_ops(rng, heads)
    assert isinstance(attention, ops.Attention)
    qk, angles = Buffer((_INDEXER_HEADS + 1) * _INDEXER_SIZE), Buffer(16)
    op_list += ops.RopeAngles(np.zeros(8, np.float32), 1.0, angles), ops.RopeStore(qk, angles, 2, _INDEXER_HEADS)
    op_list += ops.SelectTokens(qk, 2, _INDEXER_HEADS, 4, groups), replace(attention, is_sparse=True)
    kv = replace(kv, paged=(*kv.paged, KvHeads(1, _INDEXER_SIZE)), keys_only=frozenset([2]), format=kv_format)
    inputs = {qkv: floats(rng, length, qkv.width), qk: rng.integers(-1, 2, (length, qk.width)).astype(np.float32)}
    _check(backend, _Layer(op_list, kv, inputs, out), chunks)


def relative(
    backend: Backend, heads: Heads, extent: int, chunks: Sequence[int], kv_format: KvFormat = KvFormat()
) -> None:
    """Each row also has sinks of its own."""
    rng, vectors, sinks = np.random.default_rng(0), Buffer(16 * heads.queries), Buffer(heads.queries)
    (*op_list, attention), kv, qkv, out = attention_ops(rng, heads)
    assert isinstance(attention, ops.Attention)
    op_list.append(
        replace(attention, relative=vectors, row_sinks=sinks, distances=floats(rng, extent, 16, deviation=0.25))
    )
    inputs = {each: floats(rng, sum(chunks), each.width) for each in (qkv, vectors, sinks)}
    _check(backend, _Layer(op_list, replace(kv, format=kv_format), inputs, out), chunks)


def _check(backend: Backend, layer: _Layer, chunks: Sequence[int]) -> None:
    """Runs a sequence in these chunks, and then again in one chunk, in other pages."""
    (op_list, kv, inputs, out), length, found = layer, sum(chunks), []
    first, second = np.random.default_rng(0).permutation(2 * pages_for(length)).reshape(2, -1).tolist()
    # A last bit can move a quantised key or value to its next level.
    tolerance = F16_TOLERANCE if kv.format == KvFormat() else 0.03
    with backend.references(op_list, EngineLimits(length, 1, length, 2 * len(first), 2 * kv.has_state), kv) as pair:
        for start, end in pairwise(accumulate(chunks, initial=0)):
            own = {buffer: rows[start:end] for buffer, rows in inputs.items()}
            pair.compare([SequenceChunk([0] * (end - start), start, first)], own, out, tolerance)
            found.append(pair.tested.read(out, end - start).tobytes())
        for buffer, rows in inputs.items():
            pair.tested.write(buffer, rows)
        pair.tested.run([SequenceChunk([0] * length, 0, second, state=int(kv.has_state))])
        require_equal(
            pair.tested.read(out, length).tobytes(), b"".join(found), "the results in one chunk and in several"
        )
