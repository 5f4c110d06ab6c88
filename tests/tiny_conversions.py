"""What llama.cpp's converter writes for hybrid and expert models, beyond what it writes for every model."""

import math
import re
from types import SimpleNamespace

import gguf
import numpy as np

ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "ministral3": "mistral3",
    "qwen3_vl_text": "qwen3vl",
    "qwen3_vl_moe_text": "qwen3vlmoe",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_next": "qwen3next",
    "gpt_oss": "gpt-oss",
    "granitemoeshared": "granitemoe",
    "granitemoehybrid": "granite",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
}
"""Where GGUF's name is not the model_type."""

INTERLEAVING = ("llama", "mistral3", "granite", "granitemoe", "smollm3")
"""These architectures have the two rows of a RoPE pair side by side."""

_HEAD_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


def head_blocks(config):
    return getattr(config, "mtp_num_hidden_layers", 0)


def quantised(values, kind):
    """The gguf package cannot write IQ4_NL."""
    if kind != gguf.GGMLQuantizationType.IQ4_NL:
        return gguf.quantize(values, kind)
    blocks, levels = values.reshape(-1, 32), np.array(gguf.quants.IQ4_NL.kvalues)
    scales = (np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1) / levels[0]).astype(np.float16)
    codes = np.abs(blocks[..., None] - scales[..., None] * levels).argmin(-1).astype(np.uint8)
    return np.hstack([scales.view(np.uint8), codes[:, :16] | codes[:, 16:] << 4]).reshape(*values.shape[:-1], -1)


def text_tensors(config, tensors):
    """Without a vision encoder, and with an MTP head as one more layer."""
    layer, named = config.num_hidden_layers, {}
    for name, values in tensors.items():
        if name.startswith("mtp.layers.0."):
            named[name.replace("mtp.layers.0.", f"model.layers.{layer}.")] = values
        elif name.startswith("mtp."):  # the gguf package's table lacks these
            named[f"blk.{layer}.nextn.{_HEAD_NAMES[name.split('.')[1]]}.weight"] = values
        elif "visual." not in name:
            named[name.replace("language_model.", "")] = values
    return named


def family_keys(config):
    if config.model_type.startswith("granite"):
        return _granite_keys(config)
    if config.model_type == "phi3":
        return _phi3_keys(config)
    keys = {}
    if hasattr(config, "num_experts_per_tok"):
        keys |= {
            "expert_count": config.num_experts,
            "expert_used_count": config.num_experts_per_tok,
            "expert_feed_forward_length": getattr(config, "moe_intermediate_size", config.intermediate_size),
            "expert_shared_feed_forward_length": getattr(config, "shared_expert_intermediate_size", None),
        }
    if config.model_type.startswith(("qwen3_5", "qwen3_next", "qwen4")):
        sections = config.rope_parameters.get("mrope_section")
        keys |= {
            "ssm.conv_kernel": config.linear_conv_kernel_dim,
            "ssm.state_size": config.linear_key_head_dim,
            "ssm.group_count": config.linear_num_key_heads,
            "ssm.time_step_rank": config.linear_num_value_heads,
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
            "attention.recurrent_layers": [kind == "linear_attention" for kind in config.layer_types]
            + [False] * head_blocks(config),
            "nextn_predict_layers": head_blocks(config) or None,
            "full_attention_interval": 4,
            "rope.dimension_count": int(config.head_dim * config.rope_parameters["partial_rotary_factor"]),
            "rope.dimension_sections": sections and [*sections, 0],
        }
    if config.model_type == "mixtral":
        del keys["expert_feed_forward_length"]
    if config.model_type == "ministral3":
        keys["rope.scaling.yarn_log_multiplier"] = config.rope_parameters["mscale_all_dim"]
        keys["attention.temperature_scale"] = config.rope_parameters["llama_4_scaling_beta"]
    if config.model_type.startswith("qwen3_vl"):
        keys["rope.dimension_sections"] = [*config.rope_parameters["mrope_section"], 0]
    if config.model_type.startswith("gemma4"):
        keys |= _gemma4_keys(config)
    if config.model_type.startswith(("gemma3", "gemma4")):
        keys |= {
            "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
            "rope.freq_base_swa": float(config.rope_parameters["sliding_attention"]["rope_theta"]),
            "final_logit_softcapping": config.final_logit_softcapping,
        }
    return keys


def gemma4_settings(config):
    """transformers refuses to give the sizes that differ by layer. Here they are those of the last, a global one."""
    layers = [config.per_layer_config[at] for at in range(config.num_hidden_layers)]
    own = {"head_dim": layers[-1].head_dim, "num_key_value_heads": layers[-1].num_key_value_heads, "layers": layers}
    return SimpleNamespace(**config.to_dict() | own)


def _gemma4_keys(config):
    local = config.layers[config.layer_types.index("sliding_attention")]
    first_shared, size = config.num_hidden_layers - config.num_kv_shared_layers, config.intermediate_size
    sizes = [size] * first_shared + [2 * size] * config.num_kv_shared_layers
    return {
        "feed_forward_length": sizes if config.use_double_wide_mlp else size,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in config.layers],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": getattr(config, "hidden_size_per_layer_input", 0),
        "rope.dimension_count": config.head_dim,
        **{f"{key}_swa": local.head_dim for key in ("attention.key_length", "attention.value_length")},
        "rope.dimension_count_swa": local.head_dim,
        "expert_count": getattr(config, "num_experts", None),
        "expert_used_count": getattr(config, "top_k_experts", None),
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
    }


