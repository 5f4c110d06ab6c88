"""Resuming a request from what has arrived of it, on real engines without Ray."""

import itertools
from dataclasses import replace

import pytest

from tests.engine.rig import LOOKING_BACK, PLAIN, Rig, cold, drawn, make_request, prompt
from warmslot.actors.supervision.retries import MAX_LOSSES, RetryTracker
from warmslot.cache.hashes import Identity, unpack
from warmslot.engine.messages import RequestFailure
from warmslot.requests import ContextShift, EngineOutput
from warmslot.scheduler.messages import Release, make_queued_requests


class Front:
    def __init__(self, *requests, context_tokens=512):
        self.heard, self.submitted = [], make_queued_requests(requests, Identity())
        self.attempts = RetryTracker(
            itertools.count(10**6).__next__,
            lambda each: make_queued_requests([each], Identity())[0],
            self.submitted.extend,
            self.heard.append,
            list,
            context_tokens,
        )
        self.attempts.open(self.submitted)

    def run(self, steps, is_lost=True):
        """The live attempts, on a fresh device."""
        rig, queued_requests = Rig(2), self.attempts.live_requests()
        for slot_id, queued in enumerate(queued_requests):
            rig.begin(slot_id, replace(queued.request, prompt=unpack(queued.prompt.packed)))
        for _ in range(steps):
            for output in rig.step():
                self.attempts.receive(output)
        if is_lost:
            self.attempts.lose([queued.id for queued in queued_requests], "it died")
            for output in rig.step():  # still on their way
                self.attempts.receive(output)


@pytest.mark.parametrize("sampling", PLAIN + LOOKING_BACK)
def test_a_request_that_is_lost_again_and_again_equals_an_unbroken_one(sampling):
    front = Front(each := make_request(prompt(0, 70), 90, sampling))
    for steps in (1, 3, 25, 25, 25, 100):
        front.run(steps)
    assert drawn(front.heard) == cold(each) and {output.request_id for output in front.heard} == {each.id}
    assert front.heard[-1].read_tokens == 70 and len(front.submitted) == 6
    release = front.attempts.close(Release(each.id, 159, [token for token, *_ in cold(each)]))
    assert release.request_id == front.submitted[-1].id
    assert unpack(front.submitted[-1].prompt.packed) + release.reply == each.prompt + [
        token for token, *_ in cold(each)
    ]


def test_quarantined_requests_run_one_at_a_time_so_only_the_culprit_is_given_up():
    front = Front(*(requests := [make_request(prompt(seed), 30, tenant=b"%d" % seed) for seed in range(3)]))
    for _ in range(10):
        is_poisoned = any(queued.request.tenant == b"1" for queued in front.attempts.live_requests())
        front.run(0 if is_poisoned else 100, is_lost=is_poisoned)
    [loss] = [news for news in front.heard if isinstance(news, RequestFailure)]
    assert loss == RequestFailure(
        requests[1].id, "it died, and this request is given up, as it was running in 4 such failures"
    )
    for each in requests[::2]:
        assert drawn(output for output in front.heard if output.request_id == each.id) == cold(each)


def test_progress_between_crashes_does_not_save_a_request_for_ever():
    front = Front(make_request(prompt(0, 5), 400))
    for _ in range(MAX_LOSSES):
        assert not any(isinstance(news, RequestFailure) for news in front.heard)
        front.run(20)
    assert isinstance(front.heard[-1], RequestFailure)


def test_a_shifted_context_is_not_resumed():
    front = Front(make_request(prompt(0, 500), 100, context_shift=ContextShift(0)))
    front.run(40)
    assert front.heard[-1].cause == "it died, and a reply that has shifted its context cannot be resumed"


def test_an_embeddings_rows_arrive_once():
    front = Front(each := replace(make_request(prompt(0, 4), 0), pooling="none"))

    def arrive(read_tokens, rows, finish=None):
        output = EngineOutput(front.submitted[-1].id, 0, 0, read_tokens, 0, 0, None, None, (), finish, embedding=rows)
        front.attempts.receive(output)

    arrive(3, b"abc")
    front.attempts.lose([each.id], "it died")
    arrive(2, b"ab"), arrive(4, b"cd", "limit")
    assert b"".join(output.embedding for output in front.heard) == b"abcd"


def test_a_culprit_that_is_sent_again_takes_no_other_along():
    front = Front(make_request(prompt(1), 30, tenant=b"poison"), innocent := make_request(prompt(2), 30))
    for _ in range(12):
        if sum(isinstance(news, RequestFailure) for news in front.heard) == 1 and not hasattr(front, "retry"):
            front.retry = make_queued_requests([make_request(prompt(1), 30, tenant=b"poison")], Identity())
            front.attempts.open(front.retry)
        is_poisoned = any(queued.request.tenant for queued in front.attempts.live_requests())
        front.run(0 if is_poisoned else 100, is_lost=is_poisoned)
    assert sum(isinstance(news, RequestFailure) for news in front.heard) == 2
    assert drawn(output for output in front.heard if output.request_id == innocent.id) == cold(innocent)
