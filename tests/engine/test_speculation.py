"""Drafts in the step loop. The hash model's draws depend on each row, edit and position, and its states are checked."""

from dataclasses import replace

import pytest

from tests.engine.drafts import BY_MODEL, BY_NGRAMS, DRAFTING, Oracle, counts
from tests.engine.programs import PagedHash
from tests.engine.rig import LOOKING_BACK, PLAIN, Rig, SteadyCosts, cold, make_request, prompt, stateful_rig
from tests.engine.test_checkpoints import END, FEW, computed
from warmslot.cache.checkpoints.keys import ACKNOWLEDGE_TRAIL_TOKENS, TRAIL_LEAD_TOKENS
from warmslot.engine.sequence import MAX_LEAD_TOKENS
from warmslot.engine.speculation.speculator import PROBE_STEPS
from warmslot.kernels.interface import MAX_STEP_DRAFTS
from warmslot.kernels.sampler_io import SamplerOutput
from warmslot.requests import ContextShift, SamplingParams

LOOKING_FAR = SamplingParams(seed=6, presence_penalty=1, repeat_last_n=-1, dry_multiplier=1, dry_penalty_last_n=-1)


@pytest.fixture(params=[Rig, stateful_rig], ids=["plain", "with state"])
def new_rig(request, steps_in_flight):
    return lambda draft=BY_MODEL, **limits: request.param(steps_in_flight, replace(DRAFTING, **limits), draft=draft)


def know(rig, *requests, context_tokens=DRAFTING.context_tokens, **named):
    expected = [cold(each, context_tokens) for each in requests]
    return expected, Oracle(rig, requests, expected, **named)


def drafted(rig):
    """By each step."""
    return [sum(len(chunk.checks) for chunk in batch) for batch in rig.runner.submitted]


@pytest.mark.parametrize("limits", [{}, {"batch_tokens": 5}, {"context_tokens": 256, "pages": 4}], ids=str)
def test_every_sampler_draws_what_it_does_without_drafts(new_rig, limits):
    rig = new_rig(**limits)
    dry = replace(LOOKING_BACK[1], dry_allowed_length=0)
    for samplings in ([*PLAIN, LOOKING_BACK[0]], [dry, LOOKING_FAR, LOOKING_BACK[2]], [LOOKING_BACK[3], PLAIN[1]]):
        breakers = ((3,), (4, 5))
        requests = [
            make_request(prompt(0, 60 + 9 * n), 150, each, dry_breakers=breakers) for n, each in enumerate(samplings)
        ]
        assert know(rig, *requests)[0] == rig.run(*requests)
        for each in requests:
            total, accepted = counts(rig, each)
            assert total == 0 if each.sampling in LOOKING_BACK[2:] else 20 < accepted < total
    if not limits:
        assert any(sum(bool(chunk.checks) for chunk in batch) == 3 for batch in rig.runner.submitted)


@pytest.mark.parametrize("tokens", [1, 2, 3, 22, 23, 24])
@pytest.mark.parametrize("end", ["limit", "eos", "context"])
def test_no_draft_passes_the_end_of_a_reply(new_rig, end, tokens):
    context_tokens = 40 + tokens if end == "context" else 512
    rig, each = new_rig(context_tokens=context_tokens), make_request(prompt(0, 40), tokens if end == "limit" else -1)
    if end == "eos":
        each = replace(each, stop_tokens=frozenset([cold(each)[tokens - 1][0]]))
    expected, _ = know(rig, each, context_tokens=context_tokens, accuracy=1)
    assert rig.run(each) == expected and expected[0][-1][-1] == end
    assert counts(rig, each)[0] == counts(rig, each)[1] and rig.computed_tokens <= 40 + len(expected[0])


def test_a_context_shift_falls_at_the_same_token(steps_in_flight):
    rig = Rig(steps_in_flight, replace(DRAFTING, context_tokens=100), draft=BY_MODEL)
    each = make_request(prompt(0, 40), 300, LOOKING_BACK[0], context_shift=ContextShift(5))
    assert know(rig, each, context_tokens=100)[0] == rig.run(each)
    assert counts(rig, each)[1] > 150


def test_a_page_is_sealed_only_when_all_its_tokens_are_accepted(new_rig):
    rig, each = new_rig(), make_request(prompt(0, 50), 200)
    [expected], _ = know(rig, each, accuracy=0.7)
    whole = each.prompt + [token for token, *_ in expected]
    rig.begin(0, each)
    while rig.step():
        assert len(list(rig.engine.cache.tree)) == (50 + len(rig.tokens(each)) - 1) // 64
    rig.end(0, 1 << 20)
    assert rig.cached(whole) == 249 and rig.engine.pool.free_count == DRAFTING.pages - 4
    assert rig.run(after := make_request(whole, max_draft_tokens=0)) == [cold(after)] and counts(rig, after) == (0, 0)


def test_drafts_stay_within_the_lead(new_rig):
    rig, each = new_rig(), make_request(prompt(0), 400)
    know(rig, each, accuracy=1)
    rig.begin(0, each, reads=False)
    for taken in (0, 4, 5, 19):
        rig.engine.acknowledge(each.id, taken)
        rig.settle()
        assert len(rig.tokens(each)) == taken + (TRAIL_LEAD_TOKENS if rig.engine.checkpoints else MAX_LEAD_TOKENS)


