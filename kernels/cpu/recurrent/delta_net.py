"""The gated delta-net: a convolution for each head, then the recurrence for each value head.

Work units are (head, run), and both kernels go token by token, so that decoding is a run of one. A run first replays
the drafts that were accepted of the last one. It writes the state back before its own drafts, and keeps their inputs.

`mixed` carries the convolution's results to the recurrence, head by head and then row by row. A row has the head's
channels and, for a value head, its decay and its rate.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from numba import types
from numba.core import cgutils

from warmslot.kernels.cpu.isa.emit import F32, FLOATS, I64, LANES, VECTOR_BYTES, Emitter, Value
from warmslot.kernels.cpu.isa.features import ISA
from warmslot.kernels.cpu.isa.simd import MEMORY, at, fma, helper, load, operation, prefetch, splat, store, sum_lanes
from warmslot.kernels.cpu.rows import normalise, silu
from warmslot.kernels.cpu.runtime.kernel import Floats, Ints, Kernel, Longs
from warmslot.kernels.kv_spec import RecurrentShape


class Run(NamedTuple):
    row: int
    tokens: int
    state: int
    is_new: bool
    mixed_row: int  # of the first replayed token
    replayed: int
    drafter: int  # the state beside which the drafts' inputs lie
    drafts: int  # its last tokens


RUN_FIELDS = len(Run._fields)
ROW, COUNT, STATE, IS_NEW, MIXED_ROW, REPLAYED, DRAFTER, DRAFTS = range(RUN_FIELDS)

STRIP_VECTORS = {"avx512-vnni": 4, "avx512": 4, "avx2": 2, "portable": 1}[ISA]
"""The columns of S do not depend on each other, so a run advances a strip of them that stays in the first cache."""

ROWS_AHEAD = 4
"""A head's part of one row lies too far from that of the next for the CPU to foresee it."""

number = types.int64


def mixed_floats(shape: RecurrentShape) -> int:
    """Of one head in one row."""
    return max(shape.key_size, shape.value_size) + LANES


def scratch_floats(shape: RecurrentShape) -> int:
    """For one thread: k @ S for a strip, the strip, and room for a replayed token's unwanted result."""
    return (2 + shape.key_size) * STRIP_VECTORS * LANES


@Kernel
def convolve(
    first: int,
    last: int,
    thread: int,
    runs: Ints,
    run_count: Longs,
    x: Floats,
    x_stride: int,
    histories: Floats,
    state_stride: int,
    draft_inputs: Floats,
    drafter_stride: int,
    weights: Floats,
    taps: int,
    key_heads: int,
    key_size: int,
    value_heads: int,
    value_size: int,
    decay: Floats,
    time_bias: Floats,
    mixed: Floats,
    head_stride: int,
    row_stride: int,
) -> None:
    channels, earlier = 2 * key_heads * key_size + value_heads * value_size, taps - 1
    rates_at = channels + value_heads * value_size
    width = rates_at + 2 * value_heads
    for unit in range(first, last):
        head, run = unit // run_count[0], at(runs, unit % run_count[0] * RUN_FIELDS)
        value_head, replayed = head - 2 * key_heads, run[REPLAYED]
        size = key_size if value_head < 0 else value_size
        channel = 2 * key_heads * key_size + value_head * size
        inputs, history = at(x, run[ROW] * x_stride + channel), at(histories, run[STATE] * state_stride + channel)
        kept, count = at(draft_inputs, run[DRAFTER] * drafter_stride + channel), replayed + run[COUNT]
        sources, rate = (
            (history, channels, earlier, kept, width, replayed, inputs, x_stride),
            rates_at + value_head - channel,
        )
        if run[IS_NEW]:
            for token in range(earlier):
                _fill_zeros(at(history, token * channels), size)
        for token in range(count):
            out, squares = at(mixed, head * head_stride + (run[MIXED_ROW] + token) * row_stride), splat(0)
            for i in range(0, size, LANES):
                prefetch(inputs, (token + ROWS_AHEAD) * x_stride + i)
                total = splat(0)
                for tap in range(taps):
                    source = _input(sources, token + tap)
                    total = fma(load(source, i), load(weights, tap * channels + channel + i), total)
                total = silu(total)
                squares = fma(total, total, squares)
                store(out, i, total)
            if value_head < 0:
                scale = splat(1 / math.sqrt((sum_lanes(squares) + 1e-6) * (key_size if head < key_heads else 1)))
                for i in range(0, size, LANES):
                    store(out, i, load(out, i) * scale)
            else:
                b = at(_input(sources, earlier + token), rate)
                time = b[value_heads] + time_bias[value_head]
                out[size] = math.exp(decay[value_head] * (time if time > 20 else math.log1p(math.exp(time))))
                out[size + 1] = 1 / (1 + math.exp(-b[0]))
        for token in range(earlier):
            _copy(_input(sources, count - run[DRAFTS] + token), at(history, token * channels), size)
        for token in range(run[DRAFTS]):
            source, target = at(inputs, (run[COUNT] - run[DRAFTS] + token) * x_stride), at(kept, token * width)
            _copy(source, target, size)
            if value_head >= 0:
                target[rate], target[rate + value_heads] = source[rate], source[rate + value_heads]


