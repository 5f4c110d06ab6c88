"""What llama.cpp's converter writes for the models that the gguf package has no names for, or that have Mamba layers.

Each layout takes a configuration and a checkpoint's tensors, and returns the architecture, its keys and its tensors.
`benchmarks.peer_check` reads the real converter's files.
"""

import re

import gguf
import numpy as np

from tests.tiny_conversions import family_keys, family_tensors, of_qwen35

_INKLING_NAMES = {
    "embed": "token_embd",
    "embed_norm": "token_embd_norm",
    "unembed": "output",
    "norm": "output_norm",
    "attn_res.output_query": "output_res_query",
    "mlp_norm": "ffn_norm",
    "attn.wq_du": "attn_q",
    "attn.wk_dv": "attn_k",
    "attn.wv_dv": "attn_v",
    "attn.wr_du": "attn_rel",
    "attn.wo_ud": "attn_output",
    "attn.gate_attn": "attn_gate",
    "attn.attn_sink_proj": "attn_sink_proj",
    "attn.q_l2_clip.scale": "attn_q_clip",
    "attn.rel_l2_clip.scale": "attn_rel_clip",
    "attn.rel_logits_proj.proj": "attn_rel_bias",
    "attn_sconv": "attn_post_conv",
    "mlp_sconv": "ffn_post_conv",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.w13": "ffn_gate_up_exps",
    "mlp.experts.w2": "ffn_down_exps",
}


def own_layout(config):
    has_mamba = config.model_type == "granitemoehybrid" and "linear_attention" in config.layer_types
    layouts = {"qwen4_exp_text": _qwen4, "inkling2_loop_text": _inkling2, "nemotron_h": _nemotron}
    return (
        _granite
        if has_mamba
        else (layouts | dict.fromkeys(("glm4_moe_lite", "deepseek_v3"), _latent)).get(config.model_type)
    )


def _common_keys(config, eps):
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", None),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": getattr(config, "head_dim", None),
        "attention.value_length": getattr(config, "head_dim", None),
        "attention.layer_norm_rms_epsilon": eps,
    }


def _sigmoid_keys(config):
    return {
        "expert_count": config.n_routed_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_weights_scale": float(config.routed_scaling_factor),
        "expert_weights_norm": getattr(config, "norm_topk_prob", None),
        "expert_group_count": getattr(config, "n_group", None),
        "expert_group_used_count": getattr(config, "topk_group", None),
    }


def _named(config, architecture, tensors):
    """Stacks the experts, and applies the gguf package's table of names."""
    names, named = gguf.get_tensor_name_map(architecture, config.num_hidden_layers), {}
    for name, values in tensors.items():
        if match := re.fullmatch(r"(.+)\.(?:mlp|mixer)\.experts\.(\d+)(\..+)", name):
            if int(match[2]):
                continue
            every = (name.replace("experts.0.", f"experts.{expert}.") for expert in range(len(tensors)))
            values = np.stack([tensors[each] for each in every if each in tensors])
            name = f"{match[1].replace('backbone', 'model')}.mlp.experts{match[3]}"
        name = name.replace("correction_bias", "correction.bias").replace("dt_bias", "dt_proj.bias")
        named[names.get_name(name, try_suffixes=(".weight", ".bias")) or name] = np.ascontiguousarray(values)
    return named


