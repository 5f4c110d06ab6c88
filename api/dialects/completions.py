"""OpenAI's text completions: /v1/completions."""

from typing import Any

from warmslot.api.app_state import AppState
from warmslot.api.dialects.openai import OpenAIWriter
from warmslot.api.http.context import RequestContext
from warmslot.api.pipeline.events import Event
from warmslot.api.pipeline.fields import GenerationFields, TopCount
from warmslot.api.pipeline.generation import generate
from warmslot.api.pipeline.prompts import Mixed, Prompts, split_prompts
from warmslot.api.pipeline.request import Prompt
from warmslot.requests import Grammar


class CompletionsBody(GenerationFields, kw_only=True):
    prompt: Prompts
    logprobs: TopCount | bool | None = None
    suffix: str | None = None
    best_of: int | None = None

    def top_logprobs_wanted(self) -> int | None:
        if self.n_probs or self.logprobs is False:
            return super().top_logprobs_wanted()
        return None if self.logprobs is None else int(self.logprobs)

    def unsupported_features(self) -> dict[str, object]:
        return super().unsupported_features() | {
            "suffix": self.suffix,
            "best_of above n": (self.best_of or 1) > (self.n_cmpl or self.n or 1),
            "echo with logprobs (the prompt's logprobs)": self.echo and self.top_logprobs_wanted() is not None,
        }


class CompletionsWriter(OpenAIWriter):
    whole_object = chunk_object = "text_completion"

    def __init__(self, app: AppState, body: CompletionsBody) -> None:
        body.refuse_unsupported()
        grammar = app.constraints.grammar(body)
        prompts = [_prompt(app, prompt, bool(body.echo), grammar) for prompt in split_prompts(body.prompt)]
        super().__init__(app, body, prompts)
        self._unfinished = len(prompts) * self.request.choices_per_prompt

    def chunks(self, event: Event) -> bytes:
        data = self.progress_chunks(event, {"text": ""}) + self.adding_chunk(event, {"text": event.text})
        if event.finish:
            self._unfinished -= 1
            usage = {} if self._unfinished or self.includes_usage else {"usage": self.usage()}
            data += self.closing_chunk(event, {"text": ""}, **usage)
        return data

    def logprobs(self, event: Event) -> dict[str, Any]:
        """llama-server's `content`, beside OpenAI's four lists."""
        entries = self.probabilities(event.tokens)
        return {
            "content": entries,
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [_by_text([*entry[self.top_key], entry]) for entry in entries],
            "text_offset": [sampled.text_offset for sampled in event.tokens],
        }


def _by_text(entries: list[dict[str, Any]]) -> dict[str, float]:
    """Of tokens that read alike, the first and likeliest wins."""
    logprobs: dict[str, float] = {}
    for entry in entries:
        logprobs.setdefault(entry["token"], entry["logprob"])
    return logprobs


def _prompt(app: AppState, prompt: Mixed, echo: bool, grammar: Grammar | None) -> Prompt:
    tokens = app.encoder.prompt(prompt)
    if not echo:
        return Prompt(tokens, grammar=grammar)
    return Prompt(tokens, prompt if isinstance(prompt, str) else app.model.tokenizer.decode(tokens), grammar=grammar)


async def completions(app: AppState, ctx: RequestContext) -> None:
    await generate(await ctx.parse(CompletionsBody, lambda body: CompletionsWriter(app, body)), ctx)
