"""Reads arguments that resemble JSON, and emits JSON: Python's (key='text') and Gemma 4's {key:<|"|>text<|"|>}."""

import re
from dataclasses import dataclass
from string import hexdigits

from warmslot.chat.lark import Lark
from warmslot.chat.parser import ReplyParser
from warmslot.chat.reader import Emit, Reader, Waiting
from warmslot.chat.tool_parsers.literal_grammar import LiteralGrammar, Notation
from warmslot.chat.turns import Tool
from warmslot.text.template import to_json

PYTHON = Notation(brackets="()", assignment="=")
GEMMA = Notation(brackets="{}", assignment=":", delimiter='<|"|>', has_sorted_keys=True)

WORDS = {"True": "true", "False": "false", "None": "null"}

_JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_ESCAPES = dict(zip("\\'\"/abfnrtv\n", [*"\\'\"/\a\b\f\n\r\t\v", ""], strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_AFTER_VALUE = ",)]}"


@dataclass(frozen=True)
class LiteralArguments:
    name: str
    notation: Notation

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.notation.delimiter,)

    @property
    def starts(self) -> tuple[str, ...]:
        return (self.notation.brackets[0],)

    def read(self, reply: ReplyParser, tool: Tool) -> Waiting[bool]:
        yield from reply.reader.skip_space()
        if not reply.reader.unread:
            return True
        return (yield from _read_literal(reply.reader, self.notation, reply.parts.add_arguments, are_arguments=True))

    def grammar(self, lark: Lark, tool: Tool) -> str:
        return LiteralGrammar(lark, self.notation, tool).arguments()


PYTHON_ARGUMENTS, GEMMA_ARGUMENTS = LiteralArguments("python", PYTHON), LiteralArguments("gemma4", GEMMA)


def literal_as_json(text: str) -> str:
    """Returns the JSON for a Python list or dict, or "" if the text is none."""
    reader, pieces = Reader(), list[str]()
    reader.unread, reader.has_ended = text, True
    if text.startswith(("[", "{", "(")):
        try:
            next(_read_literal(reader, PYTHON, pieces.append, are_arguments=False))
        except StopIteration as result:
            return "".join(pieces) if result.value and not reader.unread else ""
    return ""


def _read_literal(reader: Reader, notation: Notation, emit: Emit, *, are_arguments: bool) -> Waiting[bool]:
    """Emits the array or object that comes next, and returns whether it was complete. It takes either kind of quote."""
    quotes = (*filter(None, [notation.delimiter]), '"', "'")
    closings: list[str] = []  # of the arrays and objects that are open
    comma, wants_key = "", False
    while True:
        yield from reader.skip_space()
        quote = yield from reader.accept(*quotes)
        char = "" if quote else (yield from reader.peek())
        if not quote and char in ("", "<"):  # at a tag, the model has lost count
            return False
        if not quote and char in _AFTER_VALUE:
            reader.take(1)
            if char != ",":
                emit(closings.pop())
            if not closings:
                return True
            comma, wants_key = ", ", closings[-1] == "}"
            continue
        emit(comma)
        comma = ""
        if wants_key:
            if not (yield from _read_key(reader, quote, emit)):
                return False
            wants_key = False
        elif quote:
            if not (yield from _read_string(reader, quote, _AFTER_VALUE, emit)):
                return False
        elif char in "([{":
            reader.take(1)
            wants_key = char == "{" or (are_arguments and not closings)
            closings.append("}" if wants_key else "]")
            emit("{" if wants_key else "[")
        else:
            text, end = yield from reader.text_until(*_AFTER_VALUE, "<")
            if not end:
                return False
            reader.put_back(reader.cursor() - 1)
            word = WORDS.get(text.strip(), text.strip())
            emit(word if _JSON_SCALAR.fullmatch(word) else to_json(word))


def _read_key(reader: Reader, quote: str, emit: Emit) -> Waiting[bool]:
    if quote and not (yield from _read_string(reader, quote, ":=", emit)):
        return False
    key, end = yield from reader.text_until(":", "=", "<")
    if end not in (":", "="):
        reader.put_back(reader.cursor() - bool(end))
        return False
    emit(": " if quote else f"{to_json(key.strip())}: ")
    return True


def _read_string(reader: Reader, quote: str, sequels: str, emit: Emit) -> Waiting[bool]:
    """Emits a string whose opening quote has been read. A quote that none of `sequels` follows is part of it."""

    def add(text: str) -> None:
        emit(to_json(text)[1:-1])

    emit('"')
    markers = (quote, "\\") if len(quote) == 1 else (quote,)  # nothing is escaped between delimiters
    while marker := (yield from reader.until(markers, add, leaves_cut_marker=True)):
        if marker == "\\":
            emit((yield from _read_escape(reader)))
            continue
        cursor = reader.cursor()
        yield from reader.skip_space()
        sequel = yield from reader.peek()
        reader.put_back(cursor)
        if sequel in sequels:  # as is the end of the text
            emit('"')
            return True
        add(marker)
    return False


def _read_escape(reader: Reader) -> Waiting[str]:
    """Returns the JSON for what follows a backslash. As in Python, an unknown escape keeps the backslash."""
    if (char := (yield from reader.peek())) in _ESCAPES:
        return to_json(_ESCAPES[reader.take(1)])[1:-1]
    cursor, digits = reader.cursor(), ""
    if count := _HEX_DIGITS.get(char):
        reader.take(1)
        while len(digits) < count and (digit := (yield from reader.peek())) and digit in hexdigits:
            digits += reader.take(1)
        if len(digits) == count and int(digits, 16) <= 0x10FFFF:
            return to_json(chr(int(digits, 16)), ensure_ascii=True)[1:-1]
    reader.put_back(cursor)
    return "\\\\" * bool(char)