def _qwen4(config, stored):
    keys = _common_keys(config, config.rms_norm_eps) | {"rope.freq_base": config.rope_parameters["rope_theta"]}
    config.intermediate_size, tensors, shards = None, {}, {}
    keys |= family_keys(config) | {
        "hyper_connection.count": config.hc_count,
        "hyper_connection.low_rank": config.hc_lowrank,
        "attention.indexer.head_count": config.indexer_n_heads,
        "attention.indexer.key_length": config.indexer_head_dim,
        "attention.indexer.top_k": config.indexer_budget,
        "attention.compress_ratios": [
            config.indexer_compress_ratio * ("linear" not in each) for each in config.layer_types
        ],
        "ple.layers": [layer - 1 for layer in config.ple_layer_ids],
        "ple.ngram_size": config.ngram_size,
        "ple.heads_per_ngram": config.heads_per_ngram,
        "ple.conv_kernel": config.ple_conv_kernel_size,
        "ple.eos_token_id": config.eos_token_id,
    }
    for name, values in stored.items():
        block = re.sub(r"model\.layers(\.\d+\.).*", r"blk\1", name)
        if match := re.search(r"shard_(\d+)", name):
            shards[int(match[1])] = values
        elif "ple_embedding" in name:
            keys["ple." + name.split(".")[-1].replace("ngram_heads", "head")] = values.tolist()
        elif "index_qk" in name:
            parts = np.split(values, [-config.indexer_head_dim])
            tensors |= {f"{block}indexer.{part}_proj.weight": own for part, own in zip("qk", parts, strict=True)}
        elif match := re.search(r"indexer\.([qk])_layernorm", name):
            tensors[f"{block}indexer.{match[1]}_norm.weight"] = values + 1
        elif match := re.search(r"ple\.(\w+?)(_proj)?\.weight", name):
            tensors[f"{block}ple_{match[1]}.weight"] = values.squeeze() + ("norm" in name)
        elif match := re.search(r"(attn|mlp)?_?hyper_connection\w*\.\w*(norm|down|up|inject)", name):
            stem = {"attn": f"{block}hc_attn", "mlp": f"{block}hc_ffn", None: "output_hc"}[match[1]]
            tensors[f"{stem}_{match[2]}.weight"] = values + ("norm" in name)
        else:
            tensors[name] = of_qwen35(config, name, values)
    for name in [name for name in tensors if name.endswith("_inject.weight")]:
        both = tensors.pop(name.replace("inject", "down")), tensors.pop(name)
        tensors[name.replace("inject", "down_inject")] = np.concatenate(both)
    tensors["per_layer_token_embd.weight"] = table = np.concatenate([shards[at] for at in sorted(shards)])
    return (
        "qwen4exp",
        keys | {"embedding_length_per_layer_input": table.shape[1]},
        _named(config, gguf.MODEL_ARCH.QWEN35MOE, tensors),
    )


def _inkling2(config, stored):
    are_local = [kind == "hybrid_sliding" for kind in config.layer_types]
    keys = _common_keys(config, config.rms_norm_eps) | _sigmoid_keys(config)
    for key, name in ("head_count", "num_attention_heads"), ("head_count_kv", "num_key_value_heads"):
        keys[f"attention.{key}"] = [getattr(config, "swa_" * each + name) for each in are_local]
    keys |= {
        "attention.key_length_swa": config.swa_head_dim,
        "attention.sliding_window": config.sliding_window_size,
        "attention.sliding_window_pattern": are_local,
        "attention.relative_length": config.d_rel,
        "attention.relative_extent": config.rel_extent,
        "attention.qk_clip": config.qk_l2_clip_threshold,
        "attention.relative_clip": config.rel_l2_clip_threshold,
        "attention.log_scale_floor": config.log_scaling_n_floor,
        "attention.log_scale_alpha": config.log_scaling_alpha,
        "shortconv.l_cache": config.conv_kernel_size,
        "activation.situ_beta": config.mlp_gate_softcap,
        "activation.situ_linear_beta": config.mlp_up_softcap,
        "attn_res.block_size": config.n_layers_per_attn_res_block,
        "final_logit_softcapping": config.final_logit_softcapping,
        "loop.start": config.loop_layer_index_start,
        "loop.end": config.loop_layer_index_end,
        "loop.count": config.loop_num_passes,
        "loop.gate_rank": config.loop_gate_rank,
    }
    of_q, of_kv = (stored.pop(f"model.llm.middle_cycle_cross_pass_{part}queries") for part in ("", "kv_"))
    tensors = {
        f"blk.{config.loop_layer_index_start + at // 2}.loop_msg_query.weight": np.stack(
            [of_q[at], *of_kv[at : at + 2], of_q[at + 1]]
        )
        for at in range(0, len(of_q), 2)
    }
    for name, values in stored.items():
        layer, module = re.fullmatch(r"model\.llm\.(?:layers\.(\d+)\.)?(.+?)(?:[._]weight)?", name).groups()
        if match := re.fullmatch(r"attn_res\.(attn|mlp)_queries\.(\d+)", module):
            layer, module = int(match[2]) + (match[1] == "attn"), f"{match[1].replace('mlp', 'ffn')}_res_query"
        elif match := re.fullmatch(r"controllers\.(\w+)\.(\w+)", module):
            module = f"loop_{ {'attn': 'q', 'mlp': 'ffn'}.get(match[1], match[1]) }_ctrl_{match[2]}"
        elif module == "mlp.experts.w13":
            values = np.concatenate([values[:, ::2], values[:, 1::2]], 1)
        elif module.endswith(("static_w", "proj.proj")):
            values = values[:: -1 if module.endswith("static_w") else 1].T
        elif module.endswith("sconv"):
            values = values[:, 0]
        module = re.sub(r"attn\.(\w)_sconv(\.static_w|\.weight)?", r"attn_\1_conv", _INKLING_NAMES.get(module, module))
        module = re.sub(r"(\w)_input_norm", r"attn_\1_inp_norm", module)
        name = "exp_probs_b.bias" if module == "mlp.gate.bias" else f"{module}.weight"
        tensors[name if layer is None else f"blk.{layer}.{name}"] = np.ascontiguousarray(values)
    return "inkling2_loop", keys, tensors


