"""Writes quantised models of 0.5B to 1B random weights for speed comparisons: hybrid, with experts, and Gemma 4."""

import argparse
import shutil
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from benchmarks.peer_files import convert, quantise
from tests.tiny_models import write_gguf, write_tiny_model
from warmslot.models.loaders.gguf.header import read_header

QUANT_TYPES = ("Q4_K_M", "IQ4_NL")
_VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Qwen's would make the output matrix half of the model
_COMMON = {"vocab_size": 49152, "context": 32768, "dtype": "bfloat16", "num_key_value_heads": 2}
MODELS: dict[str, dict[str, Any]] = {
    "hybrid": {  # the layers of Qwen3.5-0.8B
        "family": "qwen3_5",
        "tied": True,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
        "num_attention_heads": 8,
        "head_dim": 256,
        "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "moe": {  # a token uses one expert in 16, as in Qwen3-30B-A3B
        "family": "qwen3_moe",
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 8,
        "head_dim": 128,
        "rope_parameters": {"rope_theta": 1e6},
        "num_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 256,
    },
    "gemma4": {  # a narrower and shallower E2B. Its per-layer embeddings are a quarter as wide, and 0.34B of its 1.1B
        "family": "gemma4",
        "tied": True,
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
    },
}


def gemma4_vocabulary(source: Path) -> dict[str, Any]:
    """Returns the GGUF keys of the real vocabulary and chat template, which llama.cpp's source tree holds."""
    keys = read_header(source / "models/ggml-vocab-gemma-4.gguf").section("tokenizer.ggml.")
    template = (source / "models/templates/google-gemma-4-31B-it.jinja").read_text()
    return {f"tokenizer.ggml.{key}": value for key, value in ({"pre": None} | keys).items()} | {
        "tokenizer.chat_template": template
    }


def write_unquantised(name: str, source: Path, scratch: Path) -> Path:
    folder = write_tiny_model(scratch / name, **_COMMON | MODELS[name])
    if name == "gemma4":
        return write_gguf(folder, scratch / f"{name}.gguf", metadata=gemma4_vocabulary(source))
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(_VOCABULARY, file), folder / file)
    return convert(source, folder, scratch / f"{name}.gguf", *["--no-mtp"] * (name == "hybrid"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source tree")
    parser.add_argument("llama_quantize", type=Path)
    parser.add_argument("out", type=Path, help="the folder for the files")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--types", nargs="+", default=QUANT_TYPES, help="llama-quantize's names for them")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.models:
        with tempfile.TemporaryDirectory(dir=arguments.out) as scratch:
            original = write_unquantised(name, arguments.source, Path(scratch))
            for quant_type in arguments.types:
                path = arguments.out / f"{name}-{quant_type.lower()}.gguf"
                print(quantise(arguments.llama_quantize, original, path, quant_type), flush=True)


if __name__ == "__main__":
    main()
