"""KVarN: a block balances one head of one group from the tail, and writes the half of it that belongs in one page.

The group is copied to shared memory as f16, unless its heads are too wide for that on this GPU. In the terms of
`kv_codec.balance`, a thread has one row and one column of it: for keys a row is a channel and a column a token, and for
values the other way round.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from warmslot.kernels import kv_codec
from warmslot.kernels.cuda.attention.tiles import MASKED, Keys
from warmslot.kernels.cuda.kv_quant.pool import GROUPS, Pages, Side
from warmslot.kernels.cuda.kv_quant.tail_table import (
    FIRST_PACK,
    HALF,
    NO_GROUP,
    PACK_COUNT,
    PACK_FIELDS,
    PACKED_PAGE,
    SOURCES,
    Tail,
)
from warmslot.kernels.cuda.kv_quant.tiles import short_twice
from warmslot.kernels.cuda.matmul.activations import ONE, ZERO, bf16_to_f16, finite_f16
from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function, shared_start
from warmslot.kernels.cuda.runtime.kernel import kernel
from warmslot.kernels.kv_format import GROUP_TOKENS
from warmslot.kernels.paging import PAGE_TOKENS

MAX_THREADS = 512
_VECTOR_BYTES = 4 * MAX_THREADS
COLUMN_INVERSES, ROW_INVERSES, BIASES, GAINS, STEPS, LOWS, EXTREMES, TILE = range(0, 8 * _VECTOR_BYTES, _VECTOR_BYTES)
"""The offsets of the vectors and of the group in shared memory."""

_TOKEN_PADDING_BYTES = 4  # puts the tokens of one channel in different banks
_LEAST_DEVIATION, _MOST_DEVIATION = map(np.float32, kv_codec.DEVIATION_RANGE)
_LEAST_LOG, _MOST_LOG = (np.float32(bound / math.log(2)) for bound in kv_codec.LOG_FACTOR_RANGE)
_MIN_DEVIATION, _MIN_STEP = np.float32(kv_codec.MIN_DEVIATION), np.float32(kv_codec.MIN_STEP)
_ROUNDS = kv_codec.BALANCING_ROUNDS


class _Lines(NamedTuple):
    """Describes either the rows or the columns of a group."""

    number: Any
    stride: Any  # the bytes from one line to the next
    inverses: Any  # the address of the inverses of the lines' factors


class _Group(NamedTuple):
    """Locates a group's elements, which are addressed by their offsets in bytes."""

    shared: Any  # the start of shared memory
    is_copied: Any
    exact: Any  # the tail's memory, with the places of the group's two pages in it
    pages: Any
    page_bytes: Any
    is_bf16: Any


def launch_sizes(head_size: int) -> tuple[int, int, bool]:
    """Returns a block's threads and bytes of shared memory, and whether the group is copied there."""
    threads = next(count for count in (GROUP_TOKENS, 2 * GROUP_TOKENS, MAX_THREADS) if head_size <= count)
    with_group = TILE + GROUP_TOKENS * (2 * head_size + _TOKEN_PADDING_BYTES)
    is_copied = with_group <= device.shared_bytes_per_block()
    return threads, with_group if is_copied else TILE, is_copied


@device_function
def _load_page(tile: Any, exact: Any, at: Any, is_bf16: Any) -> None:
    chunks, first = exact.head_size >> 3, 0
    while first < PAGE_TOKENS * chunks:
        chunk, first = first + p.thread_index(), first + p.block_size()
        live = chunk < PAGE_TOKENS * chunks
        words = p.load_8_shorts(exact.layer_kv, at + 8 * chunk, live)
        address = tile + 16 * chunk + _TOKEN_PADDING_BYTES * p.quotient(chunk, chunks)
        for i in range(4):
            p.share_word(address + 4 * i, bf16_to_f16(words[i]) if is_bf16 else words[i], live)


@device_function
def _element(group: Any, offset: Any) -> Any:
    if group.is_copied:
        return p.unpack_f16(short_twice(group.shared + TILE + offset))[0]
    at = group.pages[0] + (offset >= group.page_bytes) * (group.pages[1] - group.pages[0] - (group.page_bytes >> 1))
    word = p.load_word(group.exact, at + (offset >> 1 & -2), True)
    first, second = p.unpack_f16(bf16_to_f16(word) if group.is_bf16 else word)
    return p.choose(offset & 2, second, first)


@device_function
def _own_line(lines: Any) -> Any:
    return (p.thread_index() < lines.number) * p.thread_index() * lines.stride


