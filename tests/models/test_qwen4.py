"""Qwen3.8-Flash-Next and Qwen4: their variants, the indexer and the n-gram table."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.reference import TOLERANCES
from tests.models.support import edit_json, load, refusal, weights_digest, with_layers
from tests.models.test_families import TOKENS, edit_tensors, logits_at_ends, matches, on_cpu
from tests.multimodal.models import write_vision_model
from tests.multimodal.test_transformers import error_of_reply
from tests.tiny_models import write_gguf, write_tiny_model
from warmslot.kernels.errors import DeviceLostError
from warmslot.models.loaders.tensors import StoredTensor

KEEPS_ALL = {"indexer_budget": 128}  # or two of that model's groups would be within a rounding of each other
TABLE = "per_layer_token_embd.weight"


@pytest.fixture
def folder(tmp_path):
    return write_tiny_model(tmp_path / "model", "qwen4_exp")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen4", {}),
        ("qwen4_moe", {"output_gate_type": "silu", "norm_topk_prob": False}),
        ("qwen4_exp", {"ple_layer_ids": [], "hc_count": 2, "indexer_compress_ratio": 8, "indexer_n_heads": 9}),
        (
            "qwen4_exp",
            {"ple_layer_ids": [3], "ngram_size": 5, "heads_per_ngram": 1, "ple_conv_kernel_size": 2} | KEEPS_ALL,
        ),
        ("qwen4_exp", {"eos_token_id": [TOKENS[5], 2], "dtype": "bfloat16", "sharded": True}),
    ],
)
def test_variants(tmp_path, family, settings):
    assert matches(load(write_tiny_model(tmp_path, family, **settings)).weights, tmp_path)


def test_a_reply_to_images_matches_transformers(tmp_path):
    folder = write_vision_model(tmp_path, "qwen4")
    assert error_of_reply(folder, load(folder), "qwen4", 7, on_reference=False) < TOLERANCES["f32"]


def test_the_indexer_drops_tokens(folder):
    weights = load(folder).weights
    changed = replace(
        weights,
        spec=with_layers(weights.spec, "mixer", (1, 3), indexer=replace(weights.spec.attention[1].indexer, groups=7)),
    )
    assert not matches(changed, folder) and weights_digest(changed) != weights_digest(weights)


@pytest.mark.parametrize("is_gguf", [False, True])
def test_the_table_is_read_by_rows_and_takes_no_memory(folder, tmp_path, monkeypatch, is_gguf):
    weights = load(write_gguf(folder, tmp_path / "m.gguf", "q8_0") if is_gguf else folder, quantize="q8_0").weights
    read_rows, read = StoredTensor.read_rows, set()
    monkeypatch.setattr(StoredTensor, "read_rows", lambda own, *rows: read.add(own.name) or read_rows(own, *rows))
    assert np.isfinite(logits_at_ends(weights)).all()
    assert len(read) > 20 and not any(name == TABLE or "ngram_embedding" in name for name in read)
    assert weights.matrices[TABLE].rows > 2000 and weights.matrices[TABLE].nbytes == 0


def test_the_table_may_be_replaced_while_it_is_served_but_not_written_to(folder, tmp_path):
    weights = load(path := write_gguf(folder, tmp_path / "m.gguf")).weights
    expected = logits_at_ends(weights)

    def then(change):
        def build(op_list, kv):
            runner = on_cpu(op_list, kv)
            change()
            return runner

        return build

    assert np.array_equal(logits_at_ends(weights, then(lambda: path.rename(tmp_path / "moved"))), expected)
    (tmp_path / "moved").rename(path)
    with pytest.raises(DeviceLostError, match="has changed since"):
        logits_at_ends(weights, then(lambda: path.write_bytes(path.read_bytes())))


def test_a_row_of_the_table_changes_the_digest(folder):
    before = weights_digest(load(folder).weights)
    edit_tensors(folder, lambda tensors: next(tensors[name] for name in tensors if "shard_2" in name)[77].fill(1))
    assert weights_digest(load(folder).weights) != before


def test_a_table_in_fp8(folder):
    tensors = load_file(path := folder / "model.safetensors")
    codes = {name: (4 * each).to(torch.float8_e4m3fn) for name, each in tensors.items() if ".shard_" in name}
    save_file(tensors | {name: each.float() / 4 for name, each in codes.items()}, path)
    expected = logits_at_ends(load(folder).weights)
    scale = {min(codes).replace("shard_0.weight", "weight_scale"): torch.tensor(0.25)}
    save_file(tensors | codes | scale, path)
    assert np.array_equal(logits_at_ends(load(folder).weights), expected)
    save_file(tensors | codes, path)
    assert "FP8 with one weight_scale" in refusal(folder)


def test_a_missing_shard_is_named(folder):
    edit_tensors(folder, lambda tensors: tensors.pop(next(name for name in tensors if "shard_1" in name)))
    assert "shard 1 of" in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"indexer_kv_heads": 2}, "more than one head of keys"),
        ({"indexer_budget": 26}, "no multiple of its groups of 4"),
        ({"indexer_compress_ratio": 3}, "groups"),
        ({"ple_layer_ids": [1, 3]}, "more than one layer"),
        ({"ple_layer_ids": [9]}, "for layer 8, and there are 4"),
        ({"heads_per_ngram": 3}, "6 heads cannot share"),
        ({"seed": 1}, "multipliers"),
    ],
)
def test_refused_configurations(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [("head_offsets", [0, 1], "4 sizes and offsets"), ("head_offsets", [9999] * 4, "do not all lie")],
)
def test_refused_metadata(folder, tmp_path, key, value, cause):
    assert cause in refusal(write_gguf(folder, tmp_path / "m.gguf", metadata={f"qwen4exp.ple.{key}": value}))
