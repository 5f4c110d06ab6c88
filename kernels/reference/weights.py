"""Gives the reference its weights as floats."""

import numpy as np
import torch

from warmslot.kernels.weights import Weight

FLOAT_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def as_floats(weight: Weight) -> Weight:
    return Weight("f32", weight.rows, weight.columns, lambda: weight.read_floats().view(np.uint8))


def dequantise(weight: Weight) -> torch.Tensor:
    return torch.from_numpy(weight.read_floats())