@device_function
def _deviation(group: Any, lines: Any, across: Any) -> Any:
    """Returns the deviation of the thread's line, scaled only by the lines across it. Sums centre on its start."""
    address, first, total, squares = _own_line(lines), 0, ZERO, ZERO
    origin = p.mul(_element(group, address), p.shared_float(across.inverses))
    while first < across.number and 32 * p.warp_index() < lines.number:
        inverses = p.shared_4_floats(across.inverses + 4 * first)
        for i in range(4):
            offset = p.fma(_element(group, address + i * across.stride), inverses[i], -origin)
            total, squares = total + offset, p.fma(offset, offset, squares)
        first, address = first + 4, address + 4 * across.stride
    count = np.float32(across.number)
    squares = p.maximum(p.fma(p.mul(total, p.reciprocal(count)), -total, squares), ZERO)
    return p.reciprocal(p.inverse_root(p.mul(squares, p.reciprocal(count - ONE))))


@device_function
def _share_extremes(address: Any, deviation: Any, lines: Any) -> None:
    """Stores a warp's largest deviation, and its smallest negated, in shared memory."""
    live = p.thread_index() < lines.number
    most, least = p.choose(live, deviation, MASKED), p.choose(live, -deviation, MASKED)
    for bit in range(5):
        most, least = p.maximum(most, p.shuffle_xor(most, 1 << bit)), p.maximum(least, p.shuffle_xor(least, 1 << bit))
    lane = p.thread_index() & 31
    p.share_float(address + 16 * p.warp_index() + 4 * lane, p.choose(lane, least, most), lane < 2)


@device_function
def _imbalance(extremes: Any) -> Any:
    a, b, c, d, warp = MASKED, MASKED, MASKED, MASKED, 0
    while 32 * warp < p.block_size():
        w, x, y, z = p.shared_4_floats(extremes + 16 * warp)
        a, b, c, d, warp = p.maximum(a, w), p.maximum(b, x), p.maximum(c, y), p.maximum(d, z), warp + 1
    return p.fma(a, p.reciprocal(p.maximum(-b, _MIN_DEVIATION)), p.mul(c, p.reciprocal(p.maximum(-d, _MIN_DEVIATION))))


@device_function
def _share_inverse(lines: Any, log: Any) -> None:
    p.share_float(lines.inverses + 4 * p.thread_index(), p.exp2(-log), True)
    p.sync_block()


@device_function
def _adjusted(log: Any, deviation: Any) -> Any:
    deviation = p.minimum(p.maximum(p.mul(deviation, p.exp2(-log)), _LEAST_DEVIATION), _MOST_DEVIATION)
    return p.minimum(p.maximum(log + p.log2(deviation), _LEAST_LOG), _MOST_LOG)


@device_function
def _balance(group: Any, rows: Any, columns: Any) -> Any:
    """Returns log2 of the factors of the thread's row and column. Two passes both run a round and score it."""
    row_log, column_log, best_row, best_column, least, rounds = ZERO, ZERO, ZERO, ZERO, -MASKED, p.opaque(0)
    shared = group.shared
    _share_inverse(columns, ZERO)
    while rounds <= _ROUNDS:
        of_row = _deviation(group, rows, columns)
        row_log = p.choose(rounds, _adjusted(row_log, of_row), ZERO)
        _share_inverse(rows, row_log)
        of_column = _deviation(group, columns, rows)
        _share_extremes(shared + EXTREMES, p.mul(of_column, p.exp2(-column_log)), columns)
        _share_extremes(shared + EXTREMES + 8, p.mul(of_row, p.exp2(-row_log)), rows)
        following = _adjusted(column_log, of_column)
        _share_inverse(columns, following)
        found = _imbalance(shared + EXTREMES)
        best_row = p.choose(found <= least, row_log, best_row)
        best_column = p.choose(found <= least, column_log, best_column)
        least, column_log, rounds = p.minimum(found, least), following, rounds + 1
    return best_row, best_column


@device_function
def _share_factors(group: Any, rows: Any, columns: Any, logs: Any, top: Any) -> None:
    """Stores the page's factors, padded with zeros, and those for a code: element * both inverses + bias."""
    _share_inverse(columns, logs[1])
    shared, address, column, low, high = group.shared, _own_line(rows), 0, -MASKED, MASKED
    while column < columns.number:
        value = _element(group, address + column * columns.stride)
        value = p.mul(value, p.shared_float(columns.inverses + 4 * column))
        low, high, column = p.minimum(low, value), p.maximum(high, value), column + 1
    step = p.maximum(p.mul(high - low, p.reciprocal(top)), p.mul(_MIN_STEP, p.exp2(logs[0])))
    own, is_row, inverse = shared + 4 * p.thread_index(), p.thread_index() < rows.number, p.reciprocal(step)
    p.share_float(own + ROW_INVERSES, inverse, True)
    p.share_float(own + BIASES, p.mul(-low, inverse), True)
    p.share_float(own + STEPS, p.choose(is_row, step, ZERO), True)
    p.share_float(own + LOWS, p.choose(is_row, low, ZERO), True)
    p.share_float(own + GAINS, p.choose(p.thread_index() < columns.number, p.exp2(logs[1]), ZERO), True)
    p.sync_block()


