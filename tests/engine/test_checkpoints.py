"""Where a model with state resumes. The hash model fails any step whose state has not seen exactly its tokens."""

import itertools
import logging
from dataclasses import replace

import pytest

from tests.engine.programs import STATE
from tests.engine.rig import ROOMY, cold, make_request, prompt, stateful_rig
from warmslot.cache.checkpoints import store
from warmslot.cache.checkpoints.keys import ACKNOWLEDGE_TRAIL_TOKENS, TRAIL_LEAD_TOKENS, TRAIL_STEP_TOKENS
from warmslot.requests import ContextShift

FEW = TRAIL_STEP_TOKENS
END = 77  # of a message; the model never draws it
OPENING = [70, 71, 72]  # of a reply
LONG = replace(ROOMY, batch_tokens=512, context_tokens=8192, pages=128)


@pytest.fixture
def rig(steps_in_flight):
    return stateful_rig(steps_in_flight)


def chat(*messages, max_tokens=8):
    tokens = [token for message in messages for token in [*message, END]]
    return make_request(tokens + OPENING, max_tokens, turn_ends=frozenset([END]))


def computed(rig, each, slot_id=0):
    """Of the prompt. The reply must be the cold one, and the count of cached tokens true."""
    before = len(rig.runner.submitted)
    last = rig.serve(each, slot_id)
    chunks = [chunk for batch in rig.runner.submitted[before:] for chunk in batch]
    assert rig.result(each) == cold(each, LONG.context_tokens)
    assert last.cached_tokens == chunks[0].position
    return len(each.prompt) - last.cached_tokens


def lasting(rig):
    return sorted(each.position for each in rig.engine.checkpoints if each.is_lasting)


@pytest.mark.parametrize("reply_tokens", [1, 2, 7, 8, 9, 10, 29, 50])
@pytest.mark.parametrize("ends_by_itself", [False, True])
def test_continue_regenerate_and_the_next_turn_compute_a_few_tokens(rig, reply_tokens, ends_by_itself):
    first = make_request(prompt(0, 100), reply_tokens)
    reply = [token for token, *_ in cold(first)]
    if ends_by_itself:
        first = replace(first, max_tokens=-1, stop_tokens=frozenset(reply[-1:]))
    assert computed(rig, first) == 100
    whole = first.prompt + rig.tokens(first)
    assert computed(rig, make_request(whole + prompt(1, 20)), 1) <= 20 + FEW
    assert computed(rig, make_request(whole[:-1]), 2) <= FEW  # exactly what the slot held
    assert computed(rig, make_request(whole)) <= FEW + 1
    assert computed(rig, make_request(first.prompt)) == 1


def test_the_next_turn_starts_where_the_state_stood(rig):
    computed(rig, first := make_request(prompt(0, 100), 20))
    assert computed(rig, make_request(first.prompt + rig.tokens(first) + prompt(1, 20))) == 21


@pytest.mark.parametrize("is_cancelled", [False, True], ids=["stop string", "cancelled"])
def test_a_reply_is_rolled_back_however_far_the_device_ran_ahead(steps_in_flight, is_cancelled):
    for taken, unseen in itertools.product(range(1, 50), (0, 3, FEW)):
        rig, first = stateful_rig(steps_in_flight), make_request(prompt(0, 50), -1)
        rig.begin(0, first, reads=False)
        rig.engine.acknowledge(first.id, taken)
        rig.settle()
        assert len(rig.tokens(first)) == taken + TRAIL_LEAD_TOKENS
        rig.end(0, 0 if is_cancelled else 50 + taken - 1)
        seen = first.prompt + rig.tokens(first)[: max(0, taken - unseen)]
        assert computed(rig, make_request([*seen, END]), 1) <= FEW + 1
        assert computed(rig, make_request(first.prompt)) == 1


