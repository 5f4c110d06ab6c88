"""Rearranges a tiny model's folder, as transformers saved it, into the layout that its family is published in."""

import json
import re

import numpy as np
from safetensors.numpy import load_file, save_file


def as_published(folder):
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    if config["model_type"].startswith("qwen3_5"):
        config, tensors = _as_qwen35(config, tensors)
    elif config["model_type"] == "qwen3_next":
        tensors |= _head_tensors(config, tensors)
    elif config["model_type"] == "ministral3":
        config, tensors = as_mistral3(config, tensors)
    elif config["model_type"] == "granitemoehybrid":
        config["layer_types"] = ["attention" if "full" in kind else "mamba" for kind in config["layer_types"]]
    elif config["model_type"] == "qwen4_exp_text":
        config["layer_types"] = [kind.replace("indexed", "full") for kind in config["layer_types"]]
        tensors |= _qwen4_head(config, tensors)
    elif config["model_type"] in ("glm4_moe_lite", "nemotron_h"):
        config["num_nextn_predict_layers"] = 1
        tensors |= (_nemotron_head if "layers_block_type" in config else _glm_head)(config, tensors)
    elif config["model_type"] == "inkling2_loop_text":
        names = {"core_start": "layer_index_start", "core_end": "layer_index_end"}
        names |= {name: name for name in ("num_passes", "gate_rank")}
        config["loop_config"] = {name: config.pop(f"loop_{own}") for name, own in names.items()} | {"is_varloop": False}
    elif config["model_type"] == "gemma3_text":  # transformers would take Gemma's tokenizer, which adds tokens
        settings = json.loads((path := folder / "tokenizer_config.json").read_text())
        path.write_text(json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    elif config["model_type"] == "gpt_oss":
        config["quantization_config"] = {"quant_method": "mxfp4"}
        _pack_experts(tensors)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def as_mistral3(config, tensors):
    """The text half of a vision model, with one tensor of each module of the other half."""
    del config["architectures"]
    outer = {"architectures": ["Mistral3ForConditionalGeneration"], "model_type": "mistral3", "text_config": config}
    others = "vision_tower.ln_pre.weight", "multi_modal_projector.norm.weight"
    text = {f"language_model.{name}": values for name, values in tensors.items()}
    return outer, text | {name: np.ones(32, np.float32) for name in others}


def _head_tensors(config, tensors):
    hidden, block = config["hidden_size"], f"model.layers.{config['layer_types'].index('full_attention')}."
    draft = {name.replace(block, "mtp.layers.0."): values for name, values in tensors.items() if name.startswith(block)}
    draft["mtp.fc.weight"] = np.random.default_rng(0).standard_normal((hidden, 2 * hidden), np.float32)
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        draft[f"mtp.{norm}.weight"] = np.zeros(hidden, np.float32)
    return draft


def _copied(tensors, module, to):
    return {to + name.partition(module)[2]: values for name, values in tensors.items() if module in name}


def _head_inputs(config, stem):
    hidden = config["hidden_size"]
    norms = dict.fromkeys((f"{stem}enorm.weight", f"{stem}hnorm.weight"), np.ones(hidden, np.float32))
    return norms | {f"{stem}eh_proj.weight": np.ones((hidden, 2 * hidden), np.float32)}


def _qwen4_head(config, tensors):
    hidden, block = config["hidden_size"], f"layers.{config['layer_types'].index('full_attention')}."
    head = _copied(tensors, block, "mtp.layers.0.") | _copied(tensors, "connection_mixer", "mtp.hyper_connection_mixer")
    for part, streams in ("embedding", 1), ("hidden", config["hc_count"]):
        head[f"mtp.fc_{part}.weight"] = np.eye(hidden, dtype=np.float32)
        head[f"mtp.pre_fc_norm_{part}.weight"] = np.zeros(streams * hidden, np.float32)
    return head


def _glm_head(config, tensors):
    count = config["num_hidden_layers"]
    head = _copied(tensors, f"layers.{count - 1}.", stem := f"model.layers.{count}.") | _head_inputs(config, stem)
    for module, name in ("model.norm", "shared_head.norm"), ("lm_head", "shared_head.head"), ("embed_tokens",) * 2:
        head |= _copied(tensors, module, stem + name)
    return head


def _nemotron_head(config, tensors):
    head = _head_inputs(config, "mtp.layers.0.") | _copied(tensors, "norm_f", "mtp.layers.1.final_layernorm")
    for at, kind in enumerate(("full_attention", "moe")):
        head |= _copied(tensors, f"layers.{config['layers_block_type'].index(kind)}.", f"mtp.layers.{at}.")
    return head


def _as_qwen35(config, tensors):
    """The text half of a vision model, with fused experts, and with an MTP block whose experts are not fused."""
    draft = _head_tensors(config, tensors)
    for stem in {match[0] for name in tensors if (match := re.match(r".+\.experts", name))}:
        gate, up, down = (
            np.stack([tensors.pop(f"{stem}.{expert}.{part}_proj.weight") for expert in range(config["num_experts"])])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{stem}.gate_up_proj": np.concatenate([gate, up], 1), f"{stem}.down_proj": down}
    outer = {
        "architectures": [config.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")],
        "model_type": config["model_type"].removesuffix("_text"),
        "tie_word_embeddings": config["tie_word_embeddings"],
        "text_config": config | {"mtp_num_hidden_layers": 1},
    }
    return outer, {re.sub(r"^model\.", "model.language_model.", name): v for name, v in tensors.items()} | draft


def _pack_experts(tensors):
    """Random MXFP4 in their place. Its scales suit rows of 256."""
    rng = np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith("_proj") and "experts" in name]:
        count, columns, rows = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = rng.integers(0, 256, (count, rows, columns // 32, 16), np.uint8)
        tensors[f"{name}_scales"] = rng.integers(120, 123, blocks.shape[:-1], np.uint8)
