"""Turns a conversation into a prompt, for all the chat dialects."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import Any, Self

from warmslot.api.pipeline.images import ImageInputs
from warmslot.api.pipeline.notes import Notes
from warmslot.api.pipeline.prompts import Prompt
from warmslot.api.pipeline.request import GenerationRequest
from warmslot.cache.hashes import common_prefix_length
from warmslot.chat.renderer import RenderedPrompt
from warmslot.chat.turns import Conversation, Tool, Turn
from warmslot.errors import InvalidRequestError
from warmslot.requests import Grammar
from warmslot.settings import ReasoningFormat

log = logging.getLogger("warmslot.chat")

MAX_COUNTED_CHARS = 2**23

_NOT_RENDERED = RenderedPrompt("", "", "answering")
_BILLING_STAMP = re.compile(r"x-anthropic-billing-header:(?: *[\w.-]+=[^;\s]*;?)*\s*")


@dataclass(frozen=True)
class Thinking:
    """Holds what a request says about reasoning. None leaves a choice to the flags."""

    is_on: bool | None = None
    effort: str | None = None
    budget_tokens: int | None = None
    format: ReasoningFormat | None = None


@dataclass(frozen=True)
class ChatRequest(GenerationRequest):
    """A request with a conversation. Its id is also the reply id of its first choice."""

    conversation: Conversation
    thinking: Thinking
    image_inputs: ImageInputs
    rendered: RenderedPrompt = _NOT_RENDERED  # set by `render`

    @property
    def notes(self) -> Notes:
        return self.image_inputs.notes

    def render(self) -> Self:
        """Replays the stored replies and applies the chat template, unless that has been done."""
        if self.rendered is not _NOT_RENDERED:
            return self
        _check_tool_choice(given := self.conversation)
        turns, variables = _without_billing_stamp(given.turns), self._variables()
        conversation = self._replayed(replace(given, turns=turns, variables=variables))
        return replace(self, conversation=conversation, rendered=self.app.renderer.render(conversation))

    def counter(self) -> Callable[[], Awaitable[int]]:
        """Tokenises the text now, and leaves the images to the call. A prompt that overflows is counted too."""
        if (chars := len(self.rendered.prompt)) > MAX_COUNTED_CHARS:
            raise InvalidRequestError(f"the prompt has {chars} characters; at most {MAX_COUNTED_CHARS} are counted")
        return partial(self.image_inputs.count_tokens, self.app.model.encode_chat(self.rendered.prompt))

    def tokens_on(self, day: date) -> list[int]:
        """Returns the prompt as it was on another day, with each image still one placeholder token."""
        rendered = self.app.renderer.render(replace(self.conversation, day=day))
        return self.app.model.encode_chat(rendered.prompt)

    def _tokenised_prompts(self) -> list[Prompt]:
        app, tokens = self.app, self.app.encoder.chat(self.rendered.prompt, self.tenant)
        anchor_tokens = self._anchor_tokens(tokens) if app.settings.disk.folder else 0
        grammar, last_words = self._grammar(self.conversation), app.settings.chat.reasoning_budget_message
        budget = app.renderer.reasoning_budget(self.conversation, self.rendered.phase, self._budget_tokens, last_words)
        return [Prompt(tokens, "", anchor_tokens, grammar, budget)]

    async def _completed_prompts(self) -> list[Prompt]:
        """Expands the images, and loosens tool schemas that cannot be enforced, so that an agent keeps its tools."""
        (prompt,) = self.prompts
        try:
            if prompt.grammar:
                await self.app.constraints.check(prompt.grammar)
        except InvalidRequestError as error:
            if not (grammar := await asyncio.to_thread(self._loose_grammar)):
                raise
            prompt = replace(prompt, grammar=grammar)
            self.notes.add("schemas_not_enforced", str(error))
        return [await self.image_inputs.filled(prompt, self.app.limits.context_tokens)]

    def _loose_grammar(self) -> Grammar | None:
        """Returns a grammar that takes any arguments, unless the request has insisted on the tools' schemas."""
        conversation = self.conversation
        if conversation.tool_choice != "auto" or not conversation.tools:
            return None
        any_object = {"parameters": {"type": "object"}}
        tools = [tool if tool.is_strict else Tool(tool.function | any_object) for tool in conversation.tools]
        return self._grammar(replace(conversation, tools=tools))

    @property
    def _budget_tokens(self) -> int:
        asked = self.thinking.budget_tokens
        return self.app.settings.chat.reasoning_budget if asked is None or asked < 0 else asked

    def _grammar(self, conversation: Conversation) -> Grammar | None:
        answer_rule, has_budget = self.app.constraints.rule(self.body), self._budget_tokens >= 0
        return self.app.renderer.grammar(conversation, self.rendered.phase, answer_rule, has_budget)

    def _replayed(self, conversation: Conversation) -> Conversation:
        if self.app.replies is None or not self.app.renderer.parses_replies:
            return conversation
        turns = conversation.turns
        history = turns[:-1] if conversation.continues else turns
        replayed = self.app.replies.replay(self.tenant, history, conversation.tools)
        for index in replayed.changed:
            replayed.turns[index] = self.app.renderer.freeze_turn(replayed.turns[index], conversation.variables)
        if replayed.changed:
            self.app.trace.write("replies_changed", self.id, turns=replayed.changed)
        if replayed.lost:
            message = "their reasoning state is gone, so the chat continues from the visible history"
            log.warning("%d of a chat's earlier replies are not held: %s", len(replayed.lost), message)
            self.app.trace.write("reply_state_lost", self.id, turns=replayed.lost)
        return replace(conversation, turns=replayed.turns + turns[len(history) :])

    def _variables(self) -> dict[str, Any]:
        """Returns the template's variables. The request overrides the flags, and a named value a derived one."""
        settings = self.app.settings
        by_flags = Thinking(settings.chat.reasoning, settings.chat.reasoning_effort, settings.chat.reasoning_budget)
        by_server = self._derived(by_flags) | settings.template.chat_template_kwargs
        return by_server | self._derived(self.thinking) | self.conversation.variables

    def _derived(self, thinking: Thinking) -> dict[str, Any]:
        is_on = False if thinking.effort == "none" or thinking.budget_tokens == 0 else thinking.is_on
        effort = None
        if thinking.effort and thinking.effort not in ("none", "default"):
            effort = self.app.renderer.nearest_effort(thinking.effort)
        variables = {"enable_thinking": is_on, "reasoning_effort": effort}
        return {name: value for name, value in variables.items() if value is not None}

    def _anchor_tokens(self, tokens: list[int]) -> int:
        """Counts the tokens shared with a chat that opens with another question, which works with any template."""
        try:
            other = self.app.renderer.with_other_question(self.conversation)
        except InvalidRequestError:
            return 0
        return common_prefix_length(tokens, self.app.model.encode_chat(other)) if other else 0


def _check_tool_choice(conversation: Conversation) -> None:
    if unknown := (conversation.chosen_tools or frozenset()) - {tool.name for tool in conversation.tools}:
        raise InvalidRequestError(f"invalid tool_choice: there is no tool {min(unknown)[:64]!r}")
    if conversation.tool_choice == "required" and not conversation.callable_tools:
        raise InvalidRequestError("invalid tool_choice: it asks for a call, but there is no tool that the client runs")


def _without_billing_stamp(turns: Sequence[Turn]) -> list[Turn]:
    """Removes the header that Claude Code puts before its system prompt. It keeps changing and means nothing here."""
    if turns and turns[0].role in ("system", "developer") and (stamp := _BILLING_STAMP.match(turns[0].content)):
        return [replace(turns[0], content=turns[0].content[stamp.end() :]), *turns[1:]]
    return list(turns)
