"""Turns a tile's keys or values from a quantised page into the f16 rows that `attend_tile` reads.

Codes and scales are copied to shared memory as they are, a tile ahead, and unpacked there. 16-bit rows go straight to
their places. A thread always has the same eight channels, of one key in each round.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from warmslot.kernels.cuda.attention.tiles import HeadClass, row_copier
from warmslot.kernels.cuda.matmul.activations import bf16_to_f16
from warmslot.kernels.cuda.matmul.fragments import WARP_COPY_BYTES
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function, registers
from warmslot.kernels.kv_format import BLOCK_CHANNELS, KvType, code_bits, is_grouped, is_quantised
from warmslot.kernels.paging import PAGE_TOKENS

MOST_BATCH = 4  # the rounds whose loads are in flight together
_PLUS_1024, _NO_WORD = 0x64006400, np.uint32(0)
_FRACTION_BITS = 10


class Reader(NamedTuple):
    """One type's device functions, in order of use. A *view* is a tile's first key and the range of visible keys."""

    raw_bytes: int
    prefetch: Any  # (raw, pages, side, the tile's page and its group's two, first key)
    fetch: Any  # (rows, pages, side, page, view)
    unpack: Any  # (rows, raw, pages, side, view)


class _Shape(NamedTuple):
    """Says how a block's threads divide a tile's keys, or its values."""

    heads: HeadClass
    is_key: bool
    threads: int

    @property
    def round_keys(self) -> int:
        return self.threads // (self.heads.size // 8)

    @property
    def round_bytes(self) -> int:
        return self.round_keys * self.heads.row_bytes

    def placer(self) -> Any:
        chunks, row_bytes = self.heads.size // 8, self.heads.row_bytes

        @device_function
        def place(rows: Any) -> Any:
            """Returns the thread's first key, its first channel, and their address in shared memory."""
            thread = p.opaque(p.thread_index())
            key, column = (thread & 1023) // chunks, (thread & chunks - 1) * 8
            return key, column, rows + key * row_bytes + 2 * column

        return place

    def copier(self, count: int) -> Any:
        room, step = _room(count), 16 * self.threads

        @device_function
        def copy(address: Any, pages: Any, at: Any, count: Any) -> None:
            own = 8 * p.thread_index()
            for offset in range(0, room, step):
                if offset + step <= room or offset + WARP_COPY_BYTES * p.warp_index() < room:
                    first = own + offset // 2
                    p.copy_async(address + 2 * first, pages.layer_kv, at + first, first < count)

        return copy


