"""A field that a family does not use never stops it, whatever it holds."""

import json

import pytest
import transformers

from tests.models.support import edit_json, load
from tests.tiny_models import FAMILIES, write_gguf, write_tiny_model
from warmslot.models.reading import read_config

KEYS = """
    intermediate_size num_key_value_heads head_dim hidden_act rms_norm_eps tie_word_embeddings rope_parameters
    sliding_window use_sliding_window max_window_layers layer_types full_attention_interval linear_num_key_heads
    linear_key_head_dim linear_num_value_heads linear_value_head_dim linear_conv_kernel_dim num_experts_per_tok
    moe_intermediate_size shared_expert_intermediate_size norm_topk_prob decoder_sparse_step mlp_only_layers
    swiglu_limit swiglu_alpha
"""  # that some families read
ODD_VALUES = [0, -1, None, "none", [0], 1.5]
READ_BY_WARMSLOT = {
    "head_dim",
    "layer_types",
    "swiglu_alpha",
}  # transformers reads some of these only if they are there


@pytest.mark.parametrize("family", FAMILIES)
def test_a_field_that_transformers_does_not_know_for_the_family(tmp_path, family):
    known = transformers.AutoConfig.for_model(**json.loads(json.dumps(FAMILIES[family]))).to_dict()
    (path := tmp_path / "config.json").write_text(json.dumps(known))
    expected = read_config(tmp_path)[1]
    foreign = set(KEYS.split()) - known.keys() - READ_BY_WARMSLOT
    assert len(foreign) >= 5
    for value in ODD_VALUES:
        edit_json(path, **dict.fromkeys(foreign, value))
        assert read_config(tmp_path)[1] == expected


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {"shared_expert_intermediate_size": 0, "intermediate_size": 0}),  # the first as in Qwen3-Coder
        ("qwen2", {"use_sliding_window": False, "sliding_window": -1, "max_window_layers": None, "num_experts": 0}),
        ("llama", {"layer_types": ["attention"], "num_local_experts": 0, "tie_word_embeddings": None}),
        ("llama", {"rope_scaling": {"type": "default", "factor": 0, "beta_fast": 0, "mrope_section": "none"}}),
        ("gpt_oss", {"hidden_act": "swiglu"}),
    ],
)
def test_a_field_that_the_configuration_leaves_without_effect(tmp_path, family, changes):
    expected = load(write_tiny_model(tmp_path, family)).weights.spec
    edit_json(tmp_path / "config.json", **changes)
    assert load(tmp_path).weights.spec == expected


def test_the_same_in_a_gguf_file(tmp_path):
    folder = write_tiny_model(tmp_path, "qwen3_moe")
    unused = {
        "expert_shared_feed_forward_length": 512,
        "feed_forward_length": [0, 0],
        "rope.scaling.yarn_beta_fast": 0.0,
    }
    unused |= {"attention.sliding_window": -1, "attention.sliding_window_pattern": 0}
    odd = write_gguf(folder, tmp_path / "odd.gguf", metadata={f"qwen3moe.{key}": unused[key] for key in unused})
    assert load(odd).weights.spec == load(write_gguf(folder, tmp_path / "plain.gguf")).weights.spec
