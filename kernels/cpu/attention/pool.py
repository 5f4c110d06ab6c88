"""The pool of KV pages, and copying their rows to and from blobs. `kv_layout.py` describes a page."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.cpu.attention.kv_blobs import Geometry, move_codes, move_floats, rotate_keys
from warmslot.kernels.cpu.attention.kv_layout import Side
from warmslot.kernels.cpu.runtime.kernel import Argument, Kernel
from warmslot.kernels.cpu.runtime.memory import reserve_bytes
from warmslot.kernels.interface import KvBlob
from warmslot.kernels.kv_codec import KEYS, VALUES, shifted
from warmslot.kernels.kv_format import is_grouped, is_quantised
from warmslot.kernels.kv_spec import KvGroup, KvShape
from warmslot.kernels.ops import Vector
from warmslot.kernels.paging import PAGE_TOKENS, require_rows


class LayerSide(NamedTuple):
    """One layer's keys or values in a pool."""

    layout: Side
    data: NDArray[np.uint16]  # (page, head, word)


class _Mover(NamedTuple):
    """The kernel that copies one side of a group between a page and a blob, with its fixed arguments."""

    kernel: Kernel
    data: NDArray[np.uint16]  # (page, head, word)
    blob_offset: int
    geometry: Geometry
    needs_whole_page: bool = False  # it reads as zeros unless all the page's tokens are read
    codes: tuple[Argument, ...] = ()  # the further arguments of `move_codes`


class Pool:
    def __init__(self, kv: KvShape, pages: int, frequencies: Sequence[Vector] = ()) -> None:
        """A pool can shift keys if it is given each layer's RoPE frequencies."""
        self.kv, self._frequencies = kv, frequencies
        # Huge pages speed deep steps by up to 4%, but in a virtual machine their first touch doubles a restore's time.
        memory = reserve_bytes(pages * kv.page_bytes, huge_pages=False)
        self._pages = memory.view(np.uint16).reshape(pages, kv.page_bytes // 2)
        self._heads = {}  # for each group: (page, head of any of its layers, word of the keys and then the values)
        for group in kv.groups:
            own = self._pages[:, PAGE_TOKENS * group.offset // 2 :][:, : group.page_bytes // 2]
            self._heads[group] = own.reshape(pages, group.layers * group.kv_heads, _head_words(group))
        self._movers = [
            [self._mover(group, side) for group in kv.groups if group.row_bytes[side]] for side in (KEYS, VALUES)
        ]

    @property
    def kernels(self) -> list[Kernel]:
        """The kernels that the pool may call."""
        rotates = bool(self._frequencies) and self.kv.format.keys == "f16"
        return [mover.kernel for movers in self._movers for mover in movers] + [rotate_keys] * rotates

    def side(self, layer: int, side: int) -> LayerSide:
        group = self.kv.group_of(layer)
        layout = Side(group.format.types[side], group.head_size, side == KEYS)
        heads = self._heads[group][:, (layer - group.first_layer) * group.kv_heads :]
        return LayerSide(layout, heads[..., side * PAGE_TOKENS * group.row_bytes[KEYS] // 2 :])

    def copy_page(self, source: int, target: int) -> None:
        self._pages[target] = self._pages[source]

    def read_rows(
        self, page: int, offset: int, count: int, *, touch: Callable[[NDArray[np.uint8]], None] | None = None
    ) -> bytes:
        require_rows(offset, count)
        blob = bytes(count * self.kv.token_bytes)  # filled before anything else sees it, which spares a copy
        if touch:
            touch(np.frombuffer(blob, np.uint8))
        self._move(page, np.frombuffer(blob, np.uint8), offset, count, into_page=False)
        return blob

    def write_rows(self, page: int, offset: int, blob: KvBlob, shift: int) -> None:
        if not self.kv.paged:
            return
        rows = np.frombuffer(blob, np.uint8).reshape(-1, self.kv.token_bytes)
        require_rows(offset, count := len(rows))
        if shift and self.kv.format.tail_tokens:
            raise ValueError(f"keys in {self.kv.format} cannot be shifted")
        if shift and count and self.kv.format.keys != "f16":
            rows, shift = np.frombuffer(shifted(self.kv, blob, self._frequencies, shift), np.uint8), 0
        self._move(page, rows.reshape(-1), offset, count, into_page=True)
        if shift and count:
            for group, keys in zip(self.kv.groups, self._movers[KEYS], strict=True):
                angles, pairs = self._angles(group, shift)
                rotate_keys.as_function(keys.data[page], angles, pairs, offset, offset + count, *keys.geometry)()

    def _mover(self, group: KvGroup, side: int) -> _Mover:
        (layout, data), offset = self.side(group.first_layer, side), side * group.kv_heads * group.row_bytes[KEYS]
        strides = _head_words(group), self.kv.token_bytes // 2, group.token_bytes // group.layers // 2
        geometry = Geometry(group.layers, group.kv_heads, group.head_size, layout.is_key, *strides, layout.row_words)
        if not is_quantised(layout.kind):
            return _Mover(move_floats, data, group.offset + offset, geometry)
        matrix, flip = np.zeros(PAGE_TOKENS * group.head_size, np.float32), 0x80 * (layout.kind == "q8_0")
        codes = layout.bits, layout.square, flip, layout.code_places(), layout.factor_places(), matrix
        return _Mover(move_codes, data, group.offset + offset, geometry, is_grouped(layout.kind), codes)

    def _move(self, page: int, blob: NDArray[np.uint8], offset: int, count: int, into_page: bool) -> None:
        for kernel, data, blob_offset, geometry, needs_whole_page, codes in chain(*self._movers):
            if into_page or count == PAGE_TOKENS or not needs_whole_page:
                kernel.as_function(data[page], blob[blob_offset:], offset, count, into_page, *geometry, *codes)()

    def _angles(self, group: KvGroup, shift: int) -> tuple[Vector, NDArray[np.int32]]:
        """Returns for each layer the cosines and sines of a shift, and how many of them it uses."""
        frequencies, pairs = np.zeros((group.layers, group.head_size // 2)), np.zeros(group.layers, np.int32)
        for layer, own in enumerate(self._frequencies[group.layer_slice]):
            frequencies[layer, : len(own)], pairs[layer] = own, len(own)
        return np.concatenate([np.cos(shift * frequencies), np.sin(shift * frequencies)], 1, dtype=np.float32), pairs


def _head_words(group: KvGroup) -> int:
    return PAGE_TOKENS * sum(group.row_bytes) // 2
