"""Measures each KV type's KL divergence from f16, beside llama.cpp's, on the help topics that come with Python.

Both read the same tokens in chunks, score each chunk's second half, and are compared with their own f16 cache.
Results are kept in the work folder, so a run that is interrupted, or given other --types, goes on from them.
"""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple, cast, get_args

import numpy as np
from numpy.typing import NDArray

from tests.logits import any_draw
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.interface import MAX_STEP_DRAFTS, EngineLimits, SequenceChunk
from warmslot.kernels.kv_format import KvFormat, KvType
from warmslot.kernels.ops import Sample
from warmslot.kernels.paging import pages_for
from warmslot.loading.model import open_model
from warmslot.machine import usable_cores
from warmslot.models.architecture import build_ops, kv_shape, with_kv_format
from warmslot.models.spec import ModelWeights
from warmslot.settings import Settings

TYPES = ["bf16", "q8_0", "q8_0/q4_0", "q4_0", "q4_0+1024", "kvarn4", "kvarn4/kvarn2+1024"]
TYPES += [f"kvarn{bits}+1024" for bits in range(2, 9)]
PEER_TYPES = ["q8_0", "q4_0"]
MAX_KVARN4_SHARE = 0.6

LEAST_LOGPROB = -16.0  # llama-perplexity leaves less likely tokens out of the sum
PREFILL_TOKENS = 512
PEER_HEADER_BYTES = 20  # before the tokens in its file of logits

Floats = NDArray[np.float32]


class Divergence(NamedTuple):
    mean: float
    error: float  # the standard error of the mean, as if tokens were independent
    median: float
    same_top: float  # the share of positions whose likeliest token is the same


def parse_format(name: str) -> KvFormat:
    """Parses KEYS[/VALUES][+TAIL]."""
    types, _, tail = name.partition("+")
    keys, _, values = types.partition("/")
    if not {keys, values or keys} <= set(get_args(KvType)):
        raise ValueError(name)
    return KvFormat.of(cast(KvType, keys), cast(KvType, values or keys), int(tail or 0))


def logprobs(weights: ModelWeights, chunks: list[list[int]], threads: int) -> Iterator[Floats]:
    """Yields logprobs for some positions at a time. Passing the tokens off as drafts gets the logits of each."""
    *ops, sample = build_ops(weights)
    length, draw = len(chunks[0]), any_draw(weights.spec.vocab_size)
    pages, half = range(pages_for(length)), length // 2
    limits = EngineLimits(PREFILL_TOKENS, 1, length, len(pages), 1, MAX_STEP_DRAFTS - 1)
    with closing(CpuRunner(ops, kv_shape(weights.spec), limits, threads)) as runner:
        for chunk in chunks:
            for start in range(0, half, PREFILL_TOKENS):
                runner.run([SequenceChunk(chunk[start : min(half, start + PREFILL_TOKENS)], start, pages)])
            for start in range(half, length - 1, MAX_STEP_DRAFTS):
                tokens = chunk[start : min(length - 1, start + MAX_STEP_DRAFTS)]
                runner.run([SequenceChunk(tokens, start, pages, draw, checks=[draw] * (len(tokens) - 1))])
                logits = runner.read(cast(Sample, sample).logits, len(tokens))
                logits -= logits.max(1, keepdims=True)
                yield logits - np.log(np.exp(logits).sum(1, np.float64, keepdims=True)).astype(np.float32)


def measure(
    weights: ModelWeights, kv_format: KvFormat, chunks: list[list[int]], work: Path, threads: int
) -> Divergence:
    if not (path := work / "f16.logprobs").exists():
        with (partial := path.with_suffix(".partial")).open("wb") as file:
            file.writelines(rows.data for rows in logprobs(weights, chunks, threads))
        partial.rename(path)
    divergences, same_top = [], []
    with path.open("rb") as file:
        for rows in logprobs(with_kv_format(weights, kv_format), chunks, threads):
            base = np.fromfile(file, np.float32, rows.size).reshape(rows.shape)
            divergences += (np.exp(base) * (base - rows)).sum(1, np.float64, where=base > LEAST_LOGPROB).tolist()
            same_top += (base.argmax(1) == rows.argmax(1)).tolist()
    error = np.std(divergences) / len(divergences) ** 0.5
    return Divergence(*map(float, (np.mean(divergences), error, np.median(divergences), np.mean(same_top))))


