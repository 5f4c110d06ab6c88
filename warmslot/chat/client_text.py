"""Escapes all that a client has written in a conversation, so that only the template makes control tokens."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from warmslot.chat.parser import ReasoningTags
from warmslot.chat.tool_parsers.base import ToolParser
from warmslot.chat.turns import Call, Tool, Turn
from warmslot.errors import InvalidRequestError
from warmslot.text.escaping import Escaper


@dataclass(frozen=True)
class ClientTextEscaper:
    """Applies an `Escaper` to each part of a conversation that a client controls."""

    escaper: Escaper
    tool_parser: ToolParser
    server_variables: Mapping[str, Any]
    knows_role: Callable[[str], bool]  # whether the template tests for a role, which must then stay unescaped

    def turn(self, turn: Turn) -> Turn:
        """Escapes a turn, even an assistant's, since a model repeats what it reads. `generated` is left as it is."""
        text, is_reply = self.escaper.text, turn.role == "assistant"
        return replace(
            turn,
            role=turn.role if self.knows_role(turn.role) else self.escaper.enclosed(turn.role),
            content=self._reply(turn.content, self.tool_parser.shown_tags) if is_reply else text(turn.content),
            reasoning=text(turn.reasoning),
            calls=tuple(Call(text(call.id), text(call.name), self._value(call.arguments)) for call in turn.calls),
            call_id=text(turn.call_id),
            name=text(turn.name),
        )

    def prefill(self, turn: Turn, *, is_thinking: bool) -> Turn:
        """Escapes a reply that is to be continued. `is_thinking` says that the template has opened the reasoning."""
        tags = self.tool_parser.reasoning_tags or self.tool_parser.shown_tags
        return replace(self.turn(turn), content=self._reply(turn.content, tags, is_thinking))

    def tool(self, tool: Tool) -> Tool:
        return replace(tool, function=self._value(tool.function))

    def variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Escapes a request's template variables. Those of --chat-template-kwargs stay as they are."""
        own = self.server_variables
        return {name: value if value is own.get(name) else self._value(value) for name, value in variables.items()}

    def _reply(self, content: str, tags: ReasoningTags, is_open: bool = False) -> str:
        """Escapes a reply, but for the tags of leading reasoning, which `reasoning_format: none` leaves in it."""
        text, opening = self.escaper.text, ""
        if content.lstrip().startswith(tags.opening):
            opening = content[: content.index(tags.opening) + len(tags.opening)]
        elif not is_open:
            return text(content)
        reasoning, closing, answer = content[len(opening) :].partition(tags.closing)
        sequel = (tags.closed + self.tool_parser.answer_opening).strip().removeprefix(tags.closing)
        if answer.startswith(sequel):
            closing, answer = closing + sequel, answer[len(sequel) :]
        return opening + text(reasoning) + closing + text(answer)

    def _value(self, value: Any) -> Any:
        try:
            return self.escaper.value(value)
        except RecursionError:
            raise InvalidRequestError(
                "a tool's schema, a call's arguments or a variable is nested too deeply"
            ) from None
