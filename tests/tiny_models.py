"""Tiny models with seeded random weights, as Hugging Face folders and as GGUF files."""

import json
from pathlib import Path

import gguf
import numpy as np
import tokenizers
from tokenizers import decoders, pre_tokenizers

from tests.tiny_conversions import (
    ARCHITECTURES,
    INTERLEAVING,
    family_keys,
    family_tensors,
    gemma4_settings,
    head_blocks,
    quantised,
    text_tensors,
)
from tests.tiny_layouts import own_layout

PLAIN_FAMILIES = {
    "llama": {"model_type": "llama"},
    "llama3": {
        "model_type": "llama",
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "mistral": {"model_type": "mistral", "sliding_window": 24, "head_dim": 32},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
}
_HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 64,
    "rope_parameters": {"rope_theta": 10000.0, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GEMMA4 = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 24,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "rope_theta": 50000.0, "partial_rotary_factor": 0.25},
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    },
}
_GRANITE = {"embedding_multiplier": 6.0, "residual_multiplier": 0.6, "attention_multiplier": 0.4, "logits_scaling": 3.0}
_QWEN4 = _HYBRID | {
    "output_gate_type": "sigmoid",
    "hc_lowrank": 32,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
}
_SIGMOID_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.8,
}
_LATENT = _SIGMOID_EXPERTS | {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 64,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
    "scoring_func": "sigmoid",
}
_NEMOTRON = {
    "model_type": "nemotron_h",
    "head_dim": 32,
    "mamba_num_heads": 4,
    "mamba_head_dim": 32,
    "n_groups": 2,
    "ssm_state_size": 48,
    "num_hidden_layers": 5,
}
WITH_NEW_STATE = {
    "qwen4_exp": {
        "model_type": "qwen4_exp_text",
        **_QWEN4,
        **_EXPERTS,
        "shared_expert_intermediate_size": 64,
        "ple_layer_ids": [1],
        "eos_token_id": 2,
        "heads_per_ngram": 2,
        "ple_embed_dim": 128,
        "ngram_vocab_size_base": 500,
        "split_ngram_parts": 4,
    },
    "inkling2": {
        "model_type": "inkling2_loop_text",
        "vocab_size": 352,
        "unpadded_vocab_size": 320,
        "num_hidden_layers": 4,
        "layer_types": ["hybrid_sliding", "hybrid"] * 2,
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "loop_num_passes": 2,
        "loop_gate_rank": 32,
        "head_dim": 32,
        "swa_head_dim": 32,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 1,
        "sliding_window_size": 24,
        "rel_extent": 40,
        "log_scaling_n_floor": 16,
        "qk_l2_clip_threshold": 5.0,
        "rel_l2_clip_threshold": 4.0,
        "mlp_gate_softcap": 1.0,
        "mlp_up_softcap": 2.0,
        "final_logit_softcapping": 3.0,
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "route_scale": 3.0,
    },
    "glm4_lite": {"model_type": "glm4_moe_lite", **_LATENT},
    "deepseek3": {
        "model_type": "deepseek_v3",
        **_LATENT,
        "n_group": 4,
        "topk_group": 2,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 32.0,
            "original_max_position_embeddings": 64,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
    "nemotron3": {
        **_NEMOTRON,
        **_SIGMOID_EXPERTS,
        "hybrid_override_pattern": "ME*ME",
        "moe_shared_expert_intermediate_size": 64,
    },
    "granite4_h": {
        "model_type": "granitemoehybrid",
        **_GRANITE,
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "mamba_n_heads": 2,
        "mamba_d_state": 32,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 64,
    },
}
"""These keep a history, an indexer's keys, a latent or Mamba's state."""

WITHOUT_ROPE = "inkling2", "nemotron3", "granite4_h"

FAMILIES = (
    PLAIN_FAMILIES
    | WITH_NEW_STATE
    | {
        "granite": {"model_type": "granite", **_GRANITE, "attention_bias": True, "mlp_bias": True},
        "granite_moe": {
            "model_type": "granitemoeshared",
            **_GRANITE,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "shared_intermediate_size": 64,
        },
        "granite4": {
            "model_type": "granitemoehybrid",
            **_GRANITE,
            "num_hidden_layers": 2,
            "layer_types": ["attention"] * 2,
            "position_embedding_type": "rope",
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 96,
        },
        "phi3": {  # as Phi-4-mini
            "model_type": "phi3",
            "hidden_size": 256,
            "num_attention_heads": 4,
            "pad_token_id": 0,
            "original_max_position_embeddings": 64,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 10000.0,
                "partial_rotary_factor": 0.75,
                "short_factor": [1 + pair / 50 for pair in range(24)],
                "long_factor": [1.15**pair for pair in range(24)],
            },
        },
        "smollm3": {"model_type": "smollm3", "num_hidden_layers": 5, "pad_token_id": 0},
        "qwen3_5": {"model_type": "qwen3_5_text", **_HYBRID},
        "qwen3_5_moe": {"model_type": "qwen3_5_moe_text", **_HYBRID, **_EXPERTS, "shared_expert_intermediate_size": 64},
        "qwen3_next": {
            "model_type": "qwen3_next",
            **_HYBRID,
            **_EXPERTS,
            "shared_expert_intermediate_size": 64,
            "rope_parameters": {"rope_theta": 10000.0, "partial_rotary_factor": 0.25},
        },
        "mixtral": {"model_type": "mixtral", "num_local_experts": 6, "num_experts_per_tok": 2},
        "ministral3": {
            "model_type": "ministral3",
            "head_dim": 32,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 5000.0,
                "factor": 64.0,
                "original_max_position_embeddings": 32,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.5,
            },
        },
        "qwen3_moe": {"model_type": "qwen3_moe", "head_dim": 32, **_EXPERTS, "norm_topk_prob": True},
        "gpt_oss": {
            "model_type": "gpt_oss",
            "num_hidden_layers": 4,
            "head_dim": 32,
            "sliding_window": 24,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 150000.0,
                "factor": 4.0,
                "truncate": False,
                "original_max_position_embeddings": 512,
            },
        },
        "gemma4": _GEMMA4
        | {  # as E2B
            "num_hidden_layers": 6,
            "layer_types": ["sliding_attention", "full_attention"] * 3,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": 320,
        },
        "gemma4_moe": _GEMMA4
        | {  # as 26B-A4B
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
        "gemma3": {
            "model_type": "gemma3_text",
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "sliding_window": 24,
            "final_logit_softcapping": 3.0,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "rope_theta": 50000.0, "factor": 4.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
            },
        },
    }
)
RELATIVES = {
    "qwen4": {"model_type": "qwen4_text", **_QWEN4},
    "qwen4_moe": {"model_type": "qwen4_moe_text", **_QWEN4, **_EXPERTS, "shared_expert_intermediate_size": 64},
    "nemotron_h": {**_NEMOTRON, "hybrid_override_pattern": "M-*M-"},
}
"""These only rearrange the blocks of a family above, so not every test takes them."""

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0 to 2; the last is EOS
VOCAB_SIZE = 320
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_IN_FLOATS = (".bias", "conv1d", "gate_inp", ".ssm_a.", ".ssm_d.", "ssm_norm", "_conv.", "_clip", "_query", "rel_bias")
_MERGED_WORDS = (
    "the and that with this from have user assistant system hello world once upon time there was little story"
)


