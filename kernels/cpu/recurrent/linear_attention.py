"""The gated delta-net and Mamba-2: a convolution for each head, then the recurrence for each value head.

A *scan* advances one state over consecutive tokens. Work units are (head, scan), and both kernels go token by token, so
decoding is a scan of one token. A scan first replays the accepted drafts of the scan before. It writes the state back
before its own drafts, and keeps their inputs.

`mixed` carries the convolution's results to the recurrence, head by head and then row by row. A row has the head's
channels and, for a value head, its decay and its rate.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from numba import types
from numba.core import cgutils

from warmslot.kernels.cpu.isa.choice import TUNING
from warmslot.kernels.cpu.isa.emit import F32, FLOATS, I64, LANES, VECTOR_BYTES, Emitter, Value
from warmslot.kernels.cpu.isa.simd import (
    MEMORY,
    at,
    fma,
    helper,
    is_given,
    load,
    number,
    operation,
    prefetch,
    row_at,
    splat,
    store,
    sum_lanes,
)
from warmslot.kernels.cpu.rows import copy_floats, fill_floats, normalise, sigmoid, silu
from warmslot.kernels.cpu.runtime.kernel import Floats, Ints, Kernel, Longs, Rows, Work
from warmslot.kernels.kv_spec import RecurrentShape


class Scan(NamedTuple):
    row: int
    tokens: int
    state: int
    is_new: bool
    mixed_row: int  # the row in `mixed` of the first replayed token
    replayed: int
    draft_state: int  # the state beside which the drafts' inputs lie
    drafts: int  # how many of its last tokens are drafts


SCAN_FIELDS = len(Scan._fields)
ROW, COUNT, STATE, IS_NEW, MIXED_ROW, REPLAYED, DRAFT_STATE, DRAFTS = range(SCAN_FIELDS)

STRIP_VECTORS = TUNING.strip_vectors
"""The columns of S do not depend on each other, so a scan advances a strip of them that stays in L1."""

ROWS_AHEAD = 4
"""How far to prefetch. A head's part of one row lies too far from that of the next for the CPU to foresee it."""


def mixed_floats(shape: RecurrentShape) -> int:
    """Returns the size of one head in one row of `mixed`."""
    return max(shape.key_size, shape.value_size) + LANES


def scratch_floats(shape: RecurrentShape) -> int:
    """Returns one thread's need: k @ S for a strip, the strip, and room for a replayed token's unwanted result."""
    return (2 + shape.key_size) * STRIP_VECTORS * LANES


@Kernel
def convolve(
    work: Work,
    scans: Ints,
    scan_count: Longs,
    x: Rows,
    histories: Rows,
    draft_inputs: Rows,
    weights: Floats,
    bias: Floats,
    taps: int,
    is_mamba: int,
    key_heads: int,
    key_size: int,
    value_heads: int,
    value_size: int,
    decay: Floats,
    time_bias: Floats,
    mixed: Rows,
    row_stride: int,
) -> None:
    channels, earlier = 2 * key_heads * key_size + value_heads * value_size, taps - 1
    rates_at = channels + value_heads * value_size
    to_time = 0 if is_mamba else value_heads  # from a head's b to its a
    width, x_stride = rates_at + to_time + value_heads, x[1]
    for unit in range(work.first, work.last):
        head, scan = unit // scan_count[0], at(scans, unit % scan_count[0] * SCAN_FIELDS)
        value_head, replayed = head - 2 * key_heads, scan[REPLAYED]
        size = key_size if value_head < 0 else value_size
        channel = 2 * key_heads * key_size + value_head * size
        inputs, history = at(row_at(x, scan[ROW]), channel), at(row_at(histories, scan[STATE]), channel)
        kept, count = at(row_at(draft_inputs, scan[DRAFT_STATE]), channel), replayed + scan[COUNT]
        sources = history, channels, earlier, kept, width, replayed, inputs, x_stride
        rate = rates_at + value_head - channel
        if scan[IS_NEW]:
            for token in range(earlier):
                fill_floats(at(history, token * channels), size, 0)
        for token in range(count):
            out, squares = at(row_at(mixed, head), (scan[MIXED_ROW] + token) * row_stride), splat(0)
            for i in range(0, size, LANES):
                prefetch(inputs, (token + ROWS_AHEAD) * x_stride + i)
                total = load(bias, channel + i) if is_given(bias) else splat(0)
                for tap in range(taps):
                    source = _input(sources, token + tap)
                    total = fma(load(source, i), load(weights, tap * channels + channel + i), total)
                total = silu(total)
                squares = fma(total, total, squares)
                store(out, i, total)
            if value_head < 0 and not is_mamba:
                scale = splat(1 / math.sqrt((sum_lanes(squares) + 1e-6) * (key_size if head < key_heads else 1)))
                for i in range(0, size, LANES):
                    store(out, i, load(out, i) * scale)
            elif value_head >= 0:
                b = at(_input(sources, earlier + token), rate)
                time = b[to_time] + time_bias[value_head]
                time = time if time > 20 else math.log1p(math.exp(time))
                out[size] = math.exp(decay[value_head] * time)
                out[size + 1] = time if is_mamba else 1 / (1 + math.exp(-b[0]))
        for token in range(earlier):
            copy_floats(_input(sources, count - scan[DRAFTS] + token), at(history, token * channels), size)
        for token in range(scan[DRAFTS]):
            source, target = at(inputs, (scan[COUNT] - scan[DRAFTS] + token) * x_stride), at(kept, token * width)
            copy_floats(source, target, size)
            if value_head >= 0:
                target[rate], target[rate + to_time] = source[rate], source[rate + to_time]


