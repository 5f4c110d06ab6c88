"""Parses a chat's reply into reasoning, content and tool calls as it is generated, and stores it at the end."""

from collections.abc import Callable, Sequence

from warmslot.api.pipeline.chats import ChatRequest
from warmslot.api.pipeline.events import Choice, Ending, Event
from warmslot.api.pipeline.prompt_scores import Sampled
from warmslot.chat.parser import ReplyParser
from warmslot.chat.parts import Delta
from warmslot.chat.replay import StoredCall, StoredReply, new_reply_id
from warmslot.chat.turns import Turn
from warmslot.requests import EngineRequest


class ChatChoice(Choice):
    def __init__(self, index: int, request: EngineRequest, chat: ChatRequest, is_named: Callable[[str], bool]) -> None:
        renderer, conversation = chat.app.renderer, chat.conversation
        super().__init__(index, request, chat.body, chat.app.model.tokenizer, echo="")
        self.reply_id = new_reply_id() if index else chat.id
        self.shown_tokens = frozenset(renderer.markup_tokens(conversation).values())
        form, phase = chat.thinking.format or chat.app.settings.chat.reasoning_format, chat.rendered.phase
        self.parser = ReplyParser(renderer.tool_parser, conversation, phase, form, parses=renderer.parses_replies)
        self._markup_spans: list[tuple[int, int]] = []  # where the reply's text comes from real control tokens
        self.reasoning_tokens = 0
        self._chat, self._is_named = chat, is_named
        self._start = conversation.turns[-1] if conversation.continues else Turn("assistant")
        echo = [Delta("reasoning", self._start.reasoning), Delta("content", self._start.content)]
        self._unsent = [delta for delta in echo if chat.body.echo and delta.text]

    @property
    def may_end_itself(self) -> bool:
        return super().may_end_itself or not self._chat.conversation.parallel_calls

    def counts(self) -> dict[str, int]:
        return super().counts() | {"calls": len(self.parser.parts.calls)}

    def _event(self, text: str, tokens: Sequence[Sampled], finish: Ending | None) -> Event:
        parser = self.parser
        if tokens and tokens[0].token in self.shown_tokens and finish != "eos":
            end = self.text.decoded_chars
            self._markup_spans.append((end - len(self._chat.app.model.tokenizer.decode([tokens[0].token])), end))
        was_thinking = parser.is_thinking
        deltas = parser.feed(text, last=True, is_cut=finish != "eos") if finish else parser.feed(text)
        if was_thinking or parser.is_thinking:
            self.reasoning_tokens += len(tokens)
        if self._unsent:
            deltas, self._unsent = self._unsent + deltas, []
        if parser.is_halted:
            finish = "call"
        elif finish and parser.parts.is_in_call:  # whatever ended it, a client must not take it for whole
            finish = "limit"
        if finish:
            self._conclude(finish)
        return Event(self, text, tokens, finish, deltas, self.latest.scores)

    def _conclude(self, finish: str) -> None:
        """Stores the reply before the client hears of its end, since the next request may come at once."""
        chat, parts, start = self._chat, self.parser.parts, self._start
        calls = [StoredCall(call.name, call.arguments, call.own_id) for call in parts.calls]
        content, reasoning = start.content + parts.content.text, start.reasoning + parts.reasoning.text
        if chat.app.replies and chat.app.renderer.parses_replies and (calls or self._is_named(reasoning)):
            is_whole = finish in ("eos", "call")  # otherwise it may have left markup open
            generated = chat.rendered.reply_prefix + self._escaped_reply() if is_whole else None
            images_allow_it = not self.request.images or chat.app.settings.disk.saves_images
            on_disk = chat.body.store is not False and images_allow_it
            reply = StoredReply(generated, content, reasoning, calls)
            chat.app.replies.put(chat.tenant, self.reply_id, reply, on_disk=on_disk)

    def _escaped_reply(self) -> str:
        """Escapes control tokens that the model only spelled, as when it quotes a file, so that they stay text."""
        renderer, pieces, done = self._chat.app.renderer, [], 0
        added = renderer.tool_parser.list_closing if self.parser.is_halted else ""  # by the parser, as markup
        escape, generated = renderer.escaper.text, self.parser.generated.removesuffix(added)
        for start, end in self._markup_spans:
            pieces += [escape(generated[done:start]), generated[start:end]]
            done = end
        return "".join([*pieces, escape(generated[done:]), added])
