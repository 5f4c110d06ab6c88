"""OpenAI's chat completions, and the route that shows the prompt that they would use."""

from collections.abc import Sequence
from typing import Any, cast

from warmslot.api.app_state import AppState
from warmslot.api.dialects.chat_body import ChatBody, to_request
from warmslot.api.dialects.openai import OpenAIWriter
from warmslot.api.dialects.tools import free_form_input
from warmslot.api.http.context import RequestContext, encode_json
from warmslot.api.pipeline.chat_choice import ChatChoice
from warmslot.api.pipeline.events import Choice, Event, merged
from warmslot.api.pipeline.generation import Dialect
from warmslot.api.pipeline.response_writer import ChatWriter
from warmslot.chat.parts import Delta
from warmslot.requests import EngineRequest

_TEXT_FIELDS = {"reasoning": "reasoning_content", "content": "content"}


class ChatCompletionsWriter(ChatWriter, OpenAIWriter):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    body: ChatBody
    _has_opened = False

    def add_choices(self, requests: list[EngineRequest]) -> None:
        super().add_choices(requests)
        free_form_names = self.body.free_form_names
        self._frames: dict[Choice, dict[str, tuple[bytes, bytes]]] = {}  # by the kind of delta, once a choice streams
        self._calls = [_Calls(cast(ChatChoice, choice).reply_id, free_form_names) for choice in self.choices]

    def chunks(self, event: Event) -> bytes:
        """Most events only add some text, and are written without building their chunk."""
        if len(event.deltas) == 1 and not event.finish and (frames := self._frames.get(event.choice)):
            ((kind, text),) = event.deltas
            if frame := frames.get(kind):
                return frame[0] + encode_json(text) + frame[1]
        data = self._chunks(event)
        is_plain = not (self.shows_every_token or self.body.timings_per_token)
        if is_plain and data and event.tokens and not event.finish and event.choice not in self._frames:
            self._frames[event.choice] = {kind: self._frame(event.choice, name) for kind, name in _TEXT_FIELDS.items()}
        return data

    def _frame(self, choice: Choice, field: str) -> tuple[bytes, bytes]:
        """Returns what stands before and after the text in a chunk that adds to this field."""
        before, _, after = self.empty_chunk(choice, {"delta": {field: ""}}).rpartition(b'""')
        return before, after

    def _chunks(self, event: Event) -> bytes:
        data = self.progress_chunks(event, {"delta": {}})
        if (delta := self._fields(event)) or (event.tokens and self.shows_every_token):
            data += self.adding_chunk(event, {"delta": delta or {"content": ""}})
        if event.scores and not event.choice.index:
            data = self.empty_chunk(event.choice, {"delta": {}}, **self.prompt_logprobs(event)) + data
        if event.finish:
            data += self.closing_chunk(event, {"delta": {}})
        if data and not self._has_opened:
            self._has_opened = True
            # All at once: OpenAI's streaming helper needs to meet the choices in order, and each role only once.
            role = {"delta": {"role": "assistant", "content": None}}
            openings = (self.empty_chunk(c, role, **({} if c.index else self.warnings())) for c in self.choices)
            data = b"".join(openings) + data
        return data

    def whole(self) -> dict[str, Any]:
        scores = self.prompt_logprobs(merged(self.events[self.choices[0]])) if self.scores_prompt else {}
        return super().whole() | self.warnings() | scores

    def whole_fields(self, result: Event) -> dict[str, Any]:
        fields = self._fields(result)
        for call in fields.get("tool_calls", ()):
            del call["index"]
        has_calls = "tool_calls" in fields or "function_call" in fields
        return {"message": {"role": "assistant", "content": None if has_calls else ""} | fields}

    def finish_reason(self, choice: Choice, finish: str | None) -> str | None:
        if finish in ("eos", "call") and cast(ChatChoice, choice).parser.parts.calls:
            return "function_call" if self.body.uses_functions else "tool_calls"
        return super().finish_reason(choice, finish)

    def logprobs(self, event: Event) -> dict[str, Any]:
        return {"content": self.probabilities(event.tokens)}

    def _fields(self, event: Event) -> dict[str, Any]:
        """Returns the fields of a message or of a delta."""
        fields: dict[str, Any] = {}
        for kind, field in _TEXT_FIELDS.items():
            if text := "".join([delta.text for delta in event.deltas if delta.kind == kind]):
                fields[field] = text
        if calls := self._calls[event.choice.index].entries(event.deltas, last=bool(event.finish)):
            if not self.body.uses_functions:
                fields["tool_calls"] = calls
            elif calls[0]["index"] == 0:  # the older form has room for one call
                fields["function_call"] = calls[0]["function"]
        return fields


class _Calls:
    """Writes one choice's tool calls. A free-form call is held until its end, when its input can be unwrapped."""

    def __init__(self, reply_id: str, free_form_names: set[str]) -> None:
        self._reply_id = reply_id
        self._free_form_names = free_form_names
        self._index = -1
        self._held: list[str] = []  # the name, then the pieces of the arguments

    def entries(self, deltas: Sequence[Delta], *, last: bool) -> list[dict[str, Any]]:
        """Returns at most one entry for each call, as OpenAI's streaming helper needs."""
        entries: list[dict[str, Any]] = []
        for kind, text in deltas:
            if kind in ("call", "call_end"):
                entries += self._release()
            if kind == "call":
                self._index += 1
                if text in self._free_form_names:
                    self._held = [text]
                else:
                    entries.append(self._entry("function", {"name": text, "arguments": ""}))
            elif kind == "arguments" and self._held:
                self._held.append(text)
            elif kind == "arguments" and entries:
                entries[-1]["function"]["arguments"] += text
            elif kind == "arguments":
                entries.append({"index": self._index, "function": {"arguments": text}})
        return entries + self._release() if last else entries

    def _release(self) -> list[dict[str, Any]]:
        held, self._held = self._held, []
        return [self._entry("custom", {"name": held[0], "input": free_form_input("".join(held[1:]))})] if held else []

    def _entry(self, kind: str, fields: dict[str, str]) -> dict[str, Any]:
        return {"index": self._index, "id": f"call_{self._reply_id}{self._index}", "type": kind, kind: fields}


DIALECT = Dialect(ChatBody, to_request, ChatCompletionsWriter)


async def apply_template(app: AppState, ctx: RequestContext) -> None:
    shown = await DIALECT.parse(app, ctx, then=lambda chat: chat.image_inputs.shown(chat.render().rendered.prompt))
    await ctx.send_json({"prompt": shown})
