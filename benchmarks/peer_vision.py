"""Converts vision models with llama.cpp's converter, and compares the replies to pictures.

    python -m benchmarks.peer_vision path/to/llama.cpp [--peer path/to/llama-server]

Each pair of GGUF files is compared with its safetensors, and with llama-server on the same files. It fails unless the
prompts have equal lengths, and the logprobs differ by a fraction of what they do when the pictures are turned over.
All servers are made to continue the same reply, word by word.
"""

import argparse
import base64
import io
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from PIL import Image, ImageOps

from benchmarks.peer_files import convert
from benchmarks.servers import WARMSLOT, running
from tests.vision.models import CELL, write_vision_model
from tests.vision.support import CAT

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MOST_ERROR = {("f16", "f16"): 0.1, ("f16", "q8_0"): 0.25, ("q8_0", "q8_0"): 0.5}
"""By the types of the model and of its projector, as a share of the difference that other pictures make."""

_WITH_THE_PEERS_BREAKS = """
import sys
from warmslot.cli import main
from warmslot.vision.layouts import Tiles

own = Tiles.markup
broken = lambda piece: ["\\n", piece] if str(piece).startswith("\\n\\n") else [piece]
Tiles.markup = lambda *arguments: [each for piece in own(*arguments) for each in broken(piece)]
sys.exit(main())
"""
"""After SmolVLM's last row of tiles llama.cpp has three line breaks, and transformers two. This server has three."""

REPLY = "In this picture a cat with green eyes looks at us."

Answer = list[dict[str, Any]]  # a completion of one token after each word
Pictures = Sequence[Image.Image]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="llama.cpp's source tree")
    parser.add_argument("--peer", help="the path of llama-server")
    parser.add_argument("--models", nargs="+", choices=("qwen", "smolvlm"), default=("qwen", "smolvlm"))
    options = parser.parse_args()
    print(
        "| Model | Text, projector | Against | Prompt tokens | Same top token | Logprob error | Of other pictures | |"
    )
    print("|---|---|---|---:|---:|---:|---:|---|")
    verdicts: list[bool] = []
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            verdicts += _check(name, Path(scratch), options)
    return int(not all(verdicts))


def _check(name: str, scratch: Path, options: argparse.Namespace) -> Iterator[bool]:
    """The pictures have sizes that need no scaling, in which the servers differ."""
    cat = Image.open(CAT)
    if is_tiny := name == "qwen":
        folder = write_vision_model(scratch / name, name)
        pictures = [cat.resize((12 * CELL, 8 * CELL)), cat.resize((3 * CELL, 5 * CELL))]
    else:
        folder = Path(snapshot_download(SMOLVLM, ignore_patterns=["onnx/*"]))
        pictures = [ImageOps.pad(cat, (2048, 512), color="white", centering=(0, 0))]
    turned = [picture.rotate(180) for picture in pictures]
    original, control = _ask([*WARMSLOT, "-m", str(folder)], pictures, turned)
    scale = _compare(original, control)[1]
    for kind in ("f16", "q8_0"):
        flags = ["--outtype", kind]
        convert(options.source, folder, scratch / f"{kind}.gguf", *flags, *["--no-mtp"] * is_tiny, is_tiny=is_tiny)
        convert(options.source, folder, scratch / f"mmproj-{kind}.gguf", *flags, "--mmproj")
    for (text, projector), most in MOST_ERROR.items():
        files = ["-m", str(scratch / f"{text}.gguf"), "--mmproj", str(scratch / f"mmproj-{projector}.gguf")]
        (ours,) = _ask([*WARMSLOT, *files], pictures)
        pairs = {"safetensors": (ours, original)}
        if options.peer:
            if not is_tiny:
                (ours,) = _ask([sys.executable, "-c", _WITH_THE_PEERS_BREAKS, "serve", *files], pictures)
            pairs["llama-server"] = ours, _ask([options.peer, *files], pictures)[0]
        for against, (ours, other) in pairs.items():
            same, error = _compare(ours, other)
            lengths = [answer[-1]["usage"]["prompt_tokens"] for answer in (ours, other)]
            is_good = lengths[0] == lengths[1] and error < most * scale
            cells = [name, f"{text}, {projector}".upper(), against, f"{lengths[0]}, {lengths[1]}", same]
            cells += [f"{error:.4f}", f"{scale:.4f}", "ok" if is_good else "FAILED"]
            print("|", " | ".join(cells), "|", flush=True)
            yield is_good


def _ask(command: Sequence[str], *questions: Pictures) -> list[Answer]:
    fields: dict[str, Any] = {"temperature": 0, "max_tokens": 1, "logprobs": True, "top_logprobs": 10}
    fields["logit_bias"] = [["a", 100]]  # llama-server reports no logprobs for a token that is half a character
    text = {"type": "text", "text": "What is in the picture?"}
    chats = [[{"role": "user", "content": [*map(_part, pictures), text]}] for pictures in questions]
    words = REPLY.split()
    replies = [{"role": "assistant", "content": " ".join(words[: count + 1])} for count in range(len(words) - 1)]
    with running([*command, "-c", "2048", "-np", "1", "-ngl", "0"]) as server:
        bodies = [[{"messages": [*chat, reply]} | fields for reply in replies] for chat in chats]
        return [[server.endpoint.json("/v1/chat/completions", body) for body in each] for each in bodies]


def _part(picture: Image.Image) -> dict[str, Any]:
    picture.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _compare(a: Answer, b: Answer) -> tuple[str, float]:
    """How often the top token is the same, and the mean difference of the likeliest tokens' logprobs."""
    errors: list[float] = []
    steps, same = [[each["choices"][0]["logprobs"]["content"][0] for each in answer] for answer in (a, b)], 0
    for one, other in zip(*steps, strict=True):
        first, second = ({top["id"]: top["logprob"] for top in step["top_logprobs"]} for step in (one, other))
        errors += [abs(logprob - second.get(token, min(second.values()))) for token, logprob in first.items()]
        same += max(first, key=first.__getitem__) == max(second, key=second.__getitem__)
    return f"{same} of {len(a)}", statistics.fmean(errors)


if __name__ == "__main__":
    sys.exit(main())
