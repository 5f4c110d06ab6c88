"""The three things that a flag can be: used, ignored or refused."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property, reduce
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from warmslot.flags.values import choice, comma_list, filled, integer, switch
from warmslot.settings import Settings

ENV_PREFIX = "LLAMA_ARG_"

Parser = Callable[[str], Any]
_PARSERS: dict[object, Parser] = {bool: switch, int: integer(0), str: filled, tuple[str, ...]: comma_list}
_TYPES = {each.name: each.type for group in (Settings(), *Settings().groups().values()) for each in fields(group)}


@dataclass(frozen=True)
class Flag:
    """One flag with all its spellings. Its `spec` is made of these words:

    -c --ctx-size    names
    !--no-slots      a name that turns a switch off
    N, [MODE]        a value, an optional value
    $BATCH           the variable, less LLAMA_ARG_ unless it starts with LLAMA_; `$` alone follows the first long name
    =f16             for a refused flag, a value that changes nothing and so passes
    """

    spec: str

    def _marked(self, mark: str) -> list[str]:
        return [word.removeprefix(mark) for word in self.spec.split() if word.startswith(mark)]

    @cached_property
    def names(self) -> list[str]:
        return [*(f"-{name}" for name in self._marked("-")), *self.negations]

    @cached_property
    def negations(self) -> list[str]:
        return self._marked("!")

    @cached_property
    def long_name(self) -> str:
        return next(name for name in self.names if name.startswith("--"))

    @cached_property
    def placeholders(self) -> list[str]:
        return [word for word in self.spec.split() if word[0] not in "-!$="]

    @cached_property
    def variables(self) -> list[str]:
        names = [name or self.long_name[2:].replace("-", "_").upper() for name in self._marked("$")]
        return [name if name.startswith("LLAMA_") else ENV_PREFIX + name for name in names]

    @cached_property
    def negating_variables(self) -> list[str]:
        return [name.replace(ENV_PREFIX, f"{ENV_PREFIX}NO_") for name in self.variables] if self.negations else []

    @property
    def usage(self) -> str:
        return " ".join([", ".join(self.names), *self.placeholders])


@dataclass(frozen=True)
class Option(Flag):
    """A flag that Warmslot acts on. `usage.describe` adds its default to its help."""

    key: str  # an option of `Settings` ("port"), a path within one ("disk.folder"), or a field of `SamplingParams`
    parse: Parser  # raises ValueError; a switch is given "on" or "off"
    help: str
    repeats: bool = False  # `parse` returns a tuple, and the tuples of all uses are joined; () starts over

    def value(self, text: str, earlier: Any) -> Any:
        """Returns the option's value after one more use, given its value from the earlier ones."""
        value = self.parse(text)
        return earlier + value if self.repeats and value else value


def option(spec: str, key: str, help: str, parse: Parser | None = None, repeats: bool = False) -> Option:
    """Declares an option of `Settings`. Unless it has a parser of its own, the type of its field chooses one."""
    if parse is None:
        name, *path = key.split(".")
        kind: Any = reduce(lambda group, field: group.__annotations__[field], path, _TYPES[name])
        if get_origin(kind) in (Union, UnionType):  # no text stands for None
            kind = get_args(kind)[0]
        parse = choice(*get_args(kind)) if get_origin(kind) is Literal else _PARSERS[kind]
    return Option(spec, key, parse, help, repeats)


@dataclass(frozen=True)
class Ignored(Flag):
    """A flag of llama-server that changes no reply. It is accepted, and a line is logged."""

    reason: str


@dataclass(frozen=True)
class Refused(Flag):
    """A flag of llama-server that stops the start, unless its value changes nothing."""

    lacking: str  # the feature that Warmslot does not support

    @property
    def neutral_values(self) -> list[str]:
        return self._marked("=")
