"""The fallback for a template with no tools or an unknown syntax. A grammar holds the model to Hermes' syntax."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from warmslot.chat.tool_parsers.hermes import HermesParser
from warmslot.chat.turns import Tool, Turn, merged
from warmslot.text.template import to_json

_INSTRUCTIONS = """You can use these tools, each given as a line of JSON:

{tools}

To use one, write exactly this, once for each call, and then wait for the results:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
If you need no tool, just answer."""


class GenericParser(HermesParser):
    name = "generic"
    is_native = False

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
        for are_results, group in groupby(turns, lambda turn: turn.role == "tool"):
            if are_results:
                yield Turn("user", "\n".join(result_text(turn) for turn in group))
            else:
                yield from map(self._with_calls_as_text, group)

    def _with_calls_as_text(self, turn: Turn) -> Turn:
        objects = [to_json({"name": call.name, "arguments": call.argument_object}) for call in turn.calls]
        texts = [turn.content, *(f"{self.opening}\n{call}\n{self.closing}" for call in objects)]
        return replace(turn, content="\n".join(filter(None, texts)), calls=())


def result_text(result: Turn) -> str:
    return f"<tool_response>\n{result.content}\n</tool_response>"
