"""What the device says the time to first token was spent on, by a clock on which each step takes a second."""

import time
from dataclasses import replace

import pytest

from tests.engine.rig import ROOMY, Rig, make_request, prompt
from warmslot.requests import TIME_PARTS


def timed_rig(monkeypatch, limits=ROOMY):
    rig = Rig(1, limits)
    monkeypatch.setattr(time, "perf_counter", lambda: float(len(rig.runner.submitted)))
    return rig


def seconds(rig, request):
    (reported,) = [output for output in rig.outputs[request.id] if output.time_parts_ms]
    assert sum(reported.time_parts_ms) == pytest.approx(reported.prompt_ms)
    return {name: ms / 1000 for name, ms in zip(TIME_PARTS, reported.time_parts_ms, strict=True) if ms}


@pytest.mark.parametrize("max_tokens", [0, 5])
def test_a_lone_prompt_has_every_step_to_itself(monkeypatch, max_tokens):
    (rig := timed_rig(monkeypatch)).run(request := make_request(prompt(0, 96), max_tokens))
    assert seconds(rig, request) == {"prefill": 3}


def test_a_shared_step_is_split_by_its_rows(monkeypatch):
    short, long = make_request(prompt(0, 40), 1), make_request(prompt(1, 56), 1)
    (rig := timed_rig(monkeypatch)).run(short, long)
    assert seconds(rig, short) == {"prefill": 1.25, "others": 0.75}
    assert seconds(rig, long) == {"prefill": 1.75, "others": 1.25}


def test_a_wait_for_pages_is_preemption(monkeypatch):
    rig = timed_rig(monkeypatch, replace(ROOMY, context_tokens=128, pages=2))
    rig.run(make_request(prompt(0, 96), 10), second := make_request(prompt(1, 96), 1))
    assert seconds(rig, second) == {"prefill": 3, "preemption": 12}
