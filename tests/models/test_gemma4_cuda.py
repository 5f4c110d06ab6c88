"""Gemma 4 on the CUDA kernels, which are simulated where there is no GPU."""

from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest

import tests.cuda.conftest  # noqa: F401 - it chooses between the GPU and the simulator
from tests.models.reference import TOLERANCES, error_of, reference_logits
from tests.models.support import load
from tests.tiny_models import write_gguf, write_tiny_model
from warmslot.kernels.cuda.runner import CudaRunner
from warmslot.kernels.cuda.runtime import step_inputs
from warmslot.kernels.interface import EngineLimits, Inserted, SequenceChunk
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.sampler_io import SamplerInput, SamplerParams
from warmslot.kernels.split import with_rows
from warmslot.models.architecture import build_ops, kv_shape, passed_rows

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
SMALL |= {"vocab_size": 320, "sliding_window": 2, "head_dim": 16, "tied": True}
TOKENS, DRAW = [7, 30, 2, 11], SamplerInput(SamplerParams(top_logprobs=3))
LIMITS = EngineLimits(4, 1, 64, 1, states=1, draft_tokens=1)


def written(folder, family, types, **changes):
    kinds = [{"s": "sliding_attention", "f": "full_attention"}[letter] for letter in types]
    return write_tiny_model(folder, family, num_hidden_layers=len(kinds), layer_types=kinds, **SMALL | changes)


@pytest.fixture(autouse=True)
def short_prefill(monkeypatch):
    monkeypatch.setattr(step_inputs, "MAX_DECODE_TOKENS", 2)


@pytest.mark.parametrize(
    ("family", "types", "is_gguf", "host_expert_layers"),
    [("gemma4", "sfsf", True, 0), ("gemma4_moe", "sf", False, 1)],
)
def test_the_logits_match_transformers(tmp_path, family, types, is_gguf, host_expert_layers):
    folder = written(tmp_path, family, types)
    weights = load(write_gguf(folder, tmp_path / "m.gguf", "f32") if is_gguf else folder).weights
    (*op_list, sample), found = build_ops(weights, host_expert_layers=host_expert_layers), []
    with closing(CudaRunner(op_list, kv_shape(weights.spec), LIMITS)) as runner:
        for start, end in pairwise([0, 3, 4]):
            runner.run([SequenceChunk(TOKENS[start:end], start, [0], DRAW)])
            found.append(runner.read(sample.logits, 1))
    assert error_of(np.concatenate(found), reference_logits(folder, TOKENS)[2:]) < TOLERANCES["f16"]


def test_a_split_with_a_draft_gives_the_bits_of_the_whole_token_by_token(tmp_path):
    """The KV is quantised and has a tail, one row is inserted, and the hidden states need the last layer again."""
    folder = written(tmp_path, "gemma4", "fff", num_kv_shared_layers=1, rope_parameters=None)
    weights = load(folder, kv_format=KvFormat.of("q8_0", "q8_0", 1)).weights
    image = Inserted(np.zeros(1, np.int32), np.ones((1, 32), np.float32))

    def runner_of(layers):
        op_list = build_ops(weights, hidden_states=True, layers=layers)
        return closing(CudaRunner(op_list, kv_shape(weights.spec, layers), LIMITS)), op_list

    def step(runner, batch):
        runner.submit(batch)
        read_hidden = runner.fetch_states()
        return runner.collect(), read_hidden().tobytes()

    with runner_of(range(3))[0] as whole:
        chunks = [SequenceChunk(TOKENS[:2], 0, [0], inserted=image)]
        chunks += [SequenceChunk([TOKENS[at]], at, [0], DRAW) for at in (2, 3)]
        outputs, hidden = zip(*(step(whole, [chunk]) for chunk in chunks), strict=True)
    (first_part, first_ops), (second_part, _) = runner_of(range(1)), runner_of(range(1, 3))
    with first_part as first, second_part as second:
        chunk = SequenceChunk(TOKENS, 0, [0], DRAW, inserted=image, checks=[DRAW])
        first.run([chunk._replace(draw=None)])
        found = step(second, with_rows([chunk], first.read(passed_rows(first_ops), 4)))
    assert found == (outputs[1] + outputs[2], b"".join(hidden))
