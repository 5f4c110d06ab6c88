"""Copies one tile of keys and values to shared memory, and attends to it with 16 queries.

One warp has those queries, or a *group* of warps shares them. Each warp of a group then computes a part of the scores,
they exchange those through shared memory, and each weighs its own slice of the values. No product is computed twice.
"""

from typing import Any, NamedTuple

import numpy as np

from warmslot.kernels.cuda.matmul.activations import ZERO, ZEROS, products
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function, registers
from warmslot.kernels.cuda.runtime.kernel import Shorts
from warmslot.kernels.paging import PAGE_TOKENS

CHAIN_CHANNELS = 128  # the most of a query, and of a value, that a warp has the registers for
ROW_PADDING_BYTES = 16  # puts the eight rows of a matrix in different banks
MASKED, NO_PEAK = np.float32(-np.inf), np.float32(-1e30)  # NO_PEAK - NO_PEAK must be 0, not NaN
NO_STATS = NO_PEAK, ZERO, NO_PEAK, ZERO
"""A lane's softmax statistics at the start: the peak score and the lane's part of the *mass*, which is the sum of the
weights, first for its upper query and then for its lower one."""

FRAGMENT_BYTES = 32 * 16  # a warp's result of one mma


class HeadClass(NamedTuple):
    """A kernel's sizes. Heads are padded with zeros to `size`. Only `key_parts` has no bearing on the result's bits."""

    size: int
    tile_keys: int
    key_parts: int = 1  # the warps among which a tile's keys are divided, for each part of the channels
    latent_size: int = 0  # unless it is 0, a value is the end of its key, and is padded to this size

    @property
    def channel_parts(self) -> int:
        """A score is the sum, in order, of this many chains of mma."""
        return max(1, self.size // CHAIN_CHANNELS)

    @property
    def warps(self) -> int:
        """Counts the warps that share 16 queries."""
        return self.channel_parts * self.key_parts

    @property
    def query_size(self) -> int:
        return self.size // self.channel_parts

    @property
    def value_size(self) -> int:
        return (self.latent_size or self.size) // self.warps

    @property
    def row_bytes(self) -> int:
        return 2 * self.size + ROW_PADDING_BYTES

    @property
    def buffer_bytes(self) -> int:
        return self.tile_keys * (self.row_bytes + self.of_values.row_bytes)

    @property
    def of_values(self) -> "HeadClass":
        """The class that describes a tile's rows of values."""
        return HeadClass(self.latent_size or self.size, self.tile_keys)


HEAD_CLASSES = HeadClass(64, 64), HeadClass(128, 64), HeadClass(256, 32), HeadClass(512, 16)
LATENT_CLASS = HeadClass(576, 16, latent_size=512)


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
def _if_visible(score: Any, age: Any, window: Any) -> Any:
    return p.choose(np.uint32(age) < np.uint32(window), score, MASKED)  # a negative age wraps


@device_function
def sight(position: Any, least_end: Any, start: Any, window: Any, reach: Any) -> Any:
    """Returns how far a tile's first key lies before the last key that a query sees, and how many keys it sees."""
    to_last = np.int32(least_end - 1 - position)  # in 64 bits, registers spill
    to_last = np.int32(to_last - np.int32(to_last - np.int32(reach)) * (to_last > np.int32(reach)))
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


def row_copier(heads: HeadClass, threads: int) -> Any:
    chunks, row_bytes, tile_keys = heads.size // 8, heads.row_bytes, heads.tile_keys
    round_keys = threads // chunks

    @device_function
    def copy_rows(address: Any, keys: Any, at: Any, low: Any, end: Any) -> None:
        """Only keys from `low` to `end` are read. The rest are zeros, whatever their page holds."""
        key, column = p.thread_index() // chunks, (p.thread_index() & chunks - 1) * 8
        at, address = at + key * keys.head_size + column, address + key * row_bytes + 2 * column
        past_low, count = np.int32(key - low), np.uint32((end - low) * (column < keys.head_size))
        for first in range(0, tile_keys, round_keys):
            p.copy_async(address + first * row_bytes, keys.layer_kv, at, np.uint32(past_low + first) < count)
            at = p.opaque(at + round_keys * keys.head_size)

    return copy_rows


def _latent_copier(heads: HeadClass, threads: int) -> Any:
    """Is like `row_copier`, for rows of any size. Its function copies each key's channels from `first` on."""
    chunks, row_bytes, tile_keys = heads.size // 8, heads.row_bytes, heads.tile_keys

    @device_function
    def copy_rows(address: Any, keys: Any, at: Any, end: Any, first: Any) -> None:
        done = p.opaque(0)
        while done + p.warp_index() * 32 < tile_keys * chunks:
            index, done = done + p.thread_index(), done + threads
            key = p.quotient(index, chunks)
            column = (index - key * chunks) * 8
            is_there = (key < end) & (first + column < keys.head_size)
            p.copy_async(
                address + key * row_bytes + 2 * column,
                keys.layer_kv,
                at + key * keys.head_size + first + column,
                is_there,
            )

    return copy_rows


@device_function
def _unadjusted(scores: Any, place: Any) -> None: ...


def _scorer(heads: HeadClass) -> Any:
    """Makes the function that fills in the scores of a whole tile. A group exchanges them in the place of the keys."""
    row_bytes, warps, key_parts, channel_parts = heads.row_bytes, heads.warps, heads.key_parts, heads.channel_parts
    count, steps, query_bytes = heads.tile_keys // 8, heads.query_size // 16, 2 * heads.query_size
    own_count = count // key_parts

    @device_function
    def multiply(scores: Any, words: Any, first_row: Any) -> None:
        lane = p.thread_index() & 31
        rows = first_row + ((lane >> 4) * 8 + (lane & 7)) * row_bytes + (lane & 8) * 2
        for step in range(steps):
            query = words[4 * step], words[4 * step + 1], words[4 * step + 2], words[4 * step + 3]
            for i in range(0, own_count, 2):
                a, b, c, d = p.load_matrices(rows + 8 * i * row_bytes + 32 * step)
                scores[i] = p.mma_f16(query, (a, b), scores[i])
                if own_count > 1:
                    scores[i + 1] = p.mma_f16(query, (c, d), scores[i + 1])

    @device_function
    def multiply_together(scores: Any, words: Any, buffer: Any) -> None:
        part, first = p.warp_index() // key_parts % channel_parts, p.warp_index() % key_parts * own_count
        multiply(scores, words, buffer + 8 * first * row_bytes + part * query_bytes)
        shared = (
            buffer + p.warp_index() // warps * channel_parts * count * FRAGMENT_BYTES + 16 * (p.thread_index() & 31)
        )
        p.sync_block()
        for i in range(own_count):
            p.share_4_floats(shared + (part * count + first + i) * FRAGMENT_BYTES, scores[i])
        p.sync_block()
        for i in range(count):
            a, b, c, d = p.shared_4_floats(shared + i * FRAGMENT_BYTES)
            for other in range(1, channel_parts):
                w, x, y, z = p.shared_4_floats(shared + (other * count + i) * FRAGMENT_BYTES)
                a, b, c, d = a + w, b + x, c + y, d + z
            scores[i] = a, b, c, d

    return multiply if warps == 1 else multiply_together


def tile_functions(heads: HeadClass, threads: int, adjust: Any = None) -> tuple[Any, Any]:
    """If warps share their queries, all of a block's warps must attend to every tile, because they meet at barriers.

    `adjust` changes a tile's scores before their softmax, given the `place` that `attend_tile` is called with.
    """
    copy_rows, score, row_bytes, warps = (
        row_copier(heads, threads),
        _scorer(heads),
        heads.of_values.row_bytes,
        heads.warps,
    )
    score_count, results, values_at = heads.tile_keys // 8, heads.value_size // 8, heads.tile_keys * heads.row_bytes
    copy_keys, copy_values = (_latent_copier(each, threads) for each in (heads, heads.of_values))
    adjust = adjust or _unadjusted
    assert warps == 1 or threads // 32 // heads.key_parts * score_count * FRAGMENT_BYTES <= values_at

    @device_function
    def copy_tile(buffer: Any, keys: Any, page: Any, start: Any, low: Any, end: Any, value_size: Any) -> None:
        at = page * keys.page_stride + (p.block_index()[0] * PAGE_TOKENS + (start & PAGE_TOKENS - 1)) * keys.head_size
        copy_rows(buffer, keys, at, low - start, end - start)
        copy_rows(buffer + values_at, keys, at + keys.kv_heads * PAGE_TOKENS * keys.head_size, low - start, end - start)
        p.commit_copies()

    @device_function
    def copy_latent_tile(buffer: Any, keys: Any, page: Any, start: Any, low: Any, end: Any, value_size: Any) -> None:
        """The values get a copy of their own, since the warps exchange their scores in the place of the keys."""
        at = page * keys.page_stride + (start & PAGE_TOKENS - 1) * keys.head_size
        copy_keys(buffer, keys, at, end - start, 0)
        copy_values(buffer + values_at, keys, at, end - start, keys.head_size - value_size)
        p.commit_copies()

    @device_function
    def attend_tile(
        sums: Any, stats: Any, query_words: Any, buffer: Any, needs_mask: Any, sights: Any, place: Any
    ) -> Any:
        """`sights` has the `sight` of each of the lane's two queries."""
        lane, scores = p.thread_index() & 31, registers(score_count, ZEROS)
        score(scores, query_words, buffer)
        adjust(scores, place)
        if needs_mask:
            _mask(scores, score_count, sights)
        stats = _weigh(scores, score_count, sums, results, stats)

        rows = buffer + values_at + (lane & 15) * row_bytes + (lane & 16) + p.warp_index() % warps * 16 * results
        for step in range(0, score_count, 2):
            (a, b, c, d), (e, f, g, h) = scores[step], scores[step + 1]
            weights = p.pack_f16(a, b), p.pack_f16(c, d), p.pack_f16(e, f), p.pack_f16(g, h)
            for i in range(0, results, 2):
                w, x, y, z = p.load_transposed(rows + 8 * step * row_bytes + 16 * i)
                sums[i], sums[i + 1] = p.mma_f16(weights, (w, x), sums[i]), p.mma_f16(weights, (y, z), sums[i + 1])
        return stats

    return copy_latent_tile if heads.latent_size else copy_tile, attend_tile
