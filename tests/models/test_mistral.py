"""What is particular to Mistral Small 3, Ministral 3 and Mixtral: the temperature, YaRN, and their files."""

import json
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.engine.rig import make_request, prompt
from tests.models.support import contents_of, edit_json, load, refusal, weights_digest
from tests.models.test_families import matches
from tests.tiny_checkpoints import as_mistral3
from tests.tiny_models import FAMILIES, write_gguf, write_tiny_model
from tests.together import combinations
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.ops import UNSCALED
from warmslot.requests import ContextShift
from warmslot.settings import Settings

YARN = FAMILIES["ministral3"]["rope_parameters"]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: write_tiny_model(tmp_path_factory.mktemp(family), family))


def test_leaving_the_temperature_out_shows_in_the_logits_and_the_digest(folder_of):
    weights = load(folder := folder_of("ministral3")).weights
    plain = replace(weights, spec=weights.spec.with_attention(temperature=UNSCALED))
    assert not matches(plain, folder) and weights_digest(plain) != weights_digest(weights)


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_parameters": YARN | {"mscale_all_dim": 0.0, "llama_4_scaling_beta": 0.0, "beta_fast": 4.0}},
        {"sliding_window": 24, "tied": True},
    ],
    ids=["YaRN's own gain and no temperature", "a window"],
)
def test_variants_from_both_formats(tmp_path, settings):
    folder = write_tiny_model(tmp_path / "model", "ministral3", **settings)
    keys = {"mistral3.rope.scaling.yarn_beta_fast": settings.get("rope_parameters", {}).get("beta_fast")}
    for path in folder, write_gguf(folder, tmp_path / "m.gguf", "f32", metadata=keys):
        assert matches(load(path).weights, folder)


@pytest.mark.parametrize("family", ["mistral", "ministral3"])
def test_a_repository_as_it_is_published(folder_of, tmp_path, family):
    """The shards hold a vision model, and Mistral's own format lies beside them."""
    folder = shutil.copytree(folder_of(family), tmp_path / "copy")
    stored = load_file(whole := folder / "model.safetensors")
    config, tensors = as_mistral3(json.loads((folder / "config.json").read_text()), stored)
    (folder / "config.json").write_text(json.dumps(config))
    shards = {name: f"model-0000{1 + at % 2}-of-00002.safetensors" for at, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: values for name, values in tensors.items() if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    whole.rename(folder / "consolidated.safetensors")
    for name in "params.json", "tekken.json":
        (folder / name).write_text("{}")
    assert weights_digest(load(folder).weights) == weights_digest(load(folder_of(family)).weights)


@pytest.mark.parametrize("family", ["ministral3", "mistral", "qwen2"])
def test_an_encoder_that_is_built_on_a_decoder_is_refused(folder_of, tmp_path, family):
    edit_json((folder := shutil.copytree(folder_of(family), tmp_path / "copy")) / "config.json", is_causal=False)
    assert "non-causal attention" in refusal(folder)


@pytest.mark.parametrize(("stated", "base"), [({"rope_theta": 300.0}, 300), ({}, 1e6)])
def test_a_familys_rope_base_counts_only_if_the_file_states_none(folder_of, tmp_path, stated, base):
    """Model cards say to add rope_scaling, which then lies beside the rope_parameters of transformers 5."""
    config = shutil.copytree(folder_of("mixtral"), tmp_path / "copy") / "config.json"
    edit_json(config, rope_parameters=stated, rope_scaling={"rope_type": "linear", "factor": 2.0})
    frequencies = load(config.parent).weights.spec.attention[0].rope.frequencies
    assert np.allclose(frequencies, base ** -np.linspace(0, 1, len(frequencies), endpoint=False) / 2, atol=0)


def one_tensor_an_expert(tensors):
    for name in [name for name in tensors if "_exps." in name]:
        tensors |= {name.replace("_exps", f".{at}"): each for at, each in enumerate(tensors.pop(name))}


@pytest.mark.parametrize("weight_type", ["f16", "q4_0"])
def test_an_early_mixtral_file_loads_as_a_current_one(folder_of, tmp_path, weight_type):
    early = load(write_gguf(folder_of("mixtral"), tmp_path / "a.gguf", weight_type, edit=one_tensor_an_expert)).weights
    current = load(write_gguf(folder_of("mixtral"), tmp_path / "b.gguf", weight_type)).weights
    assert (early.spec, contents_of(early)) == (current.spec, contents_of(current))


def test_an_early_mixtral_file_that_lacks_an_expert_is_refused(folder_of, tmp_path):
    def edit(tensors):
        one_tensor_an_expert(tensors)
        del tensors["blk.1.ffn_up.2.weight"]

    path = write_gguf(folder_of("mixtral"), tmp_path / "m.gguf", edit=edit)
    assert "expert 2 of blk.1.ffn_up_exps.weight is missing" in refusal(path)


@pytest.mark.parametrize(
    ("family", "kv_type", "tier", "drafter"),
    [("ministral3", "f16", "disk", "draft-simple"), ("mixtral", "f16", "ram", "ngram-simple")],
)
def test_warm_equals_cold(tmp_path, family, kv_type, tier, drafter):
    fixed = {"family": family, "tier": tier, "drafters": (drafter,), "kv_format": KvFormat.of(kv_type, kv_type)}
    seen = combinations.check(1, [kv_type], tmp_path, cancel_step=9, **fixed)
    assert seen[f"hits, {tier}"] and seen["accepted"]


def test_after_a_context_shift_queries_have_the_temperature_of_their_new_positions(tmp_path):
    """One layer's KV depends only on a token and its position, so a shift differs from computing only by rounding."""
    folder, keep, discard = write_tiny_model(tmp_path, "ministral3", num_hidden_layers=1), 10, 200
    with combinations.serving(Settings.of(model=str(folder), slots=1, context_tokens=256, threads=1)) as rig:
        rig.serve(shifted := make_request(prompt(0, 250), 7, context_shift=ContextShift(keep, discard)))
        history = shifted.prompt + rig.tokens(shifted)[:-1]
        rig.serve(computed := make_request(history[:keep] + history[keep + discard :], 1, cache_prompt=False))
        found, expected = (rig.outputs[each.id][-1] for each in (shifted, computed))
    assert found.is_truncated and np.allclose(found.top, expected.top, atol=0.01)
