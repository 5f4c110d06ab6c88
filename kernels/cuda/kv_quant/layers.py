"""The launches of a paged layer whose format is not plain f16."""

from collections.abc import Sequence
from typing import Any

import torch

from warmslot.kernels.cuda.attention import paged
from warmslot.kernels.cuda.attention.pool import NO_WINDOW
from warmslot.kernels.cuda.attention.tiles import Keys
from warmslot.kernels.cuda.kv_quant import attention as compact_attention
from warmslot.kernels.cuda.kv_quant.groups import pack_groups, threads_and_shared_bytes
from warmslot.kernels.cuda.kv_quant.pool import CompactPool
from warmslot.kernels.cuda.kv_quant.store import Spreading, spread_back, store_compact
from warmslot.kernels.cuda.kv_quant.tail_table import TailTable, most_packs
from warmslot.kernels.cuda.matmul.activations import Target
from warmslot.kernels.cuda.recurrent.states import PooledRing
from warmslot.kernels.cuda.rows import HEADS_PER_BLOCK
from warmslot.kernels.cuda.runtime.device import Allocate
from warmslot.kernels.cuda.runtime.step_inputs import NARROW, WIDE, Step
from warmslot.kernels.interface import EngineLimits, SequenceChunk


class CompactCache:
    def __init__(self, pool: CompactPool, tail: PooledRing, limits: EngineLimits, allocate: Allocate) -> None:
        self._pool, self._exact, self._kv, kv = pool, tail.pool, pool.kv, pool.kv
        if kv.head_size % 8:
            raise ValueError(f"on a GPU, a KV cache in {kv.format} needs a head size that 8 divides")
        self._table, self._spreading = TailTable(kv, limits, tail.ring, allocate), Spreading.of(kv.head_size)
        heads, tail_type = paged.head_class(kv.head_size), kv.format.tail_type if kv.format.tail_tokens else None
        self._variants = [
            compact_attention.variant(heads, kind, *kv.format.types, tail_type) for kind in (NARROW, WIDE)
        ]
        self.store_kernels = [store_compact] + [pack_groups] * kv.format.has_groups

    def load(self, batch: Sequence[SequenceChunk]) -> None:
        if self._kv.format.tail_tokens:
            self._table.load(batch)

    def tail_keys(self, layer: int, window: int = 0) -> Keys:
        if self._kv.format.tail_tokens:
            return self._exact.keys(layer, window)
        return Keys(None, 0, self._kv.kv_heads, self._kv.head_size, window or NO_WINDOW)

    def store(self, layer: int, step: Step, qkv: torch.Tensor, heads: int, rows: torch.Tensor) -> None:
        kv, (keys, values) = self._kv, self._pool.sides
        where: dict[str, Any] = {
            "pages": self._pool.pages(layer),
            "keys": keys,
            "values": values,
            "tail": self._table.tail,
        }
        where |= {"exact": self.tail_keys(layer)}
        grid = step.rows, -(-(heads + 2 * kv.kv_heads) // HEADS_PER_BLOCK)
        store_compact.launch(
            grid, qkv=qkv, stride=qkv.shape[1], heads=heads, spreading=self._spreading, rows=rows, **where
        )
        if kv.format.has_groups:
            packs = most_packs(step.rows, step.chunks)
            pack_groups.launch((packs, kv.kv_heads, 2), *threads_and_shared_bytes(kv.head_size), **where)

    def attender(self, layer: int, kind: int) -> paged.Attender:
        (key_side, value_side), pages = self._pool.sides, self._pool.pages(layer)
        more = {"pages": pages, "key_side": key_side, "value_side": value_side, "tail": self._table.tail}
        return paged.Attender(*self._variants[kind], kind, more)

    def spread_back(self, count: int, mixed: torch.Tensor, heads: int, out: Target) -> None:
        grid, size = (count, -(-heads // HEADS_PER_BLOCK)), self._kv.head_size
        spread_back.launch(grid, mixed=mixed, heads=heads, head_size=size, spreading=self._spreading, out=out)
