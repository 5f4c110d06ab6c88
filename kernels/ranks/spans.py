"""Cuts a long sum into *spans*, by its shape alone.

Each span's sum starts from zero, and the spans are added as a balanced tree. So ranks that each hold equally many
neighbouring spans compute a subtree each, and adding their results as a tree gives the bits of the whole sum.
"""

from itertools import pairwise

from warmslot.kernels.layouts import SUPERBLOCK

Spans = tuple[int, ...]
"""The number of columns in each span of a matmul. All but the last are multiples of 256."""

CPU_SPANS, MOST_GPU_SPANS, EXPERT_SPANS = 8, 4, 8

BUSY_ROWS = 32768
"""About this many rows times spans keep a large GPU's memory busy."""


def cpu_spans(columns: int) -> Spans:
    """Some spans of a narrow matrix are empty."""
    steps = -(-columns // SUPERBLOCK)
    cuts = (min(steps * span // CPU_SPANS * SUPERBLOCK, columns) for span in range(CPU_SPANS + 1))
    return tuple(end - first for first, end in pairwise(cuts))


def gpu_spans(rows: int, columns: int) -> Spans:
    """On a GPU a span is a split of split-K, and only a matrix with few rows has several."""
    wanted = min(max(BUSY_ROWS // rows, 1), MOST_GPU_SPANS)
    size = -(-columns // (wanted * SUPERBLOCK)) * SUPERBLOCK
    return tuple(min(size, columns - first) for first in range(0, columns, size))


def experts_of(rank: int, ranks: int, count: int) -> range:
    """Returns the experts in a rank's spans. Expert e lies in span e * EXPERT_SPANS // count."""
    return range(-(-count * rank // ranks), -(-count * (rank + 1) // ranks))
