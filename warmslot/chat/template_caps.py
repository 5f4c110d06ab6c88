"""Detects a chat template's capabilities, by rendering small conversations and looking for their words."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from warmslot.chat.parser import ReplyParser
from warmslot.chat.tool_parsers.base import ToolParser
from warmslot.chat.tool_parsers.generic import GenericParser
from warmslot.chat.tool_parsers.harmony import HarmonyParser
from warmslot.chat.tool_parsers.hermes import HermesParser
from warmslot.chat.tool_parsers.llama import LlamaParser
from warmslot.chat.tool_parsers.mistral import MistralListParser, MistralParser
from warmslot.chat.tool_parsers.qwen_xml import QwenXmlParser
from warmslot.chat.turns import Call, Conversation, Tool, Turn, decode_arguments
from warmslot.chat.verbatim import call_span, placeholder
from warmslot.text.template import ChatTemplate

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_NATIVE_PARSERS = (HermesParser, QwenXmlParser, MistralParser, MistralListParser, LlamaParser, HarmonyParser)
_TOOL = Tool(
    {
        "name": "probe",
        "description": "Probe-tool",
        "parameters": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
    }
)


@dataclass(frozen=True)
class TemplateCaps:
    tool_parser: ToolParser
    defaults: dict[str, Any]  # the variables that the template cannot render without
    reply_opening: str  # what every assistant turn starts with, as does a new reply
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
    needs_tools = not _Prober(template, GenericParser(template.source), variables).render(_turns("user"))
    defaults: dict[str, Any] = {"tools": []} if needs_tools else {}
    variables = defaults | variables
    generic = _Prober(template, GenericParser(template.source), variables)
    natives = (_Prober(template, kind(template.source), variables) for kind in _NATIVE_PARSERS)
    prober = next((native for native in natives if native.reads_its_own_call()), generic)
    shows, developer = prober.shows, "developer" in template.source and prober.shows("developer user")
    later = ["system", "developer"] if developer else ["system"]
    return TemplateCaps(
        tool_parser=prober.tool_parser,
        defaults=defaults,
        reply_opening=prober.reply_opening(),
        efforts=tuple(effort for effort in EFFORTS if prober.render(_turns("user"), reasoning_effort=effort)),
        system=shows("system user"),
        developer=developer,
        later_system=all(shows(f"system user assistant {role} user") for role in later),
        repeated_roles=shows("assistant user user assistant assistant user"),
        empty_reply=bool(prober.render([*_turns("user"), Turn("assistant"), *_turns("user")])),
        calls=shows("user call tool"),
        parallel_calls=shows("user calls tool tool"),
        long_call_ids=shows("user call tool", "call_with_a_long_id"),
        stray_results=shows("user tool"),
    )


class _Prober(NamedTuple):
    """Renders test conversations in the message format of one tool parser."""

    template: ChatTemplate
    tool_parser: ToolParser
    variables: dict[str, Any]

    def render(self, turns: Sequence[Turn], opens_reply: bool = True, **variables: Any) -> str:
        """Returns the prompt, or "" if the template refuses the turns."""
        messages = [self.tool_parser.message(turn) for turn in turns]
        return self.template.probe(messages, self.variables | variables, opens_reply)

    def shows(self, roles: str, call_id: str = "a1b2c3d4e") -> bool:
        """Returns whether the text and the calls of every turn reach the prompt. `roles` is as for `_turns`."""
        turns = _turns(roles, call_id)
        prompt = self.render(turns)
        return all(turn.content in prompt for turn in turns) and all(
            # A template for particular tools may show only the arguments that it knows. Results can repeat a name.
            call.argument_object["text"] in prompt or call.name in self.render(turns[: index + 1])
            for index, turn in enumerate(turns)
            for call in turn.calls
        )

    def reply_opening(self) -> str:
        """Returns the text that starts every assistant turn, up to any reasoning tag, since those come and go."""
        question, answer, _ = turns = _turns("user assistant user")
        prompts = [self.render([question], opens_reply=False)]
        prompts += [self.render(turns[:count], enable_thinking=thinks) for count in (1, 3) for thinks in (False, True)]
        closed, *opened = (prompt.partition(question.content)[2].partition(answer.content)[0] for prompt in prompts)
        shared = os.path.commonprefix(opened)  # noqa: RUF071 - these are not paths
        opening = shared[len(os.path.commonprefix([shared, closed])) :]  # noqa: RUF071
        for marker in (self.tool_parser.reasoning_tags or ())[:2]:
            opening = opening.partition(marker)[0]
        return opening

    def reads_its_own_call(self) -> bool:
        """Returns whether the template lists a tool, and writes a call that this tool parser reads back."""
        question, call, result = _turns("user call tool")
        stub = placeholder(call, "Probe-nonce")
        prompt = self.render([question, stub, result], tools=[self.tool_parser.tool(_TOOL)])
        span = call_span(prompt, prompt.find("Probe-nonce"), self.reply_opening(), self.tool_parser)
        if not span or _TOOL.function["description"] not in prompt:
            return False
        parser = ReplyParser(self.tool_parser, Conversation([], [_TOOL]), "undecided")
        parser.feed(prompt[slice(*span)], last=True)
        found = [(parsed.name, decode_arguments(parsed.arguments)) for parsed in parser.parts.calls]
        return found == [(_TOOL.name, stub.calls[0].arguments)] and not parser.parts.content.text.strip()


def _turns(roles: str, call_id: str = "a1b2c3d4e") -> list[Turn]:
    """Builds a turn with distinct text for each role. "call" and "calls" are an assistant that makes one or two."""
    turns = []
    for index, role in enumerate(roles.split()):
        if count := {"call": 1, "calls": 2}.get(role):
            names = (_TOOL.name, "second_tool")[:count]
            calls = tuple(Call(call_id, name, {"text": f"Probe-{index}-{n}"}) for n, name in enumerate(names))
            turns.append(Turn("assistant", calls=calls))
        else:
            turns.append(Turn(role, f"Probe-{index}.", call_id=call_id if role == "tool" else ""))
    return turns
