"""Qwen3-Coder and Qwen3.5: <function=name> with a <parameter=key> for each argument, typed by the schema alone."""

from collections.abc import Iterable
from typing import Any

import msgspec

from warmslot.chat.lark import Lark
from warmslot.chat.parser import ReplyParser
from warmslot.chat.reader import Emit, Waiting
from warmslot.chat.tool_parsers.base import GrammarSpec, ToolParser
from warmslot.chat.turns import Tool
from warmslot.structured.gbnf import quoted
from warmslot.structured.rules import json_rule
from warmslot.structured.schemas import as_list, check_optional_properties, resolve_ref
from warmslot.text import json_reader
from warmslot.text.template import to_json

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the templates write these values
_TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_MAX_SCHEMA_PARTS = 256


class QwenXmlParser(ToolParser):
    name = "qwen-xml"
    opening, closing = "<tool_call>", "</tool_call>"
    call_in_reasoning = f"{opening}\n{_FUNCTION}"
    other_openings = (_FUNCTION,)  # Qwen3-Coder often leaves the outer tag out

    def read_calls(self, reply: ReplyParser, opening: str) -> Waiting[None]:
        reader, parts = reply.reader, reply.parts
        if opening != _FUNCTION and not (yield from reader.accept_after_space(_FUNCTION)):
            return
        name, marker = yield from reader.text_until(">", "\n")
        if marker != ">" or not (name := name.strip()) or (opening == _FUNCTION and name not in reply.tools):
            return
        parts.open_call(name)
        tool = reply.tools.get(name) or Tool({"name": name})
        separator, unused = "{", dict.fromkeys(tool.properties)
        while (yield from reader.accept_after_space(_PARAMETER)):
            key, marker = yield from reader.text_until(">")
            if not marker:
                return
            parts.add_arguments(f"{separator}{to_json(key.strip())}: ")
            separator = ", "
            types = _types(tool.properties.get(key.strip()), tool.parameters)
            unused.pop(key.strip(), None)
            if not (yield from self._read_value(reply, types, unused, parts.add_arguments)):
                return
        if not (yield from reader.accept_after_space(_FUNCTION_END)) and reader.is_cut:
            reader.take(len(reader.unread))
            return
        parts.add_arguments("{}" if separator == "{" else "}")
        yield from reader.accept_after_space(self.closing)
        reply.close_call()

    def _read_value(self, reply: ReplyParser, types: set[str], unused: Iterable[str], emit: Emit) -> Waiting[bool]:
        """Emits a parameter's value as JSON, and returns whether it was complete.

        A closing tag that is followed by other text is part of the value. If the tag is missing, the next tag ends the
        value.
        """
        reader, pieces = reply.reader, list[str]()
        is_text = types == {"string"}
        add = (lambda text: emit(to_json(text)[1:-1])) if is_text else pieces.append
        emit('"' * is_text)
        yield from reader.accept("\n")
        sequels = [f"\n{_FUNCTION_END}\n{self.closing}", *(f"\n{_PARAMETER}{key}>" for key in unused)]
        while end := (yield from reply.until((f"\n{_PARAMETER_END}", _PARAMETER_END, *sequels), add)):
            if end in sequels:
                reader.put_back(reader.cursor() - 1)
            cursor = reader.cursor()
            tag = yield from reader.accept_after_space(_PARAMETER, _FUNCTION_END, self.closing)
            reader.put_back(cursor)
            rest = reader.unread.lstrip()
            if tag or (reader.has_ended and (_PARAMETER.startswith(rest) or _FUNCTION_END.startswith(rest))):
                emit('"' if is_text else _typed("".join(pieces), types))
                return True
            add(end)
        return False

    def calls_grammar(self, lark: Lark, spec: GrammarSpec) -> str:
        heads = {tool.name: quoted(f"\n{_FUNCTION}{tool.name}>\n") for tool in spec.tools}
        function = lark.either(f"{heads[tool.name]} {_parameters_grammar(lark, tool)}" for tool in spec.tools)
        ending = lark.markup(f"{_FUNCTION_END}\n{self.closing}")
        return self.repeated(lark, spec, lark.rule(f"{function} {ending}"), f"\n{self.opening}")


def _parameters_grammar(lark: Lark, tool: Tool) -> str:
    schema, ending = tool.parameters, f"\n{_PARAMETER_END}\n"
    if "properties" not in schema:
        return f'({quoted(_PARAMETER)} /[^>\\n]+/ ">\\n" {lark.text_through(ending)})*'
    check_optional_properties(schema)
    required, parameters = as_list(schema.get("required")), []
    for key, part in tool.properties.items():
        head, value = quoted(f"{_PARAMETER}{key}>\n"), _value_grammar(lark, tool, part, ending)
        parameters.append(f"({head} {value}){'' if key in required else '?'}")
    return " ".join(parameters)


def _value_grammar(lark: Lark, tool: Tool, part: Any, ending: str) -> str:
    types = _types(part, tool.parameters)
    if "string" in types or not types:
        words = _choices(part, tool.parameters)
        return lark.one_of(word + ending for word in words) if words else lark.text_through(ending)
    definitions = {key: value for key, value in tool.parameters.items() if key in ("$defs", "definitions")}
    schema = definitions | part if '"$ref"' in to_json(part) else part
    values = [lark.rule(json_rule(schema, strict=tool.is_strict))]
    values += ['"True"', '"False"'] * (types == {"boolean"} and not _choices(part, tool.parameters))
    return f"{lark.either(values)} {quoted(ending)}"


def _alternatives(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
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


def _listed(part: dict[str, Any]) -> list[Any]:
    return [part["const"]] if "const" in part else as_list(part.get("enum"))


def _types(schema: Any, root: dict[str, Any]) -> set[str]:
    """Returns the JSON types that the schema allows, or an empty set if they are unknown."""
    types = set()
    for part in _alternatives(schema, root):
        given = part.get("type") or [_type_of(value) for value in _listed(part)]
        types |= {"number" if name == "integer" else str(name) for name in (given if type(given) is list else [given])}
    return types


def _choices(schema: Any, root: dict[str, Any]) -> list[str]:
    """Returns the text of each value that the schema allows, or [] unless it lists them all."""
    lists = [[None] if part.get("type") == "null" else _listed(part) for part in _alternatives(schema, root)]
    values = [value for values in lists for value in values] if all(lists) else []
    return [value if isinstance(value, str) else to_json(value) for value in values]


def _type_of(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def _typed(text: str, types: set[str]) -> str:
    """Returns the JSON for a parameter whose schema allows more than strings."""
    written = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        kind = _type_of(json_reader.decode(written))
    except (msgspec.DecodeError, RecursionError):
        return to_json(text)
    return to_json(text) if kind == "string" or ("string" in types and kind not in types) else written
