"""Pixels, tokens and logits, against transformers."""

import io
import json
import random

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

from tests.models.reference import TOLERANCES, error_of
from tests.multimodal.models import CELL, TILE, VOCAB_SIZE
from tests.multimodal.support import Rig, file_of, noise, prompt_of, request_of
from warmslot.models.image_layouts import GridLayout, Size, TileLayout
from warmslot.multimodal import pixels


def image_processor(folder, family):
    kind = {"smol": Idefics3ImageProcessorPil, "pixtral": PixtralImageProcessorPil}.get(
        family, Qwen2VLImageProcessorPil
    )
    return kind(**json.loads((folder / "preprocessor_config.json").read_text()))


def inputs_of(folder, family, parts):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    chat, images = [{"role": "user", "content": content}], [part for part in parts if not isinstance(part, str)]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    if family == "pixtral":
        inputs = dict(image_processor(folder, family)(images, patch_size=CELL, return_tensors="pt"))
        grids = ["[IMG_BREAK]".join(["[IMG]" * (w // CELL)] * (h // CELL)) for h, w in inputs["image_sizes"].tolist()]
        return inputs | _filled(tokenizer, text, "[IMG]", [f"{grid}[IMG_END]" for grid in grids])
    if family == "smol":
        processor = transformers.Idefics3Processor(image_processor(folder, family), tokenizer, image_seq_len=4)
        return dict(processor(images=images, text=text, return_tensors="pt"))
    inputs = dict(image_processor(folder, family)(images, return_tensors="pt"))  # the whole one needs torchvision
    counts = (inputs["image_grid_thw"].prod(1) // 4).tolist()
    return inputs | _filled(tokenizer, text, "<|image_pad|>", ["<|image_pad|>" * count for count in counts])


def _filled(tokenizer, text, marker, images):
    first, *others = text.split(marker)
    text = first + "".join(image + other for image, other in zip(images, others, strict=True))
    return {"input_ids": torch.tensor([tokenizer.encode(text)])}


@pytest.mark.parametrize("ubatch_tokens", [512, 7])
def test_logits_of_a_reply_to_images(folders, model, family, ubatch_tokens):
    assert error_of_reply(folders[family], model, family, ubatch_tokens) < TOLERANCES["f32"]


def error_of_reply(folder, model, family, ubatch_tokens, on_reference=True):
    parts = [noise(90, 50), "hello there", noise(20, 45, 1), noise(150, 140, 2), "the story"]
    inputs = inputs_of(folder, family, parts)
    with Rig(model, on_reference, ubatch_tokens=ubatch_tokens) as rig:
        request = request_of(prompt_of(model, *parts), 5, top_logprobs=VOCAB_SIZE)
        assert rig.encoder_cache.images_for(request).plain_prompt == inputs["input_ids"][0].tolist()
        drawn = rig.run(request)
    logprobs = np.array([[logprob for _, logprob in sorted(top)] for _, _, top in drawn])

    reference = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.cat([inputs["input_ids"], torch.tensor([[token for token, _, _ in drawn[:-1]]])], 1)
    inputs |= {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    if family.startswith("qwen"):
        inputs["mm_token_type_ids"] = (tokens == reference.config.image_token_id).int()
    with torch.no_grad():
        expected = reference(**inputs).logits[0, -len(drawn) :].log_softmax(1).numpy()
    return error_of(logprobs, expected)


def odd_files():
    image, alpha = noise(50, 30), noise(50, 30, 1).convert("L")
    turned = Image.Exif()
    turned[0x0112] = 6
    translucent = Image.merge("RGBA", [*image.split(), alpha])
    return {
        "jpeg": file_of(image, "JPEG"),
        "turned": file_of(image, "JPEG", exif=turned),
        "cmyk": file_of(image.convert("CMYK"), "JPEG"),
        "translucent": file_of(translucent),
        "translucent grey": file_of(translucent.convert("LA")),
        "transparent colour": file_of(image, transparency=image.getpixel((3, 3))),
        "palette": file_of(image.quantize(8), transparency=2),
        "one bit": file_of(image.convert("1"), "BMP"),
        "animation": file_of(image, "GIF", save_all=True, append_images=[noise(50, 30, 2)]),
        "webp": file_of(translucent, "WEBP", save_all=True, append_images=[noise(50, 30, 2)], lossless=True),
        "one pixel": file_of(noise(1, 1)),
        "thin": file_of(noise(2, 390)),
        "large and turned": file_of(noise(400, 300), exif=turned),
    }


@pytest.mark.parametrize("name", odd_files())
def test_pixels(folders, model, family, name):
    file, vision = odd_files()[name], model.weights.vision
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    processor = image_processor(folders[family], family)
    expected = processor([upright], do_rescale=False, do_normalize=False, return_tensors="np")["pixel_values"]
    examined = pixels.examine(file, vision.layout)
    assert len(examined.data(file)) < 3.1 * examined.scaled.area + 100
    views = pixels.views(examined.data(file), vision.layout).transpose(0, 3, 1, 2)
    if family == "smol":
        assert np.array_equal(views, expected[0]) and views.shape[2:] == (TILE, TILE)
    else:
        assert np.array_equal(processor.patchify(views[0], 4, 2, 2)[0], expected)


def test_sizes_at_the_real_models_scale():
    tiles, grid = TileLayout(512, 8, 2048), GridLayout(32, 65536, 16777216)
    processor = Idefics3ImageProcessorPil(size={"longest_edge": 2048}, max_image_size={"longest_edge": 512})
    draw = random.Random(0)
    for _ in range(1000):
        size = Size(*(int(2 ** draw.uniform(6, 13.5)) for _ in range(2)))
        _, rows, columns = processor.get_number_of_image_patches(size.height, size.width)
        assert tiles.sizes(size)[-1] == (512 * columns, 512 * rows)
        assert grid.sizes(size) == [smart_resize(size.height, size.width, 32, 65536, 16777216)[::-1]]
