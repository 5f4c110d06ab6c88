"""Keeps the driver's record of the requests that one front end has sent to one model."""

from collections.abc import Awaitable, Sequence

from warmslot.actors.supervision.retries import Loss
from warmslot.actors.transport.token_server import Credentials
from warmslot.api.app_state import AppState
from warmslot.api.front_ends.calls import FrontEndCalls
from warmslot.api.front_ends.link import Link
from warmslot.engine.messages import RequestFailure
from warmslot.scheduler.messages import QueuedRequest, Release, Work


class Attachment:
    """The front end hears only of losses that this record has, so a submission on its way is never taken for lost."""

    def __init__(self, link: Link, number: int, key: int, app: AppState) -> None:
        self.number, self.key, self.app = number, key, app
        self._link, self._supervisor = link, app.runtime.supervisor
        self._pins: dict[int, int | None] = {}  # the slot that each open request must run in, by its id

    @property
    def lost_devices(self) -> list[int]:
        return [replica.lost_devices for replica in self._supervisor.replicas]

    def submit(self, submission: Sequence[Work]) -> Awaitable[None]:
        accepted = self._supervisor.submit(submission)
        self._pins.update((work.id, work.slot_id) for work in submission)
        return accepted

    def resubmit(self, queued_requests: list[QueuedRequest]) -> None:
        self._pins.update((queued.id, queued.slot_id) for queued in queued_requests)
        self._supervisor.resubmit(queued_requests)

    def enter_quarantine(self, queued_requests: list[QueuedRequest]) -> None:
        self._pins.update((queued.id, queued.slot_id) for queued in queued_requests)
        self._supervisor.enter_quarantine(queued_requests)

    def release(self, releases: list[Release]) -> None:
        for release in releases:
            self._pins.pop(release.request_id, None)
        self._supervisor.release(releases)

    def detach(self) -> None:
        """Cancels the open requests. Their full pages stay cached."""
        self._supervisor.front_ends.discard(self)
        self.release([Release(request_id) for request_id in self._pins])

    # What the supervisor asks and reports.

    async def expect_device(self, replica: int) -> Credentials:
        return await self._link.ask(FrontEndCalls.expect_device, self.key, replica, self.lost_devices)

    def lose(self, work_ids: Sequence[int] | None, loss: Loss) -> None:
        own = list(self._pins if work_ids is None else self._pins.keys() & work_ids)
        for request_id in own:
            del self._pins[request_id]
        self._link.tell(FrontEndCalls.lose, self.key, own, loss, self.lost_devices)

    def fail_overdue(self) -> None:
        causes = {request_id: self._supervisor.hindrance(pin) for request_id, pin in self._pins.items()}
        if failures := [RequestFailure(each, cause, is_unavailable=True) for each, cause in causes.items() if cause]:
            self._link.tell(FrontEndCalls.fail_requests, self.key, failures)
