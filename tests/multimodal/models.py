"""Tiny vision models with seeded random weights, as Hugging Face folders, and their projectors as GGUF files."""

import json
import re

import gguf
import numpy as np
import tokenizers

from tests.families import TEMPLATES, TEXT_TOKENS
from tests.tiny_models import FAMILIES, write_tiny_model

TILE, CELL = 32, 8  # in pixels; a tile has 2 x 2 tokens
VOCAB_SIZE = 384
MARKERS = {
    "smol": [
        *("<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>"),
        *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    ],
    "qwen": ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"],
    "pixtral": ["[IMG]", "[IMG_BREAK]", "[IMG_END]", "[INST]", "[/INST]"],
}
QWEN3_VL = "qwen3vl", "qwen3vlmoe"
DEEPSTACK_BLOCKS = [1, 2]  # of four
MARKERS |= dict.fromkeys([*QWEN3_VL, "qwen4"], MARKERS["qwen"])
_TEMPLATES = {"smol": "smolvlm.jinja", "qwen": "qwen3_5_nothink.jinja"} | dict.fromkeys(QWEN3_VL, "qwen3_vl.jinja")
_TEMPLATES |= {"pixtral": "mistral_medium_3_5.jinja", "qwen4": "qwen3_5_nothink.jinja"}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
_PREPROCESSORS = {
    "smol": {"size": {"longest_edge": 3 * TILE}, "max_image_size": {"longest_edge": TILE}},
    "qwen": {"size": {"shortest_edge": 4 * CELL**2, "longest_edge": 300 * CELL**2}, "patch_size": 4, "merge_size": 2},
    "pixtral": {"size": {"longest_edge": 12 * CELL}, "patch_size": 4},
}
_PREPROCESSORS |= dict.fromkeys([*QWEN3_VL, "qwen4"], _PREPROCESSORS["qwen"])


