"""How the front end learns at once that an actor has died, without polling it."""

import threading
from typing import ClassVar

import ray


class Watched:
    """An actor's own methods keep Ray's default group, which runs one caller's calls one at a time and in order."""

    THREADS: ClassVar = {"lifeline": 1}

    @ray.method(concurrency_group="lifeline")
    def watch(self) -> None:
        """Never returns, so the call ends only by failing with the actor."""
        threading.Event().wait()
