"""Gemma 3's and Gemma 4's prompts, pixels and logits with images, against transformers."""

import json
import random
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4 import image_processing_pil_gemma4 as of_gemma4

from tests.families import real
from tests.models.reference import TOLERANCES, error_of
from tests.models.support import edit_json
from tests.multimodal.gemma_models import (
    CELL,
    FORMS,
    TOKENS,
    VOCAB_SIZE,
    write_gemma,
    write_gemma_projector,
    write_text_half,
)
from tests.multimodal.support import Rig, noise, prompt_of, request_of
from tests.multimodal.test_loading import opened, resized, rows_in
from warmslot.errors import StartupError
from warmslot.models.image_layouts import BudgetLayout, Size
from warmslot.multimodal.encoders import gemma4
from warmslot.requests import FIRST_IMAGE_TOKEN

PARTS = [noise(90, 50), "hello there", noise(20, 45, 1), noise(2, 300, 2), "the story"]
STEPS = 4


@pytest.fixture(scope="module")
def gemmas(tmp_path_factory):
    return cache(lambda form: write_gemma(tmp_path_factory.mktemp(form), form))


def inputs_of(folder, form):
    named = {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"}
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, **named if form == "gemma3" else {})
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in PARTS]
    chat, images = [{"role": "user", "content": content}], [part for part in PARTS if not isinstance(part, str)]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    if form == "gemma3":
        processor = transformers.Gemma3Processor(Gemma3ImageProcessorPil(**settings), tokenizer, image_seq_length=36)
        return dict(processor(images=images, text=text, return_tensors="pt"))
    # Gemma 4's whole processors need torchvision. The unified one's patches are those of one cell each.
    settings |= {"patch_size": CELL, "pooling_kernel_size": 1} if form == "gemma4_unified" else {}
    inputs = dict(of_gemma4.Gemma4ImageProcessorPil(**settings)(images, return_tensors="pt"))
    first, *others = text.split("<|image|>")
    counts = inputs.pop("num_soft_tokens_per_image").tolist()
    text = first + "".join(f"<|image>{'<|image|>' * n}<image|>{after}" for n, after in zip(counts, others, strict=True))
    tokens = torch.tensor([tokenizer.encode(text)])
    is_image = tokens == tokenizer.convert_tokens_to_ids("<|image|>")
    return inputs | {
        "input_ids": tokens,
        "attention_mask": torch.ones_like(tokens),
        "mm_token_type_ids": is_image.int(),
    }


@cache
def expected_of(folder, form):
    """transformers has two sets of masks for the unified model. Those of a static cache are also llama.cpp's."""
    reference = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": "static", "disable_compile": True} if form == "gemma4_unified" else {}
    inputs = inputs_of(folder, form)
    logits = reference.generate(**inputs, max_new_tokens=STEPS, **options).logits
    tokens = [None if token == reference.config.image_token_id else token for token in inputs["input_ids"][0].tolist()]
    return tokens, torch.cat(logits).log_softmax(1).numpy()


def error_with(model, folder, form, **settings):
    tokens, expected = expected_of(folder, form)
    with Rig(model, **settings) as rig:
        request = request_of(prompt_of(model, *PARTS), STEPS, top_logprobs=VOCAB_SIZE)
        plain = rig.encoder_cache.images_for(request).plain_prompt
        assert [None if token == model.weights.vision.pad_token else token for token in plain] == tokens
        drawn = rig.run(request)
    return error_of(np.array([[logprob for _, logprob in sorted(top)] for _, _, top in drawn]), expected)


@pytest.mark.parametrize("form", FORMS)
def test_logits_from_a_folder(gemmas, form):
    folder = gemmas(form)
    assert error_with(opened(folder), folder, form, on_reference=False, ubatch_tokens=7) < TOLERANCES["f32"]


