"""Writes a small Llama with random weights as a Hugging Face folder. Its tokens are bytes."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers
from tokenizers import decoders, pre_tokenizers

VOCAB_SIZE = 256


def write_small_model(folder: Path, is_toy: bool = False) -> Path:
    """Writes a random Llama with two query heads for each KV head. `is_toy` makes it fit the CUDA simulator."""
    layers, hidden_size, head_size = (1, 64, 32) if is_toy else (4, 512, 128)
    config = {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden_size,
        "intermediate_size": 2 * hidden_size,
        "num_attention_heads": hidden_size // head_size,
        "num_key_value_heads": hidden_size // head_size // 2,
        "vocab_size": VOCAB_SIZE,
        "max_position_embeddings": 8192,
    }
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(_tensors(layers, hidden_size), folder / "model.safetensors")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def _tensors(layers: int, width: int) -> dict[str, np.ndarray]:
    block = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (width // 2, width),
        "self_attn.v_proj": (width // 2, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (2 * width, width),
        "mlp.up_proj": (2 * width, width),
        "mlp.down_proj": (width, 2 * width),
    }
    shapes = {"model.embed_tokens": (VOCAB_SIZE, width), "model.norm": (width,), "lm_head": (VOCAB_SIZE, width)}
    shapes |= {f"model.layers.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    rng = np.random.default_rng(0)
    return {
        f"{name}.weight": rng.normal(len(shape) == 1, shape[-1] ** -0.5, shape).astype(np.float16)
        for name, shape in shapes.items()
    }
