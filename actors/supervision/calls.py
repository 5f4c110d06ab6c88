"""How the front end makes actors and awaits them."""

import logging
from functools import cache
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError

from warmslot.errors import WarmslotError

logger = logging.getLogger("warmslot.runtime")


class ActorLostError(Exception):
    """The front end has given up on an actor that Ray may still take for alive."""


DEATHS = (RayActorError, OutOfMemoryError, ActorLostError)
"""The second is how Ray's memory monitor kills."""


@cache
def remote(actor_class: Any) -> Any:
    """The class's `THREADS` are the sizes of its concurrency groups, beside the default one."""
    options: dict[str, Any] = {"num_cpus": 0, "concurrency_groups": dict(actor_class.THREADS)}
    return ray.remote(**options)(actor_class)


async def answer(call: Any, failure: type[WarmslotError], cause_of_death: str) -> Any:
    """Awaits an actor's call, and turns Ray's pages of error into one line."""
    try:
        return await call
    except ActorLostError as error:
        raise failure(str(error)) from error
    except RayTaskError as error:
        if isinstance(error.cause, WarmslotError):
            raise error.cause from None
        logger.debug("an actor raised an error", exc_info=True)
        raise failure(f"an actor failed: {error.cause!r}") from error
    except RayError as error:
        logger.debug("an actor was lost", exc_info=True)
        if isinstance(error, RayActorError) and "ModuleNotFoundError" in (words := str(error)):
            missing = words.rpartition("ModuleNotFoundError: ")[2].partition("\n")[0]
            raise failure(f"an actor cannot import its code ({missing})") from error
        raise failure(cause_of_death) from error


async def survives(call: Any) -> bool:
    try:
        await call
    except DEATHS:
        return False
    return True
