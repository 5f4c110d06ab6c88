"""Ranks on the CUDA backend, each in a process of its own, give the bits of one. Without GPUs they use gloo."""

from contextlib import closing

import numpy as np
import pytest
import torch

from benchmarks.gpu_models import as_hybrid, llama, random_weights, with_experts
from warmslot.kernels import ops
from warmslot.kernels.cuda.runtime.compiler import SIMULATED
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.sampler_io import SamplerInput, SamplerParams
from warmslot.loading.builder import load_runner
from warmslot.loading.offload import Offload
from warmslot.models.spec import MoeSpec
from warmslot.settings import Rank, Settings

pytestmark = pytest.mark.slow

LIMITS = EngineLimits(batch_tokens=4, sequences=1, context_tokens=64, pages=1, states=1)
DRAW = SamplerInput(SamplerParams(top_logprobs=8))

MODELS = {
    "sums": llama(1, 64, 1024, 8, 2, 64, 32),
    "gathers": llama(1, 128, 128, 4, 4, 16, 32),
    "experts": with_experts(llama(1, 256, 32, 8, 1, 16, 32), MoeSpec(9, 5, 32)),
    "hybrid": as_hybrid(llama(2, 64, 64, 2, 1, 32, 32), 2, 2, 4, 16),
    "layers": llama(3, 32, 32, 1, 1, 32, 32),
}


def results(weights, settings):
    """The second step takes the first one's token on the device, unless the runner is pipeline parallel."""
    with closing(load_runner(weights, LIMITS, settings)) as runner:
        runner.submit([SequenceChunk([3, 9, 4], 0, [0], DRAW)])
        outputs = runner.collect() if runner.is_pipeline_parallel else []
        runner.submit([SequenceChunk([outputs[0].token if outputs else ~0], 3, [0], DRAW)])
        while len(outputs) < 2:
            outputs += runner.collect()
        assert np.isfinite([output.logprob for output in outputs]).all()
        state = runner.read_state(0, 4) if Offload.of(weights, settings).device_kv.has_state else b""
        return outputs, runner.read_rows(0, 4), state, runner.numerics


@pytest.mark.parametrize(
    ("model", "count", "sums"),
    [("sums", 2, 2), ("gathers", 4, 0), ("experts", 8, 1), ("hybrid", 2, 0), ("layers", 3, 0)],
)
def test_ranks_equal_one_device(model, count, sums, monkeypatch):
    if SIMULATED:
        monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    elif torch.cuda.device_count() < count:
        pytest.skip(f"it needs {count} GPUs")
    weights, settings = random_weights(MODELS[model], "q8_0", is_shared=False), Settings.of(device="cuda")
    layers, gpus = range(len(weights.spec.layers)), [str(gpu) for gpu in reversed(range(count))]
    ranks = [Rank(layers, gpu, shard=shard, shards=count) for shard, gpu in enumerate(gpus)]
    if model == "layers":
        ranks = [Rank(layers[at : at + 1], gpu) for at, gpu in enumerate(gpus)]
    own_ops = Offload.of(weights, settings.updated(ranks=ranks[:1])).device_ops()
    assert sum(isinstance(op, ops.SumRanks) for op in own_ops) == sums
    assert results(weights, settings.updated(ranks=tuple(ranks))) == results(weights, settings)
