"""What the chat dialects share: a conversation becomes a prompt, and a reply is parsed and remembered."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property, partial
from typing import Any

from warmslot.api.app_state import AppState
from warmslot.api.dialects.translation import without_billing_stamp
from warmslot.api.http.bodies import Body
from warmslot.api.http.context import RequestContext
from warmslot.api.pipeline.events import Choice, Event
from warmslot.api.pipeline.fields import GenerationFields
from warmslot.api.pipeline.generation import generate
from warmslot.api.pipeline.images import ImageInputs
from warmslot.api.pipeline.request import Prompt
from warmslot.api.pipeline.response_writer import ResponseWriter
from warmslot.cache.hashes import pack
from warmslot.cache.prefix import common_prefix_length
from warmslot.chat.parser import ReplyParser
from warmslot.chat.parts import Delta
from warmslot.chat.replay import StoredCall, StoredReply, new_reply_id
from warmslot.chat.token_origin import TokenOrigin, find_token_origin
from warmslot.chat.turns import Conversation, Tool, Turn
from warmslot.errors import InvalidRequestError
from warmslot.requests import EngineOutput, EngineRequest, Grammar
from warmslot.settings import ReasoningFormat

log = logging.getLogger("warmslot.chat")

MAX_COUNTED_CHARS = 2**23


@dataclass(frozen=True)
class Thinking:
    """What a request says about reasoning. None leaves it to the flags."""

    is_on: bool | None = None
    effort: str | None = None
    budget_tokens: int | None = None
    format: ReasoningFormat | None = None


class Chat:
    """Building one renders the prompt, which can take long and read the disk."""

    def __init__(
        self, app: AppState, tenant: bytes, conversation: Conversation, thinking: Thinking, image_inputs: ImageInputs
    ) -> None:
        self.app, self.tenant, self.image_inputs, self.notes = app, tenant, image_inputs, image_inputs.notes
        self.id = new_reply_id()  # also that of its first choice
        settings = app.settings
        self.reasoning_format = thinking.format or settings.chat.reasoning_format
        budget = thinking.budget_tokens
        self._budget_tokens = settings.chat.reasoning_budget if budget is None or budget < 0 else budget
        _check_tool_choice(conversation)
        turns, variables = without_billing_stamp(conversation.turns), self._variables(conversation, thinking)
        self.conversation = self._recalled(replace(conversation, turns=turns, variables=variables))
        self.rendered = app.renderer.render(self.conversation)
        self._answer_rule: str | None = None

    def prompt(self, fields: GenerationFields) -> Prompt:
        """The album has yet to fill its images in."""
        app = self.app
        fields.refuse_unsupported()
        tokens = app.encoder.chat(self.rendered.prompt)
        self._answer_rule = app.constraints.rule(fields)
        last_words = app.settings.chat.reasoning_budget_message
        return Prompt(
            tokens,
            anchor_tokens=self._anchor_tokens(tokens) if app.settings.disk.folder else 0,
            grammar=self._grammar(self.conversation),
            reasoning_budget=app.renderer.reasoning_budget(
                self.conversation, self.rendered.phase, self._budget_tokens, last_words
            ),
        )

    def counter(self) -> Callable[[], Awaitable[int]]:
        """Tokenises the text now, and leaves the images to the call. A prompt that overflows is counted too."""
        if (chars := len(self.rendered.prompt)) > MAX_COUNTED_CHARS:
            raise InvalidRequestError(f"the prompt has {chars} characters; at most {MAX_COUNTED_CHARS} are counted")
        return partial(self.image_inputs.count_tokens, self.app.model.encode_chat(self.rendered.prompt))

    def tokens_on(self, day: date) -> list[int]:
        """Returns the prompt as it was on another day. The album has yet to fill its images in."""
        rendered = self.app.renderer.render(replace(self.conversation, day=day))
        return self.app.model.encode_chat(rendered.prompt)

    def loose_grammar(self) -> Grammar | None:
        """One that takes any arguments, unless the request has insisted on the tools' schemas."""
        conversation = self.conversation
        if conversation.tool_choice != "auto" or not conversation.tools:
            return None
        any_object = {"parameters": {"type": "object"}}
        tools = [tool if tool.is_strict else Tool(tool.function | any_object) for tool in conversation.tools]
        return self._grammar(replace(conversation, tools=tools))

    def _grammar(self, conversation: Conversation) -> Grammar | None:
        has_budget = self._budget_tokens >= 0
        return self.app.renderer.grammar(conversation, self.rendered.phase, self._answer_rule, has_budget)

    def _recalled(self, conversation: Conversation) -> Conversation:
        if self.app.replies is None or not self.app.renderer.parses_replies:
            return conversation
        turns = conversation.turns
        history = turns[:-1] if conversation.continues else turns
        recalled = self.app.replies.replay(self.tenant, history, conversation.tools)
        for index in recalled.changed:
            recalled.turns[index] = self.app.renderer.freeze_turn(recalled.turns[index], conversation.variables)
        if recalled.changed:
            self.app.trace.write("replies_changed", self.id, turns=recalled.changed)
        if recalled.lost:
            message = "their reasoning state is gone, so the chat continues from the visible history"
            log.warning("%d of a chat's earlier replies are not held: %s", len(recalled.lost), message)
            self.app.trace.write("reply_state_lost", self.id, turns=recalled.lost)
        return replace(conversation, turns=recalled.turns + turns[len(history) :])

    def _variables(self, conversation: Conversation, thinking: Thinking) -> dict[str, Any]:
        """The request's beat the flags', and a variable that is given by name beats a derived one."""
        settings = self.app.settings
        by_flags = Thinking(settings.chat.reasoning, settings.chat.reasoning_effort, settings.chat.reasoning_budget)
        by_server = self._derived(by_flags) | settings.template.chat_template_kwargs
        return by_server | self._derived(thinking) | conversation.variables

    def _derived(self, thinking: Thinking) -> dict[str, Any]:
        is_on = False if thinking.effort == "none" or thinking.budget_tokens == 0 else thinking.is_on
        effort = None
        if thinking.effort and thinking.effort not in ("none", "default"):
            effort = self.app.renderer.nearest_effort(thinking.effort)
        variables = {"enable_thinking": is_on, "reasoning_effort": effort}
        return {name: value for name, value in variables.items() if value is not None}

    def _anchor_tokens(self, tokens: list[int]) -> int:
        """Those that it shares with a chat that opens with another question, which needs no markers of the template."""
        try:
            other = self.app.renderer.with_other_question(self.conversation)
        except InvalidRequestError:
            return 0
        return common_prefix_length(tokens, self.app.model.encode_chat(other)) if other else 0


