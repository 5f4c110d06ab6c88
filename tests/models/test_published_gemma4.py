"""Gemma 4 at its five published sizes, in both formats.

The keys are those of Google's config.json files and of the GGUF files on the hub. The tensors are those of
transformers' model, and their number and total size must be those of the published GGUF files.
"""

import json
import math
import re

import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as TensorType

from tests.tiny_conversions import family_tensors, gemma4_settings, text_tensors
from warmslot.loading.offload import Offload, host_layers
from warmslot.models.architecture import active_block_weights, kv_shape
from warmslot.models.assembly import assemble, check_spec
from warmslot.models.families import families
from warmslot.models.loaders.gguf.header import GgufHeader
from warmslot.models.loaders.gguf.reader import GgufModel
from warmslot.models.loaders.hf.tensors import unused_names
from warmslot.models.loaders.tensors import StoredTensor
from warmslot.models.reading import arranged_gguf, arranged_hf, read_config

COMMON = json.loads("""{
    "attention_bias": false, "attention_dropout": 0.0, "bos_token_id": 2, "dtype": "bfloat16", "eos_token_id": 1,
    "enable_moe_block": false, "expert_intermediate_size": null, "final_logit_softcapping": 30.0,
    "global_head_dim": 512, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "initializer_range": 0.02,
    "model_type": "gemma4_text", "num_experts": null, "pad_token_id": 0, "rms_norm_eps": 1e-06,
    "rope_parameters": {
        "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1000000.0, "rope_type": "proportional"},
        "sliding_attention": {"rope_theta": 10000.0, "rope_type": "default"}
    },
    "tie_word_embeddings": true, "top_k_experts": null, "use_cache": true, "use_double_wide_mlp": false,
    "vocab_size": 262144, "vocab_size_per_layer_input": 262144
}""")
SMALL = {"attention_k_eq_v": False, "hidden_size_per_layer_input": 256, "use_bidirectional_attention": None}
SMALL |= {"max_position_embeddings": 131072, "sliding_window": 512}
LARGE = {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
LARGE |= {"max_position_embeddings": 262144, "sliding_window": 1024}
EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
SIZE_KEYS = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads"
SIZE_KEYS += " num_global_key_value_heads num_kv_shared_layers"
SIZES = {  # the period of the global layers, the values of SIZE_KEYS, and the other keys
    "E2B": (5, (35, 1536, 6144, 8, 1, None, 20), SMALL | {"use_double_wide_mlp": True}),
    "E4B": (6, (42, 2560, 10240, 8, 2, None, 18), SMALL),
    "12B": (6, (48, 3840, 15360, 16, 8, 1, 0), LARGE | {"model_type": "gemma4_unified_text"}),
    "26B-A4B": (6, (30, 2816, 2112, 16, 8, 2, 0), LARGE | EXPERTS),
    "31B": (6, (60, 5376, 21504, 32, 16, 4, 0), LARGE),
}
IN_GGUF = {  # the tensors of the first files, and the parameters of later ones, which lack the unused projections
    "E2B": (601, 4_628_569_635),
    "E4B": (720, 7_463_013_674),
    "12B": (667, 11_907_350_576),
    "26B-A4B": (658, 25_233_142_046),
    "31B": (833, 30_697_345_596),
}


def text_config(size):
    period, values, others = SIZES[size]
    types = (["sliding_attention"] * (period - 1) + ["full_attention"]) * (values[0] // period)
    return COMMON | dict(zip(SIZE_KEYS.split(), values, strict=True)) | others | {"layer_types": types}


def gguf_metadata(text):
    are_local, shared = [kind == "sliding_attention" for kind in text["layer_types"]], text["num_kv_shared_layers"]
    size, kv_heads = text["intermediate_size"], text["num_key_value_heads"]
    if text["use_double_wide_mlp"]:
        size = [size] * (len(are_local) - shared) + [2 * size] * shared
    if text["num_global_key_value_heads"]:
        kv_heads = [kv_heads if is_local else text["num_global_key_value_heads"] for is_local in are_local]
    keys = {
        "block_count": len(are_local),
        "context_length": text["max_position_embeddings"],
        "embedding_length": text["hidden_size"],
        "feed_forward_length": size,
        "attention.head_count": text["num_attention_heads"],
        "attention.head_count_kv": kv_heads,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "final_logit_softcapping": 30.0,
        "attention.sliding_window": text["sliding_window"],
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": text["hidden_size_per_layer_input"],
        "attention.sliding_window_pattern": are_local,
    }
    for key in "attention.key_length", "attention.value_length", "rope.dimension_count":
        keys |= {key: 512, f"{key}_swa": 256}
    if text["enable_moe_block"]:
        keys |= {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 704}
    vocabulary = {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.tokens": [""] * text["vocab_size"]}
    return {"general.architecture": "gemma4"} | vocabulary | {f"gemma4.{key}": keys[key] for key in keys}


def unused_projections(text, shapes):
    """Published checkpoints keep those of the layers that share KV. transformers' model has none."""
    count, types = text["num_hidden_layers"], text["layer_types"]
    return {
        f"model.language_model.layers.{at}.{part}": shapes[
            f"model.language_model.layers.{types.index(types[at])}.{part}"
        ]
        for at in range(count - text["num_kv_shared_layers"], count)
        for part in ("self_attn.k_proj.weight", "self_attn.v_proj.weight", "self_attn.k_norm.weight")
    }


@pytest.mark.parametrize("size", SIZES)
def test_every_key_and_tensor_is_accounted_for(tmp_path, size):
    text = text_config(size)
    towers = {"vision_config": {}, "audio_config": {}}
    outer = {"model_type": text["model_type"].removesuffix("_text"), "text_config": text, **towers}
    (tmp_path / "config.json").write_text(json.dumps(outer))
    settings = transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(settings)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    assert any("audio" in name for name in shapes) and any("vision" in name for name in shapes)
    unused = unused_projections(text, shapes)
    (data := tmp_path / "data").write_bytes(np.float32([1] * 64 + [1e30] * 192 + [1] * 10_000).tobytes())

    def stored(name, shape, kind=TensorType.F32):
        return StoredTensor(
            name, kind if len(shape) > 1 else TensorType.F32, shape, str(data), 1024 * ("rope" not in name)
        )

    _, spec = read_config(tmp_path)
    skipped = unused_names(families()["gemma4"].hf_skipped)
    of_text = {name: shape for name, shape in (shapes | unused).items() if not skipped.match(name)}
    from_folder = assemble(spec, arranged_hf(spec, [stored(*each) for each in of_text.items()]), None)

    own = gemma4_settings(settings.text_config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, text["num_hidden_layers"])
    converted = family_tensors(own, text_tensors(own, of_text)) | {"rope_freqs.weight": (256,)}
    converted = {names.get_name(name, try_suffixes=(".weight",)) or name: shape for name, shape in converted.items()}
    assert (len(converted), sum(map(math.prod, converted.values())) - sum(map(math.prod, unused.values()))) == IN_GGUF[
        size
    ]
    kinds = {name: TensorType.F32 if "gate_inp" in name else TensorType.Q4_0 for name in converted}
    tensors = {name: stored(name, shape, kinds[name]) for name, shape in converted.items()}
    file = GgufModel(GgufHeader(gguf_metadata(text), tensors), families())
    check_spec(gguf_spec := families()["gemma4"].from_gguf(file.config))
    from_gguf = assemble(gguf_spec, arranged_gguf(gguf_spec, file.tensors()), None)

    assert gguf_spec == spec and from_gguf.matrices.keys() == from_folder.matrices.keys()
    assert from_gguf.nbytes < 1.01 * sum(tensor.nbytes for tensor in tensors.values())
    assert {heads.head_size for heads in kv_shape(spec).paged} == {512}
    assert len(spec.layers_with("shared")) == text["num_kv_shared_layers"]
    if size == "E2B":
        assert {each.kv_source for each in spec.attention.values()} == {None, 13, 14}
        in_15_layers = (shape for name, shape in converted.items() if re.match(r"blk\.(\d|1[0-4])\.", name))
        assert active_block_weights(from_gguf) == sum(math.prod(shape) for shape in in_15_layers if len(shape) > 1)
        offload, table = Offload(from_gguf, host_layers(spec, 25), 0), tensors["per_layer_token_embd.weight"]
        assert offload.host_layers == 10 and offload.device_weight_bytes < table.nbytes < offload.host_weight_bytes
