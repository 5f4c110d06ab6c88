"""OpenAI's chat completions, and /apply-template, which shows the prompt that they would use."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from warmslot.api.dialects.openai import OpenAIReply
from warmslot.api.events import Event
from warmslot.api.exchange import Exchange
from warmslot.api.fields import GenerationFields, TopCount
from warmslot.api.generation import generate
from warmslot.api.messages import MAX_MESSAGES, Message, RenderedChat, find_anchor, render_chat
from warmslot.api.request import Prompt
from warmslot.api.service import Service
from warmslot.errors import InvalidRequestError

_ToolChoice = Literal["none", "auto", "required"] | dict[str, Any] | None


class ChatBody(GenerationFields, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | Literal["content"] | None = None

    tools: list[Any] | None = None
    tool_choice: _ToolChoice = None
    functions: list[Any] | None = None
    function_call: _ToolChoice = None
    web_search_options: dict[str, Any] | None = None
    modalities: list[str] | None = None
    reasoning_format: str | None = None
    thinking_budget_tokens: int | None = None
    reasoning_budget_tokens: int | None = None

    def top_logprobs_wanted(self) -> int | None:
        if self.logprobs:
            return self.top_logprobs or self.n_probs or 0
        if self.top_logprobs:
            raise InvalidRequestError("invalid top_logprobs: it requires logprobs to be true")
        return super().top_logprobs_wanted()

    def unsupported_features(self) -> dict[str, object]:
        return super().unsupported_features() | {
            'tools, unless tool_choice is "none",': self.tools and self.tool_choice != "none",
            "a tool_choice that forces a call": self.tool_choice not in (None, "none", "auto"),
            "functions": self.functions and self.function_call != "none",
            "a function_call that forces a call": self.function_call not in (None, "none", "auto"),
            "web_search_options": self.web_search_options is not None,
            "a reasoning_format other than auto or none": self.reasoning_format not in (None, "auto", "none"),
            "modalities other than text": set(self.modalities or ()) - {"text"},
            "thinking_budget_tokens": self.thinking_budget_tokens not in (None, -1),
            "reasoning_budget_tokens": self.reasoning_budget_tokens not in (None, -1),
        }


def _template_variables(service: Service, body: ChatBody) -> dict[str, Any]:
    variables = dict(service.settings.chat_template_kwargs)
    if body.reasoning_effort == "none":
        variables["enable_thinking"] = False
    elif body.reasoning_effort:
        variables["reasoning_effort"] = body.reasoning_effort
    return variables | (body.chat_template_kwargs or {})


def _render(service: Service, body: ChatBody) -> RenderedChat:
    body.refuse_unsupported()
    return render_chat(
        service.model.template,
        body.messages,
        _template_variables(service, body),
        open_reply=body.add_generation_prompt is not False,
        resume=bool(body.continue_final_message) or body.messages[-1].role == "assistant",
    )


class ChatReply(OpenAIReply):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody) -> None:
        chat = _render(service, body)
        tokens = service.encoder.chat(chat.prompt)
        anchor_tokens = 0
        if service.settings.disk.folder:
            anchor_tokens = find_anchor(service.model, body.messages, _template_variables(service, body), tokens)
        super().__init__(service, body, [Prompt(tokens, chat.prefill if body.echo else "", anchor_tokens)])
        self._has_opened = False

    def chunks(self, event: Event) -> bytes:
        data = self.progress_chunks(event, {"delta": {}}) + self.adding_chunk(event, {"delta": {"content": event.text}})
        if event.finish:
            data += self.closing_chunk(event, {"delta": {}})
        if data and not self._has_opened:
            self._has_opened = True
            # All at once: OpenAI's streaming helper needs to meet the choices in order, and each role only once.
            role = {"delta": {"role": "assistant", "content": None}}
            data = b"".join(self.empty_chunk(choice, role) for choice in self.choices) + data
        return data

    def whole_text(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text}}

    def logprobs(self, event: Event) -> dict[str, Any]:
        return {"content": self.probabilities(event.tokens)}


async def chat_completions(service: Service, exchange: Exchange) -> None:
    await generate(await exchange.parse(ChatBody, lambda body: ChatReply(service, body)), exchange)


async def apply_template(service: Service, exchange: Exchange) -> None:
    await exchange.send_json({"prompt": await exchange.parse(ChatBody, lambda body: _render(service, body).prompt)})
