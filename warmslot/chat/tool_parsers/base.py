"""What a format does, and the shape that most share: an optional thought, then text in which markers open calls."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from warmslot.chat.lark import Lark
from warmslot.chat.parser import ReasoningPhase, ReplyParser
from warmslot.chat.reader import Waiting
from warmslot.chat.turns import Tool, Turn
from warmslot.structured.rules import json_rule


class ReasoningTags(NamedTuple):
    opening: str
    closing: str
    opened: str  # the opening as the template writes it
    closed: str


class GrammarSpec(NamedTuple):
    """What a grammar is to allow."""

    phase: ReasoningPhase
    tools: Sequence[Tool]
    needs_call: bool
    parallel_calls: bool
    answer: str | None  # the rule for a reply that makes no call; None: any text


THINK = ReasoningTags("<think>", "</think>", "<think>\n", "\n</think>\n\n")
_KNOWN_TAGS = (
    THINK,
    ReasoningTags("[THINK]", "[/THINK]", "[THINK]", "[/THINK]"),
    ReasoningTags("<seed:think>", "</seed:think>", "<seed:think>", "</seed:think>"),
)


class ToolParser(ABC):
    name: str
    opening: str  # of a call
    closing: str  # as a template writes it, when the call's last argument is a string
    other_markers: tuple[str, ...] = ()
    call_in_reasoning = ""  # the start of a call that ends a thought which the model has not closed
    list_closing = ""  # follows the last call
    answer_opening = ""
    is_native = True  # the template writes the tools and the calls
    reasons_once = True  # without a grammar's help

    def __init__(self, template_source: str) -> None:
        self.reasoning_tags = next((tags for tags in _KNOWN_TAGS if tags.closing in template_source), None)

    @property
    def shown_tags(self) -> ReasoningTags:
        """The tags of reasoning that stays in the content."""
        return self.reasoning_tags or THINK

    def markers(self, *, with_calls: bool) -> tuple[str, ...]:
        """Any of them may be a control token."""
        return (self.opening, self.closing, *self.other_markers) * with_calls + (self.reasoning_tags or ())[:2]

    def tool(self, tool: Tool) -> dict[str, Any]:
        """As the template expects it."""
        return {"type": "function", "function": tool.function}

    def message(self, turn: Turn) -> dict[str, Any]:
        """As the template expects it."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.argument_object}}
            for call in turn.calls
        ]
        optional = {
            "name": turn.name,
            "reasoning_content": turn.reasoning,
            "tool_call_id": turn.call_id,
            "tool_calls": calls,
        }
        return {"role": turn.role, "content": turn.content} | {key: value for key, value in optional.items() if value}

    def read(self, reply: ReplyParser, phase: ReasoningPhase) -> Waiting[None]:
        reader, tags = reply.reader, self.reasoning_tags
        if tags and phase == "undecided":
            if (yield from reader.accept_after_space(tags.opening)):
                phase = "thinking"
            elif reply.drops_cut_markup(tags.opening):
                return
        if tags and phase == "thinking":
            call = self.call_in_reasoning if reply.tools else ""
            yield from reply.read_reasoning((tags.closing,), reader.taken() or None, call)
        yield from self.read_answer(reply)

    def read_answer(self, reply: ReplyParser) -> Waiting[None]:
        """What looks like a call and names no tool is content, unless the reply was cut before it could."""
        reader, parts = reply.reader, reply.parts
        if not reply.tools:
            yield from reader.until((), parts.content.add_unheld)

        while opening := (yield from reply.until(self.openings(), parts.content.add)):
            cursor, calls, reader.ran_out = reader.cursor(), len(parts.calls), False
            yield from self.read_calls(reply, opening)
            if reader.is_cut and reader.ran_out:
                reader.take(len(reader.unread))
                parts.content.meet_markup()
            elif len(parts.calls) == calls:
                reader.put_back(cursor)
                parts.content.add(opening)

    def openings(self) -> tuple[str, ...]:
        return (self.opening,)

    @abstractmethod
    def read_calls(self, reply: ReplyParser, opening: str) -> Waiting[None]:
        """What follows an opening."""

    def grammar(self, lark: Lark, spec: GrammarSpec) -> str:
        answer, tags = self.answer_grammar(lark, spec), self.reasoning_tags
        if not tags or spec.phase == "answering":
            return answer
        space = "SPACE?" if spec.needs_call or spec.answer else ""
        after_opening = f"{lark.text_through(tags.closing)} {space} {answer}"
        if self.call_in_reasoning and spec.tools:
            call = f"{lark.text_through(self.opening)} {self.calls_grammar(lark, spec)}"
            after_opening = lark.either([after_opening, call])
        if spec.phase == "thinking":
            return after_opening
        return f"{lark.decisive(tags.opening)} {after_opening} | {answer}"

    def answer_grammar(self, lark: Lark, spec: GrammarSpec) -> str:
        if not spec.tools:
            return spec.answer or lark.text_without(self.opening)
        calls = self.calls_grammar(lark, spec)
        if spec.needs_call:
            return lark.rule(f"{lark.markup(self.opening)} {calls}")
        if spec.answer:
            return lark.either([spec.answer, f"{lark.decisive(self.opening)} {calls}"])
        return lark.either(["TEXT", f"{lark.text_through(self.opening)} {calls}"])

    @abstractmethod
    def calls_grammar(self, lark: Lark, spec: GrammarSpec) -> str:
        """What follows the first opening."""

    def repeated(self, lark: Lark, spec: GrammarSpec, call: str, separator: str) -> str:
        return f"{call} ({lark.markup(separator)} {call})*" if spec.parallel_calls else call


def arguments_grammar(lark: Lark, tool: Tool) -> str:
    return lark.rule(json_rule({"type": "object"} | tool.parameters, strict=tool.is_strict))
