"""Reads text that arrives in pieces, so that a parser can be written as if it had all of it.

A parser is a generator that delegates to the reader's methods, and is suspended whenever they need more text.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from warmslot.text.detokenizer import partial_match_start

T = TypeVar("T")
Waiting = Generator[None, None, T]
Emit = Callable[[str], object]

_IN_STRING = re.compile(r'["\\\x00-\x1f]')
_IN_STRUCTURE = re.compile(r'["{}\[\]<]')
_ESCAPED = '"\\/bfnrtu'
_SCALAR_ENDS = (",", "}", "]", "<")


class Reader:
    def __init__(self) -> None:
        self.unread = ""
        self.has_ended = False
        self.is_cut = False  # the text ended before the model was done
        self.ran_out = False  # a read since this was cleared reached the end, and more text might have changed it
        self._taken: list[str] = []
        self._passing: tuple[frozenset[str], Emit] | None = None  # while `until` waits: its markers' initials

    def passes(self, text: str) -> bool:
        """Does all that the parser would, if that waits for a marker which cannot begin in the text."""
        if not (self._passing and self._passing[0].isdisjoint(text)):
            return False
        if text:
            self._taken.append(text)
            self._passing[1](text)
        return True

    def cursor(self) -> int:
        """Returns the present position, for `taken` and `put_back`. It counts reads, not characters."""
        return len(self._taken)

    def taken(self, start: int = 0, end: int | None = None) -> str:
        """Returns the text between two cursors."""
        return "".join(self._taken[start:end])

    def put_back(self, cursor: int) -> None:
        self.unread = self.taken(cursor) + self.unread
        del self._taken[cursor:]

    def take(self, count: int) -> str:
        text, self.unread = self.unread[:count], self.unread[count:]
        if text:
            self._taken.append(text)
        return text

    def peek(self) -> Waiting[str]:
        """Returns the next character without taking it, or "" at the end."""
        while not self.unread and not self.has_ended:
            yield
        self.ran_out |= not self.unread
        return self.unread[:1]

    def skip_space(self) -> Waiting[None]:
        while (yield from self.peek()).isspace():
            self.take(len(self.unread) - len(self.unread.lstrip()))

    def accept(self, *markers: str) -> Waiting[str]:
        """Takes and returns whichever marker comes next, or "". No marker may begin with another."""
        while not self.has_ended and any(marker.startswith(self.unread) for marker in markers):
            if self.unread in markers:
                break
            yield
        found = next((marker for marker in markers if self.unread.startswith(marker)), "")
        self.ran_out |= not found and any(marker.startswith(self.unread) for marker in markers)
        return self.take(len(found))

    def accept_after_space(self, *markers: str) -> Waiting[str]:
        """Works like `accept` after any whitespace, which stays unread if no marker follows it."""
        cursor = self.cursor()
        yield from self.skip_space()
        if not (found := (yield from self.accept(*markers))):
            self.put_back(cursor)
        return found

    def until(self, markers: Sequence[str], emit: Emit, *, leaves_cut_marker: bool = False) -> Waiting[str]:
        """Emits the text before the first marker, then takes that marker and returns it. Returns "" at the end."""
        while True:
            start, marker = min(((at, m) for m in markers if (at := self.unread.find(m)) >= 0), default=(-1, ""))
            if not marker:
                holds_back = not self.has_ended or (leaves_cut_marker and self.is_cut)
                start = partial_match_start(self.unread, sorted(markers)) if holds_back else len(self.unread)
            if start:
                emit(self.take(start))
            if marker or self.has_ended:
                self.ran_out |= not marker
                return self.take(len(marker))
            self._passing = None if self.unread else (frozenset(each[:1] for each in markers), emit)
            yield
            self._passing = None

    def text_until(self, *markers: str) -> Waiting[tuple[str, str]]:
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        return "".join(pieces), marker

    def json_value(self, emit: Emit) -> Waiting[bool]:
        """Emits one JSON value, escaping raw line breaks and stray backslashes. Returns False if it is left open.

        Only brackets and quotes are checked. A tag outside a string ends the value, since the model has lost count.
        """
        if (yield from self.peek()) not in ('"', "{", "["):
            text, end = yield from self.text_until(*_SCALAR_ENDS)
            self.put_back(self.cursor() - bool(end))
            emit(text.rstrip())
            return bool(end)
        depth, is_in_string = 0, False
        while (yield from self.peek()):
            found = (_IN_STRING if is_in_string else _IN_STRUCTURE).search(self.unread)
            if plain := self.take(found.start() if found else len(self.unread)):
                emit(plain)
            if not found:
                continue
            if found[0] == "<":
                return False
            char = self.take(1)
            if char == "\\":
                char += self.take(1) if (yield from self.peek()) in _ESCAPED else "\\"
            emit(char if char >= " " else f"\\u{ord(char):04x}")
            is_in_string ^= char == '"'
            depth += (char in ("{", "[")) - (char in ("}", "]"))
            if not depth and not is_in_string:
                return True
        return False