@pytest.mark.parametrize("ending", ["limit", "stop string", "cancelled"])
def test_the_next_turn_resumes_within_a_few_tokens(steps_in_flight, ending):
    for taken in range(1, 60, 2):
        rig = stateful_rig(steps_in_flight, DRAFTING, draft=BY_MODEL)
        first = make_request(prompt(0, 50), taken if ending == "limit" else 100)
        know(rig, first, accuracy=0.95)
        rig.begin(0, first, reads=False)
        for acknowledged in range(0, taken + 1, ACKNOWLEDGE_TRAIL_TOKENS):
            rig.engine.acknowledge(first.id, acknowledged)
            rig.settle()
        rig.end(0, 0 if ending == "cancelled" else 50 + taken - 1)
        assert taken < 9 or counts(rig, first)[1] > taken / 2
        assert computed(rig, make_request([*first.prompt, *rig.tokens(first)[:taken], END], 1), 1) <= FEW + 2
        assert computed(rig, make_request(first.prompt, 1)) == 1


def test_without_checkpoints_a_slot_goes_on_from_its_own_state(steps_in_flight):
    rig, first = (
        stateful_rig(steps_in_flight, DRAFTING, per_sequence=0, draft=BY_MODEL),
        make_request(prompt(0, 50), -1),
    )
    first = replace(first, stop_tokens=frozenset([cold(first)[30][0]]))
    know(rig, first, accuracy=0.9)
    assert rig.serve(first).accepted_tokens
    assert computed(rig, make_request(first.prompt + rig.tokens(first) + [END], 1)) == 2


def test_a_drafter_that_fails_leaves_each_request_at_its_last_output(new_rig):
    rig, each = new_rig(), make_request(prompt(0, 60), 50)
    expected, oracle = know(rig, each)
    rig.runner.runner.propose = lambda *_: 1 / 0
    rig.begin(0, each)
    with pytest.raises(ZeroDivisionError):
        rig.settle()
    assert rig.engine.pool.free_count == DRAFTING.pages - 1
    rig.runner.runner.propose = oracle.propose
    rig.settle()
    assert [rig.result(each)] == expected


def test_a_step_holds_no_more_drafts_than_the_runner_takes(new_rig):
    rig = new_rig(sequences=8, batch_tokens=512)
    requests = [make_request(prompt(n), 100, SamplingParams(seed=n)) for n in range(8)]
    assert know(rig, *requests, accuracy=1)[0] == rig.run(*requests)
    assert max(drafted(rig)) == MAX_STEP_DRAFTS


@pytest.mark.parametrize(
    ("settings", "of_request", "lengths"),
    [({"max_tokens": None}, -1, {8}), ({"max_tokens": 5}, 3, {3}), ({"min_tokens": 4}, 3, set()), ({}, 0, set())],
)
def test_the_limits_of_the_server_and_of_the_request(settings, of_request, lengths):
    rig = Rig(1, DRAFTING, draft=replace(BY_MODEL, **settings))
    know(rig, each := make_request(prompt(0), 1 + 36, max_draft_tokens=of_request), accuracy=1)
    rig.run(each)
    assert set(drafted(rig)) - {0} == lengths


def test_a_model_that_is_wrong_is_only_probed_until_it_is_right_again(steps_in_flight):
    rig, each = (
        Rig(steps_in_flight, replace(DRAFTING, context_tokens=2048, pages=32), draft=BY_MODEL),
        make_request(prompt(0), -1),
    )
    vars(rig.budget.decoding).update(vars(SteadyCosts(row_s=0.001, round_s=0.002)))
    [expected], oracle = know(rig, each, context_tokens=2048, accuracy=0)
    rig.begin(0, each)
    rig.step(20)
    asked, overlapped = len(oracle.asked), rig.runner.overlapped_steps
    rig.step(4 * PROBE_STEPS)
    assert oracle.asked[asked:] == [[1]] * 4
    assert rig.runner.overlapped_steps - overlapped >= (steps_in_flight - 1) * (4 * PROBE_STEPS - 12)
    oracle.accuracy = 1
    rig.settle()
    assert rig.result(each) == expected and max(drafted(rig)) == 20


class Reciting(PagedHash):
    def __init__(self, text):
        super().__init__()
        self._text = text

    def compute(self, batch):
        return [SamplerOutput(self._text[draw.position]) for chunk in batch for draw in chunk.draws]


@pytest.mark.parametrize("draft", [BY_NGRAMS, replace(BY_MODEL, drafters=("ngram-simple", "draft-simple"))])
def test_ngrams_draft_a_copy_and_leave_new_text_alone(steps_in_flight, draft):
    original, new = list(range(100, 250)), list(range(300, 400))
    text = [*original, *new, *original[:70], 99, *original[71:]]
    rig, each = Rig(steps_in_flight, DRAFTING, Reciting(text), 400, draft=draft), make_request(original, 250)
    vars(rig.budget.decoding).update(vars(SteadyCosts(row_s=0.001, round_s=0.002)))
    rig.begin(0, each)
    rig.step(5 + 100)
    assert counts(rig, each) == (0, 0) and rig.runner.overlapped_steps >= 80 * (steps_in_flight - 1)
    rig.settle()
    assert rig.tokens(each) == text[150:] and len(rig.runner.submitted) < 5 + 100 + 25
