"""Cuts replies out of a chat template's own rendering, as its model would have written them.

Nothing that the server derives decides where a reply starts or ends: it starts where the prompt ends, and it ends at
the first of the tokens that are listed here.
"""

import re
from dataclasses import replace
from functools import lru_cache
from os.path import commonprefix
from typing import Any, NamedTuple

from warmslot.chat.renderer import ChatRenderer
from warmslot.chat.turns import Call, Conversation, Tool, Turn
from warmslot.errors import InvalidRequestError
from warmslot.settings import Settings
from warmslot.text.escaping import Escaper
from warmslot.text.template import ChatTemplate

_STOP_TOKENS = (
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|eot|>", "<|call|>", "<|calls|>"),
    *("<|END_OF_TURN_TOKEN|>", "<|observation|>", "<|tool_response>", "<turn|>", "<seed:eos>", "<|ifm|im_end|>"),
    *("<|end_of_msg|>", "<end_of_sentence>", "[e~[", "<SPECIAL_12>", "<sep>", "<|role_end|>", "</assistant>"),
    *("<|content_model_end_sampling|>", "<|message_sep|>", "<|end|>", "<|return|>", "<|assistant_end|>", "<|user|>"),
    *("<\uff5cend\u2581of\u2581sentence\uff5c>", "<\uff5chy_eos:opensource\uff5c>"),
)
_TAG = re.compile(r"<\|[^\s|]+\|>|\uff5cDSML\uff5c|</?[^\s<>=]+>|\[/?[A-Z][A-Z_]+\]")
_THINKING = (
    {"enable_thinking": True},
    {"enable_thinking": True, "reasoning_effort": "high"},
    {"enable_thinking": False},
)

QUESTION = Turn("user", "Fix it.")
REASONING, CONTENT = 'First <this>,\n\nthen "that".', "I will look at a < b."


def _tool(name: str, required: list[str], **properties: dict[str, Any]) -> Tool:
    described = {key: schema | {"description": f"The {key}"} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": required}
    return Tool({"name": name, "description": f"It can {name}.", "parameters": parameters}, is_strict=True)


_PLACE = {
    "type": "object",
    "properties": {"file": {"type": "string"}, "line": {"type": "integer"}},
    "required": ["file"],
}
TOOLS = [
    _tool("edit", ["code", "text"], code={"type": "string"}, mode={"type": "string", "enum": ["add", "cut"]},
          note={"type": "string"}, text={"type": "string"}),
    _tool("edit_all", ["count"], count={"type": "integer", "maximum": 9}, dry={"type": "boolean"},
          limit={"type": ["number", "null"]}, places={"type": "array", "items": _PLACE}, ratio={"type": "number"}),
    _tool("wait", []),
]  # fmt: skip
TEXT = " if a < b & c:\n\tsay(\"}\\n\", 'it\\'s')  # é 日本 🙂"
TEXT += " <b>x</b> </tool_call> <think> [TOOL_CALLS] <|im_end|> finis\n"
_PLACES = [{"file": 'a "b"\né', "line": 2}, {"file": "12"}]
CALLS = (
    Call("callid000", "edit", {"code": "42", "mode": "cut", "note": "true", "text": TEXT}),
    Call("callid001", "edit_all", {"count": -3, "dry": False, "limit": None, "places": _PLACES, "ratio": 0.25}),
)


@lru_cache(maxsize=1)
def _compiled(source: str) -> ChatTemplate:
    return ChatTemplate(source, bos_token="<s>", eos_token="</s>")


def make_renderer(source: str, control_tokens: dict[str, int]) -> ChatRenderer:
    return ChatRenderer(_compiled(source), Escaper(control_tokens), Settings())


def results(reply: Turn) -> list[Turn]:
    return [Turn("tool", f"Result-{index}", call_id=call.id) for index, call in enumerate(reply.calls)]


class Writer(NamedTuple):
    """Writes replies to QUESTION with one template and one choice of its variables."""

    renderer: ChatRenderer
    variables: dict[str, Any]

    def conversation(self, *turns: Turn, **options: Any) -> Conversation:
        return Conversation([QUESTION, *turns], TOOLS, variables=self.variables, **options)

    def prompt(self, *turns: Turn, **options: Any) -> str:
        return self.renderer.render(self.conversation(*turns, **options)).prompt

    def follows_prompt(self, reply: Turn) -> bool:
        return self.prompt(reply, opens_reply=False).startswith(self.prompt())

    def write(self, reply: Turn) -> str:
        """Returns the reply without the token that ends it. The control tokens that its values spell are escaped."""
        prompt, whole = self.prompt(), self.prompt(reply, opens_reply=False)
        start = len(commonprefix([prompt, whole]))  # noqa: RUF071 - these are not paths
        if start < len(prompt) and "<" in whole[start - 2 : start]:  # two tags start alike
            start = whole.rfind("<", 0, start)
        text = whole[start:]
        if prompt[start:].rstrip().endswith("<think>") and "</think>" not in text:  # the past reply lacks this part
            text = "</think>" + text
        last_words = [reply.content, *(call.name for call in reply.calls), "finis"]
        after = max(text.rfind(word) + 1 for word in last_words if word)
        return text[: min((at for stop in _STOP_TOKENS if (at := text.find(stop, after)) >= 0), default=len(text))]

    def tags(self) -> list[str]:
        """Returns the tags in a reply, any of which a vocabulary may have as a control token."""
        reply = Turn("assistant", "Hello", "Hm", (replace(CALLS[0], arguments={"code": "a"}),) * 2)
        texts = [self.prompt(reply, *results(reply), replace(reply, calls=())), self.prompt(reply, opens_reply=False)]
        found = _TAG.findall("".join(text.partition(QUESTION.content)[2] for text in texts))
        return sorted(set(found) - {"<code>", "</code>"})


def thinking_writer(renderer: ChatRenderer) -> Writer:
    """Prefers variables under which a past reply has its reasoning, and continues the prompt for a new one."""
    reply = Turn("assistant", "", "Reasoning", CALLS[1:])

    def merit(writer: Writer) -> tuple[bool, bool]:
        try:
            return writer.follows_prompt(reply), reply.reasoning in writer.write(reply)
        except InvalidRequestError:
            return False, False

    return max((Writer(renderer, variables) for variables in _THINKING), key=merit)
