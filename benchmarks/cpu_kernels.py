"""Times the CPU kernels one at a time, at real models' shapes, on random weights far larger than any cache."""

import argparse
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from benchmarks.bandwidth import add_threads_flag
from warmslot.kernels import ops
from warmslot.kernels.cpu.isa.choice import ISA
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_spec import KvShape, RecurrentShape
from warmslot.kernels.layouts import LAYOUTS, WeightType
from warmslot.kernels.reference.comparisons.backend import random_weight
from warmslot.kernels.weights import Weight

_PREFILL_ROWS, _BATCH_ROWS, _PASSES = 128, 4, 5
_HIDDEN, _NO_STATE = 2048, KvShape.uniform(1, 1, 16)
_DISTINCT_ROWS = 256
_rng = np.random.default_rng(0)


def _weight(kind: WeightType, rows: int, columns: int) -> Weight:
    some = random_weight(_rng, kind, _DISTINCT_ROWS, columns)
    return replace(some, rows=rows, read=lambda: np.tile(some.read(), (rows // _DISTINCT_ROWS, 1)))


def _seconds(op_list: Sequence[ops.Op], inputs: list[ops.Buffer], kv: KvShape, threads: int) -> Iterator[float]:
    """Returns the time of the best step: for one row, for a few sequences, and for a prefill."""
    limits = EngineLimits(_PREFILL_ROWS, _BATCH_ROWS, 256, 4, _BATCH_ROWS)
    with closing(CpuRunner(op_list, kv, limits, threads)) as cpu:
        for sequences, tokens in (1, 1), (_BATCH_ROWS, 1), (1, _PREFILL_ROWS):
            passes = []
            for _ in range(_PASSES if tokens > 1 else 4 * _PASSES):
                for buffer in inputs:
                    cpu.write(buffer, _rng.standard_normal((sequences * tokens, buffer.width), np.float32))
                clock = time.thread_time if threads == 1 else time.perf_counter
                began = clock()
                cpu.run([SequenceChunk([0] * tokens, 1, range(4), state=state) for state in range(sequences)])
                passes.append(clock() - began)
            yield min(passes)


def _report(name: str, step_bytes: float, row_products: float, seconds: Iterator[float]) -> None:
    one, few, many = seconds
    rates = step_bytes / one, _BATCH_ROWS * row_products / few, _PREFILL_ROWS * row_products / many
    print(f"| {name} | " + " | ".join(f"{rate / 1e9:.1f}" for rate in rates) + " |", flush=True)


def _matmul(kind: WeightType, threads: int) -> None:
    x, out = ops.Buffer(_HIDDEN), ops.Buffer(4096)
    weights = [_weight(kind, out.width, _HIDDEN) for _ in range(32)]
    seconds = _seconds([ops.Matmul(x, (weight,), out) for weight in weights], [x], _NO_STATE, threads)
    _report(kind, sum(weight.nbytes for weight in weights), len(weights) * out.width * _HIDDEN, seconds)


def _experts(kind: WeightType, threads: int) -> None:
    """Times the experts of Qwen3-30B-A3B."""
    count, used, width = 128, 8, 768
    x, scores, out = ops.Buffer(_HIDDEN), ops.Buffer(count), ops.Buffer(_HIDDEN)
    gate, up = (_weight(kind, count * width, _HIDDEN) for _ in range(2))
    op = ops.Experts(x, scores, used, gate, up, _weight(kind, count * _HIDDEN, width), out)
    seconds = _seconds([op], [x, scores], _NO_STATE, threads)
    _report(f"experts in {kind}", 3 * gate.nbytes * used / count, 3 * used * width * _HIDDEN, seconds)


def _delta_net(threads: int) -> None:
    """Times the delta net of Qwen3.5-27B. Its state is read and written, and each cell of it takes four products."""
    shape = RecurrentShape(48, 16, 128, 48, 128, 4)
    heads, width = shape.value_heads, shape.value_heads * shape.value_size
    x, out, ones = ops.Buffer(shape.channels + width + 2 * heads), ops.Buffer(width), np.ones(width, np.float32)
    taps, key_heads = np.ones((shape.taps, shape.channels), np.float32), tuple(head // 3 for head in range(heads))
    op_list = [
        ops.LinearAttention(x, layer, taps, -ones, ones, ones, 1e-6, key_heads, out) for layer in range(shape.layers)
    ]
    kv = KvShape.uniform(1, 1, 16, recurrent=shape)
    _report(
        "delta-net", kv.recurrent_bytes, 4 * shape.layers * width * shape.key_size, _seconds(op_list, [x], kv, threads)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_threads_flag(parser)
    parser.add_argument("kernels", nargs="*", default=[*LAYOUTS, "experts", "delta-net"], help="(default: all)")
    arguments = parser.parse_args()
    print(f"| {ISA.name} | 1 row, GB/s | {_BATCH_ROWS} rows, G products/s | {_PREFILL_ROWS} rows, G products/s |")
    print("|---|---|---|---|")
    for name in arguments.kernels:
        if name == "experts":
            _experts("q4_k", arguments.threads)
        elif name == "delta-net":
            _delta_net(arguments.threads)
        else:
            _matmul(name, arguments.threads)
