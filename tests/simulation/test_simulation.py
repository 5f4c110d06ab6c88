import itertools
import random
from collections import Counter
from pathlib import Path

import pytest

from tests.simulation.model import Violation
from tests.simulation.setups import choose_setup
from tests.simulation.world import simulate
from warmslot.cache.checkpoints.store import Checkpoints
from warmslot.cache.disk import index
from warmslot.cache.disk.saves import Saves
from warmslot.cache.hashes import HashedTokens, Identity, unpack
from warmslot.cache.paged.pool import PagePool
from warmslot.cache.paged.region import Region
from warmslot.cache.paged.tiers import PageCache
from warmslot.engine import engine
from warmslot.engine.reuse import prefix
from warmslot.engine.reuse.states import CheckpointedState
from warmslot.engine.sequence import ActiveSequence
from warmslot.kernels.states.rings import Ring
from warmslot.scheduler.messages import Release
from warmslot.scheduler.queue import Queue
from warmslot.scheduler.scheduler import Scheduler

MUST_HAPPEN = [
    *(f"cancel: {phase}" for phase in ("queued", "starting", "prefill", "decoding")),
    *(f"finish: {reason}" for reason in ("eos", "limit", "context")),
    *(f"slot {action}" for action in ("save", "restore", "erase", "death")),
    *(f"disk: {fault}" for fault in ("full", "kill", "index lost", "page lost", "page damaged", "page unusable")),
    *("cache hit", "page in RAM", "disk hit", "disk eviction", "cache reuse", "context shift"),
    *("request preempted", "reader lags", "loss: the queue is full", "loss: InjectedError", "shutdown", "crash"),
    *(f"checkpoint {where}" for where in ("on the device", "in RAM", "from the disk", "in a slot file")),
    *(f"draft {fate}: {kind}" for fate in ("accepted", "rejected") for kind in ("plain", "hybrid", "tail")),
    *("recomputed", "wrong plan"),
]


@pytest.mark.slow
def test_no_invariant_breaks_in_120_000_events():
    seen, seeds = Counter(), itertools.count()
    while seen["events"] < 120_000:
        seen.update(simulate(next(seeds)))
    assert [kind for kind in MUST_HAPPEN if not seen[kind]] == []


def test_a_seed_replays_exactly():
    first, second = [], []
    assert simulate(1, first.append) == simulate(1, second.append)
    assert first[1:] == second[1:]  # the setups differ in their folders


def has_every_tier_and_trouble(seed):
    setup = choose_setup(random.Random(seed), Path())
    has_small_tiers = setup.ram_bytes and setup.disk.folder and setup.disk_bytes < 1 << 20
    return has_small_tiers and {"tenants", "reuse", "deaths"} <= set(setup.features)


def has_checkpoints_and_trouble(seed):
    setup = choose_setup(random.Random(seed), Path())
    has_checkpoints = setup.checkpoints.per_sequence > 1 and 0 < setup.checkpoints.ram_bytes < 10 * setup.state_bytes
    return has_checkpoints and setup.steps_in_flight == 2 and "cancels" in setup.features


def has_drafts_and_a_tail(seed):
    setup = choose_setup(random.Random(seed), Path())
    return "draft-simple" in setup.draft.drafters and setup.kinds["tail"] and setup.checkpoints.per_sequence


def nothing(*_):
    pass


def in_one_namespace(prompt):
    return HashedTokens(Identity(b"1", b"1").namespace(b"")).extended(unpack(prompt.packed))


