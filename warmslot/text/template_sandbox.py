"""Jinja's immutable sandbox, in which a template may still change the lists that it has made, as in llama.cpp."""

from typing import Any

from jinja2.runtime import Context
from jinja2.sandbox import MAX_RANGE, ImmutableSandboxedEnvironment

_LIST_METHODS = ("append", "extend", "insert", "pop", "remove")


class ReadOnlyList(list[Any]):
    """A list that a template was given. Its slices and copies are plain lists, which are the template's own."""


def read_only(value: Any) -> Any:
    """Returns a copy of a template's input in which every list is a `ReadOnlyList`."""
    if isinstance(value, dict):
        return dict(zip(value, map(read_only, value.values()), strict=True))
    if isinstance(value, list):
        return ReadOnlyList(map(read_only, value))
    return tuple(map(read_only, value)) if isinstance(value, tuple) else value


class TemplateSandbox(ImmutableSandboxedEnvironment):
    """Lets a template change any plain list, so its variables must pass through `read_only` first."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return (type(obj) is list and attr in _LIST_METHODS) or super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Holds a growing list to the limit of `range`, since a loop that appends to its own list would never end."""
        owner = getattr(function, "__self__", None)
        if type(owner) is not list:
            return super().call(context, function, *args, **kwargs)
        if function.__name__ == "extend":  # a lazy filter of the list itself would never end either
            args = tuple(map(list, args))
        limit = max(len(owner), MAX_RANGE)
        result = super().call(context, function, *args, **kwargs)
        if len(owner) > limit:
            raise OverflowError(f"a list grows to over {MAX_RANGE} items")
        return result
