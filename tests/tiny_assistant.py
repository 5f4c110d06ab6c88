"""Tiny Gemma 4 assistants with seeded random weights, as Hugging Face folders and as GGUF files."""

import json
import shutil
from pathlib import Path

from tests.tiny_models import write_gguf

_OF_TARGET = ("vocab_size", "max_position_embeddings", "sliding_window", "rope_parameters", "attention_k_eq_v")


def write_assistant(folder: Path, target: Path, *, seed=1, text=None, **config) -> Path:
    """For a tiny Gemma 4's folder. Keywords go into the configuration, and `text` into its text_config."""
    import torch
    import transformers

    theirs = transformers.AutoConfig.from_pretrained(target).get_text_config()
    local, full = (theirs.per_layer_config[at] for at in (0, theirs.num_hidden_layers - 1))
    own = {key: value for key, value in theirs.to_dict().items() if key in _OF_TARGET} | {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": local.num_key_value_heads,
        "num_global_key_value_heads": full.num_key_value_heads,
        "head_dim": local.head_dim,
        "global_head_dim": full.head_dim,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
    }
    settings = {"model_type": "gemma4_assistant", "backbone_hidden_size": theirs.hidden_size} | config
    settings |= {"text_config": json.loads(json.dumps(own | (text or {})))}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        scale = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 or "q_norm" in name else 1
        parameter.data = scale * (noise if parameter.ndim > 1 else 0.3 * noise + 1)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.2, generator=generator)
        elif name.endswith("token_ordering"):
            buffer.copy_(torch.randperm(len(buffer), generator=generator))
    model.save_pretrained(folder)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(target / name, folder)
    return folder


def write_assistant_gguf(folder: Path, path: Path, weight_type="f32") -> Path:
    """As llama.cpp's converter does, it leaves the clusters out."""
    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"]

    def edit(tensors):
        for name in [name for name in tensors if name.startswith("masked_embedding.")]:
            del tensors[name]
        for name in "pre_projection.weight", "post_projection.weight":
            tensors[f"nextn.{name}"] = tensors.pop(name)

    keys = {"embedding_length_out": config["backbone_hidden_size"], "nextn_predict_layers": text["num_hidden_layers"]}
    metadata = {f"gemma4-assistant.{key}": value for key, value in keys.items()}
    return write_gguf(folder, path, weight_type, metadata=metadata, edit=edit, named_as="gemma4-assistant")
