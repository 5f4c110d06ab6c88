"""Times the scheduler's placing of a request, with a large index and a long conversation in every slot.

python -m benchmarks.placement [--pages 100000] [--prompt-tokens 150000] [--slots 16]
"""

import argparse
import itertools
import random
import statistics
import time
from collections import defaultdict

from warmslot.cache.hashes import Identity
from warmslot.requests import EngineRequest, SamplingParams
from warmslot.scheduler.messages import QueuedRequest, Release, make_queued_requests
from warmslot.scheduler.scheduler import Scheduler

VOCAB_SIZE = 150_000


class Traffic:
    """All conversations share their first tenth, as agents share a system prompt."""

    def __init__(self, slots: int, prompt_tokens: int) -> None:
        self.scheduler = Scheduler(slots, min_similarity=0.1)
        self.random = random.Random(0)
        self.timings_ms: defaultdict[str, list[float]] = defaultdict(list)
        self._request_ids = itertools.count()
        self._system = self.text(prompt_tokens // 10)
        self._prompt_tokens = prompt_tokens
        for slot_id in range(slots):
            self.scheduler.add_slot(slot_id)

    def text(self, tokens: int) -> list[int]:
        return self.random.choices(range(VOCAB_SIZE), k=tokens)

    def conversation(self) -> list[int]:
        return self._system + self.text(self._prompt_tokens - len(self._system))

    def queued(self, prompt: list[int], slot_id: int | None = None) -> QueuedRequest:
        return make_queued_requests(
            [EngineRequest(next(self._request_ids), prompt, SamplingParams(), slot_id=slot_id)], Identity()
        )[0]

    def serve(self, kind: str, prompt: list[int], slot_id: int | None = None) -> int:
        queued, reply = self.queued(prompt, slot_id), self.text(200)
        started_at = time.perf_counter()
        self.scheduler.submit([queued])
        ((placement, _),) = self.scheduler.dispatch()
        placed_at = time.perf_counter()
        self.scheduler.release(Release(queued.id, len(prompt) + len(reply) - 1, reply))
        self.timings_ms["release"].append((time.perf_counter() - placed_at) * 1000)
        self.timings_ms[f"place: {kind}"].append((placed_at - started_at) * 1000)
        return placement.slot_id


def measure(pages: int, prompt_tokens: int, slots: int, rounds: int) -> tuple[int, dict[str, list[float]]]:
    traffic = Traffic(slots, prompt_tokens)
    conversations: list[list[int]] = []
    while len(traffic.scheduler.replicas[0].index) < pages or len(conversations) <= slots:
        conversations.append(traffic.conversation())
        traffic.scheduler.update_index(dict.fromkeys(traffic.queued(conversations[-1]).prompt.page_hashes(), "ram"))
    for slot_id in range(slots):
        traffic.serve("pinned", conversations[slot_id], slot_id)
    for _ in range(rounds):
        slot_id = traffic.random.randrange(slots)
        turn = conversations[slot_id] + traffic.text(300)
        for kind, prompt in {
            "next turn": turn,
            "cached, in no slot": traffic.random.choice(conversations[slots:]),
            "side request": turn[: prompt_tokens // 10] + traffic.text(50),
        }.items():
            taken = traffic.serve(kind, prompt)
            traffic.serve("pinned", conversations[taken], taken)
    return len(traffic.scheduler.replicas[0].index), traffic.timings_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--pages", type=int, default=100_000)
    parser.add_argument("--prompt-tokens", type=int, default=150_000)
    parser.add_argument("--slots", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=200)
    options = parser.parse_args()
    if options.prompt_tokens < 128 or min(options.slots, options.rounds) < 1:
        parser.error("it needs 128 prompt tokens, a slot and a round at least")
    pages, timings_ms = measure(options.pages, options.prompt_tokens, options.slots, options.rounds)
    print(f"{pages} cached pages, {options.slots} slots, prompts of {options.prompt_tokens} tokens")
    print(f"{'ms':<28}{'median':>8}{'99%':>8}{'most':>8}")
    for name, samples in sorted(timings_ms.items()):
        samples.sort()
        print(f"{name:<28}{statistics.median(samples):8.3f}{samples[len(samples) * 99 // 100]:8.3f}{samples[-1]:8.3f}")


if __name__ == "__main__":
    main()