@pytest.mark.parametrize("form", FORMS)
def test_logits_from_gguf_files(gemmas, form, tmp_path, monkeypatch):
    if form == "gemma4":
        monkeypatch.setattr(gemma4, "_CAUSAL_WIDTHS", (64,))
    folder = gemmas(form)
    text, projector = write_text_half(folder, tmp_path / "m.gguf"), tmp_path / "p.gguf"
    model = opened(text, mmproj=write_gemma_projector(folder, form, projector), image_max_tokens=TOKENS)
    assert error_with(model, folder, form) < TOLERANCES["f32"]


@pytest.mark.parametrize(
    ("form", "wrong"), [("gemma3", "none"), ("gemma3", "window"), ("gemma4", "window"), ("gemma4_unified", "all")]
)
def test_two_way_attention_in_other_layers_shows(gemmas, form, wrong):
    model = opened(folder := gemmas(form))
    vision = replace(model.weights.vision, tower=replace(model.weights.vision.tower, two_way=wrong))
    changed = replace(model, weights=replace(model.weights, vision=vision))
    assert error_with(changed, folder, form) > 2 * TOLERANCES["f32"]


@pytest.mark.parametrize("template", ["gemma4_v2", "gemma4_v10"])
def test_a_template_may_put_line_breaks_around_an_image(gemmas, tmp_path, template):
    folder = shutil.copytree(gemmas("gemma4"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(real(template))
    found, expected = prompt_of(opened(folder), *PARTS).tokens, inputs_of(folder, "gemma4")["input_ids"][0].tolist()
    assert all(ours == theirs or ours >= FIRST_IMAGE_TOKEN for ours, theirs in zip(found, expected, strict=True))


def test_an_images_ids_depend_on_its_attention(gemmas, tmp_path):
    folder = shutil.copytree(gemmas("gemma4_moe"), tmp_path / "causal")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | {"use_bidirectional_attention": None})
    causal, two_way = (prompt_of(opened(each), PARTS[0]) for each in (folder, gemmas("gemma4_moe")))
    assert causal.tokens[causal.images[0].start] != two_way.tokens[two_way.images[0].start]


@pytest.mark.parametrize("tokens", [70, 280, 1120])
def test_sizes_at_the_real_models_scale(tokens):
    layout, draw = BudgetLayout(48, 280, 1120).limited(0, tokens), random.Random(0)
    for _ in range(2000):
        size = Size(*(int(2 ** draw.uniform(0, 14)) for _ in range(2)))
        expected = of_gemma4.get_aspect_ratio_preserving_size(size.height, size.width, 16, 9 * tokens, 3)
        assert layout.sizes(size) == [expected[::-1]]
        assert rows_in(layout.limited(tokens // 2 + 1, 0), size) > tokens // 2 or tokens == layout.longest_side


def test_the_flags(gemmas):
    assert opened(gemmas("gemma4_moe"), image_max_tokens=9).weights.vision.two_way_tokens == 9
    beyond = opened(gemmas("gemma4_unified"), image_max_tokens=4096)
    with Rig(beyond) as rig:  # a thin image has all its tokens in one line, and there are positions for 300
        assert rig.run(request_of(prompt_of(beyond, noise(4000, 1)), 1)) and rig.encoded == [300]
    with pytest.raises(StartupError, match="at least 36"):
        opened(gemmas("gemma3"), image_max_tokens=35)


@pytest.mark.parametrize(
    ("form", "edit", "message"),
    [
        ("gemma3", resized("mm.input_projection.weight", (32, 96)), "a model of width 96"),
        ("gemma4_moe", lambda tensors: tensors.pop("v.std_scale"), "v.std_scale is missing"),
        ("gemma4_moe", resized("v.blk.1.attn_k.weight", (16, 32)), "v.blk.1.attn_k.weight has shape"),
        ("gemma4_moe", resized("v.position_embd.weight", (32,)), "v.position_embd.weight has shape"),
        ("gemma4_unified", resized("v.blk.0.ln1.weight", (32,)), "unknown tensor v.blk.0.ln1.weight"),
    ],
)
def test_a_projector_that_does_not_fit_is_refused(gemmas, tmp_path, form, edit, message):
    with pytest.raises(StartupError, match=message):
        opened(gemmas(form), mmproj=write_gemma_projector(gemmas(form), form, tmp_path / "p.gguf", edit))
