"""Holds the KV pages on the device, and copies them within it and to and from the host."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from warmslot.kernels.cuda.attention.tiles import Keys
from warmslot.kernels.cuda.matmul.activations import saturated_f16
from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.cuda.runtime.downloads import queue_download
from warmslot.kernels.interface import KvBlob, QueuedBlob
from warmslot.kernels.kv_spec import KvGroup, KvShape
from warmslot.kernels.ops import Vector
from warmslot.kernels.paging import PAGE_TOKENS, require_rows

NO_WINDOW = 1 << 30


class Part(NamedTuple):
    """Two views of one shape, tokens first, of the same KV: in a page and in a blob."""

    in_page: torch.Tensor
    in_blob: torch.Tensor
    needs_whole_page: bool = False  # reads as zeros unless all the page's tokens are read


class Pool:
    """Holds pages of f16 KV, each laid out as [layer][key, value][head][token][channel]."""

    def __init__(self, kv: KvShape, pages: int, allocate: device.Allocate, frequencies: Sequence[Vector] = ()) -> None:
        """`frequencies` are the RoPE frequencies of each layer's keys, which only a KV shift needs."""
        self.kv, self._frequencies = kv, [each.astype(np.float64) for each in frequencies]
        self._pages = allocate(pages, kv.page_bytes // 2, dtype=torch.float16)
        self._written_at: dict[int, device.Event] = {}

    def keys(self, layer: int, window: int = 0) -> Keys:
        layer_kv = self._pages.view(-1)[self._layer(layer).storage_offset() :]
        return Keys(layer_kv, self._pages.stride(0), *self.kv.heads(layer), window or NO_WINDOW)

    def note_writes(self, pages: Iterable[int], end: device.Event) -> None:
        self._written_at.update(dict.fromkeys(pages, end))

    def copy_page(self, source: int, target: int) -> None:
        self._pages[target].copy_(self._pages[source])
        self.note_writes([target], device.Event())

    def read_rows(self, page: int, offset: int, count: int) -> bytes:
        """Waits only for the last write of this page, so that saving it does not leave the GPU idle."""
        require_rows(offset, count)
        if not count * self.kv.token_bytes:
            return b""
        if event := self._written_at.get(page):
            event.wait()
        with device.side_stream():
            blob = torch.zeros(count, self.kv.token_bytes, dtype=torch.uint8, device=device.DEVICE)
            for in_blob, in_page in self._copies_out(self._pages[page], offset, blob):
                in_blob.copy_(in_page)
            return device.read_on_side_stream(blob).tobytes()

    def queue_read(self, page: int, count: int) -> QueuedBlob:
        """Queues a copy of the page as it lies. Another thread puts that in the blob's order."""
        require_rows(0, count)
        wait = queue_download(self._pages[page], self._written_at.get(page), partial(self._as_blob, count))
        return QueuedBlob(count * self.kv.token_bytes, wait)

    def _as_blob(self, count: int, page: torch.Tensor) -> KvBlob:
        """Copies with numpy, which lets go of the GIL and, unlike torch, starts no threads."""
        blob = np.zeros(count * self.kv.token_bytes, np.uint8)
        for in_blob, in_page in self._copies_out(page, 0, torch.from_numpy(blob).view(count, self.kv.token_bytes)):
            np.copyto(in_blob.numpy(), in_page.numpy())
        return blob.data

    def _copies_out(self, page: torch.Tensor, offset: int, blob: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
        """Yields each part of a blob of zeros that is to be filled, with its source in the page."""
        for in_page, in_blob, needs_whole_page in self._parts(page, blob):
            if len(blob) == PAGE_TOKENS or not needs_whole_page:
                yield in_blob, in_page[offset : offset + len(blob)]

    def write_rows(self, page: int, offset: int, blob: KvBlob, shift: int) -> None:
        if not len(blob):
            return
        rows = self._shifted(blob, shift) if shift else self._to_device(blob)
        require_rows(offset, len(rows))
        for in_page, in_blob, _ in self._parts(self._pages[page], rows):
            in_page[offset : offset + len(rows)] = in_blob
        self.note_writes([page], device.Event())

    def gather(self, layer: int, pages: torch.Tensor, scratch: torch.Tensor) -> torch.Tensor:
        """Copies one layer of the pages into `scratch`, and returns it as [key, value][head][token][channel]."""
        source = self._layer(layer).unflatten(-1, (2, self.kv.heads(layer).kv_heads, PAGE_TOKENS, -1))
        source = source.permute(1, 2, 0, 3, 4).view(torch.int64)  # four channels at a time
        shape = *source.shape[:2], len(pages), *source.shape[3:]
        gathered = scratch.view(torch.int64)[: len(pages) * source[:, :, 0].numel()].view(shape)
        torch.gather(source, 2, pages.long()[:, None, None].expand(shape), out=gathered)
        return gathered.view(torch.float16).flatten(2, 3)

    def _layer(self, layer: int) -> torch.Tensor:
        group = self.kv.group_of(layer)
        return _columns(self._pages, group, PAGE_TOKENS)[:, layer - group.first_layer]

    def _to_device(self, blob: KvBlob) -> torch.Tensor:
        return device.to_device(np.frombuffer(blob, np.uint8).reshape(-1, self.kv.token_bytes))

    def _shifted(self, blob: KvBlob, shift: int) -> torch.Tensor:
        """Uploads the blob and rotates its keys, all neighbouring layers with equally many frequencies at once."""
        rows = self._to_device(blob)
        for group in self.kv.groups:
            layers, first = _by_head(_columns(rows, group), group), 0
            for pairs, alike in groupby(self._frequencies[group.first_layer :][: group.layers], len):
                turns = shift * np.array(list(alike))[:, None]
                keys, first = layers[:, first : first + len(turns), 0, :, : 2 * pairs], first + len(turns)
                cos, sin = device.to_device(np.array([np.cos(turns), np.sin(turns)], np.float32))
                low, high = keys.float().tensor_split(2, -1)
                keys[:] = saturated_f16(torch.cat([low * cos - high * sin, high * cos + low * sin], -1))
        return rows

    def _parts(self, page: torch.Tensor, blob: torch.Tensor) -> Iterator[Part]:
        for group in self.kv.groups:
            yield from self._group_parts(group, _columns(page, group, PAGE_TOKENS), _columns(blob, group))

    def _group_parts(self, group: KvGroup, in_page: torch.Tensor, in_blob: torch.Tensor) -> Iterator[Part]:
        in_page = in_page.unflatten(-1, (-1, group.kv_heads, PAGE_TOKENS, group.head_size))
        yield Part(in_page.permute(3, 0, 1, 2, 4), _by_head(in_blob, group))


def _columns(rows: torch.Tensor, group: KvGroup, tokens: int = 1) -> torch.Tensor:
    """Returns the group's part of each row as [layer][element], where a row holds this many tokens of all layers."""
    start, count = (tokens * size // rows.itemsize for size in (group.offset, group.token_bytes))
    return rows.narrow(-1, start, count).unflatten(-1, (group.layers, -1))


def _by_head(in_blob: torch.Tensor, group: KvGroup) -> torch.Tensor:
    return in_blob.view(torch.float16).unflatten(-1, (-1, group.kv_heads, group.head_size))
