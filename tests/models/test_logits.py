"""Tiny models of every family, in every format, against transformers."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests.logits import logits_of
from tests.models.reference import TOLERANCES, error_of, reference_logits
from tests.models.support import load
from tests.tiny_models import PLAIN_FAMILIES, VOCAB_SIZE, write_gguf, write_tiny_model

TOKENS = np.random.default_rng(0).integers(0, VOCAB_SIZE, 100).tolist()
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 512}
VARIANTS = {
    "tied": {"tied": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0}},
    "yarn": {"family": "qwen3", "rope_parameters": YARN},
}
FOLDER_ONLY_VARIANTS = {
    "tuned yarn": {"rope_parameters": YARN | {"beta_fast": 8, "mscale": 3.0, "mscale_all_dim": 0.5, "truncate": False}},
    "qwen window": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
}
DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family, dtype: write_tiny_model(tmp_path_factory.mktemp(family), family, dtype=dtype))


def error_against_transformers(weights, folder, quantised=None):
    return error_of(logits_of(weights, TOKENS), reference_logits(folder, TOKENS, quantised))


@pytest.mark.parametrize("source", ["safetensors", "gguf"])
@pytest.mark.parametrize("weight_type", TOLERANCES)
@pytest.mark.parametrize("family", PLAIN_FAMILIES)
def test_every_family_in_every_format(folder_of, tmp_path, family, weight_type, source):
    folder = folder_of(family, DTYPES.get(weight_type, "bfloat16"))
    quantize = None if weight_type in DTYPES else weight_type
    if source == "gguf":
        head = {"output.weight": "q8_0"} if quantize else {}
        weights = load(write_gguf(folder, tmp_path / "m.gguf", weight_type, tensor_types=head)).weights
    else:
        weights = load(folder, quantize=quantize).weights
    assert weights.matrices["blk.0.attn_q.weight"].type == weight_type
    assert error_against_transformers(weights, folder, quantize) < TOLERANCES[weight_type]


@pytest.mark.parametrize("variant", VARIANTS | FOLDER_ONLY_VARIANTS)
def test_variants(tmp_path, variant):
    folder = write_tiny_model(tmp_path / "model", **(VARIANTS | FOLDER_ONLY_VARIANTS)[variant])
    paths = [folder, write_gguf(folder, tmp_path / "m.gguf", "f32")] if variant in VARIANTS else [folder]
    for path in paths:
        assert error_against_transformers(load(path).weights, folder) < TOLERANCES["f32"]


def test_a_layer_of_mixed_types(original, tmp_path):
    types = {"blk.0.attn_v.weight": "q8_0", "blk.1.attn_k.weight": "bf16", "blk.1.ffn_up.weight": "q8_0"}
    weights = load(write_gguf(original, tmp_path / "m.gguf", "f16", tensor_types=types)).weights
    assert error_against_transformers(weights, original) < TOLERANCES["q8_0"]


@pytest.mark.parametrize(("family", "field"), [("llama3", "rope"), ("mistral", "window")])
def test_the_tolerances_would_show_a_feature_that_is_left_out(folder_of, original, family, field):
    folder = folder_of(family, "float32")
    weights = load(folder).weights
    plain = weights.spec.with_attention(**{field: getattr(load(original).weights.spec.attention[0], field)})
    assert error_against_transformers(replace(weights, spec=plain), folder) > 2 * max(TOLERANCES.values())
