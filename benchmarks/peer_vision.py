"""Converts vision models with llama.cpp's converter, and compares the replies to images.

    python -m benchmarks.peer_vision path/to/llama.cpp [--peer path/to/llama-server]

Each pair of GGUF files is compared with its safetensors, and with llama-server or transformers. It fails unless the
prompts have equal lengths, and the logprobs differ by a fraction of what they do when the images are turned over.
All servers are made to continue the same reply, word by word.
"""

import argparse
import base64
import io
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.peer_files import convert
from benchmarks.servers import WARMSLOT, running
from tests.multimodal import gemma_models
from tests.multimodal.models import CELL, QWEN3_VL, write_vision_model
from tests.multimodal.support import CAT
from tests.tiny_models import CHAT_TEMPLATE

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MODELS = ("qwen", *QWEN3_VL, "pixtral", *gemma_models.FORMS, "smolvlm")
MOST_ERROR = {("f16", "f16"): 0.1, ("f16", "q8_0"): 0.25, ("q8_0", "q8_0"): 0.5}
"""These limits go by the types of the model and projector. Each is a share of the difference that other images make."""

QUESTION, REQUEST = "What is in the picture?", "Be brief."
REPLY = "In this picture a cat with green eyes looks at us."

Answer = list[dict[str, Any]]  # a completion of one token after each word
RequestImages = Sequence[Image.Image]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="llama.cpp's source tree")
    parser.add_argument("--peer", help="the path of llama-server")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    options = parser.parse_args()
    print("| Model | Text, projector | Against | Prompt tokens | Same top token | Logprob error | Of other images | |")
    print("|---|---|---|---:|---:|---:|---:|---|")
    verdicts: list[bool] = []
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            verdicts += _check(name, Path(scratch), options)
    return int(not all(verdicts))


