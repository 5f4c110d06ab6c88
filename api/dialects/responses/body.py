"""Parses the body of /v1/responses into a chat request."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from warmslot.api.app_state import AppState
from warmslot.api.dialects.responses.items import History, Item
from warmslot.api.dialects.responses.stored import MAX_ITEMS, StoredResponses
from warmslot.api.dialects.responses.tools import Toolbox, ToolParam, flat_name
from warmslot.api.dialects.tools import distinct
from warmslot.api.dialects.translation import Moderation, Word, continued_part, converted
from warmslot.api.pipeline.chats import ChatRequest, Thinking
from warmslot.api.pipeline.fields import GenerationFields, JsonSchemaFormat, Length, ResponseFormat, TopCount
from warmslot.api.pipeline.images import ImageInputs
from warmslot.chat.turns import Conversation, ToolChoice, Turn
from warmslot.errors import InvalidRequestError


class _TextFormat(msgspec.Struct, omit_defaults=True):
    type: Word
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class _Text(msgspec.Struct, omit_defaults=True):
    format: _TextFormat | None = None


class _Reasoning(msgspec.Struct):
    effort: Word | None = None


class _CacheOptions(msgspec.Struct):
    prewarm: bool | None = None


class _NamedChoice(msgspec.Struct, omit_defaults=True):
    type: Word
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "list[_NamedChoice] | None" = None

    @property
    def tool_name(self) -> str:
        return flat_name(self.namespace, self.name or self.type.removesuffix("_preview").removesuffix("_use"))


class ResponsesBody(GenerationFields, kw_only=True):
    input: str | Annotated[list[dict[str, Any]], Meta(max_length=MAX_ITEMS)] | None = None  # each is an `Item`
    instructions: str | None = None
    previous_response_id: Annotated[str, Meta(max_length=256)] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    max_output_tokens: Length | None = None
    tools: list[dict[str, Any]] | None = None  # each is a `ToolParam`
    tool_choice: ToolChoice | _NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    include: list[str] | None = None
    top_logprobs: TopCount | None = None
    metadata: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    prompt_cache_options: _CacheOptions | None = None
    context_management: list[Any] | None = None
    moderation: Moderation | None = None

    background: bool | None = None
    conversation: Any = None
    prompt: Any = None

    def __post_init__(self) -> None:
        self.n = self.n_cmpl = self.echo = None
        if self.max_output_tokens is not None:
            self.max_completion_tokens = self.max_output_tokens
        if self.prompt_cache_options and self.prompt_cache_options.prewarm:
            self.max_completion_tokens = 0
        if self.text and (form := self.text.format):
            schema = JsonSchemaFormat(schema=form.schema, strict=form.strict)
            self.response_format = ResponseFormat(form.type, json_schema=schema)

    def top_logprobs_wanted(self) -> int | None:
        return self.top_logprobs or (0 if "message.output_text.logprobs" in (self.include or ()) else None)

    def unsupported_features(self) -> dict[str, object]:
        return super().unsupported_features() | {
            "background": self.background,
            "conversation (use previous_response_id)": self.conversation,
            "a stored prompt": self.prompt,
            "moderation that blocks": self.moderation and self.moderation.blocks,
        }


class Input:
    """Holds a request's items, the stored ones first. Building it restores the encrypted replies that they carry."""

    def __init__(self, app: AppState, tenant: bytes, body: ResponsesBody, *, only_counts: bool = False) -> None:
        body.refuse_unsupported()
        self.app, self.tenant, self.body, self.only_counts = app, tenant, body, only_counts
        self.stored = StoredResponses(app.responses, tenant)
        self.sent = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input or []
        self.tools = converted(body.tools or (), ToolParam, "tools")
        own = converted(self.sent, Item, "input")
        self.items = self.stored.resolved(self.stored.history(body.previous_response_id) + own)
        if app.replies and app.replies.cipher:
            if body.store is False:
                app.replies.cipher.load()
            for item in self.items:
                if reply_id := item.encrypted_reply_id:
                    app.replies.restore(tenant, reply_id, item.encrypted_content or "")


@dataclass(frozen=True, kw_only=True)
class ResponsesRequest(ChatRequest):
    given: Input
    toolbox: Toolbox


def to_request(given: Input, dropped: Set[int] = frozenset()) -> ResponsesRequest:
    """Returns the chat that the items make, without those whose indexes are `dropped`."""
    app, tenant, body = given.app, given.tenant, given.body
    image_inputs = ImageInputs(app.images, app.model, tenant)
    for field in ("context_management", "moderation"):
        if getattr(body, field):
            image_inputs.notes.add("fields_ignored", field)
    if dropped:
        image_inputs.notes.add("items_truncated", str(len(dropped)))
    toolbox = Toolbox(image_inputs.notes)
    toolbox.add(given.tools)
    history = History(toolbox, image_inputs)
    turns = history.turns(given.items, dropped)
    if body.instructions:
        turns.insert(0, Turn("system", body.instructions, origin="instructions"))
    if not turns:
        raise InvalidRequestError("invalid input: it is empty")
    is_continued = app.settings.chat.prefill_assistant and history.ends_with_reply
    tool_choice, chosen_tools = _tool_choice(body.tool_choice)
    conversation = Conversation(
        turns,
        distinct(toolbox.tools),
        tool_choice,
        chosen_tools,
        parallel_calls=body.parallel_tool_calls is not False,
        variables=body.chat_template_kwargs or {},
        continues=continued_part(turns, "input", given.only_counts) if is_continued else None,
    )
    thinking = Thinking(effort=(body.reasoning or _Reasoning()).effort)
    return ResponsesRequest(app, tenant, body, conversation, thinking, image_inputs, given=given, toolbox=toolbox)


def _tool_choice(choice: ToolChoice | _NamedChoice | None) -> tuple[ToolChoice, frozenset[str] | None]:
    if not isinstance(choice, _NamedChoice):
        return choice or "auto", None
    if choice.type == "allowed_tools":
        run_by_client = [tool for tool in choice.tools or () if ToolParam(tool.type, execution="client").kind]
        return choice.mode or "auto", frozenset(tool.tool_name for tool in run_by_client)
    return "required", frozenset([choice.tool_name])
