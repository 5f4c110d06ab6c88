"""Checks that the RoPE flags and --override-kv give llama-server's logprobs: on tiny models, or on SmolLM2."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.peer_check import CHANGES, MAX_MEDIAN_ERROR, Logprobs, computed, served
from benchmarks.peer_files import convert, quantise
from benchmarks.servers import WARMSLOT, running
from tests.models.support import SMOLLM, load
from tests.tiny_checkpoints import as_published
from tests.tiny_models import FAMILIES, WITHOUT_ROPE, write_gguf, write_tiny_model
from warmslot.flags.parsing import parse_flags
from warmslot.kernels.reference.weights import as_floats
from warmslot.loading.model import open_model

WITH_ROPE = [family for family in FAMILIES if family not in WITHOUT_ROPE]
YARN = "--rope-scaling yarn --rope-scale 3 --yarn-orig-ctx 256"
EVERYWHERE = (YARN, "--rope-freq-scale 0.2 --rope-freq-base 700")
INSTEAD = {"glm4_lite": ("--rope-freq-base 700",)}  # under any scaling, llama.cpp gives it DeepSeek's gain on scores
FURTHER = {
    "llama": (
        *(f"{YARN} --yarn-beta-fast 8 --yarn-beta-slow 2", f"{YARN} --yarn-ext-factor 0.5"),
        *(f"{YARN} --yarn-attn-factor 1.3", f"{YARN} --yarn-ext-factor 0 --yarn-attn-factor 1.3"),
        *("--rope-scaling yarn --rope-scale 2", "--rope-scale 2 --yarn-ext-factor 1"),
    ),
    "qwen3_moe": ("--override-kv qwen3moe.expert_used_count=int:3",),
    "gpt_oss": ("--rope-scaling none", "--override-kv gpt-oss.attention.sliding_window=int:9"),
    "gemma3": (
        *("--rope-scaling none", "--yarn-attn-factor 1.3"),
        "--override-kv gemma3.attention.sliding_window=int:9,gemma3.final_logit_softcapping=float:1.5",
    ),
}

LONG_LINE = "--rope-scaling yarn --rope-scale 1.25 --yarn-orig-ctx 8192 -c 10240"
LONG_ENDS = (2000, 8000, 9000, 10000, 10239)
MAX_LOGPROB_GAP = 0.05  # among the ten likeliest tokens


def check_family(family: str, source: Path, llama_server: Path, scratch: Path) -> Iterator[bool]:
    """Also prints how far each line moves llama-server's logprobs, which a check that ignored it would show."""
    folder = as_published(write_tiny_model(scratch / "model", family, **CHANGES.get(family, {})))
    file = convert(source, folder, scratch / "converted.gguf", "--outtype", "f32", is_tiny=True)
    # GPT-OSS's experts stay in MXFP4, whose inputs each server would round in its own way.
    file = quantise(llama_server.with_name("llama-quantize"), file, scratch / "f32.gguf", "F32", "--allow-requantize")
    plain = _computed(file, "")
    for line in (*INSTEAD.get(family, EVERYWHERE), *FURTHER.get(family, ())):
        theirs = served([str(llama_server), "--flash-attn", "off", *line.split()], file)
        of_file, of_folder, moved = (
            float(np.median((ours - theirs).std(axis=1) / theirs.std(axis=1)))
            for ours in (_computed(file, line), _computed(folder, line), plain)
        )
        passed = max(of_file, of_folder) < MAX_MEDIAN_ERROR < moved
        figures = f"GGUF {of_file:.5f}  folder {of_folder:.5f}  without the flags {moved:.5f}"
        print(f"{family:12} {figures}  {'ok' if passed else 'FAILED':6} {line}", flush=True)
        yield passed


def _computed(path: Path, line: str) -> Logprobs:
    settings, _ = parse_flags(["-m", str(path), "--no-mmproj", "-c", "512", *line.split()], {})
    weights = open_model(settings).weights
    return computed(replace(weights, matrices={name: as_floats(each) for name, each in weights.matrices.items()}))


def check_long_context(llama_server: Path, scratch: Path) -> Iterator[bool]:
    """Serves SmolLM2 beyond its 8,192 tokens, and compares both servers with transformers under the same scaling."""
    model = load(SMOLLM)
    text = "\n".join(path.read_text() for path in sorted(Path(__file__).parents[1].glob("docs/guide/*.md")))
    tokens = model.tokenizer.encode(text, add_special=True)[: LONG_ENDS[-1]]
    config = transformers.AutoConfig.from_pretrained(model.path)
    config.rope_parameters |= {"rope_type": "yarn", "factor": 1.25, "original_max_position_embeddings": 8192}
    reference = transformers.AutoModelForCausalLM.from_pretrained(model.path, config=config, dtype=torch.float32)
    with torch.no_grad():
        rows = torch.tensor(LONG_ENDS) - 1
        expected = reference(torch.tensor([tokens]), logits_to_keep=rows, use_cache=False).logits[0].log_softmax(1)
    file = write_gguf(Path(model.path), scratch / "f16.gguf")
    for name, command in ("Warmslot", [*WARMSLOT, "--device", "cpu"]), ("llama-server", [str(llama_server)]):
        gaps = []
        with running([*command, "-m", str(file), "-np", "1", "-t", "1", *LONG_LINE.split()]) as server:
            for end, row in zip(LONG_ENDS, expected, strict=True):
                body = {"prompt": tokens[:end], "n_predict": 1, "n_probs": 10, "temperature": 0}
                top = server.endpoint.json("/completion", body)["completion_probabilities"][0]["top_logprobs"]
                gaps.append(max(abs(entry["logprob"] - float(row[entry["id"]])) for entry in top))
        print(f"{name:12} from transformers, after {LONG_ENDS} tokens:", *(f"{gap:.4f}" for gap in gaps), flush=True)
        yield max(gaps) < MAX_LOGPROB_GAP


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source tree")
    parser.add_argument("llama_server", type=Path, help="with llama-quantize beside it")
    parser.add_argument("--families", nargs="+", choices=WITH_ROPE, default=WITH_ROPE)
    parser.add_argument("--long", action="store_true", help="check SmolLM2 at 10,240 tokens instead")
    arguments, results = parser.parse_args(), list[bool]()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.long:
            results += check_long_context(arguments.llama_server, Path(scratch))
        for family in () if arguments.long else arguments.families:
            results += check_family(family, arguments.source, arguments.llama_server, Path(scratch, family))
    print(f"{sum(results)} of {len(results)} passed")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
