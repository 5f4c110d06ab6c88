"""Creates Ray actor classes, and turns the failures of calls to actors into Warmslot's errors."""

import logging
from collections.abc import Awaitable
from functools import cache
from typing import Any, TypeVar

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError

from warmslot.errors import WarmslotError

logger = logging.getLogger("warmslot.runtime")

T = TypeVar("T")


class ActorLostError(Exception):
    """The front end has given up on an actor that Ray may still take for alive."""


DEATHS = (RayActorError, OutOfMemoryError, ActorLostError)
"""A call to a dead actor raises one of these. OutOfMemoryError means that Ray's memory monitor has killed it."""


@cache
def remote(actor_class: Any) -> Any:
    """Returns the Ray actor class. Its `THREADS` give the sizes of its concurrency groups, beside the default one."""
    options: dict[str, Any] = {"num_cpus": 0, "concurrency_groups": dict(actor_class.THREADS)}
    return ray.remote(**options)(actor_class)


async def answer(call: Awaitable[T], failure: type[WarmslotError], cause_of_death: str) -> T:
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
