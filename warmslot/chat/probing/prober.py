"""Renders the conversations by which a template is probed. Their words occur in no template."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from warmslot.chat.tool_parsers.message_form import MessageForm
from warmslot.chat.turns import Call, Tool, Turn
from warmslot.text.template import ChatTemplate

QUESTION, FOLLOW_UP = Turn("user", "Probe-question"), Turn("user", "Probe-again")
REASONING, CONTENT, RESULT, DESCRIPTION = "Probe-reasoning", "Probe-content", "Probe-result", "Probe-tool"
NAMES, CALL_IDS = ("probe_one", "probe_two"), ("a1b2c3d4e", "f5g6h7i8j")
ARGUMENTS = {"probe_a": "Probe_x", "probe_b": "Probe_y"}
TYPED_ARGUMENTS = {"probe_a": "Probe x", "probe_c": 7351, "probe_d": [True, {"probe_e": "Probe_z"}]}

_TYPES = {"probe_a": "string", "probe_b": "string", "probe_c": "integer", "probe_d": "array", "probe_f": "object"}
_PROPERTIES = {key: {"type": kind, "description": "A value"} for key, kind in _TYPES.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["probe_a"]}
TOOLS = [Tool({"name": name, "description": DESCRIPTION, "parameters": _PARAMETERS}) for name in NAMES]


class Prober(NamedTuple):
    template: ChatTemplate
    form: MessageForm
    variables: dict[str, Any]
    tools: Sequence[Tool] = ()

    def render(self, turns: Sequence[Turn], opens_reply: bool = True, **variables: Any) -> str:
        """Returns the prompt, or "" if the template refuses the turns."""
        messages, tools = self.form.inputs(turns, self.tools)
        return self.template.probe(messages, self.variables | tools | variables, opens_reply)

    def after_question(self, *turns: Turn, opens_reply: bool = True, thinks: bool = True) -> str:
        """Returns the part of the prompt after a question that the turns follow."""
        return self.render([QUESTION, *turns], opens_reply, enable_thinking=thinks).partition(QUESTION.content)[2]

    def writes_two_calls(self) -> bool:
        return self.after_question(*calling(2)).partition(RESULT)[0].count(ARGUMENTS["probe_b"]) == 2


def calling(
    count: int = 1, arguments: dict[str, Any] = ARGUMENTS, content: str = "", reasoning: str = ""
) -> list[Turn]:
    """Returns a reply that makes one or two calls, and their results."""
    calls = tuple(Call(CALL_IDS[index], NAMES[index], arguments) for index in range(count))
    return [Turn("assistant", content, reasoning, calls), *(Turn("tool", RESULT, call_id=call.id) for call in calls)]
