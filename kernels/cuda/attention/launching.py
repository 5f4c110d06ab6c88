"""Picks an attention kernel for a layer, and plans and makes its launches."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from warmslot.kernels.cuda.attention.paged import (
    ADJUSTED_CLASSES,
    KERNELS,
    Partials,
    Queries,
    block_queries,
    for_kind,
    merge_partials,
)
from warmslot.kernels.cuda.attention.tiles import (
    HEAD_CLASSES,
    LATENT_CLASS,
    HeadClass,
    Keys,
)
from warmslot.kernels.cuda.matmul.activations import (
    Target,
)
from warmslot.kernels.cuda.rows import threads_for
from warmslot.kernels.cuda.runtime import device, switches
from warmslot.kernels.cuda.runtime.kernel import Kernel
from warmslot.kernels.cuda.runtime.step_inputs import (
    DECODE,
    ITEM_QUERIES,
    PREFILL,
)

MOST_RESIDENT = 3  # the decode blocks whose registers fit on a multiprocessor


def head_class(head_size: int, is_adjusted: bool = False) -> HeadClass:
    """Attention is *adjusted* if it is sparse or has relative biases."""
    for heads in (classes := ADJUSTED_CLASSES if is_adjusted else HEAD_CLASSES):
        if head_size <= heads.size:
            return heads
    raise ValueError(f"the GPU kernels take heads of at most {classes[-1].size} values, not {head_size}")


def queries_of(qkv: torch.Tensor, heads: int, keys: Keys, reach: int) -> Queries:
    scale = math.log2(math.e) / math.sqrt(keys.head_size)
    return Queries(qkv, qkv.shape[1], heads // keys.kv_heads, scale, reach, heads)


class Plan(NamedTuple):
    """How attention is launched. No plan changes a bit of the result."""

    buffers: int  # the tiles that a block has room for
    resident: int  # the decode blocks for each multiprocessor, which share all items, so a graph serves any context


class AttentionKernel(NamedTuple):
    """One variant of the attention kernel, with what its launch needs."""

    kernel: Kernel
    heads: HeadClass
    kind: int
    more: Mapping[str, Any] | None = None  # the further arguments of a kernel for quantised KV, which has one buffer

    def plans(self) -> list[Plan]:
        """Lists the plans that suit this GPU. The first is the default, which prefers two blocks to two buffers."""
        if self.more is not None or self._fitting(2) < 1 or switches.is_set(switches.PLAIN_TILES):
            orders = [1]
        else:
            orders = [2, 1] if self.kind == PREFILL or self._fitting(2) > 1 else [1, 2]
        factors = (1, 2) if self.kind == DECODE else (1,)
        return [Plan(each, factor * min(self._fitting(each), MOST_RESIDENT)) for each in orders for factor in factors]

    def _shared_bytes(self, buffers: int) -> int:
        return self.kernel.shared_bytes + (buffers - 1) * self.heads.buffer_bytes

    def _fitting(self, buffers: int) -> int:
        return device.shared_bytes_per_block() // self._shared_bytes(buffers)

    def launch(self, plan: Plan, items: int, keys: Keys, **arguments: Any) -> None:
        resident = max(1, device.multiprocessors() * plan.resident // keys.kv_heads)
        workers = items if self.kind == PREFILL else min(items, resident)
        grid = keys.kv_heads, workers, ITEM_QUERIES[self.kind] // block_queries(self.heads, self.kind)
        arguments |= {"buffers": plan.buffers} if self.more is None else self.more
        self.kernel.launch(grid, 0, self._shared_bytes(plan.buffers), workers=workers, keys=keys, **arguments)


def f16_kernel(head_size: int, kind: int, is_adjusted: bool = False) -> AttentionKernel:
    heads = head_class(head_size, is_adjusted)
    return AttentionKernel(KERNELS[heads, kind, is_adjusted], for_kind(heads, kind), kind)


def latent_kernel(head_size: int, value_size: int, kind: int) -> AttentionKernel:
    heads = LATENT_CLASS
    if head_size > heads.size or value_size > heads.latent_size:
        raise ValueError(
            f"the GPU kernels take a latent of at most {heads.latent_size} values in a key of {heads.size}"
        )
    return AttentionKernel(KERNELS[heads, kind, False], for_kind(heads, kind), kind)


def merge(count: int, rows: torch.Tensor, partials: Partials, heads: int, keys: Keys, out: Target) -> None:
    sizes = {"heads": heads, "window": keys.window}
    merge_partials.launch(
        (count, heads), threads_for(partials.value_size), rows=rows, partials=partials, out=out, **sizes
    )
