"""What is particular to Granite, Phi and SmolLM3. `test_families.py` compares their usual forms with transformers."""

from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import tests.cuda.conftest  # noqa: F401 - it chooses between the GPU and the simulator
from tests.engine.rig import make_request, prompt
from tests.logits import any_draw, logits_of
from tests.models.reference import TOLERANCES, error_of, reference_logits
from tests.models.support import contents_of, edit_json, load, refusal, weights_digest
from tests.models.test_families import TOKENS, edit_tensors, matches, on_cpu
from tests.tiny_models import FAMILIES, VOCAB_SIZE, write_gguf, write_tiny_model
from tests.together.combinations import cold, serving
from warmslot.kernels.cuda.runner import CudaRunner
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_format import KvFormat
from warmslot.models.architecture import build_ops, kv_shape
from warmslot.settings import DraftSettings, Settings

LONGROPE = FAMILIES["phi3"]["rope_parameters"]
HEADS_OF_96 = {"hidden_size": 192, "num_attention_heads": 2, "rope_parameters": {"rope_type": "default"}}
VARIANTS = {
    "no shared expert": ("granite_moe", {"model_type": "granitemoe", "shared_intermediate_size": 0, "tied": True}),
    "experts without RoPE": (
        "granite4",
        {"num_local_experts": 6, "num_experts_per_tok": 2, "position_embedding_type": "nope", "attention_bias": True},
    ),
    "heads of 96 and a window": ("phi3", HEADS_OF_96 | {"sliding_window": 24}),
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def written(name):
        family, changes = VARIANTS.get(name, (name, {}))
        return write_tiny_model(tmp_path_factory.mktemp(family), family, **changes)

    return written


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_from_both_formats(folder_of, tmp_path, variant):
    folder = folder_of(variant)
    for path in folder, write_gguf(folder, tmp_path / "m.gguf", "f32"):
        assert matches(load(path).weights, folder)


def test_granites_epsilon_follows_the_residual_multiplier(tmp_path):
    """The usual epsilon is too small to show in the logits."""
    folder = write_tiny_model(tmp_path, "granite", rms_norm_eps=0.3)
    weights = load(folder).weights
    assert matches(weights, folder)
    assert not matches(replace(weights, spec=replace(weights.spec, norm_eps=0.3)), folder)


def test_granites_experts_under_the_names_of_transformers_5(tmp_path):
    def rename(tensors):
        names = {"input_linear.weight": "experts.gate_up_proj", "output_linear.weight": "experts.down_proj"}
        for old, new in (names | {"router.layer.weight": "router.weight"}).items():
            for stem in (f"model.layers.{layer}.block_sparse_moe." for layer in range(2)):
                tensors[stem + new] = tensors.pop(stem + old)

    expected = contents_of(load(folder := write_tiny_model(tmp_path, "granite_moe")).weights)
    edit_tensors(folder, rename)
    assert contents_of(load(folder).weights) == expected


def test_smollm3_with_other_layers_without_rope_and_a_window_in_those(tmp_path):
    changes = {"no_rope_layers": [0, 1, 1, 0, 1], "use_sliding_window": True, "sliding_window": 24}
    folder = write_tiny_model(tmp_path, "smollm3", **changes)
    edit_json(folder / "config.json", remove=["layer_types", "rope_parameters"])
    assert matches(load(folder).weights, folder)
    edit_json(folder / "config.json", no_rope_layers=[1, 0])
    assert "2 no_rope_layers for 5 layers" in refusal(folder)


def test_smollm3s_gguf_file_may_list_its_layers_with_rope(tmp_path):
    folder = write_tiny_model(tmp_path / "model", "smollm3", no_rope_layers=[0, 1, 1, 0, 1])
    keys = {"smollm3.attention.rope_pattern": [False, True, True, False, True]}
    assert matches(load(write_gguf(folder, tmp_path / "m.gguf", "f32", metadata=keys)).weights, folder)


def test_the_context_chooses_longropes_factors_and_the_digest_follows(folder_of, tmp_path):
    """transformers takes the short factors for up to 64 tokens, and the long ones for more."""
    folder = folder_of("phi3")
    short, long = reference_logits(folder, TOKENS[:64]), reference_logits(folder, TOKENS[:65])[:64]
    assert error_of(short, long) > 10 * TOLERANCES["f32"]
    for path in folder, write_gguf(folder, tmp_path / "m.gguf", "f32"):
        by_context = {context: load(path, context_tokens=context).weights for context in (64, 65, 0)}
        for weights, expected in zip(by_context.values(), (short, long, long), strict=True):
            assert error_of(logits_of(weights, TOKENS[:64]), expected) < TOLERANCES["f32"]
        assert weights_digest(by_context[64]) != weights_digest(by_context[65]) == weights_digest(by_context[0])


@pytest.mark.parametrize("name", ["longrope", "su", "yarn"])
def test_longrope_as_transformers_4_wrote_it(tmp_path, name):
    expected = load(folder := write_tiny_model(tmp_path, "phi3")).weights.spec
    scaling = {"type": name, "short_factor": LONGROPE["short_factor"], "long_factor": LONGROPE["long_factor"]}
    edit_json(folder / "config.json", remove=["rope_parameters"], rope_scaling=scaling, partial_rotary_factor=0.75)
    assert load(folder).weights.spec == expected


def test_bad_longrope_factors_are_named(tmp_path):
    folder = write_tiny_model(tmp_path / "model", "phi3")
    path = write_gguf(folder, tmp_path / "m.gguf", edit=lambda tensors: tensors.pop("rope_factors_long.weight"))
    assert "rope_factors_long.weight must hold 24 positive numbers" in refusal(path)
    for factors, cause in ([1.0] * 32, "list of 24 numbers"), ([0] * 24, "above 0"), (None, "short and long factors"):
        edit_json(folder / "config.json", rope_parameters=LONGROPE | {"long_factor": factors})
        assert cause in refusal(folder)


@pytest.mark.parametrize("family", ["phi3", "smollm3", "deepseek3"])
def test_shifted_keys_give_the_logits_of_their_first_place(folder_of, family):
    """Only distances matter, and the window hides the positions before the shifted tokens."""
    weights = load(folder_of(family)).weights
    weights = replace(weights, spec=weights.spec.with_attention(window=24))
    (*ops, sample), draw, logits = build_ops(weights), any_draw(VOCAB_SIZE), []
    with closing(on_cpu(ops, kv_shape(weights.spec))) as runner:
        runner.run([SequenceChunk(TOKENS[:30], 0, [0])])
        for shift in 0, 64:
            runner.write_rows(1, 0, runner.read_rows(0, 30), shift)
            runner.run([SequenceChunk([7], 30 + shift, [0, 1] if shift else [1], draw)])
            logits.append(runner.read(sample.logits, 1))
    assert error_of(*logits) < TOLERANCES["f32"]


@pytest.mark.parametrize(
    ("name", "kv_type"),
    [
        ("granite_moe", "f16"),
        ("smollm3", "f16"),
        ("phi3", "q8_0"),
        ("heads of 96 and a window", "f16"),
        ("heads of 96 and a window", "q8_0"),
    ],
)
def test_a_warm_drafted_reply_equals_a_cold_one_around_every_boundary(folder_of, name, kv_type):
    model = str(folder_of(name))
    options = {"kv_format": KvFormat.of(kv_type, kv_type), "draft": DraftSettings(("draft-simple",), model)}
    settings = Settings.of(
        model=model, context_tokens=2048, slots=1, batch_tokens=48, device="cpu", threads=1, **options
    )
    first = make_request(prompt(0, 120), 20)
    with serving(settings) as rig:
        assert rig.serve(first).accepted_tokens
        whole = first.prompt + rig.tokens(first)
        lengths = [at + offset for at in (139, 128, 120, 96, 64, 48, 24, 2) for offset in (1, 0, -1)]
        requests = [make_request([*whole[:length], 300, 301], 4) for length in lengths]
        assert max(rig.serve(each).cached_tokens for each in requests) >= 138
    assert [rig.result(each) for each in requests] == cold(settings, requests)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("granite", {"vocab_size": VOCAB_SIZE + 3}),  # Granite 3's vocabulary has an odd size
        ("granite_moe", {}),
        ("smollm3", {"num_hidden_layers": 2, "no_rope_layers": [1, 0]}),
        ("phi3", {"hidden_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1, "context": 4096}),
        ("phi3", HEADS_OF_96 | {"hidden_size": 96, "num_attention_heads": 1, "num_key_value_heads": 1}),
    ],
)
def test_the_cuda_kernels_match_transformers(tmp_path, family, changes):
    folder = write_tiny_model(tmp_path, family, **changes | {"dtype": "float16"})
    weights = load(folder, context_tokens=64).weights
    (*ops, sample), draw, logits = build_ops(weights), any_draw(weights.spec.vocab_size), []
    with closing(CudaRunner(ops, kv_shape(weights.spec), EngineLimits(3, 1, 64, 1))) as runner:
        for start, end in (0, 3), (3, 4):
            runner.run([SequenceChunk(TOKENS[start:end], start, [0], draw)])
            logits.append(runner.read(sample.logits, 1))
    assert error_of(np.concatenate(logits), reference_logits(folder, TOKENS[:4])[2:]) < TOLERANCES["f16"]
