"""Measures each KV type's KL divergence from f16, beside llama.cpp's, on the help topics that come with Python.

Both read the same tokens in chunks, score each chunk's second half, and are compared with their own f16 cache.
Results are kept in the work folder, so a run that is interrupted, or given other --types, goes on from them.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import cast, get_args

import numpy as np

from benchmarks.comparison.divergence import Chunks, Divergence, divergence, help_text, logprobs, peer_divergence
from warmslot.kernels.kv_format import KvFormat, KvType
from warmslot.loading.model import open_model
from warmslot.machine import usable_cores
from warmslot.models.architecture import with_kv_format
from warmslot.models.spec import ModelWeights
from warmslot.settings import Settings

TYPES = ["bf16", "q8_0", "q8_0/q4_0", "q4_0", "q4_0+1024", "kvarn4", "kvarn4/kvarn2+1024"]
TYPES += [f"kvarn{bits}+1024" for bits in range(2, 9)]
PEER_TYPES = ["q8_0", "q4_0"]
MAX_KVARN4_SHARE = 0.6


def parse_format(name: str) -> KvFormat:
    """Parses KEYS[/VALUES][+TAIL]."""
    types, _, tail = name.partition("+")
    keys, _, values = types.partition("/")
    if not {keys, values or keys} <= set(get_args(KvType)):
        raise ValueError(name)
    return KvFormat.of(cast(KvType, keys), cast(KvType, values or keys), int(tail or 0))


def measure(weights: ModelWeights, kv_format: KvFormat, chunks: Chunks, work: Path, threads: int) -> Divergence:
    if not (path := work / "f16.logprobs").exists():
        with (partial := path.with_suffix(".partial")).open("wb") as file:
            file.writelines(rows.data for rows in logprobs(weights, chunks, threads))
        partial.rename(path)
    with path.open("rb") as file:
        return divergence(
            (np.fromfile(file, np.float32, rows.size).reshape(rows.shape), rows)
            for rows in logprobs(with_kv_format(weights, kv_format), chunks, threads)
        )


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

    model = open_model(Settings.of(model=str(arguments.model)))
    tokens, length = model.tokenizer.encode(help_text(), add_special=False), arguments.tokens
    if len(tokens) < arguments.chunks * length:
        parser.error(f"the text has only {len(tokens)} tokens")
    chunks = [tokens[start : start + length] for start in range(0, arguments.chunks * length, length)]
    work = arguments.work / f"{arguments.model.stem}-{arguments.chunks}x{length}"
    work.mkdir(parents=True, exist_ok=True)
    path = work / "results.json"
    results = {name: Divergence(*each) for name, each in json.loads(path.read_text()).items()} if path.exists() else {}

    peers = {f"llama.cpp {kind}": kind for kind in arguments.peer_types if arguments.peer}
    for name in [name for name in (*formats, *peers) if name not in results]:
        print(f"measuring {name}", file=sys.stderr, flush=True)
        if name in peers:
            flags, file = ("-ctk", peers[name], "-ctv", peers[name]), arguments.model
            results[name] = peer_divergence(arguments.peer, file, file, chunks, work, arguments.threads, *flags)
        else:
            results[name] = measure(model.weights, formats[name], chunks, work, arguments.threads)
        path.write_text(json.dumps(results))
    sys.exit(not report(results))


if __name__ == "__main__":
    main()
