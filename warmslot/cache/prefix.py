"""Compares token sequences."""

from collections.abc import Sequence


def common_prefix_length(a: Sequence[int], b: Sequence[int]) -> int:
    """Both must be of one type. It bisects on slices, which compare far faster than a Python loop."""
    equal, limit = 0, min(len(a), len(b))
    while equal < limit:
        middle = (equal + limit + 1) // 2
        if a[equal:middle] == b[equal:middle]:
            equal = middle
        else:
            limit = middle - 1
    return equal
