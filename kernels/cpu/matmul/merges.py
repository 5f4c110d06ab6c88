"""The order in which a matmul adds the sums of its steps.

A *step* is 256 columns, and its sum starts from zero. A span adds its steps one after another, and `ranks/spans.py`
says how the spans are added.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.layouts import SUPERBLOCK
from warmslot.kernels.ranks.spans import Spans

STEP_COLUMNS = SUPERBLOCK
STACK_DEPTH = 4
"""The most sums that wait at once: those of a half, a quarter, a span, and the start of the next span."""


@cache
def merges_of(spans: Spans) -> NDArray[np.int64]:
    """Returns for each step how many sums it takes off a stack and adds to its own, before it puts that there."""

    def over(own: Spans) -> list[int]:
        if len(own) == 1:
            return [min(step, 1) for step in range(-(-own[0] // STEP_COLUMNS))]
        left, right = over(own[: len(own) // 2]), over(own[len(own) // 2 :])
        if left and right:
            right[-1] += 1
        return left + right

    return np.array(over(spans), np.int64)
