"""Chat messages in OpenAI's form, and the prompt that the model's template makes of them."""

import contextlib
import itertools
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from warmslot.api.bodies import decode_body
from warmslot.api.errors import unsupported
from warmslot.cache.prefix import common_prefix_length
from warmslot.errors import InvalidRequestError
from warmslot.models.model import Model
from warmslot.text.template import ChatTemplate

MAX_MESSAGES = 16384

_Word = Annotated[str, Meta(min_length=1, max_length=64)]


class ContentPart(msgspec.Struct):
    type: _Word
    text: str | None = None


class _Function(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _ToolCall(msgspec.Struct):
    function: _Function
    id: str | None = None


class Message(msgspec.Struct):
    role: _Word
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


class RenderedChat(NamedTuple):
    prompt: str
    prefill: str  # the start of the reply, with which `prompt` ends


def render_chat(
    template: ChatTemplate, messages: list[Message], variables: dict[str, Any], *, open_reply: bool, resume: bool
) -> RenderedChat:
    """With `resume`, the final message is the assistant's and stays unclosed; `open_reply` begins a new one."""
    knows_developer = "developer" in template.source
    plain = [_plain(message, f"messages[{index}]", knows_developer) for index, message in enumerate(messages)]
    if not resume:
        return RenderedChat(template.render(plain, add_generation_prompt=open_reply, variables=variables), "")
    if messages[-1].role != "assistant" or messages[-1].tool_calls:
        raise InvalidRequestError("invalid messages: only an assistant message without tool_calls can be continued")
    if len(messages) > 1 and messages[-2].role == "assistant":
        raise InvalidRequestError("invalid messages: they end with two assistant messages")
    prefill = plain.pop()["content"]
    return RenderedChat(template.render(plain, add_generation_prompt=True, variables=variables) + prefill, prefill)


def find_anchor(model: Model, messages: list[Message], variables: dict[str, Any], tokens: list[int]) -> int:
    """How many of a chat's `tokens` precede the text of the last user message before the first reply; 0 if none does.

    They are those that it shares with a chat that asks something else there, so this needs no markers of the template.
    """
    opening = itertools.takewhile(lambda message: message.role != "assistant", messages)
    index = max((index for index, message in enumerate(opening) if message.role == "user"), default=None)
    if index is None:
        return 0
    starts_with_zero = _text(messages[index].content or "", "content").lstrip().startswith("0")
    other = [*messages[:index], msgspec.structs.replace(messages[index], content="1" if starts_with_zero else "0")]
    try:
        prompt = render_chat(model.template, other, variables, open_reply=True, resume=False).prompt
    except InvalidRequestError:
        return 0
    return common_prefix_length(tokens, model.encode_chat(prompt))


def _plain(message: Message, field: str, knows_developer: bool) -> dict[str, Any]:
    """The message as templates expect it."""
    if message.content is None and message.role != "assistant":
        raise InvalidRequestError(f"invalid {field}: it has no content")
    plain = {"role": "system" if message.role == "developer" and not knows_developer else message.role}
    plain["content"] = _text(message.content or "", f"{field}.content")
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [_plain_call(call) for call in message.tool_calls or ()],
    }
    return plain | {key: value for key, value in optional.items() if value}


def _text(content: str | list[ContentPart], field: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for index, part in enumerate(content):
        if part.type != "text":
            raise unsupported(f"{field}[{index}] of type {part.type!r}")
        if part.text is None:
            raise InvalidRequestError(f"invalid {field}[{index}]: it has no text")
        texts.append(part.text)
    return "\n".join(texts)


def _plain_call(call: _ToolCall) -> dict[str, Any]:
    """Clients send the arguments as a string of JSON; templates want them decoded."""
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        with contextlib.suppress(InvalidRequestError):
            arguments = decode_body(arguments.encode(), dict[str, Any])
    return {"id": call.id or "", "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