# What is replaced, by what (given the original first), and the claim that must break.
PLANTED = {
    "a page is not given back": (
        (PagePool, "give_back"),
        lambda real, pool, pages, step: real(pool, pages[:1], step),
        "no page is leaked",
    ),
    "a cancelled request keeps its hold": ((PageCache, "release_hold"), nothing, "no page is leaked"),
    "a page is handed out twice": (
        (PagePool, "take"),
        lambda real, pool, count: real(pool, count) if pool.free_count != 2 else pool._free[:count],
        "a page has one (writer|owner)",
    ),
    "shifted KV is published": (
        (Region, "seal"),
        lambda real, region: (setattr(region, "exact_limit", 1 << 63), real(region)),
        "a sealed page holds the KV that its hash says",
    ),
    "tenants share": (
        (Region, "__init__"),
        lambda real, region, cache, prompt=HashedTokens(): real(region, cache, in_one_namespace(prompt)),  # noqa: B008
        "a sealed page holds|reads the KV of its own tokens",
    ),
    "a copy takes a token too many": (
        (prefix.PageCopier, "_source"),
        lambda real, *rest: (lambda source, count: (source, count + (0 < count < 9)))(*real(*rest)),
        "reads the KV of its own tokens|no request starves|all are asleep",  # the latter two if it ends the prompt
    ),
    "RAM is never trimmed": ((PageCache, "_trim_ram"), nothing, "the RAM tier keeps its budget"),
    "the disk evicts nothing": ((index.PageIndex, "total_size"), lambda *_: 0, "the disk tier keeps its budget"),
    "a finish is sent twice": (
        (engine.Engine, "step"),
        lambda real, self: (lambda outputs: outputs + [output for output in outputs if output.finish])(real(self)),
        "a request ends exactly once",
    ),
    "a dead slot's request is forgotten": (
        (Scheduler, "lose_slot"),
        lambda real, *rest: nothing(real(*rest)),
        "every request ends",
    ),
    "a newcomer jumps the queue": (
        (Queue, "_enter"),
        lambda real, queue, part, turn: real(queue, part, -turn),
        "no request starves",
    ),
    "a slot forgets the reply": (
        (Release, "kept"),
        lambda _, release, prompt: prompt.first(release.keep_tokens),
        "a slot's record is its region's",
    ),
    "a save is never finished": ((Saves, "finish"), nothing, "every save ends"),
}


PLANTED_WITH_STATE = {
    "a copy is not given back": (
        (Checkpoints, "give_back"),
        lambda real, checkpoints, state: state % 4 and real(checkpoints, state),
        "no state is leaked",
    ),
    "a checkpoint is not restored": ((Checkpoints, "restore"), nothing, "a state has seen exactly"),
    "a checkpoint outlives its pages": ((Checkpoints, "sweep"), nothing, "a checkpoint goes with its pages"),
    "a step in flight is overlooked": (
        (CheckpointedState, "lose_steps"),
        nothing,
        "no state is leaked|a checkpoint holds",
    ),
    "checkpoints take any RAM": ((Checkpoints, "_make_room"), lambda *_: True, "checkpoints keep their budget"),
}


def trusting(real, seq, chunk, answers, *rest):
    drawn = [answer.token for answer in answers[: len(chunk.checks)]]
    return real(seq, chunk._replace(tokens=chunk.tokens[:1] + drawn) if drawn else chunk, answers, *rest)


PLANTED_WITH_DRAFTS = {
    "a wrong draft is accepted": (
        (ActiveSequence, "commit"),
        trusting,
        "has seen exactly|a sealed page holds|a checkpoint holds",
    ),
    "a draft's pages are kept": ((Region, "unreserve"), nothing, "no page is leaked"),
    "a shared page of a tail is written": (
        (Ring, "begin_step"),
        lambda real, ring, batch: real(ring, [chunk for chunk in batch if not chunk.position % 64]),
        "a checkpoint holds|a state has seen exactly",
    ),
}

SUITS = [
    (PLANTED, has_every_tier_and_trouble),
    (PLANTED_WITH_STATE, has_checkpoints_and_trouble),
    (PLANTED_WITH_DRAFTS, has_drafts_and_a_tail),
]
FAULTS = {fault: (*planted, suits) for faults, suits in SUITS for fault, planted in faults.items()}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(monkeypatch, fault):
    (owner, name), faulty, claim, suits = FAULTS[fault]
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **named: faulty(real, *arguments, *named.values()))
    with pytest.raises(Violation, match=claim):
        for seed in itertools.islice(filter(suits, range(2000)), 60):
            simulate(seed)
