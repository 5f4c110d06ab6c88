"""What a format does, and the shape that most share: an optional thought, then text in which markers open calls."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from warmslot.chat.lark import Lark
from warmslot.chat.parser import ReplyParser, Stage
from warmslot.chat.reader import Waiting
from warmslot.chat.turns import Tool, Turn
from warmslot.structured.rules import json_rule


class Thought(NamedTuple):
    opening: str
    closing: str
    opened: str  # the opening as the template writes it
    closed: str


class Demand(NamedTuple):
    """What a grammar is to allow."""

    stage: Stage
    tools: Sequence[Tool]
    needs_call: bool
    parallel_calls: bool
    answer: str | None  # the rule for a reply that makes no call; None: any text


THINK = Thought("<think>", "</think>", "<think>\n", "\n</think>\n\n")
_THOUGHTS = (
    THINK,
    Thought("[THINK]", "[/THINK]", "[THINK]", "[/THINK]"),
    Thought("<seed:think>", "</seed:think>", "<seed:think>", "</seed:think>"),
)


class ToolParser(ABC):
    name: str
    opening: str  # of a call
    closing: str  # as a template writes it, when the call's last argument is a string
    other_markers: tuple[str, ...] = ()
    call_in_thought = ""  # the start of a call that ends a thought which the model has not closed
    list_closing = ""  # follows the last call
    answer_opening = ""
    is_native = True  # the template writes the tools and the calls
    thinks_once = True  # without a grammar's help

    def __init__(self, template_source: str) -> None:
        self.thought = next((thought for thought in _THOUGHTS if thought.closing in template_source), None)

    @property
    def shown_thought(self) -> Thought:
        """The tags of reasoning that stays in the content."""
        return self.thought or THINK

    def markers(self, *, with_calls: bool) -> tuple[str, ...]:
        """Any of them may be a control token."""
        return (self.opening, self.closing, *self.other_markers) * with_calls + (self.thought or ())[:2]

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

    def read(self, reply: ReplyParser, stage: Stage) -> Waiting[None]:
        reader, thought = reply.reader, self.thought
        if thought and stage == "undecided":
            if (yield from reader.accept_after_space(thought.opening)):
                stage = "thinking"
            elif reply.drops_cut_markup(thought.opening):
                return
        if thought and stage == "thinking":
            call = self.call_in_thought if reply.tools else ""
            yield from reply.read_thought((thought.closing,), reader.taken() or None, call)
        yield from self.read_answer(reply)

    def read_answer(self, reply: ReplyParser) -> Waiting[None]:
        """What looks like a call and names no tool is content, unless the reply was cut before it could."""
        reader, parts = reply.reader, reply.parts
        if not reply.tools:
            yield from reader.until((), parts.content.add_unheld)

        while opening := (yield from reply.until(self.openings(), parts.content.add)):
            mark, calls, reader.ran_out = reader.mark(), len(parts.calls), False
            yield from self.read_calls(reply, opening)
            if reader.is_cut and reader.ran_out:
                reader.take(len(reader.unread))
                parts.content.meet_markup()
            elif len(parts.calls) == calls:
                reader.put_back(mark)
                parts.content.add(opening)

    def openings(self) -> tuple[str, ...]:
        return (self.opening,)

    @abstractmethod
    def read_calls(self, reply: ReplyParser, opening: str) -> Waiting[None]:
        """What follows an opening."""

    def grammar(self, lark: Lark, demand: Demand) -> str:
        answer, thought = self.answer_grammar(lark, demand), self.thought
        if not thought or demand.stage == "answering":
            return answer
        space = "SPACE?" if demand.needs_call or demand.answer else ""
        after_opening = f"{lark.text_through(thought.closing)} {space} {answer}"
        if self.call_in_thought and demand.tools:
            call = f"{lark.text_through(self.opening)} {self.calls_grammar(lark, demand)}"
            after_opening = lark.either([after_opening, call])
        if demand.stage == "thinking":
            return after_opening
        return f"{lark.decisive(thought.opening)} {after_opening} | {answer}"

    def answer_grammar(self, lark: Lark, demand: Demand) -> str:
        if not demand.tools:
            return demand.answer or lark.text_without(self.opening)
        calls = self.calls_grammar(lark, demand)
        if demand.needs_call:
            return lark.rule(f"{lark.markup(self.opening)} {calls}")
        if demand.answer:
            return lark.either([demand.answer, f"{lark.decisive(self.opening)} {calls}"])
        return lark.either(["TEXT", f"{lark.text_through(self.opening)} {calls}"])

    @abstractmethod
    def calls_grammar(self, lark: Lark, demand: Demand) -> str:
        """What follows the first opening."""

    def repeated(self, lark: Lark, demand: Demand, call: str, separator: str) -> str:
        return f"{call} ({lark.markup(separator)} {call})*" if demand.parallel_calls else call


def arguments_grammar(lark: Lark, tool: Tool) -> str:
    return lark.rule(json_rule({"type": "object"} | tool.parameters, strict=tool.is_strict))
