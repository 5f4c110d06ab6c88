"""Grammars and budgets for reasoning, on the real kernels."""

import itertools
import math
import re
import threading
import time
from dataclasses import replace

import pytest

from tests.engine.rig import LOOKING_BACK, PLAIN, Rig, make_request, prompt, stateful_rig
from tests.engine.test_exactness import WEIGHTS, real_rig
from tests.structured.support import vocabulary_of
from warmslot.errors import InvalidRequestError
from warmslot.requests import ContextShift, Grammar, ReasoningBudget
from warmslot.structured import grammar_state, manager
from warmslot.structured.matcher import GrammarMatcher, GrammarTokenizer
from warmslot.structured.reasoning_budget import ReasoningCounter

END, CALL, THINK, ANSWER = range(4)
PIECES = [b"<|end|>", b"<|call|>", b"<|think|>", b"<|answer|>", b"<t>", b"</t>", b"ab", b"\xff", b"\xa9", b"\xc3"]
PIECES += [bytes([byte]) for byte in range(10, 127)]
PIECES += [f"{number}x".encode() for number in range(WEIGHTS.spec.vocab_size - len(PIECES))]
VOCABULARY = vocabulary_of(PIECES, range(4))
STOPS = frozenset({END, CALL})
LINES = r"([a-f]{2,9}=([0-9]+x|é)\n){30}"


def guided_rig(steps_in_flight, **limits):
    return real_rig(steps_in_flight, vocabulary=VOCABULARY, **limits)


def guided(source, tokens=(9, 8, 7), max_tokens=40, sampling=PLAIN[1], prefix="", **fields):
    grammar = source and Grammar(f"start: {source}", prefix)
    return make_request(list(tokens), max_tokens, sampling, grammar=grammar, **{"stop_tokens": STOPS} | fields)


def text(rig, request):
    return b"".join(PIECES[token] for token in rig.tokens(request))


def reply(request, steps_in_flight=2, **limits):
    with guided_rig(steps_in_flight, **limits) as rig:
        rig.run(request)
        assert not rig.engine.take_failures()
        return text(rig, request)


def cold(request, **limits):
    with guided_rig(1, batch_tokens=512, **limits) as rig:
        return rig.run(request)[0]


@pytest.fixture(scope="module")
def case():
    budget = ReasoningBudget(20, "", "<|answer|>", " So:<|answer|>")
    requests = [
        guided(f"/{LINES}/", prompt(0, 100), 70, LOOKING_BACK[0]),
        guided(None, prompt(1, 7), 90, replace(PLAIN[1], logit_bias=((ANSWER, -math.inf),)), reasoning_budget=budget),
        make_request(prompt(2, 63), 80),
    ]
    requests[1] = replace(requests[1], stop_tokens=frozenset())
    return requests, [cold(each) for each in requests]


@pytest.mark.parametrize("limits", [{"batch_tokens": 3}, {}, {"context_tokens": 256, "pages": 4}], ids=str)
def test_batched_chunked_preempted_and_cached(steps_in_flight, case, limits):
    requests, expected = case
    assert [len(result) for result in expected] == [70, 90, 80]
    with guided_rig(steps_in_flight, **limits) as rig:
        assert rig.run(*requests) == expected
        again = [replace(each, id=-1 - each.id) for each in requests]
        assert rig.run(*again) == expected


def test_a_first_grammar_on_a_busy_device_does_without_the_second_index(case, monkeypatch):
    requests, expected = case
    monkeypatch.setattr(GrammarTokenizer, "speed_up", None)
    with guided_rig(2) as rig:
        assert rig.run(*requests[::-1]) == expected[::-1]


def test_a_context_shift_does_not_disturb_the_grammar(steps_in_flight):
    long = guided(f"/{LINES}/", max_tokens=1000, context_shift=ContextShift(2))
    with guided_rig(steps_in_flight, context_tokens=64) as rig:
        assert rig.run(long) == [cold(long, context_tokens=64)]
        assert rig.outputs[long.id][-1].is_truncated
        assert re.fullmatch(LINES + r"<\|(end|call)\|>", text(rig, long).decode())