def _check(name: str, scratch: Path, options: argparse.Namespace) -> Iterator[bool]:
    """The images have sizes that need no scaling, in which the servers differ."""
    cat, is_tiny, limits = Image.open(CAT), name != "smolvlm", list[str]()
    if name == "gemma3":  # its GGUF file does not say which layers have a window
        folder = gemma_models.write_gemma(scratch / name, name, num_hidden_layers=6, layer_types=None)
        gemma_models.with_published_names(folder)
        images = [cat.resize((gemma_models.SIDE,) * 2)]
    elif name in gemma_models.FORMS:  # from GGUF, only the widths of E2B and E4B go without two-way attention
        folder = gemma_models.write_gemma(scratch / name, name, use_bidirectional_attention="vision")
        tall = cat.resize((5 * gemma_models.CELL, 14 * gemma_models.CELL))
        images = [tall, ImageOps.invert(tall)]  # llama-server garbles one that has as many tokens and another shape
        (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)  # with its own, the servers open a reply differently
        limits = ["--image-max-tokens", "70"]
    elif is_tiny:
        folder = write_vision_model(scratch / name, name)
        images = [cat.resize((12 * CELL, 8 * CELL)), cat.resize((3 * CELL, 5 * CELL))]
        if name == "pixtral":  # as with Gemma 4
            (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    else:
        folder = Path(snapshot_download(SMOLVLM, ignore_patterns=["onnx/*"]))
        images = [ImageOps.pad(cat, (2048, 512), color="white", centering=(0, 0))]
    turned = [image.rotate(180) for image in images]
    for_projector = _with_embeddings_in_sight(folder, scratch / "copy") if name == "pixtral" else folder
    for kind in {kind for pair in MOST_ERROR for kind in pair}:
        flags = ["--outtype", kind]
        convert(
            options.source, folder, scratch / f"{kind}.gguf", *flags, *["--no-mtp"] * (name == "qwen"), is_tiny=is_tiny
        )
        convert(options.source, for_projector, scratch / f"mmproj-{kind}.gguf", *flags, "--mmproj")
    original, control = _ask([*WARMSLOT, "-m", str(folder)], images, turned)
    scale = _compare(original, control)[1]
    for (text, projector), most in MOST_ERROR.items():
        files = ["-m", str(scratch / f"{text}.gguf"), "--mmproj", str(scratch / f"mmproj-{projector}.gguf"), *limits]
        (ours,) = _ask([*WARMSLOT, *files], images)
        pairs = {"safetensors": (ours, original)}
        if options.peer and is_tiny:
            pairs["llama-server"] = ours, _ask([options.peer, *files], images, gap="\n\n" * (name == "gemma3"))[0]
        elif text == projector == "f16" and not is_tiny:
            yield from _against_transformers(folder, images, files, ours, options.peer, most * scale)
        for against, (ours, other) in pairs.items():
            same, error = _compare(ours, other)
            lengths = [answer[-1]["usage"]["prompt_tokens"] for answer in (ours, other)]
            is_good = lengths[0] == lengths[1] and error < most * scale
            cells = [name, f"{text}, {projector}".upper(), against, f"{lengths[0]}, {lengths[1]}", same]
            cells += [f"{error:.4f}", f"{scale:.4f}", "ok" if is_good else "FAILED"]
            print("|", " | ".join(cells), "|", flush=True)
            yield is_good


def _with_embeddings_in_sight(folder: Path, copy: Path) -> Path:
    """The converter skips names with "language_model", and so the [IMG_BREAK] embedding that llama-server needs."""
    tensors = load_file(path := shutil.copytree(folder, copy) / "model.safetensors")
    tensors["model.embed_tokens.weight"] = tensors.pop("language_model.model.embed_tokens.weight")
    save_file(tensors, path)
    return copy


def _against_transformers(
    folder: Path, images: RequestImages, files: list[str], ours: Answer, peer: str | None, most: float
) -> Iterator[bool]:
    """Compares with transformers, since on SmolVLM llama-server strays from it and cannot be the reference."""
    processor = AutoProcessor.from_pretrained(folder)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    before, after = ({"type": "text", "text": text} for text in (QUESTION, REQUEST))
    chat = [{"role": "user", "content": [before, {"type": "image"}, after]}]
    prompt = f"{processor.apply_chat_template(chat, add_generation_prompt=True)} {REPLY.rpartition(' ')[0]}"
    with torch.no_grad():
        logprobs = model(**processor(text=prompt, images=images, return_tensors="pt")).logits[0].log_softmax(-1)

    def error_of(answer: Answer) -> float:
        return statistics.fmean(
            abs(top["logprob"] - float(logprobs[each["usage"]["prompt_tokens"] - 1, top["id"]]))
            for each in answer
            for top in each["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        )

    theirs = f" (llama-server: {error_of(_ask([peer, *files], images)[0]):.4f})" if peer else ""
    verdict = "ok" if (is_good := error_of(ours) < most) else "FAILED"
    print(f"| smolvlm | F16, F16 | transformers | | | {error_of(ours):.4f}{theirs} | | {verdict} |", flush=True)
    yield is_good


def _ask(command: Sequence[str], *questions: RequestImages, gap: str = "") -> list[Answer]:
    """`gap` goes around the images, where Gemma 3's processor has blank lines and llama-server has none."""
    fields: dict[str, Any] = {"temperature": 0, "max_tokens": 1, "logprobs": True, "top_logprobs": 10}
    fields["logit_bias"] = [["a", 100]]  # llama-server reports no logprobs for a token that is half a character
    before, after = ({"type": "text", "text": text} for text in (QUESTION + gap, gap + REQUEST))
    # Text comes first: SmolVLM's template drops a space before a leading image, which llama-server shows it as text.
    chats = [[{"role": "user", "content": [before, *map(_part, images), after]}] for images in questions]
    words = REPLY.split()
    replies = [{"role": "assistant", "content": " ".join(words[: count + 1])} for count in range(len(words) - 1)]
    with running([*command, "-c", "2048", "-np", "1", "-ngl", "0"]) as server:
        bodies = [[{"messages": [*chat, reply]} | fields for reply in replies] for chat in chats]
        return [[server.endpoint.json("/v1/chat/completions", body) for body in each] for each in bodies]


def _part(image: Image.Image) -> dict[str, Any]:
    image.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _compare(a: Answer, b: Answer) -> tuple[str, float]:
    """Returns how often the top token is the same, and the mean difference of the likeliest tokens' logprobs."""
    errors: list[float] = []
    steps, same = [[each["choices"][0]["logprobs"]["content"][0] for each in answer] for answer in (a, b)], 0
    for one, other in zip(*steps, strict=True):
        first, second = ({top["id"]: top["logprob"] for top in step["top_logprobs"]} for step in (one, other))
        errors += [abs(logprob - second.get(token, min(second.values()))) for token, logprob in first.items()]
        same += max(first, key=first.__getitem__) == max(second, key=second.__getitem__)
    return f"{same} of {len(a)}", statistics.fmean(errors)


if __name__ == "__main__":
    sys.exit(main())
