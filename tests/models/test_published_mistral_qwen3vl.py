"""The published configurations and tensor lists of Mistral Small 3, Ministral 3, Devstral 2, Mixtral and Qwen3-VL.

The configurations lack only the ids of special tokens, and keys that serve training.
"""

import json
import math

import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as TensorType
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from warmslot.kernels.ops import UNSCALED, QueryScale
from warmslot.models.assembly import assemble
from warmslot.models.families import families
from warmslot.models.loaders.gguf.config import GgufConfig
from warmslot.models.loaders.gguf.header import GgufHeader
from warmslot.models.loaders.hf.tensors import unused_names
from warmslot.models.loaders.tensors import StoredTensor
from warmslot.models.reading import arranged_gguf, arranged_hf, read_config
from warmslot.multimodal.assembly import check_encoder
from warmslot.multimodal.encoder_family import EncoderSpec
from warmslot.multimodal.encoders import encoder_families

_MISTRAL3 = json.loads("""{
    "model_type": "mistral3", "multimodal_projector_bias": false, "projector_hidden_act": "gelu",
    "spatial_merge_size": 2, "vision_feature_layer": -1, "vision_config": {
        "head_dim": 64, "hidden_act": "silu", "hidden_size": 1024, "image_size": 1540, "intermediate_size": 4096,
        "model_type": "pixtral", "num_attention_heads": 16, "num_channels": 3, "num_hidden_layers": 24,
        "patch_size": 14, "rope_theta": 10000.0}
}""")
MISTRAL_SMALL_3_1 = _MISTRAL3 | json.loads("""{"text_config": {
    "head_dim": 128, "hidden_act": "silu", "hidden_size": 5120, "intermediate_size": 32768,
    "max_position_embeddings": 131072, "model_type": "mistral", "num_attention_heads": 32, "num_hidden_layers": 40,
    "num_key_value_heads": 8, "rms_norm_eps": 1e-05, "rope_theta": 1000000000.0, "sliding_window": null,
    "vocab_size": 131072
}}""")
MINISTRAL_3_3B = _MISTRAL3 | json.loads("""{"tie_word_embeddings": true, "text_config": {
    "head_dim": 128, "hidden_act": "silu", "hidden_size": 3072, "intermediate_size": 9216,
    "max_position_embeddings": 262144, "model_type": "ministral3", "num_attention_heads": 32, "num_hidden_layers": 26,
    "num_key_value_heads": 8, "rms_norm_eps": 1e-05, "rope_parameters": {
        "beta_fast": 32.0, "beta_slow": 1.0, "factor": 16.0, "llama_4_scaling_beta": 0.1, "mscale": 1.0,
        "mscale_all_dim": 1.0, "original_max_position_embeddings": 16384, "rope_theta": 1000000.0,
        "rope_type": "yarn", "type": "yarn"},
    "sliding_window": null, "tie_word_embeddings": true, "vocab_size": 131072
}}""")
MIXTRAL_8X7B = json.loads("""{
    "hidden_act": "silu", "hidden_size": 4096, "intermediate_size": 14336, "max_position_embeddings": 32768,
    "model_type": "mixtral", "num_attention_heads": 32, "num_experts_per_tok": 2, "num_hidden_layers": 32,
    "num_key_value_heads": 8, "num_local_experts": 8, "rms_norm_eps": 1e-05, "rope_theta": 1000000.0,
    "sliding_window": null, "tie_word_embeddings": false, "vocab_size": 32000
}""")
QWEN3_VL_235B = json.loads("""{
    "model_type": "qwen3_vl_moe", "tie_word_embeddings": false, "text_config": {
        "attention_bias": false, "decoder_sparse_step": 1, "head_dim": 128, "hidden_act": "silu", "hidden_size": 4096,
        "intermediate_size": 12288, "max_position_embeddings": 262144, "mlp_only_layers": [],
        "model_type": "qwen3_vl_moe_text", "moe_intermediate_size": 1536, "norm_topk_prob": true,
        "num_attention_heads": 64, "num_experts_per_tok": 8, "num_hidden_layers": 94, "num_key_value_heads": 4,
        "num_local_experts": 128, "rms_norm_eps": 1e-06, "sliding_window": null, "tie_word_embeddings": true,
        "vocab_size": 151936, "rope_parameters": {
            "mrope_interleaved": true, "mrope_section": [24, 20, 20], "rope_theta": 5000000, "rope_type": "default"}},
    "vision_config": {
        "deepstack_visual_indexes": [8, 16, 24], "depth": 27, "hidden_act": "gelu_pytorch_tanh", "hidden_size": 1152,
        "in_channels": 3, "intermediate_size": 4304, "model_type": "qwen3_vl_moe_vision", "num_heads": 16,
        "num_position_embeddings": 2304, "out_hidden_size": 4096, "patch_size": 16, "spatial_merge_size": 2,
        "temporal_patch_size": 2}
}""")
QWEN3_VL_4B_TEXT = json.loads("""{
    "attention_bias": false, "head_dim": 128, "hidden_act": "silu", "hidden_size": 2560, "intermediate_size": 9728,
    "max_position_embeddings": 262144, "model_type": "qwen3_vl_text", "num_attention_heads": 32,
    "num_hidden_layers": 36, "num_key_value_heads": 8, "rms_norm_eps": 1e-06, "rope_theta": 5000000,
    "rope_scaling": {"mrope_interleaved": true, "mrope_section": [24, 20, 20], "rope_type": "default"},
    "tie_word_embeddings": true, "vocab_size": 151936
}""")
DEVSTRAL_SMALL_2_GGUF = json.loads("""{
    "block_count": 40, "context_length": 393216, "embedding_length": 5120, "feed_forward_length": 32768,
    "attention.head_count": 32, "attention.head_count_kv": 8, "rope.freq_base": 1e8, "vocab_size": 131072,
    "attention.layer_norm_rms_epsilon": 1e-5, "attention.key_length": 128, "attention.value_length": 128,
    "rope.dimension_count": 128, "rope.scaling.type": "yarn", "rope.scaling.factor": 48.0,
    "rope.scaling.yarn_beta_fast": 32.0, "rope.scaling.yarn_beta_slow": 1.0, "rope.scaling.yarn_log_multiplier": 1.0,
    "rope.scaling.original_context_length": 8192, "attention.temperature_scale": 0.1
}""")
_COLOURS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}  # any will do


