"""Resuming a request from what has arrived of it, on real engines without Ray."""

import itertools
from dataclasses import replace

import pytest

from tests.engine.rig import LOOKING_BACK, PLAIN, Rig, cold, drawn, make_request, prompt
from warmslot.actors.supervision.quarantine import Quarantine
from warmslot.actors.supervision.retries import MAX_LOSSES, Loss, RetryTracker
from warmslot.cache.hashes import Identity, unpack
from warmslot.engine.messages import RequestFailure
from warmslot.requests import ContextShift, EngineOutput
from warmslot.scheduler.messages import Release, make_queued_requests


class Front:
    """Stands for the driver and its scheduler, and deals the requests out to some front ends."""

    def __init__(self, *requests, context_tokens=512, front_ends=1):
        self.heard, self.submitted = [], make_queued_requests(requests, Identity())
        self.resubmit, self.quarantine = self.submitted.extend, Quarantine(self.submitted.extend)
        self.enter_quarantine, new_id = self.quarantine.enter, itertools.count(10**6).__next__
        self.trackers = [
            RetryTracker(new_id, queued, self, self.heard.append, list, context_tokens) for _ in range(front_ends)
        ]
        self.attempts = self.trackers[0]
        for number, tracker in enumerate(self.trackers):
            tracker.open(self.submitted[number::front_ends])

    def leave_quarantine(self, attempt_id):
        self.quarantine.leave([attempt_id])

    def running(self):
        live_ids = {each.id for tracker in self.trackers for each in tracker.live_requests()}
        return [each for each in self.submitted if each.id in live_ids]

    def lose(self, attempt_ids):
        """None stands for the loss of the scheduler."""
        loss = Loss("it died", attempt_ids is not None, has_suspect=self.quarantine.lose(attempt_ids))
        for tracker in self.trackers:
            tracker.lose(attempt_ids or [each.id for each in tracker.live_requests()], loss)

    def run(self, steps, is_lost=True):
        """The running attempts, on a fresh device."""
        rig, queued_requests = Rig(2), self.running()
        for slot_id, each in enumerate(queued_requests):
            rig.begin(slot_id, replace(each.request, prompt=unpack(each.prompt.packed)))
        for _ in range(steps):
            self._receive(rig.step())
        if is_lost:
            self.lose([each.id for each in queued_requests])
            self._receive(rig.step())  # still on their way

    def _receive(self, outputs):
        for output, tracker in itertools.product(outputs, self.trackers):
            tracker.receive(output)


def queued(request):
    return make_queued_requests([request], Identity())[0]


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


@pytest.mark.parametrize("front_ends", [1, 3])
def test_quarantined_requests_run_one_at_a_time_so_only_the_culprit_is_given_up(front_ends):
    requests = [make_request(prompt(seed), 30, tenant=b"%d" % seed) for seed in range(3)]
    front = Front(*requests, front_ends=front_ends)
    for _ in range(10):
        is_poisoned = any(each.request.tenant == b"1" for each in front.running())
        front.run(0 if is_poisoned else 100, is_lost=is_poisoned)
    [loss] = [news for news in front.heard if isinstance(news, RequestFailure)]
    assert loss == RequestFailure(
        requests[1].id, "it died, and this request is given up, as it was running in 4 such failures"
    )
    for each in requests[::2]:
        assert drawn(output for output in front.heard if output.request_id == each.id) == cold(each)


def test_the_quarantine_outlasts_a_scheduler():
    front = Front(*(make_request(prompt(seed), 30) for seed in range(2)), front_ends=2)
    front.run(0), front.run(0), front.lose(None)
    for _ in range(2):
        assert len(front.running()) == 1
        front.run(100, is_lost=False)
    assert sum(bool(output.finish) for output in front.heard) == 2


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
    front.lose([each.id])
    arrive(2, b"ab"), arrive(4, b"cd", "limit")
    assert b"".join(output.embedding for output in front.heard) == b"abcd"


@pytest.mark.parametrize("front_ends", [1, 2])
def test_a_culprit_that_is_sent_again_takes_no_other_along(front_ends):
    culprit, innocent = make_request(prompt(1), 30, tenant=b"poison"), make_request(prompt(2), 30)
    front = Front(culprit, innocent, front_ends=front_ends)
    for _ in range(12):
        if sum(isinstance(news, RequestFailure) for news in front.heard) == 1 and not hasattr(front, "retry"):
            front.retry = make_queued_requests([make_request(prompt(1), 30, tenant=b"poison")], Identity())
            front.attempts.open(front.retry)
            front.submitted += front.retry
        is_poisoned = any(each.request.tenant for each in front.running())
        front.run(0 if is_poisoned else 100, is_lost=is_poisoned)
    assert sum(isinstance(news, RequestFailure) for news in front.heard) == 2
    assert drawn(output for output in front.heard if output.request_id == innocent.id) == cold(innocent)
