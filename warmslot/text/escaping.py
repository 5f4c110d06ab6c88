"""Keeps the control tokens that a client's text spells from becoming real ones in a chat's prompt.

The text is escaped before the template sees it: a mark goes inside each spelling, so that the tokenizer does not match
it. `Tokenizer.encode_escaped` then drops the marks and spells the text with ordinary tokens. A mark anywhere else
changes nothing, and a client gains nothing by writing one.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import groupby, islice
from typing import Any

from warmslot.errors import InvalidRequestError

MARK = "9604718253086"
"""Digits survive a template's `tojson`, `string` and `upper`. The first digit is unique, so two marks never overlap.

Stored replies contain the mark, so it cannot change.
"""

MAX_SPELLINGS = 2**20  # in one text; each takes memory, and no context could hold more
_SLICE_CHARS = 2**16  # a text is searched in slices, since one search holds the GIL throughout


class Escaper:
    """Marks the spellings of one vocabulary's control tokens in a text."""

    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        self.control_tokens = control_tokens
        spellings = sorted({text for text in control_tokens if len(text) > 1})
        self._longest = max(map(len, [*spellings, MARK]))
        self._exact = re.compile(_trie(spellings) or "(?!)")
        # A template may change a text's case, strip it, and put its own brackets around it.
        spellings = sorted({text.lower() for text in [*spellings, MARK]})
        self._whole = re.compile(_trie(spellings), re.IGNORECASE)
        self._starts = {text[:end] for text in spellings if text != MARK for end in range(1, len(text))}
        self._initials = re.compile("|".join(re.escape(start) for start in self._starts if len(start) == 1) or "(?!)")
        rests = sorted({text[1:] for text in spellings if text != MARK and len(text) > 2})
        self._rests = re.compile(_trie(rests) or "(?!)", re.IGNORECASE)
        self._insides = {rest[:-1] for rest in rests if not rest[:-1].isalpha()}  # templates test for plain words

    def text(self, text: str) -> str:
        """Marks each control token, and a part of one at either end, which the template's own text could complete."""
        found = (match.end() - 1 for match in self._matches(self._whole, text))
        offsets = sorted({*islice(found, MAX_SPELLINGS + 1), *self._edges(text)})
        if len(offsets) > MAX_SPELLINGS:
            raise InvalidRequestError(f"a text spells over {MAX_SPELLINGS} control tokens")
        if not offsets:
            return text
        return MARK.join([text[start:end] for start, end in zip([0, *offsets], [*offsets, len(text)], strict=True)])

    def enclosed(self, text: str) -> str:
        """Escapes a text that may stand inside a control token, such as `end` in `<|{role}|>`."""
        return re.sub(r"(?=\W)|\Z", MARK, self.text(text))

    def value(self, value: Any) -> Any:
        """Returns a copy of a JSON value with every string escaped, keys included."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.text(key): self.value(item) for key, item in value.items()}
        return [self.value(item) for item in value] if isinstance(value, list) else value

    def count(self, text: str) -> int:
        """Counts the control tokens that the tokenizer would match in the text."""
        return sum(1 for _ in self._matches(self._exact, text))

    def _edges(self, text: str) -> Iterator[int]:
        """Yields the offsets at which to mark a partial control token at the start or the end of the text."""
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        if rest := self._rests.match(text, start):  # as in `|im_end|>`, which may follow a `<`
            yield rest.end() - 1
        if end - start < self._longest and text[start:end].lower() in self._insides:  # as in `|im_end|`
            yield end
        for initial in self._initials.finditer(text, max(0, end - self._longest), end):
            if text[initial.start() : end].lower() in self._starts:  # as in `<|im_`
                yield end

    def _matches(self, pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
        """Yields every match, overlapping ones included."""
        for start in range(0, len(text), _SLICE_CHARS):
            at, end = start, start + _SLICE_CHARS
            while (match := pattern.search(text, at, end + self._longest)) and match.start() < end:
                yield match
                at = match.start() + 1


def unescaped(text: str) -> str:
    return text.replace(MARK, "")


def _trie(texts: list[str]) -> str:
    """Builds a pattern for the shortest match among sorted texts, whose speed does not depend on their number."""
    if not texts or not texts[0]:
        return ""
    if len(texts) == 1:
        return re.escape(texts[0])
    groups = groupby(texts, lambda text: text[0])
    branches = [re.escape(first) + _trie([text[1:] for text in group]) for first, group in groups]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
