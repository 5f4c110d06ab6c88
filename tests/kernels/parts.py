"""Random weights and models that need no file."""

import gguf
import numpy as np

from warmslot.kernels.layouts import BLOCK, LAYOUTS
from warmslot.kernels.weights import Weight
from warmslot.models.spec import AttentionSpec, MlpSpec, ModelSpec, ModelWeights, RopeSpec, attention_layers

TYPES = ["f32", "f16", "bf16", "q8_0", "q4_0"]
"""Those that are a GGUF file's as they stand."""

ALL_TYPES = [*dict.fromkeys([*TYPES, *LAYOUTS])]


def floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def random_weight(rng, kind, rows, columns):
    if kind not in TYPES:
        return _random_codes(rng, kind, rows, columns)
    values = floats(rng, rows, columns) / np.float32(np.sqrt(columns))
    data = gguf.quantize(values, gguf.GGMLQuantizationType[kind.upper()]).view(np.uint8)
    return Weight(kind, rows, columns, lambda: data)


def _random_codes(rng, kind, rows, columns):
    layout = LAYOUTS[kind]
    blocks = rng.integers(256, size=(rows, columns // BLOCK, layout.block_bytes), dtype=np.uint8)
    fields = blocks.view(layout.record)[..., 0]
    heads = floats(rng, *blocks.shape[:2], layout.groups * (1 + layout.has_offsets)) / np.sqrt(columns)
    largest = 2 if layout.is_float else max(layout.table, default=2 ** sum(layout.planes))
    fields["scales"] = heads[..., : layout.groups] / (largest / 2)
    if layout.has_zero_points:
        fields["offsets"] %= np.uint16(largest)
    else:
        fields["offsets"] = heads[..., layout.groups :]
    return Weight(kind, rows, columns, lambda: blocks.reshape(rows, -1))


def random_model(kind, *, heads=6, kv_heads=2, head_size=16, window=0, context=1024):
    rng = np.random.default_rng(0)
    hidden, ffn, vocab, frequencies = 64, 96, 203, tuple(1e4 ** -(np.arange(0, head_size, 2) / head_size))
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
