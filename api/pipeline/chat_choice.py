"""Parses a chat's reply into reasoning, content and tool calls as it is generated, and stores it at the end."""

from collections.abc import Callable

from warmslot.api.pipeline.chats import ChatRequest
from warmslot.api.pipeline.events import Choice, Event
from warmslot.chat.parser import ReplyParser
from warmslot.chat.parts import Delta
from warmslot.chat.replay import StoredCall, StoredReply, new_reply_id
from warmslot.chat.turns import Turn
from warmslot.requests import EngineOutput, EngineRequest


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
