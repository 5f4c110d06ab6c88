"""The KV pages, and how their rows get in and out. `kv_layout.py` says how they lie."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels import kv_codec
from warmslot.kernels.cpu.attention.kv_blobs import move_codes, move_floats, rotate_keys
from warmslot.kernels.cpu.attention.kv_layout import Side
from warmslot.kernels.cpu.runtime.kernel import Argument, Kernel
from warmslot.kernels.cpu.runtime.memory import reserve_bytes
from warmslot.kernels.interface import KvBlob
from warmslot.kernels.kv_format import is_grouped, is_quantised
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.paging import PAGE_TOKENS, require_rows

KEYS, VALUES = range(2)


class Pool:
    def __init__(self, kv: KvShape, pages: int) -> None:
        self.kv, self._shape = kv, (kv.layers, kv.kv_heads, kv.head_size)
        self.sides = [Side(kind, kv.head_size, index == KEYS) for index, kind in enumerate(kv.format.types)]
        self.head_stride, self.page_stride = sum(side.halves for side in self.sides), kv.page_bytes // 2
        # Huge pages speed deep steps by up to 4%, but in a virtual machine their first touch doubled a restore's time.
        memory = reserve_bytes(pages * kv.page_bytes, huge_pages=False)
        self._pages = memory.view(np.uint16).reshape(pages, self.page_stride)
        self._movers = [_mover(side) for side in self.sides]
        self._frequencies = np.zeros((kv.layers, kv.head_size // 2))
        self._pairs = np.zeros(kv.layers, np.int32)

    @property
    def kernels(self) -> list[Kernel]:
        """That it may call."""
        return [kernel for kernel, _ in self._movers] + [rotate_keys] * (self.kv.format.keys == "f16")

    def side(self, layer: int, side: int, page: int = 0) -> NDArray[np.uint16]:
        """From that of the first head on."""
        return self._pages[page, layer * self.kv.kv_heads * self.head_stride + side * self.sides[KEYS].halves :]

    def set_frequencies(self, layer: int, frequencies: NDArray[np.float32]) -> None:
        """Those by which the layer's keys turn."""
        self._frequencies[layer, : len(frequencies)], self._pairs[layer] = frequencies, len(frequencies)

    def copy_page(self, source: int, target: int) -> None:
        self._pages[target] = self._pages[source]

    def read_rows(
        self, page: int, offset: int, count: int, *, touch: Callable[[NDArray[np.uint8]], None] | None = None
    ) -> bytes:
        require_rows(offset, count)
        blob = bytes(count * self.kv.token_bytes)  # filled before anything else sees it, which spares a copy
        if touch:
            touch(np.frombuffer(blob, np.uint8))
        for index, side in enumerate(self.sides):
            if count == PAGE_TOKENS or not is_grouped(side.kind):
                self._move(page, index, np.frombuffer(blob, np.uint8), offset, count, into_page=False)
        return blob

    def write_rows(self, page: int, offset: int, blob: KvBlob, shift: int) -> None:
        if not self.kv.layers:
            return
        rows = np.frombuffer(blob, np.uint8).reshape(-1, self.kv.token_bytes)
        require_rows(offset, count := len(rows))
        if shift and self.kv.format.tail_tokens:
            raise ValueError(f"keys in {self.kv.format} cannot be shifted")
        if shift and count and self.kv.format.keys != "f16":
            frequencies = [own[:pairs] for own, pairs in zip(self._frequencies, self._pairs, strict=True)]
            rows, shift = np.frombuffer(kv_codec.shifted(self.kv, blob, frequencies, shift), np.uint8), 0
        for index in KEYS, VALUES:
            self._move(page, index, rows.reshape(-1), offset, count, into_page=True)
        if shift and count:
            turns = shift * self._frequencies
            angles = np.concatenate([np.cos(turns), np.sin(turns)], 1, dtype=np.float32)
            keys = self._pages[page], self.head_stride
            rotate_keys.bind(*keys, angles, self._pairs, *self._shape, offset, offset + count)()

    def _move(self, page: int, index: int, blob: NDArray[np.uint8], offset: int, count: int, into_page: bool) -> None:
        (kernel, extras), side, heads = self._movers[index], self.sides[index], self.kv.kv_heads
        rows = blob[index * heads * self.kv.row_bytes[KEYS] :], heads * sum(self.kv.row_bytes) // 2, side.row_halves
        inside = self.side(0, index, page), self.head_stride
        kernel.bind(*inside, *rows, *self._shape, side.is_key, offset, count, into_page, *extras)()


def _mover(side: Side) -> tuple[Kernel, tuple[Argument, ...]]:
    """And the arguments that are its own."""
    if not is_quantised(side.kind):
        return move_floats, ()
    matrix, flip = np.zeros(PAGE_TOKENS * side.head_size, np.float32), 0x80 * (side.kind == "q8_0")
    return move_codes, (side.bits, side.square, flip, side.code_places(), side.factor_places(), matrix)
