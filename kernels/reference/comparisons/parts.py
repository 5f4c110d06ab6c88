"""Compares the operations on the equal parts of a row, such as heads and residual streams."""

from collections.abc import Sequence

import numpy as np

from warmslot.kernels import ops
from warmslot.kernels.layouts import WeightType
from warmslot.kernels.ops import Buffer
from warmslot.kernels.reference.comparisons.backend import Backend, floats, random_weight, require_close, require_equal
from warmslot.kernels.reference.comparisons.operations import F16_TOLERANCE, blank_batch, room_for

_LENGTHS = np.array([[0], [0.01], [1], [30]], np.float32)


def streams(backend: Backend, size: int) -> None:
    """Each operation reads the same rows of three parts, and has an output of its own."""
    rng, x, y, gates = np.random.default_rng(0), Buffer(3 * size), Buffer(3 * size), Buffer(7)
    one, two, ones, threes = Buffer(size), Buffer(2 * size), map(Buffer, [size] * 4), map(Buffer, [3 * size] * 4)
    picked = rng.permutation(x.width)[:size].astype(np.int32), rng.permutation(size).astype(np.int32)
    op_list = [
        ops.RmsNorm(x, floats(rng, x.width), 1e-5, next(threes), size),
        ops.CompareParts(x, y, Buffer(3)),
        ops.SigmoidGate(x, y, next(ones)),
        ops.SigmoidGate(one, gates, next(threes), residual=True, gate_start=4, gain=2),
        ops.TanhGates(two, two, next(ones)),
        ops.AttendToParts(x, range(1, 3), floats(rng, size), 1e-6, next(threes), size),
        ops.ClipLength(x, size, floats(rng, 2 * size), size // 2, 3.0, next(threes), 0, 0.3, 2),
        ops.PickColumns(x, picked[0], next(ones), picked[1]),
        ops.Activate(x, "relu2", next(ones)),
        ops.Activate(x, "silu", Buffer(size)),
    ]
    outs = [vars(op)["out"] for op in op_list]
    inputs = {each: floats(rng, 4, each.width) * _LENGTHS for each in (x, y, gates, one, two, *outs)}
    with backend.references(op_list, room_for(4)) as pair:
        pair.run(blank_batch(4), inputs)
        for out in outs:
            require_close(pair.tested.read(out, 4), pair.reference.read(out, 4), 1e-4)


def matmul_by_head(
    backend: Backend, kind: WeightType, heads: int, rows: int, columns: int, counts: Sequence[int]
) -> None:
    """Each head has further columns that take no part. The last row of each batch is the same."""
    rng, x, out = np.random.default_rng(0), Buffer(heads * (columns + 32)), Buffer(heads * rows)
    op, values = (
        ops.MatmulByHead(x, random_weight(rng, kind, out.width, columns), heads, out),
        floats(rng, max(counts), x.width),
    )
    last_rows, is_bf16 = set(), kind == "bf16"
    with backend.references([op], room_for(max(counts))) as pair:
        for count in counts:
            tolerance = (0.02 if is_bf16 else F16_TOLERANCE) if backend.multiplies_f16 else 1e-4
            pair.compare(blank_batch(count), {x: values[-count:]}, out, tolerance)
            last_rows.add(pair.tested.read(out, count)[-1].tobytes())
    require_equal(len(last_rows), 1, "a row's results in batches of several sizes")
