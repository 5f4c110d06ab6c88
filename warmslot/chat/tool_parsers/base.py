"""The base of the tool parsers, for the usual reply: optional reasoning, then text in which markers open calls."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from warmslot.chat.lark import Lark
from warmslot.chat.parser import ReasoningPhase, ReasoningTags, ReplyParser
from warmslot.chat.reader import Waiting
from warmslot.chat.turns import Tool, Turn
from warmslot.structured.rules import json_rule


class GrammarSpec(NamedTuple):
    """The replies that a grammar has to allow."""

    phase: ReasoningPhase
    tools: Sequence[Tool]
    needs_call: bool
    parallel_calls: bool
    answer: str | None  # the rule for a reply that makes no call; None allows any text


THINK = ReasoningTags("<think>", "</think>", "<think>\n", "\n</think>\n\n")
_KNOWN_TAGS = (
    THINK,
    ReasoningTags("[THINK]", "[/THINK]", "[THINK]", "[/THINK]"),
    ReasoningTags("<seed:think>", "</seed:think>", "<seed:think>", "</seed:think>"),
)


class ToolParser(ABC):
    """One syntax of tool calls: how to give a template its messages, read a reply, and write a grammar for one."""

    name: str
    opening: str  # the marker that opens a call
    closing: str  # the end of a call whose last argument is a string, as the template writes it
    other_openings: tuple[str, ...] = ()
    other_markers: tuple[str, ...] = ()
    call_in_reasoning = ""  # the start of a call that ends reasoning which the model has not closed
    list_closing = ""  # the text after the last call
    answer_opening = ""  # the markup between the reasoning and the content
    is_native = True  # the template writes the tools and the calls
    reasons_once = True  # the model opens its reasoning at most once, even without a grammar

    def __init__(self, template_source: str) -> None:
        self.reasoning_tags = next((tags for tags in _KNOWN_TAGS if tags.closing in template_source), None)
        self.shown_tags = self.reasoning_tags or THINK  # for reasoning that stays in the content

    def markers(self, *, with_calls: bool) -> tuple[str, ...]:
        """Returns the markers that the parser looks for. Any of them may be a control token."""
        return (self.opening, self.closing, *self.other_markers) * with_calls + (self.reasoning_tags or ())[:2]

    def tool(self, tool: Tool) -> dict[str, Any]:
        """Returns the tool as the template expects it."""
        return {"type": "function", "function": tool.function}

    def message(self, turn: Turn) -> dict[str, Any]:
        """Returns the turn as the template expects it."""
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
        """Reads content and calls. An opening that leads to no call is content, unless the reply was cut off there."""
        reader, parts = reply.reader, reply.parts
        if not reply.tools:
            yield from reader.until((), parts.content.add_unheld)

        while opening := (yield from reply.until((self.opening, *self.other_openings), parts.content.add)):
            cursor, calls, reader.ran_out = reader.cursor(), len(parts.calls), False
            yield from self.read_calls(reply, opening)
            if reader.is_cut and reader.ran_out:
                reader.take(len(reader.unread))
                parts.content.meet_markup()
            elif len(parts.calls) == calls:
                reader.put_back(cursor)
                parts.content.add(opening)

    @abstractmethod
    def read_calls(self, reply: ReplyParser, opening: str) -> Waiting[None]:
        """Reads the calls that follow an opening."""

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
        """Returns the expression for all that follows the first opening."""

    def repeated(self, lark: Lark, spec: GrammarSpec, call: str, separator: str) -> str:
        return f"{call} ({lark.markup(separator)} {call})*" if spec.parallel_calls else call


def arguments_grammar(lark: Lark, tool: Tool) -> str:
    return lark.rule(json_rule({"type": "object"} | tool.parameters, strict=tool.is_strict))
