"""A backend's kernels against their twins, as named checks that raise if they fail. They need no test framework."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, get_args

from warmslot.kernels.reference.comparisons import decoder, operations
from warmslot.kernels.reference.comparisons.backend import Backend, Build
from warmslot.kernels.reference.comparisons.decoder import Shape
from warmslot.kernels.reference.comparisons.operations import Heads
from warmslot.kernels.weights import WeightType

Size = Literal["tiny", "quick", "full"]
"""`tiny` suits the simulator. `quick` launches every kernel that an exact server can, and `full` adds larger shapes."""

Comparison = tuple[str, Callable[[], None]]

_KINDS: tuple[WeightType, ...] = get_args(WeightType)
_MIXED_STEPS = (1, 63, 255, 300), (1, 1, 1, 1), (17, 1, 1, 211), (1, 2, 270, 1), (1, 1, 1, 1)
_LONG_STEPS = (2000, 1), (1500, 70), (40, 1), (1, 1)


def comparisons(build: Build, device: Literal["cpu", "cuda"], size: Size) -> Iterator[Comparison]:
    backend = Backend(build, device)
    for name, check, *arguments in _tiny() if size == "tiny" else _ordinary(is_full=size == "full"):
        yield name, partial(check, backend, *arguments)


def _tiny() -> Iterator[tuple]:
    yield "rms norm", operations.rms_norm, 96
    yield "gate", operations.gate, 96
    yield "rope angles", operations.rope_angles, 48
    yield "embedding, q8_0", operations.embed, "q8_0", 96
    for kind in "f16", "q4_0":
        yield f"matmul, {kind}", operations.matmul, [(kind, 19)], 96, [3]
    yield "attention", operations.attention, Heads(2, 1, 16, is_normed=True), [(3,), (1,)]
    yield "sampling", operations.sampling, 40
    yield "moving pages", operations.moving_pages, Heads(2, 1, 16)


def _ordinary(is_full: bool) -> Iterator[tuple]:
    for width in [96, 4096, 8224] if is_full else [4128]:
        yield f"rms norm of {width}", operations.rms_norm, width
        yield f"gate of {width}", operations.gate, width
    yield "rope angles", operations.rope_angles, 96
    yield "selecting sampled rows", operations.select_sampled, 1056
    for kind in _KINDS:
        yield f"embedding, {kind}", operations.embed, kind, 160
        for rows, columns in [(1, 32), (333, 1056), (2064, 4096)] if is_full else [(333, 1056)]:
            yield f"matmul, {kind}, {rows} x {columns}", operations.matmul, [(kind, rows)], columns, [1, 9, 70, 600]
    mixed = [("q8_0", 16), ("q8_0", 48), ("bf16", 16), ("q4_0", 40)]
    yield "matmul of mixed types, with a bias and a residual", operations.matmul, mixed, 544, [7, 70], True
    for heads in Heads(9, 3, 64), Heads(4, 2, 128, 300, True), Heads(2, 1, 256), *[Heads(7, 1, 80, 100)] * is_full:
        yield f"attention, {heads}", operations.attention, heads, _MIXED_STEPS
    if is_full:
        yield "attention over thousands of tokens", operations.attention, Heads(8, 2, 128), _LONG_STEPS
    for vocab_size in [259, 151_936] if is_full else [32_003]:
        yield f"sampling from {vocab_size} tokens", operations.sampling, vocab_size
    yield "moving pages", operations.moving_pages, Heads(4, 2, 80)
    yield "a whole decoder", decoder.matches_twin, Shape("f16", Heads(4, 2, 64, 50), 128, 320), 90
    for kind in ("bf16", "q8_0", "q4_0") if is_full else ("q4_0",):
        shape = Shape(kind, Heads(8, 2, 128), 1024, 1056)
        yield (
            f"exactness in any batch, {kind}",
            decoder.is_exact,
            shape,
            [600, 1, 1],
            [(1, 1), (7, 3), (33, 1), (300, 70)],
        )
    yield "steps in flight", decoder.passes_tokens_on, Shape("f16", Heads(4, 2, 64), 128, 320), 8