@pytest.mark.parametrize("stop_tokens", [9, 30, 70])
def test_a_long_stop_string_is_rolled_back(steps_in_flight, stop_tokens):
    for released in range(0, 40, 3):
        rig, first = stateful_rig(steps_in_flight), make_request(prompt(0, 50), -1)
        rig.begin(0, first, reads=False)
        for taken in range(0, released + stop_tokens + 1, ACKNOWLEDGE_TRAIL_TOKENS):
            rig.engine.acknowledge(first.id, taken, max(0, taken - released))
            rig.settle()
        rig.end(0, 50 + released + stop_tokens - 1)
        seen = first.prompt + rig.tokens(first)[:released]
        assert max(position for position in lasting(rig) if position < len(seen)) >= len(seen) - FEW
        assert computed(rig, make_request(seen), 1) <= FEW


@pytest.mark.parametrize("keep_tokens", [0, 32], ids=["cancelled", "stopped"])
def test_an_interrupted_prefill_resumes_where_it_was(rig, keep_tokens):
    first = make_request(prompt(0, 400))
    rig.begin(0, first)
    rig.step(5)
    rig.end(0, keep_tokens)
    assert computed(rig, make_request(first.prompt)) == 400 - 5 * ROOMY.batch_tokens


def test_an_edit_resumes_at_the_message_before_it(rig):
    messages = [prompt(seed, 40) for seed in range(5)]
    computed(rig, chat(*messages))
    for edited in (4, 3, 1):
        changed = chat(*messages[:edited], [*messages[edited][:10], 60, 61])
        assert len(changed.prompt) - computed(rig, changed) == 41 * edited


def test_a_template_may_rewrite_the_opening_of_the_last_reply(rig):
    computed(rig, chat(prompt(0, 90)))
    assert lasting(rig)[0] == 91
    assert computed(rig, chat(prompt(0, 90))) == len(OPENING)
    assert computed(rig, chat(prompt(0, 90), prompt(1, 20))) == 21 + len(OPENING)


def test_a_long_history_takes_few_checkpoints(steps_in_flight):
    rig = stateful_rig(steps_in_flight, LONG)
    computed(rig, chat(prompt(0, 300), *[[seed % 50] * 3 for seed in range(1500)], max_tokens=1))
    first, *rest = lasting(rig)
    assert first == 301 and 8 <= len(rest) <= 12
    assert rig.runner.runner.copies < 30


@pytest.mark.parametrize(("step_tokens", "expected"), [(100, [100, 200, 300]), (0, []), (-1, [])])
def test_intervals(steps_in_flight, step_tokens, expected):
    rig = stateful_rig(steps_in_flight, step_tokens=step_tokens)
    computed(rig, make_request(prompt(0, 350), 100))
    assert [position for position in lasting(rig) if position < 349] == expected
    assert any(400 <= position < 400 + FEW for position in lasting(rig)) == bool(expected)


def test_a_branch_is_learnt_and_the_reason_is_given(rig, caplog):
    caplog.set_level(logging.INFO)
    requests = [make_request([*prompt(0, 200), 60 + each, 1, 2], 40) for each in range(3)]
    assert [computed(rig, each) for each in requests] == [203, 203, 3]
    reason = "200 tokens are cached, but no checkpoint lies among them"
    assert [rig.outputs[each.id][-1].recompute_reason for each in requests] == ["", reason, ""]
    assert caplog.messages == [f"a prompt is computed from token 0: {reason}"]


def test_simultaneous_sharers_compute_a_prefix_once(rig):
    system = prompt(0, 150)
    requests = [
        make_request([*system, 60, *prompt(1)]),
        make_request([*system, 61, *prompt(2)]),
        make_request([*system, 61, *prompt(2)]),
    ]
    assert rig.run(*requests) == [cold(each) for each in requests]
    assert sorted(rig.outputs[each.id][-1].cached_tokens for each in requests) == [0, 150, 190]
    assert rig.computed_tokens == 191 + 41 + 1 + 3 * 7


