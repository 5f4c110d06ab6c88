"""Writes a quantised Gemma 4 of 1.1B random weights for speed comparisons."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.peer_files import quantise
from tests.tiny_models import write_gguf, write_tiny_model
from warmslot.models.loaders.gguf.header import read_header

# This is a narrower and shallower E2B. Its per-layer embeddings are a quarter as wide, and 0.34B of its weights.
CONFIG: dict[str, Any] = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 262144),
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "hidden_size_per_layer_input": 64,
    "num_hidden_layers": 20,
    "num_kv_shared_layers": 10,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "rope_parameters": None,
    "final_logit_softcapping": 30.0,
}


def gemma4_vocabulary(source: Path) -> dict[str, Any]:
    """Returns the GGUF keys of the real vocabulary and chat template, which llama.cpp's source tree holds."""
    keys = read_header(source / "models/ggml-vocab-gemma-4.gguf").section("tokenizer.ggml.")
    template = (source / "models/templates/google-gemma-4-31B-it.jinja").read_text()
    return {f"tokenizer.ggml.{key}": value for key, value in ({"pre": None} | keys).items()} | {
        "tokenizer.chat_template": template
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.random_gemma4", description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source tree")
    parser.add_argument("llama_quantize", type=Path)
    parser.add_argument("out", type=Path, help="the folder for the files")
    parser.add_argument("--types", nargs="+", default=["Q4_K_M"], help="llama-quantize's names for them")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.out) as scratch:
        folder = write_tiny_model(Path(scratch, "hf"), "gemma4", dtype="bfloat16", tied=True, context=32768, **CONFIG)
        original = write_gguf(folder, Path(scratch, "f16.gguf"), metadata=gemma4_vocabulary(arguments.source))
        for quant_type in arguments.types:
            path = arguments.out / f"gemma4-{quant_type.lower()}.gguf"
            print(quantise(arguments.llama_quantize, original, path, quant_type), flush=True)


if __name__ == "__main__":
    main()
