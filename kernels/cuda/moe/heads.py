"""Multiplies each head of a row by a matrix of its own, as if the heads were experts that every row has chosen."""

import torch

from warmslot.kernels.cuda.matmul.gemm import Operands
from warmslot.kernels.cuda.matmul.packing import input_form
from warmslot.kernels.cuda.moe import expert_matmul
from warmslot.kernels.cuda.moe.expert_matmul import SMALL_TILE, Groups, most_tiles, tile_pairs_for
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.kernel import kernel
from warmslot.kernels.cuda.runtime.storage import Storage
from warmslot.kernels.ops import MatmulByHead


@kernel(32, lockstep=True)
def group_by_head(groups: Groups, rows: int) -> None:
    """A block has one head."""
    p.follow_previous_kernel()
    head, lane, first = p.block_index()[0], p.thread_index(), 0
    p.store_word(
        groups.counts,
        0,
        p.quotient(rows + groups.tile_pairs - 1, groups.tile_pairs) * groups.experts,
        (head == 0) & (lane == 0),
    )
    p.store_word(groups.counts, 1 + head, rows, lane == 0)
    while first < rows:
        row, first = first + lane, first + 32
        p.store_word(groups.members, head * groups.room + row, row * groups.experts + head, row < rows)
        tile = p.quotient(row, groups.tile_pairs) * groups.experts + head
        p.store_2_words(groups.tiles, 2 * tile, (head, row), (row < rows) & (row & groups.tile_pairs - 1 == 0))


class HeadProducts:
    """Holds the weights of one `MatmulByHead`, and leaves its products in the scratch of partials."""

    def __init__(self, op: MatmulByHead, storage: Storage) -> None:
        self._op, self._storage, self._packed = op, storage, storage.packed((op.weight,), op.heads)
        self._room, self.input_form = storage.most_rows(op.x), input_form(self._packed.type)
        pairs = self._room * op.heads
        words = {"head counts": 1 + op.heads, "head tiles": 2 * most_tiles(pairs, op.heads, SMALL_TILE)}
        for name, count in (words | {"head members": pairs, "partials": self._room * op.out.width}).items():
            storage.reserve(name, count)
        tiles = {tile_pairs_for(count, op.heads) for count in (op.heads, pairs)}
        self.kernels = [group_by_head, *(expert_matmul.KERNELS[self._packed.type, tile] for tile in tiles)]

    def launch(self, count: int, x: torch.Tensor) -> None:
        op, scratch = self._op, self._storage.scratch
        pairs, size = count * op.heads, op.out.width // op.heads
        tables = scratch["head counts"], scratch["head tiles"], scratch["head members"]
        groups = Groups(*tables, self._room, op.heads, tile_pairs_for(pairs, op.heads))
        group_by_head.launch((op.heads,), groups=groups, rows=count)
        operands = Operands.of(self._packed, size, x, op.x.width // op.heads, pairs, scratch["partials"], size)
        expert_matmul.multiply(self._packed, operands, groups, 1)