class ChatChoice(Choice):
    def __init__(self, index: int, request: EngineRequest, reply: "ChatWriter", *, echoes: bool = False) -> None:
        chat = self._chat = reply.chat
        renderer, conversation = chat.app.renderer, chat.conversation
        super().__init__(index, request, "", reply.request.stop_strings, chat.app.model.tokenizer)
        self.reply_id = new_reply_id() if index else chat.id
        self.shown_tokens = frozenset(renderer.markup_tokens(conversation).values())
        self.parser = ReplyParser(
            renderer.tool_parser,
            conversation,
            chat.rendered.phase,
            chat.reasoning_format,
            parses=renderer.parses_replies,
        )
        self._markup_spans: list[tuple[int, int]] = []  # where the reply's text comes from real control tokens
        self.reasoning_tokens = 0
        self._is_named, self._may_store = reply.is_named, reply.may_store
        self._start = conversation.turns[-1] if conversation.continues else Turn("assistant")
        echo = [Delta("reasoning", self._start.reasoning), Delta("content", self._start.content)]
        self._unsent = [delta for delta in echo if echoes and delta.text]

    @property
    def has_calls(self) -> bool:
        return bool(self.parser.parts.calls)

    def counts(self) -> dict[str, int]:
        return super().counts() | {"calls": len(self.parser.parts.calls)}

    def advance(self, output: EngineOutput) -> Event:
        event, parser = super().advance(output), self.parser
        if not event.tokens and not event.finish:
            return event
        if output.token in self.shown_tokens and event.finish != "eos":
            end = self.text.decoded_chars
            self._markup_spans.append((end - len(self._chat.app.model.tokenizer.decode([output.token])), end))
        was_thinking = parser.is_thinking
        deltas = parser.feed(event.text, last=bool(event.finish), is_cut=event.finish not in (None, "eos"))
        self.reasoning_tokens += len(event.tokens) * (was_thinking or parser.is_thinking)
        event, self._unsent = event._replace(deltas=self._unsent + deltas), []
        if parser.is_halted:
            event = event._replace(finish="call")
        elif event.finish and parser.parts.is_in_call:  # whatever ended it, a client must not take it for whole
            event = event._replace(finish="limit")
        if event.finish:
            self._conclude(event.finish)
        return event

    def _conclude(self, finish: str) -> None:
        """Before the client hears of the end, since its next request may come at once."""
        chat, parts, start = self._chat, self.parser.parts, self._start
        calls = [StoredCall(call.name, call.arguments, call.own_id) for call in parts.calls]
        content, reasoning = start.content + parts.content.text, start.reasoning + parts.reasoning.text
        if chat.app.replies and chat.app.renderer.parses_replies and (calls or self._is_named(reasoning)):
            is_whole = finish in ("eos", "call")  # otherwise it may have left markup open
            generated = chat.rendered.reply_prefix + self._escaped(self.parser.generated) if is_whole else None
            on_disk = self._may_store and (not self.request.images or chat.app.settings.disk.saves_images)
            kept = StoredReply(generated, content, reasoning, calls)
            chat.app.replies.put(chat.tenant, self.reply_id, kept, on_disk=on_disk)

    def _escaped(self, generated: str) -> str:
        """A control token that the model has only spelled, as when it quotes a file, stays text in later prompts."""
        escape, pieces, done = self._chat.app.renderer.escaper.text, [], 0
        for start, end in self._markup_spans:
            pieces += [escape(generated[done:start]), generated[start:end]]
            done = end
        return "".join([*pieces, escape(generated[done:])])


