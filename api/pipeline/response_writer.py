"""What a dialect implements to answer a generation request."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import Any

from warmslot.api.app_state import AppState
from warmslot.api.http.context import sse
from warmslot.api.http.errors import ApiError
from warmslot.api.monitoring.explaining import in_words
from warmslot.api.pipeline.events import Choice, Event, Sampled
from warmslot.api.pipeline.fields import GenerationFields
from warmslot.api.pipeline.request import Prompt
from warmslot.chat.replay import new_reply_id
from warmslot.chat.token_origin import TokenOrigin
from warmslot.requests import EngineRequest

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks


class ResponseWriter(ABC):
    """A dialect's way of writing the events of one request."""

    day: date | None = None  # the date that a chat template has written into the prompt
    has_new_date = False  # with an earlier day's date, more of the prompt would have been known

    def __init__(self, app: AppState, body: GenerationFields, prompts: list[Prompt]) -> None:
        self.app = app
        self.request = app.request(body, prompts)
        self.choices: list[Choice] = []
        self.top_key = "top_probs" if self.request.post_sampling else "top_logprobs"

    @cached_property
    def id(self) -> str:
        """In the answer's own id, the log and the trace."""
        return new_reply_id()

    def place(self, token: int) -> TokenOrigin | None:
        """Of a token of the prompt, among a chat's messages."""
        return None

    @abstractmethod
    def chunks(self, event: Event) -> bytes:
        """The server-sent events for one event."""

    @abstractmethod
    def whole(self, results: list[Event]) -> object:
        """The unstreamed answer, given each choice's events merged into one."""

    def absorb(self, event: Event) -> None:  # noqa: B027 - most dialects need only the merged events
        """Sees each event of an unstreamed request, in place of `chunks`."""

    def ending(self) -> bytes:
        """What follows the last chunk."""
        return b""

    def ping(self) -> bytes:
        """Keeps a silent stream alive. It may come before any chunk."""
        return b": ping\n\n"

    def failure(self, error: ApiError) -> bytes:
        """Ends a stream whose headers have been sent."""
        return sse(error.body())

    def new_choice(self, index: int, request: EngineRequest) -> Choice:
        echo = self.request.prompts[index // self.request.choices_per_prompt].echo
        return Choice(index, request, echo, self.request.stop_strings, self.app.model.tokenizer)

    def summary(self) -> str:
        """For the log, so with none of the user's text."""
        usage, fields = self.usage(), self._prompt_readers()[0].cache_fields
        counts = (
            f"{usage['prompt_tokens']} prompt tokens ({usage['prompt_tokens_details']['cached_tokens']} cached), "
            f"{usage['completion_tokens']} generated"
        )
        return "; ".join(filter(None, [counts, in_words(fields) if fields else "", f"id {self.id}"]))

    def progress(self, event: Event) -> list[dict[str, int]]:
        """The values of `prompt_progress` to send ahead of the event."""
        return event.choice.take_progress() if self.request.reports_progress else []

    def usage(self) -> dict[str, Any]:
        """Each prompt counts once, however many choices it has."""
        readers = self._prompt_readers()
        prompt_tokens = sum(len(choice.request.prompt) for choice in readers)
        completion_tokens = sum(choice.decoded_tokens for choice in self.choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(choice.latest.cached_tokens for choice in readers)},
        }

    def measures(self) -> dict[str, Any]:
        """Of the first prompt, and of the first choice's reply."""
        reader = self._prompt_readers()[0]
        return {"timings": reader.prompt_timings() | self.choices[0].reply_timings()} | reader.cache_fields

    def _prompt_readers(self) -> list[Choice]:
        """For each prompt, the choice that computed it. That can be any, and to the others its work looks cached."""
        size = self.request.choices_per_prompt
        siblings = (self.choices[start : start + size] for start in range(0, len(self.choices), size))
        return [min(choices, key=lambda choice: choice.latest.cached_tokens) for choices in siblings]

    def probabilities(self, tokens: Sequence[Sampled]) -> list[dict[str, Any]]:
        return [
            self._entry(token, logprob) | {self.top_key: [self._entry(*alternative) for alternative in top]}
            for token, logprob, top, _ in tokens
            if logprob is not None
        ]

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        piece = self.app.model.tokenizer.piece(token, special=False)
        entry = {"id": token, "token": piece.decode(errors="replace"), "bytes": tuple(piece)}
        entry["logprob"] = max(logprob, _LEAST_LOGPROB)
        if self.request.post_sampling:
            entry["prob"] = math.exp(logprob)
        return entry
