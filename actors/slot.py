"""The actor that holds the lease on one KV region. There is one process for each, so its imports stay light."""

from ray.actor import ActorHandle

from warmslot.actors.lifeline import Watched
from warmslot.actors.timers import slow_ray_timers
from warmslot.scheduling.messages import Ticket
from warmslot.scheduling.slot import Slot


class SlotActor(Watched):
    """It never waits for the device, so one job can end and the next begin between the same two steps."""

    def __init__(self, slot_id: int, incarnation: int, device: ActorHandle) -> None:
        slow_ray_timers()
        self._slot = Slot(slot_id, incarnation)
        self._device = device

    def begin(self, ticket: Ticket, keep_tokens: int) -> None:
        self._device.begin.remote(self._slot.begin(ticket.job.id), ticket, keep_tokens)

    def end(self, job_id: int, keep_tokens: int) -> None:
        if lease := self._slot.end(job_id):
            self._device.end.remote(lease, keep_tokens)