def write_tiny_model(
    folder: Path, family="llama", *, dtype="float32", sharded=False, tied=False, context=2048, seed=0, **config
) -> Path:
    """Further keywords go into the transformers configuration."""
    import torch  # here, so that importing this module stays quick
    import transformers

    sizes = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": context,
        "tie_word_embeddings": tied,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    settings = json.loads(
        json.dumps(sizes | (FAMILIES | RELATIVES)[family] | config)
    )  # a copy: transformers edits nested values
    if family in ("gpt_oss", "deepseek3") and "rope_parameters" not in config:  # or YaRN would extend the context
        rope = settings["rope_parameters"]
        rope["original_max_position_embeddings"] = context // int(rope["factor"])
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith(("query", "norm.scale")):  # Inkling's, which would otherwise have little effect
            parameter.data = noise if name.endswith("query") else 1 + 0.3 * noise
        elif parameter.ndim > 1 and not name.endswith("bias"):
            # Keeps activations near 1, so that attention is sharp and positions matter.
            parameter.data = noise / parameter.shape[1 if family == "gpt_oss" else -1] ** 0.5
        elif name.endswith("A_log"):  # from heads that forget within a few tokens to heads that take hundreds
            parameter.data = torch.linspace(-5, -1, len(noise)) + 0.3 * noise
        elif (
            family.startswith(("qwen3_5", "qwen3_next", "qwen4", "gemma3")) and "linear_attn" not in name
        ):  # these norms add 1
            parameter.data = 0.3 * noise
        elif family.startswith("gemma4") and "q_norm" in name:  # nothing else scales its attention's scores
            parameter.data = (0.3 * noise + 1) / len(noise) ** 0.5
        else:
            parameter.data = 0.3 * noise + ("norm" in name or name.endswith(("router.scale", "expert_scale")))
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.2, generator=generator)
        elif name.endswith("correction_bias"):
            buffer.uniform_(-0.2, 0.2, generator=generator)
    transformers.logging.disable_progress_bar()
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size="60KB" if sharded else "10GB")
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=CONTROL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_MERGED_WORDS], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": CONTROL_TOKENS[1], "eos_token": CONTROL_TOKENS[2], "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_gguf(
    folder: Path,
    path: Path,
    weight_type="f16",
    *,
    metadata=None,
    tensor_types=None,
    edit=None,
    tensors_per_part=0,
    named_as=None,
) -> Path:
    """Converts a folder written above, SmolLM2's, or the text half of a Qwen3.5 vision model.

    `metadata` replaces keys (None removes one), `tensor_types` gives single tensors another type, and `edit` may
    change the dictionary of tensors. An array of bytes is written as it is, as blocks of its type. With
    `tensors_per_part`, the files are named after `path`, as parts are. `named_as` replaces the architecture's name.
    """
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    if config.model_type.startswith("gemma4"):
        config = gemma4_settings(config)
    if layout := own_layout(config):
        architecture, sizes, tensors = layout(config, text_tensors(config, _stored(folder)))
    else:
        architecture = ARCHITECTURES.get(config.model_type, config.model_type)
        sizes, tensors = _size_keys(config), _tensors(folder, config, architecture)
    keys = {f"{named_as or architecture}.{key}": value for key, value in sizes.items()}
    keys |= _tokenizer_keys(folder, getattr(config, "unpadded_vocab_size", config.vocab_size)) | (metadata or {})
    writer = gguf.GGUFWriter(
        path, keys.pop("general.architecture", named_as or architecture), split_max_tensors=tensors_per_part
    )
    for key, value in keys.items():
        if type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif key.endswith("layer_multipliers") and value:
            writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    if edit:
        edit(tensors)
    for name, values in tensors.items():
        is_float = values.ndim == 1 or any(word in f"{name}." for word in _IN_FLOATS)
        type_name = (tensor_types or {}).get(name, "f32" if is_float else weight_type)
        kind = gguf.GGMLQuantizationType[type_name.upper()]
        writer.add_tensor(name, values if values.dtype == np.uint8 else quantised(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _head_size(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _size_keys(config):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    keys = {
        "block_count": config.num_hidden_layers + head_blocks(config),
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", None),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": _head_size(config),
        "attention.value_length": _head_size(config),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        keys["rope.scaling.type"] = rope["rope_type"]
        keys["rope.scaling.factor"] = rope["factor"]
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
        keys["rope.scaling.yarn_truncate"] = rope.get("truncate")
    return keys | family_keys(config)


def _tokenizer_keys(folder, vocab_size):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    added, template = {entry["content"]: entry for entry in tokenizer["added_tokens"]}, folder / "chat_template.jinja"
    ids = tokenizer["model"]["vocab"] | {token: entry["id"] for token, entry in added.items()}
    padding = [f"[PAD{token}]" for token in range(len(ids), vocab_size)]
    tokens, kinds = sorted(ids, key=ids.get) + padding, dict.fromkeys(padding, "UNUSED")
    kinds |= {token: "CONTROL" if entry["special"] else "USER_DEFINED" for token, entry in added.items()}
    types = [gguf.TokenType[kinds.get(token, "NORMAL")] for token in tokens]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(kind) for kind in types],
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": ids[settings["bos_token"]],
        "tokenizer.ggml.eos_token_id": ids[settings["eos_token"]],
        "tokenizer.chat_template": template.read_text() if template.exists() else settings["chat_template"],
    }


def _stored(folder):
    from safetensors.torch import load_file

    tensors = (each for path in sorted(folder.glob("*.safetensors")) for each in load_file(path).items())
    return {name: (tensor.float() if tensor.is_floating_point() else tensor).numpy() for name, tensor in tensors}


def _tensors(folder, config, architecture):
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    [arch_id] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(arch_id, config.num_hidden_layers + head_blocks(config))
    head_size, tensors = _head_size(config), {}
    for name, values in family_tensors(config, text_tensors(config, _stored(folder))).items():
        if architecture in INTERLEAVING and (".q_proj." in name or ".k_proj." in name):
            # Row i of each head's first half is followed by row i of its second half.
            within_head = np.arange(head_size) // 2 + np.arange(head_size) % 2 * (head_size // 2)
            values = values[(np.arange(0, len(values), head_size)[:, None] + within_head).ravel()]
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias")) or name] = np.ascontiguousarray(values)
    if config.rope_parameters.get("rope_type") == "llama3":
        plain = config.rope_parameters["rope_theta"] ** (-np.arange(0, head_size, 2) / head_size)
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
        tensors["rope_freqs.weight"] = (plain / scaled.numpy()).astype(np.float32)
    return tensors
