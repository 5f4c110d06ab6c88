"""The families with new kinds of state on the CUDA kernels, which are simulated where there is no GPU."""

from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest

import tests.cuda.conftest  # noqa: F401 - it chooses between the GPU and the simulator
from tests.models.reference import TOLERANCES, error_of, reference_logits
from tests.models.support import load
from tests.tiny_models import write_tiny_model
from warmslot.kernels.cpu.moe.experts import HostExperts
from warmslot.kernels.cuda.runner import CudaRunner
from warmslot.kernels.cuda.runtime import device, step_inputs
from warmslot.kernels.cuda.runtime.kernel import Kernel
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.sampler_io import SamplerInput
from warmslot.models.architecture import build_ops, kv_shape

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
CHANGES = {
    "qwen4_exp": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "hc_count": 2}
    | {"indexer_budget": 2, "indexer_compress_ratio": 2, "linear_num_value_heads": 2, "num_experts": 3},
    "inkling2": {"num_hidden_layers": 2, "layer_types": ["hybrid_sliding", "hybrid"], "loop_layer_index_end": 2}
    | {"sliding_window_size": 2, "rel_extent": 3, "log_scaling_n_floor": 2, "n_routed_experts": 3},
    "deepseek3": {"num_hidden_layers": 2, "num_key_value_heads": 2},
    "nemotron3": {
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "ME*E",
        "mamba_num_heads": 2,
        "moe_latent_size": 32,
    },
}
TOKENS, LIMITS = [7, 30, 2, 11, 9], EngineLimits(5, 1, 64, 2, states=2, draft_tokens=1)


@pytest.fixture(autouse=True)
def short_prefill(monkeypatch):
    monkeypatch.setattr(step_inputs, "MAX_DECODE_TOKENS", 2)


def written(folder, family):
    return load(write_tiny_model(folder, family, **SMALL | CHANGES[family])).weights


@pytest.mark.parametrize(
    ("family", "host_layers"), [("qwen4_exp", 1), ("inkling2", 0), ("deepseek3", 0), ("nemotron3", 2)]
)
def test_the_logits_match_transformers_and_a_moved_state_changes_no_bit(tmp_path, family, host_layers):
    weights = written(tmp_path, family)
    (*op_list, sample), kv, found = build_ops(weights, host_expert_layers=host_layers), kv_shape(weights.spec), []
    with closing(CudaRunner(op_list, kv, LIMITS)) as runner:
        for place, ends in enumerate([(0, 5), (0, 3, 4, 5)]):
            for start, end in pairwise(ends):
                state = (place + end) % 2 * kv.has_state
                if start and kv.has_state:
                    runner.write_state(state, start, runner.read_state(1 - state, start))
                runner.run([SequenceChunk(TOKENS[start:end], start, [place], SamplerInput(), state)])
                found.append(runner.read(sample.logits, 1))
    assert found[0].tobytes() == found[-1].tobytes()
    assert error_of(np.concatenate(found[1:]), reference_logits(tmp_path, TOKENS)[2:]) < TOLERANCES["f16"]


@pytest.mark.parametrize("family", ["qwen4_exp", "deepseek3", "nemotron3"])
def test_the_shared_expert_is_queued_after_the_rows_are_sent_and_before_the_host_waits(tmp_path, monkeypatch, family):
    weights, events = written(tmp_path, family), []
    download, compute = device.download, HostExperts.compute
    monkeypatch.setattr(Kernel, "launch", lambda kernel, *_, **__: events.append(kernel.name.split()[0]))
    monkeypatch.setattr(device, "download", lambda *args: events.append("send") or download(*args))
    monkeypatch.setattr(HostExperts, "compute", lambda *args: events.append("host") or compute(*args))
    with closing(CudaRunner(build_ops(weights, host_expert_layers=9)[:-1], kv_shape(weights.spec), LIMITS)) as runner:
        runner.run([SequenceChunk([1], 0, [0], SamplerInput())])
    meanwhile = [part.rpartition("send")[2] for part in " ".join(events).split("host")[:-1]]
    assert meanwhile and all(part.count("matmul") >= 2 for part in meanwhile)
