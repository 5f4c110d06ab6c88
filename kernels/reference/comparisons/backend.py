"""The backend under comparison, its reference, and random inputs for both."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from warmslot.kernels import ops
from warmslot.kernels.interface import EngineLimits, ModelRunner, SequenceChunk
from warmslot.kernels.kv_codec import Floats
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.layouts import LAYOUTS, Layout, ScaleType, WeightType
from warmslot.kernels.ops import Buffer, Op
from warmslot.kernels.reference.runner import ReferenceRunner
from warmslot.kernels.reference.weights import FLOAT_DTYPES, as_floats
from warmslot.kernels.sampler_io import SamplerOutput
from warmslot.kernels.weights import Weight

Build = Callable[[Sequence[Op], KvShape, EngineLimits], ModelRunner]

_NO_KV = KvShape.uniform(1, 1, 16)
_WITH_FACTORS = ("q8_z", "nvfp4", "fp8")  # the types that usually have them


def floats(rng: np.random.Generator, *shape: int, mean: float = 0, deviation: float = 1) -> Floats:
    return np.float32(mean) + np.float32(deviation) * rng.standard_normal(shape, np.float32)


def random_weight(rng: np.random.Generator, kind: WeightType, rows: int, columns: int) -> Weight:
    """Returns a weight that keeps products near 1. Quantised types use every code, and scales of both signs."""
    codebook = None
    if layout := LAYOUTS.get(kind):
        data, codebook = _random_blocks(rng, layout, rows, columns), random_codebook(layout)
    else:
        data = torch.tensor(floats(rng, rows, columns) * columns**-0.5).to(FLOAT_DTYPES[kind]).view(torch.uint8).numpy()
    weight = Weight(kind, rows, columns, lambda: data.reshape(rows, -1), codebook=codebook)
    return with_factors(rng, weight) if kind in _WITH_FACTORS else weight


def random_codebook(layout: Layout) -> NDArray[np.uint8] | None:
    """Returns a stand-in for the type's codebook, which is the same at every call."""
    if not layout.codebook_shape:
        return None
    return np.random.default_rng(0).choice(np.flatnonzero(layout.table[:8]), layout.codebook_shape).astype(np.uint8)


def _random_blocks(rng: np.random.Generator, layout: Layout, rows: int, columns: int) -> NDArray[np.uint8]:
    blocks = rng.integers(256, size=(rows, columns // layout.columns, layout.block_bytes), dtype=np.uint8)
    levels, sub_scales = layout.levels, layout.sub_scales.values(blocks) if layout.sub_scales else np.ones(1)
    spread = levels.mean() if layout.sub_offsets else (levels[levels != 0] if layout.entries else levels).std()
    typical = layout.unit * spread * np.sqrt(np.square(sub_scales).mean())
    scales = floats(rng, *blocks.shape[:2], layout.scales.count) * np.float32(columns**-0.5 / typical)
    layout.scales.write(blocks, _stored_scales(layout.scale_type, scales))
    middles = levels.mean() * floats(rng, *scales.shape, mean=1, deviation=0.2)
    if layout.zero_points:
        layout.zero_points.write(blocks, middles.clip(0, levels.max()).astype(np.uint8))
    if layout.offsets:
        layout.offsets.write(blocks, _stored_scales("f16", scales * middles * (1 if layout.sub_offsets else -1)))
    return blocks


def _stored_scales(kind: ScaleType, scales: Floats) -> NDArray[np.unsignedinteger]:
    """Rounds scales to a type. Those of one byte lose their sign."""
    if kind == "e8m0":
        return (scales.view(np.uint32) >> 23).astype(np.uint8)
    if kind == "ue4m3":
        return ((np.abs(scales) / 256).astype(np.float16).view(np.uint16) + 0x40 >> 7).astype(np.uint8)
    return scales.astype(np.float16).view(np.uint16) if kind == "f16" else scales.view(np.uint32)


def with_factors(rng: np.random.Generator, weight: Weight) -> Weight:
    factors = rng.uniform(0.25, 1.25, (weight.rows, 1)).astype(np.float32)
    rows = np.concatenate([weight.read(), factors.view(np.uint8)], 1)
    return replace(weight, read=lambda: rows, has_factors=True)


def require_close(found: NDArray[np.floating], expected: NDArray[np.floating], tolerance: float) -> None:
    """Raises if any value is off or NaN."""
    if found.shape != expected.shape:
        raise AssertionError(f"the shape is {found.shape}, not {expected.shape}")
    wrong = np.argwhere(~(np.abs(found - expected) <= tolerance * (1 + np.abs(expected))))
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{len(wrong)} of {found.size} values are off, as at {at}: {found[at]}, not {expected[at]}"
        )


def require_equal(found: object, expected: object, what: str) -> None:
    if found != expected:
        raise AssertionError(f"{what} differ")


class RunnerPair(NamedTuple):
    tested: ModelRunner
    reference: ModelRunner

    def run(self, batch: Sequence[SequenceChunk], inputs: Mapping[Buffer, Floats]) -> list[list[SamplerOutput]]:
        for runner in self:
            for buffer, values in inputs.items():
                runner.write(buffer, values)
        return [runner.run(batch) for runner in self]

    def compare(
        self, batch: Sequence[SequenceChunk], inputs: Mapping[Buffer, Floats], out: Buffer, tolerance: float
    ) -> None:
        self.run(batch, inputs)
        rows = sum(len(chunk.draws) if out.sampled_only else len(chunk.tokens) for chunk in batch)
        require_close(self.tested.read(out, rows), self.reference.read(out, rows), tolerance)


class Backend(NamedTuple):
    build: Build
    device: Literal["cpu", "cuda"]

    @property
    def multiplies_f16(self) -> bool:
        """A GPU rounds both sides of a product to 16 bits. A CPU rounds only the input of quantised weights, to 8."""
        return self.device == "cuda"

    @contextmanager
    def references(self, op_list: Sequence[Op], limits: EngineLimits, kv: KvShape = _NO_KV) -> Iterator[RunnerPair]:
        reference = [_in_floats(op) for op in op_list] if self.multiplies_f16 else op_list
        with closing(self.build(op_list, kv, limits)) as tested:
            yield RunnerPair(tested, ReferenceRunner(reference, kv, has_short_sums=tested.has_short_sums))


def _in_floats(op: Op) -> Op:
    """Converts the weights to f32, so that the reference does not round the operation's input."""

    def widened(weight: Weight) -> Weight:
        floats = as_floats(weight)
        return replace(floats, read=cache(floats.read))

    if isinstance(op, ops.Experts) and not op.on_host:
        return replace(op, gate=op.gate and widened(op.gate), up=widened(op.up), down=widened(op.down))
    if isinstance(op, ops.ClusteredLogits | ops.MatmulByHead):
        return replace(op, weight=widened(op.weight))
    return replace(op, weights=tuple(map(widened, op.weights))) if isinstance(op, ops.Matmul) else op
