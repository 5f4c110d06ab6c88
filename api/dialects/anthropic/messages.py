"""Defines the Messages dialect, whose writer sends content blocks whole or as events."""

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

from warmslot.api.dialects.anthropic.body import MessagesBody, to_request
from warmslot.api.http.context import named_sse
from warmslot.api.http.errors import ApiError, ContextOverflowError
from warmslot.api.pipeline.chat_choice import ChatChoice
from warmslot.api.pipeline.events import Event
from warmslot.api.pipeline.generation import Dialect
from warmslot.api.pipeline.request import GenerationRequest
from warmslot.api.pipeline.response_writer import ChatWriter
from warmslot.chat.parts import Delta
from warmslot.chat.turns import Call, decode_arguments

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_BLOCK_TYPES = {"reasoning": "thinking", "content": "text", "call": "tool_use", "arguments": "tool_use"}


def error_form(error: ApiError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = str(error)
    if isinstance(error, ContextOverflowError):  # Claude Code compacts on these words, and reads the numbers
        sizes = error.body()["error"]
        message = f"prompt is too long: {sizes['n_prompt_tokens']} tokens > {sizes['n_ctx'] - 1} maximum"
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessagesWriter(ChatWriter):
    body: MessagesBody

    def __init__(self, request: GenerationRequest) -> None:
        super().__init__(request)
        self._blocks: list[dict[str, Any]] = []
        self._pieces: list[str] | None = None  # the text of the last block, while it is open
        self._calls = 0
        self._omits_thinking = bool(self.body.thinking and self.body.thinking.display == "omitted")
        self._has_started = False

    @staticmethod
    def is_named(reasoning: str) -> bool:
        """Says yes if there is reasoning, since a thinking block's signature carries the id."""
        return bool(reasoning)

    def chunks(self, event: Event) -> bytes:
        """Starts the message only at its first token, when the cached share of the prompt is known."""
        if not event.tokens and not event.finish:
            return b""
        data = b"" if self._has_started else named_sse({"type": "message_start", "message": self._message(None)})
        self._has_started = True
        data += b"".join(map(named_sse, self._events(event)))
        if event.finish:
            ending = {"delta": self._stop(event), "usage": self._usage()} | self.measures()
            data += named_sse({"type": "message_delta"} | ending) + named_sse({"type": "message_stop"})
        return data

    def whole(self) -> object:
        for _ in self._events(result := self.results()[0]):
            pass  # they fill in the blocks
        return self._message(result) | self.measures()

    def ping(self) -> bytes:
        return named_sse({"type": "ping"})

    def failure(self, error: ApiError) -> bytes:
        return named_sse(error_form(error))

    def _events(self, event: Event) -> Iterator[dict[str, Any]]:
        """Yields the block events. Encode each before taking the next, which may change its block."""
        for delta in event.deltas:
            kind = _BLOCK_TYPES.get(delta.kind)
            if self._pieces is None or delta.kind == "call" or kind != self._blocks[-1]["type"]:
                yield from self._close()
                if kind:
                    yield self._open(delta)
            is_shown = delta.kind != "call" and not (kind == "thinking" and self._omits_thinking)
            if self._pieces is not None and is_shown:
                self._pieces.append(delta.text)
                name, field = ("input_json", "partial_json") if kind == "tool_use" else (kind, kind)
                yield self._block_event("delta", delta={"type": f"{name}_delta", field: delta.text})
        if event.finish:
            yield from self._close()

    def _open(self, delta: Delta) -> dict[str, Any]:
        block: dict[str, Any] = {"type": "text", "text": ""}
        if delta.kind == "reasoning":
            block = {"type": "thinking", "thinking": "", "signature": ""}
        elif delta.kind == "call":
            block = {"type": "tool_use", "id": f"toolu_{self.request.id}{self._calls}", "name": delta.text, "input": {}}
            self._calls += 1
        self._blocks.append(block)
        self._pieces = []
        return self._block_event("start", content_block=block)

    def _close(self) -> Iterator[dict[str, Any]]:
        if self._pieces is None:
            return
        block, text, self._pieces = self._blocks[-1], "".join(self._pieces), None
        if block["type"] == "tool_use":
            block["input"] = Call("", "", decode_arguments(text)).argument_object
        else:
            block[block["type"]] = text
        if block["type"] == "thinking":
            block["signature"] = f"sig_{self.request.id}"
            yield self._block_event("delta", delta={"type": "signature_delta", "signature": block["signature"]})
        yield self._block_event("stop")

    def _block_event(self, name: str, **fields: Any) -> dict[str, Any]:
        return {"type": f"content_block_{name}", "index": len(self._blocks) - 1, **fields}

    def _message(self, result: Event | None) -> dict[str, Any]:
        return {
            "id": f"msg_{self.request.id}",
            "type": "message",
            "role": "assistant",
            "model": self.app.names[0],
            "content": self._blocks,
            **(self._stop(result) if result else {"stop_reason": None, "stop_sequence": None}),
            "usage": self._usage(),
            **self.warnings(),
        }

    def _stop(self, event: Event) -> dict[str, Any]:
        reason = "stop_sequence" if event.finish == "word" else "max_tokens"
        if event.finish in ("eos", "call"):
            reason = "tool_use" if self._calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": event.choice.text.stop_string}

    def _usage(self) -> dict[str, Any]:
        """Returns the usage, whose three input counts add up to the prompt."""
        choice = cast(ChatChoice, self.choices[0])
        return {
            "input_tokens": len(choice.request.prompt) - choice.latest.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": choice.latest.cached_tokens,
            "output_tokens": choice.decoded_tokens,
            "output_tokens_details": {"thinking_tokens": choice.reasoning_tokens},
        }


DIALECT = Dialect(MessagesBody, to_request, MessagesWriter)
COUNTING = Dialect(MessagesBody, partial(to_request, only_counts=True), MessagesWriter)