def write_vision_model(folder, family, seed=0, edit_config=None):
    import torch
    import transformers

    write_tiny_model(folder, num_hidden_layers=1)  # for its tokenizer
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKERS[family])
    tokenizer.add_tokens(TEXT_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = _config(family, tokenizer.token_to_id)
    if edit_config:
        edit_config(config)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            columns = parameter.shape[-1] if "experts" in name else parameter[0].numel()
            parameter.data = noise / (1 if "pos" in name else columns**0.5)
        elif name.endswith("A_log"):
            parameter.data = torch.linspace(-5, -1, len(noise))
        else:
            is_norm = "norm" in name or "ln_pre" in name
            adds_one = family in ("qwen", "qwen4") and "language_model" in name and "linear_attn" not in name
            parameter.data = 0.3 * noise + (is_norm and name.endswith("weight") and not adds_one)
    model.save_pretrained(folder)
    if family == "qwen3vlmoe":
        transpose_experts(folder)  # as they are published
    (folder / "preprocessor_config.json").write_text(json.dumps(_PREPROCESSORS[family] | _COLOURS))
    template = (TEMPLATES / _TEMPLATES[family]).read_text()
    (folder / "chat_template.jinja").write_text(re.sub("{today}|{yesterday}", "", template))  # only we fill these
    return folder


def transpose_experts(folder):
    from safetensors.numpy import load_file, save_file

    tensors = load_file(path := folder / "model.safetensors")
    save_file(tensors | {name: each.mT.copy() for name, each in tensors.items() if ".experts." in name}, path)


def _config(family, token_id):
    import transformers

    text = {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}
    text |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    tower = {"hidden_size": 32, "intermediate_size": 64, "patch_size": 4}
    if family == "smol":
        return transformers.Idefics3Config(
            text_config=text | FAMILIES["llama"],
            vision_config=tower | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": TILE},
            scale_factor=4,
            image_token_id=token_id("<image>"),
            pad_token_id=0,
        )
    if family == "pixtral":
        tower |= {"num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 12 * CELL, "hidden_act": "silu"}
        return transformers.Mistral3Config(
            text_config=json.loads(json.dumps(text | FAMILIES["ministral3"] | {"max_position_embeddings": 2048})),
            vision_config=tower | {"model_type": "pixtral"},
            image_token_index=token_id("[IMG]"),
            tie_word_embeddings=False,
        )
    tower |= {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 36}
    kind, own = transformers.Qwen3_5Config, FAMILIES["qwen3_5"]
    if family == "qwen4":
        kind, own = transformers.Qwen4ExpConfig, FAMILIES["qwen4_exp"]
    if family in QWEN3_VL:
        tower |= {"depth": 4, "deepstack_visual_indexes": DEEPSTACK_BLOCKS}
        rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
        kind, own = transformers.Qwen3VLConfig, {"num_hidden_layers": 3, "head_dim": 32, "rope_parameters": rope}
    if family == "qwen3vlmoe":
        kind = transformers.Qwen3VLMoeConfig
        own |= {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "tie_word_embeddings": False}
    return kind(
        text_config=json.loads(json.dumps(text | own)),
        vision_config=tower,
        vision_start_token_id=token_id("<|vision_start|>"),
        image_token_id=token_id("<|image_pad|>"),
        vision_end_token_id=token_id("<|vision_end|>"),
        video_token_id=token_id("<|video_pad|>"),
    )


def write_projector(folder, path, weight_type="f32", *, metadata=None, edit=None):
    """Writes a projector with the keys, names and types that llama.cpp's converter gives it."""
    from safetensors.numpy import load_file

    config = json.loads((folder / "config.json").read_text())
    tower, is_smol = config["vision_config"], config["model_type"] == "idefics3"
    keys = {"projection_dim": 64, "patch_size": tower["patch_size"], "embedding_length": tower["hidden_size"]}
    blocks, taken = tower.get("depth", 2), tower.get("deepstack_visual_indexes", [])
    keys |= {"feed_forward_length": tower["intermediate_size"], "block_count": blocks, "attention.head_count": 2}
    keys |= _COLOURS | {"attention.layer_norm_epsilon": 1e-6}
    if is_smol:
        keys |= {"image_size": TILE, "projector.scale_factor": 4, "preproc_image_size": 3 * TILE}
    else:
        keys |= {
            "image_size": 24,
            "spatial_merge_size": 2,
            "is_deepstack_layers": [at in taken for at in range(blocks)],
        }
    keys = {f"clip.vision.{key}": value for key, value in keys.items()}
    keys |= {"general.type": "mmproj", "clip.has_vision_encoder": True, "clip.use_gelu": True}
    keys |= {"clip.projector_type": "idefics3" if is_smol else "qwen3vl_merger"} | (metadata or {})
    writer = gguf.GGUFWriter(path, "clip")
    for key, value in keys.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    tensors = dict(_projector_tensors(load_file(folder / "model.safetensors")))
    if edit:
        edit(tensors)
    for name, values in tensors.items():
        kind = gguf.GGMLQuantizationType[weight_type.upper() if values.ndim == 2 and "embd" not in name else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _projector_tensors(stored):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 4)
    merger = {"visual.merger.norm": "v.post_ln", "visual.merger.linear_fc1": "mm.0", "visual.merger.linear_fc2": "mm.2"}
    for name, values in stored.items():
        module, _, part = name.replace("model.visual.", "visual.").rpartition(".")
        if values.ndim == 5:
            yield from (("v.patch_embd.weight", values[:, :, 0]), ("v.patch_embd.weight.1", values[:, :, 1]))
        elif "deepstack" in name:
            *_, index, own = module.split(".")
            yield f"v.deepstack.{DEEPSTACK_BLOCKS[int(index)]}.{own.removeprefix('linear_')}.{part}", values
        elif new_name := merger.get(module) or names.get_name(module):
            yield f"{new_name}.{part}", values
