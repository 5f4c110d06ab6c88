"""Drives the real scheduler with chats and agents on simulated replicas, beside other policies. Prints Markdown."""

import argparse
import itertools
import random
import statistics
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

from benchmarks.simulated_replicas import Clock, Job, Replica
from warmslot.cache.hashes import HashedTokens
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.requests import EngineRequest, SamplingParams
from warmslot.scheduler.messages import QueuedRequest, Release
from warmslot.scheduler.plan import FromReplica
from warmslot.scheduler.routing import Link, ReplicaView, Route, Router
from warmslot.scheduler.scheduler import Scheduler

LINK = Link(32_768 / 500e6)  # an 8B model's KV in 4 bits, at the default --move-rate
SYSTEM_PROMPTS, SYSTEM_TOKENS = 8, 2000
LONG_PROMPT_TOKENS = 8192


class Scenario(NamedTuple):
    replicas: int = 64
    slots: int = 16
    chats: int = 1200
    turns: int = 10
    are_agents: bool = False
    moves: bool = True
    routing: Literal["ours", "product", "round-robin"] = "ours"
    readers: int | None = None  # long cold prompts are read on so many replicas of their own, or with 0 on any
    seed: int = 0


class Figures(NamedTuple):
    reused: float  # the share of the tokens that an earlier turn of the same chat had computed
    first_token_s: tuple[float, float]  # the mean TTFT and its 99th percentile
    between_tokens_ms: tuple[float, int]  # likewise
    turn_s: float  # the mean time from a request to its last token


class _ProductRouter(Router):
    """Takes the replica with the least prefill to do, its own included, times the batch size that it would have."""

    def __init__(self, slots: int, simulated: Sequence[Replica]) -> None:
        super().__init__(slots)
        self._simulated = simulated

    def choose(self, queued: QueuedRequest, replicas: Sequence[ReplicaView], now_s: float) -> Route:
        hashes = queued.prompt.page_hashes()

        def cost(replica: ReplicaView) -> tuple[int, int]:
            new_tokens = len(queued.prompt) - replica.pages_of(hashes) * PAGE_TOKENS
            return (new_tokens + self._simulated[replica.id].unread_tokens) * (replica.busy + 1), replica.chosen_at

        return Route(min((replica for replica in replicas if replica.idle), key=cost).id)


class _Turn(NamedTuple):
    rng: random.Random  # the chat's own, so that every policy meets the same traffic
    number: int
    prompt: HashedTokens
    reusable_tokens: int
    asked_at_s: float
    reader: Replica | None = None  # where its prompt has been read, if that is not where it runs