def repeated(prefix, count, shapes):
    return {f"{prefix}.{at}.{name}": shape for at in range(count) for name, shape in shapes.items()}


def weights(modules, has_biases=False):
    biases = {f"{name}.bias": shape[:1] for name, shape in modules.items() if has_biases}
    return {f"{name}.weight": shape for name, shape in modules.items()} | biases


def qwen3_vl_text(layers, hidden, queries, keys, ffn):
    block = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    block |= {"self_attn.q_norm": (128,), "self_attn.k_norm": (128,), "self_attn.o_proj": (hidden, queries)}
    block |= {f"self_attn.{part}_proj": (rows, hidden) for part, rows in zip("qkv", (queries, keys, keys), strict=True)}
    ends = {"model.language_model.embed_tokens": (151936, hidden), "model.language_model.norm": (hidden,)}
    return weights(ends) | repeated("model.language_model.layers", layers, weights(block) | ffn)


def qwen3_vl_235b_tensors():
    """As its 96 files list them."""
    experts = {"mlp.experts.down_proj": (128, 1536, 4096), "mlp.experts.gate_up_proj": (128, 4096, 3072)}
    block = {"attn.proj": (1152, 1152), "attn.qkv": (3456, 1152), "norm1": (1152,), "norm2": (1152,)}
    block |= {"mlp.linear_fc1": (4304, 1152), "mlp.linear_fc2": (1152, 4304)}
    merger = {"linear_fc1": (4608, 4608), "linear_fc2": (4096, 4608), "norm": (4608,)}
    encoder = repeated("blocks", 27, block) | repeated("deepstack_merger_list", 3, merger)
    encoder |= {f"merger.{name}": shape for name, shape in (merger | {"norm": (1152,)}).items()}
    encoder = weights(encoder | {"patch_embed.proj": (1152, 3, 2, 16, 16)}, True) | {"pos_embed.weight": (2304, 1152)}
    text = qwen3_vl_text(94, 4096, 8192, 512, experts | {"mlp.gate.weight": (128, 4096)})
    return text | {"lm_head.weight": (151936, 4096)} | {f"model.visual.{n}": shape for n, shape in encoder.items()}


@pytest.fixture
def stored(tmp_path):
    (zeros := tmp_path / "zeros").write_bytes(bytes(1 << 20))  # enough for any vector, and no matrix is read
    return lambda shapes: {
        n: StoredTensor(n, TensorType.BF16, tuple(each), str(zeros), 0) for n, each in shapes.items()
    }


