"""Drives the real scheduler with chats on many simulated replicas, beside round-robin. Prints a Markdown table.

A replica reads prompts one after the other, decodes the slower the fuller it is, and evicts its least recently used
pages. Only whole pages count as reusable.
"""

import argparse
import heapq
import itertools
import random
import statistics
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from warmslot.cache.hashes import HashedTokens, Identity
from warmslot.cache.messages import IndexChanges
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.requests import EngineRequest, SamplingParams
from warmslot.scheduler.messages import QueuedRequest, Release, make_queued_requests
from warmslot.scheduler.plan import FromReplica
from warmslot.scheduler.routing import Link
from warmslot.scheduler.scheduler import Scheduler

PREFILL_TOKEN_S, DECODE_TOKEN_S = 1 / 8000, 1 / 80
LINK = Link(32_768 / 500e6)  # an 8B model's KV in 4 bits, at the default --move-rate
SYSTEM_PROMPTS, SYSTEM_TOKENS, THINKING_S = 8, 2000, 3
POOL_PAGES_PER_SLOT = 512


class Scenario(NamedTuple):
    replicas: int = 64
    slots: int = 16
    chats: int = 1200
    turns: int = 10
    moves: bool = True
    is_round_robin: bool = False


class Figures(NamedTuple):
    reused: float  # the share of the tokens that an earlier turn of the same chat had computed
    moved: float  # the share of those tokens that came from another replica
    first_token_s: float  # the mean TTFT
    decision_ms: float  # the scheduler's time for a request: submitting, placing, releasing and its index
    requests: int


class _Replica:
    def __init__(self, pages: int) -> None:
        self.pages: OrderedDict[bytes, None] = OrderedDict()
        self.running, self.reads_until_s, self._most_pages = 0, 0.0, pages

    def cached_tokens(self, tokens: HashedTokens) -> int:
        return PAGE_TOKENS * sum(1 for _ in itertools.takewhile(self.pages.__contains__, tokens.page_hashes()))

    def keep(self, tokens: HashedTokens) -> IndexChanges:
        changes: IndexChanges = {page: "device" for page in tokens.page_hashes() if page not in self.pages}
        for page in reversed(tokens.page_hashes()):  # so that a sequence leaves from its end
            self.pages[page] = None
            self.pages.move_to_end(page)
        while len(self.pages) > self._most_pages:
            changes[self.pages.popitem(last=False)[0]] = None
        return changes


