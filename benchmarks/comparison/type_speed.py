"""Measures one weight type's memory and speed, with our model runner beside each peer's llama-bench."""

import json
import sys
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as TensorType

from benchmarks.comparison.peers import IK, LLAMA_CPP, run
from benchmarks.comparison.random_gguf import Sizes, write_random_model
from benchmarks.comparison.results import OURS, Rates
from tests.logits import any_draw
from warmslot.bench.endpoint import BenchError
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.paging import pages_for
from warmslot.loading.model import open_model
from warmslot.models.architecture import build_ops, kv_shape
from warmslot.models.loaders.gguf.header import read_header
from warmslot.settings import Settings

# With SmolLM2's vocabulary a token reads 436M weights, which are 85 MB even in IQ1_S, and so do not stay in a cache.
SIZES = Sizes("llama", layers=5, width=2048, ffn_width=8192, heads=32, kv_heads=32, head_size=64)
PROMPT_TOKENS, REPLY_TOKENS = 128, 16
PEER_FLAGS = {LLAMA_CPP: ["-fa 1"], IK: ["-fa 1 -rtr 1", "-fa 1 -rtr 0"]}


def speed_model(kind: TensorType, vocabulary: Path, work: Path) -> Path:
    """Returns a file of random weights in which every matrix has the type, and writes it if it is not there."""
    path = work / f"random-{kind.name.lower()}.gguf"
    return path if path.exists() else write_random_model(path, SIZES, lambda *_: kind, vocabulary)


def measure_speed(model: Path, llama_benches: dict[str, Path], rounds: int, threads: int) -> dict[str, Any]:
    """Our runs are spread before and between those of the peers, in case the machine's speed drifts."""
    weights = open_model(Settings.of(model=str(model))).weights
    rates: dict[str, Rates] = {"decode": defaultdict(list), "prefill": defaultdict(list)}
    failures = {}
    tokens = np.random.default_rng(0).integers(weights.spec.vocab_size, size=PROMPT_TOKENS).tolist()
    pages, draw = range(pages_for(PROMPT_TOKENS)), any_draw(weights.spec.vocab_size)
    steps = {
        "prefill": [SequenceChunk(tokens, 0, pages, draw)],
        "decode": [SequenceChunk([tokens[at]], at, pages, draw) for at in range(REPLY_TOKENS)],
    }
    peers = [(peer, flags) for peer in llama_benches for flags in PEER_FLAGS[peer]]
    limits = EngineLimits(PROMPT_TOKENS, 1, PROMPT_TOKENS, len(pages))
    with closing(CpuRunner(build_ops(weights), kv_shape(weights.spec), limits, threads)) as runner:
        for chunks in steps.values():
            _rate(runner, chunks)
        for turn in range(max(rounds, len(peers))):
            if turn < rounds:
                for work, chunks in steps.items():
                    rates[work][OURS].append(_rate(runner, chunks))
            if turn < len(peers):
                peer, flags = peers[turn]
                try:
                    for work, runs in _peer_rates(llama_benches[peer], model, flags, rounds, threads).items():
                        rates[work][f"{peer} {flags}"] = runs
                except BenchError as error:  # a peer may lack the type, and the table then says so
                    failures[f"{peer} {flags}"] = str(error)
                    print(error, file=sys.stderr)
        memory_bytes = _packed_bytes(runner)
    file_bytes = sum(tensor.nbytes for tensor in read_header(model).tensors.values() if len(tensor.shape) > 1)
    return {"memory_bytes": memory_bytes, "file_bytes": file_bytes, **rates, "failures": failures}


def _rate(runner: CpuRunner, chunks: list[SequenceChunk]) -> float:
    began = time.perf_counter()
    for chunk in chunks:
        runner.run([chunk])
    return sum(len(chunk.tokens) for chunk in chunks) / (time.perf_counter() - began)


def _peer_rates(llama_bench: Path, model: Path, flags: str, rounds: int, threads: int) -> dict[str, list[float]]:
    sizes = "-p", PROMPT_TOKENS, "-n", REPLY_TOKENS, "-r", rounds, "-t", threads
    output = run(llama_bench, "-m", model, *sizes, *flags.split(), "-o", "json").stdout
    return {"prefill" if test["n_prompt"] else "decode": test["samples_ts"] for test in json.loads(output)}


def _packed_bytes(runner: CpuRunner) -> int:
    """Counts the arrays that the kernels read, and not what the loader says that a matrix should take."""
    fields = (field for panels in runner._packed.values() for field in vars(panels).values())
    return sum(field.nbytes for field in fields if isinstance(field, np.ndarray))
