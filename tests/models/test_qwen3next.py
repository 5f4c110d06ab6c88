"""What is particular to Qwen3-Next: its fused projections, and the files that it is published in."""

import json
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as TensorType
from safetensors.numpy import load_file

import tests.cuda.conftest  # noqa: F401 - it chooses between the GPU and the simulator
from tests.logits import any_draw
from tests.models.reference import error_of, reference_logits
from tests.models.support import contents_of, edit_json, load, refusal
from tests.models.test_families import matches
from tests.tiny_models import VOCAB_SIZE, write_gguf, write_tiny_model
from warmslot.kernels.cuda.runner import CudaRunner
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.models.architecture import build_ops, kv_shape
from warmslot.models.assembly import assemble
from warmslot.models.loaders.tensors import StoredTensor
from warmslot.models.reading import arranged_gguf, arranged_hf, read_config
from warmslot.models.spec import LinearAttentionSpec, MoeSpec

# Qwen/Qwen3-Next-80B-A3B-Instruct, without the ids of its special tokens.
PUBLISHED = json.loads("""{
    "architectures": ["Qwen3NextForCausalLM"], "attention_dropout": 0.0, "decoder_sparse_step": 1,
    "full_attention_interval": 4, "head_dim": 256, "hidden_act": "silu", "hidden_size": 2048, "initializer_range": 0.02,
    "intermediate_size": 5120, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_num_key_heads": 16,
    "linear_num_value_heads": 32, "linear_value_head_dim": 128, "max_position_embeddings": 262144,
    "mlp_only_layers": [], "model_type": "qwen3_next", "moe_intermediate_size": 512, "norm_topk_prob": true,
    "num_attention_heads": 16, "num_experts": 512, "num_experts_per_tok": 10, "num_hidden_layers": 48,
    "num_key_value_heads": 2, "output_router_logits": false, "partial_rotary_factor": 0.25, "rms_norm_eps": 1e-06,
    "rope_scaling": null, "rope_theta": 10000000, "router_aux_loss_coef": 0.001, "shared_expert_intermediate_size": 512,
    "tie_word_embeddings": false, "torch_dtype": "bfloat16", "transformers_version": "4.57.0.dev0", "use_cache": true,
    "use_sliding_window": false, "vocab_size": 151936
}""")