class _World:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self.clock, self.gaps_ms = scenario, Clock(), Counter[int]()
        self.replicas = [Replica(self.clock, scenario.slots, self.gaps_ms) for _ in range(scenario.replicas)]
        self.serving = scenario.replicas - (scenario.readers or 0)
        self.scheduler = Scheduler(scenario.slots, 0.1)
        if scenario.routing == "product":
            self.scheduler.router = _ProductRouter(scenario.slots, self.replicas)
        self.scheduler.router.link = LINK if scenario.moves else None
        for slot_id in range(self.serving * scenario.slots):
            self.scheduler.add_slot(slot_id)
        self.ids, self.open = itertools.count(), dict[int, _Turn]()
        self.first_tokens_s, self.turns_s = list[float](), list[float]()
        self.reusable = self.reused = 0

    def ask(self, rng: random.Random, history: HashedTokens, number: int) -> None:
        """One agent in five opens with a long text, and one tool's result in twenty is a large file."""
        least, most, chance = 30, 600, rng.random()
        if self.scenario.are_agents and chance < (0.05 if number else 0.2):
            least, most = (2000, 8000) if number else (16_000, 64_000)
        prompt, reusable = history.extended(_words(rng, least, most)), history.full_pages * PAGE_TOKENS * (number > 0)
        turn = _Turn(rng, number, prompt, reusable, self.clock.now_s)
        if self.scenario.readers is None or len(prompt) - len(history) < LONG_PROMPT_TOKENS:
            self.submit(turn)
            return
        choices = self.replicas[self.serving :] or self.replicas
        reader = min(choices, key=lambda replica: (replica.decoding, replica.unread_tokens))
        done = partial(self.submit, turn._replace(reader=reader))
        reader.begin(Job(prompt, 1, done, lambda: None, len(prompt) - reader.cached_tokens(prompt)))

    def submit(self, turn: _Turn) -> None:
        request_id, scenario = next(self.ids), self.scenario
        slot, replica = divmod(request_id, scenario.replicas)
        pin = replica * scenario.slots + slot % scenario.slots if scenario.routing == "round-robin" else None
        self.open[request_id] = turn
        self.scheduler.submit(
            [QueuedRequest(EngineRequest(request_id, [], SamplingParams(), slot_id=pin), turn.prompt)]
        )
        self.dispatch()

    def dispatch(self) -> None:
        was_due_at_s = self.scheduler.due_at_s
        for placement, queued in self.scheduler.dispatch(self.clock.now_s):
            assert isinstance(queued, QueuedRequest)
            self.begin(placement.slot_id // self.scenario.slots, queued)
        if (due_at_s := self.scheduler.due_at_s) and due_at_s != was_due_at_s:
            self.clock.after(due_at_s - self.clock.now_s + 1e-9, self.dispatch)

    def begin(self, number: int, queued: QueuedRequest) -> None:
        turn, replica, plan, clock = self.open.pop(queued.id), self.replicas[number], queued.plan.restore, self.clock
        source = turn.reader or (self.replicas[plan.replica] if isinstance(plan, FromReplica) else replica)
        own = replica.cached_tokens(turn.prompt)
        cached = min(max(own, source.cached_tokens(turn.prompt)), len(turn.prompt) - 1)
        self.reusable, self.reused = (
            self.reusable + turn.reusable_tokens,
            self.reused + min(cached, turn.reusable_tokens),
        )
        reply, moving_s = _words(turn.rng, 50, 500), LINK.transfer_s(cached - own) if cached > own else 0.0
        began_at_s, read_at_s = clock.now_s + moving_s, list[float]()

        def end() -> None:
            replica.keep(history := turn.prompt.extended(reply))
            self.first_tokens_s.append(read_at_s[0] - turn.asked_at_s)
            self.turns_s.append(clock.now_s - turn.asked_at_s)
            measured = len(turn.prompt) - cached, read_at_s[0] - began_at_s, clock.now_s - began_at_s
            self.scheduler.release(Release(queued.id, len(history), reply, False, *measured))
            self.scheduler.update_index(replica.take_changes(), number)
            self.dispatch()
            if turn.number + 1 < self.scenario.turns:
                pause_s = turn.rng.expovariate(1 if self.scenario.are_agents else 1 / 3)
                clock.after(pause_s, partial(self.ask, turn.rng, history, turn.number + 1))

        job = Job(turn.prompt, len(reply), lambda: read_at_s.append(clock.now_s), end, len(turn.prompt) - cached)
        clock.after(moving_s, partial(replica.begin, job))


def _words(rng: random.Random, least: int, most: int) -> list[int]:
    return rng.choices(range(50_000), k=rng.randint(least, most))


def simulate(scenario: Scenario) -> Figures:
    """Chats all begin within ten seconds. Agents begin over two minutes, so that new ones meet running ones."""
    world, rng = _World(scenario), random.Random(scenario.seed)
    systems = [
        HashedTokens(b"tenant").extended(_words(rng, SYSTEM_TOKENS, SYSTEM_TOKENS)) for _ in range(SYSTEM_PROMPTS)
    ]
    for chat in range(scenario.chats):
        first_turn = partial(world.ask, random.Random(rng.random()), systems[chat % SYSTEM_PROMPTS], 0)
        world.clock.after(rng.uniform(0, 120 if scenario.are_agents else 10), first_turn)
    world.clock.run()
    assert len(world.turns_s) == scenario.chats * scenario.turns
    gaps_ms, tokens = sorted(world.gaps_ms.items()), world.gaps_ms.total()
    counts = itertools.accumulate(count for _, count in gaps_ms)
    worst_ms = next(gap for (gap, _), count in zip(gaps_ms, counts, strict=True) if count >= 0.99 * tokens)
    return Figures(
        world.reused / world.reusable,
        (statistics.fmean(world.first_tokens_s), statistics.quantiles(world.first_tokens_s, n=100)[-1]),
        (sum(gap * count for gap, count in gaps_ms) / tokens, worst_ms),
        statistics.fmean(world.turns_s),
    )


POLICIES = {
    "Warmslot": {},
    "`--move-rate 0`": {"moves": False},
    "Least prefill times batch size": {"routing": "product"},
    "Round-robin": {"routing": "round-robin"},
}
OF_LONG_PROMPTS = {
    "Long prompts read where least decodes": {"readers": 0},
    "Long prompts read on 8 replicas of their own": {"readers": 8},
    "Long prompts read on 16": {"readers": 16},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=64)
    parser.add_argument("--slots", type=int, default=16, help="of each")
    parser.add_argument("--chats", type=int, nargs="*", default=[1600])
    parser.add_argument("--agents", type=int, nargs="*", default=[600, 1400])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| Traffic | Policy | Reused | TTFT, mean and p99 | Between tokens, mean and p99 | A turn |")
    print("|---|---|---:|---:|---:|---:|")
    for count, are_agents in [*((each, False) for each in options.chats), *((each, True) for each in options.agents)]:
        traffic = Scenario(options.replicas, options.slots, count, are_agents=are_agents, seed=options.seed)
        for name, changes in (POLICIES | (OF_LONG_PROMPTS if are_agents else {})).items():
            reused, first_token_s, between_ms, turn_s = simulate(traffic._replace(**changes))
            times = "{:.2f}, {:.1f} s | {:.1f}, {} ms | {:.2f} s".format(*first_token_s, *between_ms, turn_s)
            print(f"| {count:,} {'agents' if are_agents else 'chats'} | {name} | {reused:.1%} | {times} |", flush=True)


if __name__ == "__main__":
    main()
