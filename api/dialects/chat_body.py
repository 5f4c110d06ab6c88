"""Parses the body of OpenAI's chat completions into a chat request."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from warmslot.api.app_state import AppState
from warmslot.api.dialects.tools import ToolName, described, distinct, free_form_tool
from warmslot.api.dialects.translation import MAX_MESSAGES, Moderation, Word, continued_part, file_text
from warmslot.api.http.errors import validated
from warmslot.api.pipeline.chats import ChatRequest, Thinking
from warmslot.api.pipeline.fields import GenerationFields, TopCount
from warmslot.api.pipeline.images import ImageInputs
from warmslot.api.pipeline.notes import Notes
from warmslot.api.pipeline.sampling import CountOrAll
from warmslot.chat.turns import Call, Conversation, Tool, ToolChoice, Turn, decode_arguments
from warmslot.errors import InvalidRequestError
from warmslot.settings import ReasoningFormat


class _Part(msgspec.Struct):
    type: Word
    text: str | None = None
    refusal: str | None = None
    thinking: Any = None
    image_url: Any = None
    file: dict[str, Any] | None = None
    name: Any = None  # the tool that a `tool_reference` names


class _Called(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None
    input: str | None = None


class _ToolCall(msgspec.Struct):
    id: str | None = None
    function: _Called | None = None
    custom: _Called | None = None


class _OlderCall(msgspec.Struct):
    name: str | None = None  # a client that writes out every field leaves it empty
    arguments: str | dict[str, Any] | None = None


class _Message(msgspec.Struct):
    role: Word
    content: str | list[_Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # other servers' name for `reasoning_content`
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: _OlderCall | None = None
    refusal: str | None = None


class _Definition(msgspec.Struct):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None


class _Tool(msgspec.Struct):
    type: Word = "function"
    function: dict[str, Any] | None = None  # goes to the template as it is
    custom: _Definition | None = None

    @property
    def name(self) -> str:
        return self.custom.name if self.custom else str((self.function or {}).get("name"))


class _AllowedTools(msgspec.Struct):
    tools: list[_Tool]
    mode: Literal["auto", "required"] = "auto"


class _NamedChoice(_Tool):
    allowed_tools: _AllowedTools | None = None


class ChatBody(GenerationFields, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | Literal["content", "reasoning_content"] | None = None
    tools: list[_Tool] | None = None
    tool_choice: ToolChoice | _NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    web_search_options: dict[str, Any] | None = None
    reasoning_effort: Annotated[str, Meta(max_length=64)] | None = None
    reasoning_format: ReasoningFormat | None = None
    thinking_budget_tokens: CountOrAll | None = None
    reasoning_budget_tokens: CountOrAll | None = None
    functions: list[dict[str, Any]] | None = None  # the older forms of `tools` and `tool_choice`
    function_call: ToolChoice | dict[str, Any] | None = None
    moderation: Moderation | None = None

    modalities: list[str] | None = None

    @property
    def uses_functions(self) -> bool:
        return bool(self.functions) and not self.tools

    def top_logprobs_wanted(self) -> int | None:
        if self.logprobs:
            return self.top_logprobs or self.n_probs or 0
        if self.top_logprobs:
            raise InvalidRequestError("invalid top_logprobs: it requires logprobs to be true")
        return super().top_logprobs_wanted()

    def unsupported_features(self) -> dict[str, object]:
        return super().unsupported_features() | {
            "a request with both functions and tools": self.functions and self.tools,
            "a function_call without functions": self.function_call not in (None, "none", "auto")
            and not self.functions,
            "modalities other than text": set(self.modalities or ()) - {"text"},
            "moderation that blocks": self.moderation and self.moderation.blocks,
        }

    @property
    def free_form_names(self) -> set[str]:
        return {tool.name for tool in self.tools or () if tool.custom}


def to_request(app: AppState, tenant: bytes, body: ChatBody) -> ChatRequest:
    body.refuse_unsupported()
    image_inputs = ImageInputs(app.images, app.model, tenant)
    notes = image_inputs.notes
    if body.web_search_options is not None:
        notes.add("tools_skipped", "web_search")
    if body.moderation:
        notes.add("fields_ignored", "moderation")
    has_results = any(message.role in ("tool", "function") for message in body.messages[-2:])
    given, field, choice = body.tools or [], "tools", body.tool_choice
    if body.uses_functions:
        given, field = [_Tool(function=function) for function in body.functions or ()], "functions"
        asked = body.function_call
        choice = _NamedChoice(function=asked) if isinstance(asked, dict) else asked
    tools = distinct(filter(None, (_tool(tool, f"{field}[{index}]", notes) for index, tool in enumerate(given))))
    turns = [
        _turn(message, index, image_inputs, tools, has_results or message is not body.messages[-1])
        for index, message in enumerate(body.messages)
    ]
    tool_choice, chosen_tools = _tool_choice(choice)
    conversation = Conversation(
        _with_function_results(turns),
        tools,
        tool_choice,
        chosen_tools,
        parallel_calls=body.parallel_tool_calls is not False and not body.uses_functions,
        variables=body.chat_template_kwargs or {},
        opens_reply=body.add_generation_prompt is not False,
        continues=_continues(body, turns, app.settings.chat.prefill_assistant),
    )
    budget = body.thinking_budget_tokens if body.reasoning_budget_tokens is None else body.reasoning_budget_tokens
    thinking = Thinking((budget or 0) > 0 or None, body.reasoning_effort, budget, body.reasoning_format)
    return ChatRequest(app, tenant, body, conversation, thinking, image_inputs)


def _continues(body: ChatBody, turns: list[Turn], by_default: bool) -> Literal["content", "reasoning"] | None:
    """Returns the part of the last message that the reply continues. Two assistant messages get a new reply."""
    ends_with_one_reply = turns[-1].role == "assistant" and (len(turns) == 1 or turns[-2].role != "assistant")
    if not (body.continue_final_message or (by_default and ends_with_one_reply)):
        return None
    part = continued_part(turns, "messages")
    if body.continue_final_message != "reasoning_content":
        return "content" if body.continue_final_message == "content" else part
    if turns[-1].content:
        raise InvalidRequestError("invalid continue_final_message: the reasoning is over, as content follows it")
    return "reasoning"


def _with_function_results(turns: list[Turn]) -> list[Turn]:
    """Links each message of the older role `function`, which has no call id, to the call before it."""
    changed, call_id = [], ""
    for turn in turns:
        changed.append(replace(turn, role="tool", call_id=call_id) if turn.role == "function" else turn)
        call_id = turn.calls[-1].id if turn.calls else call_id
    return changed


def _turn(message: _Message, number: int, image_inputs: ImageInputs, tools: list[Tool], is_settled: bool) -> Turn:
    field = f"messages[{number}]"
    if message.content is None and message.role not in ("assistant", "tool", "function"):
        raise InvalidRequestError(f"invalid {field}: it has no content")
    content = message.content or message.refusal or []
    parts = [_Part("text", content)] if isinstance(content, str) else content
    texts, reasonings = [], [message.reasoning_content or message.reasoning]
    for index, part in enumerate(parts):
        if part.type in ("thinking", "reasoning"):
            reasonings.append(part.thinking or part.text)
        elif part.type in ("image_url", "input_image"):
            url = None if message.role == "assistant" else part.image_url
            texts.append(image_inputs.image(url, part.type, f"{field}.content[{index}]", is_settled=is_settled))
        elif part.type == "tool_reference" and (found := [tool for tool in tools if tool.name == part.name]):
            texts.append(described(found))
        elif part.file and (text := file_text(part.file.get("filename"), part.file.get("file_data"))) is not None:
            texts.append(text)
        elif part.type not in ("text", "refusal", "input_text", "output_text"):
            texts.append(image_inputs.attachment(part.type, f"{field}.content[{index}]", is_settled=is_settled))
        elif (text := part.refusal if part.text is None else part.text) is None:
            raise InvalidRequestError(f"invalid {field}.content[{index}]: it has no text")
        else:
            texts.append(text)
    calls = message.tool_calls or []
    if (older := message.function_call) and older.name and not calls:
        calls = [_ToolCall(f"call_{number}", _Called(older.name, older.arguments))]
    return Turn(
        message.role,
        image_inputs.joined(texts),
        next((each for each in reasonings if each and isinstance(each, str)), ""),
        tuple(_call(call, f"{field}.tool_calls[{index}]") for index, call in enumerate(calls)),
        message.tool_call_id or "",
        message.name or "",
        origin=field,
    )


def _call(call: _ToolCall, field: str) -> Call:
    if call.custom:
        return Call(call.id or "", call.custom.name, {"input": call.custom.input or ""})
    if not call.function:
        raise InvalidRequestError(f"invalid {field}: it has no function")
    given = call.function.arguments or {}
    return Call(call.id or "", call.function.name, decode_arguments(given) if isinstance(given, str) else given)


def _tool(tool: _Tool, field: str, notes: Notes) -> Tool | None:
    if tool.custom:
        return free_form_tool(tool.custom.name, tool.custom.description, tool.custom.format)
    if tool.type not in ("function", "custom"):
        notes.add("tools_skipped", tool.type)
        return None
    if tool.function is None:
        raise InvalidRequestError(f"invalid {field}: it has no {tool.type}")
    definition = validated(tool.function, _Definition, f"{field}.function")
    return Tool({key: value for key, value in tool.function.items() if value is not None}, bool(definition.strict))


def _tool_choice(choice: ToolChoice | _NamedChoice | None) -> tuple[ToolChoice, frozenset[str] | None]:
    if not isinstance(choice, _NamedChoice):
        return choice or "auto", None
    if choice.allowed_tools:
        return choice.allowed_tools.mode, frozenset(tool.name for tool in choice.allowed_tools.tools)
    if not (choice.function or choice.custom):
        raise InvalidRequestError("invalid tool_choice: it names no tool")
    return "required", frozenset([choice.name])
