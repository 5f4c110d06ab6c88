"""Reads arguments that are JSON, and a call that is one JSON object with a name and arguments."""

import re
from collections.abc import Container
from typing import NamedTuple, Self

import msgspec

from warmslot.chat.lark import Lark
from warmslot.chat.parser import ReplyParser
from warmslot.chat.reader import Reader, Waiting
from warmslot.chat.tool_parsers.markup import CallMarkup
from warmslot.chat.tool_parsers.patterns import CALL_ID, NAME
from warmslot.chat.turns import Tool
from warmslot.structured.rules import json_rule
from warmslot.text import json_reader


class JsonArguments:
    name = "json"
    markers = ()
    starts = ("{",)

    def read(self, reply: ReplyParser, tool: Tool) -> Waiting[bool]:
        yield from reply.reader.skip_space()
        return not reply.reader.unread or (yield from reply.reader.json_value(reply.parts.add_arguments))

    def grammar(self, lark: Lark, tool: Tool) -> str:
        return lark.rule(json_rule({"type": "object"} | tool.parameters, strict=tool.is_strict))


JSON = JsonArguments()


class CallObject(NamedTuple):
    """A call that is a JSON object. Its keys may come in any order, and others among them."""

    before: str  # the part of the call's head before the object
    after: str
    name_key: str
    argument_keys: tuple[str, ...]
    id_key: str

    @classmethod
    def find(cls, calls: CallMarkup) -> Self | None:
        before, _, start = calls.head.rpartition("{")
        end, brace, after = calls.tail.partition("}")
        name, own_id = (re.search(rf'"(\w+)":\s*"{slot}"', start + end) for slot in (NAME, CALL_ID))
        arguments = re.search(r'"(\w+)":\s*$', start)
        if calls.arguments is not JSON or NAME in before or not (brace and name and arguments):
            return None
        return cls(before, after, name[1], (arguments[1], "arguments", "parameters"), own_id[1] if own_id else "id")

    def read(self, reply: ReplyParser, names: Container[str] | None) -> Waiting[bool]:
        """Reads a call, streaming its arguments if the name comes first. Returns True if the caller is to close it."""
        reader, parts = reply.reader, reply.parts
        name = arguments = own_id = ""
        is_open = False
        if not (yield from reader.accept_after_space("{")):
            return False
        while (key := (yield from _key(reader))) is not None:
            if key in self.argument_keys and name and not is_open and (yield from reader.peek()) == "{":
                is_open = True
                parts.open_call(name)
                if not (yield from reader.json_value(parts.add_arguments)):
                    return False
            elif (value := (yield from _value(reader))) is None:
                return False
            elif key in self.argument_keys:
                arguments = "" if value == "null" else _string(value) or value
            elif key == self.name_key:
                if not (name := _string(value)) or (names is not None and name not in names):
                    return False
            elif key == self.id_key:
                own_id = _string(value)
            if not (yield from reader.accept_after_space(",")):
                break
        is_closed = yield from reader.accept_after_space("}")
        if not is_open:
            if not is_closed or not name:
                return False
            parts.open_call(name)
            parts.add_arguments(arguments)
        parts.calls[-1].own_id = own_id
        if "}" not in self.after:
            yield from reader.accept_after_space("}")  # one too many is a common slip
        return True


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
