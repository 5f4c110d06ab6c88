"""Makes weights from parts of others, without converting a block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.layouts import bytes_of
from warmslot.kernels.weights import Weight


def with_rows(like: Weight, rows: int, read: Callable[[], NDArray[np.uint8]]) -> Weight:
    """Returns a weight of the same type. `dataclasses.replace` would keep a `read_rows` that gives the old rows."""
    return Weight(
        like.type,
        rows,
        like.columns,
        read,
        has_factors=like.has_factors,
        read_order=like.read_order,
        codebook=like.codebook,
    )


@dataclass(frozen=True, eq=False)
class _Part(Weight):
    source: Weight
    runs: tuple[range, ...]  # of the source's rows
    taken: range  # the source's columns

    @property
    def grain(self) -> int:
        return self.source.grain

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        return _read_part(self.source, self.runs, self.taken, start, stop)


def part_of(weight: Weight, rows: Sequence[range] = (), columns: range | None = None, experts: int = 1) -> Weight:
    """Takes some runs of rows, some columns, or both. The columns must be whole blocks, and in no order of their own.

    If the weight stacks several `experts`, the rows must be one run of whole experts.
    """
    runs, columns = tuple(rows) or (range(weight.rows),), columns or range(weight.columns)
    count, read_order = sum(map(len, runs)), weight.read_order
    if read_order and experts > 1:
        each = weight.rows // experts
        read_order = partial(_read_orders, read_order, slice(runs[0].start // each, runs[0].stop // each))
    fields = weight.type, count, len(columns), partial(_read_part, weight, runs, columns, 0, count)
    others: dict[str, Any] = {"has_factors": weight.has_factors, "read_order": read_order, "codebook": weight.codebook}
    return _Part(*fields, weight, runs, columns, **others)


def _read_orders(read: Callable[[], NDArray[np.int32]], experts: slice) -> NDArray[np.int32]:
    return read()[experts].copy()


def _read_part(weight: Weight, runs: Sequence[range], columns: range, start: int, stop: int) -> NDArray[np.uint8]:
    parts, before = [], 0
    for run in runs:
        if own := run[max(0, start - before) : max(0, stop - before)]:
            first, end = own.start - own.start % weight.grain, min(own.stop + -own.stop % weight.grain, weight.rows)
            parts.append(weight.read_rows(first, end)[own.start - first : own.stop - first])
        before += len(run)
    rows = np.concatenate(parts)
    blocks = rows[:, bytes_of(weight.type, columns.start) : bytes_of(weight.type, columns.stop)]
    return np.concatenate([blocks, rows[:, weight.blocks_bytes :]], axis=1)