def _latent(config, stored):
    rope, nope, tensors = config.rope_parameters, config.qk_nope_head_dim, {}
    keys = _common_keys(config, config.rms_norm_eps) | _sigmoid_keys(config)
    keys |= {
        "attention.head_count_kv": 1,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": nope + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "leading_dense_block_count": config.first_k_dense_replace,
        "expert_shared_count": config.n_shared_experts,
        "rope.dimension_count": config.qk_rope_head_dim,
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope["rope_type"] == "yarn":
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        keys["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"] / 10
    for name, values in stored.items():
        if "kv_b_proj" in name:
            of_keys, of_values = np.split(values.reshape(config.num_attention_heads, -1, values.shape[1]), [nope], 1)
            tensors |= {name.replace("kv_b", "k_b"): of_keys.mT, name.replace("kv_b", "v_b"): of_values}
        else:
            tensors[name] = values
    return "deepseek2", keys, _named(config, gguf.MODEL_ARCH.DEEPSEEK2, tensors)


def _with_mamba(config, keys, stored, groups, state_size, heads, head_size):
    """Also puts the two rows of each RoPE pair side by side, as the converter does although nothing is rotated."""
    keys |= {"ssm.conv_kernel": 4, "ssm.state_size": state_size, "ssm.group_count": groups}
    keys |= {"ssm.inner_size": heads * head_size, "ssm.time_step_rank": heads}
    keys["attention.head_count_kv"] = [config.num_key_value_heads * ("full" in each) for each in config.layer_types]
    size = keys["attention.key_length"] or config.hidden_size // config.num_attention_heads
    for name, values in stored.items():
        if name.endswith(("A_log", ".D")):
            stored[name] = (-np.exp(values) if name.endswith("A_log") else values)[:, None]
        elif name.endswith(("mixer.norm.weight", "mamba.norm.weight")):
            stored[name] = values.reshape(groups, -1)
        elif name.endswith(("q_proj.weight", "k_proj.weight")):
            stored[name] = values.reshape(-1, 2, size // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        elif name.endswith("conv1d.weight"):
            stored[name] = values[:, 0]


def _nemotron(config, stored):
    keys, has_experts = _common_keys(config, config.layer_norm_epsilon), "moe" in config.layer_types
    _with_mamba(
        config, keys, stored, config.n_groups, config.ssm_state_size, config.mamba_num_heads, config.mamba_head_dim
    )
    sizes = {"moe": config.moe_intermediate_size, "mlp": config.intermediate_size}
    keys["feed_forward_length"] = [sizes.get(kind, 0) for kind in config.layer_types]
    if has_experts:
        keys |= _sigmoid_keys(config) | {"moe_latent_size": config.moe_latent_size}
        keys["expert_shared_feed_forward_length"] = config.moe_shared_expert_intermediate_size
    tensors = _named(config, gguf.MODEL_ARCH.NEMOTRON_H_MOE, stored)
    return "nemotron_h" + "_moe" * has_experts, keys, tensors


def _granite(config, stored):
    keys = _common_keys(config, config.rms_norm_eps) | family_keys(config)
    _with_mamba(
        config, keys, stored, config.mamba_n_groups, config.mamba_d_state, config.mamba_n_heads, config.mamba_d_head
    )
    return "granitehybrid", keys, _named(config, gguf.MODEL_ARCH.GRANITE_HYBRID, family_tensors(config, stored))
