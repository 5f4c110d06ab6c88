"""Puts a reply into a prompt as it was generated, whatever the template would have made of it.

The template renders a placeholder turn of the same kind, so that the turns around it come out as usual. The placeholder
holds a nonce by which it is found. Then all from the reply's opening to the placeholder's end is replaced.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache

from warmslot.chat.tool_parsers.base import ToolParser
from warmslot.chat.tool_parsers.patterns import SLOT, overlap
from warmslot.chat.turns import Turn

_MAX_MARKUP_CHARS = 1024  # on either side of a nonce, with the tool's name
_MAX_TURN_END_CHARS = 128


def placeholder(turn: Turn, nonce: str, *, parallel_calls: bool) -> Turn:
    """It keeps every call that the template can take, since some templates look a result's call up by its id."""
    if not turn.calls:
        return Turn(turn.role, nonce)
    calls = turn.calls if parallel_calls else turn.calls[-1:]
    return Turn(turn.role, calls=tuple(replace(call, arguments={"text": nonce}) for call in calls))


def reply_start(prompt: str, openings: Sequence[str], end: int, reach: int = _MAX_MARKUP_CHARS) -> int:
    """Returns the offset after the last of the openings before `end`, or -1."""
    found = ((prompt.rfind(opening, max(0, end - reach), end), len(opening)) for opening in openings)
    return max((at + length for at, length in found if at >= 0), default=-1)


def own_rendering(
    turn: Turn, render: Callable[[list[Turn]], str], openings: Sequence[str], tool_parser: ToolParser
) -> str | None:
    """Returns the text that the template gives a turn with calls while it is the latest, or None if it is not found."""
    nonce, results = secrets.token_hex(8), [Turn("tool", "Done.", call_id=call.id) for call in turn.calls]
    stub_turn = placeholder(turn, nonce, parallel_calls=True)
    stub, whole = (render([Turn("user", "Go."), reply, *results]) for reply in (stub_turn, turn))
    span = _span(stub, stub.find(nonce), nonce, stub_turn, openings, tool_parser)
    if not span or not whole.startswith(stub[: span[0]]) or not whole.endswith(stub[span[1] :]):
        return None
    return whole[span[0] : len(whole) - len(stub) + span[1]]


def insert_replies(
    prompt: str, replies: Iterable[tuple[str, Turn, str]], openings: Sequence[str], tool_parser: ToolParser
) -> str | None:
    """Takes a nonce, a placeholder and a text for each reply. Returns None if the template wrote one in another way."""
    pieces, done = [], 0
    for nonce, stub, generated in replies:
        span = _span(prompt, prompt.find(nonce, done), nonce, stub, openings, tool_parser)
        if not span or span[0] < done:
            return None
        pieces += [prompt[done : span[0]], generated]
        # The model may have written the start of what ends a turn, such as a tag that closes its answer.
        done = span[1] + len(overlap(generated, prompt[span[1] : span[1] + _MAX_TURN_END_CHARS]))
    return "".join([*pieces, prompt[done:]])


def _span(
    prompt: str, at: int, nonce: str, stub: Turn, openings: Sequence[str], tool_parser: ToolParser
) -> tuple[int, int] | None:
    """Returns the span to replace for a placeholder whose first nonce is at offset `at`."""
    if at < 0:
        return None
    own_opening = tool_parser.stub_openings[bool(stub.calls)]
    start = reply_start(prompt, openings, at) if openings else reply_start(prompt, [own_opening], at) - len(own_opening)
    for _ in stub.calls[1:]:
        if (at := prompt.find(nonce, at + 1, at + _MAX_MARKUP_CHARS)) < 0:
            return None
    ending = _any_pattern(tool_parser.stub_endings if stub.calls else ("",)).match(prompt, at + len(nonce))
    return (start, ending.end()) if ending and start >= 0 else None


@cache
def _any_pattern(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(SLOT.sub(".{0,256}?", re.escape(pattern)) for pattern in patterns))
