"""Reshapes the turns that a chat template would refuse or drop, and leaves the others as they are.

No rule looks ahead, so the prompt of a conversation still begins with the prompt of its earlier turns.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile

from warmslot.chat.template_caps import TemplateCaps
from warmslot.chat.tool_parsers.generic import GenericParser, result_text
from warmslot.chat.turns import Tool, Turn, merged

_SYSTEM_ROLES = ("system", "developer")


def normalise_turns(turns: Sequence[Turn], tools: Sequence[Tool], caps: TemplateCaps) -> list[Turn]:
    has_generated = any(turn.generated is not None for turn in turns)
    if isinstance(caps.tool_parser, GenericParser) and (tools or has_generated or not caps.calls):
        turns = caps.tool_parser.spelled_out(turns, tools)
    turns = _with_system_placed(turns, caps)
    if not caps.empty_reply:
        turns = [turn for turn in turns if turn.role != "assistant" or turn.content or turn.calls or turn.generated]
    if not caps.stray_results:
        turns = list(_without_stray_results(turns))
    if not caps.repeated_roles:
        turns = _alternating(turns)
    if not caps.parallel_calls:
        turns = list(_one_call_each(turns))
    if not caps.long_call_ids:
        turns = [with_ids(turn, _short_id) for turn in turns]
    return list(turns)


def with_ids(turn: Turn, new_id: Callable[[str], str]) -> Turn:
    if turn.role == "tool":
        return replace(turn, call_id=new_id(turn.call_id))
    return replace(turn, calls=tuple(replace(call, id=new_id(call.id)) for call in turn.calls)) if turn.calls else turn


def _with_system_placed(turns: Sequence[Turn], caps: TemplateCaps) -> list[Turn]:
    """Merges the leading system messages into one, and makes user messages of those that the template refuses."""
    if not caps.developer:
        turns = [replace(turn, role="system") if turn.role == "developer" else turn for turn in turns]
    if caps.later_system:
        return list(turns)
    leading = list(takewhile(lambda turn: turn.role in _SYSTEM_ROLES, turns))
    turns = [merged(leading), *turns[len(leading) :]] if leading else turns
    kept = bool(leading) and caps.system
    return [*turns[:kept], *(replace(t, role="user") if t.role in _SYSTEM_ROLES else t for t in turns[kept:])]


def _without_stray_results(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Turns each tool result that follows no call into a user message."""
    follows_call = False
    for turn in turns:
        follows_call = bool(turn.calls) or (follows_call and turn.role == "tool")
        yield Turn("user", result_text(turn)) if turn.role == "tool" and not follows_call else turn


def _alternating(turns: Sequence[Turn]) -> list[Turn]:
    """Merges turns so that the user speaks first and roles alternate. A user who follows a call joins its result."""
    groups: list[list[Turn]] = []
    has_begun = False
    for turn in turns:
        last = groups[-1] if groups else [Turn("system")]
        has_begun, is_first = has_begun or turn.role not in _SYSTEM_ROLES, not has_begun
        if is_first and turn.role == "assistant":
            groups.append([Turn("user", "...")])
        if turn.role == "user" and last[-1].calls:
            turn = replace(turn, role="tool", call_id=last[-1].calls[-1].id)
        if (last[0].role, turn.role) in (("user", "user"), ("tool", "user"), ("assistant", "assistant")):
            groups[-1].append(turn)
        else:
            groups.append([turn])
    return [merged(group) for group in groups]


def _one_call_each(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Gives each call a turn of its own, followed by its result."""
    later: list[Turn] = []
    for are_results, group in groupby(turns, lambda turn: turn.role == "tool"):
        if are_results:
            results = list(group)
            by_id = {result.call_id: result for result in reversed(results)}
            paired = {turn.calls[0].id: by_id[turn.calls[0].id] for turn in later if turn.calls[0].id in by_id}
            yield from (result for result in results if paired.get(result.call_id) is not result)
            for turn in later:
                yield turn
                if result := paired.pop(turn.calls[0].id, None):
                    yield result
            later = []
            continue
        for turn in group:
            yield from later
            rest = turn.calls[1:] if turn.generated is None else ()
            later = [Turn("assistant", calls=(call,)) for call in rest]
            yield replace(turn, calls=turn.calls[:1]) if rest else turn
    yield from later


def _short_id(call_id: str) -> str:
    """Hashes an id to the nine letters and digits that Mistral's templates insist on."""
    return call_id if re.fullmatch(r"[a-zA-Z0-9]{9}", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]
