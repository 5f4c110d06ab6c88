"""What the rest of the server needs of a tool parser."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from warmslot.chat.lark import Lark
from warmslot.chat.parser import ReasoningPhase, ReasoningTags, ReplyParser
from warmslot.chat.reader import Waiting
from warmslot.chat.tool_parsers.message_form import MessageForm
from warmslot.chat.turns import Tool


class GrammarSpec(NamedTuple):
    """The replies that a grammar has to allow."""

    phase: ReasoningPhase
    tools: Sequence[Tool]
    needs_call: bool
    parallel_calls: bool
    answer: str | None  # the rule for a reply that makes no call; None allows any text


class ToolParser(ABC):
    """One format of replies: how to give a template its messages, read a reply, and write a grammar for one."""

    name: str
    form: MessageForm
    reasoning_tags: ReasoningTags | None
    shown_tags: ReasoningTags  # for reasoning that stays in the content
    opening: str  # the marker that opens a call after content, if there is one
    stub_endings: tuple[str, ...]  # the patterns that may follow the text of a reply's last argument
    stub_openings: tuple[str, str] = ("", "")  # how a reply without reasoning starts: with content, and with calls
    call_in_reasoning = ""  # the start of a call that ends reasoning which the model has not closed
    list_closing = ""  # the text after the last call
    answer_opening = ""  # the markup between the reasoning and the content
    is_native = True  # the calls are in the model's own format
    reasons_once = True  # the model opens its reasoning at most once, even without a grammar

    @abstractmethod
    def markers(self, *, with_calls: bool) -> tuple[str, ...]:
        """Returns the markup that the parser looks for. Any part of it may be a control token."""

    @abstractmethod
    def read(self, reply: ReplyParser, phase: ReasoningPhase) -> Waiting[None]: ...

    @abstractmethod
    def grammar(self, lark: Lark, spec: GrammarSpec) -> str: ...
