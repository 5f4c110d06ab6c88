"""Prepares a JSON schema for llguidance: bounds it, and drops what constrains nothing or cannot be enforced."""

import re
from typing import Any
from urllib.parse import unquote

from warmslot.errors import InvalidRequestError

MAX_SCHEMA_VALUES = 100_000
MAX_SCHEMA_DEPTH = 100  # levels of objects and arrays in the schema's own JSON
MAX_OPTIONAL_PROPERTIES = 2048  # in one object; a mask's time grows with the square of their number

_ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "discriminator"}
_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_COMBINERS = {"allOf", "anyOf", "oneOf"}
_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames"} | _COMBINERS
_ABOUT_OTHER_KEYS = {"additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties"}
_ABOUT_KEYS = {"properties", "required"} | _ABOUT_OTHER_KEYS
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_NOT_REGULAR = re.compile(r"(?:^|[^\\])(?:\\\\)*(?:\(\?(?:<?[=!]|>)|\\[0-9kbBcZ])")  # lookaround and the like
_NO_REAL_BOUND = 10**18  # generators write the range of a machine's number type, for which llguidance has no regex

Schema = dict[str, Any]


def enforceable(schema: Schema, *, strict: bool) -> Schema:
    """Returns a copy of the schema that llguidance can compile, or raises InvalidRequestError."""
    _check_size(schema)
    parts: list[Schema] = []
    copy: Schema = _copied(schema, parts)
    may_close = not any(map(_merges_objects, parts))
    for part in parts:
        _relax(part, strict)
        check_optional_properties(part)
        if may_close:
            _close(part)
    if _is_endless(copy, visits_left=10 * len(parts)):
        raise InvalidRequestError("invalid schema: no value can match it, since it always contains itself by $ref")
    return copy


def check_optional_properties(schema: Schema) -> None:
    """Raises InvalidRequestError now for an object that would otherwise fail in the middle of a reply."""
    properties = schema.get("properties")
    if not isinstance(properties, dict):
        return
    optional = properties.keys() - {name for name in as_list(schema.get("required")) if isinstance(name, str)}
    if len(optional) > MAX_OPTIONAL_PROPERTIES:
        raise InvalidRequestError(
            f"invalid schema: an object has {len(optional)} optional properties; the limit is {MAX_OPTIONAL_PROPERTIES}"
        )


def _check_size(schema: Schema) -> None:
    level: list[Any] = [schema]
    count = 0
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        containers = [value for value in level if isinstance(value, dict | list)]
        if not containers:
            return
        if (count := count + sum(map(len, containers))) > MAX_SCHEMA_VALUES:
            raise InvalidRequestError(f"invalid schema: it is too large, with over {MAX_SCHEMA_VALUES} values")
        level = [item for value in containers for item in (value.values() if isinstance(value, dict) else value)]
    raise InvalidRequestError(f"invalid schema: it is nested over {MAX_SCHEMA_DEPTH} levels deep")


def _copied(schema: Any, parts: list[Schema]) -> Any:
    """Copies a schema without its annotations, and adds every subschema of the copy to `parts`."""
    if isinstance(schema, list):
        return [_copied(item, parts) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
    for key, value in copy.items():
        if key in _SCHEMAS:
            copy[key] = _copied(value, parts)
        elif key in _NAMED_SCHEMAS and isinstance(value, dict):
            copy[key] = {name: _copied(item, parts) for name, item in value.items()}
    parts.append(copy)
    return copy


def _relax(schema: Schema, strict: bool) -> None:
    if schema.get("format") not in _FORMATS:  # to JSON Schema, an unknown format is an annotation
        schema.pop("format", None)
    if isinstance(dialect := schema.get("$schema"), str) and "//json-schema.org/draft" not in dialect:
        del schema["$schema"]
    if schema.get("not") in (True, {}):
        del schema["not"]
        schema["enum"] = []
    for key, sign in (("minimum", -1), ("maximum", 1)):
        if isinstance(bound := schema.get(key), int | float) and sign * bound > _NO_REAL_BOUND:
            del schema[key]
    _list_property_names(schema)
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    pattern = schema.get("pattern")  # zod restates each format as a pattern
    if isinstance(pattern, str) and (not strict or "format" in schema) and _NOT_REGULAR.search(pattern):
        del schema["pattern"]


def _list_property_names(schema: Schema) -> None:
    """Rewrites `propertyNames`, which llguidance lacks and with which pydantic and zod describe a map's keys."""
    names = schema.get("propertyNames")
    if names in (True, {}, {"type": "string"}):
        del schema["propertyNames"]
    elif isinstance(names, dict) and names.keys() - {"type"} == {"enum"}:
        values = schema.get("additionalProperties", True)
        is_small = len(keys := as_list(names["enum"])) * len(str(values)) <= MAX_SCHEMA_VALUES
        if is_small and schema.keys().isdisjoint({"properties", "patternProperties"}):
            del schema["propertyNames"]
            schema["properties"] = {key: values for key in keys if isinstance(key, str)}
            schema["additionalProperties"] = False


def _merges_objects(schema: Schema) -> bool:
    """Returns whether the schema combines several parts, one of which may have keys that another does not list."""
    sources = len(schema.keys() & {"$ref", "anyOf", "oneOf"}) + (not _ABOUT_KEYS.isdisjoint(schema))
    return sources + len(as_list(schema.get("allOf"))) > 1


def _close(schema: Schema) -> None:
    """Forbids an object the properties that it does not list, unless it asks for them, as llama-server does."""
    properties = schema.get("properties")
    if not isinstance(properties, dict) or not properties or schema.keys() & _ABOUT_OTHER_KEYS:
        return
    if all(isinstance(name, str) and name in properties for name in as_list(schema.get("required"))):
        schema["additionalProperties"] = False


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _is_endless(root: Schema, visits_left: int) -> bool:
    """Returns whether every value of the schema is surely infinite, so that a reply would fill the context."""
    finite: set[str] = set()

    def ends(schema: Any, open_refs: tuple[str, ...]) -> bool:
        nonlocal visits_left
        visits_left -= 1
        if not isinstance(schema, dict) or visits_left < 0:
            return True
        if isinstance(ref := schema.get("$ref"), str) and ref not in finite:
            if ref in open_refs or not ends(resolve_ref(root, ref), (*open_refs, ref)):
                return False
            finite.add(ref)
        needed = list(as_list(schema.get("allOf")))
        if schema.get("type") == "object" and isinstance(properties := schema.get("properties"), dict):
            needed += [properties.get(name) for name in as_list(schema.get("required")) if isinstance(name, str)]
        elif schema.get("type") == "array" and schema.get("minItems") and "prefixItems" not in schema:
            needed.append(schema.get("items"))
        choices = [[part] for part in needed] + [as_list(schema.get(key)) for key in ("anyOf", "oneOf")]
        return all(any(ends(part, open_refs) for part in choice) for choice in choices if choice)

    try:
        return not ends(root, ())
    except RecursionError:
        return False


def resolve_ref(root: Schema, ref: str) -> Any:
    """Returns what a `$ref` points to within the root schema, or None."""
    document, _, pointer = ref.partition("#")
    anchor, *steps = unquote(pointer).split("/")
    target: Any = root if not anchor and (not document or root.get("$id") in (document, f"{document}#")) else None
    for step in steps:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target
