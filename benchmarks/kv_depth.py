"""Times each type of KV beside f16 on the CPU, deep in a context. The types take turns, so noise slows all alike."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

import numpy as np

from benchmarks.bandwidth import add_threads_flag
from warmslot.kernels.cpu.isa.choice import ISA
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.paging import pages_for
from warmslot.kernels.sampler_io import SamplerInput
from warmslot.loading.model import open_model
from warmslot.models.architecture import build_ops, kv_shape, with_kv_format
from warmslot.settings import Settings

_CHUNK_TOKENS, _TURNS, _TURN_TOKENS, _DRAFTS, _VERIFYING_TURNS = 256, 8, 16, (3, 15, 48), 5


def _format(text: str) -> KvFormat:
    kind, _, tail = text.partition("+")
    return KvFormat.of(kind, kind, int(tail or 0))  # type: ignore[arg-type]


def _in_turns(
    runners: Sequence[CpuRunner], turns: Sequence[Sequence[SequenceChunk]], clock: Callable[[], float]
) -> list[list[float]]:
    """Runs each chunk as a step, and returns each runner's seconds for each turn."""
    seconds: list[list[float]] = [[] for _ in runners]
    for turn in turns:
        for runner, own in zip(runners, seconds, strict=True):
            began = clock()
            for chunk in turn:
                runner.run([chunk])
            own.append(clock() - began)
    return seconds


def _measure(
    runners: Sequence[CpuRunner], tokens: list[int], depth: int, clock: Callable[[], float]
) -> dict[str, list[float]]:
    pages, decoded = range(pages_for(len(tokens))), depth + _TURNS * _TURN_TOKENS
    chunks = [
        [SequenceChunk(tokens[at : min(at + _CHUNK_TOKENS, depth)], at, pages)] for at in range(0, depth, _CHUNK_TOKENS)
    ]
    columns = {"Prefill, tokens/s": [depth / sum(own) for own in _in_turns(runners, chunks, clock)]}
    steps = [SequenceChunk([tokens[at]], at, pages, SamplerInput()) for at in range(depth, decoded)]
    turns = [steps[first : first + _TURN_TOKENS] for first in range(0, len(steps), _TURN_TOKENS)]
    columns["Decode, tokens/s"] = [(decoded - depth) / sum(own) for own in _in_turns(runners, turns, clock)]
    for drafts in _DRAFTS:  # all of which are rejected
        starts, decoded = range(decoded, decoded + _VERIFYING_TURNS), decoded + _VERIFYING_TURNS
        turns = [
            [SequenceChunk(tokens[at : at + 1 + drafts], at, pages, SamplerInput(), checks=[SamplerInput()] * drafts)]
            for at in starts
        ]
        columns[f"{drafts} drafts, ms"] = [1e3 * statistics.median(own) for own in _in_turns(runners, turns, clock)]
    return columns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", required=True, help="a GGUF file or a folder")
    add_threads_flag(parser)
    parser.add_argument("--depth", type=int, default=8000, help="(default: %(default)s)")
    default = ["bf16", "q8_0", "q4_0", "kvarn4", "kvarn4+1024"]
    parser.add_argument("types", nargs="*", default=default, help="as TYPE or TYPE+TAIL (default: %(default)s)")
    arguments = parser.parse_args()
    weights, formats = (
        open_model(Settings.of(model=arguments.model)).weights,
        [KvFormat(), *map(_format, arguments.types)],
    )
    length = arguments.depth + _TURNS * _TURN_TOKENS + len(_DRAFTS) * _VERIFYING_TURNS + max(_DRAFTS)
    tokens = np.random.default_rng(0).integers(weights.spec.vocab_size, size=length).tolist()
    ops, limits = build_ops(weights), EngineLimits(_CHUNK_TOKENS, 1, length, pages_for(length), 1, max(_DRAFTS))
    runners: list[CpuRunner] = []
    with ExitStack() as stack:
        for kv_format in formats:
            kv, beside = kv_shape(with_kv_format(weights, kv_format).spec), runners[0] if runners else None
            runners.append(stack.enter_context(closing(CpuRunner(ops, kv, limits, arguments.threads, beside=beside))))
        columns = _measure(
            runners, tokens, arguments.depth, time.thread_time if arguments.threads == 1 else time.perf_counter
        )
    print(f"| {ISA.name}, {arguments.depth} tokens deep | {' | '.join(columns)} |\n|{'---|' * (1 + len(columns))}")
    for index, kv_format in enumerate(formats):
        cells = (f"{column[index]:.1f} ({column[index] / column[0]:.2f}x)" for column in columns.values())
        print(f"| {kv_format} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
