"""The two models whose disk cache and slot files are in `fixtures/7b1be4d/`, and the prompt that those hold.

The server of commit 7b1be4d wrote the fixtures on a CPU, with `--kv-disk-dir`, `--kv-cache-min-tokens 64` and
`--slot-save-path`. It read `PROMPT` and saved its slot, which gave a file of version 1 for the dense model and one of
version 2 for the hybrid. The fixtures hold digests of these models, so no byte of a tensor may change.
"""

import hashlib
from pathlib import Path

import numpy as np

from tests.tiny_models import write_gguf, write_tiny_model

RELEASED = Path(__file__).parent / "fixtures/7b1be4d"
PROMPT = list(range(10, 80))

_SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 1, "head_dim": 32}
_ROPE = {"rope_theta": 2.0**16}  # its frequencies are powers of two, so their last bits do not depend on the CPU
_HYBRID = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "rope_parameters": _ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}
MODELS = {"dense": ("llama", {"num_hidden_layers": 1, "rope_parameters": _ROPE}), "hybrid": ("qwen3_5", _HYBRID)}
_BLOCKS = {"q4_k": (144, 0, [2**-12, 2**-9]), "q6_k": (210, 208, [2**-14])}  # bytes, and the f16 factors' place


def write_model(folder, name):
    """Writes a GGUF file of Q4_K and Q6_K, as a Q4_K_M has, without any library's random numbers."""
    types = {}

    def fix(tensors):
        for key, values in tensors.items():
            if values.ndim == 2 and values.shape[0] >= 32 and values.shape[1] == 256:
                types[key] = "q6_k" if "ffn_down" in key or key == "output.weight" else "q4_k"
                size, at, factors = _BLOCKS[types[key]]
                tensors[key] = _fixed_bytes(key, (len(values), size))
                tensors[key][:, at : at + 2 * len(factors)] = np.array(factors, np.float16).view(np.uint8)
            else:
                mean = 1 if "norm" in key else -0.25 if key.endswith("ssm_a") else 0
                tensors[key] = _fixed_bytes(key, values.shape).view(np.int8) / np.float32(1024) + np.float32(mean)

    family, config = MODELS[name]
    write_tiny_model(folder, family, **_SIZES, **config)
    return write_gguf(folder, folder / f"{name}.gguf", tensor_types=types, edit=fix)


def _fixed_bytes(key, shape):
    return np.frombuffer(hashlib.shake_128(key.encode()).digest(int(np.prod(shape))), np.uint8).reshape(shape).copy()
