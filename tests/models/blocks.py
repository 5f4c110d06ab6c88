"""Random blocks of GGUF's types, most of which the gguf package can read but not write."""

from itertools import cycle

import gguf
import numpy as np

from tests.tiny_models import write_gguf

F16_FACTORS = {
    # By type: where a block has its f16 factors, and the ratio between them that centres its weights on 0
    "Q4_0": {0: 1},
    "Q4_1": {0: 1, 2: -7.5},
    "Q5_0": {0: 1},
    "Q5_1": {0: 1, 2: -15.5},
    "Q2_K": {80: 1, 82: 1.5},
    "Q3_K": {108: 1},
    "Q4_K": {0: 1, 2: 7.5},
    "Q5_K": {0: 1, 2: 15.5},
    "Q6_K": {208: 1},
    "IQ4_NL": {0: 1},
    "IQ4_XS": {0: 1},
    "MXFP4": {},
    "NVFP4": {},
    "IQ1_M": {},
    **{name: {0: 1} for name in ("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S")},
    "TQ2_0": {64: 1},
    "TQ1_0": {52: 1},
}
NVFP4_SCALES = gguf.quants.NVFP4.ue4m3_to_fp32(np.arange(126, dtype=np.uint8))


def dequantised(rows, name):
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[name])


def random_rows(name, shape, rng, deviation=None):
    """Weights of about that standard deviation; by default, one that keeps activations near 1."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    blocks = rng.integers(0, 256, (np.prod(shape) // size, block_bytes), np.uint8)
    factors = rng.uniform(0.5, 1.5, (len(blocks), 1))

    def scaled(by):
        for at, ratio in F16_FACTORS[name].items():
            blocks[:, at : at + 2] = (factors * by * ratio).astype(np.float16).view(np.uint8)
        if name == "MXFP4":
            blocks[:, :1] = 128 + np.log2(factors * by).round()
        elif name == "NVFP4":
            blocks[:, :4] = np.searchsorted(NVFP4_SCALES, factors * by * [0.7, 0.9, 1.1, 1.3])
        elif name == "IQ1_M":  # the top nibbles of its last four 16-bit numbers
            nibbles = (factors * by).astype(np.float16).view(np.uint16) >> np.arange(0, 16, 4) & 15
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
        return blocks.reshape(*shape[:-1], -1)

    return scaled((deviation or shape[-1] ** -0.5) / dequantised(scaled(1), name).std())


def write_mixed(folder, rng, type_names):
    """Writes a GGUF file whose matrices take the types in turn, and a copy that holds their values as F32."""
    names, stored, types = cycle(type_names), {}, {}

    def mix(tensors):
        for name in sorted(name for name, values in tensors.items() if values.ndim > 1):
            if not any(word in name for word in ("gate_inp", "conv1d", ".bias")):
                types[name] = next(names)
                stored[name] = tensors[name] = random_rows(types[name], tensors[name].shape, rng)

    def widen(tensors):
        tensors.update({name: dequantised(rows, types[name]) for name, rows in stored.items()})

    mixed = write_gguf(folder, folder / "mixed.gguf", tensor_types=types, edit=mix)
    return mixed, write_gguf(folder, folder / "f32.gguf", "f32", edit=widen)
