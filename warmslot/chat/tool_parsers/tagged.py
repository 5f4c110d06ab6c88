"""Arguments that each have tags of their own, as in <parameter=key>value</parameter>. Strings are not quoted."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from warmslot.chat.lark import Lark
from warmslot.chat.parser import ReplyParser
from warmslot.chat.reader import Emit, Waiting
from warmslot.chat.tool_parsers.literal_grammar import LiteralGrammar, unquoted_text
from warmslot.chat.tool_parsers.literals import PYTHON, WORDS, literal_as_json
from warmslot.chat.tool_parsers.patterns import TYPE, leading_space, pattern_grammar, read_pattern, sees, words
from warmslot.chat.tool_parsers.schema_types import alternatives, choices, type_of, types_of
from warmslot.chat.turns import Tool
from warmslot.structured.gbnf import quoted
from warmslot.structured.rules import json_rule
from warmslot.structured.schemas import as_list, check_optional_properties
from warmslot.text import json_reader
from warmslot.text.template import to_json


@dataclass(frozen=True)
class TaggedArguments:
    """An argument is `key_opening`, its key, `value_opening`, its value and `value_closing`."""

    key_opening: str
    value_opening: str  # if it has no TYPE slot, the schema alone gives a value its type
    value_closing: str
    separator: str
    call_tail: str  # what follows the last argument
    no_arguments: str = ""  # what stands in place of the arguments if there are none
    string_type: str = ""  # what the TYPE slot holds for a string
    writes_python: bool = False  # arrays and objects are written as Python's, not as JSON
    escapes: tuple[str, str] = ("", "")  # the markup around a string that holds special characters, such as CDATA

    name = "tagged"

    @property
    def markers(self) -> tuple[str, ...]:
        return self.key_opening, self.value_opening, self.value_closing, self.separator, *self.escapes

    @property
    def starts(self) -> tuple[str, ...]:
        return self.key_opening, *(word for word in words(self.call_tail) if word.startswith(("<", "[")))

    def read(self, reply: ReplyParser, tool: Tool) -> Waiting[bool]:
        reader, parts = reply.reader, reply.parts
        comma, unused = "{", dict.fromkeys(tool.properties)
        while (yield from sees(reader, opening := self.separator * (comma != "{") + self.key_opening)):
            yield from read_pattern(reader, opening)
            key, end = yield from reader.text_until(self.value_opening.strip()[:1])
            reader.put_back(reader.cursor() - bool(end))
            if (slots := (yield from read_pattern(reader, self.value_opening))) is None:
                return False
            parts.add_arguments(f"{comma}{to_json(key := key.strip())}: ")
            comma, types = ", ", types_of(tool.properties.get(key), tool.parameters)
            if TYPE in slots:
                types = {"string"} if slots[TYPE] == self.string_type else {"array", "object"}
            unused.pop(key, None)
            if not (yield from self._read_value(reply, types, unused, parts.add_arguments)):
                return False
        if not (yield from sees(reader, "".join(self.starts[1:2]))) and reader.is_cut:
            reader.take(len(reader.unread))
            return False
        parts.add_arguments("{}" if comma == "{" else "}")
        return True

    def _read_value(self, reply: ReplyParser, types: set[str], unused: Iterable[str], emit: Emit) -> Waiting[bool]:
        """Emits a value as JSON, and returns whether it was complete.

        A closing tag that is followed by other text is part of the value. Where tags have lines of their own and that
        one is missing, the next tag ends the value.
        """
        reader, pieces, closing = reply.reader, list[str](), self.value_closing.strip()
        if padding := self.value_opening[len(self.value_opening.rstrip()) :]:
            yield from reader.accept(padding)
        is_escaped = bool(self.escapes[0] and (yield from reader.accept(self.escapes[0])))
        is_text = is_escaped or types == {"string"}
        add = (lambda text: emit(to_json(text)[1:-1])) if is_text else pieces.append
        emit('"' * is_text)
        if is_escaped:
            yield from reply.until(self.escapes[1:], add)
        space = leading_space(self.value_closing)
        keys = (f"{self.key_opening}{key}{self.value_opening.rstrip()}" for key in unused)
        sequels = [space + sequel for sequel in (self.call_tail.strip(), *keys)] if space else []
        while end := (yield from reply.until((space + closing, closing, *sequels), add)):
            if end in sequels:
                reader.put_back(reader.cursor() - 1)
            if (yield from self._sees_sequel(reply)):
                emit('"' if is_text else _typed("".join(pieces), types))
                return True
            add(end)
        return False

    def _sees_sequel(self, reply: ReplyParser) -> Waiting[bool]:
        """Returns whether the next argument or the call's tail comes next, or as much of one as the reply has."""
        reader = reply.reader
        for start in (self.separator + self.key_opening, *self.starts[1:]):
            if (yield from sees(reader, start)):
                return True
        return reader.has_ended and any(start.strip().startswith(reader.unread.strip()) for start in self.starts)

    def grammar(self, lark: Lark, tool: Tool) -> str:
        schema, separator = tool.parameters, lark.markup(self.separator)
        if "properties" not in schema:
            opening = pattern_grammar(lark, self.value_opening, {TYPE: "/[a-z]+/"})
            key = f'{lark.markup(self.key_opening)} /[^<>"\\n]+/'
            argument = lark.rule(f"{key} {opening} {lark.text_through(self.value_closing)}")
            return f"({argument} ({separator} {argument})*)?"
        check_optional_properties(schema)
        required, before_type = as_list(schema.get("required")), self.value_opening.partition(TYPE)[0]
        items = [
            (f"{lark.markup(self.key_opening + key + before_type)} {self._value(lark, tool, part)}", key in required)
            for key, part in tool.properties.items()
        ]
        arguments = lark.sequence(items, separator)
        return f"({arguments} {quoted(self.no_arguments)}?)" if self.no_arguments and not required else arguments

    def _value(self, lark: Lark, tool: Tool, part: Any) -> str:
        """Matches an argument from its TYPE slot, or else from its value, on."""
        types, listed = types_of(part, tool.parameters), choices(part, tool.parameters)
        text = other = ""
        if listed and ("string" in types):
            text = f"{lark.one_of(listed)} {lark.markup(self.value_closing)}"
        elif "string" in types or not types:
            is_only_text = types == {"string"} and not self.escapes[0]  # a string's limits would bar the other types
            schemas = alternatives(part, tool.parameters) if is_only_text else []
            text = unquoted_text(lark, schemas[0] if len(schemas) == 1 else {}, self.value_closing)
        if types != {"string"} and (not text or TYPE in self.value_opening or (listed and "null" in types)):
            other = f"{self._literal(lark, tool, part, types)} {lark.markup(self.value_closing)}"
        if TYPE in self.value_opening:
            after_type, string = lark.markup(self.value_opening.partition(TYPE)[2]), quoted(self.string_type)
            text = text and f"{string} {after_type} {text}"
            other = other and f"{lark.terminal(f'/[a-z]{{1,8}}/ & ~{string}')} {after_type} {other}"
        return lark.either([text, other]) if text and other else text or other

    def _literal(self, lark: Lark, tool: Tool, part: Any, types: set[str]) -> str:
        if "string" in types and TYPE not in self.value_opening:
            return '"None"'
        if self.writes_python and types & {"array", "object"}:
            return LiteralGrammar(lark, PYTHON, tool).property(part)
        definitions = {key: value for key, value in tool.parameters.items() if key in ("$defs", "definitions")}
        schema = definitions | part if '"$ref"' in to_json(part) else part
        values = [lark.rule(json_rule(schema if isinstance(schema, dict) else {}, strict=tool.is_strict))]
        values += ['"True"', '"False"'] * ("boolean" in types and not choices(part, tool.parameters))
        return lark.either(values + ['"None"'] * ("null" in types))


def _typed(text: str, types: set[str]) -> str:
    """Returns the JSON for a value whose schema allows more than strings."""
    written = WORDS.get(text.strip(), text.strip())
    kind = _json_type(written)
    if not kind and types & {"array", "object"} and "string" not in types:
        kind = _json_type(written := literal_as_json(written))
    may_be_text = "string" in types or not types
    is_text = may_be_text if kind == "string" else "string" in types and kind not in types
    return to_json(text) if is_text or not kind else written


def _json_type(text: str) -> str:
    try:
        return type_of(json_reader.decode(text))
    except (msgspec.DecodeError, RecursionError):
        return ""