def test_logprobs_are_the_models_unless_they_are_asked_for_after_sampling():
    free = cold(guided(None, max_tokens=1))[0]
    assert cold(guided('"q"', max_tokens=1))[0][2] == free[2]
    letter = PIECES.index(b"q")
    assert cold(guided('"q"', max_tokens=1, post_sampling=True)) == [(letter, 0, ((letter, 0),), "limit")]


def test_a_script_of_token_ids_is_followed():
    script = [*range(4, len(PIECES)), THINK, *range(len(PIECES) - 1, 3, -1), CALL]
    source = " ".join(f"<[{token}]>" for token in script)
    assert reply(guided(source, max_tokens=-1)) == b"".join(PIECES[token] for token in script)


@pytest.mark.parametrize("stop", STOPS)
def test_every_stop_token_can_end_a_complete_reply_and_none_an_incomplete_one(stop):
    eager = replace(PLAIN[0], logit_bias=((stop, 1000.0),))
    assert re.fullmatch(rb"[a-z]{3,4}" + re.escape(PIECES[stop]), reply(guided("/[a-z]{3,}/", sampling=eager)))


def test_a_control_token_is_no_text():
    eager = replace(PLAIN[0], logit_bias=((THINK, 1000.0), (PIECES.index(b"<t>"), 500.0)))
    assert reply(guided("/.*/", max_tokens=2, sampling=eager)) == b"<t><t>"


def test_bans_hold_until_the_grammar_leaves_nothing_else():
    sampling = replace(PLAIN[1], ignore_eos=True, logit_bias=((PIECES.index(b"x"), -math.inf),))
    assert re.fullmatch(rb"y{9}xy{9}<\|(end|call)\|>", reply(guided("/[xy]{9}x[xy]{0,9}/", sampling=sampling)))


def test_a_prefix_is_consumed_first():
    assert reply(guided('<[2]> "abc" <[3]> "déf" <[0]>', prefix="<|think|>abc<|answer|>d")) == "éf<|end|>".encode()


@pytest.mark.parametrize(
    ("source", "cause", "tokens"),
    [('"q" rest\nrest: rest "b"', "no token is allowed", 1), ("undefined", "not usable", 0), ("/q+/", "ms a token", 1)],
)
def test_a_grammar_that_fails_ends_its_request_alone(steps_in_flight, case, monkeypatch, source, cause, tokens):
    [*_, other], [*_, expected] = case
    if cause == "ms a token":
        monkeypatch.setattr(grammar_state, "MAX_DEBT_S", -1)
    with guided_rig(steps_in_flight) as rig:
        failing = guided(source)
        assert rig.run(failing, other)[1] == expected
        [(request_id, error)] = rig.engine.take_failures()
        assert request_id == failing.id and isinstance(error, InvalidRequestError) and cause in str(error)
        assert len(rig.tokens(failing)) == tokens


@pytest.mark.parametrize("slow_call", ["__init__", "take"])
@pytest.mark.parametrize("is_cancelled", [False, True])
def test_others_go_on_while_a_grammar_is_stuck(steps_in_flight, case, monkeypatch, slow_call, is_cancelled):
    [first, _, other], [expected, _, expected_other] = case
    released, original = threading.Event(), getattr(GrammarMatcher, slow_call)

    def stuck(*arguments):
        assert released.wait(60)
        original(*arguments)

    monkeypatch.setattr(GrammarMatcher, slow_call, stuck)
    with guided_rig(steps_in_flight) as rig:
        rig.begin(0, first)
        rig.begin(1, other)
        while rig.step():
            pass
        assert rig.result(other) == expected_other and len(rig.tokens(first)) <= 1
        if is_cancelled:
            rig.end(0)
            rig.begin(0, first := replace(first, id=-1))
        released.set()
        rig.settle()
        assert rig.result(first) == expected


NO_STOPS = {"stop_tokens": frozenset()}


@pytest.mark.parametrize("tokens", [0, 1, 2, 7])
def test_reasoning_is_ended_when_its_tokens_are_spent(steps_in_flight, tokens):
    letters = replace(PLAIN[0], logit_bias=((PIECES.index(b"z"), 1000.0),))
    budget = ReasoningBudget(tokens, "", "</t>", ".</t><|answer|>")
    thinking = guided(None, max_tokens=tokens + 6, sampling=letters, reasoning_budget=budget)
    assert reply(thinking, steps_in_flight) == b"z" * tokens + b".</t><|answer|>zzz"