def test_a_follower_takes_over_from_a_cancelled_leader(rig):
    leader, follower = make_request(prompt(0, 300)), make_request(prompt(0, 300))
    rig.begin(0, leader)
    rig.begin(1, follower)
    rig.step(4)
    rig.end(0)
    rig.settle()
    assert rig.result(follower) == cold(follower)
    assert rig.outputs[follower.id][-1].cached_tokens == 4 * ROOMY.batch_tokens


def test_tenants_share_none_and_cache_prompt_false_reads_none(rig):
    assert computed(rig, make_request(prompt(0, 200), cache_prompt=False)) == 200
    assert computed(rig, make_request(prompt(0, 200), tenant=b"other")) == 200
    assert computed(rig, make_request(prompt(0, 200), cache_prompt=False)) == 200
    assert computed(rig, make_request(prompt(0, 200))) == 1


def test_without_checkpoints_all_is_computed(steps_in_flight):
    rig = stateful_rig(steps_in_flight, per_sequence=0)
    assert [computed(rig, last := make_request(prompt(0, 90), 30)) for _ in range(2)] == [90, 90]
    assert "checkpoints are turned off" in rig.outputs[last.id][-1].recompute_reason
    assert not rig.runner.runner.copies


@pytest.mark.parametrize("ends_by_itself", [False, True])
def test_without_checkpoints_a_slot_still_goes_on_from_its_end(steps_in_flight, ends_by_itself):
    rig, first = stateful_rig(steps_in_flight, per_sequence=0), make_request(prompt(0, 90), 30)
    if ends_by_itself:
        first = replace(first, max_tokens=-1, stop_tokens=frozenset([cold(first)[-1][0]]))
    computed(rig, first)
    following = first.prompt + rig.tokens(first) + prompt(1, 20)
    assert computed(rig, make_request(following, 1)) == 21
    for unfit in ({"tenant": b"other"}, {"cache_prompt": False}, {"prompt": [END, *following]}, {"prompt": following}):
        assert computed(rig, each := replace(make_request([*following, END], 1), **unfit)) == len(each.prompt)
        computed(rig, make_request(following, 1))
    assert not rig.runner.runner.copies


@pytest.mark.parametrize("limits", [{"per_sequence": 12}, {"checkpoint_bytes": 8 * STATE.size}], ids=["count", "bytes"])
def test_they_thin_out_with_age(steps_in_flight, limits):
    rig, messages = stateful_rig(steps_in_flight, replace(LONG, sequences=1), **limits), [prompt(0, 200)]
    for turn in range(60):
        each = chat(*messages, max_tokens=30)
        assert computed(rig, each) <= (32 + len(OPENING) + FEW if turn else 204)
        messages += [OPENING + rig.tokens(each), prompt(turn + 1, 30)]
    kept = lasting(rig)
    gaps = [later - earlier for earlier, later in itertools.pairwise(kept)]
    assert 8 <= len(kept) <= 12 and rig.engine.checkpoints.ram_bytes <= limits.get("checkpoint_bytes", 1 << 20)
    assert kept[0] == 201 and max(gaps) < kept[-1] / 3 and sum(gaps[:3]) > 3 * sum(gaps[-3:])
    assert computed(rig, chat(*messages[:-2])) == len(OPENING)


@pytest.mark.parametrize(("lengths", "anchor_tokens"), [((40, 200), 0), ((20, 20, 200), 246)])
def test_the_end_of_a_system_prompt_outlasts_a_long_chat(steps_in_flight, lengths, anchor_tokens):
    rig, system = stateful_rig(steps_in_flight, LONG, per_sequence=8), [prompt(0, length) for length in lengths]
    messages = [*system, prompt(2, 30)]
    for turn in range(40):
        computed(rig, each := replace(chat(*messages, max_tokens=30), anchor_tokens=anchor_tokens))
        messages += [OPENING + rig.tokens(each), prompt(turn + 3, 30)]
    assert computed(rig, chat(*system, prompt(99, 30))) == 31 + len(OPENING)


