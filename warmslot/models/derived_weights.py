"""Makes weights from parts of others, without converting a block."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.weights import Weight


def with_rows(like: Weight, rows: int, read: Callable[[], NDArray[np.uint8]], columns: int = 0) -> Weight:
    """Returns a weight of the same type. `dataclasses.replace` would keep a `read_rows` that gives the old rows."""
    return Weight(
        like.type,
        rows,
        columns or like.columns,
        read,
        has_factors=like.has_factors,
        read_order=like.read_order,
        codebook=like.codebook,
    )


def half_of_columns(weight: Weight, half: int) -> Weight:
    """The middle of a row must be the end of a block."""
    return with_rows(weight, weight.rows, partial(_read_half, weight, half), weight.columns // 2)


def _read_half(weight: Weight, half: int) -> NDArray[np.uint8]:
    blocks, factors = np.hsplit(weight.read(), [weight.blocks_bytes])
    return np.concatenate([np.hsplit(blocks, 2)[half], factors], axis=1)