class _World:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self.rng, self.now_s = scenario, random.Random(0), 0.0
        self.scheduler = Scheduler(scenario.slots, 0.1)
        self.scheduler.router.link = LINK if scenario.moves else None
        for slot_id in range(scenario.replicas * scenario.slots):
            self.scheduler.add_slot(slot_id)
        self.replicas = [_Replica(POOL_PAGES_PER_SLOT * scenario.slots) for _ in range(scenario.replicas)]
        self.events: list[tuple[float, int, Callable[[], None]]] = []
        self.ids, self.rota = itertools.count(), itertools.count()
        self.open: dict[int, tuple[list[int], int, int, float]] = {}  # prompt, reusable tokens, turn, arrival
        self.waits_s: list[float] = []
        self.reusable = self.reused = self.moved = 0
        self.scheduler_s = 0.0

    def after(self, delay_s: float, event: Callable[[], None]) -> None:
        heapq.heappush(self.events, (self.now_s + delay_s, next(self.ids), event))

    def words(self, least: int, most: int) -> list[int]:
        return self.rng.choices(range(50_000), k=self.rng.randint(least, most))

    def ask(self, history: list[int], turn: int) -> None:
        replica, slot = divmod(next(self.rota), self.scenario.replicas)[::-1]
        pin = replica * self.scenario.slots + slot % self.scenario.slots if self.scenario.is_round_robin else None
        request = EngineRequest(next(self.ids), history + self.words(30, 600), SamplingParams(), slot_id=pin)
        self.open[request.id] = request.prompt, len(history) // PAGE_TOKENS * PAGE_TOKENS * (turn > 0), turn, self.now_s
        self.schedule(partial(self.scheduler.submit, make_queued_requests([request], Identity())))

    def schedule(self, *calls: Callable[[], object]) -> None:
        started_at, was_due_at_s = time.thread_time(), self.scheduler.due_at_s
        for call in calls:
            call()
        placed = self.scheduler.dispatch(self.now_s)
        self.scheduler_s += time.thread_time() - started_at
        for placement, queued in placed:
            assert isinstance(queued, QueuedRequest)
            self.begin(placement.slot_id // self.scenario.slots, queued)
        if (due_at_s := self.scheduler.due_at_s) and due_at_s != was_due_at_s:
            self.after(due_at_s - self.now_s + 1e-9, self.schedule)

    def begin(self, number: int, queued: QueuedRequest) -> None:
        (prompt, reusable, turn, arrived_at_s), replica = self.open.pop(queued.id), self.replicas[number]
        cached = own = replica.cached_tokens(queued.prompt)
        if isinstance(source := queued.plan.restore, FromReplica):
            cached = max(own, self.replicas[source.replica].cached_tokens(queued.prompt))
        ready_at_s = max(replica.reads_until_s, self.now_s + (LINK.transfer_s(cached - own) if cached > own else 0))
        replica.reads_until_s = ready_at_s + (len(prompt) - cached) * PREFILL_TOKEN_S
        replica.running += 1
        self.reusable, self.reused = self.reusable + reusable, self.reused + min(cached, reusable)
        self.moved += min(cached, reusable) - min(own, reusable)
        self.waits_s.append(replica.reads_until_s - arrived_at_s)

        reply, prompt_s = self.words(50, 500), replica.reads_until_s - self.now_s
        total_s = prompt_s + len(reply) * DECODE_TOKEN_S * (1 + 0.5 * replica.running / self.scenario.slots)
        release = Release(queued.id, len(prompt) + len(reply), reply, False, len(prompt) - cached, prompt_s, total_s)
        self.after(total_s, partial(self.end, number, release, prompt + reply, turn + 1))

    def end(self, number: int, release: Release, history: list[int], turns: int) -> None:
        self.replicas[number].running -= 1
        changes = self.replicas[number].keep(HashedTokens(Identity().namespace(b"")).extended(history))
        self.schedule(partial(self.scheduler.release, release), partial(self.scheduler.update_index, changes, number))
        if turns < self.scenario.turns:
            self.after(self.rng.expovariate(1 / THINKING_S), partial(self.ask, history, turns))


def simulate(scenario: Scenario) -> Figures:
    world = _World(scenario)
    systems = [world.words(SYSTEM_TOKENS, SYSTEM_TOKENS) for _ in range(SYSTEM_PROMPTS)]
    for chat in range(scenario.chats):
        world.after(world.rng.uniform(0, 10), partial(world.ask, systems[chat % SYSTEM_PROMPTS], 0))
    while world.events:
        world.now_s, _, event = heapq.heappop(world.events)
        event()
    requests = len(world.waits_s)
    assert requests == scenario.chats * scenario.turns
    shares = world.reused / world.reusable, world.moved / world.reusable
    return Figures(*shares, statistics.fmean(world.waits_s), 1e3 * world.scheduler_s / requests, requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=64)
    parser.add_argument("--slots", type=int, default=16, help="of each")
    parser.add_argument("--chats", type=int, nargs="+", default=[1000, 1600])
    arguments = parser.parse_args()
    print(
        "| Chats | Policy | Reused | By moving | First token | Scheduler, a request |\n|---:|---|---:|---:|---:|---:|"
    )
    for chats in arguments.chats:
        ours = Scenario(arguments.replicas, arguments.slots, chats)
        others = {"--move-rate 0": ours._replace(moves=False), "Round-robin": ours._replace(is_round_robin=True)}
        for name, scenario in ({"Warmslot": ours} | others).items():
            reused, moved, first_token_s, decision_ms, _ = simulate(scenario)
            cells = f"{reused:.1%} | {moved:.1%} | {first_token_s:.2f} s | {decision_ms:.2f} ms"
            print(f"| {chats:,} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
