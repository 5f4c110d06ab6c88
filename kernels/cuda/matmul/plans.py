"""Chooses how a matmul is launched for each size of batch, and launches it. No choice changes a bit of the product."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from warmslot.kernels.cuda.matmul.gemm import KERNELS, LARGE, MEDIUM, SMALL, TILES, WIDE, Operands, Tile
from warmslot.kernels.cuda.matmul.packing import Packed
from warmslot.kernels.cuda.runtime import device, switches
from warmslot.kernels.cuda.runtime.choices import Choices, tuned_or_first
from warmslot.kernels.cuda.runtime.kernel import Kernel
from warmslot.kernels.cuda.runtime.step_inputs import WIDE_ROWS
from warmslot.kernels.layouts import BLOCK
from warmslot.kernels.ranks.spans import BUSY_ROWS, MOST_GPU_SPANS, Spans, gpu_spans

MOST_PARTIAL_FLOATS = 512 * BUSY_ROWS
"""A batch whose partials would be larger has each block add several splits."""

FEW_TOKENS = 8, 32, 64
_TILE_COSTS = {MEDIUM: 2.0, LARGE: 1.25, WIDE: 1.0}
"""The estimated time of one product. A smaller tile unpacks and copies more for each."""

_PARTIAL_COLUMNS = 256
"""Writing a sum and reading it again is estimated to take as long as multiplying this many columns."""

_TOLERATED_COST = 1.05


class Plan(NamedTuple):
    tile: int  # its index in `TILES`
    has_all_buffers: int  # or else two, which leaves room for more blocks
    partials: int  # the number of splits, or fewer if a block adds several


def batch_size(tokens: int) -> int:
    """Rounds a batch up to the largest one that shares its plan."""
    return next((size for size in FEW_TOKENS if tokens <= size), -(-tokens // WIDE_ROWS) * WIDE_ROWS)


def batch_sizes(most_tokens: int) -> list[int]:
    most = batch_size(most_tokens)
    return [size for size in (*FEW_TOKENS, *range(WIDE_ROWS, most + 1, WIDE_ROWS)) if size <= most]


class Product:
    """Multiplies by some stacks of weights, whose rows lie side by side in the result."""

    def __init__(self, parts: Sequence[Packed], most_tokens: int, choices: Choices, spans: Spans = ()) -> None:
        self.parts, self.most_tokens, self._choices = parts, most_tokens, choices
        self._rows, self._blocks = sum(part.rows for part in parts), parts[0].blocks
        own = spans or gpu_spans(self._rows, self._blocks * BLOCK)
        self._split_blocks, self._splits = own[0] // BLOCK, len(own)
        self._fewest_partials = 2 if len(own) == MOST_GPU_SPANS else 1  # a block adds in order, and not as a tree
        self.name = f"matmul {'+'.join(f'{part.type}:{part.rows}' for part in parts)} x {self._blocks * BLOCK}"
        self.name += f" in {len(spans)} splits" * bool(spans)
        self._plans: dict[int, list[Plan]] = {}

    @property
    def partial_rows(self) -> int:
        """Returns the most rows that any plan fills, over all its partials."""
        if_split = min(self.most_tokens * self._splits, MOST_PARTIAL_FLOATS // self._rows)
        return max(self.most_tokens * self._fewest_partials, if_split)

    @property
    def kernels(self) -> set[Kernel]:
        tiles = {self.plan(size).tile for size in batch_sizes(self.most_tokens)}
        return {KERNELS[part.type, TILES[part.type][tile]] for part in self.parts for tile in tiles}

    def choice_name(self, tokens: int) -> str:
        return f"{self.name}, {batch_size(tokens)} tokens"

    def plan(self, tokens: int) -> Plan:
        return tuned_or_first(self._choices, self.choice_name(tokens), self.plans(tokens))

    def plans(self, tokens: int) -> list[Plan]:
        """Lists the plans that suit the batch and this GPU, beginning with the default."""
        if (size := batch_size(tokens)) not in self._plans:
            self._plans[size] = self._list_plans(size)
        return self._plans[size]

    def _list_plans(self, size: int) -> list[Plan]:
        may_split = size * self._rows * self._splits <= MOST_PARTIAL_FLOATS
        partials = list(dict.fromkeys([self._splits if may_split else self._fewest_partials, self._fewest_partials]))
        if switches.is_set(switches.PLAIN_TILES):
            return [Plan(SMALL, 0, partials[0])]
        tiles = {8: [SMALL], 32: [MEDIUM, SMALL], 64: [MEDIUM, LARGE]}.get(size, [WIDE, LARGE, MEDIUM])
        plans = [
            Plan(tile, whole, count) for tile in tiles if self._fits(tile) for whole in (1, 0) for count in partials
        ]
        return plans if size in FEW_TOKENS else sorted(plans, key=lambda plan: self.estimate(plan, size))

    def _fits(self, tile: int) -> bool:
        wanted = (TILES[part.type][tile]._replace(buffers=2).shared_bytes(part.type) for part in self.parts)
        return max(wanted) <= device.shared_bytes_per_block()

    def _block_range(self, plan: Plan) -> int:
        return min(self._blocks, self._split_blocks * self._splits // plan.partials)

    def estimate(self, plan: Plan, tokens: int) -> float:
        """Estimates the time of a batch that waits for arithmetic, in products. A wave of blocks counts whole."""
        columns = BLOCK * self._block_range(plan) + _PARTIAL_COLUMNS
        products = 0
        for part in self.parts:
            tile = TILES[part.type][plan.tile]
            token_blocks, row_blocks, _ = _grid(tile, part, tokens, plan)
            waves = -(-token_blocks * row_blocks * plan.partials // device.multiprocessors())
            products += waves * tile.tokens * tile.tiles * columns
        return products * _TILE_COSTS.get(plan.tile, 1.0)

    def multiply(self, part: Packed, x: torch.Tensor, tokens: int, out: torch.Tensor, out_stride: int) -> None:
        """Leaves one part's products in the plan's partials, which have `tokens` rows each."""
        plan = self.plan(tokens)
        tile = TILES[part.type][plan.tile]
        fitted = tile.fitted(part.type) if plan.has_all_buffers else tile._replace(buffers=2)
        KERNELS[part.type, tile].launch(
            _grid(tile, part, tokens, plan),
            shared_bytes=fitted.shared_bytes(part.type),
            weights=part.data,
            operands=Operands.of(part, part.rows, x, x.shape[1], tokens, out, out_stride),
            split=self._split_blocks,
            block_range=self._block_range(plan),
            partial_stride=tokens * out_stride,
            buffers=fitted.buffers,
        )


def _grid(tile: Tile, part: Packed, tokens: int, plan: Plan) -> tuple[int, int, int]:
    return -(-tokens // tile.tokens), -(-len(part.data) // tile.tiles), plan.partials


def step_sizes(products: Sequence[Product], choices: Choices) -> list[int]:
    """Returns the numbers of rows that cost little more for each than any smaller step does.

    It goes by the tuner's times if that has measured every size, and otherwise by whole waves of blocks.
    """
    if not products or switches.is_set(switches.PLAIN_TILES):
        return []
    sizes = range(WIDE_ROWS, products[0].most_tokens + 1, WIDE_ROWS)
    is_timed = all(each.choice_name(size) in choices for each in products for size in sizes)

    def cost(product: Product, size: int) -> float:
        return choices[product.choice_name(size)].seconds if is_timed else product.estimate(product.plan(size), size)

    for_a_row = [sum(cost(each, size) for each in products) / size for size in sizes]
    return [size for at, size in enumerate(sizes) if for_a_row[at] <= _TOLERATED_COST * min(for_a_row[: at + 1])]
