"""Splits a streaming reply into reasoning, content and tool calls. The result does not depend on the chunking."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from warmslot.chat.parts import Delta, ReplyParts, TooManyCallsError
from warmslot.chat.reader import Emit, Reader, Waiting
from warmslot.chat.turns import Conversation
from warmslot.settings import ReasoningFormat

ReasoningPhase = Literal["undecided", "thinking", "answering"]
"""Where a prompt leaves the model. While it is undecided, the model may still open its reasoning."""


class ReasoningTags(NamedTuple):
    opening: str
    closing: str
    opened: str  # the opening with the whitespace that the template writes
    closed: str  # the closing, likewise


class ReplySyntax(Protocol):
    """The part of a `ToolParser` that a `ReplyParser` uses."""

    list_closing: str
    shown_tags: ReasoningTags

    def read(self, reply: "ReplyParser", phase: ReasoningPhase) -> Waiting[None]: ...


class ReplyParser:
    """Holds the state of parsing one reply. The model's tool parser, which has no state, reads through it."""

    def __init__(
        self,
        tool_parser: ReplySyntax,
        conversation: Conversation,
        phase: ReasoningPhase,
        reasoning_format: ReasoningFormat = "auto",
        *,
        parses: bool = True,
    ) -> None:
        """Prepares to read one reply. If `parses` is false, reasoning and tool calls are left in its content."""
        self.reader = Reader()
        self.parts = ReplyParts(parallel_calls=conversation.parallel_calls)
        self.tools = {tool.name: tool for tool in conversation.tools if conversation.tool_choice != "none"}
        self.needs_call = conversation.tool_choice == "required"
        self.is_thinking = parses and phase == "thinking"
        self.is_halted = False  # it stopped at a second call where only one is allowed
        self._tool_parser = tool_parser
        self._splits_reasoning = reasoning_format != "none"
        self._shows_reasoning = reasoning_format in ("none", "deepseek-legacy")
        self._is_continued = conversation.continues is not None
        self._call_end = 0
        content = self.parts.content
        self._steps = tool_parser.read(self, phase) if parses else self.reader.until((), content.add_verbatim)

    def feed(self, text: str, *, last: bool = False, is_cut: bool = False) -> list[Delta]:
        """Parses more text and returns the new deltas. `is_cut` says that the reply ends before the model was done."""
        try:
            if last or not self.reader.passes(text):
                self.reader.unread += text
                self.reader.has_ended, self.reader.is_cut = last, is_cut
                next(self._steps, None)
        except TooManyCallsError:
            self.is_halted = True
        if last:
            self.parts.content.add_verbatim("")
        deltas = self.parts.deltas.copy()
        self.parts.deltas.clear()
        return deltas

    @property
    def generated(self) -> str:
        """The text that was fed, with its markup. If the parser halted, it ends with the last allowed call."""
        if self.is_halted:
            return self.reader.taken(0, self._call_end) + self._tool_parser.list_closing
        return self.reader.taken()

    def drops_cut_markup(self, *markers: str) -> bool:
        """Drops the rest of a reply that was cut off inside one of the markers, and returns whether it did.

        A single character, such as `<`, is more likely text, unless the reply is all calls.
        """
        reader, rest = self.reader, self.reader.unread.strip()
        is_likely = len(rest) > 1 or self.needs_call or bool(self.parts.calls)
        if not (reader.is_cut and rest and is_likely and any(marker.strip().startswith(rest) for marker in markers)):
            return False
        reader.take(len(reader.unread))
        self.parts.content.meet_markup()
        self.parts.reasoning.meet_markup()
        return True

    def until(self, markers: Sequence[str], emit: Emit) -> Waiting[str]:
        """Works like `Reader.until`, but drops a partial marker at which the reply was cut off."""
        if not (marker := (yield from self.reader.until(markers, emit, leaves_cut_marker=True))):
            self.drops_cut_markup(*markers)
            yield from self.reader.until((), emit)
        return marker

    def close_call(self) -> None:
        self.parts.close_call()
        self._call_end = self.reader.cursor()

    def read_reasoning(self, closings: tuple[str, ...], opened_by: str | None, call: str = "") -> Waiting[None]:
        """Reads reasoning through one of `closings`, or up to `call`, which stays unread.

        `opened_by` is the markup with which the reply opened the reasoning, or None if the prompt opened it.
        """
        reasoning, content, tags = self.parts.reasoning, self.parts.content, self._tool_parser.shown_tags
        self.is_thinking = True
        is_resumed = opened_by is None and self._is_continued
        if not is_resumed:
            reasoning.meet_markup()

        def show(text: str) -> None:
            if self._shows_reasoning:
                content.add_verbatim(text)

        def add(text: str) -> None:
            if self._splits_reasoning:
                reasoning.add(text)
            show(text)

        show("" if is_resumed else opened_by or tags.opened)
        closing = yield from self.until((*closings, call) if call else closings, add)
        if not closing:
            reasoning.add_verbatim("")
            return
        if closing == call:
            self.reader.put_back(self.reader.cursor() - 1)
        self.is_thinking = False
        show(tags.closing)
        if not self._shows_reasoning:
            content.meet_markup()
