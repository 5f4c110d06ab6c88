"""The launches that the tuner has found fastest on a GPU. Any process can import this, since it needs no torch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar


class Choice(NamedTuple):
    plan: tuple[int, ...]  # the fields of a matmul's or of attention's `Plan`
    seconds: float
    default_seconds: float


Choices = Mapping[str, Choice]
"""Each is named by an operation's shape and the size of its batch."""

_Plan = TypeVar("_Plan", bound=tuple[int, ...])


def tuned_or_first(choices: Choices, name: str, plans: Sequence[_Plan]) -> _Plan:
    """Returns the tuned plan if it is among these, so that a damaged record cannot spoil a launch."""
    wanted = choices[name].plan if name in choices else ()
    return next((plan for plan in plans if plan == wanted), plans[0])
