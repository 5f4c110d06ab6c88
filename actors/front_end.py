"""Starts the process of a front end, either here or as the child of an actor on another node."""

import asyncio
import os
import pickle
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from warmslot.actors.ray_host.driver import Driver
from warmslot.actors.supervision.calls import remote
from warmslot.actors.supervision.liveness import Watched
from warmslot.actors.transport.remote import on_threads, remote_call
from warmslot.errors import StartupError

KILL_TIMEOUT_S = 2


class FrontEndProcess:
    """The process reads `start` from its stdin, and ends when that is closed, as it is when its parent dies."""

    def __init__(self, module: str, start: object, descriptors: Sequence[int] = ()) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            pass_fds=descriptors,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # so that Ctrl-C reaches only the driver, which stops it in its turn
        )
        assert self._process.stdin
        pickle.dump(start, self._process.stdin)
        self._process.stdin.flush()

    def wait(self) -> None:
        self._process.wait()

    def kill(self) -> None:
        self._process.kill()
        with suppress(OSError):
            self._process.communicate()


class FrontEndActor(Watched):
    """Unlike other actors it is no part of a model, and only stands between Ray and a front end."""

    def __init__(self, module: str, start: object) -> None:
        self._process = FrontEndProcess(module, start)

    @on_threads("liveness")
    def wait(self) -> None:
        self._process.wait()

    def kill(self) -> None:
        self._process.kill()


@asynccontextmanager
async def run_on_node(
    driver: Driver, name: str, module: str, start: object, on_loss: Callable[[], None]
) -> AsyncIterator[str]:
    """Runs a front end within the block, on the node with this address or host name. The block gets the address."""
    alive = [node for node in await driver.ask(ray.nodes) if node["Alive"]]
    if not (
        node := next(
            (each for each in alive if name in (each["NodeManagerAddress"], each["NodeManagerHostname"])), None
        )
    ):
        addresses = ", ".join(sorted({each["NodeManagerAddress"] for each in alive}))
        raise StartupError(f"the cluster has no such node; its nodes are {addresses}")
    strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    starter = remote(FrontEndActor).options(scheduling_strategy=strategy, **driver.prepare_actor(may_download=False))
    actor = await driver.ask(lambda: starter.remote(module, start))
    death = asyncio.ensure_future(remote_call(actor, FrontEndActor.wait))
    death.add_done_callback(lambda _: on_loss())
    try:
        yield node["NodeManagerAddress"]
    finally:
        with suppress(RayError, TimeoutError):  # a frozen child would outlive the actor
            await asyncio.wait_for(remote_call(actor, FrontEndActor.kill), KILL_TIMEOUT_S)
        if not death.cancel() and not death.cancelled():
            death.exception()
        with suppress(StartupError):
            await driver.ask(lambda: ray.is_initialized() and ray.kill(actor))
