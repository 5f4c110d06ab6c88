"""The envelope that OpenAI's completions and chat completions share."""

import secrets
import time
from abc import abstractmethod
from typing import Any

from warmslot.api.events import Event
from warmslot.api.exchange import sse
from warmslot.api.fields import GenerationFields
from warmslot.api.generation import Reply
from warmslot.api.request import Prompt
from warmslot.api.service import Service

FINISH_REASONS = {None: None, "eos": "stop", "word": "stop", "limit": "length", "context": "length", "halted": "length"}


class OpenAIReply(Reply):
    whole_object: str
    chunk_object: str

    def __init__(self, service: Service, body: GenerationFields, prompts: list[Prompt]) -> None:
        super().__init__(service, body, prompts)
        self.includes_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._envelope = {
            "id": f"chatcmpl-{secrets.token_hex(16)}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": service.names[0],
            "system_fingerprint": service.build,
        }

    @abstractmethod
    def whole_choice(self, result: Event) -> dict[str, Any]: ...

    def chunk(self, choice: dict[str, Any], timings: dict[str, Any] | None = None, **extra: Any) -> bytes:
        if timings:
            extra["timings"] = timings
        return sse({"choices": (choice,), **self._envelope, **extra})

    def token_timings(self, event: Event) -> dict[str, Any] | None:
        return event.choice.timings() if self.request.timings_per_token else None

    def whole(self, results: list[Event]) -> object:
        return self._with_totals([self.whole_choice(result) for result in results])

    def ending(self) -> bytes:
        return (sse(self._with_totals([])) if self.includes_usage else b"") + b"data: [DONE]\n\n"

    def _with_totals(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {"choices": choices, **self._envelope, "usage": self.usage(), "timings": self.choices[0].timings()}
