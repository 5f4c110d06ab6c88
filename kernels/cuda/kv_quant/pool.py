"""Pages of any format but plain f16: where their parts lie, and their blobs.

A layer holds each head's keys, then each head's values. A head's 64 rows are taken apart, so that all is aligned:
first the codes of every row, then the rows' own scales, then the rows' shares of a group's factors for its channels.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from warmslot.kernels import kv_codec
from warmslot.kernels.cuda.attention.pool import Pool
from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.cuda.runtime.kernel import Halves
from warmslot.kernels.interface import KvBlob
from warmslot.kernels.kv_format import BLOCK_CHANNELS, KvType, code_bits, is_grouped, is_quantised, row_bytes
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.paging import PAGE_TOKENS, require_rows

HALVES, BRAIN_FLOATS, BLOCKS, GROUPS = range(4)
"""Families of types."""


def family_of(kind: KvType) -> int:
    return GROUPS if is_grouped(kind) else BLOCKS if is_quantised(kind) else BRAIN_FLOATS if kind == "bf16" else HALVES


class Pages(NamedTuple):
    """Of one layer. Here and in `Side`, places and sizes count 16-bit elements."""

    layer_kv: Halves
    page_stride: int
    kv_heads: int
    head_size: int


class Side(NamedTuple):
    """The keys or the values."""

    family: int
    bits: int
    start: int  # of the first head, in its layer
    head_stride: int
    scales_at: int  # in a head
    shares_at: int


def side_of(kv: KvShape, is_key: bool) -> Side:
    kind = kv.format.keys if is_key else kv.format.values
    head_stride = PAGE_TOKENS * row_bytes(kind, kv.head_size, is_key) // 2
    scales_at = PAGE_TOKENS * kv.head_size * code_bits(kind) // 16
    shares_at = scales_at + PAGE_TOKENS * (1 if is_key else 2) if is_grouped(kind) else head_stride
    start = 0 if is_key else kv.kv_heads * PAGE_TOKENS * kv.row_bytes[0] // 2
    return Side(family_of(kind), code_bits(kind), start, head_stride, scales_at, shares_at)


class CompactPool(Pool):
    def __init__(self, kv: KvShape, pages: int, allocate: device.Allocate) -> None:
        super().__init__(kv, pages, allocate)
        self.sides = side_of(kv, True), side_of(kv, False)

    def pages(self, layer: int) -> Pages:
        return Pages(*self.keys(layer)[:-1])

    def read_rows(self, page: int, count: int, offset: int = 0) -> bytes:
        require_rows(offset, count)
        if not count * self.kv.token_bytes:
            return b""
        self._await_writes(page)
        with device.aside():
            blob = torch.zeros(count, self.kv.token_bytes, dtype=torch.uint8, device=device.DEVICE)
            for side, in_page, in_blob in self._parts(page, offset, blob):
                if side.family != GROUPS or count == PAGE_TOKENS:
                    in_blob.copy_(in_page)
            return device.read_aside(blob).tobytes()

    def write_rows(self, page: int, offset: int, blob: KvBlob, shift: int) -> None:
        if not len(blob):
            return
        if shift and self.kv.format.tail_tokens:
            raise ValueError(f"keys in {self.kv.format} cannot be shifted")
        if shift and self._frequencies.size:
            blob = kv_codec.shifted(self.kv, blob, list(self._frequencies), shift)
        rows = np.frombuffer(blob, np.uint8).reshape(-1, self.kv.token_bytes)
        require_rows(offset, len(rows))
        for _, in_page, in_blob in self._parts(page, offset, device.to_device(rows)):
            in_page.copy_(in_blob)
        self.note_writes([page], device.Moment())

    def _parts(self, page: int, offset: int, blob: torch.Tensor) -> Iterator[tuple[Side, torch.Tensor, torch.Tensor]]:
        """Views of the same bytes in the page and in the blob, as [token][layer][head][block][byte]."""
        kv, layers = self.kv, self._pages[page].view(torch.uint8)
        stored = layers.split([kv.kv_heads * PAGE_TOKENS * size for size in kv.row_bytes], -1)
        given = blob.view(len(blob), kv.layers, -1).split([kv.kv_heads * size for size in kv.row_bytes], -1)
        for side, heads, rows in zip(self.sides, stored, given, strict=True):
            sizes = (2 * np.diff([0, side.scales_at, side.shares_at, side.head_stride])).tolist()
            blocks = kv.head_size // BLOCK_CHANNELS if side.family == BLOCKS else 1
            parts = list(heads.unflatten(-1, (kv.kv_heads, -1)).split(sizes, -1))
            parts = [part.unflatten(-1, (PAGE_TOKENS, blocks, -1)) for part in parts if part.numel()]
            if side.family == BLOCKS:
                parts.reverse()  # a block's scale comes first
            columns = rows.unflatten(-1, (kv.kv_heads, blocks, -1)).split([part.shape[-1] for part in parts], -1)
            for part, in_blob in zip(parts, columns, strict=True):
                yield side, part.narrow(2, offset, len(blob)).permute(2, 0, 1, 3, 4), in_blob
