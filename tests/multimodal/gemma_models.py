"""Tiny Gemma models that read images, with seeded random weights, and their projectors as GGUF files."""

import json
import re

import gguf
import numpy as np
import tokenizers

from tests.families import real
from tests.tiny_models import FAMILIES, write_gguf, write_tiny_model

FORMS = ("gemma3", "gemma4", "gemma4_moe", "gemma4_unified")
"""Of Gemma 4, the first is like E2B, the second like 26B-A4B, and the last like 12B."""

VOCAB_SIZE = 352
SIDE, CELL = 48, 6  # in pixels: Gemma 3's square, and a token of Gemma 4
TOKENS = 70  # Gemma 4's budget. Gemma 3 has 36, so both have more than the window of 24.
_MARKERS = {
    "gemma3": ["<start_of_image>", "<image_soft_token>", "<end_of_image>", "<start_of_turn>", "<end_of_turn>"],
    "gemma4": ["<|image>", "<|image|>", "<image|>", "<|turn>", "<turn|>", "<|channel>", "<channel|>"],
}
_PREPROCESSORS = {
    "gemma3": {"size": {"height": SIDE, "width": SIDE}, "image_seq_length": 36, "image_mean": [0.4, 0.5, 0.6]}
    | {"image_std": [0.3, 0.5, 0.4]},
    "gemma4": {"patch_size": 2, "max_soft_tokens": TOKENS, "image_mean": [0.0] * 3, "image_std": [1.0] * 3},
}


def write_gemma(folder, form, **text):
    """Further keywords go into the text model's configuration."""
    import torch
    import transformers

    write_tiny_model(folder, num_hidden_layers=1)  # for its tokenizer
    tokenizer, family = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), form[:6]
    tokenizer.add_special_tokens(["<pad>", *_MARKERS[family]])
    tokenizer.add_tokens(["\n\n", "\n\n\n"])
    tokenizer.add_tokens([f"<unused{number}>" for number in range(VOCAB_SIZE - tokenizer.get_vocab_size())])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {
        "tokenizer_class": "PreTrainedTokenizerFast"
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = _config(form, text, tokenizer.token_to_id(_MARKERS[family][1]))
    model, generator = transformers.AutoModelForImageTextToText.from_config(config), torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim > 1:
            tensor.copy_(noise / (1 if "pos" in name else tensor[0].numel() ** 0.5))
        elif name.endswith(("_min", "_max")):
            tensor.copy_((1.5 + 0.2 * noise) * (1 if name.endswith("_max") else -1))
        elif "q_norm" in name and family == "gemma4":  # nothing else scales its attention's scores
            tensor.copy_((0.3 * noise + 1) / len(noise) ** 0.5)
        else:
            adds_one = family == "gemma3" and "vision_tower" not in name
            tensor.copy_(0.3 * noise + (not name.endswith("bias") and not adds_one))
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(_PREPROCESSORS[family]))
    (folder / "chat_template.jinja").write_text(real(family))
    return folder


