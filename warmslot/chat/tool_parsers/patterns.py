"""Compares, reads and constrains patterns: pieces of a template's markup, with slots for what varies between calls."""

import re
from collections.abc import Iterable, Mapping
from itertools import takewhile

from warmslot.chat.lark import Lark
from warmslot.chat.reader import Reader, Waiting

# A slot is one character of Unicode's private use area.
NAME, CALL_ID, NUMBER, TYPE = SLOTS = "\ue000", "\ue001", "\ue002", "\ue003"
SLOT = re.compile(f"([{''.join(SLOTS)}])")

_WORD = rf"<[^<>\s{''.join(SLOTS)}]*>?|\[/?[A-Z][A-Z_ ]*\]|\w+|(?s:.)"
_LEXEME = rf'"\w+"|{_WORD}'  # with JSON's own lexemes, a JSON answer may start like a call
_AFTER_SLOT = '\n<>[](){}"'


def words(text: str) -> list[str]:
    """Splits markup into tags, runs of letters and single characters. Comparisons never split one of these."""
    return re.findall(_WORD, text)


def is_tag(word: str) -> bool:
    return len(word) > 2 and word[-1] in ">]"


def common_start(*texts: str) -> str:
    return "".join(_while_equal(words(text) for text in texts))


def common_end(*texts: str) -> str:
    return "".join(reversed(_while_equal(reversed(words(text)) for text in texts)))


def overlap(first: str, second: str) -> str:
    """Returns the longest start of the second text with which the first ends."""
    starts = words(second)
    return next(text for end in range(len(starts), -1, -1) if first.endswith(text := "".join(starts[:end])))


def leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def first_marker(pattern: str) -> str:
    """Returns the text by which to find the pattern: its first tag, or else all before its first slot or object."""
    first = next(iter(words(pattern.lstrip())), "")
    return first if is_tag(first) else SLOT.split(pattern)[0].partition("{")[0].strip()


def read_pattern(reader: Reader, pattern: str) -> Waiting[dict[str, str] | None]:
    """Reads the pattern, with any whitespace between its words. Returns what its slots hold, or None at a mismatch."""
    slots, parts = {}, words(pattern)
    for index, word in enumerate(parts):
        if word in SLOTS:
            yield from reader.skip_space()
            ends = _AFTER_SLOT + "".join(parts[index + 1 : index + 2])[:1]
            text, end = yield from reader.text_until(*ends)
            reader.put_back(reader.cursor() - bool(end))
            if not end or not text:
                return None
            slots[word] = text.strip()
        elif not word.isspace() and not (yield from reader.accept_after_space(word)):
            return None
    return slots


def sees(reader: Reader, pattern: str) -> Waiting[bool]:
    """Returns whether the pattern comes next, and leaves it unread."""
    cursor = reader.cursor()
    found = yield from read_pattern(reader, pattern)
    reader.put_back(cursor)
    return found is not None


def skip_pattern(reader: Reader, pattern: str) -> Waiting[bool]:
    """Reads a pattern that closes something, of which a model may leave parts out. Returns whether its end came."""
    found = False
    for word in words(pattern.rstrip()):
        if word in SLOTS:
            found = found and (yield from read_pattern(reader, word)) is not None
        elif not word.isspace():
            found = bool((yield from reader.accept_after_space(word)))
    return found


def pattern_grammar(lark: Lark, pattern: str, slots: Mapping[str, str] | None = None) -> str:
    """Matches exactly the pattern. `slots` has an expression for each slot.

    Each word is a lexeme, since llguidance does not return from a long lexeme to a shorter one that starts alike.
    """
    slots = slots or {}
    return " ".join(slots.get(piece) or lark.markup(piece, _LEXEME) for piece in SLOT.split(pattern) if piece)


def _while_equal(sequences: Iterable[Iterable[str]]) -> list[str]:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))]
