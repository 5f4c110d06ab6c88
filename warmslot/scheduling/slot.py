"""The state machine of one slot."""

from warmslot.engine.leases import Lease


class Slot:
    """Idle, or running one job under a lease. Every lease that it gives out is newer than those before it."""

    def __init__(self, slot_id: int, incarnation: int) -> None:
        self._lease = Lease(slot_id, incarnation, 0)
        self._job_id: int | None = None

    def begin(self, job_id: int) -> Lease:
        """Replaces the running job, if there is one: on the device, the new lease ends the old."""
        self._lease = self._lease._replace(counter=self._lease.counter + 1)
        self._job_id = job_id
        return self._lease

    def end(self, job_id: int) -> Lease | None:
        """The lease to end, or None if that job is not the one running."""
        if job_id != self._job_id:
            return None
        self._job_id = None
        return self._lease
