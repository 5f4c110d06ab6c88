"""Measures what a server does beside chat: encoders, a chat stream next to one, adapters, and waking."""

import argparse
import itertools
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import gguf
import numpy as np

from benchmarks.servers import WARMSLOT, Running, running
from warmslot.bench.command import positive
from warmslot.bench.endpoint import BenchError, Endpoint
from warmslot.errors import WarmslotError
from warmslot.models.loaders.gguf.header import read_header

_WORDS = "the of a river city after light between people early work station found under water because small market"
_LOADS = {"2,048 texts of 10 words": (2048, 10), "256 texts of 150 words": (256, 150)}
_REPLY = {"n_predict": 128, "ignore_eos": True, "cache_prompt": False, "temperature": 0}
_RANK, _STREAMS = 16, 4


def _texts(count: int, words: int) -> list[str]:
    """Their lengths vary by half around the mean."""
    rng = random.Random(0)
    return [" ".join(rng.choices(_WORDS.split(), k=rng.randint(words // 2, words * 3 // 2))) for _ in range(count)]


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _in_turns(servers: Sequence[Running], work: Callable[[Endpoint], object], repeats: int) -> list[float]:
    """Returns each server's median time after one untimed run. The others are suspended meanwhile."""
    times: list[list[float]] = [[] for _ in servers]
    for _ in range(1 + repeats):
        for server, own in zip(servers, times, strict=True):
            with ExitStack() as stack:
                for other in (each for each in servers if each is not server):
                    other.suspend()
                    stack.callback(other.resume)
                own.append(_seconds(lambda: work(server.endpoint)))  # noqa: B023
    return [median(own[1:]) for own in times]


def encoders(options: argparse.Namespace) -> Iterator[str]:
    """llama-server runs with its default slots and with 32, and the faster counts."""
    yield "| Encoder | Request | Warmslot (texts/s) | llama-server | Ratio |\n|---|---|---|---|---|"
    for path in options.encoder:
        ours = [*WARMSLOT, "-m", str(path)]
        peer = [str(options.llama_cpp / "llama-server"), "-m", str(path), "--embeddings"]
        wide = [*peer, "-np", "32", "-c", "16384", "-b", "2048", "-ub", "2048"]
        with ExitStack() as stack:
            servers = [stack.enter_context(running(each)) for each in (ours, peer, wide)]
            for name, (count, words) in _LOADS.items():
                body = {"input": _texts(count, words), "encoding_format": "base64"}
                own, *peers = _in_turns(servers, lambda at: at.json("/v1/embeddings", body), options.repeats)  # noqa: B023
                peer_s = min(peers)
                yield f"| {path.stem} | {name} | {count / own:.0f} | {count / peer_s:.0f} | {peer_s / own:.2f} |"


def pauses(options: argparse.Namespace) -> Iterator[str]:
    yield "| Beside the stream | Answered in (s) | Longest pause (s) | Stream (tokens/s) |\n|---|---|---|---|"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "chat.gguf").symlink_to(options.model.resolve())
        Path(folder, "encoder.gguf").symlink_to(options.encoder[0].resolve())
        with running([*WARMSLOT, "--models-dir", folder, "--context-shift"]) as server:
            server.endpoint.json("/v1/embeddings", {"model": "encoder", "input": "a"})
            for words in 10, 150:
                body = {"model": "encoder", "input": _texts(2048, words)}
                answers_s, gaps_s, rates = zip(
                    *(_beside_a_stream(server.endpoint, body) for _ in range(options.repeats)), strict=True
                )
                figures = f"{median(answers_s):.1f} | {max(gaps_s):.2f} | {median(rates):.0f}"
                yield f"| 2,048 texts of {words} words | {figures} |"


def _beside_a_stream(endpoint: Endpoint, body: dict[str, Any]) -> tuple[float, float, float]:
    chat = {"model": "chat", "prompt": _WORDS, "ignore_eos": True}
    with endpoint.abandoned(chat) as stream, ThreadPoolExecutor(1) as pool:
        while b'"content"' not in (received := stream.recv(2**16)):
            if not received:
                raise BenchError("the stream did not start")
        arrivals, tokens = [time.perf_counter()], 0
        answer_s = pool.submit(_seconds, lambda: endpoint.json("/v1/embeddings", body | {"encoding_format": "base64"}))
        while not answer_s.done():
            if not (received := stream.recv(2**16)):
                raise BenchError("the stream ended before the embeddings did")
            arrivals.append(time.perf_counter())
            tokens += received.count(b'"content"')
    gap_s = max(later - earlier for earlier, later in itertools.pairwise(arrivals))
    return answer_s.result(), gap_s, tokens / (arrivals[-1] - arrivals[0])


def adapters(options: argparse.Namespace) -> Iterator[str]:
    yield "| Four requests | Without adapters (s) | Mixed batch (s) | Speed |\n|---|---|---|---|"
    with tempfile.TemporaryDirectory() as folder:
        paths = [_write_adapter(options.model, Path(folder, f"{seed}.gguf"), seed) for seed in range(_STREAMS)]
        plain = [*WARMSLOT, "-m", str(options.model)]
        with running(plain) as without, running([*plain, "--lora", ",".join(map(str, paths))]) as adapted:
            for name, words, tokens in ("128 tokens of reply", 8, 128), ("512 tokens of prompt", 512, 1):

                def work(endpoint: Endpoint, words: int = words, tokens: int = tokens) -> None:
                    bodies = [_REPLY | {"prompt": [100 + at] * words, "n_predict": tokens} for at in range(_STREAMS)]
                    if endpoint is adapted.endpoint:
                        bodies = [body | {"lora": [{"id": at, "scale": 1}]} for at, body in enumerate(bodies)]
                    endpoint.complete(bodies)

                plain_s, mixed_s = _in_turns([without, adapted], work, options.repeats)
                yield f"| {name} | {plain_s:.2f} | {mixed_s:.2f} | {plain_s / mixed_s:.0%} |"


def _write_adapter(model: Path, path: Path, seed: int) -> Path:
    """Writes a random adapter for every matrix of the blocks."""
    header, rng = read_header(model), np.random.default_rng(seed)
    writer = gguf.GGUFWriter(path, header.metadata["general.architecture"])
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", _RANK)
    for name, tensor in header.tensors.items():
        if name.startswith("blk.") and len(tensor.shape) == 2:
            for half, shape in ("a", (_RANK, tensor.shape[1])), ("b", (tensor.shape[0], _RANK)):
                writer.add_tensor(f"{name}.lora_{half}", rng.normal(0, 0.01, shape).astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def waking(options: argparse.Namespace) -> Iterator[str]:
    """Each time runs until the first token of a short prompt, with the file in the page cache."""
    yield "| Model | Warmslot wakes (s) | llama-server starts (s) | Ratio |\n|---|---|---|---|"
    first, flags = _REPLY | {"prompt": "Hello", "n_predict": 1}, ["-m", str(options.model), "-c", "8192"]
    wakes_s, starts_s = [], []
    with running([*WARMSLOT, *flags, "--sleep-idle-seconds", "1"]) as ours:
        for _ in range(options.repeats):
            while not ours.endpoint.json("/props")["is_sleeping"]:
                time.sleep(0.2)
            time.sleep(1)  # it is still freeing its memory
            ours.suspend()
            try:
                with running([str(options.llama_cpp / "llama-server"), *flags]) as peer:
                    starts_s.append(peer.start_s + _seconds(lambda: peer.endpoint.json("/completion", first)))
            finally:
                ours.resume()
            wakes_s.append(_seconds(lambda: ours.endpoint.json("/completion", first)))
    wake_s, start_s = median(wakes_s), median(starts_s)
    yield f"| {options.model.stem} | {wake_s:.2f} | {start_s:.2f} | {start_s / wake_s:.2f} |"


_PARTS = {part.__name__: part for part in (encoders, pauses, adapters, waking)}
_NEEDS = {"encoders": ["encoder", "llama_cpp"], "pauses": ["encoder", "model"], "adapters": ["model"]}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.stack", description=__doc__)
    parser.add_argument("part", choices=_PARTS)
    parser.add_argument("-m", "--model", type=Path, help="a chat model's GGUF file")
    parser.add_argument("--encoder", type=Path, action="append", help="an encoder's GGUF file; may be repeated")
    parser.add_argument("--llama-cpp", type=Path, help="the folder with llama-server")
    parser.add_argument("--repeats", type=positive, default=3)
    options = parser.parse_args()
    if missing := [name for name in _NEEDS.get(options.part, ["model", "llama_cpp"]) if not getattr(options, name)]:
        parser.error(f"{options.part} needs --{missing[0].replace('_', '-')}")
    try:
        for line in _PARTS[options.part](options):
            print(line, flush=True)
    except WarmslotError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
