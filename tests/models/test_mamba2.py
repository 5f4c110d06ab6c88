"""Nemotron-H, Nemotron 3 and Granite 4-H."""

import pytest

from tests.models.support import edit_json, load, refusal
from tests.models.test_families import matches
from tests.tiny_models import write_gguf, write_tiny_model


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("nemotron_h", {}),
        ("nemotron_h", {"hybrid_override_pattern": "*MM-M", "n_groups": 1, "use_conv_bias": False}),
        ("nemotron3", {"moe_latent_size": 32, "n_group": 2, "num_experts_per_tok": 3}),
        ("granite4_h", {"num_local_experts": 0, "num_experts_per_tok": 0, "tied": True, "intermediate_size": 64}),
    ],
)
def test_variants_from_both_formats(tmp_path, family, settings):
    folder = write_tiny_model(tmp_path / "model", family, **settings)
    for path in folder, write_gguf(folder, tmp_path / "m.gguf", "f32"):
        assert matches(load(path).weights, folder)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("nemotron3", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("nemotron3", {"mlp_hidden_act": "silu"}, "silu"),
        ("nemotron3", {"layers_block_type": None, "hybrid_override_pattern": "MX*ME"}, "'X' is not supported"),
        ("nemotron3", {"n_groups": 3}, "number of value heads is 4"),
        ("granite4_h", {"layer_types": None}, "without a layer of attention"),
        ("granite4_h", {"layer_types": ["mamba"]}, "each of 3 layers"),
    ],
)
def test_refused_configurations(tmp_path, family, changes, cause):
    edit_json(write_tiny_model(tmp_path, family) / "config.json", **changes)
    assert cause in refusal(tmp_path)
