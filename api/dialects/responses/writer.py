"""Writes a Responses response, whole or as numbered events."""

import itertools
import time
from typing import Any, cast

import msgspec

from warmslot.api.dialects.responses.body import ResponsesBody, ResponsesRequest
from warmslot.api.dialects.responses.output import EncryptedReply, Events, Message, OutputItem, Reasoning, call_item
from warmslot.api.dialects.responses.stored import NotStoredError
from warmslot.api.http.context import encode_json, named_sse
from warmslot.api.http.errors import ApiError, ContextOverflowError
from warmslot.api.pipeline.chat_choice import ChatChoice
from warmslot.api.pipeline.events import Event
from warmslot.api.pipeline.prompt_scores import Sampled
from warmslot.api.pipeline.response_writer import ChatWriter

_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_PROSE = {"reasoning": Reasoning, "content": Message}


def responses_error(error: ApiError) -> dict[str, Any]:
    """Returns OpenAI's error object, whose code is a word."""
    fields = error.body()["error"] | {"param": None, "code": _CODES.get(error.status)}
    if isinstance(error, ContextOverflowError):
        fields |= {"type": "invalid_request_error", "param": "input", "code": "context_length_exceeded"}
    elif isinstance(error, NotStoredError) and error.code:
        fields |= {"param": "previous_response_id", "code": error.code}
    return {"error": fields}


