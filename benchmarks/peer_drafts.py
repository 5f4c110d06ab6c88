"""Checks that separate MTP files which llama.cpp's converter wrote give the drafts that llama-server logs."""

import argparse
import re
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.peer_files import convert
from benchmarks.servers import running
from tests.tiny_assistant import write_assistant
from tests.tiny_models import VOCAB_SIZE, write_tiny_model
from tests.tiny_mtp import add_head
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.sampler_io import SamplerInput
from warmslot.loading.builder import load_runner
from warmslot.loading.model import open_model
from warmslot.settings import DraftSettings, Settings

FAMILIES = ("gemma4", "gemma4_moe", "qwen3_next")
DRAFT_TOKENS = 3
PENDING_TOKEN = VOCAB_SIZE - 1  # it is forced, since llama-server stops at the end token and at half a character
PROMPTS = [
    np.random.default_rng(n).integers(3, VOCAB_SIZE, n).tolist() for n in (2, 9, 22, 23, 24, 25, 63, 64, 65, 100)
]
_CANDIDATE = re.compile(r"draft candidate +0, pos +\d+: +(\d+)")


def converted(family: str, source: Path, scratch: Path) -> tuple[Path, Path]:
    """Returns the files of the model and of its drafter."""
    folder, floats = write_tiny_model(scratch / "model", family), ("--outtype", "f32")
    if family.startswith("gemma4"):
        clusters = {"use_ordered_embeddings": True, "num_centroids": 10, "centroid_intermediate_top_k": 3}
        inputs = [folder], [write_assistant(scratch / "assistant", folder, **clusters)]
    else:
        inputs = [add_head(folder), "--no-mtp"], [folder, "--mtp"]
    model, drafter = (
        convert(source, own, scratch / name, *floats, *options, is_tiny=True)
        for (own, *options), name in zip(inputs, ("model.gguf", "mtp-model.gguf"), strict=True)
    )
    return model, drafter


def their_draft(llama_server: Path, model: Path, drafter: Path, prompt: list[int]) -> list[int]:
    """Starts a server for one prompt, since its MTP head begins a prompt with the last request's hidden state."""
    log = model.with_suffix(".log")
    flags = f"--spec-type draft-mtp --spec-draft-n-max {DRAFT_TOKENS} --spec-draft-p-min 0 -fa off -c 512 -np 1 -t 1 -v"
    files = "-m", str(model), "-md", str(drafter), "--log-file", str(log)
    with running([str(llama_server), *files, *flags.split()]) as server:
        body = {"prompt": prompt, "n_predict": 6, "temperature": 0, "logit_bias": [[PENDING_TOKEN, 100]]}
        server.endpoint.json("/completion", body)
    return list(map(int, _CANDIDATE.findall(log.read_text(errors="replace"))[:DRAFT_TOKENS]))


def our_drafts(model: Path, drafter: Path) -> list[list[int]]:
    settings = Settings.of(model=str(model), draft=DraftSettings(("draft-mtp",), str(drafter)), device="cpu", threads=1)
    limits, pages, drafts = EngineLimits(128, 1, 128, 2, 1, DRAFT_TOKENS), [0, 1], []
    with closing(load_runner(open_model(settings).weights, limits, settings)) as runner:
        for prompt in PROMPTS:
            runner.run([SequenceChunk(prompt, 0, pages, SamplerInput())])
            drafts += runner.propose(
                [SequenceChunk([PENDING_TOKEN], len(prompt), pages, SamplerInput())], [DRAFT_TOKENS]
            )
    return drafts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source tree")
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    arguments, results = parser.parse_args(), []
    for family in arguments.families:
        with tempfile.TemporaryDirectory() as scratch:
            files = converted(family, arguments.source, Path(scratch))
            logged = [their_draft(arguments.llama_server, *files, prompt) for prompt in PROMPTS]
            pairs = list(zip(our_drafts(*files), logged, strict=True))
        wrong = [(ours, theirs) for ours, theirs in pairs if ours != theirs or len(ours) != DRAFT_TOKENS]
        print(f"{family:12} {len(pairs) - len(wrong)} of {len(pairs)} drafts are the same", *wrong, flush=True)
        results.append(not wrong)
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
