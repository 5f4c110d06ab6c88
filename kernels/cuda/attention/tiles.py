"""Copies one tile of keys and values to shared memory, and attends to it with a warp's 16 queries."""

from typing import Any, NamedTuple

import numpy as np

from warmslot.kernels.cuda.matmul.activations import ZERO, ZEROS, finite_f16, products
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function, registers
from warmslot.kernels.cuda.runtime.kernel import Shorts
from warmslot.kernels.paging import PAGE_TOKENS

ROW_PADDING_BYTES = 16  # puts the eight rows of a matrix in different banks
MASKED, NO_PEAK = np.float32(-np.inf), np.float32(-1e30)  # NO_PEAK - NO_PEAK must be 0, not NaN
NO_STATS = NO_PEAK, ZERO, NO_PEAK, ZERO
"""A lane's softmax statistics at the start: the peak score and the lane's part of the *mass*, which is the sum of the
weights, first for its upper query and then for its lower one."""


class HeadClass(NamedTuple):
    """A kernel's sizes. Heads are padded with zeros to `size`, and a block has `value_size` channels of each value."""

    size: int
    value_size: int
    tile_keys: int

    @property
    def buffer_bytes(self) -> int:
        return self.tile_keys * 2 * (self.size + self.value_size + ROW_PADDING_BYTES)

    @property
    def held_steps(self) -> int:
        """Counts the runs of 16 query channels that stay in registers. The rest are read again for each tile."""
        return (self.size if self.size <= 256 else 128) // 16


HEAD_CLASSES = HeadClass(64, 64, 64), HeadClass(128, 128, 64), HeadClass(256, 64, 32), HeadClass(512, 64, 32)


class Keys(NamedTuple):
    """Locates one layer's KV. Its part of a page holds each head's keys, then each head's values, as rows of f16."""

    layer_kv: Shorts
    page_stride: int
    kv_heads: int
    head_size: int
    window: int


@device_function
def quad_sum(value: Any) -> Any:
    value = value + p.shuffle_xor(value, 1)
    return value + p.shuffle_xor(value, 2)


@device_function
def _quad_maximum(value: Any) -> Any:
    value = p.maximum(value, p.shuffle_xor(value, 1))
    return p.maximum(value, p.shuffle_xor(value, 2))


@device_function
def query_word(query: Any, channel: Any) -> Any:
    """Reads the lane's two scaled values from eight channels of a query, as f16."""
    data, at, size, scale = query
    a, b = p.load_2_floats(data, at + channel, channel < size)
    return finite_f16(p.mul(a, scale), p.mul(b, scale))


@device_function
def _if_visible(score: Any, age: Any, window: Any) -> Any:
    return p.choose(np.uint32(age) < np.uint32(window), score, MASKED)  # a negative age wraps


@device_function
def sight(position: Any, least_end: Any, start: Any, window: Any) -> Any:
    """Returns how far a tile's first key lies before the last key that a query sees, and how many keys it sees."""
    to_last = np.int32(least_end - 1 - position)  # in 64 bits, registers spill
    ahead = np.int32(to_last * (to_last > 0))
    return np.int32(position - start + ahead), np.uint32(window + ahead)


@device_function
def _mask(scores: Any, count: Any, sights: Any) -> None:
    own, ((upper_age, upper_window), (lower_age, lower_window)) = 2 * (p.thread_index() & 3), sights
    for i in range(count):
        (a, b, c, d), upper, lower = scores[i], upper_age - own - 8 * i, lower_age - own - 8 * i
        scores[i] = (
            _if_visible(a, upper, upper_window),
            _if_visible(b, upper - 1, upper_window),
            _if_visible(c, lower, lower_window),
            _if_visible(d, lower - 1, lower_window),
        )


@device_function
def _weigh(scores: Any, count: Any, sums: Any, results: Any, stats: Any) -> Any:
    """Turns scores into weights relative to the new peaks, and scales what came before to match."""
    upper, upper_mass, lower, lower_mass = stats
    for i in range(count):
        a, b, c, d = scores[i]
        upper, lower = p.maximum(upper, p.maximum(a, b)), p.maximum(lower, p.maximum(c, d))
    upper, lower = _quad_maximum(upper), _quad_maximum(lower)
    upper_factor, lower_factor = p.exp2(stats[0] - upper), p.exp2(stats[2] - lower)
    for i in range(results):
        sums[i] = products(sums[i], (upper_factor, upper_factor, lower_factor, lower_factor))
    upper_mass, lower_mass = p.mul(upper_mass, upper_factor), p.mul(lower_mass, lower_factor)
    for i in range(count):
        a, b, c, d = scores[i]
        a, b, c, d = p.exp2(a - upper), p.exp2(b - upper), p.exp2(c - lower), p.exp2(d - lower)
        scores[i], upper_mass, lower_mass = (a, b, c, d), upper_mass + (a + b), lower_mass + (c + d)
    return upper, upper_mass, lower, lower_mass