def measure_peer(binary: Path, model: Path, kind: str, chunks: list[list[int]], work: Path, threads: int) -> Divergence:
    def run(*options: str | Path) -> str:
        sizes = ["-c", len(chunks[0]), "--chunks", len(chunks), "-t", threads, "-fa", "on"]
        command = [str(word) for word in (binary, "-m", model, "-f", work / "text", *sizes, *options)]
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
        if result.returncode:
            sys.exit(f"{binary} failed:\n{result.stdout[-2000:]}")
        return result.stdout

    if not (path := work / "f16.peer").exists():
        run("--no-escape", "--kl-divergence-base", partial := path.with_suffix(".partial"))
        partial.rename(path)
    tokens = [token for chunk in chunks for token in chunk]
    if np.fromfile(path, np.int32, len(tokens), offset=PEER_HEADER_BYTES).tolist() != tokens:
        sys.exit("llama.cpp cuts the text into other tokens")
    output = run("--kl-divergence-base", path, "--kl-divergence", "-ctk", kind, "-ctv", kind)
    figures = re.search(r"Mean +KLD: +(\S+) ± +(\S+).*Median +KLD: +(\S+).*Same top p: +(\S+)", output, re.DOTALL)
    if not figures:
        sys.exit(f"{binary} gave no divergence:\n{output[-2000:]}")
    mean, error, median, percent = map(float, figures.groups())
    return Divergence(mean, error, median, percent / 100)


def report(results: dict[str, Divergence]) -> bool:
    """Prints the results, and returns whether they meet their targets."""
    print("| Type | Mean KL x 1,000 | Median | Same top token |\n|---|---|---|---|")
    for name, (mean, error, median, same_top) in results.items():
        print(f"| {name} | {1e3 * mean:.3f} ± {1e3 * error:.3f} | {1e3 * median:.3f} | {same_top:.1%} |")
    targets = [("kvarn4+1024", "q4_0", MAX_KVARN4_SHARE), *((kind, f"llama.cpp {kind}", 1.0) for kind in PEER_TYPES)]
    are_met = True
    for name, other, most in targets:
        if {name, other} <= results.keys():
            share = results[name].mean / results[other].mean
            print(f"{name} over {other}: {share:.2f}x, at most {most}x: {'ok' if share <= most else 'MISSED'}")
            are_met &= share <= most
    return are_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("work", type=Path, help="a folder, which takes 0.6 GB a chunk for SmolLM2")
    parser.add_argument("--peer", type=Path, help="llama-perplexity")
    parser.add_argument("--types", nargs="*", default=TYPES, metavar=parse_format.__doc__)
    parser.add_argument("--peer-types", nargs="*", default=PEER_TYPES)
    parser.add_argument("--tokens", type=int, default=4096, help="of a chunk")
    parser.add_argument("--chunks", type=int, default=1)
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()
    try:
        formats = {name: parse_format(name) for name in arguments.types}
    except ValueError as error:
        parser.error(f"not a KV type: {error}")

    model, text = (
        open_model(Settings.of(model=str(arguments.model))),
        "\n".join(topics[name] for name in sorted(topics)),
    )
    tokens, length = model.tokenizer.encode(text, add_special=False), arguments.tokens
    if len(tokens) < arguments.chunks * length:
        parser.error(f"the text has only {len(tokens)} tokens")
    chunks = [tokens[start : start + length] for start in range(0, arguments.chunks * length, length)]
    work = arguments.work / f"{arguments.model.stem}-{arguments.chunks}x{length}"
    work.mkdir(parents=True, exist_ok=True)
    (work / "text").write_text(text, encoding="utf-8")
    path = work / "results.json"
    results = {name: Divergence(*each) for name, each in json.loads(path.read_text()).items()} if path.exists() else {}

    peers = {f"llama.cpp {kind}": kind for kind in arguments.peer_types if arguments.peer}
    for name in [name for name in (*formats, *peers) if name not in results]:
        print(f"measuring {name}", file=sys.stderr, flush=True)
        if name in peers:
            results[name] = measure_peer(arguments.peer, arguments.model, peers[name], chunks, work, arguments.threads)
        else:
            results[name] = measure(model.weights, formats[name], chunks, work, arguments.threads)
        path.write_text(json.dumps(results))
    sys.exit(not report(results))


if __name__ == "__main__":
    main()
