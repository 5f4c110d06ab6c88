"""Lays out pages of any format but plain f16, and converts them to and from blobs.

A layer holds each head's keys, then each head's values. A head's 64 rows are taken apart, so that all is aligned: first
the codes of every row, then the rows' own scales, then this page's part of a group's factors for its channels.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from warmslot.kernels import kv_codec
from warmslot.kernels.cuda.attention.pool import Part, Pool
from warmslot.kernels.cuda.runtime.kernel import Shorts
from warmslot.kernels.interface import KvBlob
from warmslot.kernels.kv_format import BLOCK_CHANNELS, KvType, code_bits, is_grouped, is_quantised
from warmslot.kernels.kv_spec import KvGroup
from warmslot.kernels.paging import PAGE_TOKENS

F16_ROWS, BF16_ROWS, BLOCKS, GROUPS = range(4)
"""The storage schemes of the KV types."""


def scheme_of(kind: KvType) -> int:
    return GROUPS if is_grouped(kind) else BLOCKS if is_quantised(kind) else BF16_ROWS if kind == "bf16" else F16_ROWS


class Pages(NamedTuple):
    """Locates one layer's KV. Here and in `Side`, offsets and sizes count 16-bit elements."""

    layer_kv: Shorts
    page_stride: int
    kv_heads: int
    head_size: int


class Side(NamedTuple):
    """The layout of either the keys or the values."""

    scheme: int
    bits: int
    start: int  # the offset of the first head within its layer
    head_stride: int
    scales_at: int  # the offset within a head, as is `factors_at`
    factors_at: int


def side_of(group: KvGroup, is_key: bool) -> Side:
    kind = group.format.keys if is_key else group.format.values
    head_stride = PAGE_TOKENS * group.row_bytes[not is_key] // 2
    scales_at = PAGE_TOKENS * group.head_size * code_bits(kind) // 16
    factors_at = scales_at + PAGE_TOKENS * (1 if is_key else 2) if is_grouped(kind) else head_stride
    start = 0 if is_key else group.kv_heads * PAGE_TOKENS * group.row_bytes[0] // 2
    return Side(scheme_of(kind), code_bits(kind), start, head_stride, scales_at, factors_at)


class QuantisedPool(Pool):
    def _shifted(self, blob: KvBlob, shift: int) -> torch.Tensor:
        if self.kv.format.tail_tokens:
            raise ValueError(f"keys in {self.kv.format} cannot be shifted")
        return self._to_device(kv_codec.shifted(self.kv, blob, self._frequencies, shift))

    def _group_parts(self, group: KvGroup, in_page: torch.Tensor, in_blob: torch.Tensor) -> Iterator[Part]:
        """Yields views as [token][layer][head][block][byte]."""
        if not group.has_values:
            yield from super()._group_parts(group, in_page, in_blob)
            return
        stored = in_page.view(torch.uint8).split([group.kv_heads * PAGE_TOKENS * size for size in group.row_bytes], -1)
        given = in_blob.split([group.kv_heads * size for size in group.row_bytes], -1)
        for side, heads, rows in zip((side_of(group, True), side_of(group, False)), stored, given, strict=True):
            sizes = (2 * np.diff([0, side.scales_at, side.factors_at, side.head_stride])).tolist()
            blocks = group.head_size // BLOCK_CHANNELS if side.scheme == BLOCKS else 1
            parts = list(heads.unflatten(-1, (group.kv_heads, -1)).split(sizes, -1))
            parts = [part.unflatten(-1, (PAGE_TOKENS, blocks, -1)) for part in parts if part.numel()]
            if side.scheme == BLOCKS:
                parts.reverse()  # in a blob, a block's scale comes first
            columns = rows.unflatten(-1, (group.kv_heads, blocks, -1)).split([part.shape[-1] for part in parts], -1)
            for part, own in zip(parts, columns, strict=True):
                yield Part(part.permute(2, 0, 1, 3, 4), own, side.scheme == GROUPS)