class ResponsesWriter(ChatWriter):
    body: ResponsesBody
    _has_started = False

    def __init__(self, request: ResponsesRequest) -> None:
        super().__init__(request)
        given, body = request.given, self.body
        self._toolbox, self._stored = request.toolbox, given.stored
        self._input = None if body.store is False else encode_json(given.sent)
        self._may_add_item = "reasoning.encrypted_content" in (body.include or ())
        self._output: list[OutputItem] = []
        self._open: OutputItem | None = None
        self._unsent_tokens: list[Sampled] = []  # the tokens whose text is held back
        self._numbers = itertools.count()
        self._head = {
            "id": f"resp_{self.request.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.app.names[0],
            "previous_response_id": body.previous_response_id,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "temperature": self.request.sampling.temperature,
            "top_p": self.request.sampling.top_p,
            "tools": _encoded(body.tools or []),
            "tool_choice": _encoded(body.tool_choice or "auto"),
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "text": _encoded(body.text if body.text and body.text.format else {"format": {"type": "text"}}),
            "reasoning": body.reasoning,
            "metadata": _encoded(body.metadata or {}),
            "store": body.store is not False,
            "top_logprobs": body.top_logprobs or 0,
            "background": False,
            "truncation": body.truncation or "disabled",
        }

    @staticmethod
    def is_named(reasoning: str) -> bool:
        return True

    def chunks(self, event: Event) -> bytes:
        data = self._start()
        for progress in self.progress(event):
            data += self._sse("in_progress", {"response": self._response("in_progress"), "prompt_progress": progress})
        measures = event.choice.measures() if self.body.timings_per_token else {}
        for name, fields in self._events(event):
            data += self._sse(name, fields | measures if name.endswith(".delta") else fields)
        if event.finish:
            response = self._finished(event)
            data += self._sse(response["status"], {"response": response} | measures)
        return data

    def whole(self) -> object:
        events = self.events[self.choices[0]]  # not merged, since each text takes the logprobs of its own tokens
        for _ in itertools.chain.from_iterable(map(self._events, events)):
            pass  # they fill in the output items
        return self._finished(events[-1])

    def ping(self) -> bytes:
        """Returns a real event, since Codex's idle timer ignores comments."""
        return self._start() or self._sse("in_progress", {"response": self._response("in_progress", output=[])})

    def failure(self, error: ApiError) -> bytes:
        cause = {"code": "invalid_prompt" if error.status == 400 else "server_error", "message": str(error)}
        if self._open:
            self._open.status = "incomplete"
        return self._start() + self._sse("failed", {"response": self._response("failed", error=cause)})

    def _start(self) -> bytes:
        if self._has_started:
            return b""
        self._has_started, fields = True, {"response": self._response("in_progress")}
        return self._sse("created", fields) + self._sse("in_progress", fields)

    def _sse(self, name: str, fields: dict[str, Any]) -> bytes:
        return named_sse({"type": f"response.{name}", "sequence_number": next(self._numbers), **fields})

    def _events(self, event: Event) -> Events:
        """Yields the item events. Encode each before taking the next, which may change its item."""
        if self.has_logprobs:
            self._unsent_tokens += event.tokens
        for kind, text in event.deltas:
            index, prose = len(self._output), _PROSE.get(kind)
            if kind == "call_end":
                yield from self._close("completed")
            elif kind == "call":
                yield from self._switch(call_item(self.request.id, index, self._toolbox.target(text)))
            elif prose and not isinstance(self._open, prose):
                yield from self._switch(prose(self.request.id, index))
            if self._open and kind != "call":
                yield from self._open.add(text, self._logprobs_of(text))
        if event.finish:
            yield from self._close("completed" if _is_complete(event) else "incomplete")
            yield from self._attach_encrypted_reply()

    def _attach_encrypted_reply(self) -> Events:
        """Hands the client what the server may not write to disk. Only a client that asks gets a further item."""
        replies = self.app.replies if self.body.store is False else None
        if not replies or not (encrypted := replies.encrypt(self.request.tenant, self.request.id)):
            return
        carrier = EncryptedReply(self.request.id, len(self._output))
        if self._may_add_item and self.body.stream:  # the reasoning item's events have been sent by now
            yield from self._switch(carrier)
            carrier.encrypted_reply = encrypted
            yield from self._close("completed")
        elif reasoning := next((item for item in self._output if isinstance(item, Reasoning)), None):
            reasoning.encrypted_reply = encrypted
        elif self._may_add_item:
            carrier.encrypted_reply, carrier.status = encrypted, "completed"
            self._output.insert(0, carrier)  # as at OpenAI, reasoning comes first

    def _logprobs_of(self, text: str) -> list[dict[str, Any]]:
        """Returns the logprobs of the latest tokens, which spell the text. Any tokens before them were markup."""
        tokens, self._unsent_tokens = self._unsent_tokens, []
        start, missing_bytes = len(tokens), len(text.encode())
        while start and missing_bytes > 0:
            start -= 1
            missing_bytes -= len(self.app.model.tokenizer.piece(tokens[start].token, special=False))
        return self.probabilities(tokens[start:])

    def _switch(self, item: OutputItem) -> Events:
        yield from self._close("completed" if isinstance(self._open, Reasoning | Message) else "incomplete")
        self._open = item
        self._output.append(item)
        yield from item.open()

    def _close(self, status: str) -> Events:
        item, self._open = self._open, None
        if item:
            yield from item.close(status)

    def _finished(self, event: Event) -> dict[str, Any]:
        choice = cast(ChatChoice, event.choice)
        usage = {
            "input_tokens": len(choice.request.prompt),
            "input_tokens_details": {"cached_tokens": choice.latest.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": choice.decoded_tokens,
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": len(choice.request.prompt) + choice.decoded_tokens,
        }
        if _is_complete(event):
            response = self._response("completed", completed_at=int(time.time()))
        else:
            response = self._response("incomplete", incomplete_details={"reason": "max_output_tokens"})
        response |= {"usage": usage} | self.measures()
        if self._input is not None:
            self._stored.keep(self._input, response)
        return response

    def _response(self, status: str, **fields: Any) -> dict[str, Any]:
        empty = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        output = [item.as_json() for item in self._output]
        return self._head | empty | {"status": status, "output": output} | self.warnings() | fields


def _encoded(value: object) -> msgspec.Raw:
    """Encodes a value once and off the event loop, since it goes out with every state of the response."""
    return msgspec.Raw(encode_json(value))


def _is_complete(event: Event) -> bool:
    return event.finish in ("eos", "word", "call")
