"""Finds which types and values a schema allows, for the syntaxes that llguidance's JSON grammar does not cover."""

from typing import Any

from warmslot.structured.schemas import as_list, resolve_ref
from warmslot.text.template import to_json

_TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_MAX_SCHEMA_PARTS = 256


def alternatives(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the schemas that this one refers to or is a union of, or else the schema itself."""
    found, unseen = [], [schema]
    for _ in range(_MAX_SCHEMA_PARTS):
        if not unseen:
            break
        part = unseen.pop()
        if not isinstance(part, dict):
            continue
        options = part.get("anyOf") or part.get("oneOf") or part.get("allOf")
        if isinstance(reference := part.get("$ref"), str):
            unseen.append(resolve_ref(root, reference))
        elif isinstance(options, list) and "type" not in part:
            unseen += options
        else:
            found.append(part)
    return found


def listed(part: dict[str, Any]) -> list[Any]:
    return [part["const"]] if "const" in part else as_list(part.get("enum"))


def types_of(schema: Any, root: dict[str, Any]) -> set[str]:
    """Returns the JSON types that the schema allows, or an empty set if they are unknown."""
    types = set()
    for part in alternatives(schema, root):
        given = part.get("type") or [type_of(value) for value in listed(part)]
        types |= {"number" if name == "integer" else str(name) for name in (given if type(given) is list else [given])}
    return types


def choices(schema: Any, root: dict[str, Any]) -> list[str]:
    """Returns the text of each value that the schema allows, or [] unless it lists them all."""
    lists = [[None] if part.get("type") == "null" else listed(part) for part in alternatives(schema, root)]
    values = [value for values in lists for value in values] if all(lists) else []
    return [value if isinstance(value, str) else to_json(value) for value in values]


def type_of(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")
