"""The order in which a matmul adds the sums of its steps, which depends on the number of columns alone.

A *step* is 256 columns, and its sum starts from zero. The steps are cut into eight *spans*. A span adds its steps one
after another, and the spans are added as a balanced tree. So 2, 4 or 8 ranks that each hold neighbouring spans can
give the bits of the whole matrix.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.layouts import SUPERBLOCK

STEP_COLUMNS = SUPERBLOCK
SPANS = 8
STACK_DEPTH = 4
"""The most sums that wait at once: those of a half, a quarter, a span, and the start of the next span."""


@cache
def merges_of(columns: int) -> NDArray[np.int64]:
    """Returns for each step how many sums it takes off a stack and adds to its own, before it puts that there."""
    steps = -(-columns // STEP_COLUMNS)

    def over_spans(first: int, end: int) -> list[int]:
        if end - first == 1:
            return [min(step, 1) for step in range(steps * end // SPANS - steps * first // SPANS)]
        left, right = over_spans(first, (first + end) // 2), over_spans((first + end) // 2, end)
        if left and right:
            right[-1] += 1
        return left + right

    return np.array(over_spans(0, SPANS), np.int64)