def test_a_grammar_misses_no_step_and_ends_no_overlap(monkeypatch):
    monkeypatch.setattr(grammar_state, "QUICK_S", 60)
    monkeypatch.setattr(manager, "PATIENCE_S", 60)
    requests = [guided(f"/{LINES}/", max_tokens=30), make_request(prompt(1, 5), 80, LOOKING_BACK[0])]
    with guided_rig(2) as rig:
        rig.begin(0, requests[0])
        assert rig.step() or rig.woken.wait(60)  # its first mask is not waited for
        rig.begin(1, requests[1])
        rig.settle()
        assert [rig.result(each) for each in requests] == [cold(each) for each in requests]
        steps = [at for at, batch in enumerate(rig.runner.submitted) if any(chunk.state == 0 for chunk in batch)]
        assert steps == list(range(30)) and rig.runner.late_steps == 29
        assert rig.runner.overlapped_steps == len(rig.runner.submitted) - 1


@pytest.mark.parametrize("checkpoints", [0, 32])
def test_a_state_is_taken_back_when_a_mask_comes_too_late_for_its_step(monkeypatch, checkpoints):
    take, calls = GrammarMatcher.take, itertools.count(1)

    def sometimes_slow(*arguments):
        time.sleep(0.05 * (next(calls) % 9 == 0))
        take(*arguments)

    requests = [guided("/[a-f]+/", prompt(0, 70), 30, **NO_STOPS), make_request(prompt(1), 200)]
    vocabulary = vocabulary_of(PIECES[:4] + [bytes([byte]) for byte in range(70, 116)], range(4))
    expected = Rig(1, vocabulary=vocabulary).run(*requests)
    monkeypatch.setattr(GrammarMatcher, "take", sometimes_slow)
    rig = stateful_rig(2, per_sequence=checkpoints, vocabulary=vocabulary)
    assert rig.run(*requests) == expected and len(expected[0]) == 30
    assert (rig.computed_tokens > 70 + 29 + 40 + 199) == bool(checkpoints)


def test_a_budget_delays_no_draw_while_it_cannot_fall_due():
    with guided_rig(2) as rig:
        rig.run(guided(None, reasoning_budget=ReasoningBudget(30, "", "</never>", "</never>"), **NO_STOPS))
        assert 5 < rig.runner.late_steps < 15 and rig.runner.overlapped_steps == 39


def test_under_a_grammar_the_ending_waits_until_it_is_accepted(steps_in_flight):
    source = '<[2]> "vwxyz" /[q-z]{0,99}/ <[3]> "!" <[0]>'
    stubborn = replace(PLAIN[1], logit_bias=((ANSWER, -1000.0),))
    thinking = guided(source, sampling=stubborn, reasoning_budget=ReasoningBudget(2, "<|think|>", *["<|answer|>"] * 2))
    assert reply(thinking, steps_in_flight) == b"<|think|>vwxyz<|answer|>!<|end|>"


@pytest.mark.parametrize(
    ("tokens", "pieces", "due_after"),
    [
        (0, b"<t>|a", 1),
        (2, b"\n| <|t|>a|b|c|d", 6),
        (1, b"a|<t>|b|c", None),
        (3, b"<t>|a|</|t>|b|c", None),
        (1, b"<t>|\xe2|\x82|\xac|a", 4),
        (1, b"<t>|\xe2|\xe2|\xe2", 3),
        (1, b"<t>|<|/t|>|a", None),
        (1, b"<t>|<|/|<|<", 4),
    ],
)
def test_when_a_budget_falls_due(tokens, pieces, due_after):
    counter, due = ReasoningCounter(ReasoningBudget(tokens, "<t>", "</t>", "</t>")), []
    for count, piece in enumerate(pieces.split(b"|"), 1):
        was_foreseen = counter.may_fall_due
        counter.take(piece)
        if counter.is_due:
            assert was_foreseen
            due.append(count)
    assert next(iter(due), None) == due_after
