"""Builds example values from the request types of the official clients."""

import collections.abc
import itertools
import json
import re
import types
import typing

import typing_extensions as extended

_UNIONS = (typing.Union, types.UnionType)
_WRAPPERS = (extended.Required, extended.NotRequired, typing.Annotated)
_SCALARS = {str: "a", int: 1, float: 0.5, bool: False, object: {}, typing.Any: {}}


def variants(kind):
    """Lists the members of a union, without None, pydantic's models or file uploads."""
    origin, arguments = extended.get_origin(kind), extended.get_args(kind)
    if isinstance(kind, extended.TypeAliasType):
        return variants(kind.__value__)
    if origin in _WRAPPERS:
        return variants(arguments[0])
    if origin in _UNIONS:
        return [variant for argument in arguments for variant in variants(argument)]
    return [kind] if origin or kind in _SCALARS or extended.is_typeddict(kind) else []


def fields(kind):
    """Maps each field of a TypedDict to its type, and whether it is required."""
    hints = extended.get_type_hints(kind, include_extras=True)
    return {name: (hint, extended.get_origin(hint) is extended.Required) for name, hint in hints.items()}


def with_distinct_names(values):
    numbers = itertools.count()
    return json.loads(re.sub('"name": "a"', lambda _: f'"name": "a{next(numbers)}"', json.dumps(values)))


def examples(kind, depth=5):
    """Yields the smallest value of each variant, and then one that differs from it for each way to fill each field."""
    for variant in variants(kind):
        origin, arguments = extended.get_origin(variant), extended.get_args(variant)
        if origin in (typing.Literal, extended.Literal):
            yield from arguments[:8]
        elif origin in (dict, collections.abc.Mapping):
            yield {}
        elif origin:
            yield from ([member] for member in examples(arguments[0], depth))
        elif variant in _SCALARS:
            yield _SCALARS[variant]
        else:
            own = fields(variant)
            least = {name: next(examples(hint, 0), None) for name, (hint, is_required) in own.items() if is_required}
            yield least
            for name, (hint, _) in own.items() if depth else ():
                yield from (least | {name: value} for value in examples(hint, depth - 1) if value != least.get(name))
