"""Compares a matmul that has LoRA adapters with its reference, with its rows alone, and with the plain matmul."""

from dataclasses import replace

import numpy as np
import torch

from warmslot.kernels import ops
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.layouts import WeightType
from warmslot.kernels.low_rank import LowRank
from warmslot.kernels.ops import Buffer
from warmslot.kernels.reference.comparisons.backend import Backend, floats, random_weight, require_equal
from warmslot.kernels.reference.comparisons.operations import F16_TOLERANCE


def adapters(backend: Backend, kind: WeightType, columns: int, widths: tuple[int, int, int], longest: int) -> None:
    """The first matrix has both adapters, the second has none, and the third has one."""
    rng, x, plain = np.random.default_rng(0), Buffer(columns), Buffer(sum(widths))

    def low_rank(adapter: int, rank: int, matrix: int) -> LowRank:
        pair = floats(rng, rank, columns, deviation=columns**-0.5), floats(rng, widths[matrix], rank, deviation=0.3)
        return LowRank(adapter, rank, widths[matrix], lambda: pair, sum(widths[:matrix]))

    matmul = ops.Matmul(x, tuple(random_weight(rng, kind, rows, columns) for rows in widths), plain)
    parts = low_rank(0, 3, 0), low_rank(2, 8, 0), low_rank(2, 5, 2)
    op_list = [matmul, replace(matmul, out=(out := Buffer(plain.width)), adapters=parts)]
    mixes = (1.0, 0.0, 0.0), (), (0.5, 0.0, -1.0), (0.0, 1.0, 2.0)
    batch = [SequenceChunk([0] * n, 0, [0] * 8, adapters=mix) for n, mix in zip((1, 1, longest, 1), mixes, strict=True)]
    values = torch.tensor(floats(rng, rows := 3 + longest, columns)).bfloat16().float().numpy()  # no form rounds them
    with backend.references(op_list, EngineLimits(rows, 4, 512, 1)) as pair:
        pair.compare(batch, {x: values}, out, F16_TOLERANCE)
        together = pair.tested.read(out, rows)
        require_equal(together[1].tobytes(), pair.tested.read(plain, 2)[1].tobytes(), "the rows without adapters")
        for chunk, row in zip(batch[2:], (2, rows - 1), strict=True):
            pair.tested.write(x, values[[row]])
            pair.tested.run([chunk._replace(tokens=[0])])
            require_equal(pair.tested.read(out, 1).tobytes(), together[row].tobytes(), "a row alone and in a batch")