def loaded(folder, config, tensors):
    """Returns the spec, once every tensor has found its place in the text model or the encoder."""
    (folder / "config.json").write_text(json.dumps(config))
    spec = read_config(folder)[1]
    is_unused = unused_names(families()[spec.architecture].hf_skipped).fullmatch
    assemble(spec, arranged_hf(spec, [each for name, each in tensors.items() if not is_unused(name)]), None)
    if others := {name: each for name, each in tensors.items() if is_unused(name)}:
        [family] = [each for each in encoder_families().values() if config["model_type"] in each.model_types]
        tower, layout = family.from_hf(config, _COLOURS)
        check_encoder(EncoderSpec(tower, layout, family.arrange_hf(tower, others)))
    return spec


@pytest.mark.parametrize(
    ("config", "architecture", "temperature", "billions"),
    [
        (MISTRAL_SMALL_3_1, "llama", UNSCALED, 24.0),
        (MINISTRAL_3_3B, "mistral3", QueryScale(growth=0.1, period=16384), 3.8),
        (MIXTRAL_8X7B, "llama", UNSCALED, 46.7),
    ],
)
def test_every_tensor_that_transformers_saves_has_its_place(
    tmp_path, stored, config, architecture, temperature, billions
):
    settings = transformers.AutoConfig.for_model(**{"tie_word_embeddings": False} | json.loads(json.dumps(config)))
    kind = transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = kind.from_config(settings)
    saved = revert_weight_conversion(model, dict(model.named_parameters()))
    spec = loaded(tmp_path, config, stored({name: each.shape for name, each in saved.items()}))
    assert round(sum(each.numel() for each in saved.values()) / 1e9, 1) == billions
    [attention] = set(spec.attention.values())
    assert (spec.architecture, attention.temperature, attention.window) == (architecture, temperature, 0)
    assert attention.rope.gain == 1


def test_devstral_small_2s_gguf_metadata():
    header = GgufHeader({f"mistral3.{key}": value for key, value in DEVSTRAL_SMALL_2_GGUF.items()}, {})
    spec = families()["mistral3"].from_gguf(GgufConfig(header, "mistral3", 131072))
    yarn = {"factor": 48.0, "original_max_position_embeddings": 8192, "rope_theta": 1e8}
    rope = MINISTRAL_3_3B["text_config"]["rope_parameters"] | yarn
    frequencies, gain = ROPE_INIT_FUNCTIONS["yarn"](transformers.Ministral3Config(rope_parameters=rope), "cpu")
    [attention] = set(spec.attention.values())
    assert np.allclose(attention.rope.frequencies, frequencies, atol=0) and attention.rope.gain == gain == 1
    assert (attention.temperature, spec.trained_context) == (QueryScale(growth=0.1, period=8192), 393216)


def test_the_995_tensors_of_an_early_mixtral_file(tmp_path, stored):
    (tmp_path / "config.json").write_text(json.dumps(MIXTRAL_8X7B))
    experts = {"ffn_gate": (14336, 4096), "ffn_up": (14336, 4096), "ffn_down": (4096, 14336)}
    block = {f"{name}.{at}": shape for name, shape in experts.items() for at in range(8)}
    block |= {"ffn_gate_inp": (8, 4096), "attn_norm": (4096,), "ffn_norm": (4096,), "attn_output": (4096, 4096)}
    block |= {"attn_q": (4096, 4096), "attn_k": (1024, 4096), "attn_v": (1024, 4096)}
    ends = {"token_embd": (32000, 4096), "output": (32000, 4096), "output_norm": (4096,)}
    spec, tensors = read_config(tmp_path)[1], stored(weights(repeated("blk", 32, block) | ends))
    assert len(tensors) == 995
    assert assemble(spec, arranged_gguf(spec, tensors), None).matrices["blk.31.ffn_up_exps.weight"].rows == 8 * 14336


def test_qwen3_vl_235b(tmp_path, stored):
    shapes = qwen3_vl_235b_tensors()
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (1388, 235_670_022_896)
    spec = loaded(tmp_path, QWEN3_VL_235B, stored(shapes))
    assert (spec.architecture, spec.deepstack_layers, spec.experts.used) == ("qwen3vlmoe", 3, 8)


def test_the_text_model_of_qwen3_vl_4b(tmp_path, stored):
    mlp = weights({"mlp.down_proj": (2560, 9728), "mlp.gate_proj": (9728, 2560), "mlp.up_proj": (9728, 2560)})
    rope = loaded(tmp_path, QWEN3_VL_4B_TEXT, stored(qwen3_vl_text(36, 2560, 4096, 1024, mlp))).attention[0].rope
    assert rope.axes == (0, 1, 2) * 20 + (0,) * 4 and np.allclose(
        rope.frequencies, 5e6 ** (-np.arange(64) / 64), atol=0
    )
