"""Reads a call that is a JSON object with a name and arguments, as several syntaxes have it."""

from collections.abc import Container, Sequence

import msgspec

from warmslot.chat.lark import Lark
from warmslot.chat.parser import ReplyParser
from warmslot.chat.reader import Reader, Waiting
from warmslot.chat.tool_parsers.base import arguments_grammar
from warmslot.chat.turns import Tool
from warmslot.structured.gbnf import quoted
from warmslot.text import json_reader

_ARGUMENT_KEYS = ("arguments", "parameters")


def read_json_call(reply: ReplyParser, names: Container[str] | None = None) -> Waiting[bool]:
    """Reads a call, streaming its arguments if the name comes first. Returns True if the caller is to close it."""
    reader, parts = reply.reader, reply.parts
    fields: dict[str, str] = {}
    is_open = False
    if not (yield from reader.accept_after_space("{")):
        return False
    while (key := (yield from _key(reader))) is not None:
        if key in _ARGUMENT_KEYS and "name" in fields and not is_open and (yield from reader.peek()) == "{":
            is_open = True
            parts.open_call(fields["name"])
            if not (yield from reader.json_value(parts.add_arguments)):
                return False
        elif (value := (yield from _value(reader))) is None:
            return False
        elif key in _ARGUMENT_KEYS:
            fields["arguments"] = "" if value == "null" else _string(value) or value
        elif key == "name" and not (_string(value) and (names is None or _string(value) in names)):
            return False
        else:
            fields[key] = _string(value)
        if not (yield from reader.accept_after_space(",")):
            break
    is_closed = yield from reader.accept_after_space("}")
    if not is_open:
        if not is_closed or "name" not in fields:
            return False
        parts.open_call(fields["name"])
        parts.add_arguments(fields.get("arguments", ""))
    parts.calls[-1].own_id = fields.get("id", "")
    return True


def json_call_grammar(lark: Lark, tools: Sequence[Tool], arguments_key: str) -> str:
    """Matches a call through its arguments. It starts with JSON's own lexemes, so a JSON answer can start alike."""
    start, between = " ".join(map(quoted, ("{", '"name"', ":", " "))), quoted(f', "{arguments_key}": ')
    calls = (f"{quoted(quoted(tool.name))} {between} {arguments_grammar(lark, tool)}" for tool in tools)
    return f"{start} {lark.either(calls)}"


def _key(reader: Reader) -> Waiting[str | None]:
    yield from reader.skip_space()
    if (yield from reader.peek()) != '"':
        return None
    key = yield from _value(reader)
    if key is None or not (yield from reader.accept_after_space(":")):
        return None
    yield from reader.skip_space()
    return _string(key)


def _value(reader: Reader) -> Waiting[str | None]:
    pieces: list[str] = []
    return "".join(pieces) if (yield from reader.json_value(pieces.append)) else None


def _string(value: str) -> str:
    """Decodes a JSON string. Returns "" for any other value."""
    try:
        return json_reader.decode(value, str)
    except msgspec.DecodeError:
        return ""