@helper
def _input(sources: Value, index: int) -> Floats:
    """Counted from the oldest of the history, on through the replayed drafts."""
    history, channels, earlier, kept, width, replayed, inputs, x_stride = sources
    if index >= earlier + replayed:
        return at(inputs, (index - earlier - replayed) * x_stride)
    return at(history, index * channels) if index < earlier else at(kept, (index - earlier) * width)


@helper
def _copy(source: Floats, target: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        store(target, i, load(source, i))


@helper
def _fill_zeros(target: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        store(target, i, splat(0))


def _strip_widths(e: Emitter, columns: Value) -> Iterator[range]:
    """The byte offsets of a strip's vectors, in a branch for each width that it may have."""
    for vectors in sorted({1, STRIP_VECTORS}):
        with e.b.if_then(e.b.icmp_signed("==", columns, I64(vectors * LANES))):
            yield range(0, vectors * VECTOR_BYTES, VECTOR_BYTES)


def _sum_rows(e: Emitter, rows: Value, targets: list[Value], terms: Callable[[Value], list[Value]]) -> None:
    """Stores in each target the sum of its pair's products over the rows, in order."""
    sums = [cgutils.alloca_once(e.b, FLOATS) for _ in targets]
    for total in sums:
        e.b.store(FLOATS(None), total)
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


@operation(types.none, number, number, MEMORY, number, MEMORY, number, *[MEMORY] * 7)
def _learn(
    e: Emitter,
    rows: Value,
    columns: Value,
    source: Value,
    source_stride: Value,
    target: Value,
    target_stride: Value,
    query: Value,
    key: Value,
    value: Value,
    gates: Value,
    next_key: Value,
    recalled: Value,
    out: Value,
) -> None:
    """Advances a strip by a token. The same pass recalls for the next token, with the very sums of `_recall`."""
    b = e.b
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


@Kernel
def recur(
    first: int,
    last: int,
    thread: int,
    runs: Ints,
    run_count: Longs,
    mixed: Floats,
    head_stride: int,
    row_stride: int,
    memories: Floats,
    state_stride: int,
    key_heads: int,
    key_size: int,
    value_size: int,
    key_head_of: Ints,
    gates: Floats,
    gates_stride: int,
    norm: Floats,
    eps: Floats,
    scratch: Floats,
    scratch_stride: int,
    out: Floats,
    out_stride: int,
) -> None:
    width = LANES if value_size % (STRIP_VECTORS * LANES) else STRIP_VECTORS * LANES
    recalled, cells = at(scratch, thread * scratch_stride), key_size * value_size
    for unit in range(first, last):
        head, run = unit // run_count[0], at(runs, unit % run_count[0] * RUN_FIELDS)
        row, count, memory = run[ROW], run[COUNT], at(memories, run[STATE] * state_stride + head * cells)
        replayed, unwanted = run[REPLAYED], at(recalled, (1 + key_size) * width)
        next_state = runs[(unit + 1) % run_count[0] * RUN_FIELDS + STATE]
        ahead = at(memories, next_state * state_stride + (unit + 1) // run_count[0] * cells)
        queries = at(mixed, key_head_of[head] * head_stride + run[MIXED_ROW] * row_stride)
        keys = at(queries, key_heads * head_stride)
        values = at(mixed, (2 * key_heads + head) * head_stride + run[MIXED_ROW] * row_stride)
        results = at(out, row * out_stride + head * value_size)
        if run[IS_NEW]:
            _fill_zeros(memory, cells)
        for column in range(0, value_size, width):
            strip = at(memory, column)
            _recall(key_size, width, strip, value_size, keys, recalled, at(ahead, column * key_size))
            source, source_stride = strip, value_size
            for token in range(-replayed, count):
                own, is_last, is_kept = (
                    (replayed + token) * row_stride,
                    token == count - 1,
                    token == count - run[DRAFTS] - 1,
                )
                target, stride = (strip, value_size) if is_kept else (at(recalled, width), width)
                _learn(
                    key_size,
                    width,
                    source,
                    source_stride,
                    target,
                    stride,
                    at(queries, own),
                    at(keys, own),
                    at(values, own + column),
                    at(values, own + value_size),
                    at(keys, own if is_last else own + row_stride),
                    recalled,
                    at(results, token * out_stride + column) if token >= 0 else unwanted,
                )
                source, source_stride = target, stride
        for token in range(count):
            result, gate = at(results, token * out_stride), at(gates, (row + token) * gates_stride + head * value_size)
            normalise(result, norm, value_size, eps[0], result)
            for i in range(0, value_size, LANES):
                prefetch(gate, ROWS_AHEAD * gates_stride + i)
                prefetch(result, ROWS_AHEAD * out_stride + i)
                store(result, i, load(result, i) * silu(load(gate, i)))
