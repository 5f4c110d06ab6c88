"""Calls to actors that mypy checks, with their answers."""

from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import ray
from ray.actor import ActorHandle

A = TypeVar("A")
F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
T = TypeVar("T")


def remote_call(
    actor: "ActorHandle[A]", method: Callable[Concatenate[A, P], T], *args: P.args, **kwargs: P.kwargs
) -> Awaitable[T]:
    """Sends the call at once. Nothing need await its answer."""
    return getattr(actor, method.__name__).remote(*args, **kwargs)


def wait_for(answer: Awaitable[T], timeout_s: float | None = None) -> T:
    """Blocks for the answer of a `remote_call`."""
    return ray.get(cast("ray.ObjectRef[T]", answer), timeout=timeout_s)


def on_threads(group: str) -> Callable[[F], F]:
    """Runs an actor's method in a concurrency group. Unlike Ray's decorator, it keeps the method's type."""
    return cast("Callable[[F], F]", ray.method(concurrency_group=group))
