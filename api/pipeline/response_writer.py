"""The base classes of the writers that turn a request's events into a dialect's response."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from warmslot.api.http.context import sse
from warmslot.api.http.errors import ApiError
from warmslot.api.monitoring.explaining import in_words
from warmslot.api.pipeline.chat_choice import ChatChoice
from warmslot.api.pipeline.chats import ChatRequest
from warmslot.api.pipeline.events import Choice, Event, merged
from warmslot.api.pipeline.prompt_scores import LEAST_LOGPROB, Sampled
from warmslot.api.pipeline.request import GenerationRequest
from warmslot.requests import EngineRequest


class ResponseWriter(ABC):
    """Writes the response to one request in a dialect. It is built in the worker thread that tokenises the prompts."""

    def __init__(self, request: GenerationRequest) -> None:
        self.app, self.request, self.body = request.app, request, request.body
        self.choices: list[Choice] = []
        # A choice does not hold its own events, which refer to it: the cycle would keep them until a full collection.
        self.events: dict[Choice, list[Event]] = defaultdict(list)  # kept only if the response is not streamed
        self.has_logprobs = request.body.top_logprobs_wanted() is not None
        self.scores_prompt = request.body.prompt_logprobs_wanted() is not None
        self.top_key = "top_probs" if request.body.post_sampling_probs else "top_logprobs"

    def add_choices(self, requests: list[EngineRequest]) -> None:
        for index, request in enumerate(requests):
            echo = self.request.prompts[index // self.body.choices_per_prompt].echo
            self.choices.append(Choice(index, request, self.body, self.app.model.tokenizer, echo))

    def take(self, event: Event) -> bytes:
        """Returns an event's chunks if the response is streamed, and otherwise keeps the event."""
        if self.body.stream:
            return self.chunks(event)
        self.events[event.choice].append(event)
        return b""

    def results(self) -> list[Event]:
        """Returns each choice's whole reply as one event."""
        return [merged(self.events[choice]) for choice in self.choices]

    @abstractmethod
    def chunks(self, event: Event) -> bytes:
        """Returns the server-sent events for one event of a streamed response."""

    @abstractmethod
    def whole(self) -> object:
        """Returns the unstreamed response, once all the choices have finished."""

    def ending(self) -> bytes:
        """Returns what follows the last chunk."""
        return b""

    def ping(self) -> bytes:
        """Keeps a silent stream alive. It may come before any chunk."""
        return b": ping\n\n"

    def failure(self, error: ApiError) -> bytes:
        """Ends a stream whose headers have been sent."""
        return sse(error.body())

    def summary(self) -> str:
        """Returns a line for the log, which holds none of the user's text."""
        usage, fields = self.usage(), self._prompt_readers()[0].cache_fields
        counts = (
            f"{usage['prompt_tokens']} prompt tokens ({usage['prompt_tokens_details']['cached_tokens']} cached), "
            f"{usage['completion_tokens']} generated"
        )
        return "; ".join(filter(None, [counts, in_words(fields) if fields else "", f"id {self.request.id}"]))

    def progress(self, event: Event) -> list[dict[str, int]]:
        """Returns the values of `prompt_progress` to send ahead of the event."""
        return event.choice.take_progress() if self.body.return_progress else []

    def usage(self) -> dict[str, Any]:
        """Returns the usage, in which each prompt counts once, however many choices it has."""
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
        """Returns the timings and cache fields of the first prompt and of the first choice's reply."""
        reader = self._prompt_readers()[0]
        return {"timings": reader.prompt_timings() | self.choices[0].reply_timings()} | reader.cache_fields

    def _prompt_readers(self) -> list[Choice]:
        """Returns the choice that computed each prompt. That can be any, and to the others its work looks cached."""
        size = self.body.choices_per_prompt
        siblings = (self.choices[start : start + size] for start in range(0, len(self.choices), size))
        return [min(choices, key=lambda choice: choice.latest.cached_tokens) for choices in siblings]

    def probabilities(self, tokens: Sequence[Sampled], spells_control_tokens: bool = False) -> list[dict[str, Any]]:
        """A control token has no text in a reply, but it has in an echoed prompt."""
        return [
            self._entry(token, logprob, spells_control_tokens)
            | {self.top_key: [self._entry(*alternative) for alternative in top]}
            for token, logprob, top, _ in tokens
            if logprob is not None
        ]

    def _entry(self, token: int, logprob: float, special: bool = False) -> dict[str, Any]:
        piece = self.app.model.tokenizer.piece(token, special=special)
        entry = {"id": token, "token": piece.decode(errors="replace"), "bytes": tuple(piece)}
        entry["logprob"] = max(logprob, LEAST_LOGPROB)
        if self.body.post_sampling_probs:
            entry["prob"] = math.exp(logprob)
        return entry


class ChatWriter(ResponseWriter):
    """The writer of a chat dialect, whose events carry deltas of reasoning, content and tool calls."""

    request: ChatRequest

    def add_choices(self, requests: list[EngineRequest]) -> None:
        self.choices += [ChatChoice(index, each, self.request, self.is_named) for index, each in enumerate(requests)]

    @staticmethod
    def is_named(reasoning: str) -> bool:
        """Says whether a reply without tool calls has an id that the client can send back."""
        return False

    def summary(self) -> str:
        return "; ".join([super().summary(), *self.request.notes.counts()])

    def warnings(self) -> dict[str, Any]:
        """Returns the response's `warnings` field, if there is anything to warn of."""
        return {"warnings": messages} if (messages := self.request.notes.messages()) else {}
