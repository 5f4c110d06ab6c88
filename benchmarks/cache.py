"""Measures what the cache saves and how overload is borne, for Warmslot and optionally for llama-server.

Each scenario gets a fresh server, with its default cache and batch settings. Prints a Markdown table.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from benchmarks.bandwidth import add_threads_flag
from benchmarks.servers import WARMSLOT, running
from warmslot.bench.endpoint import BenchError, Endpoint
from warmslot.bench.session import Session, together
from warmslot.bench.workloads import check_work
from warmslot.errors import WarmslotError

_NEW_TOKENS = 16  # these follow a cached prefix, as a short message would


@dataclass(frozen=True)
class Contender:
    command: Sequence[str]
    has_disk_tier: bool

    @contextmanager
    def serving(self, *flags: str) -> Iterator[Endpoint]:
        with running([*self.command, *flags]) as server:
            Session(server.endpoint).turn([], 32, 4)  # to warm up
            yield server.endpoint


def _waste(session: Session) -> str:
    computed, necessary = session.computed_tokens, session.necessary_tokens
    return f"{computed / necessary:.2f}x ({computed:,} of {necessary:,})"


def _first_token(endpoint: Endpoint, prompt: list[int]) -> tuple[float, int]:
    """Returns the time to first token (TTFT) in seconds, and the tokens that were found in the cache."""
    body = {"prompt": prompt, "n_predict": 1, "ignore_eos": True, "cache_prompt": True}
    (stream,) = endpoint.complete([body])
    check_work(body, stream.timings)
    return stream.first_s - stream.sent_s, stream.timings["cache_n"]


def _speed_up(cold_s: float, hits: list[tuple[float, int]]) -> str:
    warm_s, cached_tokens = median(seconds for seconds, _ in hits), min(tokens for _, tokens in hits)
    return f"{cold_s / warm_s:.1f}x ({warm_s:.3f} s for {cold_s:.2f} s; {cached_tokens:,} cached)"


def _shared(contender: Contender) -> str:
    with contender.serving("-c", "8192") as endpoint:
        session = Session(endpoint)
        together(lambda system_prompt: session.turn(system_prompt, 20, 16), [session.text(1200)] * 4)
    return _waste(session)


def _chats(contender: Contender) -> str:
    with contender.serving("-c", "4096", "-np", "2") as endpoint:
        session = Session(endpoint)
        chats, title_instruction = [session.text(200)] * 6, session.text(40)
        for _ in range(3):
            for index, history in enumerate(chats):
                chats[index] = session.turn(history, 60, 16)
                session.ask(title_instruction + chats[index][-32:], 4)
    return _waste(session)


def _hit(contender: Contender) -> str:
    with contender.serving("-c", "8192") as endpoint:
        session = Session(endpoint)
        prefix = session.text(4096)
        cold_s, _ = _first_token(endpoint, prefix + session.text(_NEW_TOKENS))
        hits = [_first_token(endpoint, prefix + session.text(_NEW_TOKENS)) for _ in range(5)]
    return _speed_up(cold_s, hits)


def _restart(contender: Contender) -> str:
    """The operating system may still hold the files in its page cache."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-c", "8192", *(["--kv-disk-dir", folder] if contender.has_disk_tier else [])]
        with contender.serving(*flags) as endpoint:
            session = Session(endpoint)
            conversations = [session.text(2000) for _ in range(3)]
            cold_s = median(_first_token(endpoint, each)[0] for each in conversations)
        with contender.serving(*flags) as endpoint:
            return _speed_up(
                cold_s, [_first_token(endpoint, each + session.text(_NEW_TOKENS)) for each in conversations]
            )


def _pause(contender: Contender) -> str:
    with contender.serving("-c", "16384") as endpoint, ThreadPoolExecutor(1) as pool:
        session = Session(endpoint)
        with endpoint.abandoned({"prompt": session.text(16), "n_predict": -1, "ignore_eos": True}) as stream:

            def next_arrival_s() -> float:
                while data := stream.recv(65536):
                    if b'"tokens_predicted"' in data:
                        return time.perf_counter()
                raise BenchError("the stream ended before the prefill beside it")

            arrivals = [next_arrival_s()]
            prefill = pool.submit(_first_token, endpoint, session.text(4000))
            while not prefill.done():
                arrivals.append(next_arrival_s())
            prefill_s, _ = prefill.result()
    longest_s = max(later - earlier for earlier, later in pairwise(arrivals))
    return f"{longest_s:.2f} s (the prefill took {prefill_s:.1f} s)"


def _overload(contender: Contender) -> str:
    """The four prompts fit the pool together, but not with their replies."""
    with contender.serving("-c", "2048") as endpoint:
        session = Session(endpoint)

        def finishes(_: int) -> bool:
            try:
                session.turn([], 480, 128)
            except BenchError as error:
                print(error, file=sys.stderr)
                return False
            return True

        return f"{sum(together(finishes, range(4)))} of 4"


SCENARIOS: dict[str, tuple[str, Callable[[Contender], str]]] = {
    "shared": ("Four requests at once with one 1,200-token system prompt: computed over necessary tokens", _shared),
    "chats": ("Six chats on two slots, with a title after each turn: computed over necessary tokens", _chats),
    "hit": ("First token on a 4,096-token hit: times sooner than cold", _hit),
    "restart": ("First token of a 2,000-token conversation after a restart: times sooner than cold", _restart),
    "pause": ("Longest pause of a stream beside a cold 4,000-token prefill", _pause),
    "overload": ("Requests of 608 tokens that finish in a pool of 2,048", _overload),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cache", description=__doc__)
    parser.add_argument("model", help="a GGUF file; without --peer, a folder or a hub name too")
    parser.add_argument("--peer", help="the path of llama-server")
    parser.add_argument("-s", "--scenario", action="append", choices=SCENARIOS, help="may be repeated (default: all)")
    add_threads_flag(parser)
    options = parser.parse_args()
    common = ["-m", options.model, "-t", str(options.threads)]
    contenders = {"Warmslot": Contender([*WARMSLOT, *common], has_disk_tier=True)}
    if options.peer:
        contenders["llama-server"] = Contender([options.peer, *common], has_disk_tier=False)
    print(f"| Scenario | {' | '.join(contenders)} |\n|---|{'---|' * len(contenders)}", flush=True)
    try:
        for title, scenario in map(SCENARIOS.__getitem__, options.scenario or SCENARIOS):
            print(f"| {title} | {' | '.join(map(scenario, contenders.values()))} |", flush=True)
    except (WarmslotError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
