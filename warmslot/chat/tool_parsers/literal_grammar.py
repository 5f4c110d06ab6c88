"""Turns a tool's schema into a grammar for values that resemble JSON, but have other quotes and keys."""

import json
import re
from typing import Any, NamedTuple

from warmslot.chat.lark import Lark
from warmslot.chat.turns import Tool
from warmslot.errors import InvalidRequestError
from warmslot.structured.gbnf import quoted
from warmslot.structured.rules import json_rule
from warmslot.structured.schemas import Schema, as_list, enforceable, resolve_ref

_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_WORDS = {True: '"true" | "True"', False: '"false" | "False"', None: '"null" | "None"'}
_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_STRING_KEYWORDS = {"minLength", "maxLength", "pattern", "format"}
_UNSUPPORTED = {
    *("not", "if", "contains", "uniqueItems", "patternProperties", "propertyNames", "minProperties", "maxProperties"),
    *("dependentRequired", "dependentSchemas"),
}
_ESCAPE = r"""\\(["'\\\/bfnrt]|x[0-9a-f]{2}|u([0-9a-cA-Ce-fE-F][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2}|U000[0-9a-f]{5})"""
_BARE_KEY = r"""/[^\s:=<{}"',)\]]([^\n:=<{}]*[^\s:=<{}])?/"""  # whatever the reader takes for one key
_PLAIN_PATTERN = re.compile(r"\^(?:[\w .,:@#+*?-]|\\[dws.+-]|\[\^?(?:[\w .,:@#+-]|\\[dws.-])+\]|\{\d+(?:,\d*)?\})*\$")


class Notation(NamedTuple):
    brackets: str  # around a call's arguments
    assignment: str  # after the key of an argument
    delimiter: str = ""  # around a string in which nothing is escaped; then no key is quoted
    has_sorted_keys: bool = False


