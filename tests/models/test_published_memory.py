"""The memory that the families with new kinds of state take at their published sizes."""

import math

import pytest
import torch
import transformers

import tests.cuda.conftest  # noqa: F401 - it chooses between the GPU and the simulator
from warmslot.kernels.cuda.runner import device_bytes
from warmslot.kernels.interface import EngineLimits
from warmslot.kernels.weights import Weight
from warmslot.models.architecture import build_ops, expected_tensors, kv_shape
from warmslot.models.reading import read_config
from warmslot.models.spec import ModelWeights

FLASH_NEXT = {
    "num_hidden_layers": 48,
    "hidden_size": 2560,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "eos_token_id": 248044,
}
NEMOTRON_3_NANO = {
    "hidden_size": 2688,
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}
GRANITE_4_H_SMALL = {
    "vocab_size": 100352,
    "num_hidden_layers": 40,
    "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
    "num_key_value_heads": 8,
    "mamba_d_state": 128,
    "intermediate_size": 768,
    "shared_intermediate_size": 1536,
    "num_local_experts": 72,
    "num_experts_per_tok": 10,
}


def quantised(name, shape):
    """Q4_K, or the type that llama-quantize falls back on. Routers and the loops' gates stay in floats."""
    kind = "f32" if "gate_inp" in name or "_ctrl_" in name else "q5_0" if shape[-1] % 256 else "q4_k"
    return Weight(kind, math.prod(shape[:-1]), shape[-1], None)


@pytest.mark.parametrize(
    ("model_type", "sizes", "billions"),
    [
        ("qwen4_exp_text", FLASH_NEXT, 177),
        ("inkling2_loop_text", {}, 26),
        ("glm4_moe_lite", {}, 30),
        ("deepseek_v3", {}, 671),
        ("nemotron_h", NEMOTRON_3_NANO, 32),
        ("granitemoehybrid", GRANITE_4_H_SMALL, 33),
    ],
)
def test_a_gpu_needs_little_more_than_the_file_beside_the_kv(tmp_path, model_type, sizes, billions):
    (settings := transformers.AutoConfig.for_model(model_type, **sizes)).save_pretrained(tmp_path)
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(settings).num_parameters()
    _, spec = read_config(tmp_path)
    infos = {name: info for name, info in expected_tensors(spec).items() if info.is_required or name == "output.weight"}
    assert sum(math.prod(info.shape) for info in infos.values()) == pytest.approx(count, rel=1e-4)
    assert round(count / 1e9) == billions

    matrices = {name: quantised(name, info.shape) for name, info in infos.items() if info.is_matrix}
    vectors = {name: torch.ones(info.shape).numpy() for name, info in infos.items() if not info.is_matrix}
    file_bytes = sum(each.nbytes for name, each in (matrices | vectors).items() if not infos[name].stays_on_disk)
    op_list, kv = build_ops(ModelWeights(spec, matrices, vectors), hidden_states=True), kv_shape(spec)
    limits = EngineLimits(512, 4, 32768, 512, 4 * kv.has_state)
    ratio = (device_bytes(op_list, kv, limits) - kv.states_bytes(limits)) / file_bytes
    assert 1 < ratio < 1.05