@helper
def _input(sources: Value, index: int) -> Floats:
    """Returns the inputs of a token. The index counts through the history, the replayed drafts and the new rows."""
    history, channels, earlier, kept, width, replayed, inputs, x_stride = sources
    if index >= earlier + replayed:
        return at(inputs, (index - earlier - replayed) * x_stride)
    return at(history, index * channels) if index < earlier else at(kept, (index - earlier) * width)


def _strip_widths(e: Emitter, columns: Value) -> Iterator[range]:
    """Yields the byte offsets of a strip's vectors, in a branch for each width that a strip may have."""
    for vectors in (1 << power for power in range(STRIP_VECTORS.bit_length())):
        with e.b.if_then(e.b.icmp_signed("==", columns, I64(vectors * LANES))):
            yield range(0, vectors * VECTOR_BYTES, VECTOR_BYTES)


def _sum_rows(e: Emitter, rows: Value, targets: list[Value], terms: Callable[[Value], list[Value]]) -> None:
    """Stores in each target the sum of its pair's products over the rows, in order."""
    sums = [cgutils.alloca_once_value(e.b, FLOATS(None)) for _ in targets]
    with cgutils.for_range(e.b, rows) as row:
        for total, (left, right) in zip(sums, terms(row.index), strict=True):
            e.b.store(e.fma(left, right, e.b.load(total)), total)
    for total, target in zip(sums, targets, strict=True):
        e.store(e.b.load(total), target)


def _element(e: Emitter, floats: Value, index: Value) -> Value:
    return e.splat(e.load(F32, e.b.gep(floats, [index])))


@operation(types.none, number, number, MEMORY, number, MEMORY, MEMORY, MEMORY)
def _recall(
    e: Emitter, rows: Value, columns: Value, strip: Value, stride: Value, key: Value, recalled: Value, ahead: Value
) -> None:
    """recalled = key @ strip. Prefetches as many bytes from `ahead` on."""

    def terms(row: Value) -> list[Value]:
        source, factor = e.b.gep(strip, [e.b.mul(row, stride)]), _element(e, key, row)
        for offset in offsets:
            e.prefetch(e.b.gep(ahead, [e.b.mul(row, columns)]), offset)
        return [(factor, e.load(FLOATS, source, offset)) for offset in offsets]

    for offsets in _strip_widths(e, columns):
        _sum_rows(e, rows, [e.at(recalled, offset) for offset in offsets], terms)


@operation(types.none, number, number, *[MEMORY] * 5)
def _update(
    e: Emitter, rows: Value, columns: Value, strips: Value, inputs: Value, next_key: Value, recalled: Value, out: Value
) -> None:
    """Advances a strip by a token. The same pass recalls for the next token, with exactly the sums of `_recall`."""
    source, source_stride, target, target_stride = cgutils.unpack_tuple(b := e.b, strips)
    query, key, value, gates = cgutils.unpack_tuple(b, inputs)
    decay, rate = _element(e, gates, I64(0)), _element(e, gates, I64(1))

    def terms(row: Value) -> list[Value]:
        old, new = b.gep(source, [b.mul(row, source_stride)]), b.gep(target, [b.mul(row, target_stride)])
        own, *readers = (_element(e, vector, row) for vector in (key, query, next_key))
        cells = [e.fma(own, news[offset], b.fmul(e.load(FLOATS, old, offset), decay)) for offset in offsets]
        for offset, cell in zip(offsets, cells, strict=True):
            e.store(cell, new, offset)
        return [(reader, cell) for reader in readers for cell in cells]

    for offsets in _strip_widths(e, columns):
        known = {offset: b.fmul(e.load(FLOATS, recalled, offset), decay) for offset in offsets}
        news = {offset: b.fmul(rate, b.fsub(e.load(FLOATS, value, offset), known[offset])) for offset in offsets}
        _sum_rows(e, rows, [e.at(sums, offset) for sums in (out, recalled) for offset in offsets], terms)


