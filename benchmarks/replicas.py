"""Measures two replicas beside one, and their reuse of chats beside round-robin."""

import argparse
import itertools
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.servers import WARMSLOT, Running, running
from warmslot.bench.endpoint import Endpoint
from warmslot.bench.workloads import Requests
from warmslot.errors import WarmslotError

SLOTS, STREAMS, REPLY_TOKENS = 8, 16, 64
CHATS, TURNS, SYSTEM_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 5, 6, 200, 60, 24


def _throughput(server: Running, first_seed: int) -> float:
    server.resume()
    requests = Requests(server.endpoint)
    streams = server.endpoint.complete([requests.make(first_seed + n, 16, REPLY_TOKENS) for n in range(STREAMS)])
    server.suspend()
    return STREAMS * REPLY_TOKENS / (max(stream.last_s for stream in streams) - streams[0].sent_s)


def _reuse(endpoint: Endpoint, is_round_robin: bool) -> float:
    """Returns the reused share of the chats' earlier tokens. Round-robin pins each request to the next replica."""
    words, rota = Requests(endpoint).words, itertools.count()

    def chat(number: int) -> tuple[int, int]:
        rng, reused, reusable = random.Random(number), 0, 0
        history = random.Random(-1).choices(words, k=SYSTEM_TOKENS)
        for turn in range(TURNS):
            body = {"prompt": history + rng.choices(words, k=QUESTION_TOKENS), "cache_salt": str(is_round_robin)}
            body |= {"n_predict": ANSWER_TOKENS, "ignore_eos": True, "return_tokens": True, "seed": number}
            slot, replica = divmod(next(rota), 2)
            answer = endpoint.json(
                "/completion", body | {"id_slot": replica * SLOTS + slot % SLOTS if is_round_robin else -1}
            )
            if turn:
                reused, reusable = (
                    reused + min(answer["timings"]["cache_n"], len(history) - 1),
                    reusable + len(history) - 1,
                )
            history = [*body["prompt"], *answer["tokens"]]
            time.sleep(rng.uniform(0, 0.5))
        return reused, reusable

    with ThreadPoolExecutor(CHATS) as pool:
        reused, reusable = map(sum, zip(*pool.map(chat, range(CHATS)), strict=True))
    return reused / reusable


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replicas", description=__doc__)
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    flags = [*WARMSLOT, "-m", arguments.model, "--device", "cpu", "-t", "1", "-kvu", "-c", "8192"]
    try:
        with (
            running([*flags, "-np", str(STREAMS)]) as one,
            running([*flags, "-np", str(SLOTS), "--replicas", "2"]) as two,
        ):
            one.suspend()
            two.suspend()
            try:
                seeds = range(0, arguments.repeats * STREAMS, STREAMS)
                rates = [(_throughput(one, seed), _throughput(two, seed)) for seed in seeds]
            finally:
                one.resume()
                two.resume()
            ratios, medians = [b / a for a, b in rates], map(statistics.median, zip(*rates, strict=True))
            print("{} streams: one replica {:.0f} tokens/s, two {:.0f}".format(STREAMS, *medians), end=": ")
            print(f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})", flush=True)
            ours, round_robin = map(partial(_reuse, two.endpoint), (False, True))
            print(f"Reused in chats: {ours:.1%}, and {round_robin:.1%} with round-robin", flush=True)
    except WarmslotError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
