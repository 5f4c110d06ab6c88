"""The actor that owns the weights, the page pool and the step loop.

Whoever holds a handle to an actor imports its module. Slots do, so the engine is imported only when it is loaded.
"""

import sys
from typing import TYPE_CHECKING

import ray

from warmslot.actors.channel import DeviceEnd
from warmslot.actors.step_loop import StepLoop
from warmslot.actors.timers import slow_ray_timers
from warmslot.engine.leases import Lease
from warmslot.logs import start_logging
from warmslot.scheduling.messages import Ticket
from warmslot.settings import Settings

if TYPE_CHECKING:
    from warmslot.engine.engine import RegionStatus
    from warmslot.kernels.interface import Capacity
    from warmslot.models.config import ModelWeights


class DeviceActor:
    """Calls that wait for the end of a step have a thread of their own, so they hold up no command."""

    THREADS = ("steps", "answers")

    def __init__(self) -> None:
        slow_ray_timers()

    @ray.method(concurrency_group="steps")
    def load(self, weights: "ModelWeights", capacity: "Capacity", settings: Settings, socket_path: str) -> None:
        from warmslot.engine.loading import load_engine

        channel = DeviceEnd.connect(socket_path)
        sys.stderr = channel.receive_stderr()  # Python's alone: what Ray writes to descriptor 2 stays in its logs
        start_logging(settings.verbose)
        self._loop = StepLoop(load_engine(weights, capacity, settings), channel)

    @ray.method(concurrency_group="steps")
    def run(self) -> None:
        self._loop.run()

    def begin(self, lease: Lease, ticket: Ticket, keep_tokens: int) -> None:
        self._loop.begin(lease, ticket.unpack(), keep_tokens)

    def end(self, lease: Lease, keep_tokens: int) -> None:
        self._loop.end(lease, keep_tokens)

    @ray.method(concurrency_group="answers")
    def reap(self, slot_id: int, incarnation: int) -> int | None:
        return self._loop.reap(slot_id, incarnation).result()

    @ray.method(concurrency_group="answers")
    def regions(self) -> list["RegionStatus"]:
        return self._loop.regions().result()