# The first block of Qwen3-Next-80B-A3B-Thinking-UD-TQ1_0.gguf, which has 807 tensors in the older arrangement.
PUBLISHED_BLOCK = {
    "attn_norm.weight": ("F32", 2048),
    "ffn_down_exps.weight": ("IQ1_S", 512, 2048, 512),
    "ffn_down_shexp.weight": ("Q5_K", 2048, 512),
    "ffn_gate_exps.weight": ("IQ1_S", 512, 512, 2048),
    "ffn_gate_inp.weight": ("F32", 512, 2048),
    "ffn_gate_inp_shexp.weight": ("BF16", 2048),
    "ffn_gate_shexp.weight": ("IQ4_NL", 512, 2048),
    "ffn_up_exps.weight": ("IQ1_S", 512, 512, 2048),
    "ffn_up_shexp.weight": ("IQ4_NL", 512, 2048),
    "post_attention_norm.weight": ("F32", 2048),
    "ssm_a": ("F32", 32),
    "ssm_ba.weight": ("IQ1_S", 64, 2048),
    "ssm_conv1d.weight": ("F32", 8192, 4),
    "ssm_dt.bias": ("F32", 32),
    "ssm_in.weight": ("IQ1_S", 12288, 2048),
    "ssm_norm.weight": ("F32", 128),
    "ssm_out.weight": ("IQ1_S", 2048, 4096),
}
PUBLISHED_ENDS = {
    "output.weight": ("Q6_K", 151936, 2048),
    "output_norm.weight": ("F32", 2048),
    "token_embd.weight": ("Q4_K", 151936, 2048),
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Its key heads and value heads differ in size, so that no part of a fused projection can pass for another."""
    return write_tiny_model(tmp_path_factory.mktemp("next"), "qwen3_next", linear_value_head_dim=48)


@pytest.fixture
def published(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED))
    (tmp_path / "zeros").write_bytes(bytes(1 << 20))
    return read_config(tmp_path)[1]


def with_older_arrangement(folder):
    def edit(tensors):
        stored = load_file(folder / "model.safetensors")
        for at in 0, 2:
            del tensors[f"blk.{at}.attn_qkv.weight"], tensors[f"blk.{at}.attn_gate.weight"]
            tensors[f"blk.{at}.ssm_in.weight"] = stored[f"model.layers.{at}.linear_attn.in_proj_qkvz.weight"]

    return edit


@pytest.mark.parametrize("weight_type", ["f32", "q4_0"])
def test_both_arrangements_of_a_gguf_file_load_alike(tiny, tmp_path, weight_type):
    older = load(write_gguf(tiny, tmp_path / "older.gguf", weight_type, edit=with_older_arrangement(tiny))).weights
    current = load(write_gguf(tiny, tmp_path / "current.gguf", weight_type)).weights
    assert (older.spec, contents_of(older)) == (current.spec, contents_of(current))
    assert weight_type != "f32" or matches(older, tiny)


@pytest.mark.slow
def test_the_cuda_kernels_match_transformers(tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "num_attention_heads": 2}
    folder, tokens, logits = write_tiny_model(tmp_path, "qwen3_next", **layers), [7, 300, 2, 41], []
    *ops, sample = build_ops(weights := load(folder).weights)
    with closing(CudaRunner(ops, kv_shape(weights.spec), EngineLimits(3, 1, 64, 1, 1))) as runner:
        for start, end in (0, 3), (3, 4):
            runner.run([SequenceChunk(tokens[start:end], start, [0], any_draw(VOCAB_SIZE))])
            logits.append(runner.read(sample.logits, 1))
    assert error_of(np.concatenate(logits), reference_logits(folder, tokens)[2:]) < 0.03


def test_a_file_with_both_arrangements_is_refused(tiny, tmp_path):
    def edit(tensors):
        split = tensors["blk.0.attn_qkv.weight"]
        with_older_arrangement(tiny)(tensors)
        tensors["blk.0.attn_qkv.weight"] = split

    assert "blk.0.attn_qkv.weight is stored twice" in refusal(write_gguf(tiny, tmp_path / "both.gguf", edit=edit))


def test_experts_that_are_not_renormalised_and_dense_layers(tmp_path):
    folder = write_tiny_model(tmp_path, "qwen3_next", norm_topk_prob=False, attention_bias=True)
    assert matches(load(folder).weights, folder)
    edit_json(folder / "config.json", mlp_only_layers=[1])
    assert "mlp_only_layers" in refusal(folder)


def test_the_published_configuration_and_every_tensor_that_transformers_gives_it(published, tmp_path):
    assert published.layers_with("full") == list(range(3, 48, 4))
    assert (published.layers[0].mixer, published.experts) == (
        LinearAttentionSpec(16, 128, 32, 128, 4),
        MoeSpec(512, 10, 512, 512),
    )
    rope = published.attention[3].rope
    assert not rope.axes and np.allclose(rope.frequencies, 1e7 ** (-np.arange(32) / 32))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    stored = [
        StoredTensor(name, TensorType.BF16, tuple(tensor.shape), str(tmp_path / "zeros"), 0)
        for name, tensor in model.state_dict().items()
    ]
    weights = assemble(published, arranged_hf(published, stored), None)
    in_matrices = sum(matrix.rows * matrix.columns for matrix in weights.matrices.values())
    assert in_matrices + sum(vector.size for vector in weights.vectors.values()) == model.num_parameters()
    assert round(in_matrices / 1e9) == 80


def test_every_tensor_of_a_published_gguf_file(published, tmp_path):
    """The attention layers have the shapes that llama.cpp asks for."""
    attention = {name: entry for name, entry in PUBLISHED_BLOCK.items() if not name.startswith("ssm_")}
    sizes = {"q": (8192, 2048), "k": (512, 2048), "v": (512, 2048), "output": (2048, 4096)}
    attention |= {f"attn_{part}.weight": ("Q4_K", *shape) for part, shape in sizes.items()}
    attention |= {f"attn_{part}_norm.weight": ("F32", 256) for part in "qk"}
    blocks = [PUBLISHED_BLOCK, PUBLISHED_BLOCK, PUBLISHED_BLOCK, attention] * 12
    entries = PUBLISHED_ENDS | {f"blk.{at}.{name}": each[name] for at, each in enumerate(blocks) for name in each}
    assert len(entries) == 807
    stored = {
        name: StoredTensor(name, TensorType[kind], tuple(shape), str(tmp_path / "zeros"), 0)
        for name, (kind, *shape) in entries.items()
    }
    assert assemble(published, arranged_gguf(published, stored), None).matrices["blk.0.attn_qkv.weight"].rows == 8192
