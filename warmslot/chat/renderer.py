"""Renders a conversation as a prompt, and derives the grammar and the reasoning budget of its reply."""

import re
import secrets
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from warmslot.chat.client_text import ClientTextEscaper
from warmslot.chat.lark import Lark
from warmslot.chat.normalise import normalise_turns
from warmslot.chat.parser import ReasoningPhase
from warmslot.chat.template_caps import EFFORTS, detect_caps
from warmslot.chat.tool_parsers.base import GrammarSpec
from warmslot.chat.tool_parsers.known_formats import is_in_generic_format
from warmslot.chat.tool_parsers.message_form import simplified
from warmslot.chat.turns import Conversation, Turn
from warmslot.chat.verbatim import insert_replies, own_rendering, placeholder, reply_start
from warmslot.errors import InvalidRequestError
from warmslot.requests import Grammar, ReasoningBudget
from warmslot.settings import Settings
from warmslot.text.escaping import Escaper, unescaped
from warmslot.text.template import ChatTemplate

_ROLES = ("system", "developer", "user", "assistant", "tool")


class RenderedPrompt(NamedTuple):
    prompt: str  # escaped, for `Tokenizer.encode_escaped`
    reply_prefix: str  # the end of `prompt` that is part of the reply, after one of `TemplateCaps.reply_openings`
    phase: ReasoningPhase


