"""What is particular to Gemma 4: its forms, its per-layer embeddings, and the layers that only sampled rows go through.

test_families.py compares the form with per-layer embeddings and the one with experts with transformers too.
"""

import json
from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import transformers

from tests.models.reference import TOLERANCES, error_of
from tests.models.support import edit_json, load, refusal, weights_digest, with_layers
from tests.models.test_families import DRAW, PAGES, TOKENS, edit_tensors, logits_at_ends, matches, on_cpu
from tests.tiny_models import write_gguf, write_tiny_model
from tests.together.combinations import check
from warmslot.kernels import ops
from warmslot.kernels.interface import Inserted, SequenceChunk
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.reference.weights import as_floats
from warmslot.models.architecture import build_ops, kv_shape

LAYER_INPUTS = {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 320}
FORMS = {
    "E4B": ("gemma4", {"use_double_wide_mlp": False, "num_kv_shared_layers": 3, "tied": True}),
    "31B": ("gemma4_moe", {"enable_moe_block": False, "num_experts": None, "attention_bias": True}),
    "12B": ("gemma4_moe", {"model_type": "gemma4_unified_text", "enable_moe_block": False, "num_experts": None}),
    "real heads": ("gemma4", {"head_dim": 256, "global_head_dim": 512, "num_key_value_heads": 1}),
    "everything": ("gemma4_moe", {"num_kv_shared_layers": 1, "top_k_experts": 6, **LAYER_INPUTS}),  # no choice can tie
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: write_tiny_model(tmp_path_factory.mktemp(family), family, pad_token_id=7))


@pytest.mark.parametrize("form", FORMS)
def test_the_other_forms_from_both_formats(tmp_path, form):
    folder = write_tiny_model(tmp_path, FORMS[form][0], **FORMS[form][1])
    assert matches(load(folder).weights, folder)
    assert matches(load(write_gguf(folder, tmp_path / "m.gguf", "f32")).weights, folder)
    assert matches(load(folder, swa_full=True).weights, folder)


def test_the_published_layout_loads_alike(tmp_path):
    """It has older keys for the global layers' sizes, towers, and projections that the layers which share KV ignore."""
    folder = write_tiny_model(tmp_path, "gemma4_moe", num_kv_shared_layers=2)
    digest = weights_digest(load(folder).weights)

    def wrap(tensors):
        for part in "k_proj", "v_proj", "k_norm":
            tensors[f"model.layers.2.self_attn.{part}.weight"] = tensors[f"model.layers.0.self_attn.{part}.weight"] + 1
        for name in [name for name in tensors if name.startswith("model.")]:
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)
        for name in "vision_tower.std_bias", "audio_tower.output_proj.bias", "embed_audio.embedding_projection.weight":
            tensors[f"model.{name}"] = np.ones(4, np.float32)

    edit_tensors(folder, wrap)
    path = folder / "config.json"
    assert "per_layer_config" in path.read_text()
    edit_json(path, remove=["per_layer_config"], global_head_dim=64, num_global_key_value_heads=1)
    path.write_text(json.dumps({"model_type": "gemma4", "text_config": json.loads(path.read_text())}))
    assert weights_digest(load(folder, uses_vision=False).weights) == digest


def test_inserted_rows_look_up_the_pad_token_and_hidden_states_cover_every_row(folder_of):
    folder, places = folder_of("gemma4"), np.arange(5, 15, dtype=np.int32)
    model, tokens = transformers.AutoModel.from_pretrained(folder), torch.tensor([TOKENS[:30]])
    rows = np.random.default_rng(0).standard_normal((len(places), 64), np.float32)
    weights = load(folder).weights
    op_list = build_ops(weights, hidden_states=True)
    with closing(on_cpu(op_list, kv_shape(weights.spec))) as runner:
        runner.run([SequenceChunk(TOKENS[:30], 0, PAGES, DRAW, inserted=Inserted(places, rows))])
        found = runner.fetch_states()()
    with torch.no_grad():
        embedded = model.embed_tokens(tokens)
        embedded[0, places] = torch.tensor(rows) * weights.spec.embedding_scale
        tokens[0, places] = 7
        expected = model(inputs_embeds=embedded, per_layer_inputs=model.get_per_layer_inputs(tokens)).last_hidden_state
    assert error_of(found, expected[0].numpy()) < TOLERANCES["f32"]


