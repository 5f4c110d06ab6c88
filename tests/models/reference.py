"""What transformers computes, in float32, and how far from it Warmslot may be."""

import gguf
import numpy as np
import torch
import transformers

# The KV cache is float16, and a quantised matmul also rounds its input to int8. transformers does neither.
TOLERANCES = {"f32": 0.005, "f16": 0.005, "bf16": 0.005, "q8_0": 0.1, "q4_0": 0.1}


def error_of(logits, expected):
    """The root-mean-square difference over the logits' standard deviation, at the worst position."""
    return float((np.sqrt(np.mean((logits - expected) ** 2, axis=1)) / expected.std(axis=1)).max())


def reference_logits(folder, tokens, quantised=None):
    """With `quantised`, the matrices are first rounded as --quantize rounds them."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for parameter in model.parameters():
        if quantised and parameter.ndim == 2:
            kind = gguf.GGMLQuantizationType["Q8_0" if parameter is model.lm_head.weight else quantised.upper()]
            parameter.data = torch.from_numpy(gguf.dequantize(gguf.quantize(parameter.data.numpy(), kind), kind))
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()
