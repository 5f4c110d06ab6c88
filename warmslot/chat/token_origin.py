"""Finds which message a prompt's token came from. Templates do not say, so the messages' texts are sought in order."""

from collections.abc import Iterator
from itertools import accumulate, islice, takewhile
from typing import NamedTuple

from warmslot.chat.turns import Conversation, Turn
from warmslot.text.template import to_json
from warmslot.text.tokenizer import Tokenizer

MAX_FUTILE_SEARCHES = 64
"""A search that finds nothing reads all the rest of the prompt, so their number is limited."""

_MAX_OCCURRENCES = 256
_BEFORE_TEXT, _AFTER_TEXT = b"\n>]:", b"\n<["


class TokenOrigin(NamedTuple):
    message: str  # as the request names it, such as "messages[2]", "system" or "tools"
    token: int | None = None  # its index in the message's text; None in markup, reasoning or calls


class _Span(NamedTuple):
    """The bytes of the prompt at which a turn's text, or the name of one of its calls, was found."""

    turn: int
    start: int
    end: int
    is_text: bool


def find_token_origin(
    conversation: Conversation, texts: list[list[str]], prompt: list[int], token: int, tokenizer: Tokenizer
) -> TokenOrigin | None:
    """Returns None for a token in the generation prompt. `texts` has each turn's content, split at its images."""
    turns, pieces = conversation.turns, tokenizer.pieces_of(prompt)
    text, offset = b"".join(pieces), sum(map(len, pieces[:token]))
    before, after = _Span(-1, 0, 0, False), _Span(len(turns), len(text), len(text), False)
    tools_at = _tools_offset(conversation, text)
    for span in _spans(turns, texts, text):
        if span.start <= offset <= span.end and span.is_text and pieces[token]:
            reach = accumulate(map(len, reversed(pieces[:token])), initial=0)
            return TokenOrigin(turns[span.turn].origin, sum(1 for _ in takewhile((offset - span.start).__gt__, reach)))
        if offset < span.start or (offset == span.start and not pieces[token]):
            after = span
            break
        before = span
    ends = [tokenizer.pieces[end] for end in tokenizer.turn_ends]
    passed_ends = sum(text.count(end, before.end, offset) for end in ends)
    if before.end <= tools_at < after.start and not any(
        end in text[min(offset, tools_at) : max(offset, tools_at)] for end in ends
    ):
        return TokenOrigin("tools")
    if not passed_ends and not any(text.find(end, before.end, after.start) >= 0 for end in ends):
        passed_ends = offset > before.end and (before.is_text or before.turn < 0)
    turn = min(max(0, before.turn + passed_ends), after.turn)
    return TokenOrigin(turns[turn].origin) if turn < len(turns) else None


def _tools_offset(conversation: Conversation, text: bytes) -> int:
    """Returns the offset at which the prompt describes its first tool, or -1."""
    if not (tool := next((tool for tool in conversation.tools if tool.is_listed), None)):
        return -1
    quoted = to_json(tool.name)
    plain = (f"<name>{tool.name}<", f"type {tool.name} = ", f"declaration:{tool.name}{{")
    forms = (f'"name": {quoted}', *plain, f'"name":{quoted}', quoted)
    return next((at for form in forms if (at := text.find(form.encode())) >= 0), -1)


def _spans(turns: list[Turn], texts: list[list[str]], prompt: bytes) -> Iterator[_Span]:
    done, futile = 0, 0
    for index, turn in enumerate(turns):
        wanted = [(text.strip(), True) for text in texts[index]] + [(call.name, False) for call in turn.calls]
        for text, is_text in wanted:
            if not text or futile >= MAX_FUTILE_SEARCHES:
                continue
            if found := _find(prompt, text, done, is_text):
                yield _Span(index, *found, is_text)
                done = found[1]
            else:
                futile += 1


def _find(prompt: bytes, text: str, start: int, stands_alone: bool) -> tuple[int, int] | None:
    """Finds a text, as it is or JSON-quoted. `stands_alone` skips matches inside markup or a tool's description."""
    plain = text.encode()
    for at in islice(_occurrences(prompt, plain, start), _MAX_OCCURRENCES):
        end = at + len(plain)
        lead, trail = prompt[max(0, at - 16) : at].rstrip(b" \t")[-1:], prompt[end : end + 16].lstrip(b" \t\r")[:1]
        if not stands_alone or (lead in _BEFORE_TEXT and trail in _AFTER_TEXT):
            return at, end
    quoted = to_json(text).encode()
    at = prompt.find(quoted, start)
    return (at + 1, at + len(quoted) - 1) if at >= 0 else None


def _occurrences(prompt: bytes, text: bytes, start: int) -> Iterator[int]:
    while (start := prompt.find(text, start) + 1) > 0:
        yield start - 1
