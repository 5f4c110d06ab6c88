"""Counts the collectives and bytes of a tensor-parallel step, and calculates its gain over one GPU. It runs nothing.

A step is taken to last as long as reading its weights or multiplying by them, whichever is longer, plus a fixed time
for each operation, plus its collectives. None of these overlap, and attention over the context is left out.
"""

from dataclasses import replace
from typing import NamedTuple

from benchmarks.gpu_models import as_hybrid, llama, random_weights
from warmslot.kernels import ops
from warmslot.kernels.layouts import WeightType
from warmslot.loading.parallel.shards import shard_of
from warmslot.models.architecture import build_ops
from warmslot.models.spec import LinearAttentionSpec, ModelSpec

MEMORY_SHARE, ARITHMETIC_SHARE = 0.8, 0.5  # of the data sheet's figures
OPERATION_S = 2e-6


class Machine(NamedTuple):
    name: str
    ranks: int
    memory_bytes_per_s: float
    products_per_s: float  # of 16-bit floats, summed in 32 bits
    collective_s: float
    link_bytes_per_s: float


def _as_in_gguf(spec: ModelSpec) -> ModelSpec:
    tiled = (
        replace(each, mixer=replace(each.mixer, is_tiled=True)) if isinstance(each.mixer, LinearAttentionSpec) else each
        for each in spec.layers
    )
    return replace(spec, layers=tuple(tiled))


CASES: list[tuple[str, ModelSpec, WeightType, Machine]] = [
    (
        "27B hybrid",
        _as_in_gguf(as_hybrid(llama(64, 5120, 17408, 24, 4, 256, 248320), 4, 16, 48, 128)),
        "q4_k",
        Machine("RTX 3090 on PCIe 4.0", 2, 936e9, 35.5e12, 25e-6, 12e9),
    ),
    (
        "70B",
        llama(80, 8192, 28672, 64, 8, 128, 128256),
        "q8_0",
        Machine("H100 on NVLink", 4, 3350e9, 495e12, 10e-6, 350e9),
    ),
]


def received_bytes(op: ops.Op) -> int:
    """Returns the bytes that a rank receives for each row."""
    if isinstance(op, ops.SumRanks | ops.GatherColumns):
        return 4 * op.x.width * (op.ranks - 1)
    return 4 * op.out.width if isinstance(op, ops.Broadcast) else 0


def step_s(op_list: list[ops.Op], machine: Machine, rows: int, sampled_rows: int) -> float:
    total = OPERATION_S * len(op_list)
    for op in op_list:
        count = sampled_rows if getattr(op, "out", None) and vars(op)["out"].sampled_only else rows
        if isinstance(op, ops.Matmul):
            reading_s = sum(each.nbytes for each in op.weights) / machine.memory_bytes_per_s / MEMORY_SHARE
            total += max(reading_s, count * op.x.width * op.out.width / machine.products_per_s / ARITHMETIC_SHARE)
        elif isinstance(op, ops.Collective):
            total += machine.collective_s + count * received_bytes(op) / machine.link_bytes_per_s
    return total


def main() -> None:
    print("| Model | GPUs | Collectives | Received for a row | 1 stream | 32 streams | 2,048 prompt tokens |")
    print("|---|---|---:|---:|---:|---:|---:|")
    for name, spec, kind, machine in CASES:
        whole = random_weights(spec, kind)
        alone, last_rank = build_ops(whole), build_ops(shard_of(whole, machine.ranks - 1, machine.ranks, True))
        counts = sum(isinstance(op, ops.Collective) for op in last_rank), sum(map(received_bytes, last_rank)) / 1e6
        times = [
            [step_s(each, machine, *rows) for each in (alone, last_rank)] for rows in ((1, 1), (32, 32), (2048, 1))
        ]
        gains = " | ".join(f"{one / split:.2f}x ({split * 1e3:.1f} ms)" for one, split in times)
        print(
            f"| {name}, {kind.upper()} | {machine.ranks} {machine.name} | {counts[0]} | {counts[1]:.1f} MB | {gains} |"
        )


if __name__ == "__main__":
    main()
