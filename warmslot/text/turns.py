"""Tokenises a chat's prompt turn by turn, so that the turns which a client sends again are only looked up."""

import hashlib
import re
from array import array
from collections.abc import Collection, Mapping, Sequence
from itertools import islice, pairwise
from typing import Protocol

import tokenizers
from tokenizers import AddedToken

from warmslot.text.windows import WINDOW_CHARS, encode_in_windows

MOST_TURNS = 2**14
"""A text with more is tokenised whole."""


class TurnCache(Protocol):
    """Keeps one tenant's packed tokens, by a digest of their text."""

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]: ...
    def put(self, key: str, packed: bytes) -> None: ...


def turn_cuts(added: Mapping[int, AddedToken], turn_ends: Collection[int]) -> re.Pattern[str]:
    """Finds the ends of turns before which a text can be cut without changing a token.

    The library first cuts a text at its added tokens, and then handles each part on its own. So any added token will
    do that is matched as it stands, whatever comes before it.
    """

    def is_safe(token: AddedToken) -> bool:
        text, others = token.content, [each.content for each in added.values()]
        ends = (other[at:] for other in others for at in range(1, len(other)) if other[at] == text[0])
        is_overlapped = any(end.startswith(text) or text.startswith(end) for end in ends)
        has_edge = token.normalized or token.lstrip or token.single_word or re.match(r"[\w\s]", text)
        return not (has_edge or is_overlapped)

    safe = [re.escape(added[token].content) for token in turn_ends if token in added and is_safe(added[token])]
    return re.compile("|".join(safe) or "(?!)")


def encode_by_turns(
    encoder: tokenizers.Tokenizer, name: bytes, text: str, cuts: re.Pattern[str], cache: TurnCache
) -> list[int]:
    """Gives the same tokens as one call of the encoder. `name` tells its entries from those of another encoder."""
    offsets = [0, *(found.start() for found in islice(cuts.finditer(text), MOST_TURNS + 1)), len(text)]
    if len(offsets) - 2 > MOST_TURNS:
        return encode_in_windows(encoder, text)
    turns = [text[start:end] for start, end in pairwise(offsets)]
    keys = [hashlib.sha256(name + turn.encode()).hexdigest() for turn in turns]
    found = dict(zip(keys, cache.get_many(keys), strict=True))
    missing = {key: turn for key, turn in zip(keys, turns, strict=True) if found[key] is None}
    for batch in _batches(missing):
        texts = [missing[key] for key in batch]
        if len(texts) == 1:
            each = [encode_in_windows(encoder, texts[0])]
        else:
            each = [one.ids for one in encoder.encode_batch_fast(texts, add_special_tokens=False)]
        for key, tokens in zip(batch, each, strict=True):
            found[key] = packed = array("i", tokens).tobytes()
            cache.put(key, packed)
    return array("i", b"".join([found[key] or b"" for key in keys])).tolist()


def _batches(turns: Mapping[str, str]) -> list[list[str]]:
    """Groups the keys so that a call takes no more text than a window, unless one turn has more."""
    batches, room = list[list[str]](), 0
    for key, turn in turns.items():
        if not batches or len(turn) > room:
            batches.append([])
            room = WINDOW_CHARS
        batches[-1].append(key)
        room -= len(turn)
    return batches
