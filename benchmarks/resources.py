"""Measures a server of 4 slots: its second start, idle CPU and memory, and how soon it is free again after a cancel."""

import argparse
import itertools
import random
import subprocess
import sys
import time
from statistics import median
from typing import Any

from benchmarks.servers import WARMSLOT, Running, running
from warmslot.bench.command import positive
from warmslot.bench.endpoint import BenchError, Endpoint
from warmslot.bench.workloads import Requests
from warmslot.errors import WarmslotError
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.loading.builder import plan_limits
from warmslot.loading.model import open_model
from warmslot.models.architecture import kv_shape
from warmslot.settings import Settings

_CONTEXT_TOKENS = 4096
_SLOTS = 4
_PROMPT_TOKENS = PAGE_TOKENS + 8  # each request leaves a full page in the cache
_REPLY_TOKENS = 4
_MB = 1e6

_seeds = itertools.count()


def _memory(server: Running) -> tuple[int, int, int]:
    """Returns the number of processes and their summed RSS and PSS. Only PSS counts a shared library just once."""
    sizes = [process.memory_full_info() for process in server.processes()]
    return len(sizes), sum(size.rss for size in sizes), sum(size.pss for size in sizes)


def _idle_cores(server: Running, seconds: float = 10) -> float:
    def used_s() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in server.processes())

    before_s = used_s()
    time.sleep(seconds)
    return (used_s() - before_s) / seconds


def _send_requests(endpoint: Endpoint, count: int) -> None:
    requests = Requests(endpoint)
    for sent in range(0, count, _SLOTS):
        seeds = itertools.islice(_seeds, min(_SLOTS, count - sent))
        endpoint.complete([requests.make(seed, _PROMPT_TOKENS, _REPLY_TOKENS, cached=True) for seed in seeds])


def _fill_cache(endpoint: Endpoint, pages: int) -> None:
    """Sends twice what the pool and the RAM tier hold, and checks that this pushed the first request out of both."""
    first = Requests(endpoint).make(next(_seeds), _PROMPT_TOKENS, _REPLY_TOKENS, cached=True)
    endpoint.complete([first])
    _send_requests(endpoint, 2 * pages)
    if endpoint.complete([first])[0].timings["cache_n"] >= PAGE_TOKENS:
        raise BenchError(f"the cache is not full after {2 * pages} pages")


def _report_memory(server: Running, model: str, cache_ram_bytes: int, count: int) -> None:
    settings = Settings.of(model=model, context_tokens=_CONTEXT_TOKENS)
    weights = open_model(settings).weights
    page_bytes = kv_shape(weights.spec).page_bytes
    pool_bytes = plan_limits(weights, settings).pages * page_bytes
    kv_bytes = pool_bytes + cache_ram_bytes
    _fill_cache(server.endpoint, kv_bytes // page_bytes)
    processes, *full = _memory(server)
    _send_requests(server.endpoint, count)
    _, *after = _memory(server)
    sizes = ", ".join(f"{size / _MB:.0f} MB" for size in (weights.nbytes, pool_bytes, cache_ram_bytes))
    print(f"| Weights, a full KV pool and a full RAM tier (`--cache-ram {cache_ram_bytes >> 20}`) | {sizes} |")
    for name, before, now in zip(("RSS", "PSS"), full, after, strict=True):
        beyond = (before - weights.nbytes - kv_bytes) / _MB
        print(f"| {name} of {processes} processes | {before / _MB:.0f} MB, {beyond:.0f} MB beyond weights and KV |")
        print(f"| {name} growth over {count:,} more requests | {(now - before) / _MB:+.1f} MB |", flush=True)


def _start_s(command: list[str]) -> float:
    """Returns the time from the command to the first token."""
    with running(command) as server:
        return server.start_s + _next_token_delay_s(server.endpoint, Requests(server.endpoint))


def _report_starts(name: str, command: list[str], count: int) -> None:
    _, *times = (_start_s(command) for _ in range(1 + count))  # the first may compile kernels and hash the file
    print(f"| A later start of {name}, to its first token | {median(times):.1f} s, at worst {max(times):.1f} s |")


def _report_errors(model: str) -> None:
    for name, flags in {"path": ["-m", f"{model}.gone.gguf"], "flag": ["-m", model, "--no-such-flag"]}.items():
        began = time.perf_counter()
        if not subprocess.run([*WARMSLOT, "--port", "0", *flags], capture_output=True, check=False).returncode:
            raise BenchError(f"a wrong {name} was not refused")
        print(f"| Reporting a wrong {name} | {time.perf_counter() - began:.1f} s |", flush=True)


def _next_token_delay_s(endpoint: Endpoint, requests: Requests) -> float:
    """Returns an upper bound on when the next request starts: it includes that request's own step."""
    began = time.perf_counter()
    (stream,) = endpoint.complete([requests.make(next(_seeds), 1, 1) | {"id_slot": 0}])
    return stream.first_s - began


def _delay_after_cancel_s(endpoint: Endpoint, requests: Requests, prompt_tokens: int, *, decoding: bool) -> float:
    with endpoint.abandoned(requests.make(next(_seeds), prompt_tokens, -1) | {"id_slot": 0}):
        time.sleep(random.uniform(0.2, 0.4))  # so that cancels land all over a step
        slot: dict[str, Any] = endpoint.json("/slots")[0]
        if not slot["is_processing"] or bool(slot["next_token"][0]["n_decoded"]) != decoding:
            raise BenchError(f"the request to cancel is not in the phase to measure: {slot}")
    return _next_token_delay_s(endpoint, requests)


def _report_cancels(endpoint: Endpoint, repeats: int) -> None:
    requests = Requests(endpoint)
    cases = {
        "on an idle server": lambda: _next_token_delay_s(endpoint, requests),
        "after a cancel in prefill": lambda: _delay_after_cancel_s(endpoint, requests, 4000, decoding=False),
        "after a cancel in decoding": lambda: _delay_after_cancel_s(endpoint, requests, 1, decoding=True),
    }
    for name, delay_s in cases.items():
        delays = [1000 * delay_s() for _ in range(repeats)]
        print(f"| First token {name} | {median(delays):.0f} ms, at worst {max(delays):.0f} ms |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.resources", description=__doc__)
    parser.add_argument("model", help="a GGUF file, a folder or a hub name")
    parser.add_argument("--requests", type=positive, default=1000, help="once the cache is full (default: 1000)")
    parser.add_argument("--cancels", type=positive, default=20, help="in each phase (default: 20)")
    parser.add_argument("--cache-ram", type=positive, default=64, metavar="MIB", help="the RAM tier (default: 64)")
    parser.add_argument("--starts", type=positive, default=3, help="after the first (default: 3)")
    parser.add_argument("--peer", metavar="LLAMA_SERVER", help="also time this server's starts")
    options = parser.parse_args()
    flags = ["-m", options.model, "-c", str(_CONTEXT_TOKENS), "--cache-ram", str(options.cache_ram)]
    command = [*WARMSLOT, *flags]
    try:
        print("| Measure | Result |\n|---|---|")
        _report_starts("Warmslot", command, options.starts)
        if options.peer:
            _report_starts("the peer", [options.peer, *flags, "-np", str(_SLOTS)], options.starts)
        _report_errors(options.model)
        with running(command) as server:
            print(f"| CPU while idle | {_idle_cores(server):.1%} of a core |", flush=True)
            _report_cancels(server.endpoint, options.cancels)
            _report_memory(server, options.model, options.cache_ram << 20, options.requests)
    except WarmslotError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
