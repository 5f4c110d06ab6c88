"""On the real kernels, drafts change no bit of a request's tokens or logprobs."""

import math
import threading
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from tests.engine.drafts import BY_MODEL, BY_NGRAMS, DRAFTING, Oracle, counts
from tests.engine.rig import LOOKING_BACK, PLAIN, Rig, make_request, prompt, with_states
from tests.engine.test_exactness import KV, WEIGHTS
from tests.engine.test_guidance import ANSWER, LINES, PIECES, VOCABULARY, guided
from tests.tiny_models import write_tiny_model
from warmslot.cache.checkpoints.store import CheckpointSettings
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.kv_format import KvFormat
from warmslot.loading.model import open_model
from warmslot.models.architecture import build_ops, kv_shape
from warmslot.requests import ReasoningBudget, SamplingParams
from warmslot.settings import DraftSettings, Settings
from warmslot.structured import grammar_state
from warmslot.structured.matcher import GrammarMatcher


@contextmanager
def real_rig(steps_in_flight=1, draft=DraftSettings(), weights=WEIGHTS, kv=KV, vocabulary=VOCABULARY):  # noqa: B008
    limits = with_states(DRAFTING) if kv.has_state else DRAFTING
    runner = CpuRunner(build_ops(weights, hidden_states=True), kv, limits, threads=1)
    checkpoints, sizes = CheckpointSettings(kv, 32, 50, 1 << 30), (weights.spec.vocab_size, kv.token_bytes)
    rig = Rig(steps_in_flight, limits, runner, *sizes, vocabulary, draft, checkpoints=checkpoints)
    with closing(rig.engine):
        yield rig


def cold(requests, **model):
    results = []
    for each in requests:
        with real_rig(**model) as rig:
            results += rig.run(each)
    return results


@pytest.fixture(params=["plain", "tail", "qwen3_5", "gpt_oss"], scope="module")
def model(request, tmp_path_factory):
    if request.param in ("plain", "tail"):
        return {"kv": replace(KV, format=KvFormat("bf16", "f16", 64)) if request.param == "tail" else KV}
    folder = write_tiny_model(tmp_path_factory.mktemp(request.param), request.param)
    weights = open_model(Settings.of(model=str(folder))).weights
    return {"weights": weights, "kv": kv_shape(weights.spec), "vocabulary": None}


def test_replies_and_the_turns_after_them(model, steps_in_flight):
    system = prompt(0, 70)
    requests = [make_request([*system, n], 140, sampling) for n, sampling in enumerate([*PLAIN, LOOKING_BACK[0]])]
    expected = cold(requests, **model)
    with real_rig(steps_in_flight, replace(BY_MODEL, drafters=("ngram-simple", "draft-simple")), **model) as rig:
        Oracle(rig, requests, expected)
        assert rig.run(*requests) == expected
        assert all(60 < accepted < total for total, accepted in (counts(rig, each) for each in requests))
        for slot_id in range(3):
            rig.end(slot_id, 200)
        turns = [make_request([*each.prompt, *rig.tokens(each)[:130], 9], 5, max_draft_tokens=0) for each in requests]
        assert rig.run(*turns) == cold(turns, **model)
        if not model["kv"].has_state:
            assert all(rig.outputs[each.id][-1].cached_tokens == 200 for each in turns)


@pytest.fixture
def patient(monkeypatch):
    """So that no draft depends on the clock."""
    monkeypatch.setattr(grammar_state, "LOOK_AHEAD_S", 60)
    monkeypatch.setattr(grammar_state, "QUICK_S", 60)
    monkeypatch.setattr("warmslot.structured.manager.PATIENCE_S", 60)


@pytest.fixture(scope="module")
def guided_case():
    budget, stubborn = ReasoningBudget(20, "", "<|answer|>", " So:<|answer|>"), ((ANSWER, -math.inf),)
    requests = [
        guided(f"/{LINES}/", prompt(0, 100), 90, LOOKING_BACK[0]),
        guided(
            None, prompt(1), 90, SamplingParams(seed=7, logit_bias=stubborn, ignore_eos=True), reasoning_budget=budget
        ),
        guided(
            "/[a-z :S]{5,}/ <[3]> /[0-9]{30}/",
            prompt(2),
            90,
            SamplingParams(8, logit_bias=stubborn),
            reasoning_budget=budget,
        ),
    ]
    return requests, cold(requests)


@pytest.mark.parametrize("accuracy", [0.8, 1])
def test_grammars_and_budgets(guided_case, steps_in_flight, patient, accuracy):
    requests, expected = guided_case
    assert all(ANSWER in [token for token, *_ in result] for result in expected[1:])
    with real_rig(steps_in_flight, BY_MODEL) as rig:
        Oracle(rig, requests, expected, accuracy)
        assert rig.run(*requests) == expected and not rig.engine.take_failures()
        assert all(counts(rig, each)[1] > len(rig.tokens(each)) / 2 for each in requests)


def test_a_draft_into_a_dead_end_of_the_grammar_does_not_fail_the_request(patient):
    dead_end = PIECES.index(b"q")
    each = guided(
        '/[a-p]{30}/ | /[a-p]+/ "q" rest\nrest: rest "b"', sampling=SamplingParams(0, logit_bias=((dead_end, -99),))
    )
    each = replace(each, max_tokens=20)
    with real_rig(1, BY_MODEL) as rig:
        rig.runner.runner.propose = lambda heads, lengths: [[dead_end] * lengths[0]]
        assert rig.run(each) == cold([each]) and len(rig.tokens(each)) == 20 and not rig.engine.take_failures()


def test_others_go_on_while_a_grammar_is_stuck_on_a_draft(guided_case, steps_in_flight, monkeypatch):
    requests, expected = guided_case
    released, fork = threading.Event(), GrammarMatcher.fork
    monkeypatch.setattr(grammar_state, "QUICK_S", 60)
    monkeypatch.setattr(GrammarMatcher, "fork", lambda matcher: released.wait(60) and fork(matcher))
    with real_rig(steps_in_flight, BY_MODEL) as rig:
        Oracle(rig, requests, expected)
        rig.begin(0, requests[0])
        while not rig.tokens(requests[0]):
            rig.step()
        rig.begin(1, requests[1])
        while len(rig.tokens(requests[1])) < 90:
            rig.step()
        assert len(rig.tokens(requests[0])) < 5
        released.set()
        rig.settle()
        assert [rig.result(each) for each in requests[:2]] == expected[:2]


def test_ngrams_speed_up_a_reply_that_repeats(steps_in_flight, patient):
    each = guided('("one, two, three; "){20}', max_tokens=300)
    with real_rig(steps_in_flight, BY_NGRAMS) as rig:
        assert rig.run(each) == cold([each])
        assert len(rig.runner.submitted) < 60