def row_copier(size: int, tile_keys: int, threads: int) -> Any:
    chunks, row_bytes = size // 8, 2 * size + ROW_PADDING_BYTES
    round_keys = threads // chunks

    @device_function
    def copy_rows(address: Any, keys: Any, at: Any, columns: Any, low: Any, end: Any) -> None:
        """Only keys from `low` to `end` are read. The rest are zeros, whatever their page holds."""
        key, column = p.thread_index() // chunks, (p.thread_index() & chunks - 1) * 8
        at, address = at + key * keys.head_size + column, address + key * row_bytes + 2 * column
        past_low, count = np.int32(key - low), np.uint32((end - low) * (column < columns))
        for first in range(0, tile_keys, round_keys):
            p.copy_async(address + first * row_bytes, keys.layer_kv, at, np.uint32(past_low + first) < count)
            at = p.opaque(at + round_keys * keys.head_size)

    return copy_rows


def tile_functions(heads: HeadClass, threads: int) -> tuple[Any, Any]:
    size, value_size, tile_keys = heads
    key_bytes, value_bytes = 2 * size + ROW_PADDING_BYTES, 2 * value_size + ROW_PADDING_BYTES
    copy_keys, copy_values = row_copier(size, tile_keys, threads), row_copier(value_size, tile_keys, threads)
    score_count, results, held_steps = tile_keys // 8, value_size // 8, heads.held_steps

    @device_function
    def copy_tile(buffer: Any, keys: Any, page: Any, start: Any, low: Any, end: Any) -> None:
        head, _, part = p.block_index()
        at = page * keys.page_stride + (head * PAGE_TOKENS + (start & PAGE_TOKENS - 1)) * keys.head_size
        copy_keys(buffer, keys, at, keys.head_size, low - start, end - start)
        at += keys.kv_heads * PAGE_TOKENS * keys.head_size + part * value_size
        columns = keys.head_size - part * value_size
        copy_values(buffer + tile_keys * key_bytes, keys, at, columns, low - start, end - start)
        p.commit_copies()

    @device_function
    def add_scores(scores: Any, query: Any, rows: Any, step: Any) -> None:
        for i in range(0, score_count, 2):
            a, b, c, d = p.load_matrices(rows + 8 * i * key_bytes + 32 * step)
            scores[i], scores[i + 1] = p.mma_f16(query, (a, b), scores[i]), p.mma_f16(query, (c, d), scores[i + 1])

    @device_function
    def attend_tile(sums: Any, stats: Any, queries: Any, buffer: Any, needs_mask: Any, sights: Any, keys: Any) -> Any:
        """`sights` has the `sight` of each of the lane's two queries."""
        lane, scores, (held, (upper, lower)) = p.thread_index() & 31, registers(score_count, ZEROS), queries
        rows = buffer + ((lane >> 4) * 8 + (lane & 7)) * key_bytes + (lane & 8) * 2
        for step in range(held_steps):
            add_scores(scores, (held[4 * step], held[4 * step + 1], held[4 * step + 2], held[4 * step + 3]), rows, step)
        if 16 * held_steps < size:
            first = held_steps
            while 16 * first < keys.head_size:  # with a constant bound, it is unrolled and registers spill
                for i in range(2):
                    at = 16 * (first + i)
                    low = query_word(upper, at), query_word(lower, at)
                    query = low[0], low[1], query_word(upper, at + 8), query_word(lower, at + 8)
                    add_scores(scores, query, rows, first + i)
                first += 2
        if needs_mask:
            _mask(scores, score_count, sights)
        stats = _weigh(scores, score_count, sums, results, stats)

        rows = buffer + tile_keys * key_bytes + (lane & 15) * value_bytes + (lane & 16)
        for step in range(0, score_count, 2):
            (a, b, c, d), (e, f, g, h) = scores[step], scores[step + 1]
            weights = p.pack_f16(a, b), p.pack_f16(c, d), p.pack_f16(e, f), p.pack_f16(g, h)
            for i in range(0, results, 2):
                w, x, y, z = p.load_transposed(rows + 8 * step * value_bytes + 16 * i)
                sums[i], sums[i + 1] = p.mma_f16(weights, (w, x), sums[i]), p.mma_f16(weights, (y, z), sums[i + 1])
        return stats

    return copy_tile, attend_tile
