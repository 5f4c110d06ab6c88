"""The KV pages on the device, and moving them within it and to and from the host."""

from collections.abc import Iterable

import numpy as np
import torch

from warmslot.kernels.cuda.attention.tiles import Keys
from warmslot.kernels.cuda.matmul.activations import LARGEST_F16
from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.interface import KvBlob
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.ops import Vector
from warmslot.kernels.paging import PAGE_TOKENS, require_rows

NO_WINDOW = 1 << 30


class Pool:
    """Of f16 rows, as [layer][key, value][head][token][channel]."""

    def __init__(self, kv: KvShape, pages: int, allocate: device.Allocate) -> None:
        self.kv = kv
        self._pages = allocate(
            pages, kv.layers, kv.kv_heads * PAGE_TOKENS * sum(kv.row_bytes) // 2, dtype=torch.float16
        )
        self._written_at: dict[int, device.Moment] = {}
        self._frequencies = np.zeros((kv.layers, 0))  # of each layer's keys

    def keys(self, layer: int, window: int = 0) -> Keys:
        layer_kv = self._pages.view(-1)[layer * self._pages.stride(1) :]
        return Keys(layer_kv, self._pages.stride(0), self.kv.kv_heads, self.kv.head_size, window or NO_WINDOW)

    def note_frequencies(self, layer: int, frequencies: Vector) -> None:
        if not self._frequencies.size:
            self._frequencies = np.zeros((self.kv.layers, len(frequencies)))
        if len(frequencies) != self._frequencies.shape[1]:
            raise ValueError("on a GPU, every layer must rotate the same number of channels")
        self._frequencies[layer] = frequencies

    def note_writes(self, pages: Iterable[int], end: device.Moment) -> None:
        self._written_at.update(dict.fromkeys(pages, end))

    def copy_page(self, source: int, target: int) -> None:
        self._pages[target].copy_(self._pages[source])
        self.note_writes([target], device.Moment())

    def read_rows(self, page: int, count: int, offset: int = 0) -> bytes:
        self._await_writes(page)
        return device.read_aside(self._rows(page, offset, count)).tobytes()

    def write_rows(self, page: int, offset: int, blob: KvBlob, shift: int) -> None:
        if not self.kv.layers:
            return
        halves = np.frombuffer(blob, np.float16).reshape(-1, self.kv.layers, 2, self.kv.kv_heads, self.kv.head_size)
        rows, values = self._rows(page, offset, len(halves)), device.to_device(halves)
        if shift and self._frequencies.size:
            turns, keys = shift * self._frequencies[:, None], values[:, :, 0, :, : 2 * self._frequencies.shape[1]]
            cos, sin = device.to_device(np.array([np.cos(turns), np.sin(turns)], np.float32))
            low, high = keys.float().chunk(2, -1)
            turned = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
            keys[:] = turned.clamp(-float(LARGEST_F16), float(LARGEST_F16))
        rows.copy_(values)
        self.note_writes([page], device.Moment())

    def gather(self, layer: int, pages: torch.Tensor, scratch: torch.Tensor) -> torch.Tensor:
        """One layer of the pages in a row, as [key, value][head][token][channel]."""
        source = (
            self._by_head(self._pages[:, layer]).permute(1, 2, 0, 3, 4).view(torch.int64)
        )  # four channels at a time
        shape = 2, self.kv.kv_heads, len(pages), *source.shape[3:]
        gathered = scratch.view(torch.int64)[: len(pages) * source[:, :, 0].numel()].view(shape)
        torch.gather(source, 2, pages.long()[:, None, None].expand(shape), out=gathered)
        return gathered.view(torch.float16).flatten(2, 3)

    def _rows(self, page: int, offset: int, count: int) -> torch.Tensor:
        """In the order of a blob."""
        require_rows(offset, count)
        return self._by_head(self._pages[page]).narrow(3, offset, count).permute(3, 0, 1, 2, 4)

    def _by_head(self, layers: torch.Tensor) -> torch.Tensor:
        return layers.unflatten(-1, (2, self.kv.kv_heads, PAGE_TOKENS, self.kv.head_size))

    def _await_writes(self, page: int) -> None:
        """Only those of this page, so that evicting one does not leave the GPU idle."""
        if moment := self._written_at.get(page):
            moment.wait()
