"""Writes a hybrid model and a model with experts for speed comparisons. Each has 2B random weights in Q4_K_M."""

import argparse
from pathlib import Path

from benchmarks.comparison.random_gguf import Sizes, q4_k_m, write_random_model

MODELS = {
    # These are the layers of Qwen3.5-2B. Eight more of them make up for a smaller vocabulary.
    "hybrid-2b": Sizes("qwen35", layers=32, width=2048, ffn_width=6144, heads=8, kv_heads=2, head_size=256),
    # A token uses one expert in 16, as in Qwen3-30B-A3B.
    "experts-2b": Sizes(
        "qwen3moe",
        layers=18,
        width=1024,
        ffn_width=512,
        heads=16,
        kv_heads=4,
        head_size=128,
        experts=64,
        experts_used=4,
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.random_models", description=__doc__)
    parser.add_argument("vocabulary", type=Path, help="a GGUF file whose tokenizer the models take, such as SmolLM2's")
    parser.add_argument("out", type=Path, help="the folder for the files")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name, sizes in MODELS.items():
        print(write_random_model(arguments.out / f"{name}-q4_k_m.gguf", sizes, q4_k_m, arguments.vocabulary))


if __name__ == "__main__":
    main()
