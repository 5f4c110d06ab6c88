"""Writes a Q4_K_M model of about 1B random weights for each of some families, with llama.cpp's own tools."""

import argparse
import shutil
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.peer_files import convert, quantise
from tests.tiny_checkpoints import as_published
from tests.tiny_models import write_tiny_model

_COMMON = {"vocab_size": 49152, "hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
_EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 512}
CONFIGS: dict[str, dict[str, Any]] = {
    "qwen4_exp": _EXPERTS
    | dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "indexer_head_dim", "hc_lowrank"), 128)
    | {
        "num_hidden_layers": 12,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 3,
        "head_dim": 256,
        "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 16,
        "indexer_budget": 2048,
        "num_experts": 40,
        "shared_expert_intermediate_size": 512,
        "ple_layer_ids": [2],
        "ple_embed_dim": 1024,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 50_000,
    },
    "inkling2": _EXPERTS
    | dict.fromkeys(("sliding_window_size", "rel_extent"), 1024)
    | {
        "unpadded_vocab_size": 49152,
        "num_hidden_layers": 12,
        "layer_types": (["hybrid_sliding"] * 2 + ["hybrid"]) * 4,
        "n_layers_per_attn_res_block": 3,
        "loop_layer_index_start": 3,
        "loop_layer_index_end": 9,
        "loop_num_passes": 3,
        "loop_gate_rank": 64,
        "head_dim": 128,
        "swa_head_dim": 128,
        "swa_num_attention_heads": 8,
        "swa_num_key_value_heads": 2,
        "intermediate_size": 512,
        "n_routed_experts": 48,
    },
    "glm4_lite": _EXPERTS
    | {
        "num_hidden_layers": 16,
        "num_key_value_heads": 8,
        "intermediate_size": 4096,
        "kv_lora_rank": 512,
        "q_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "n_routed_experts": 32,
    },
    "nemotron3": _EXPERTS
    | {
        "num_hidden_layers": 28,
        "hybrid_override_pattern": "MEMEM*E" * 4,
        "head_dim": 128,
        "mamba_num_heads": 32,
        "mamba_head_dim": 64,
        "n_groups": 4,
        "ssm_state_size": 128,
        "n_routed_experts": 40,
        "moe_intermediate_size": 768,
        "moe_shared_expert_intermediate_size": 1536,
    },
    "granite4_h": {
        "num_hidden_layers": 20,
        "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 2,
        "mamba_n_heads": 32,
        "mamba_d_state": 128,
        "intermediate_size": 512,
        "shared_intermediate_size": 1024,
        "num_local_experts": 24,
        "num_experts_per_tok": 4,
    },
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.random_families", description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source tree")
    parser.add_argument("llama_quantize", type=Path)
    parser.add_argument("vocabulary", type=Path, help="the folder of a SmolLM2 model, whose tokenizer the models take")
    parser.add_argument("out", type=Path, help="the folder for the files")
    parser.add_argument("--families", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for family in arguments.families:
        with tempfile.TemporaryDirectory(dir=arguments.out) as scratch:
            folder = Path(scratch, "hf")
            as_published(write_tiny_model(folder, family, context=32768, **_COMMON | CONFIGS[family]))
            for name in "tokenizer.json", "tokenizer_config.json":
                shutil.copyfile(arguments.vocabulary / name, folder / name)
            options = ["--outtype", "f16", *["--no-mtp"] * (family == "glm4_lite")]  # ik_llama.cpp refuses its head
            original = convert(arguments.source, folder, Path(scratch, "f16.gguf"), *options, is_tiny=True)
            path = arguments.out / f"{family}-q4_k_m.gguf"
            print(quantise(arguments.llama_quantize, original, path, "Q4_K_M"), flush=True)


if __name__ == "__main__":
    main()