def test_only_sampled_rows_go_on_after_the_last_kv_is_written(folder_of):
    op_list = build_ops(load(folder_of("gemma4")).weights)
    attentions = [op for op in op_list if isinstance(op, ops.Attention)]
    assert [op.out.sampled_only for op in attentions] == [False] * 4 + [True] * 2
    *_, last_for_all = (op for op in op_list if isinstance(op, ops.Matmul) and not op.out.sampled_only)
    assert last_for_all is op_list[op_list.index(attentions[3]) + 1]


@pytest.mark.parametrize(
    "change",
    [
        lambda spec: with_layers(spec, "mixer", [4], kv_source=0),
        lambda spec: with_layers(spec, "mixer", [5], kv_source=1),
        lambda spec: spec.with_attention(query_scale=1.0),
    ],
)
def test_a_wrong_source_or_scale_shows_in_the_logits_and_the_digest(folder_of, change):
    weights = load(folder := folder_of("gemma4")).weights
    changed = replace(weights, spec=change(weights.spec))
    assert not matches(changed, folder) and weights_digest(changed) != weights_digest(weights)


def test_quantising_takes_the_table_and_spares_the_router(folder_of):
    weights = load(folder_of("gemma4"), quantize="q4_0").weights
    table = weights.matrices["per_layer_token_embd.weight"]
    assert table.type == "q4_0" and table in [op.table for op in build_ops(weights) if isinstance(op, ops.Embed)]
    in_floats = replace(weights, matrices={**weights.matrices, "per_layer_token_embd.weight": as_floats(table)})
    assert np.array_equal(logits_at_ends(weights), logits_at_ends(in_floats))
    assert load(folder_of("gemma4_moe"), quantize="q4_0").weights.matrices["blk.0.ffn_gate_inp.weight"].type == "f32"


def test_quantised_experts_keep_their_values_and_their_scales(folder_of, tmp_path):
    folder = folder_of("gemma4_moe")
    found, expected = (
        load(write_gguf(folder, tmp_path / "m.gguf", "q8_0")).weights,
        load(folder, quantize="q8_0").weights,
    )
    down, scales = "blk.1.ffn_down_exps.weight", "blk.1.ffn_expert_scales.weight"
    assert np.array_equal(found.matrices[down].read(), expected.matrices[down].read())
    assert np.array_equal(found.vectors[scales], expected.vectors[scales])


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"hidden_activation": "relu"}, "relu"),
        ("gemma4", {"num_kv_shared_layers": 5}, "layer 1 shares KV, and no earlier layer"),
        ("gemma4", {"hidden_size_per_layer_input": 40}, "a layer's input is 40"),
        ("gemma4", {"hidden_size_per_layer_input": 0}, "has no place"),
        ("gemma4", {"pad_token_id": 320}, "pad_token_id 320 is outside"),
        ("gemma4", {"per_layer_config": {"01": {"intermediate_size": 32}}}, "intermediate_size in per_layer_config"),
        ("gemma4", {"rope_parameters": {"rope_theta": 1e4}}, "rope_parameters has no sliding_attention"),
        ("gemma4_moe", {"attention_k_eq_v": False}, "attn_v.weight is missing"),
        ("gemma4_moe", {"top_k_experts": None}, "has no top_k_experts"),
    ],
)
def test_refused_configurations(folder_of, tmp_path, family, changes, cause):
    for path in folder_of(family).iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    edit_json(tmp_path / "config.json", **changes)
    assert cause in refusal(tmp_path)


def test_a_list_of_sizes_that_is_too_short_is_refused(folder_of, tmp_path):
    path = write_gguf(folder_of("gemma4"), tmp_path / "m.gguf", metadata={"gemma4.feed_forward_length": [96] * 5})
    assert "feed_forward_length must hold a size for each of 6 layers" in refusal(path)


@pytest.mark.parametrize(
    ("family", "keys", "values", "tail", "tier", "drafter"),
    [
        ("gemma4", "kvarn4", "kvarn4", 64, "ram", "ngram-simple"),
        ("gemma4", "q8_0", "q4_0", 0, "disk", "draft-simple"),
        ("gemma4_moe", "q8_0", "q8_0", 64, "recompute", "ngram-simple"),
    ],
)
def test_warm_equals_cold_with_quantised_kv_a_tier_and_drafts(tmp_path, family, keys, values, tail, tier, drafter):
    fixed = {"family": family, "kv_format": KvFormat.of(keys, values, tail), "tier": tier}
    seen = check(1, ["f16"], tmp_path, drafters=(drafter,), **fixed)
    assert seen["accepted"] and seen["rejected"] and (seen[f"hits, {tier}"] or tier == "recompute")