class LiteralGrammar:
    """Writes the rules for one tool. As in JSON's grammar, properties have a fixed order."""

    def __init__(self, lark: Lark, notation: Notation, tool: Tool) -> None:
        self._lark, self._notation, self._is_strict = lark, notation, tool.is_strict
        self._root = enforceable({"type": "object"} | tool.parameters, strict=tool.is_strict)
        self._tool_name = tool.name
        self._space = "" if notation.delimiter else '" "?'
        self._comma = f'"," {self._space}'

    def arguments(self) -> str:
        return self._value(self._root, are_arguments=True)

    def property(self, schema: Schema) -> str:
        return self._value(enforceable(schema, strict=self._is_strict))

    def _value(self, schema: Any, are_arguments: bool = False) -> str:
        lark, schema = self._lark, schema if isinstance(schema, dict) else {}
        if not schema:
            return lark.recursive("any", lambda: self._value({"type": _TYPES}))
        self._check(schema)
        if isinstance(ref := schema.get("$ref"), str):
            key = f"{self._tool_name} {ref} {are_arguments}"
            return lark.recursive(key, lambda: self._value(resolve_ref(self._root, ref), are_arguments))
        if not are_arguments and (values := [schema["const"]] if "const" in schema else as_list(schema.get("enum"))):
            return self._one_of(values)
        options = as_list(schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"))
        if options and "properties" not in schema:
            shared = {key: value for key, value in schema.items() if key == "type"}
            parts = (shared | option if isinstance(option, dict) else shared for option in options)
            return lark.either(self._value(part, are_arguments) for part in parts)
        if are_arguments:
            return self._object(schema, self._notation.brackets, are_arguments)
        given = schema.get("type") or ("object" if "properties" in schema else _TYPES)
        return lark.either(self._typed(schema, kind) for kind in (given if isinstance(given, list) else [given]))

    def _check(self, schema: Schema) -> None:
        unsupported = schema.keys() & _UNSUPPORTED | ({"allOf"} if len(as_list(schema.get("allOf"))) > 1 else set())
        if unsupported and self._is_strict:
            raise InvalidRequestError(f"invalid schema: this model's tool calls cannot be held to {min(unsupported)}")

    def _typed(self, schema: Schema, kind: Any) -> str:
        if kind == "object":
            return self._object(schema, "{}")
        if kind == "array":
            return self._array(schema)
        if kind == "string":
            return self._string(schema)
        if kind in ("boolean", "null"):
            return self._one_of([True, False] if kind == "boolean" else [None])
        return self._as_json(schema, kind, _NUMBER_KEYWORDS)

    def _as_json(self, schema: Schema, kind: Any, keywords: set[str]) -> str:
        own = {key: value for key, value in schema.items() if key in keywords}
        return self._lark.rule(json_rule({"type": kind} | own, strict=self._is_strict))

    def _string(self, schema: Schema) -> str:
        if delimiter := self._notation.delimiter:
            return f"{self._lark.markup(delimiter)} {unquoted_text(self._lark, schema, delimiter)}"
        if schema.keys() & _STRING_KEYWORDS:
            return self._as_json(schema, "string", _STRING_KEYWORDS)
        return self._lark.terminal(" | ".join(rf"/{quote}([^{quote}\\\n]|{_ESCAPE})*{quote}/" for quote in "\"'"))

    def _one_of(self, values: list[Any]) -> str:
        texts, lark = [value for value in values if isinstance(value, str)], self._lark
        choices = [self._constant(value) for value in values if not isinstance(value, str)]
        if texts and (delimiter := lark.markup(self._notation.delimiter)):
            choices.append(f"{delimiter} {lark.one_of(texts) if any(texts) else ''} {delimiter}")
        elif texts:
            choices.append(lark.one_of(form for text in texts for form in (repr(text), _json(text))))
        return lark.either(choices)

    def _constant(self, value: Any) -> str:
        if isinstance(value, dict):
            properties = {key: {"const": item} for key, item in value.items()}
            return self._object({"properties": properties, "required": [*value], "additionalProperties": False}, "{}")
        if isinstance(value, list):
            return f'"[" {f" {self._comma} ".join(self._one_of([item]) for item in value)} "]"'
        return self._lark.rule(_WORDS[value]) if isinstance(value, bool | None) else quoted(_json(value))

    def _array(self, schema: Schema) -> str:
        first = [self._value(part) for part in as_list(schema.get("prefixItems"))]
        low, high = _bounds(schema, "minItems", "maxItems")
        high = len(first) if schema.get("items") is False else high
        item = self._value(schema.get("items"))
        first = (first or [item])[:high]
        rest = ""
        if high is None or high > len(first):
            counts = f"{max(low - len(first), 0)},{'' if high is None else high - len(first)}"
            rest = f"({self._comma} {item}){{{counts}}}"
        for index in reversed(range(len(first))):
            rest = f"({self._comma if index else ''} {first[index]} {rest}){'?' * (index >= low)}"
        return f'"[" {rest} "]"'

    def _object(self, schema: Schema, brackets: str, are_arguments: bool = False) -> str:
        lark, notation, given = self._lark, self._notation, schema.get("properties")
        required = [key for key in as_list(schema.get("required")) if isinstance(key, str)]
        properties = (given if isinstance(given, dict) else {}).copy()
        properties |= {key: schema.get("additionalProperties") for key in required if key not in properties}
        is_bare = are_arguments or bool(notation.delimiter)
        colon = quoted(notation.assignment) if is_bare else f'":" {self._space}'
        items = [
            (
                f"{quoted(key) if is_bare else self._one_of([key])} {colon} {self._value(properties[key])}",
                key in required,
            )
            for key in (sorted(properties, key=str.lower) if notation.has_sorted_keys else properties)
        ]
        is_open = not (are_arguments and given == {})
        if (others := schema.get("additionalProperties", is_open)) is not False:
            items.append((self._other_properties(list(properties), is_bare, f"{colon} {self._value(others)}"), False))
        return f"{quoted(brackets[0])} {lark.sequence(items, self._comma)} {quoted(brackets[1])}"

    def _other_properties(self, listed: list[str], is_bare: bool, value: str) -> str:
        key = _BARE_KEY if is_bare else self._string({})
        names = listed if is_bare else [form for name in listed for form in (repr(name), _json(name))]
        key = self._lark.terminal(f"{key} & ~{self._lark.one_of(names)}") if names else key
        pair = self._lark.rule(f"{key} {value}")
        return f"{pair} ({self._comma} {pair})*"


def unquoted_text(lark: Lark, schema: Schema, closing: str) -> str:
    """Matches a string in which nothing is escaped, and its closing. It enforces a length, and a simple pattern."""
    limits, (low, high) = [], _bounds(schema, "minLength", "maxLength")
    if low or high is not None:
        limits.append(f"/(?s:.{{{low},{'' if high is None else high}}})/")
    if isinstance(pattern := schema.get("pattern"), str) and _is_plain(pattern):
        limits.append(f"/{pattern[1:-1]}/")
    if not limits:
        return lark.text_through(closing)
    return lark.text_through(closing, lark.terminal(" & ".join([*limits, lark.text_without(closing.strip())])))


def _is_plain(pattern: str) -> bool:
    """Returns whether llguidance reads the pattern as JSON Schema does. It refuses a class such as `[\\w-.]`."""
    try:
        return bool(_PLAIN_PATTERN.fullmatch(pattern) and "--" not in pattern and re.compile(pattern))
    except (re.error, OverflowError):
        return False


def _bounds(schema: Schema, low_key: str, high_key: str) -> tuple[int, int | None]:
    low, high = (count if type(count := schema.get(key)) is int and count >= 0 else None for key in (low_key, high_key))
    return low or 0, high


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
