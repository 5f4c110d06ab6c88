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
from warmslot.chat.turns import Conversation, Turn
from warmslot.chat.verbatim import call_span, insert_replies, placeholder
from warmslot.errors import InvalidRequestError
from warmslot.requests import Grammar, ReasoningBudget
from warmslot.settings import Settings
from warmslot.text.escaping import Escaper, unescaped
from warmslot.text.template import ChatTemplate

_ROLES = ("system", "developer", "user", "assistant", "tool")


class RenderedPrompt(NamedTuple):
    prompt: str  # escaped, for `Tokenizer.encode_escaped`
    reply_prefix: str  # the end of `prompt` that is part of the reply, after `TemplateCaps.reply_opening`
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

    def markup_tokens(self, conversation: Conversation) -> dict[str, int]:
        """Returns the control tokens that must stay in the reply's text, since its parser looks for them."""
        with_calls = bool(conversation.tools) and conversation.tool_choice != "none"
        markers = self.tool_parser.markers(with_calls=with_calls) if self.parses_replies else ()
        return {text: self.escaper.control_tokens[text] for text in markers if text in self.escaper.control_tokens}

    def render(self, conversation: Conversation) -> RenderedPrompt:
        if not self._jinja and (conversation.tools or conversation.tool_choice != "auto"):
            field = "tools" if conversation.tools else "tool_choice"
            raise InvalidRequestError(f"invalid {field}: it requires --jinja, and this server runs with --no-jinja")
        turns = conversation.turns[:-1] if conversation.continues else conversation.turns
        opens_reply = conversation.opens_reply or bool(conversation.continues)
        prompt = self._history(replace(conversation, turns=turns, opens_reply=opens_reply))
        if not opens_reply:
            return RenderedPrompt(prompt, "", "answering")
        opening, phase = self.caps.reply_opening, self._phase(prompt)
        reply_prefix = prompt.rpartition(opening)[2] if opening and opening in prompt else ""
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
        nonce, result = secrets.token_hex(8), Turn("tool", "Done.", call_id=escaped.calls[-1].id)
        replies = placeholder(escaped, nonce), escaped
        chats = (normalise_turns([Turn("user", "Go."), reply, result], [], self.caps) for reply in replies)
        try:
            stub, whole = (self._fill_template(Conversation(turns, variables=variables)) for turns in chats)
        except InvalidRequestError:
            return turn
        span = call_span(stub, stub.find(nonce), self.caps.reply_opening, self.tool_parser)
        if not span or not whole.startswith(stub[: span[0]]) or not whole.endswith(stub[span[1] :]):
            return turn
        return replace(turn, generated=whole[span[0] : len(whole) - len(stub) + span[1]])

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
        constrains_calls = restricts_tools or needs_call or (bool(tools) and not self.tool_parser.is_native)
        if not (answer or constrains_calls or (has_budget and not self.tool_parser.reasons_once)):
            return None
        lark = Lark(self.markup_tokens(replace(conversation, tool_choice="auto")))
        spec = GrammarSpec(phase, tools, needs_call, conversation.parallel_calls, answer and lark.rule(answer))
        resumes_answer = answer and not needs_call and conversation.continues and phase == "answering"
        prefix = self.escaper.text(self._visible(conversation.turns[-1].content)) if resumes_answer else ""
        return Grammar(lark.source(self.tool_parser.grammar(lark, spec)), prefix)

    def _history(self, conversation: Conversation) -> str:
        """Renders the turns, with each replayed reply as it was generated unless the template does not allow that."""
        escape, secret = self._client_text, secrets.token_hex(8)
        tools = [escape.tool(tool) for tool in conversation.tools if tool.is_listed]
        escaped = [escape.turn(turn) for turn in conversation.turns]
        normalised = normalise_turns(escaped, tools, self.caps) if self._jinja else escaped
        nonces = {index: f"{secret}x{index}x" for index, turn in enumerate(normalised) if turn.generated is not None}
        stubs = [placeholder(turn, nonces[index]) if index in nonces else turn for index, turn in enumerate(normalised)]
        variables = escape.variables(conversation.variables)
        prompt = self._fill_template(replace(conversation, turns=stubs, tools=tools, variables=variables))
        replies = [(nonce, normalised[index]) for index, nonce in nonces.items()]
        replayed = insert_replies(prompt, replies, self.caps.reply_opening, self.tool_parser)
        if replayed is None or secret in replayed:
            return self._history(replace(conversation, turns=[replace(t, generated=None) for t in conversation.turns]))
        return replayed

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
        variables = self.caps.defaults | chat.variables
        if chat.tools and self.tool_parser.is_native:
            variables["tools"] = [self.tool_parser.tool(tool) for tool in chat.tools]
        messages = [self.tool_parser.message(turn) for turn in chat.turns]
        return self._template.render(
            messages, add_generation_prompt=chat.opens_reply, variables=variables, day=chat.day
        )

    def _phase(self, prompt: str) -> ReasoningPhase:
        tags, ending = self.tool_parser.reasoning_tags, prompt[-64:].rstrip()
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
