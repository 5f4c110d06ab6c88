"""Qwen3-VL, dense and with experts: DeepStack's features through every kind of file, cache and split."""

import json
import re
import shutil
from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.models.reference import TOLERANCES
from tests.models.support import contents_of, edit_json, load, refusal
from tests.multimodal.models import QWEN3_VL, transpose_experts, write_projector, write_vision_model
from tests.multimodal.support import Rig, noise, prompt_of, request_of
from tests.multimodal.test_transformers import error_of_reply
from tests.tiny_models import write_gguf
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.interface import EngineLimits, Inserted, SequenceChunk
from warmslot.kernels.sampler_io import SamplerInput, SamplerParams
from warmslot.loading.offload import Offload, host_layers
from warmslot.settings import DraftSettings

both = pytest.mark.parametrize("kind", QWEN3_VL)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda kind: write_vision_model(tmp_path_factory.mktemp(kind), kind))


def write_text_model(folder, path, deepstack_layers=2):
    def as_converted(tensors):
        for name in [name for name in tensors if "exp" in name]:
            stored, block = tensors.pop(name).mT, re.search(r"\d+", name)[0]
            parts = dict(zip(("gate", "up"), np.split(stored, 2, 1), strict=True)) if "up" in name else {"down": stored}
            tensors |= {f"blk.{block}.ffn_{part}_exps.weight": each.copy() for part, each in parts.items()}

    architecture = json.loads((folder / "config.json").read_text())["model_type"].replace("_", "")
    keys = {f"{architecture}.n_deepstack_layers": deepstack_layers}
    return write_gguf(folder, path, "f32", metadata=keys, edit=as_converted)


@both
def test_a_reply_to_images_matches_transformers_from_both_formats(folder_of, tmp_path, kind):
    folder = folder_of(kind)
    assert error_of_reply(folder, load(folder), kind, 7, on_reference=False) < TOLERANCES["f32"]
    projector = str(write_projector(folder, tmp_path / "p.gguf"))
    converted = load(write_text_model(folder, tmp_path / "m.gguf"), mmproj=projector, image_max_tokens=300)
    assert error_of_reply(folder, converted, kind, 512) < TOLERANCES["f32"]


def test_a_feature_that_is_left_out_would_show(folder_of):
    model = load(folder := folder_of("qwen3vl"))
    weights = replace(model.weights, spec=replace(model.weights.spec, deepstack_layers=1))
    assert error_of_reply(folder, replace(model, weights=weights), "qwen3vl", 512) > 10 * TOLERANCES["f32"]


def test_experts_load_alike_transposed_or_not(folder_of, tmp_path):
    published = folder_of("qwen3vlmoe")
    stored = load_file(published / "model.safetensors")
    assert stored["model.language_model.layers.0.mlp.experts.gate_up_proj"].shape == (6, 64, 2 * 96)
    transpose_experts(saved := shutil.copytree(published, tmp_path / "saved"))
    assert contents_of(load(saved).weights) == contents_of(load(published).weights)


@both
def test_warm_batched_and_drafted_replies_equal_cold_ones(folder_of, kind):
    draft = DraftSettings(("draft-simple",), str(folder := folder_of(kind)))
    model, parts = load(folder), ["hello " * 20, noise(150, 140), "the story", noise(20, 45, 1)]
    prompts = [prompt_of(model, *each) for each in (parts, [*parts[:3], noise(20, 45, 2)], parts[:2], ["world"])]
    with Rig(model, False, slots=1) as rig:
        cold = [rig.run(request_of(prompt, 12, cache_prompt=False)) for prompt in prompts]
    with Rig(load(folder, draft=draft), False, ubatch_tokens=37, draft=draft) as rig:
        assert rig.run(request_of(prompts[0], 12)) == cold[0]
        later = [rig.begin(request_of(prompt, 12), slot_id) for slot_id, prompt in enumerate(prompts[1:])]
        assert [rig.finish(each) for each in later] == cold[1:]
        assert min(map(rig.cached_tokens, later[:2])) > 300
        assert sum(rig.outputs[each.id][-1].accepted_tokens for each in later)


def test_a_split_leaves_deepstacks_layers_together(folder_of):
    weights, limits = load(folder_of("qwen3vl")).weights, EngineLimits(8, 1, 8, 1)
    assert [host_layers(weights.spec, gpu_layers) for gpu_layers in (1, 2, 3)] == [2, 2, 0]
    image = Inserted(np.array([1, 2], np.int32), np.random.default_rng(0).standard_normal((2, 3 * 64), np.float32))
    batch, drawn = [SequenceChunk([5] * 4, 0, [0], SamplerInput(SamplerParams(top_logprobs=3)), inserted=image)], []

    def build(ops, kv):
        return CpuRunner(ops, kv, limits, 1)

    for offload in Offload(weights, 0, 0), Offload(weights, 2, 0):
        with closing(offload.runner(build, build(offload.device_ops(), offload.device_kv))) as runner:
            drawn.append(runner.run(batch))
    assert drawn[0] == drawn[1]


def test_files_that_disagree_about_deepstack_are_refused(folder_of, tmp_path):
    projector = str(write_projector(folder := folder_of("qwen3vl"), tmp_path / "p.gguf"))
    message = refusal(write_text_model(folder, tmp_path / "m.gguf", 0), mmproj=projector)
    assert "it has 2 DeepStack layers, and this model has 0" in message
    assert "3 DeepStack layers need more than 3" in refusal(write_text_model(folder, tmp_path / "m.gguf", 3))


@pytest.mark.parametrize("blocks", [[1, 1], [1, 4], [-1, 2]])
def test_an_encoder_with_impossible_deepstack_blocks_leaves_a_text_model(folder_of, tmp_path, caplog, blocks):
    config = (folder := shutil.copytree(folder_of("qwen3vl"), tmp_path / "copy")) / "config.json"
    tower = json.loads(config.read_text())["vision_config"]
    edit_json(config, vision_config=tower | {"deepstack_visual_indexes": blocks})
    assert load(folder).weights.vision is None and "must be different ones of its 4" in caplog.text
