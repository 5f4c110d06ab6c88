"""Describes the markup of a model's replies. Each text is a pattern, as in `patterns.py`."""

from dataclasses import dataclass
from typing import Protocol

from warmslot.chat.lark import Lark
from warmslot.chat.parser import ReasoningTags, ReplyParser
from warmslot.chat.reader import Waiting
from warmslot.chat.turns import Tool

THINK = ReasoningTags("<think>", "</think>", "<think>\n", "\n</think>\n\n")


@dataclass(frozen=True)
class ReplyMarkup:
    """The markup around a reply's reasoning and content."""

    reasoning: ReasoningTags | None = None
    no_reasoning: str = ""  # what stands in place of the reasoning in a reply that has none
    answer_opening: str = ""
    answer_closing: str = ""
    preamble_opening: str = ""  # opens content that calls follow

    # No template shows these habits of its models.
    reopens_reasoning: bool = False  # the reasoning's tags may come again, anywhere in the content
    reasoned_answer_tags: tuple[str, str] = ("", "")  # around an answer that follows reasoning


class ArgumentSyntax(Protocol):
    """One way of writing a call's arguments."""

    @property
    def name(self) -> str: ...

    @property
    def markers(self) -> tuple[str, ...]:
        """The markup that occurs in the arguments."""

    @property
    def starts(self) -> tuple[str, ...]:
        """The patterns of which one follows a call's head."""

    def read(self, reply: ReplyParser, tool: Tool) -> Waiting[bool]:
        """Adds the arguments to the open call as JSON, and returns whether they were complete."""

    def grammar(self, lark: Lark, tool: Tool) -> str: ...


@dataclass(frozen=True)
class CallMarkup:
    """A reply's calls are `opening`, then `head`, arguments and `tail` for each with `separator` between, `closing`."""

    head: str
    arguments: ArgumentSyntax
    tail: str
    opening: str = ""
    separator: str | None = None  # None if the template writes only one call
    closing: str = ""
    opening_after_content: str | None = None  # None if the template writes no content before calls
    last_words: str = ""  # markup after the closing, which a model writes unless it is a token that ends the reply
    stub_endings: tuple[str, ...] = ()  # what follows the text of a last argument, through `closing`
    call_id: str = "/[a-zA-Z0-9]{9}/"  # the grammar of an id

    # No template shows these habits of its models.
    name: str = ""  # the format's name, if it has one of its own
    other_heads: tuple[str, ...] = ()
    other_openings: tuple[str, ...] = ()
    unmarked_opening: str = ""  # it opens calls only at the answer's start, and before a head that names a tool
    optional_opening: str = ""
    ends_reasoning: bool = False  # a call may begin without the reasoning's closing