@device_function
def _code(group: Any, index: Any, head_size: Any, is_value: Any, top: Any) -> Any:
    """Returns the code of one element. `index` counts the group's elements token by token."""
    shared, token = group.shared, p.quotient(index, head_size)
    channel = index - token * head_size
    row, column = (token, channel) if is_value else (channel, token)
    value = _element(group, 2 * index + _TOKEN_PADDING_BYTES * group.is_copied * token)
    value = p.mul(value, p.shared_float(shared + COLUMN_INVERSES + 4 * column))
    level = p.fma(value, p.shared_float(shared + ROW_INVERSES + 4 * row), p.shared_float(shared + BIASES + 4 * row))
    return np.int64(p.minimum(p.maximum(p.nearest(level), ZERO), top))


@device_function
def _store_codes(group: Any, pages: Any, at: Any, side: Any, half: Any, is_value: Any, top: Any) -> None:
    """A thread makes eight codes at a time, which fill whole bytes."""
    octets, first = PAGE_TOKENS * pages.head_size >> 3, 0
    while first < octets:
        octet, first, codes = first + p.thread_index(), first + p.block_size(), 0
        live = octet < octets
        for i in range(8):
            code = _code(group, 8 * (half * octets + live * octet) + i, pages.head_size, is_value, top)
            codes = codes | code << i * side.bits
        byte = 0
        while byte < side.bits:
            p.store_byte(pages.layer_kv, at, octet * side.bits + byte, codes >> 8 * byte, live)
            byte += 1


@device_function
def _store_pairs(pages: Any, at: Any, count: Any, firsts: Any, seconds: Any, stride: Any) -> None:
    live = p.thread_index() < count
    own = live * p.thread_index() * stride
    word = finite_f16(p.shared_float(firsts + own), p.shared_float(seconds + own))
    p.store_2_shorts(pages.layer_kv, at + 2 * p.thread_index(), word, live)


@kernel(MAX_THREADS, lockstep=True)
def pack_groups(pages: Pages, keys: Side, values: Side, tail: Tail, exact: Keys, is_copied: int) -> None:
    """The grid is packs, heads, and the two sides."""
    p.follow_previous_kernel()
    (number, head, is_value), shared = p.block_index(), shared_start()
    side = values if is_value else keys
    if number >= p.load_int(tail.table, PACK_COUNT) or side.scheme != GROUPS:
        return
    pack, size = p.load_int(tail.table, FIRST_PACK) + number * PACK_FIELDS, pages.head_size
    at = p.load_int(tail.table, pack + PACKED_PAGE) * pages.page_stride + side.start + head * side.head_stride
    if p.load_int(tail.table, pack + SOURCES) == NO_GROUP:
        first = 0
        while first < side.head_stride:
            own, first = first + 2 * p.thread_index(), first + 2 * p.block_size()
            p.store_2_shorts(pages.layer_kv, at + own, 0, own < side.head_stride)
        return

    in_page = (is_value * pages.kv_heads + head) * PAGE_TOKENS * size
    token_bytes, half = 2 * size + _TOKEN_PADDING_BYTES * is_copied, p.load_int(tail.table, pack + HALF)
    first_page, second_page = p.load_int(tail.table, pack + SOURCES), p.load_int(tail.table, pack + SOURCES + 1)
    sources = first_page * exact.page_stride + in_page, second_page * exact.page_stride + in_page
    group = _Group(shared, is_copied, exact.layer_kv, sources, PAGE_TOKENS * token_bytes, tail.is_bf16)
    if is_copied:
        _load_page(shared + TILE, exact, sources[0], tail.is_bf16)
        _load_page(shared + TILE + group.page_bytes, exact, sources[1], tail.is_bf16)
    tokens, channels = (p.opaque(GROUP_TOKENS), token_bytes), (size, p.opaque(2))
    down, across = (tokens, channels) if is_value else (channels, tokens)
    rows = _Lines(down[0], down[1], shared + ROW_INVERSES)
    columns = _Lines(across[0], across[1], shared + COLUMN_INVERSES)
    top = np.float32((1 << side.bits) - 1)
    _share_factors(group, rows, columns, _balance(group, rows, columns), top)

    _store_codes(group, pages, at, side, half, is_value, top)
    own, factor_pairs = shared + 4 * PAGE_TOKENS * half, side.head_stride - side.factors_at >> 1
    if is_value:
        _store_pairs(pages, at + side.scales_at, PAGE_TOKENS, own + STEPS, own + LOWS, 4)
    else:
        _store_pairs(pages, at + side.scales_at, PAGE_TOKENS // 2, own + GAINS, own + GAINS + 4, 8)
    factors = shared + (GAINS + 8 * factor_pairs * half if is_value else LOWS if half else STEPS)
    _store_pairs(pages, at + side.factors_at, factor_pairs, factors, factors + 4, 8)
