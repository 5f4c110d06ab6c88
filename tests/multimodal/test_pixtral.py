"""Pixtral's images in Mistral Small 3 and Ministral 3. They have no opening marker."""

import json
import random
import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file
from transformers.models.pixtral.image_processing_pil_pixtral import (
    PixtralImageProcessorPil,
    get_resize_output_image_size,
)

from tests.models.reference import TOLERANCES
from tests.models.support import load
from tests.models.test_tekken import with_tekken
from tests.multimodal.models import CELL, write_vision_model
from tests.multimodal.support import Rig, noise, prompt_of, request_of
from tests.multimodal.test_http import chat, drawn, message
from tests.multimodal.test_transformers import error_of_reply, inputs_of
from tests.server import Server
from warmslot.models.image_layouts import RowLayout, Size
from warmslot.multimodal import ids


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("pixtral"), "pixtral")


def write_projector(folder, path):
    """Has the keys and names of llama.cpp's converter, which also puts the rows of a RoPE pair side by side."""
    writer, colours = gguf.GGUFWriter(path, "clip"), json.loads((folder / "preprocessor_config.json").read_text())
    writer.add_clip_projector_type("pixtral")
    writer.add_vision_use_silu(True)
    sizes = {"image_size": 12 * CELL, "patch_size": 4, "embedding_length": 32, "block_count": 3}
    for key, size in (sizes | {"attention.head_count": 2, "spatial_merge_size": 2}).items():
        writer.add_uint32(f"clip.vision.{key}", size)
    writer.add_vision_attention_layernorm_eps(1e-5)
    writer.add_vision_image_mean(colours["image_mean"])
    writer.add_vision_image_std(colours["image_std"])
    writer.add_tensor("v.token_embd.img_break", np.ones(64, np.float32))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 3)
    for name, values in load_file(folder / "model.safetensors").items():
        if renamed := names.get_name(name, try_suffixes=[".weight"]):
            paired = (
                values.reshape(2, 2, 8, 32).swapaxes(1, 2) if "attn_q" in renamed or "attn_k" in renamed else values
            )
            writer.add_tensor(renamed, paired.reshape(values.shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_reply_to_images_matches_transformers_from_both_formats(folder, tmp_path):
    assert error_of_reply(folder, load(folder), "pixtral", 7, on_reference=False) < TOLERANCES["f32"]
    converted = load(folder, mmproj=str(write_projector(folder, tmp_path / "p.gguf")))
    assert error_of_reply(folder, converted, "pixtral", 512) < TOLERANCES["f32"]


def test_mistral_small_with_gelu_and_a_projector_with_biases(tmp_path):
    def edit(config):
        text = config.text_config.to_dict() | {"sliding_window": None, "rope_parameters": {"rope_theta": 1e4}}
        config.text_config = type(config)(text_config=text | {"model_type": "mistral"}).text_config
        config.multimodal_projector_bias, config.vision_config.hidden_act = True, "gelu"

    model = load(folder := write_vision_model(tmp_path, "pixtral", edit_config=edit))
    assert model.weights.spec.architecture == "llama"
    assert error_of_reply(folder, model, "pixtral", 512) < TOLERANCES["f32"]


def test_a_folder_as_mistral_small_3_2_is_published(folder, tmp_path):
    """It has tekken.json, and neither a template nor the settings of an image processor."""
    with_tekken(own := shutil.copytree(folder, tmp_path / "copy"))
    for name in "preprocessor_config.json", "chat_template.jinja":
        (own / name).unlink()
    vision = (model := load(own)).weights.vision
    assert [*vision.tower.mean, *vision.tower.deviation] == [
        *PixtralImageProcessorPil.image_mean,
        *PixtralImageProcessorPil.image_std,
    ]
    assert vision.layout == load(folder).weights.vision.layout
    tokens = ids.plain(np.array(prompt_of(model, noise(2 * CELL, 2 * CELL), "a").tokens), None, vision.pad_token)
    assert model.tokenizer.decode(tokens) == "<s>[INST][IMG][IMG][IMG_BREAK][IMG][IMG][IMG_END]a[/INST]"


@pytest.mark.parametrize("kinds", ["ti", "it", "i", "tit", "iti", "tii"])
def test_the_template_puts_one_image_before_one_text_and_leaves_other_orders(folder, kinds):
    parts = ["hello" if kind == "t" else noise(20, 20, at) for at, kind in enumerate(kinds)]
    tokens = np.array(prompt_of(model := load(folder), *parts).tokens)
    expected = inputs_of(folder, "pixtral", parts)["input_ids"][0].tolist()
    assert ids.plain(tokens, None, model.weights.vision.pad_token) == expected


def test_warm_replies_equal_cold_ones_and_another_image_reuses_none_of_its_kv(folder):
    model, text = load(folder), "hello " * 40
    first, same, other = (
        prompt_of(model, text, noise(90, 90, seed), end) for seed, end in zip((0, 0, 1), "abc", strict=True)
    )
    with Rig(model, False, slots=1) as rig:
        cold = [rig.run(request_of(prompt, cache_prompt=False)) for prompt in (first, same, other)]
    with Rig(model, False, ubatch_tokens=37) as rig:
        requests = [request_of(prompt) for prompt in (first, same, other)]
        assert [rig.run(each) for each in requests] == cold
        [image] = first.images
        assert list(map(rig.cached_tokens, requests)) == [0, image.end, image.start]


@pytest.mark.slow
def test_a_chat_over_http_on_a_model_whose_layers_all_hold_only_their_window(tmp_path):
    def edit(config):
        config.text_config.sliding_window = 24

    folder, system = write_vision_model(tmp_path / "m", "pixtral", edit_config=edit), message("hello", role="system")
    with Server("-m", folder, "-t", 1, "-np", 1, "--slot-save-path", tmp_path) as server:
        first = [system, message(noise(40, 24), noise(16, 16, 1), "the story " * 20)]
        answer = chat(server, *first)
        assert server.json("/props")["modalities"]["vision"]
        second = [*first, {"role": "assistant", "content": "world"}, message("and", noise(24, 24, 2))]
        warm, cold = chat(server, *second), chat(server, *second, cache_prompt=False)
        assert drawn(warm) == drawn(cold)
        assert warm["timings"]["cache_n"] >= answer["usage"]["prompt_tokens"] - 8
        assert server.json("/slots/0?action=save", {"filename": "chat"})["n_saved"] > 0
        assert server.json("/slots/0?action=restore", {"filename": "chat"})["n_restored"] > 0
    assert any("checkpoints of" in line for line in server.log)


@pytest.mark.parametrize("before", [0, 13, ids.MAX_VOCAB_WITHOUT_OPENING - 1])
def test_the_token_before_an_image_takes_the_place_of_its_opening(before):
    own, other = (ids.image_ids(digest, [Size(2, 1), "end"], lambda _: [7], before) for digest in (b"a", b"b"))
    assert own[0] != other[0] and ids.plain(np.array([5, *own], np.int32), None, 9) == [5, before, 9, 9, 7]


def test_sizes_at_the_real_models_scale():
    layout, draw = RowLayout(28, 0, 1540**2, longest_edge=1540), random.Random(0)
    for _ in range(500):
        size = Size(*(int(2 ** draw.uniform(4, 13)) for _ in range(2)))
        blank = np.broadcast_to(np.uint8(0), (3, size.height, size.width))
        assert layout.sizes(size) == [get_resize_output_image_size(blank, 1540, 28, "channels_first")[::-1]]
        [limited] = layout.limited(64, 256).sizes(size)
        assert limited.area <= 256 * 28**2 and (limited.area >= 64 * 28**2 or max(size) > 8 * min(size))
