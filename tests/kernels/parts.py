"""Random weights and models that need no file."""

import numpy as np

from warmslot.kernels.reference.comparisons.backend import random_weight
from warmslot.models.spec import AttentionSpec, MlpSpec, ModelSpec, ModelWeights, RopeSpec, attention_layers


def floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def random_model(kind, *, heads=6, kv_heads=2, head_size=16, window=0, context=1024):
    rng = np.random.default_rng(0)
    hidden, ffn = (256, 512) if kind.endswith("_k") else (64, 96)
    vocab, frequencies = 203, tuple(1e4 ** -(np.arange(0, head_size, 2) / head_size))
    layers = attention_layers(
        AttentionSpec(heads, kv_heads, head_size, RopeSpec(frequencies)), MlpSpec(ffn), (0, window)
    )
    spec = ModelSpec("llama", tuple(layers), hidden, vocab, context, 1e-5)
    shapes = {"token_embd": (vocab, hidden), "output": (vocab, hidden)}
    vectors = {"output_norm.weight": 3 + floats(rng, hidden)}
    for block in "blk.0", "blk.1":
        shapes |= {
            f"{block}.attn_q": (heads * head_size, hidden),
            f"{block}.attn_k": (kv_heads * head_size, hidden),
            f"{block}.attn_v": (kv_heads * head_size, hidden),
            f"{block}.attn_output": (hidden, heads * head_size),
            f"{block}.ffn_gate": (ffn, hidden),
            f"{block}.ffn_up": (ffn, hidden),
            f"{block}.ffn_down": (hidden, ffn),
        }
        vectors |= {f"{block}.{name}_norm.weight": 1 + floats(rng, hidden) / 4 for name in ("attn", "ffn")}
        vectors[f"{block}.attn_q.bias"] = floats(rng, heads * head_size)
    matrices = {f"{name}.weight": random_weight(rng, kind, *shape) for name, shape in shapes.items()}
    return ModelWeights(spec, matrices, vectors)
