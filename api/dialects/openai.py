"""The envelope that OpenAI's completions and chat completions share."""

import time
from abc import abstractmethod
from typing import Any

from warmslot.api.app_state import BUILD
from warmslot.api.http.context import sse
from warmslot.api.pipeline.events import Choice, Event
from warmslot.api.pipeline.prompt_scores import scored_prompt, vllm_logprobs
from warmslot.api.pipeline.request import GenerationRequest
from warmslot.api.pipeline.response_writer import ResponseWriter

_FINISH_REASONS = {None: None, "eos": "stop", "word": "stop"}


class OpenAIWriter(ResponseWriter):
    """A choice streams as chunks that add to it, and then an empty one with its `finish_reason`."""

    whole_object: str
    chunk_object: str

    def __init__(self, request: GenerationRequest) -> None:
        super().__init__(request)
        body = request.body
        self.includes_usage = bool(body.stream_options and body.stream_options.include_usage)
        self.shows_every_token = self.body.return_tokens or self.has_logprobs
        self._envelope = {
            "id": f"chatcmpl-{request.id}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": self.app.names[0],
            "system_fingerprint": BUILD,
        }

    def prompt_logprobs(self, event: Event) -> dict[str, Any]:
        """Returns vLLM's field, if it was asked for and the event has the prompt's scores."""
        if (top := self.body.prompt_logprobs) is None or not event.scores:
            return {}
        prompt = scored_prompt(event.choice.request, event.scores, tokenizer := self.app.model.tokenizer)
        return {"prompt_logprobs": vllm_logprobs(prompt, top, tokenizer)}

    @abstractmethod
    def logprobs(self, event: Event) -> dict[str, Any]: ...

    def whole_fields(self, result: Event) -> dict[str, Any]:
        """Returns the fields of an unstreamed choice that hold its text."""
        return {"text": result.text}

    def whole(self) -> dict[str, Any]:
        return self._with_totals([self._choice(each, self.whole_fields(each), each.finish) for each in self.results()])

    def finish_reason(self, choice: Choice, finish: str | None) -> str | None:
        return _FINISH_REASONS.get(finish, "length")

    def ending(self) -> bytes:
        return (sse(self._with_totals([])) if self.includes_usage else b"") + b"data: [DONE]\n\n"

    def empty_chunk(self, choice: Choice, text_fields: dict[str, Any], **extra: Any) -> bytes:
        return self._chunk(self._choice(Event(choice, "", (), None), text_fields, None), extra)

    def progress_chunks(self, event: Event, text_fields: dict[str, Any]) -> bytes:
        return b"".join(self.empty_chunk(event.choice, text_fields, prompt_progress=at) for at in self.progress(event))

    def adding_chunk(self, event: Event, text_fields: dict[str, Any]) -> bytes:
        if not (event.text or event.deltas or event.scores or (event.tokens and self.shows_every_token)):
            return b""
        extra = event.choice.measures() if self.body.timings_per_token else {}
        return self._chunk(self._choice(event, text_fields, None), extra)

    def closing_chunk(self, event: Event, text_fields: dict[str, Any], **extra: Any) -> bytes:
        choice = self._choice(event.emptied(), text_fields, event.finish)
        return self._chunk(choice, extra | event.choice.measures())

    def _choice(self, event: Event, text_fields: dict[str, Any], finish: str | None) -> dict[str, Any]:
        choice = {
            "index": event.choice.index,
            **text_fields,
            "logprobs": self.logprobs(event) if (event.tokens or event.scores) and self.has_logprobs else None,
            "finish_reason": self.finish_reason(event.choice, finish),
        }
        if self.body.return_tokens:
            choice["tokens"] = [sampled.token for sampled in event.tokens]
        latest = event.choice.latest if finish else None
        if latest and (latest.is_approximate or latest.is_truncated):
            choice |= {"approximate": latest.is_approximate, "truncated": latest.is_truncated}
        return choice

    def _chunk(self, choice: dict[str, Any], extra: dict[str, Any]) -> bytes:
        return sse({**self._envelope, "choices": (choice,), **extra})

    def _with_totals(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {**self._envelope, "choices": choices, "usage": self.usage(), **self.measures()}