class ChatWriter(ResponseWriter):
    """The `ResponseWriter` of a chat dialect."""

    def __init__(self, chat: Chat, body: GenerationFields) -> None:
        self.chat = chat
        self.may_store = body.store is not False
        self.day = chat.conversation.day if chat.app.model.template.shows_date else None
        super().__init__(chat.app, body, [chat.prompt(body)])

    @cached_property
    def id(self) -> str:
        return self.chat.id

    def place(self, token: int) -> TokenOrigin | None:
        conversation, model = self.chat.conversation, self.app.model
        texts = [model.template.split_at_images(turn.content) for turn in conversation.turns]
        return find_token_origin(conversation, texts, self.request.prompts[0].tokens, token, model.tokenizer)

    def is_named(self, reasoning: str) -> bool:
        """Whether a reply without calls has an id that the client can return."""
        return False

    def new_choice(self, index: int, request: EngineRequest) -> ChatChoice:
        return ChatChoice(index, request, self)

    def summary(self) -> str:
        return "; ".join([super().summary(), *self.chat.notes.counts()])

    def warnings(self) -> dict[str, Any]:
        """A field for the answer, if there is anything to report."""
        return {"warnings": messages} if (messages := self.chat.notes.messages()) else {}


async def answer(ctx: RequestContext, body_type: type[Body], translate: Callable[[Body], ChatWriter]) -> None:
    await send_reply(ctx, await ctx.parse(body_type, translate, may_block=True))


async def send_reply(ctx: RequestContext, reply: ChatWriter) -> None:
    await _settle_grammar(reply)
    chat, prompts = reply.chat, reply.request.prompts
    unfilled = prompts[0].tokens
    prompts[0] = await chat.image_inputs.filled(prompts[0], chat.app.limits.context_tokens)
    reply.has_new_date = bool(reply.day) and await _has_new_date(chat, unfilled, prompts[0].tokens)
    for kind, names in chat.notes.by_kind.items():
        chat.app.trace.write(kind, chat.id, names=list(names))
    await generate(reply, ctx)


async def count_prompt(ctx: RequestContext, body_type: type[Body], translate: Callable[[Body], Chat]) -> int:
    count = await ctx.parse(body_type, lambda body: translate(body).counter(), may_block=True)
    return await count()


async def _has_new_date(chat: Chat, unfilled: list[int], filled: list[int]) -> bool:
    """Says whether less of the prompt would be new if it had an earlier day's date.

    Where it parts from the closest earlier prompt does not tell, as that is often another chat of today.
    """
    sequences = chat.app.sequences
    earlier = sequences.closest(chat.tenant, pack(filled))
    for day in sequences.days_to_try(earlier, chat.conversation.day):
        then = await asyncio.to_thread(chat.tokens_on, day)
        same_end = common_prefix_length(then[::-1], unfilled[::-1])
        if min(head := then[: len(then) - same_end], default=-1) < 0:  # no date, or one that follows an image
            continue
        then = head + filled[len(unfilled) - same_end :]
        if len(then) - sequences.closest(chat.tenant, pack(then)).shared_tokens < len(filled) - earlier.shared_tokens:
            return True
    return False


async def _settle_grammar(reply: ChatWriter) -> None:
    """A schema that cannot be enforced should not cost an agent all of its tools."""
    (prompt,) = reply.request.prompts
    if not prompt.grammar:
        return
    try:
        await reply.app.constraints.check(prompt.grammar)
    except InvalidRequestError as error:
        if not (grammar := await asyncio.to_thread(reply.chat.loose_grammar)):
            raise
        reply.request.prompts[0] = replace(prompt, grammar=grammar)
        reply.chat.notes.add("schemas_not_enforced", str(error))


def _check_tool_choice(conversation: Conversation) -> None:
    if unknown := (conversation.chosen_tools or frozenset()) - {tool.name for tool in conversation.tools}:
        raise InvalidRequestError(f"invalid tool_choice: there is no tool {min(unknown)[:64]!r}")
    if conversation.tool_choice == "required" and not conversation.callable_tools:
        raise InvalidRequestError("invalid tool_choice: it asks for a call, but there is no tool that the client runs")
