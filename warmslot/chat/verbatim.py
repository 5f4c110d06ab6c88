"""Puts a reply into a prompt as it was generated, whatever the template would have made of it.

The template renders a placeholder turn of the same kind, so that the turns around it come out as usual. The placeholder
holds a nonce by which it is found. Then all from the reply's opening to the placeholder's end is replaced.
"""

from collections.abc import Iterable
from dataclasses import replace

from warmslot.chat.tool_parsers.base import ToolParser
from warmslot.chat.turns import Turn

_MAX_MARKUP_CHARS = 1024  # on either side of a nonce, with the tool's name


def placeholder(turn: Turn, nonce: str) -> Turn:
    if not turn.calls:
        return Turn(turn.role, nonce)
    return Turn(turn.role, calls=(replace(turn.calls[-1], arguments={"text": nonce}),))


def call_span(prompt: str, at: int, reply_opening: str, tool_parser: ToolParser) -> tuple[int, int] | None:
    """Returns the span to replace for a placeholder with a call, whose nonce is at offset `at`."""
    start = _start(prompt, at, reply_opening or tool_parser.opening)
    end = prompt.find(tool_parser.closing, at, at + _MAX_MARKUP_CHARS)
    if min(at, start, end) < 0:
        return None
    return start + len(reply_opening), end + len(tool_parser.closing)


def insert_replies(
    prompt: str, replies: Iterable[tuple[str, Turn]], reply_opening: str, tool_parser: ToolParser
) -> str | None:
    """Replaces the placeholders of `replies`, in order. Returns None if the template wrote one in another way."""
    pieces, done = [], 0
    for nonce, turn in replies:
        at = prompt.find(nonce, done)
        if turn.calls:
            span = call_span(prompt, at, reply_opening, tool_parser)
        else:
            start = _start(prompt, at, reply_opening)
            span = (start + len(reply_opening), at + len(nonce)) if min(at, start) >= 0 else None
        if not span or span[0] < done:
            return None
        pieces += [prompt[done : span[0]], turn.generated or ""]
        done = span[1]
    return "".join([*pieces, prompt[done:]])


def _start(prompt: str, at: int, opening: str) -> int:
    return prompt.rfind(opening, max(0, at - _MAX_MARKUP_CHARS), at)
