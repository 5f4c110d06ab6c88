"""Tiny Qwen3.5 models with an MTP head of seeded random weights."""

import json
import re
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.multimodal.models import write_projector, write_vision_model
from tests.tiny_models import write_gguf


def add_head(folder: Path, seed=0) -> Path:
    """To a folder of `write_tiny_model` or `write_vision_model`, under the published names."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    text, rng = config.get("text_config", config), np.random.default_rng(seed)
    hidden, layer = text["hidden_size"], text["layer_types"].index("full_attention")
    in_block = {name: re.fullmatch(rf"model\.(?:language_model\.)?layers\.{layer}\.(.+)", name) for name in tensors}
    shapes = {f"layers.0.{match[1]}": tensors[name].shape for name, match in in_block.items() if match}
    shapes |= {f"{norm}.weight": (hidden,) for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    for name, shape in sorted((shapes | {"fc.weight": (hidden, 2 * hidden)}).items()):
        tensors[f"mtp.{name}"] = rng.standard_normal(shape, np.float32) * (shape[-1] ** -0.5 if shape[1:] else 0.3)
    text["mtp_num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def write_model_and_projector(folder: Path, weight_type="iq4_nl") -> tuple[Path, Path]:
    """GGUF files, named as the 27B model's are: a hybrid with heads of 64 and a context of 262,144, and its mmproj."""
    source = add_head(write_vision_model(folder / "source", "qwen"))
    model = folder / f"Qwen3.8-27B-{weight_type.upper()}.gguf"
    write_gguf(source, model, weight_type, metadata={"qwen35.context_length": 262_144})
    return model, write_projector(source, folder / "mmproj-F16.gguf", "f16")
