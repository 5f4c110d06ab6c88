"""Checked access to the values in a configuration."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from warmslot.errors import StartupError

T = TypeVar("T")


def all_but_every(period: int, layers: int) -> list[bool]:
    """Returns False for every `period`-th layer, and True for the others."""
    return [(layer + 1) % period != 0 for layer in range(layers)]


class Fields:
    """Checks a value only when it is asked for, since files fill the keys that they do not use with anything.

    A null counts as absent, and a key without a default is required. Every failure is a StartupError.
    """

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values, self.origin = {key: value for key, value in values.items() if value is not None}, origin

    def count(self, key: str, default: int | None = None) -> int:
        return self._get(key, default, "an integer from 1 to 4096", lambda v: type(v) is int and 1 <= v <= 4096)

    def size(self, key: str, default: int | None = None) -> int:
        return self._get(key, default, "an integer from 1 to 2^30", lambda v: type(v) is int and 1 <= v <= 2**30)

    def index(self, key: str, default: int | None = None) -> int:
        return self._get(key, default, "an integer from 0 to 2^30", lambda v: type(v) is int and 0 <= v <= 2**30)

    def number(self, key: str, default: float | None = None, above: float = -1e30) -> float:
        expected = f"a number above {above:g}"
        return float(self._get(key, default, expected, lambda v: type(v) in (int, float) and above < v <= 1e30))

    def positive(self, key: str, default: float | None = None) -> float:
        return self.number(key, default, above=0)

    def flag(self, key: str, default: bool = False) -> bool:
        return self._get(key, default, "true or false", lambda v: type(v) is bool)

    def text(self, key: str, default: str | None = None) -> str:
        return self._get(key, default, "a string", lambda v: type(v) is str)

    def items(self, key: str, kind: type[T], default: Iterable[T] = ()) -> list[T]:
        expected = f"a list of {kind.__name__}"
        return self._get(key, [*default], expected, lambda v: type(v) is list and set(map(type, v)) <= {kind})

    def section(self, key: str) -> dict[str, Any]:
        return Fields(self._get(key, {}, "an object", lambda v: type(v) is dict), self.origin).values

    def require_activation(self, key: str = "hidden_act", names: tuple[str, ...] = ("silu", "swish")) -> None:
        """Refuses any activation but one, which goes by these names."""
        if (name := self.text(key, names[0])) not in names:
            raise StartupError(f"the activation {name!r} is not supported (supported: {names[0]})")

    def _get(self, key: str, default: T | None, expected: str, is_valid: Callable[[Any], bool]) -> T:
        if key not in self.values:
            if default is None:
                raise StartupError(f"{self.origin} has no {key}")
            return default
        if not is_valid(value := self.values[key]):
            raise StartupError(f"{self.origin}: {key} must be {expected}, and is {value!r:.80}")
        return value
