"""Random blocks of GGUF's types, most of which the gguf package can read but not write."""

import gguf
import numpy as np

HALVES = {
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
}


def dequantised(rows, name):
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[name])


def random_rows(name, shape, rng, spread=None):
    """Weights of about that standard deviation; by default, one that keeps activations near 1."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    blocks = rng.integers(0, 256, (np.prod(shape) // size, block_bytes), np.uint8)
    factors = rng.uniform(0.5, 1.5, (len(blocks), 1))

    def scaled(by):
        for at, ratio in HALVES[name].items():
            blocks[:, at : at + 2] = (factors * by * ratio).astype(np.float16).view(np.uint8)
        if name == "MXFP4":
            blocks[:, :1] = 128 + np.log2(factors * by).round()
        return blocks.reshape(*shape[:-1], -1)

    return scaled((spread or shape[-1] ** -0.5) / dequantised(scaled(1), name).std())
