"""How the front end learns at once that an actor has died, without polling it."""

import threading

import ray


class Watched:
    """An actor's own methods keep Ray's default group, which runs one caller's calls one at a time and in order."""

    THREADS = ("lifeline",)

    @ray.method(concurrency_group="lifeline")
    def watch(self) -> None:
        """Never returns, so the call ends only by failing with the actor."""
        threading.Event().wait()
