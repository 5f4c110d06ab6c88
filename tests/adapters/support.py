"""Random LoRA adapters as PEFT and llama.cpp's converter save them, and the models that merging them gives."""

import json
import re
import shutil

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

from warmslot.models.loaders.gguf.header import read_header

LINEAR = r"(_proj(_\w+)?|lm_head|_linear)\.weight$"


def write_peft(model, folder, seed=0, rank=6, targets=LINEAR, **config):
    rng, tensors = np.random.default_rng(seed), {}
    for name, values in load_file(model / "model.safetensors").items():
        if re.search(targets, name) and values.ndim == 2 and ".experts." not in name:
            rows, columns = values.shape
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{stem}.lora_A.weight"] = rng.standard_normal((rank, columns), np.float32) / columns**0.5
            tensors[f"{stem}.lora_B.weight"] = rng.standard_normal((rows, rank), np.float32) * 0.05
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 12} | config))
    return folder


def halves(adapter):
    tensors = load_file(adapter / "adapter_model.safetensors")
    for name in filter(lambda name: ".lora_A." in name, tensors):
        module = name.removeprefix("base_model.model.").replace(".lora_A.", ".")
        yield module, tensors[name], tensors[name.replace("_A.", "_B.")]


def write_merged(model, folder, *scaled):
    """Each adapter comes with the factor of its product."""
    shutil.copytree(model, folder)
    tensors = load_file(model / "model.safetensors")
    for adapter, factor in scaled:
        for module, down, up in halves(adapter):
            tensors[module] = tensors[module] + np.float32(factor) * up @ down
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_gguf_adapter(adapter, model_gguf, path):
    """Converts an adapter of the tiny Llama, whose queries and keys GGUF interleaves."""
    metadata, names = read_header(model_gguf).metadata, gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    writer, size = (
        gguf.GGUFWriter(path, "llama"),
        metadata["llama.embedding_length"] // metadata["llama.attention.head_count"],
    )
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 12)
    for module, down, up in halves(adapter):
        if re.search("[qk]_proj", module):
            up = up.reshape(-1, 2, size // 2, up.shape[1]).swapaxes(1, 2).reshape(up.shape)
        writer.add_tensor(f"{names.get_name(module, try_suffixes=['.weight'])}.lora_a", down)
        writer.add_tensor(f"{names.get_name(module, try_suffixes=['.weight'])}.lora_b", up)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
