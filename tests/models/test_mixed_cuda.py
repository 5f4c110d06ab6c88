"""A GGUF file of mixed types on the CUDA kernels, which are simulated where there is no GPU."""

from contextlib import closing

import numpy as np
import pytest

import tests.cuda.conftest  # noqa: F401 - it chooses between the GPU and the simulator
from tests.logits import any_draw
from tests.models.blocks import write_mixed
from tests.models.reference import error_of
from tests.models.support import load
from tests.tiny_models import VOCAB_SIZE, write_tiny_model
from warmslot.kernels.cuda.runner import CudaRunner
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.reference.runner import ReferenceRunner
from warmslot.models.architecture import build_ops, kv_shape

SIZES = {"num_hidden_layers": 1, "hidden_size": 256, "head_dim": 64, "num_key_value_heads": 1}
EXPERTS = {"moe_intermediate_size": 256, "num_experts": 2}
TYPES = ["IQ3_S", "IQ2_XS", "Q4_0", "IQ1_S", "NVFP4", "IQ3_S", "TQ1_0", "IQ3_XXS", "IQ1_S"]


@pytest.mark.parametrize(("family", "sizes"), [("llama", {"intermediate_size": 256}), ("qwen3_moe", EXPERTS)])
def test_the_logits_are_those_of_the_dequantised_copy(tmp_path, family, sizes):
    paths = write_mixed(write_tiny_model(tmp_path, family, **SIZES, **sizes), np.random.default_rng(0), TYPES)
    mixed, floats = (load(path).weights for path in paths)
    kv, logits = kv_shape(mixed.spec), []
    for weights in mixed, floats:
        *ops, sample = build_ops(weights)
        runner = CudaRunner(ops, kv, EngineLimits(2, 1, 64, 1)) if weights is mixed else ReferenceRunner(ops, kv)
        with closing(runner):
            runner.run([SequenceChunk([7, 300], 0, [0], any_draw(VOCAB_SIZE))])
            logits.append(runner.read(sample.logits, 1))
    assert error_of(*logits) < 0.03
