"""Keeps the logits of a row's best clusters of tokens.

A GPU multiplies by a drafter's whole output matrix in about the time that routing would take, so it only masks.
"""

import numpy as np

from warmslot.kernels.cuda.matmul.activations import ONE, ZERO
from warmslot.kernels.cuda.rows import warp_sum
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.kernel import Floats, kernel
from warmslot.kernels.ops import UNCHOSEN_LOGIT

_UNCHOSEN = np.float32(UNCHOSEN_LOGIT)


@kernel(32, lockstep=True)
def keep_clusters(
    scores: Floats,
    scores_stride: int,
    clusters: int,
    used: float,
    products: Floats,
    tokens: Floats,
    size: int,
    out: Floats,
    stride: int,
) -> None:
    """A warp has one cluster of one row. It counts the better clusters, and then writes its own tokens' logits."""
    p.follow_previous_kernel()
    (row, cluster, _), lane = p.block_index(), p.thread_index()
    own, better, first = p.load_float(scores, row * scores_stride + cluster, True), ZERO, 0
    while first < clusters:
        other, first = first + lane, first + 32
        score = p.load_float(scores, row * scores_stride + other, other < clusters)
        better = better + p.choose((other < clusters) & ((score > own) | (score == own) & (other < cluster)), ONE, ZERO)
    is_chosen, first = warp_sum(better) < used, 0
    while first < size:
        at, first = cluster * size + first + lane, first + 32
        logit = p.choose(is_chosen, p.load_float(products, row * stride + at, True), _UNCHOSEN)
        p.store_float(out, row * stride + np.int64(p.load_float(tokens, at, True)), logit, True)
