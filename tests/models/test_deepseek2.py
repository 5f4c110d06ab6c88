"""GLM-4.7-Flash and DeepSeek V3's layout."""

import numpy as np
import pytest

from tests.models.support import edit_json, load, refusal
from tests.models.test_families import matches
from tests.tiny_models import write_gguf, write_tiny_model
from warmslot.models.architecture import kv_shape


@pytest.fixture
def folder(tmp_path):
    return write_tiny_model(tmp_path / "model", "deepseek3")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("deepseek3", {"q_lora_rank": None, "n_shared_experts": 2, "norm_topk_prob": False}),
        ("deepseek3", {"first_k_dense_replace": 2, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 96}),
        ("glm4_lite", {"tied": True, "n_group": 2, "num_experts_per_tok": 3}),
    ],
)
def test_variants_from_both_formats(tmp_path, family, settings):
    folder = write_tiny_model(tmp_path / "model", family, **settings)
    for path in folder, write_gguf(folder, tmp_path / "m.gguf", "f32"):
        assert matches(load(path).weights, folder)


def test_a_token_keeps_one_latent_row_in_each_layer(folder):
    assert kv_shape(load(folder).weights.spec).token_bytes == 3 * (64 + 32) * 2


def test_an_older_gguf_file_with_one_matrix_for_keys_and_values(folder, tmp_path):
    def join(tensors):
        for block in (f"blk.{at}.attn_" for at in range(3)):
            parts = tensors.pop(f"{block}k_b.weight").mT, tensors.pop(f"{block}v_b.weight")
            tensors[f"{block}kv_b.weight"] = np.concatenate(parts, 1).reshape(-1, 64)

    keys = {"key_length": 64, "value_length": 32, "key_length_mla": None, "value_length_mla": None, "head_count_kv": 4}
    metadata = {f"deepseek2.attention.{key}": value for key, value in keys.items()}
    assert matches(load(write_gguf(folder, tmp_path / "m.gguf", "f32", metadata=metadata, edit=join)).weights, folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rope_interleave": False}, "rope_interleave"),
        ({"scoring_func": "softmax"}, "softmax"),
        ({"n_group": 3}, "number of experts is 8"),
        ({"topk_group": 5}, "groups"),
        ({"kv_lora_rank": 96}, "but the configuration implies"),
    ],
)
def test_refused_configurations(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    assert cause in refusal(folder)


def test_deepseek_v2s_routing_is_refused(folder, tmp_path):
    assert "sigmoid routing" in refusal(
        write_gguf(folder, tmp_path / "m.gguf", metadata={"deepseek2.expert_gating_func": 1})
    )