@pytest.mark.parametrize("per_sequence", [4, 8])
@pytest.mark.parametrize("is_cancelled", [False, True])
def test_the_end_of_the_last_prompt_outlasts_its_reply(steps_in_flight, per_sequence, is_cancelled):
    rig, messages = stateful_rig(steps_in_flight, LONG, per_sequence, step_tokens=100), [prompt(0, 600)]
    for turn in range(6):
        each = chat(*messages, max_tokens=-1 if is_cancelled else 216)
        rig.begin(0, each, reads=False)
        rig.engine.acknowledge(each.id, 200)
        rig.settle()
        rig.end(0, 0 if is_cancelled else 1 << 20)
        assert computed(rig, chat(*messages, max_tokens=1), 1) <= FEW
        messages += [OPENING + rig.tokens(each), prompt(turn + 1, 20)]


def test_they_go_to_ram_only_when_the_device_needs_the_room_and_one_a_step(steps_in_flight, monkeypatch):
    monkeypatch.setattr(store, "MAX_MOVED_BYTES", 1)
    rig, moved = stateful_rig(steps_in_flight, LONG), []
    model, submit = rig.runner.runner, rig.runner.submit
    rig.runner.submit = lambda batch: (moved.append(model.reads + model.writes), submit(batch))
    computed(rig, make_request(prompt(0), 200))
    assert not model.reads and model.copies <= 200 / FEW + 2
    for seed in [*range(1, 30, 3)] * 2:
        requests = [make_request(prompt(seed + each), 40) for each in range(3)]
        assert rig.run(*requests) == [cold(each) for each in requests]
        for slot_id in range(3):
            rig.end(slot_id, 1 << 20)
    assert model.reads > 10 < model.writes and [rig.outputs[each.id][-1].cached_tokens for each in requests] == [39] * 3
    assert max(later - earlier for earlier, later in itertools.pairwise(moved)) <= 2  # a plan may submit nothing


def test_they_go_with_their_pages(steps_in_flight):
    rig = stateful_rig(steps_in_flight, replace(ROOMY, pages=8), step_tokens=100)
    computed(rig, make_request(prompt(0, 400)))
    computed(rig, make_request(prompt(1, 300), 1))
    assert lasting(rig) == [100, 100, 200, 299]
    assert computed(rig, make_request(prompt(0, 400))) == 300


@pytest.mark.parametrize("ram_bytes", [0, None])
@pytest.mark.parametrize("cache_prompt", [True, False])
def test_preempted_sequences_go_on_unchanged(steps_in_flight, ram_bytes, cache_prompt):
    rig = stateful_rig(steps_in_flight, replace(ROOMY, context_tokens=256, pages=4), ram_bytes=ram_bytes)
    requests = [
        make_request(prompt(seed, length), 90, cache_prompt=cache_prompt) for seed, length in enumerate((100, 7, 63))
    ]
    assert rig.run(*requests) == [cold(each) for each in requests]
    assert (rig.computed_tokens == 170 + 3 * 89) == (ram_bytes is None)


@pytest.mark.parametrize("steps", [1, 4, 20])
def test_after_a_failed_step_sequences_go_back_to_a_checkpoint(rig, monkeypatch, steps):
    requests = [make_request(prompt(0, 70), 40), make_request(prompt(1, 5), 40)]
    for slot_id, each in enumerate(requests):
        rig.begin(slot_id, each)
    rig.step(steps)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        collect = rig.runner.collect
        patch.setattr(rig.runner, "collect", lambda: (collect(), 1 / 0))
        rig.step()
    rig.settle()
    assert [rig.result(each) for each in requests] == [cold(each) for each in requests]


def test_nothing_is_shifted(rig):
    computed(rig, make_request(prompt(0, 200)))
    assert computed(rig, make_request(prompt(0, 200)[50:], cache_reuse=4)) == 150
    last = rig.serve(make_request(prompt(1, 500), 50, context_shift=ContextShift(0)))
    assert (last.finish, last.is_approximate) == ("context", False)