def _config(form, changes, image_token):
    import transformers

    text = {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 4096}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
    text = json.loads(json.dumps(text | FAMILIES["gemma4_moe" if form == "gemma4_unified" else form] | changes))
    tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    if form == "gemma3":
        tower |= {"image_size": SIDE, "patch_size": 4, "vision_use_head": False}
        text["final_logit_softcapping"] = None  # as published; with images, transformers would ignore it
        return transformers.Gemma3Config(
            text_config=text, vision_config=tower, mm_tokens_per_image=36, image_token_index=image_token
        )
    if form == "gemma4_unified":
        text = {key: value for key, value in text.items() if not re.search("model_type|moe|experts|per_layer", key)}
        tower = {"patch_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 300}
        return transformers.Gemma4UnifiedConfig(
            text_config=text, vision_config=tower, audio_config={}, image_token_id=image_token
        )
    is_small = form == "gemma4"
    text["vocab_size_per_layer_input"] = VOCAB_SIZE
    text.setdefault("use_bidirectional_attention", None if is_small else "vision")
    tower |= {"patch_size": 2, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 900}
    tower |= {"use_clipped_linears": is_small, "standardize": not is_small}
    return transformers.Gemma4Config(text_config=text, vision_config=tower, image_token_id=image_token)


def with_published_names(folder):
    """transformers no longer saves Gemma 3's encoder under `vision_model`, which llama.cpp's converter needs."""
    from safetensors.numpy import load_file, save_file

    stored = load_file(path := folder / "model.safetensors")
    save_file(
        {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in stored.items()}, path
    )
    return folder


def write_text_half(folder, path):
    def drop_the_rest(tensors):
        for name in [name for name in tensors if re.search("vision|audio|multi_modal", name)]:
            del tensors[name]

    return write_gguf(folder, path, "f32", edit=drop_the_rest)


def projector_keys(form):
    """Returns the keys that llama.cpp's converter writes for a tiny model."""
    keys = {"image_size": 224, "patch_size": 2, "embedding_length": 32, "block_count": 2, "attention.head_count": 2}
    keys |= {key: _PREPROCESSORS[form[:6]][key] for key in ("image_mean", "image_std")}
    keys |= {"attention.layer_norm_epsilon": 1e-6} | {
        "gemma3": {"image_size": SIDE, "patch_size": 4, "projector.scale_factor": 2},
        "gemma4_unified": {"projector_type": "gemma4uv", "block_count": 0, "attention.head_count": 0},
    }.get(form, {"projector_type": "gemma4v"})
    return {f"clip.vision.{key}": value for key, value in keys.items()} | (
        {"clip.projector_type": "gemma3"} if form == "gemma3" else {}
    )


def write_gemma_projector(folder, form, path, edit=None):
    from safetensors.numpy import load_file

    writer = gguf.GGUFWriter(path, "clip")
    for key, value in projector_keys(form).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    stored = load_file(folder / "model.safetensors")
    tensors = dict(filter(None, (_converted(name, values) for name, values in stored.items())))
    if edit:
        edit(tensors)
    for name, values in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


_RENAMED = {
    r"^(model\.)?(vision_tower|vision_embedder)\.(vision_model\.)?": "v.",
    r"^(model\.)?(multi_modal_projector\.mm_|embed_vision\.)": "mm.",
    r"^model\.embed_audio\.": "mm.a.",
    r"encoder\.layers": "blk",
    r"embedding_projection\.weight|input_projection_weight": "input_projection.weight",
    r"embeddings\.patch_embedding|patch_embedder\.input_proj|patch_dense": "patch_embd",
    r"embeddings\.position_embedding": "position_embd",
    r"patch_embedder\.position_embedding_table|pos_embedding": "position_embd.weight",
    r"\.linear\.": ".",
    r"patch_ln": "patch_norm.",
    r"pos_norm": "patch_norm.3",
    r"self_attn\.o(ut)?_proj": "attn_out",
    r"self_attn\.([qkv])(_proj)?": r"attn_\1",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
    r"layer_norm1|input_layernorm": "ln1",
    r"layer_norm2|pre_feedforward_layernorm": "ln2",
    r"post_attention_layernorm": "attn_post_norm",
    r"post_feedforward_layernorm": "ffn_post_norm",
    r"post_layernorm": "post_ln",
}


def _converted(name, values):
    if "language_model" in name or "lm_head" in name:
        return None
    if "input_proj.weight" in name:
        values = values.reshape(-1, 2, 2, 3).transpose(0, 3, 1, 2)
    elif "patch_dense.weight" in name or "patch_ln1" in name:
        values = values.reshape(*values.shape[:-1], -1, 3).swapaxes(-1, -2).reshape(values.shape)
    elif name.endswith("pos_embedding"):
        values = values.swapaxes(0, 1)
    elif "soft_emb_norm" in name:
        values = values + 1
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name, np.atleast_1d(values)