def _of_gemma4(config, tensors):
    rotated = config.head_dim * config.rope_parameters["full_attention"]["partial_rotary_factor"] // 2
    converted = {"rope_freqs.weight": np.where(np.arange(config.head_dim // 2) < rotated, 1, 1e30).astype(np.float32)}
    for name, values in tensors.items():
        name = re.sub(r"(layer_scalar|experts\.\w+)$", r"\1.weight", name)
        name = re.sub(r"model\.layers\.(\d+)\.router\.scale", r"blk.\1.ffn_gate_inp.scale", name)
        converted[re.sub(r"model\.layers\.(\d+)\.router\.per_expert_scale", r"blk.\1.ffn_down_exps.scale", name)] = (
            values
        )
    return converted


def _granite_keys(config):
    keys = {
        "attention.scale": config.attention_multiplier,
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": config.logits_scaling,
        "expert_count": getattr(config, "num_local_experts", None),
        "expert_used_count": getattr(config, "num_experts_per_tok", None),
        "expert_shared_feed_forward_length": getattr(config, "shared_intermediate_size", None),
    }
    if config.model_type == "granitemoehybrid":
        keys["attention.head_count_kv"] = [config.num_key_value_heads] * config.num_hidden_layers
        keys["rope.scaling.finetuned"] = config.position_embedding_type == "rope"
    return keys


def _of_granite(config, tensors):
    converted = {}
    for name, values in tensors.items():
        if match := re.fullmatch(r"model\.layers\.(\d+)\.(\w+)\.(in|out)put_linear\.weight", name):
            suffix = "_exps" if match[2] == "block_sparse_moe" else "_shexp" * bool(config.num_local_experts)
            parts = ("gate", "up") if match[3] == "in" else ("down",)
            for part, rows in zip(parts, np.split(values, len(parts), axis=-2), strict=True):
                converted[f"blk.{match[1]}.ffn_{part}{suffix}.weight"] = rows
        else:
            converted[re.sub(r"model\.layers(\.\d+\.).+\.router\.layer", r"blk\1ffn_gate_inp", name)] = values
    return converted


def _phi3_keys(config):
    rope, original = config.rope_parameters, config.original_max_position_embeddings
    gain = math.sqrt(1 + math.log(config.max_position_embeddings / original) / math.log(original))
    return {
        "attention.sliding_window": config.sliding_window or 0,
        "rope.dimension_count": int(rope["partial_rotary_factor"] * config.hidden_size) // config.num_attention_heads,
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": gain if "long_factor" in rope else None,
    }


def family_tensors(config, tensors):
    """Still under transformers' names, of the kind that GGUF's table of names knows."""
    if config.model_type.startswith("granite"):
        return _of_granite(config, tensors)
    if "long_factor" in (rope := config.rope_parameters):
        return tensors | {
            f"rope_factors_{kind}.weight": np.float32(rope[f"{kind}_factor"]) for kind in ("short", "long")
        }
    if config.model_type.startswith("gemma4"):
        return _of_gemma4(config, tensors)
    converted = {}
    for name, values in tensors.items():
        if match := re.fullmatch(r"(.+\.experts)\.\d+(\..+)", name):
            stack = [tensors[f"{match[1]}.{expert}{match[2]}"] for expert in range(config.num_experts)]
            converted[match[1] + match[2]] = np.stack(stack)
        elif config.model_type == "gpt_oss":
            converted |= _of_gpt_oss(name, values)
        elif "in_proj_qkvz" in name:
            converted |= _split_qkvz(config, name.split(".")[2], values)
        elif config.model_type.startswith(("qwen3_5", "qwen3_next")):
            converted[name.replace("dt_bias", "dt_proj.bias")] = of_qwen35(config, name, values)
        else:
            converted[name] = values + 1 if config.model_type == "gemma3_text" and "norm" in name else values
    return converted


def _of_gpt_oss(name, values):
    if ".experts." not in name:
        return {name.replace("sinks", "sinks.weight"): values}
    name, values = (name.replace("_bias", ".bias"), values) if values.ndim == 2 else (f"{name}.weight", values.mT)
    if "gate_up" not in name:
        return {name: values}
    return {name.replace("gate_up", "gate"): values[:, ::2], name.replace("gate_up", "up"): values[:, 1::2]}


def _split_qkvz(config, layer, values):
    by_key_head, size = values.reshape(config.linear_num_key_heads, -1, config.hidden_size), config.linear_key_head_dim
    parts = np.split(by_key_head, [size, 2 * size, by_key_head.shape[1] // 2 + size], 1)
    *qkv, gate = (part.reshape(-1, config.hidden_size) for part in parts)
    return {f"blk.{layer}.attn_qkv.weight": np.concatenate(qkv), f"blk.{layer}.attn_gate.weight": gate}


def of_qwen35(config, name, values):
    if "linear_attn" not in name:
        return values + 1 if "norm" in name else values
    if "norm" in name:
        return values
    values = -np.exp(values) if "A_log" in name else values.squeeze()
    if config.model_type == "qwen3_next":
        return values
    # The value heads go from [key head][its value head] to [its value head][key head].
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
    axis = int("out_proj" in name)
    first = 2 * key_heads * config.linear_key_head_dim if "qkv" in name or "conv1d" in name else 0
    tiled = np.arange(first, values.shape[axis]).reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1)
    return values.take([*range(first), *tiled.ravel()], axis)
