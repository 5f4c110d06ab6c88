"""OpenAI's text completions: /v1/completions."""

from typing import Any

from warmslot.api.dialects.openai import OpenAIWriter
from warmslot.api.pipeline.events import Event
from warmslot.api.pipeline.generation import Dialect
from warmslot.api.pipeline.prompts import TextCompletionFields
from warmslot.api.pipeline.request import GenerationRequest


class CompletionsBody(TextCompletionFields, kw_only=True):
    suffix: str | None = None
    best_of: int | None = None

    def top_logprobs_wanted(self) -> int | None:
        if self.n_probs or self.logprobs is False:
            return super().top_logprobs_wanted()
        return None if self.logprobs is None else int(self.logprobs)

    def unsupported_features(self) -> dict[str, object]:
        return super().unsupported_features() | {
            "suffix": self.suffix,
            "best_of above n": (self.best_of or 1) > self.choices_per_prompt,
            "echo with logprobs (the prompt's logprobs)": self.echo and self.top_logprobs_wanted() is not None,
        }


class CompletionsWriter(OpenAIWriter):
    whole_object = chunk_object = "text_completion"
    _finished_choices = 0

    def chunks(self, event: Event) -> bytes:
        data = self.progress_chunks(event, {"text": ""}) + self.adding_chunk(event, {"text": event.text})
        if event.finish:
            self._finished_choices += 1
            usage = {} if self._finished_choices < len(self.choices) or self.includes_usage else {"usage": self.usage()}
            data += self.closing_chunk(event, {"text": ""}, **usage)
        return data

    def logprobs(self, event: Event) -> dict[str, Any]:
        """Returns llama-server's `content` beside OpenAI's four lists."""
        entries = self.probabilities(event.tokens)
        return {
            "content": entries,
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [_by_text([*entry[self.top_key], entry]) for entry in entries],
            "text_offset": [sampled.text_offset for sampled in event.tokens],
        }


def _by_text(entries: list[dict[str, Any]]) -> dict[str, float]:
    """Maps each text to its logprob. If two tokens have one text, the first and likeliest wins."""
    logprobs: dict[str, float] = {}
    for entry in entries:
        logprobs.setdefault(entry["token"], entry["logprob"])
    return logprobs


DIALECT = Dialect(CompletionsBody, GenerationRequest, CompletionsWriter)
