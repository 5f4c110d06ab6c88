"""Tokenises a long text one window at a time, since the library takes some 170 bytes of memory for each character.

A window's last tokens may depend on what follows it, so they are dropped, and the next window starts before them. It
starts only where a test shows that starting afresh gives the same tokens as going on. For BPE, two lists of tokens that
agree where they meet are the tokens of the whole. A Unigram model weighs all of a word at once, so it gets no windows.
"""

import re
from collections.abc import Iterator
from heapq import nlargest

import tokenizers

WINDOW_CHARS = 2**16
OVERLAP_CHARS = 2**10

_TRIED_CUTS = 16
_LEADS = ("", "\n", "0")  # a lead before a window absorbs the space that SentencePiece adds to the start of a text
_LINE_BREAK_AHEAD = re.compile(r"[^\S\r\n]*+[\r\n]")
_DIGITS = re.compile(r"\d++")


def encode_in_windows(encoder: tokenizers.Tokenizer, text: str) -> list[int]:
    """Gives the same tokens as one call of the encoder."""
    if len(text) <= WINDOW_CHARS or not isinstance(encoder.model, tokenizers.models.BPE):
        return _ids(encoder, text)
    tokens: list[int] = []
    shared: dict[int, int] = {}  # one object for each id, so that a token takes 8 bytes and not 40
    start, size, lead = 0, WINDOW_CHARS, ""
    while start < len(text):
        end, skipped = start + size, len(_ids(encoder, lead))
        window = lead + text[start:end]
        if end >= len(text):
            ids, start = _ids(encoder, window), end
        elif cut := _cut(encoder, window + _stand_in(text, end)):
            ids, chars, next_lead = cut
            start, size, lead = start + chars - len(lead), WINDOW_CHARS, next_lead
        else:
            size *= 2
            continue
        del ids[:skipped]
        tokens += map(shared.setdefault, ids, ids)
    return tokens


def _cut(encoder: tokenizers.Tokenizer, window: str) -> tuple[list[int], int, str] | None:
    """Returns the tokens before a cut, its offset in characters, and the lead that the next window needs."""
    ids = _ids(encoder, window)
    for at in _likely_cuts(encoder, window):
        for lead in _LEADS if at > len(window) // 2 else ():
            lead_ids, afresh = _ids(encoder, lead), _ids(encoder, lead + window[at:])
            count = len(ids) + len(lead_ids) - len(afresh)
            if 0 < count < len(ids) and afresh == lead_ids + ids[count:]:
                return ids[:count], at, lead
    return None


def _likely_cuts(encoder: tokenizers.Tokenizer, window: str) -> Iterator[int]:
    """Yields offsets to try cutting at. Guesses come first, since the tokens' offsets take another, slower pass."""
    last = len(window) - OVERLAP_CHARS
    yield window.rfind(" ", last - OVERLAP_CHARS, last)
    yield from range(last, last - 4, -1)
    offsets = encoder.encode_batch([window], add_special_tokens=False)[0].offsets
    # A token's start and its neighbour's end may differ, as offsets leave out some spaces and combining marks.
    yield from nlargest(_TRIED_CUTS, {at for span in offsets for at in span if at <= last})


def _stand_in(text: str, at: int) -> str:
    """Returns a short text that shapes the words before this offset as all the rest of the text does."""
    if text[at - 1].isspace() and _LINE_BREAK_AHEAD.match(text, at):
        return "\n"  # many vocabularies make one word of the whitespace up to a line break
    if text[at - 1].isdecimal() and (digits := _DIGITS.match(text, at)):
        return "0" * ((digits.end() - at) % 3)  # some cut a number into threes from its end
    return ""


def _ids(encoder: tokenizers.Tokenizer, text: str) -> list[int]:
    """Encodes with the batch call, which releases the GIL, in the variant that computes no offsets."""
    return encoder.encode_batch_fast([text], add_special_tokens=False)[0].ids
