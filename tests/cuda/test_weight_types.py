"""Every quantised type: its size on the device, its values, and its products in any batch."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch

from benchmarks.gpu_models import llama, random_weights
from tests.cuda.parts import CUDA
from warmslot.kernels.cuda.matmul import gemm, packing, unpacking
from warmslot.kernels.cuda.runner import device_bytes
from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.cuda.runtime.storage import Storage, stacks_of
from warmslot.kernels.interface import EngineLimits
from warmslot.kernels.layouts import LAYOUTS
from warmslot.kernels.reference.comparisons import operations
from warmslot.kernels.reference.comparisons.backend import random_weight
from warmslot.kernels.reference.weights import dequantise
from warmslot.kernels.weights import Weight
from warmslot.models.architecture import build_ops, kv_shape

LIMITS = EngineLimits(1, 1, 1, 1)


def on_device(*stack):
    storage = Storage(LIMITS, device.zeros, {})
    packed = storage.packed(stack)
    storage.upload(show_progress=False)
    return packed


def unpacked(weight):
    packed = on_device(weight)
    out = device.zeros(16 * len(packed.data), weight.columns, dtype=torch.float16)
    grid, where = (unpacking.warps_for(packed), len(packed.data)), {"codebook": packed.codebook, "out": out}
    device.Event().wait()  # a kernel may read its weights before the work ahead of it has ended
    unpacking.UNPACK[weight.type].launch(grid, weights=packed.data, blocks=packed.blocks, **where)
    return out[: weight.rows].float().cpu()


@pytest.mark.parametrize("kind", LAYOUTS)
def test_a_model_takes_at_most_3_percent_more_than_in_its_file(kind):
    """The vocabulary does not fill its last tile. A planner's count differs from f16's by the weights alone."""
    spec, sizes = llama(2, 2048, 5632, 16, 4, 128, 32_003), []

    def allocate(*shape, dtype):
        sizes.append((tensor := torch.empty(shape, dtype=dtype, device="meta")).nbytes)
        return tensor

    def held_and_planned(model):
        op_list, storage = build_ops(model), Storage(LIMITS, allocate, {})
        sizes.clear()
        for stack in stacks_of(op_list):
            storage.packed(stack)
        return sum(sizes), device_bytes(op_list, kv_shape(spec), LIMITS)

    model = random_weights(spec, kind)
    (held, planned), (plain_held, plain_planned) = map(held_and_planned, (model, random_weights(spec, "f16")))
    assert 1 <= held / sum(matrix.nbytes for matrix in model.matrices.values()) <= 1.03
    assert planned - held == plain_planned - plain_held


@pytest.mark.parametrize("kind", LAYOUTS)
def test_quick_every_weight_is_its_reference_within_the_rounding_to_f16(kind):
    """A scale, an offset and the weight are each rounded once. Only an offset makes the error depend on neighbours."""
    weight, layout = random_weight(np.random.default_rng(0), kind, 19, 512), LAYOUTS[kind]
    blocks, _ = weight.read_apart()
    weight = replace(weight, read=lambda: blocks, has_factors=False)
    expected = dequantise(weight)
    sizes = expected.abs()
    if layout.offsets:
        sizes = 3 * sizes.view(19, -1, layout.columns // layout.groups).amax(2, keepdim=True)
    errors = (unpacked(weight) - expected).abs().view(19, sizes.shape[1], -1)
    assert (errors <= 2**-10 * sizes.view(19, sizes.shape[1], -1) + 2**-24).all()


@pytest.mark.parametrize("kind", LAYOUTS)
def test_quick_matmul(kind):
    operations.matmul(CUDA, [(kind, 19)], max(96, LAYOUTS[kind].columns), [2])


@pytest.mark.parametrize("kind", gemm.TILES)
def test_all_tiles_but_the_widest_fit_the_shared_memory_of_the_smallest_gpu(kind):
    *others, widest = (tile._replace(buffers=2).shared_bytes(kind) for tile in gemm.TILES[kind])
    assert max(others) <= 64 << 10 and widest <= 99 << 10


@dataclass(frozen=True, eq=False)
class ReadInParts(Weight):
    reads: list = field(default_factory=list)
    grain = 24

    def read_rows(self, start, stop):
        self.reads.append((start, stop))
        return self.read()[start:stop]


@pytest.mark.parametrize("kind", ["q5_k", "nvfp4"])
def test_a_stack_that_is_read_in_parts_at_its_grain_is_packed_as_a_whole_one(kind, monkeypatch):
    first, second = (random_weight(np.random.default_rng(rows), kind, rows, 256) for rows in (32, 101))
    whole = on_device(first, second)
    monkeypatch.setattr(packing, "UPLOAD_BYTES", 35 * second.row_bytes)
    in_parts = on_device(first, second := ReadInParts(**vars(second)))
    assert second.reads == [(0, 48), (48, 96), (96, 101)]
    assert torch.equal(in_parts.data, whole.data) and whole.data[-1].any()
    assert not second.has_factors or torch.equal(in_parts.factors[32:].cpu(), torch.tensor(second.read_apart()[1]))
