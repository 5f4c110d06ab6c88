"""Launches the kernels of a paged layer whose format is not plain f16."""

from collections.abc import Callable
from typing import Any

import torch

from warmslot.kernels.cuda.attention import launching
from warmslot.kernels.cuda.attention.pool import Pool
from warmslot.kernels.cuda.attention.tiles import Keys
from warmslot.kernels.cuda.kv_quant import attention as quantised_attention
from warmslot.kernels.cuda.kv_quant.groups import launch_sizes, pack_groups
from warmslot.kernels.cuda.kv_quant.pool import Pages, side_of
from warmslot.kernels.cuda.kv_quant.store import Hadamard, grid_of, store_quantised, undo_hadamard
from warmslot.kernels.cuda.kv_quant.tail_table import Tail, most_packs
from warmslot.kernels.cuda.matmul.activations import Target
from warmslot.kernels.cuda.runtime.step_inputs import Step


class QuantisedLayer:
    """Stores one layer's quantised KV, and selects the attention kernels that read it."""

    def __init__(self, pool: Pool, layer: int, tail: Tail, tail_pool: Pool) -> None:
        group, self._format = pool.kv.group_of(layer), pool.kv.format
        if group.head_size % 8:
            raise ValueError(f"on a GPU, a KV cache in {group.format} needs a head size that 8 divides")
        self._layer, self._tail, self._exact = layer, tail, tail_pool if tail.tokens else pool
        self._pages, self._sides = Pages(*pool.keys(layer)[:-1]), (side_of(group, True), side_of(group, False))
        self._hadamard = Hadamard.of(group.head_size)
        self.store_kernels = [store_quantised] + [pack_groups] * group.format.has_groups

    def tail_keys(self, window: int = 0) -> Keys:
        """Returns where the exact tail lies. If the format has none, kernels use only the sizes."""
        return self._exact.keys(self._layer, window)

    def storer(self, qkv: torch.Tensor, heads: int, kv_heads: int, rows: torch.Tensor) -> Callable[[Step, int], None]:
        """Returns what stores a step's rows after RoPE. With no `kv_heads` it only prepares the queries."""
        pages, (keys, values), exact = self._pages._replace(kv_heads=kv_heads), self._sides, self.tail_keys()
        where: dict[str, Any] = {"pages": pages, "keys": keys, "values": values, "tail": self._tail, "exact": exact}
        source: dict[str, Any] = {"qkv": qkv, "stride": qkv.shape[1], "heads": heads, "rows": rows}

        def store(step: Step, count: int) -> None:
            grid = grid_of(count, heads + 2 * kv_heads, pages.head_size)
            store_quantised.launch(grid, hadamard=self._hadamard, **source, **where)
            if self._format.has_groups and kv_heads:
                grid = most_packs(count, step.chunks), kv_heads, 2
                threads, shared_bytes, is_copied = launch_sizes(pages.head_size)
                pack_groups.launch(grid, threads, shared_bytes, is_copied=int(is_copied), **where)

        return store

    def attention_kernel(self, kind: int, is_adjusted: bool) -> launching.AttentionKernel:
        heads = launching.head_class(self._pages.head_size, is_adjusted)
        tail_type = self._format.tail_type if self._tail.tokens else None
        variant = quantised_attention.variant(heads, kind, *self._format.types, tail_type, is_adjusted)
        more = {"pages": self._pages, "key_side": self._sides[0], "value_side": self._sides[1], "tail": self._tail}
        return variant._replace(more=more)

    def undo_hadamard(self, count: int, attended: torch.Tensor, heads: int, out: Target) -> None:
        grid, size = grid_of(count, heads, self._pages.head_size), self._pages.head_size
        undo_hadamard.launch(grid, attended=attended, heads=heads, head_size=size, hadamard=self._hadamard, out=out)
