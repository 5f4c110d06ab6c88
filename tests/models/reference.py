"""What transformers computes, in float32, and how far from it Warmslot may be."""

from unittest.mock import patch

import gguf
import numpy as np
import torch
import transformers

from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.reference.runner import input_rounding

# The KV cache is float16, which transformers' is not. That can tip the rounding of a quantised matmul's input.
TOLERANCES = {"f32": 0.005, "f16": 0.005, "bf16": 0.005, "q8_0": 0.1, "q4_0": 0.1}

_SPARED = ("mlp.gate.", "shared_expert_gate", "in_proj_a", "in_proj_b", "conv1d")  # by --quantize


def error_of(logits, expected):
    """The root-mean-square difference over the logits' standard deviation, at the worst position."""
    return float((np.sqrt(np.mean((logits - expected) ** 2, axis=1)) / expected.std(axis=1)).max())


class Quantised(torch.overrides.TorchFunctionMode):
    """Rounds a torch model's matrices as --quantize `kind` does, and their inputs too while it is entered."""

    def __init__(self, model, kind):
        super().__init__()
        self._roundings = {}
        output = next(module for name, module in model.named_modules() if name.endswith("lm_head")).weight
        for name, parameter in model.named_parameters():
            if kind and parameter.ndim > 1 and not any(part in name for part in _SPARED):
                own = gguf.GGMLQuantizationType["Q8_0" if parameter is output else kind.upper()]
                parameter.data = torch.from_numpy(gguf.dequantize(gguf.quantize(parameter.data.numpy(), own), own))
                self._roundings[_memory_of(parameter)] = input_rounding(own.name.lower(), CpuRunner.has_short_sums)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear and (rounded := self._roundings.get(_memory_of(args[1]))):
            args = rounded(args[0]), *args[1:]
        return function(*args, **(kwargs or {}))


def _memory_of(matrix):
    """One expert's matrix is a view of all the experts'."""
    return matrix.untyped_storage().data_ptr()


def reference_model(folder):
    """Its experts run one by one, through `linear`."""
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def reference_logits(folder, tokens, quantised=None):
    """Inkling's segments have no residual around them, so random ones multiply any error. It gets our KV's rounding."""
    model, update = reference_model(folder), transformers.Cache.update

    def in_f16(cache, keys, values, *others, **more):
        return update(cache, keys.half().float(), values.half().float(), *others, **more)

    chosen = in_f16 if model.config.model_type.startswith("inkling2") else update
    with torch.no_grad(), Quantised(model, quantised), patch.object(transformers.Cache, "update", chosen):
        return model(torch.tensor([tokens])).logits[0].numpy()
