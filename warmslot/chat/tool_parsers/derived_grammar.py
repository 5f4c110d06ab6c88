"""Writes the grammar of a reply from its markup. Calls are held to exactly what the template writes."""

from dataclasses import dataclass
from functools import cached_property

from warmslot.chat.lark import Lark
from warmslot.chat.tool_parsers.base import GrammarSpec
from warmslot.chat.tool_parsers.markup import CallMarkup, ReplyMarkup
from warmslot.chat.tool_parsers.patterns import (
    CALL_ID,
    NAME,
    NUMBER,
    first_marker,
    leading_space,
    pattern_grammar,
)
from warmslot.chat.turns import Tool
from warmslot.structured.gbnf import quoted


@dataclass
class ReplyGrammar:
    """Builds one grammar. Each method returns an expression."""

    lark: Lark
    spec: GrammarSpec
    markup: ReplyMarkup
    calls: CallMarkup
    marker: str  # the text that opens a call after content, if there is one

    def reply(self) -> str:
        lark, spec, markup = self.lark, self.spec, self.markup
        answer, tags = self._answer(), markup.reasoning
        if not tags or spec.phase == "answering":
            return answer
        space = "SPACE?" if spec.needs_call or spec.answer or markup.answer_opening else ""
        after_opening = f"{lark.text_through(tags.closing)} {space} {answer}"
        if self.calls.ends_reasoning and spec.tools:
            after_opening = lark.either([after_opening, self._calls_after_text()])
        if spec.phase == "thinking":
            return after_opening
        opening = leading_space(tags.opened) + tags.opening
        opening = self._pattern(opening) if markup.answer_opening else lark.decisive(opening)
        skipped = self._optional if tags.closing in markup.no_reasoning else self._pattern
        return f"{opening} {after_opening} | {skipped(markup.no_reasoning)} {answer}"

    def _answer(self) -> str:
        """Matches all that follows the reasoning."""
        spec, markup = self.spec, self.markup
        if spec.needs_call:
            return self.lark.rule(self._calls_at_start())
        text = spec.answer or self._text()
        choices = [f"{self._opening(markup.answer_opening)} {text} {self._optional(markup.answer_closing)}"]
        if spec.tools and self.marker and not spec.answer:
            choices.append(f"{self._opening(markup.preamble_opening)} {self._calls_after_text()}")
        if spec.tools and (spec.answer or not self.marker or markup.answer_opening):
            choices.append(self._calls_at_start())
        return self.lark.either(choices)

    def _text(self) -> str:
        """Matches content that holds no call."""
        if self.marker:
            return "TEXT" if self.spec.tools else self.lark.text_without(self.marker)
        if self.markup.answer_opening:
            return "TEXT"
        first = ord(self._lead(self.calls.opening).lstrip()[0])
        return self.lark.rule(rf"/(\s*[^\x{{{first:x}}}\s](?s:.*))?/")

    def _calls_at_start(self) -> str:
        lead = self._lead(self.calls.opening)
        start = "SPACE? " * bool(leading_space(lead)) + self._optional(self.calls.optional_opening)
        if self.spec.answer and self.marker and first_marker(lead) == self.marker:
            return f"{start} {self.lark.decisive(self.marker)} {self._calls(lead.partition(self.marker)[2])}"
        return f"{start} {self._calls(lead.lstrip())}"

    def _calls_after_text(self) -> str:
        lead = self._lead(self.calls.opening_after_content or self.calls.opening)
        return f"{self.lark.text_through(self.marker)} {self._calls(lead.partition(self.marker)[2])}"

    def _calls(self, lead: str) -> str:
        calls, more = self.calls, ""
        if self.spec.parallel_calls and calls.separator is not None:
            more = f"({self._pattern(self._lead(calls.separator))} {self._call})*"
        ending = " ".join(map(self._optional, (leading_space(calls.last_words), calls.last_words.lstrip())))
        return f"{self._pattern(lead)} {self._call} {more} {self._pattern(calls.closing)} {ending}"

    def _lead(self, opening: str) -> str:
        """Returns the opening with the part of a call's head that is the same for every tool."""
        return opening + self.calls.head.partition(NAME)[0].removesuffix('"' * self._is_name_json)

    @cached_property
    def _is_name_json(self) -> bool:
        return self.calls.head.partition(NAME)[0].replace(" ", "").endswith(':"')

    @cached_property
    def _call(self) -> str:
        """Matches a call from its name on."""
        head, tail = self.calls.head.removeprefix(self._lead("")), self.calls.tail
        if CALL_ID in tail:  # models often leave such an id out
            ending = self.lark.either([self._pattern(tail), self._pattern(tail[tail.find("}") :])])
        else:
            ending = "" if NAME in tail else self._pattern(tail)
        choices = (
            f"{self._named(head, tool)} {self.calls.arguments.grammar(self.lark, tool)} "
            + ("" if ending else self._named(tail, tool))
            for tool in self.spec.tools
        )
        return self.lark.rule(f"{self.lark.either(choices)} {ending}")

    def _named(self, pattern: str, tool: Tool) -> str:
        if self._is_name_json:
            return self._pattern(pattern.replace(f'"{NAME}"', NAME), quoted(quoted(tool.name)))
        return self._pattern(pattern, quoted(tool.name))

    def _pattern(self, pattern: str, name: str = "") -> str:
        return pattern_grammar(self.lark, pattern, {NAME: name, CALL_ID: self.calls.call_id, NUMBER: "/[0-9]{1,4}/"})

    def _optional(self, pattern: str) -> str:
        return f"({self._pattern(pattern)})?" if pattern else ""

    def _opening(self, pattern: str) -> str:
        """Matches the markup before content. A prompt that has closed the reasoning may hold it already."""
        opening = "SPACE? " * bool(leading_space(pattern)) + self._pattern(pattern.lstrip())
        return f"({opening})?" if opening and self.spec.phase == "answering" else opening