@operation(types.none, number, number, *[MEMORY] * 4)
def _accumulate(
    e: Emitter, rows: Value, columns: Value, strips: Value, inputs: Value, ahead: Value, out: Value
) -> None:
    """Advances a strip by a token under Mamba-2's rule. Prefetches as many bytes from `ahead` on."""
    source, source_stride, target, target_stride = cgutils.unpack_tuple(b := e.b, strips)
    query, key, value, gates = cgutils.unpack_tuple(b, inputs)
    decay, time = _element(e, gates, I64(0)), _element(e, gates, I64(1))

    def terms(row: Value) -> list[Value]:
        old, new = b.gep(source, [b.mul(row, source_stride)]), b.gep(target, [b.mul(row, target_stride)])
        own, reader = _element(e, key, row), _element(e, query, row)
        cells = [e.fma(own, news[offset], b.fmul(e.load(FLOATS, old, offset), decay)) for offset in offsets]
        for offset, cell in zip(offsets, cells, strict=True):
            e.store(cell, new, offset)
            e.prefetch(b.gep(ahead, [b.mul(row, columns)]), offset)
        return [(reader, cell) for cell in cells]

    for offsets in _strip_widths(e, columns):
        news = {offset: b.fmul(time, e.load(FLOATS, value, offset)) for offset in offsets}
        _sum_rows(e, rows, [e.at(out, offset) for offset in offsets], terms)


@Kernel
def recur(
    work: Work,
    scans: Ints,
    scan_count: Longs,
    mixed: Rows,
    row_stride: int,
    memories: Rows,
    key_heads: int,
    key_size: int,
    value_size: int,
    key_head_of: Ints,
    gates: Rows,
    norm: Floats,
    eps: Floats,
    skip: Floats,
    has_sigmoid_gate: int,
    scratch: Rows,
    out: Rows,
) -> None:
    """Mamba-2 has a `skip` in place of the `norm`."""
    width = min(value_size & -value_size, STRIP_VECTORS * LANES)
    recalled, cells = row_at(scratch, work.thread), key_size * value_size
    for unit in range(work.first, work.last):
        head, scan = unit // scan_count[0], at(scans, unit % scan_count[0] * SCAN_FIELDS)
        row, count, memory = scan[ROW], scan[COUNT], at(row_at(memories, scan[STATE]), head * cells)
        replayed, unwanted = scan[REPLAYED], at(recalled, (1 + key_size) * width)
        next_state = scans[(unit + 1) % scan_count[0] * SCAN_FIELDS + STATE]
        ahead = at(row_at(memories, next_state), (unit + 1) // scan_count[0] * cells)
        queries = at(row_at(mixed, key_head_of[head]), scan[MIXED_ROW] * row_stride)
        keys = at(row_at(mixed, key_heads + key_head_of[head]), scan[MIXED_ROW] * row_stride)
        values = at(row_at(mixed, 2 * key_heads + head), scan[MIXED_ROW] * row_stride)
        results, out_stride = at(row_at(out, row), head * value_size), out[1]
        if scan[IS_NEW]:
            fill_floats(memory, cells, 0)
        for column in range(0, value_size, width):
            strip = at(memory, column)
            if not is_given(skip):
                _recall(key_size, width, strip, value_size, keys, recalled, at(ahead, column * key_size))
            source, source_stride = strip, value_size
            for token in range(-replayed, count):
                own, is_kept = (replayed + token) * row_stride, token == count - scan[DRAFTS] - 1
                target, stride = (strip, value_size) if is_kept else (at(recalled, width), width)
                next_key = at(keys, own if token == count - 1 else own + row_stride)
                inputs = at(queries, own), at(keys, own), at(values, own + column), at(values, own + value_size)
                result = at(results, token * out_stride + column) if token >= 0 else unwanted
                strips = source, source_stride, target, stride
                if is_given(skip):
                    wanted = at(ahead, column * key_size) if token == count - 1 else at(recalled, width)
                    _accumulate(key_size, width, strips, inputs, wanted, result)
                else:
                    _update(key_size, width, strips, inputs, next_key, recalled, result)
                source, source_stride = target, stride
        for token in range(count):
            result, gate = at(results, token * out_stride), at(row_at(gates, row + token), head * value_size)
            if is_given(skip):
                value = at(values, (replayed + token) * row_stride)
                for i in range(0, value_size, LANES):
                    store(result, i, fma(load(value, i), splat(skip[head]), load(result, i)))
            else:
                normalise(result, norm, value_size, eps[0], result)
            for i in range(0, value_size, LANES):
                prefetch(gate, ROWS_AHEAD * gates[1] + i)
                prefetch(result, ROWS_AHEAD * out_stride + i)
                store(
                    result, i, load(result, i) * (sigmoid(load(gate, i)) if has_sigmoid_gate else silu(load(gate, i)))
                )
