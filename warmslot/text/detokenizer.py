"""Turns the bytes of a reply's tokens into text that never has to be taken back."""

import codecs
from bisect import bisect_left
from collections.abc import Iterable


class IncrementalDetokenizer:
    """Holds back an unfinished character, and text that may become a stop string. Invalid bytes give U+FFFD."""

    def __init__(self, stop_strings: Iterable[str] = ()) -> None:
        self.stop_string: str | None = None  # the stop string that ended the text
        self.decoded_chars = 0  # counts the text that is held back too
        self.held_pieces = 0  # at most this many of the last pieces have text that may become a stop string
        self._stop_strings = sorted(set(stop_strings) - {""})
        self.has_stop_strings = bool(self._stop_strings)
        self._initials = frozenset(stop[0] for stop in self._stop_strings)
        self._partial_character = b""
        self._held = ""

    def feed(self, piece: bytes, *, last: bool = False) -> str:
        """Returns the text that `piece` releases; `last` releases all. Nothing may follow that, or a stop string."""
        data = self._partial_character + piece
        text, used_bytes = codecs.utf_8_decode(data, "replace", last)
        self._partial_character = data[used_bytes:]
        self.decoded_chars += len(text)
        if not self._held and self._initials.isdisjoint(text):
            return text

        text = self._held + text
        if found := [(start, stop) for stop in self._stop_strings if (start := text.find(stop)) >= 0]:
            start, self.stop_string = min(found)
            return text[:start]
        start = len(text) if last else partial_match_start(text, self._stop_strings)
        self._held = text[start:]
        held_bytes = len(self._held.encode()) + len(self._partial_character) if self._held else 0
        self.held_pieces = min(self.held_pieces + 1, held_bytes)
        return text[:start]


def partial_match_start(text: str, sorted_markers: list[str]) -> int:
    """Returns the start of the longest end of the text with which a marker begins, or the text's length."""
    for start in range(max(0, len(text) - max(map(len, sorted_markers), default=0)), len(text)):
        tail = text[start:]
        at = bisect_left(sorted_markers, tail)  # the markers that begin with `tail` sort right after it
        if at < len(sorted_markers) and sorted_markers[at].startswith(tail):
            return start
    return len(text)