class ChatRenderer:
    """Renders conversations with one chat template, after it has escaped and normalised their turns."""

    def __init__(self, template: ChatTemplate, escaper: Escaper, settings: Settings) -> None:
        """Probes the template with the variables of --chat-template-kwargs."""
        variables = settings.template.chat_template_kwargs
        self.caps = detect_caps(template, variables)
        self.tool_parser = self.caps.tool_parser
        self.parses_replies = settings.template.jinja and settings.chat.parses_chat
        self.escaper = escaper
        self._client_text = ClientTextEscaper(self.escaper, self.tool_parser, variables, self._knows_role)
        self._variables = variables
        self._quoted_words = set(re.findall(r"""(?<=['"])[\w-]+(?=['"])""", template.source))
        self._known_roles = dict.fromkeys(_ROLES, True)
        self._jinja = settings.template.jinja
        self._template = template
        self._markup_tokens = [self._control_tokens_in_markup(with_calls) for with_calls in (False, True)]

    def markup_tokens(self, conversation: Conversation) -> dict[str, int]:
        """Returns the control tokens that must stay in the reply's text, since its parser looks for them."""
        return self._markup_tokens[bool(conversation.tools) and conversation.tool_choice != "none"]

    def render(self, conversation: Conversation) -> RenderedPrompt:
        if not self._jinja and (conversation.tools or conversation.tool_choice != "auto"):
            field = "tools" if conversation.tools else "tool_choice"
            raise InvalidRequestError(f"invalid {field}: it requires --jinja, and this server runs with --no-jinja")
        turns = conversation.turns[:-1] if conversation.continues else conversation.turns
        opens_reply = conversation.opens_reply or bool(conversation.continues)
        prompt = self._history(replace(conversation, turns=turns, opens_reply=opens_reply))
        if not opens_reply:
            return RenderedPrompt(prompt, "", "answering")
        start = reply_start(prompt, self.caps.reply_openings, len(prompt), reach=len(prompt))
        reply_prefix = prompt[start:] if start >= 0 else ""
        phase = self._phase(reply_prefix if start >= 0 else prompt)
        if not conversation.continues:
            return RenderedPrompt(prompt, reply_prefix, phase)
        last = self._client_text.prefill(conversation.turns[-1], is_thinking=phase == "thinking")
        prefill, phase = self._prefill(last, conversation.continues == "reasoning", phase)
        prefill = prefill and self._template.reply_gap + prefill.removeprefix(self._template.reply_gap)
        return RenderedPrompt(prompt + prefill, reply_prefix + prefill, phase)

    def freeze_turn(self, turn: Turn, variables: dict[str, Any]) -> Turn:
        """Returns a turn with calls, with `generated` set to what the template renders while it is the latest turn.

        Many templates rewrite such a turn after the user's next message, and every turn since would be computed again.
        """
        if not turn.calls or not self.tool_parser.is_native or (len(turn.calls) > 1 and not self.caps.parallel_calls):
            return turn
        escaped, variables = self._client_text.turn(turn), self._client_text.variables(variables)
        early = escaped.content if self.caps.has_late_content else ""  # the model wrote it before its calls

        def render(turns: list[Turn]) -> str:
            return self._fill_template(Conversation(normalise_turns(turns, [], self.caps), variables=variables))

        try:
            reply = replace(escaped, content="") if early else escaped
            text = own_rendering(reply, render, self.caps.reply_openings, self.tool_parser)
        except InvalidRequestError:
            return turn
        opening = self.tool_parser.opening
        return turn if text is None else replace(turn, generated=text.replace(opening, early + opening, 1))

    def with_other_question(self, conversation: Conversation) -> str | None:
        """Renders the chat up to its first question, with that question changed. Returns None if there is none."""
        opening = list(takewhile(lambda turn: turn.role != "assistant", conversation.turns))
        index = max((index for index, turn in enumerate(opening) if turn.role == "user"), default=None)
        if index is None:
            return None
        other = replace(opening[index], content="1" if opening[index].content.lstrip().startswith("0") else "0")
        return self._history(replace(conversation, turns=[*opening[:index], other], opens_reply=True))

    def nearest_effort(self, effort: str) -> str | None:
        """Maps a reasoning effort to the nearest that the template takes. Clients send the levels of other models."""
        if effort not in EFFORTS:
            return effort
        wanted = EFFORTS.index(effort)
        return min(reversed(self.caps.efforts), key=lambda other: abs(EFFORTS.index(other) - wanted), default=None)

    def reasoning_budget(
        self, conversation: Conversation, phase: ReasoningPhase, tokens: int, last_words: str
    ) -> ReasoningBudget | None:
        tags = self.tool_parser.reasoning_tags
        if not tags or not self.parses_replies or tokens < 0 or phase == "answering":
            return None
        opening = tags.opening if phase == "undecided" else ""
        call = self.tool_parser.opening if self.tool_parser.call_in_reasoning and conversation.callable_tools else ""
        return ReasoningBudget(tokens, opening, tags.closing, last_words + tags.closed, call)

    def grammar(
        self, conversation: Conversation, phase: ReasoningPhase, answer: str | None, has_budget: bool
    ) -> Grammar | None:
        """Returns the reply's grammar, or None if it needs none. `answer` is a rule that the content must match."""
        if not self.parses_replies:
            prefix = self.escaper.text(conversation.turns[-1].content) if conversation.continues else ""
            return Grammar(f"start: {answer}", prefix) if answer else None
        tools = conversation.callable_tools
        restricts_tools = len(tools) < len(conversation.tools) or any(tool.is_strict for tool in tools)
        needs_call = conversation.tool_choice == "required"
        is_untaught = not self.tool_parser.is_native or self.tool_parser.form.tool_place == "system_text"
        constrains_calls = restricts_tools or needs_call or (bool(tools) and is_untaught)
        if not (answer or constrains_calls or (has_budget and not self.tool_parser.reasons_once)):
            return None
        lark = Lark(self.markup_tokens(replace(conversation, tool_choice="auto")))
        spec = GrammarSpec(phase, tools, needs_call, conversation.parallel_calls, answer and lark.rule(answer))
        resumes_answer = answer and not needs_call and conversation.continues and phase == "answering"
        prefix = self.escaper.text(self._visible(conversation.turns[-1].content)) if resumes_answer else ""
        return Grammar(lark.source(self.tool_parser.grammar(lark, spec)), prefix)

    def _control_tokens_in_markup(self, with_calls: bool) -> dict[str, int]:
        markup = "\0".join(self.tool_parser.markers(with_calls=with_calls)) if self.parses_replies else ""
        return {text: token for text, token in self.escaper.control_tokens.items() if text and text in markup}

    def _history(self, conversation: Conversation) -> str:
        """Renders the turns, with each replayed reply as it was generated unless the template does not allow that."""
        turns: list[Turn] = []
        for turn in conversation.turns:
            if self.tool_parser.name not in ("generic", "hermes") and is_in_generic_format(turn):
                turn = replace(turn, generated=None)  # it would teach the model a format that is no longer read
            if self.caps.has_late_content and turn.content and turn.generated is None:
                turn = self.freeze_turn(turn, conversation.variables)
            turns.append(turn)
        prompt = self._with_replies(replace(conversation, turns=turns))
        if prompt is None:
            prompt = self._with_replies(replace(conversation, turns=[replace(t, generated=None) for t in turns]))
        return prompt or ""

    def _with_replies(self, conversation: Conversation) -> str | None:
        """Renders the turns, or returns None if the place of a replayed reply cannot be found."""
        escape, secret = self._client_text, secrets.token_hex(8)
        tools = [escape.tool(tool) for tool in conversation.tools if tool.is_listed]
        escaped = [escape.turn(turn) for turn in conversation.turns]
        normalised = normalise_turns(escaped, tools, self.caps) if self._jinja else escaped
        for index in range(1, len(normalised)):
            if normalised[index - 1].role in self.caps.unopened_after:
                normalised[index] = replace(normalised[index], generated=None)
        nonces = {index: f"{secret}x{index}x" for index, turn in enumerate(normalised) if turn.generated is not None}
        stubs = [
            placeholder(turn, nonces[index], parallel_calls=self.caps.parallel_calls) if index in nonces else turn
            for index, turn in enumerate(normalised)
        ]
        variables = escape.variables(conversation.variables)
        chat = replace(conversation, turns=stubs, tools=tools, variables=variables)
        try:
            prompt = self._fill_template(chat)
        except InvalidRequestError as error:
            if not tools or isinstance(error.__cause__, TimeoutError):
                raise
            prompt = self._fill_template(replace(chat, tools=[simplified(tool) for tool in tools]))
        replies = [(nonce, stubs[index], normalised[index].generated or "") for index, nonce in nonces.items()]
        replayed = insert_replies(prompt, replies, self.caps.reply_openings, self.tool_parser)
        return None if replayed is None or secret in replayed else replayed

    def _knows_role(self, role: str) -> bool:
        """Returns whether the role is a usual one, or one that the template tests for and does not just write out."""
        if role in self._quoted_words and role not in self._known_roles:
            chats = ([Turn("user", "Go."), Turn(each, "Go.")] for each in (role, self.escaper.enclosed(role)))
            probes = (Conversation(turns, variables=self._variables, opens_reply=False) for turns in chats)
            try:
                plain, escaped = map(self._fill_template, probes)
                self._known_roles[role] = plain != unescaped(escaped)
            except InvalidRequestError:
                self._known_roles[role] = True
        return self._known_roles.get(role, False)

    def _fill_template(self, chat: Conversation) -> str:
        """Runs the template on a conversation as it stands, without escaping or normalising it."""
        messages, tools = self.tool_parser.form.inputs(chat.turns, chat.tools if self.tool_parser.is_native else [])
        variables = self.caps.defaults | chat.variables | tools
        if "enable_thinking" in variables:
            variables.setdefault(self.caps.thinking_variable, variables["enable_thinking"])
        return self._template.render(
            messages, add_generation_prompt=chat.opens_reply, variables=variables, day=chat.day
        )

    def _phase(self, prompt: str) -> ReasoningPhase:
        tags, ending = self.tool_parser.reasoning_tags, prompt[-128:].rstrip()
        if not tags or ending.endswith(tags.closing):
            return "answering"
        return "thinking" if ending.endswith(tags.opening) else "undecided"

    def _prefill(self, turn: Turn, continues_reasoning: bool, phase: ReasoningPhase) -> tuple[str, ReasoningPhase]:
        """Returns the text that resumes an assistant's turn, and the phase in which that leaves the model."""
        tags = self.tool_parser.reasoning_tags
        if not tags or phase == "answering":
            return turn.content, "answering"
        if not turn.reasoning and not (turn.content and self.parses_replies):
            return turn.content, phase  # an unparsed reply's content starts where the prompt ends
        is_open = phase == "thinking"
        if turn.content.lstrip().startswith(tags.opening) or (is_open and tags.closing in turn.content):
            text = turn.content.lstrip().removeprefix(tags.opened) if is_open else turn.content
            return text, "answering" if tags.closing in text else "thinking"
        reasoning = (tags.opened if turn.reasoning and not is_open else "") + turn.reasoning
        if continues_reasoning:
            return reasoning, "thinking" if reasoning or is_open else phase
        closed = tags.closed if reasoning or is_open else ""
        return reasoning + closed + self.tool_parser.answer_opening + turn.content, "answering"

    def _visible(self, content: str) -> str:
        tags = self.tool_parser.reasoning_tags
        return content.partition(tags.closing)[2].lstrip() if tags and tags.closing in content else content
