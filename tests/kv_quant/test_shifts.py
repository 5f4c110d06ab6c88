"""Shifts of quantised KV. In a model of one layer KV depends on no other token, so a shift gives what a step does."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.rig import make_request, prompt
from tests.kv_quant.support import case, case_id
from warmslot.cache.shift.quantised import Snapshot
from warmslot.kernels.drafted_kv import row_parts
from warmslot.kernels.kv_codec import KEYS, VALUES, decode, sides
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.requests import ContextShift

pytestmark = pytest.mark.slow

FINE = [
    case("one layer", "q8_0", "bf16"),
    case("one layer", "q8_0", tail_tokens=64, tail_type="f16"),
    case("one layer", "kvarn8"),
    case("one layer", "kvarn8", "q8_0", 256),
    case("one layer", "bf16", "kvarn8"),
]
COARSE = [
    case("plain", "q4_0"),
    case("plain", "q4_0", tail_tokens=128),
    case("plain", "kvarn4", tail_tokens=256),
    case("paged window", "kvarn3", "q8_0"),
]
fine = pytest.mark.parametrize("bench", FINE, ids=case_id, indirect=True)
coarse = pytest.mark.parametrize("bench", COARSE, ids=case_id, indirect=True)
grouped = pytest.mark.parametrize("bench", [case("plain", "kvarn4")], ids=case_id, indirect=True)

HEAD, MIDDLE, END = [*prompt(0, 269), 50], [51, *prompt(1, 68), 52], [53, *prompt(2, 449)]
SEEDS = 10
MOST_TRIMMED = 2 * PAGE_TOKENS  # at the two ends of a stretch


def held(rig, kv, slot_id):
    """What a slot's pages and tail decode to, before its lease ends. A drafter's layer comes last."""
    length, pages, _ = rig.engine.regions()[slot_id]
    snapshot = Snapshot(kv, rig.runner.read_state(slot_id, length) if kv.has_state else b"", length * kv.has_state)
    snapshot.fetch(range(length), lambda index: rig.runner.read_rows(pages[index], PAGE_TOKENS), length)
    floats = [each for side in (KEYS, VALUES) for each in snapshot.floats(side, range(length))]
    for drafter, blob in row_parts(kv, snapshot.rows(range(length)).tobytes())[1:]:
        floats += [decode("q8_0", rows, drafter.paged[0].head_size, True) for rows in sides(drafter, blob)]
    return np.stack(floats)


def assert_as_if_computed(bench, rig, tokens, slot_id=0, most=0.04):
    with bench.rig(slots=1) as fresh:
        fresh.run(make_request(tokens, 0))
        expected = held(fresh, bench.kv, 0)
    errors = np.linalg.norm(held(rig, bench.kv, slot_id) - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() < most


def reusing(tokens, max_tokens=1, **fields):
    return make_request(tokens, max_tokens, cache_reuse=32, **fields)


@fine
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (HEAD + MIDDLE + END, HEAD + END),
        (HEAD + END, HEAD + MIDDLE + END),
        (HEAD[:9] + END + HEAD, HEAD[:9] + HEAD + END),
    ],
    ids=["deletion", "insertion", "reordering"],
)
def test_reused_kv_is_that_of_its_new_place(bench, old, new):
    with bench.rig(slots=1) as rig:
        rig.serve(make_request(old, 1))
        rig.run(edited := reusing([*new, 54], 130))
        last = rig.outputs[edited.id][-1]
        assert last.is_approximate and last.cached_tokens >= 720 - MOST_TRIMMED * bench.kv.format.has_groups
        assert_as_if_computed(bench, rig, edited.prompt + rig.tokens(edited)[:-1])


@fine
@pytest.mark.parametrize("checkpoints", [0, 32])
def test_a_slot_goes_on_from_shifted_kv_rewinds_it_and_shifts_it_again(bench, checkpoints):
    with bench.rig(slots=1, checkpoints=checkpoints) as rig:
        rig.serve(make_request(HEAD + MIDDLE + END, 1))
        rig.serve(reusing([*HEAD, *END, 54]))
        assert rig.serve(reusing([*HEAD, *END, 54, 55])).cached_tokens == 721
        for tokens in (HEAD + END[:420], HEAD + END[:380], HEAD + END[:40] + END[90:380], HEAD[:5] + END[90:380]):
            rig.run(turn := reusing([*tokens, 56]))
            last = rig.outputs[turn.id][-1]
            assert last.is_approximate and last.cached_tokens >= len(tokens) - MOST_TRIMMED
            assert_as_if_computed(bench, rig, turn.prompt)
            rig.end(0, 1 << 20)


@fine
@pytest.mark.parametrize(("keep", "discard"), [(0, 0), (300, 77), (350, 1000)])
def test_a_context_shift_keeps_the_start_and_the_end(bench, keep, discard):
    shift = ContextShift(keep, discard)
    with bench.rig(2, slots=1, context=640, pages=10) as rig:
        rig.run(long := make_request(prompt(0, 630), 100, context_shift=shift))
        last, history = rig.outputs[long.id][-1], long.prompt + rig.tokens(long)[:-1]
        assert (last.finish, last.is_truncated, len(history)) == ("limit", True, 729)
        assert rig.computed_tokens <= 729 + 2 * PAGE_TOKENS * bench.kv.format.has_groups
        assert_as_if_computed(bench, rig, history[:keep] + history[keep - shift.held_tokens(729, 640) :])


def test_a_drafters_keys_are_shifted_by_its_own_rope_and_drafts_change_nothing(models):
    kv_format, shift = KvFormat.of("kvarn8", "kvarn8"), ContextShift(10, 333)
    benches = models.drafted_bench("one layer", kv_format, "other rope"), models.bench("one layer", kv_format)
    results = []
    for bench in benches:
        with bench.rig(slots=1, context=768) as rig:
            rig.serve(make_request(HEAD[:50] + MIDDLE + END, 1))
            results += rig.run(long := reusing([*HEAD, *END, 54], 70, context_shift=shift))
            last, history = rig.outputs[long.id][-1], long.prompt + rig.tokens(long)[:-1]
            assert last.cached_tokens > 300 and bool(last.accepted_tokens) == (bench is benches[0])
            assert_as_if_computed(bench, rig, history[:10] + history[343:])
    assert results[0] == results[1]


def with_edits(rng, tokens):
    for _ in range(rng.randrange(3)):
        start = rng.randint(0, len(tokens))
        tokens = tokens[:start] + prompt(rng.random(), rng.choice([0, 1, 90])) + tokens[start + rng.choice([0, 70]) :]
    return [*tokens[: rng.choice([rng.randrange(630), 630, 630])], *prompt(rng.random(), rng.choice([1, 9]))]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_edits_preemptions_and_cancellations(models, seed):
    """A request is either exact, or says that it is not and holds the KV of its own tokens."""
    rng = random.Random(seed)
    bench, histories = models.bench(*rng.choice(FINE[1:])), [prompt(0, 600)] * 3
    options = {"context": 640, "pages": rng.choice([10, 14, 30]), "cache_ram_mb": rng.choice([0, -1])}
    options |= {"checkpoints": rng.choice([0, 32]), "cache_idle_slots": rng.random() < 0.5}
    with bench.rig(rng.choice([1, 2]), slots=3, **options) as rig:
        running, exact = {}, []
        for _ in range(80):
            if (slot_id := rng.randrange(3)) not in running:
                shift = rng.choice([None, ContextShift(rng.randrange(640), rng.choice([0, 5, 200]))])
                fields = {"cache_reuse": rng.choice([0, 20, 20, 20]), "context_shift": shift}
                running[slot_id] = make_request(with_edits(rng, histories[slot_id]), rng.choice([1, 12]), **fields)
                rig.begin(slot_id, running[slot_id])
            elif rng.random() < 0.15:
                rig.engine.halt(running.pop(slot_id).id)
                rig.end(slot_id, rng.choice([0, 1 << 20]))
            for last in [output for output in rig.step() if output.finish]:
                each = running.pop(last.slot_id)
                tokens = rig.engine._slots[last.slot_id].region.tokens.tolist()
                if last.is_approximate:
                    assert_as_if_computed(bench, rig, tokens[:-1], last.slot_id, most=0.08)
                else:
                    exact.append(each)
                kept_tokens = len(each.prompt) + len(rig.tokens(each)) - rng.choice([1, 1, 2])
                histories[last.slot_id] = rig.end(last.slot_id, kept_tokens) or tokens
        assert [rig.result(each) for each in exact] == bench.cold(*exact, context=640)
        rig.settle()
        assert all(rig.outputs[each.id][-1].finish for each in running.values())


@coarse
@pytest.mark.parametrize("checkpoints", [0, 32])
def test_a_shift_disturbs_no_live_sharer_and_no_later_request(bench, checkpoints):
    old, new = HEAD + MIDDLE + END, [*HEAD, *END, 54]
    sharers = [make_request([*old, 60 + n], 40) for n in range(3)]
    with bench.rig(2, checkpoints=checkpoints) as rig:
        rig.serve(make_request(old, 1))
        for slot_id, sharer in enumerate(sharers, 1):
            rig.begin(slot_id, sharer)
        while not all(map(rig.tokens, sharers)):
            rig.step()
        rig.begin(0, edited := reusing(new, 5))
        while not rig.tokens(edited):
            rig.step()
        assert len(rig.tokens(sharers[-1])) < 40
        rig.settle()
        rig.end(0, 1 << 20)
        last = rig.outputs[edited.id][-1]
        assert last.is_approximate and last.cached_tokens >= 720 - MOST_TRIMMED
        exact = [make_request([*new, *rig.tokens(edited), 55]), make_request(new), make_request([*HEAD, 56])]
        assert not any(rig.serve(each).is_approximate for each in exact)
        assert [rig.result(each) for each in sharers + exact] == bench.cold(*sharers, *exact)


@coarse
@pytest.mark.parametrize("cache_ram_mb", [0, -1])
def test_shifted_requests_are_preempted_with_unchanged_output(bench, cache_ram_mb):
    system, shift = prompt(9, 150), ContextShift(150, 100)
    requests = [make_request([*system, *prompt(seed, 290)], 150 - 50 * seed, context_shift=shift) for seed in range(2)]
    with bench.rig(2, context=448, pages=7, cache_ram_mb=cache_ram_mb) as rig:
        rig.begin(0, requests[0], reads=False)
        rig.settle()
        assert rig.outputs[requests[0].id][-1].is_approximate
        rig.begin(1, requests[1])
        rig.settle()
        rig.end(1, 1 << 20)
        rig.serve(make_request(prompt(5, 440), 1), 1)
        assert not rig.engine.regions()[0].pages
        rig.engine.acknowledge(requests[0].id, 1000)
        rig.settle()
        assert [rig.result(each) for each in requests] == bench.cold(*requests, context=448)


@grouped
@pytest.mark.parametrize("keep_tokens", [0, 1 << 20])
@pytest.mark.parametrize("steps", [1, 2, 4])
def test_a_shift_is_cancelled_half_way(bench, steps, keep_tokens):
    new = [*HEAD, *END, 54]
    with bench.rig() as rig:
        rig.serve(make_request(HEAD + MIDDLE + END, 1))
        rig.begin(1, neighbour := make_request(prompt(7), 40))
        rig.step()
        rig.begin(0, edited := reusing(new))
        rig.step(steps)
        assert not rig.tokens(edited)
        rig.end(0, keep_tokens)
        rig.serve(reusing(new))
        rig.serve(exact := make_request(new))
        assert [rig.result(neighbour), rig.result(exact)] == bench.cold(neighbour, exact)


@grouped
def test_with_nothing_to_shift_a_request_stays_exact(bench):
    with bench.rig() as rig:
        rig.serve(make_request(HEAD + END, 1))
        assert not rig.serve(branch := reusing([*HEAD, *MIDDLE], 8)).is_approximate
        assert [rig.result(branch)] == bench.cold(branch)


@pytest.mark.parametrize("bench", [case("hybrid", "kvarn4"), case("window", "kvarn4")], ids=case_id, indirect=True)
def test_other_state_is_not_shifted(bench):
    with bench.rig(context=800) as rig:
        rig.serve(make_request(HEAD + MIDDLE + END, 1))
        last = rig.serve(edited := reusing([*HEAD, *END, 54], 100, context_shift=ContextShift(0)))
        assert (last.is_approximate, last.finish) == (False, "context")
        assert [rig.result(edited)] == bench.cold(replace(edited, context_shift=None), context=800)
