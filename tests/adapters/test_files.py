"""Adapters from PEFT folders and GGUF files, against the merged model in transformers."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.adapters.support import write_gguf_adapter, write_merged, write_peft
from tests.engine.rig import prompt
from tests.models.reference import TOLERANCES, error_of, reference_logits
from tests.models.support import edit_json, load, refusal
from tests.tiny_models import write_gguf, write_tiny_model
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.ops import Sample
from warmslot.kernels.reference.comparisons import comparisons
from warmslot.kernels.sampler_io import SamplerInput
from warmslot.models.architecture import build_ops, kv_shape

TOKENS = prompt(0, 40)


def loras(*paths):
    return tuple((str(path), 1.0) for path in paths)


def logits(weights, *scales):
    op_list, kv, draws = build_ops(weights), kv_shape(weights.spec), [SamplerInput()] * len(TOKENS)
    with closing(CpuRunner(op_list, kv, EngineLimits(64, 1, 64, 1, int(kv.has_state), scored_tokens=64), 2)) as runner:
        runner.run([SequenceChunk(TOKENS, 0, [0], draws[0], scoring=draws[1:], adapters=scales)])
        return runner.read(next(op.logits for op in op_list if isinstance(op, Sample)), len(TOKENS))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("llama"))


def test_the_kernels_match_their_reference():
    for _, check in comparisons(partial(CpuRunner, threads=2), "cpu", "quick", ["adapters"]):
        check()


@pytest.mark.parametrize("family", ["llama", "phi3", "qwen3_5", "qwen3_next", "gemma4", "granite"])
def test_two_adapters_give_the_merged_model(tmp_path, family):
    model = write_tiny_model(tmp_path / "model", family)
    first = write_peft(model, tmp_path / "first")
    second = write_peft(model, tmp_path / "second", 1, 4, "[qv]_proj.weight", use_rslora=True)
    weights = load(model, loras=loras(first, second), context_tokens=64).weights  # for LongRoPE's short factors
    expected = reference_logits(write_merged(model, tmp_path / "merged", (first, 2), (second, -3)), TOKENS)
    assert error_of(logits(weights, 1, -0.5), expected) < TOLERANCES["f32"]
    assert error_of(plain := logits(weights), expected) > 0.1
    assert np.array_equal(plain, logits(load(model, context_tokens=64).weights))


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen4_exp", "[qo]_proj|ple.key"),
        ("inkling2", "wq_du"),
        ("glm4_lite", "[qo]_.*proj|mqa"),
        ("nemotron3", "_proj"),
    ],
)
def test_an_adapter_on_new_kinds_of_layers_gives_the_merged_model(tmp_path, family, targets):
    """With few heads, an indexer gives several groups a score of 0, and transformers breaks such ties by chance."""
    model = write_tiny_model(tmp_path / "model", family, **{"indexer_n_heads": 16} if family == "qwen4_exp" else {})
    weights = load(model, loras=loras(adapter := write_peft(model, tmp_path / "peft", targets=targets))).weights
    expected = reference_logits(write_merged(model, tmp_path / "merged", (adapter, 2)), TOKENS)
    assert error_of(logits(weights, 1), expected) < TOLERANCES["f32"] < 0.1 < error_of(logits(weights), expected)


def test_an_adapter_of_the_matrix_that_expands_a_latent_is_refused_by_name(tmp_path):
    adapter = write_peft(model := write_tiny_model(tmp_path / "model", "glm4_lite"), tmp_path / "peft")
    assert "kv_b_proj, and a matrix for each head" in refusal(model, loras=loras(adapter))


def test_either_format_of_adapter_suits_either_format_of_model(model, tmp_path):
    folder, file = write_peft(model, tmp_path / "peft"), write_gguf(model, tmp_path / "model.gguf", "f32")
    adapters = folder, write_gguf_adapter(folder, file, tmp_path / "lora.gguf"), folder / "adapter_model.safetensors"
    expected = reference_logits(write_merged(model, tmp_path / "merged", (folder, 2)), TOKENS)
    loaded = [load(each, loras=loras(adapter)).weights for each in (model, file) for adapter in adapters]
    assert all(error_of(logits(weights, 1), expected) < TOLERANCES["f32"] for weights in loaded)
    assert len({weights.adapters[0].digest for weights in loaded}) == 1


def test_other_loaded_adapters_change_no_bit(model, tmp_path):
    first, second = (write_peft(model, tmp_path / str(seed), seed, 5 + seed) for seed in range(2))
    alone = logits(load(model, loras=loras(second)).weights, 0.7)
    assert np.array_equal(alone, logits(load(model, loras=loras(first, second)).weights, 0, 0.7))


def test_a_module_may_have_its_own_alpha(model, tmp_path):
    adapter = write_peft(model, tmp_path / "peft", targets="down_proj", alpha_pattern={"mlp.down_proj": 36})
    expected = reference_logits(write_merged(model, tmp_path / "merged", (adapter, 6)), TOKENS)
    assert error_of(logits(load(model, loras=loras(adapter)).weights, 1), expected) < TOLERANCES["f32"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "plain LoRA"),
        (lambda tensors: tensors | {"base_model.model.lm_head.weight": np.ones((2, 2), "f")}, "lm_head.weight"),
        (lambda tensors: dict(list(tensors.items())[1:]), "not both there"),
        (lambda tensors: {name: values * np.nan for name, values in tensors.items()}, "no number"),
        (lambda tensors: {name: np.tile(values, (2, 2)) for name, values in tensors.items()}, "another model"),
        (lambda tensors: {name.replace("layers.1", "layers.7"): each for name, each in tensors.items()}, "no matrix"),
        (
            lambda tensors: {n.replace("lm_head", "model.embed_tokens"): each for n, each in tensors.items()},
            "embeddings",
        ),
    ],
)
def test_what_cannot_be_applied_is_refused(model, tmp_path, change, words):
    adapter = write_peft(model, tmp_path / "peft")
    if callable(change):
        save_file(change(load_file(file := adapter / "adapter_model.safetensors")), file)
    else:
        edit_json(adapter / "adapter_config.json", **change)
    assert words in (message := refusal(model, loras=loras(adapter))) and str(adapter) in message


def test_a_model_is_no_adapter(model, tmp_path):
    assert "holds no LoRA adapter" in refusal(model, loras=loras(write_gguf(model, tmp_path / "model.gguf")))
    assert "no adapter_config.json" in refusal(model, loras=loras(model))


def test_heads_in_another_order_are_refused(tmp_path):
    model = write_tiny_model(tmp_path / "model", "qwen3_5")
    adapter = write_peft(model, tmp_path / "peft", targets="in_proj_qkv")
    assert "both be GGUF" in refusal(write_gguf(model, tmp_path / "model.gguf"), loras=loras(adapter))
