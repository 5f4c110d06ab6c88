"""The KV pages, and how their rows get in and out.

In a page, each layer's each KV head has its keys as (head_size, tokens), then its values as (tokens, head_size).
"""

import numpy as np
from numba import types
from numpy.typing import NDArray

from warmslot.kernels.cpu.emit import I64, LANES, SHORTS, Emitter, Value
from warmslot.kernels.cpu.memory import reserve_bytes
from warmslot.kernels.cpu.simd import MEMORY, at, helper, lanes_below, operation
from warmslot.kernels.cpu.stage import Floats, Halves, Ints, Kernel
from warmslot.kernels.interface import Image, KvShape
from warmslot.kernels.paging import PAGE_TOKENS

number = types.int64


@operation(types.none, MEMORY, MEMORY)
def _copy_lanes(e: Emitter, source: Value, target: Value) -> None:
    e.store(e.load(SHORTS, source), target)


@operation(types.none, MEMORY, number, MEMORY, number)
def _transpose_square(e: Emitter, source: Value, source_stride: Value, target: Value, target_stride: Value) -> None:
    """Three rounds of zips transpose the four quarters, within halves of a vector; then two quarters change places."""
    half = LANES // 2
    rows = [e.load(SHORTS, e.b.gep(source, [e.b.mul(source_stride, I64(r))])) for r in range(LANES)]
    zips = [[side + at + i // 2 + i % 2 * LANES for side in (0, half) for i in range(half)] for at in (0, half // 2)]
    for _ in range(3):
        rows = [e.shuffle(rows[r], rows[r + half // 2], order) for r in range(LANES) if r % half < 4 for order in zips]
    for r in range(LANES):
        columns = range(r // half * half, r // half * half + half)
        row = e.shuffle(rows[r % half], rows[half + r % half], [*columns, *(LANES + c for c in columns)])
        e.store(row, e.b.gep(target, [e.b.mul(target_stride, I64(r))]))


@helper
def _transpose(source: Halves, source_stride: int, rows: int, columns: int, target: Halves, target_stride: int) -> None:
    for r in range(0, rows, LANES):
        for c in range(0, columns, LANES):
            square, mirrored = at(source, r * source_stride + c), at(target, c * target_stride + r)
            if r + LANES <= rows and c + LANES <= columns:
                _transpose_square(square, source_stride, mirrored, target_stride)
                continue
            for i in range(min(LANES, rows - r)):
                for j in range(min(LANES, columns - c)):
                    mirrored[j * target_stride + i] = square[i * source_stride + j]


@Kernel
def _move_rows(
    page: Halves, image: Halves, layers: int, heads: int, head_size: int, offset: int, count: int, into_page: int
) -> None:
    stride = layers * 2 * heads * head_size
    for index in range(layers * heads):
        keys = at(page, index * 2 * PAGE_TOKENS * head_size + offset)
        values = at(page, ((index * 2 + 1) * PAGE_TOKENS + offset) * head_size)
        outside = at(image, (index + index // heads * heads) * head_size)
        if into_page:
            _transpose(outside, stride, count, head_size, keys, PAGE_TOKENS)
        else:
            _transpose(keys, PAGE_TOKENS, head_size, count, outside, stride)
        for token in range(count):
            inner, outer = at(values, token * head_size), at(outside, token * stride + heads * head_size)
            source, target = (outer, inner) if into_page else (inner, outer)
            for i in range(0, head_size, LANES):
                _copy_lanes(at(source, i), at(target, i))


@operation(types.none, MEMORY, MEMORY, types.float32, types.float32, number, number)
def _rotate_lanes(e: Emitter, low: Value, high: Value, cos: Value, sin: Value, first: Value, end: Value) -> None:
    b, cos, sin = e.b, e.splat(cos), e.splat(sin)
    chosen = b.and_(b.not_(lanes_below(e, first)), lanes_below(e, end))
    x, y = e.load_floats("f16", low), e.load_floats("f16", high)
    for pointer, lanes in (low, b.fsub(b.fmul(x, cos), b.fmul(y, sin))), (high, b.fadd(b.fmul(y, cos), b.fmul(x, sin))):
        e.store(b.select(chosen, e.to_halves(lanes), e.load(SHORTS, pointer)), pointer)


@Kernel
def _rotate_keys(
    page: Halves, angles: Floats, layer_pairs: Ints, layers: int, heads: int, head_size: int, first: int, end: int
) -> None:
    for index in range(layers * heads):
        pairs = layer_pairs[index // heads]
        for pair in range(pairs):
            cos = angles[index // heads * head_size + pair]
            sin = angles[index // heads * head_size + head_size // 2 + pair]
            for token in range(first - first % LANES, end, LANES):
                low = at(page, (index * 2 * head_size + pair) * PAGE_TOKENS + token)
                _rotate_lanes(low, at(low, pairs * PAGE_TOKENS), cos, sin, first - token, end - token)


class Pool:
    KERNELS = (_move_rows, _rotate_keys)

    def __init__(self, kv: KvShape, pages: int) -> None:
        self._kv, self._shape = kv, (kv.layers, kv.kv_heads, kv.head_size)
        # Huge pages speed deep steps by up to 4%, but in a virtual machine their first touch doubled a restore's time.
        memory = reserve_bytes(pages * kv.page_bytes, huge_pages=False)
        self.pages = memory.view(np.uint16).reshape(pages, kv.layers, 2 * kv.kv_heads * PAGE_TOKENS * kv.head_size)
        self._frequencies = np.zeros((kv.layers, kv.head_size // 2))
        self._pairs = np.zeros(kv.layers, np.int32)

    def set_frequencies(self, layer: int, frequencies: NDArray[np.float32]) -> None:
        """Those by which the layer's keys turn."""
        self._frequencies[layer, : len(frequencies)], self._pairs[layer] = frequencies, len(frequencies)

    def read_rows(self, page: int, offset: int, count: int) -> bytes:
        self._check(offset, count)
        image = bytes(count * self._kv.token_bytes)  # filled before anything else sees it, which spares a copy
        _move_rows.bind(self.pages[page], np.frombuffer(image, np.uint8), *self._shape, offset, count, False)()
        return image

    def write_rows(self, page: int, offset: int, image: Image, shift: int) -> None:
        if not self._kv.layers:
            return
        rows = np.frombuffer(image, np.uint8).reshape(-1, self._kv.token_bytes)
        self._check(offset, len(rows))
        _move_rows.bind(self.pages[page], rows, *self._shape, offset, len(rows), True)()
        if shift:
            turns = shift * self._frequencies
            angles = np.concatenate([np.cos(turns), np.sin(turns)], 1, dtype=np.float32)
            _rotate_keys.bind(self.pages[page], angles, self._pairs, *self._shape, offset, offset + len(rows))()

    @staticmethod
    def _check(offset: int, count: int) -> None:
        if not 0 <= offset <= offset + count <= PAGE_TOKENS:
            raise ValueError(f"{count} rows from row {offset} on do not lie in a page of {PAGE_TOKENS}")
