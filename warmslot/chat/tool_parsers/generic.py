"""The fallback for a template with no tools or an unknown syntax. A grammar holds the model to Hermes' syntax."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from warmslot.chat.tool_parsers.derived import DerivedParser
from warmslot.chat.tool_parsers.known_formats import HERMES
from warmslot.chat.tool_parsers.markup import ReplyMarkup
from warmslot.chat.tool_parsers.message_form import MessageForm
from warmslot.chat.turns import Tool, Turn, merged
from warmslot.text.template import to_json

# Small models imitate whatever they are shown, so the example is a real call, and it has no result to copy. They also
# call again if the words after a result mention calls. `python -m benchmarks.tool_loops` measures a change of wording.
_INSTRUCTIONS = """You can call these tools, each given as a line of JSON:

<tools>
{tools}
</tools>

When a tool can help, call it and do not guess. The next message then has its result. Use that result, and do not \
repeat the call. If no tool fits, just answer.

Write each call exactly as in this example, which uses another tool:
User: How tall is the Eiffel Tower?
Assistant: <tool_call>
{{"name": "get_height", "arguments": {{"building": "Eiffel Tower"}}}}
</tool_call>"""
_AFTER_RESULTS = (
    "If the task needs more steps, take the next one. Otherwise, use this result to answer my question in plain words."
)


class GenericParser(DerivedParser):
    is_native = False

    def __init__(self, form: MessageForm, markup: ReplyMarkup) -> None:
        super().__init__(form, markup, replace(HERMES, name="generic"))

    def spelled_out(self, turns: Sequence[Turn], tools: Sequence[Tool]) -> list[Turn]:
        """Returns the turns with the tools, the calls and their results written as ordinary text."""
        plain = list(self._plain_turns(turns))
        if not tools:
            return plain
        listing = Turn("system", _INSTRUCTIONS.format(tools="\n".join(to_json(tool.function) for tool in tools)))
        if plain and plain[0].role in ("system", "developer"):
            return [merged([plain[0], listing]), *plain[1:]]
        return [listing, *plain]

    def _plain_turns(self, turns: Sequence[Turn]) -> Iterator[Turn]:
        names: dict[str, str] = {}  # of the tools that the calls so far have used, by the calls' ids
        for are_results, group in groupby(turns, lambda turn: turn.role == "tool"):
            if are_results:
                results = [_introduced(result, names.get(result.call_id, result.name)) for result in group]
                yield Turn("user", "\n".join([*results, _AFTER_RESULTS]))
                continue
            for turn in group:
                names |= {call.id: call.name for call in turn.calls}
                yield self._with_calls_as_text(turn)

    def _with_calls_as_text(self, turn: Turn) -> Turn:
        objects = [to_json({"name": call.name, "arguments": call.argument_object}) for call in turn.calls]
        texts = [turn.content, *(f"<tool_call>\n{call}\n</tool_call>" for call in objects)]
        return replace(turn, content="\n".join(filter(None, texts)), calls=())


def _introduced(result: Turn, tool_name: str) -> str:
    return f"{f'The tool {tool_name}' if tool_name else 'A tool'} returned this result:\n{result_text(result)}"


def result_text(result: Turn) -> str:
    return f"<tool_response>\n{result.content}\n</tool_response>"