def _room(count: int) -> int:
    """Rounds a count of bytes up to a whole number of copies by a warp."""
    return -(-count // WARP_COPY_BYTES) * WARP_COPY_BYTES


@device_function
def _skip(a: Any, b: Any, c: Any, d: Any, e: Any) -> None:
    pass


@device_function
def _head_at(pages: Any, side: Any, page: Any) -> Any:
    return page * pages.page_stride + side.start + p.block_index()[0] * side.head_stride


@device_function
def short_twice(address: Any) -> Any:
    word = p.shared_word(address & -4)
    return p.pick_bytes(word, word, 0x1010 + 0x1111 * (address & 2))


def _pair(low: float, high: float) -> int:
    return int(np.array([low, high], np.float16).view(np.uint32)[0])


def _level_reader(stride: int, bits: int, zero: int) -> Any:
    """Makes a function that turns pair i of eight codes into f16. A code that fits keeps its place in its byte."""
    starts, mask = [(2 * i * stride, (2 * i + 1) * stride) for i in range(4)], (1 << bits) - 1
    fits = all(start % 8 + bits <= _FRACTION_BITS for pair in starts for start in pair)
    places = [(a % 8 * fits, b % 8 * fits) for a, b in starts]
    choices = tuple((0x10 + 0x11 * (a // 8) | 0x1000 + 0x1100 * (b // 8)) & 0x7777 for a, b in starts)
    masks = tuple(mask << a | mask << 16 + b for a, b in places)
    factors = tuple(_pair(2.0**-a, 2.0**-b) for a, b in places)
    biases = tuple(_pair(-(1024 >> a) - zero, -(1024 >> b) - zero) for a, b in places)

    @device_function
    def levels(words: Any, i: Any) -> Any:
        both = np.int64(words[0]) | np.int64(words[1]) << 32
        if fits:
            fields = p.pick_bytes(words[0], words[1], choices[i])
        else:
            fields = p.pick_bytes(both >> 2 * i * stride, both >> (2 * i + 1) * stride, 0x5410)
        return p.fma_f16x2(p.and_or(fields, masks[i], _PLUS_1024), factors[i], biases[i])

    return levels


@cache
def _stream_reader(bits: int) -> Any:
    @device_function
    def read(address: Any) -> Any:
        """Reads the `bits` bytes at this address, which hold eight codes."""
        if bits == 8:
            return p.shared_2_words(address)
        if bits == 4:
            return p.shared_word(address), _NO_WORD
        aligned, choice = address & -4, 0x3210 + 0x1111 * (address & 3)
        first = p.shared_word(aligned)
        second = first if bits == 2 else p.shared_word(aligned + 4)
        third = p.shared_word(aligned + 8) if bits == 7 else second
        return p.pick_bytes(first, second, choice), p.pick_bytes(second, third, choice)

    return read


def _floats(kind: KvType, shape: _Shape) -> Reader:
    place, copy_rows = shape.placer(), row_copier(shape.heads, shape.threads)
    rounds = shape.heads.tile_keys // shape.round_keys
    round_bytes, batch = shape.round_bytes, min(rounds, MOST_BATCH)

    @device_function
    def fetch(rows: Any, pages: Any, side: Any, page: Any, view: Any) -> None:
        start, low, end = view
        at = _head_at(pages, side, page) + (start & PAGE_TOKENS - 1) * pages.head_size
        copy_rows(rows, pages, at, low - start, end - start)

    @device_function
    def convert(rows: Any, raw: Any, pages: Any, side: Any, view: Any) -> None:
        address, loaded = place(rows)[2], registers(batch, (_NO_WORD, _NO_WORD, _NO_WORD, _NO_WORD))
        for first in range(0, rounds, batch):
            for j in range(batch):
                loaded[j] = p.shared_4_words(address + (first + j) * round_bytes)
            for j in range(batch):
                a, b, c, d = loaded[j]
                words = bf16_to_f16(a), bf16_to_f16(b), bf16_to_f16(c), bf16_to_f16(d)
                p.share_4_words(address + (first + j) * round_bytes, words)

    return Reader(0, _skip, fetch, convert if kind == "bf16" else _skip)


def _blocks(kind: KvType, shape: _Shape) -> Reader:
    bits, tile_keys, round_keys, place = code_bits(kind), shape.heads.tile_keys, shape.round_keys, shape.placer()
    code_bytes = tile_keys * shape.heads.size * bits // 8
    scale_bytes = 2 * tile_keys * shape.heads.size // BLOCK_CHANNELS
    copy_codes, copy_scales, scales_at = shape.copier(code_bytes), shape.copier(scale_bytes), _room(code_bytes)
    levels, flip, rounds = _level_reader(8, bits, 1 << bits - 1), 0x80808080 * (bits == 8), tile_keys // round_keys
    round_bytes, batch = shape.round_bytes, min(rounds, MOST_BATCH)

    @device_function
    def prefetch(raw: Any, pages: Any, side: Any, listed: Any, start: Any) -> None:
        at, blocks, first = _head_at(pages, side, listed[0]), pages.head_size >> 5, start & PAGE_TOKENS - 1
        copy_codes(raw, pages, at + first * blocks * 2 * bits, tile_keys * blocks * 2 * bits)
        copy_scales(raw + scales_at, pages, at + side.scales_at + first * blocks, tile_keys * blocks)

    @device_function
    def unpack(rows: Any, raw: Any, pages: Any, side: Any, view: Any) -> None:
        """Gives a row that is not visible a scale of zero, whatever its page holds."""
        (key, channel, address), (start, low, end), blocks = place(rows), view, pages.head_size >> 5
        block, shift = key * blocks + (channel >> 5), (channel >> 2 & 4) * (bits == 4)
        codes_at, scale_at = raw + 4 * bits * block + (channel & 4 * bits - 8), raw + scales_at + 2 * block
        past_low, count = np.int32(start + key - low), np.uint32((end - low) * (channel < pages.head_size))
        codes, scales = registers(batch, (_NO_WORD, _NO_WORD)), registers(batch, _NO_WORD)
        words = registers(4, _NO_WORD)
        for first in range(0, rounds, batch):
            for j in range(batch):
                codes[j], scales[j] = p.shared_2_words(codes_at), short_twice(scale_at)
                codes_at, scale_at = codes_at + round_keys * 4 * bits * blocks, scale_at + round_keys * 2 * blocks
            for j in range(batch):
                is_seen = np.uint32(past_low + (first + j) * round_keys) < count
                scale = p.float_bits(p.choose(is_seen, p.bits_float(scales[j]), np.float32(0)))
                fields = np.uint32(codes[j][0] >> shift ^ flip), np.uint32(codes[j][1] >> shift ^ flip)
                for i in range(4):
                    words[i] = p.fma_f16x2(levels(fields, i), scale, 0)
                p.share_4_words(address + (first + j) * round_bytes, (words[0], words[1], words[2], words[3]))

    return Reader(scales_at + _room(scale_bytes), prefetch, _skip, unpack)


def _groups(kind: KvType, shape: _Shape) -> Reader:
    bits, tile_keys, round_keys, place = code_bits(kind), shape.heads.tile_keys, shape.round_keys, shape.placer()
    is_key, own_shorts, rounds = shape.is_key, 1 if shape.is_key else 2, tile_keys // round_keys
    code_bytes, vector_bytes = tile_keys * shape.heads.size * bits // 8, 2 * max(shape.heads.size, 2 * tile_keys)
    copy_codes, copy_vector = shape.copier(code_bytes), shape.copier(vector_bytes)
    vector_room = _room(vector_bytes)
    levels, read_codes, scales_at = _level_reader(bits, bits, 0), _stream_reader(bits), _room(code_bytes)
    round_bytes, batch = shape.round_bytes, min(rounds, MOST_BATCH)

    @device_function
    def prefetch(raw: Any, pages: Any, side: Any, listed: Any, start: Any) -> None:
        at, first = _head_at(pages, side, listed[2] if start & PAGE_TOKENS else listed[1]), start & PAGE_TOKENS - 1
        copy_codes(raw, pages, at + (first * pages.head_size * bits >> 4), tile_keys * pages.head_size * bits >> 4)
        copy_vector(raw + scales_at, pages, at + side.scales_at + first * own_shorts, tile_keys * own_shorts)
        for half in range(2):
            at = _head_at(pages, side, listed[1 + half]) + side.factors_at
            copy_vector(raw + scales_at + (1 + half) * vector_room, pages, at, side.head_stride - side.factors_at)

    @device_function
    def channel_factors(address: Any, live: Any) -> Any:
        (a, b, c, d), mask = p.shared_4_words(address), live * 0xFFFFFFFF
        return p.and_or(a, mask, 0), p.and_or(b, mask, 0), p.and_or(c, mask, 0), p.and_or(d, mask, 0)

    @device_function
    def unpack(rows: Any, raw: Any, pages: Any, side: Any, view: Any) -> None:
        """Masks no row, because a group is read only once it is complete."""
        (key, channel, address), in_page = place(rows), side.head_stride - side.factors_at
        live, vector = channel < pages.head_size, raw + scales_at + vector_room + 2 * channel
        if not is_key:
            vector = vector + (live & (channel >= in_page)) * (vector_room - 2 * in_page)
        factors = channel_factors(vector, live)
        lows = channel_factors(vector + vector_room, live) if is_key else factors
        codes_at, own_at = raw + (key * pages.head_size + channel >> 3) * bits, raw + scales_at + 2 * own_shorts * key
        codes, owns, words = registers(batch, (_NO_WORD, _NO_WORD)), registers(batch, _NO_WORD), registers(4, _NO_WORD)
        for first in range(0, rounds, batch):
            for j in range(batch):
                at = own_at + (first + j) * round_keys * 2 * own_shorts
                codes[j], owns[j] = read_codes(codes_at), short_twice(at) if is_key else p.shared_word(at)
                codes_at = codes_at + round_keys * (pages.head_size >> 3) * bits
            for j in range(batch):
                step, low = p.pick_bytes(owns[j], 0, 0x1010), p.pick_bytes(owns[j], 0, 0x3232)
                for i in range(4):
                    if is_key:
                        words[i] = p.fma_f16x2(p.fma_f16x2(levels(codes[j], i), factors[i], lows[i]), owns[j], 0)
                    else:
                        words[i] = p.fma_f16x2(p.fma_f16x2(levels(codes[j], i), step, low), factors[i], 0)
                p.share_4_words(address + (first + j) * round_bytes, (words[0], words[1], words[2], words[3]))

    return Reader(scales_at + 3 * vector_room, prefetch, _skip, unpack)


@cache
def reader(kind: KvType, heads: HeadClass, is_key: bool, threads: int) -> Reader:
    make = _groups if is_grouped(kind) else _blocks if is_quantised(kind) else _floats
    return make(kind, _Shape(heads, is_key, threads))
