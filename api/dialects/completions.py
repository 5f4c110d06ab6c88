"""OpenAI's text completions: /v1/completions."""

from typing import Any

from warmslot.api.dialects.openai import OpenAIWriter
from warmslot.api.pipeline.events import Event
from warmslot.api.pipeline.generation import Dialect
from warmslot.api.pipeline.infill import Infill
from warmslot.api.pipeline.prompt_scores import Sampled, scored_prompt
from warmslot.api.pipeline.prompts import Mixed, TextCompletionFields
from warmslot.api.pipeline.request import GenerationRequest


class CompletionsBody(TextCompletionFields, kw_only=True):
    suffix: str | None = None
    best_of: int | None = None

    def top_logprobs_wanted(self) -> int | None:
        if self.n_probs or self.logprobs is False:
            return super().top_logprobs_wanted()
        return None if self.logprobs is None else int(self.logprobs)

    def prompt_logprobs_wanted(self) -> int | None:
        asked = self.prompt_logprobs, self.top_logprobs_wanted() if self.echo else None
        return max((top for top in asked if top is not None), default=None)

    def unsupported_features(self) -> dict[str, object]:
        return super().unsupported_features() | {
            "echo with suffix": self.echo and self.suffix,
            "best_of above n": (self.best_of or 1) > self.choices_per_prompt,
            "echo with post_sampling_probs": self.echo and self.post_sampling_probs,
        }


class CompletionsRequest(GenerationRequest):
    body: CompletionsBody

    def prompt_tokens(self, prompt: Mixed) -> list[int]:
        if not (suffix := self.body.suffix):
            return super().prompt_tokens(prompt)
        return self.app.encoder.fitting(Infill(self.app, [prompt, suffix]).whole(prompt, suffix))


class CompletionsWriter(OpenAIWriter):
    whole_object = chunk_object = "text_completion"
    _finished_choices = 0

    def chunks(self, event: Event) -> bytes:
        data = self.progress_chunks(event, {"text": ""}) + self.adding_chunk(event, self.whole_fields(event))
        if event.finish:
            self._finished_choices += 1
            usage = {} if self._finished_choices < len(self.choices) or self.includes_usage else {"usage": self.usage()}
            data += self.closing_chunk(event, {"text": ""}, **usage)
        return data

    def whole_fields(self, result: Event) -> dict[str, Any]:
        return {"text": result.text} | self.prompt_logprobs(result)

    def logprobs(self, event: Event) -> dict[str, Any]:
        """Returns llama-server's `content` beside OpenAI's four lists. A prompt's first token has nulls in those."""
        tokens = [*(echoed := self._echoed(event)), *event.tokens]
        entries = self.probabilities(echoed, spells_control_tokens=True) + self.probabilities(event.tokens)
        unscored = [self.app.model.tokenizer.decode([each.token]) for each in tokens[: len(tokens) - len(entries)]]
        return {
            "content": entries,
            "tokens": unscored + [entry["token"] for entry in entries],
            "token_logprobs": [*[None] * len(unscored), *(entry["logprob"] for entry in entries)],
            "top_logprobs": [*[None] * len(unscored), *(_by_text([*each[self.top_key], each]) for each in entries)],
            "text_offset": [sampled.text_offset for sampled in tokens],
        }

    def _echoed(self, event: Event) -> list[Sampled]:
        if not (event.scores and self.body.echo):
            return []
        request, tokenizer = event.choice.request, self.app.model.tokenizer
        echo = self.request.prompts[event.choice.index // self.body.choices_per_prompt].echo
        added_tokens = 0 if echo.startswith(tokenizer.decode(tokenizer.prefix)) else len(tokenizer.prefix)
        prompt = scored_prompt(request, event.scores, tokenizer, added_tokens)
        return [each._replace(top=each.top[: request.top_logprobs]) for each in prompt]


def _by_text(entries: list[dict[str, Any]]) -> dict[str, float]:
    """Maps each text to its logprob. If two tokens have one text, the first and likeliest wins."""
    logprobs: dict[str, float] = {}
    for entry in entries:
        logprobs.setdefault(entry["token"], entry["logprob"])
    return logprobs


DIALECT = Dialect(CompletionsBody, CompletionsRequest, CompletionsWriter)
