from contextlib import closing

import numpy as np
import pytest

from tests.tiny_models import WITH_NEW_STATE, write_tiny_model
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.interface import EngineLimits, Inserted, SequenceChunk
from warmslot.kernels.ops import Experts
from warmslot.kernels.sampler_io import SamplerInput, SamplerParams
from warmslot.loading.model import open_model
from warmslot.loading.offload import Offload, host_layers
from warmslot.models.architecture import kv_shape
from warmslot.settings import Settings

LIMITS = EngineLimits(batch_tokens=64, sequences=2, context_tokens=128, pages=4, states=3)
WITH_TWO_ATTENTION_LAYERS = {
    "nemotron3": {"hybrid_override_pattern": "M*EM*"},
    "granite4_h": {"num_hidden_layers": 4, "layer_types": ["mamba", "attention"] * 2},
}
DRAW = SamplerInput(SamplerParams(top_logprobs=3))


@pytest.fixture(scope="module")
def weights_of(tmp_path_factory):
    return lambda family, **changes: (
        open_model(Settings.of(model=str(write_tiny_model(tmp_path_factory.mktemp(family), family, **changes)))).weights
    )


def on_cpu(offload):
    def build(ops, kv):
        return CpuRunner(ops, kv, LIMITS, threads=1)

    return closing(offload.runner(build, build(offload.device_ops(), offload.device_kv)))


@pytest.mark.parametrize("family", WITH_NEW_STATE)
def test_a_model_with_new_kinds_of_state_can_be_split_at_each_of_its_points(weights_of, family):
    weights = weights_of(family, **WITH_TWO_ATTENTION_LAYERS.get(family, {}))
    count = len(weights.spec.layers)
    cuts = {host_layers(weights.spec, on_gpu) for on_gpu in range(count)} - {0, count}
    assert cuts and cuts <= set(weights.spec.split_points())
    for cut in cuts:
        require_equal_to_the_whole(weights, Offload(weights, cut, 0))


def first_steps(runner):
    image = Inserted(np.array([2], np.int32), np.ones((1, 64), np.float32))
    batch = [SequenceChunk(range(40), 0, [0], DRAW, 0, image), SequenceChunk([7, 8, 9], 0, [1], DRAW, 1)]
    runner.submit(batch)
    read_states = runner.fetch_states()
    return runner.collect(), read_states().tobytes(), runner.read_rows(0, 40)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_moe", "gpt_oss", "gemma3", "gemma4"])
def test_a_split_model_equals_the_whole_and_takes_its_blobs(weights_of, family):
    weights = weights_of(family)
    require_equal_to_the_whole(weights, Offload(weights, min(2, len(weights.spec.layers) // 2), 0))


def require_equal_to_the_whole(weights, offload):
    with on_cpu(Offload(weights, 0, 0)) as whole, on_cpu(offload) as split:
        assert first_steps(split) == first_steps(whole)
        assert split.numerics != whole.numerics
        split.write_rows(2, 0, whole.read_rows(0, 40))
        split.copy_page(2, 3)
        if kv_shape(weights.spec).has_state:
            assert split.read_state(0, 40) == whole.read_state(0, 40)
            split.write_state(1, 40, whole.read_state(0, 40))
            split.copy_state(1, 2, 40)
        assert split.run([SequenceChunk([5], 40, [3], DRAW, 2)]) == whole.run([SequenceChunk([5], 40, [0], DRAW, 0)])


def test_each_side_gets_a_layer_with_pages(weights_of):
    spec = weights_of("qwen3_5").spec  # recurrent and paged in turn
    assert [host_layers(spec, gpu_layers) for gpu_layers in (0, 1, 2, 3, 4, 99)] == [0, 3, 2, 2, 0, 0]


def test_the_flags_move_weights_off_a_gpu_and_mean_nothing_on_a_cpu(weights_of):
    weights = weights_of("qwen3_moe")
    settings = Settings.of(device="cuda", cpu_moe_layers=1)
    offload = Offload.of(weights, settings)
    experts = [op for op in offload.device_ops()[:-1] if isinstance(op, Experts)]
    assert [op.on_host for op in experts] == [True, False]
    assert offload.host_weight_bytes == sum(w.nbytes for w in (experts[0].gate, experts[0].up, experts[0].down))
    both = Offload.of(weights, settings.updated(gpu_layers=1))
    assert offload.host_weight_bytes < both.host_weight_bytes == weights.nbytes - both.device_weight_bytes
    assert Offload.of(weights, settings.updated(device="cpu", gpu_layers=1)).host_weight_bytes == 0
