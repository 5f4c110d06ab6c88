"""Measures the KL divergence between two runs of a model, in Warmslot and in llama-perplexity.

Both programs read the same tokens in chunks, and score the second half of each chunk.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from benchmarks.comparison.peers import run
from tests.logits import any_draw
from warmslot.bench.endpoint import BenchError
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.interface import MAX_STEP_DRAFTS, EngineLimits, SequenceChunk
from warmslot.kernels.ops import Sample
from warmslot.kernels.paging import pages_for
from warmslot.models.architecture import build_ops, kv_shape
from warmslot.models.spec import ModelWeights

LEAST_LOGPROB = -16.0  # llama-perplexity leaves less likely tokens out of the sum
PREFILL_TOKENS = 512
PEER_HEADER_BYTES = 20  # before the tokens in its file of logits

Floats = NDArray[np.float32]
Chunks = list[list[int]]


class Divergence(NamedTuple):
    mean: float
    error: float  # the standard error of the mean, as if tokens were independent
    median: float
    same_top: float  # the share of positions whose likeliest token is the same


def help_text() -> str:
    """Returns the help topics that come with Python."""
    return "\n".join(topics[name] for name in sorted(topics))


def logprobs(weights: ModelWeights, chunks: Chunks, threads: int) -> Iterator[Floats]:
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


def divergence(pairs: Iterable[tuple[Floats, Floats]]) -> Divergence:
    """Each pair has the base's logprobs and the other run's, for the same positions."""
    divergences, same_top = [], []
    for base, rows in pairs:
        divergences += (np.exp(base) * (base - rows)).sum(1, np.float64, where=base > LEAST_LOGPROB).tolist()
        same_top += (base.argmax(1) == rows.argmax(1)).tolist()
    error = np.std(divergences) / len(divergences) ** 0.5
    return Divergence(*map(float, (np.mean(divergences), error, np.median(divergences), np.mean(same_top))))


def peer_divergence(
    binary: Path, base_model: Path, model: Path, chunks: Chunks, work: Path, threads: int, *options: str
) -> Divergence:
    """`chunks` start `help_text`. The base's logits are kept in `work`, and `options` apply to the other run alone."""
    (text := work / "text").write_text(help_text(), encoding="utf-8")
    common = "-f", text, "-c", len(chunks[0]), "--chunks", len(chunks), "-t", threads, "-fa", "on"
    if not (path := work / "f16.peer").exists():
        partial = path.with_suffix(".partial")
        run(binary, "-m", base_model, *common, "--no-escape", "--kl-divergence-base", partial)
        partial.rename(path)
    tokens = [token for chunk in chunks for token in chunk]
    if np.fromfile(path, np.int32, len(tokens), offset=PEER_HEADER_BYTES).tolist() != tokens:
        raise BenchError("llama.cpp cuts the text into other tokens")
    result = run(binary, "-m", model, *common, "--kl-divergence-base", path, "--kl-divergence", *options)
    output = result.stderr + result.stdout
    figures = re.search(r"Mean +KLD: +(\S+) ± +(\S+).*Median +KLD: +(\S+).*Same top p: +(\S+)", output, re.DOTALL)
    if not figures:
        raise BenchError(f"{binary} gave no divergence:\n{output[-2000:]}")
    mean, error, median, percent = map(float, figures.groups())
    return Divergence(mean, error, median, percent / 100)
