"""Detects a chat template's capabilities, by rendering small conversations and looking for their words."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from warmslot.chat.probing.prober import CONTENT, NAMES, QUESTION, RESULT, Prober, calling
from warmslot.chat.probing.reply_markup import find_reply_openings
from warmslot.chat.probing.tool_format import find_tool_parser
from warmslot.chat.tool_parsers.base import ToolParser
from warmslot.chat.tool_parsers.known_formats import reasons_by_default
from warmslot.chat.tool_parsers.message_form import MessageForm
from warmslot.chat.turns import Call, Turn
from warmslot.text.template import NO_TOOLS, ChatTemplate

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class TemplateCaps:
    tool_parser: ToolParser
    defaults: dict[str, Any]  # the variables that the template gets unless a flag or a request sets them
    thinking_variable: str  # the template's own name for `enable_thinking`
    reply_openings: tuple[str, ...]  # every assistant turn starts with one of these, as does a new reply
    unopened_after: frozenset[str]  # the roles after which a past reply lacks its opening, so it cannot be replayed
    has_late_content: bool  # the content beside calls comes only after their results
    efforts: tuple[str, ...]  # the reasoning efforts that the template accepts

    # Each flag says that the template renders such turns, and neither refuses nor drops them.
    system: bool
    developer: bool
    later_system: bool  # a system message after the start
    repeated_roles: bool
    empty_reply: bool
    calls: bool
    parallel_calls: bool
    long_call_ids: bool
    stray_results: bool  # a tool's result that follows no call


def detect_caps(template: ChatTemplate, variables: dict[str, Any]) -> TemplateCaps:
    needs_tools = not Prober(template, MessageForm(), variables).render([QUESTION])
    defaults = {name: value for name, value in NO_TOOLS.items() if needs_tools and name in template.source}
    prober = Prober(template, MessageForm(), defaults | variables)
    tool_parser = find_tool_parser(prober)
    prober = prober._replace(form=tool_parser.form)
    if reasons_by_default(tool_parser.name):
        defaults["enable_thinking"] = True
    shows = partial(_shows, prober)
    developer = "developer" in template.source and shows("developer user")
    later = ["system", "developer"] if developer else ["system"]
    openings = find_reply_openings(prober, tool_parser)
    return TemplateCaps(
        tool_parser=tool_parser,
        defaults=defaults,
        thinking_variable=_thinking_variable(prober),
        reply_openings=openings,
        unopened_after=_unopened_after(prober, openings, tool_parser.is_native),
        has_late_content=CONTENT in prober.after_question(*calling(content=CONTENT)).partition(RESULT)[2],
        efforts=tuple(effort for effort in EFFORTS if prober.render([QUESTION], reasoning_effort=effort)),
        system=shows("system user"),
        developer=developer,
        later_system=all(shows(f"system user assistant {role} user") for role in later),
        repeated_roles=shows("assistant user user assistant assistant user"),
        empty_reply=bool(prober.render([QUESTION, Turn("assistant"), QUESTION])),
        calls=shows("user call tool"),
        parallel_calls=shows("user calls tool tool"),
        long_call_ids=shows("user call tool", "call_with_a_long_id"),
        stray_results=shows("user tool"),
    )


def _thinking_variable(prober: Prober) -> str:
    for name in ("enable_thinking", "thinking"):
        if prober.render([QUESTION], **{name: True}) != prober.render([QUESTION], **{name: False}):
            return name
    return "enable_thinking"


def _unopened_after(prober: Prober, openings: tuple[str, ...], writes_calls: bool) -> frozenset[str]:
    answer, unopened = Turn("assistant", CONTENT), set()
    replies = [([answer], CONTENT), *[(calling(), NAMES[0])] * writes_calls]
    for before in [[Turn("assistant", RESULT)], *[calling()] * writes_calls]:
        for reply, word in replies:
            between, found, _ = prober.after_question(*before, *reply).partition(RESULT)[2].partition(word)
            if found and openings and not any(opening in between for opening in openings):
                unopened.add(before[-1].role)
    return frozenset(unopened)


def _shows(prober: Prober, roles: str, call_id: str = "a1b2c3d4e") -> bool:
    """Returns whether the text and the calls of every turn reach the prompt. `roles` is as for `_turns`."""
    turns = _turns(roles, call_id)
    prompt = prober.render(turns)
    return all(turn.content in prompt for turn in turns) and all(
        # A template for particular tools may show only the arguments that it knows. Results can repeat a name.
        call.argument_object["text"] in prompt or call.name in prober.render(turns[: index + 1])
        for index, turn in enumerate(turns)
        for call in turn.calls
    )


def _turns(roles: str, call_id: str) -> list[Turn]:
    """Builds a turn with distinct text for each role. "call" and "calls" are an assistant that makes one or two."""
    turns = []
    for index, role in enumerate(roles.split()):
        if count := {"call": 1, "calls": 2}.get(role):
            names = ("probe", "second_tool")[:count]
            calls = tuple(Call(call_id, name, {"text": f"Probe-{index}-{n}"}) for n, name in enumerate(names))
            turns.append(Turn("assistant", calls=calls))
        else:
            turns.append(Turn(role, f"Probe-{index}.", call_id=call_id if role == "tool" else ""))
    return turns
