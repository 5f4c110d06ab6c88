"""The one typed request that every dialect is parsed into, and the engine's requests that it becomes."""

import asyncio
import math
import secrets
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Self

from warmslot.api.app_state import AppState
from warmslot.api.pipeline.fields import MAX_CHOICES, GenerationFields
from warmslot.api.pipeline.prompts import Mixed, Prompt, TextCompletionFields, split_prompts
from warmslot.api.pipeline.sampling import MAX_BIASES, given_options, given_sampling
from warmslot.chat.replay import new_reply_id
from warmslot.errors import InvalidRequestError
from warmslot.requests import MAX_INT32, MAX_SEED, CacheOptions, ContextShift, EngineRequest, Grammar, SamplingParams

MAX_UNSTREAMED_SHIFTED_TOKENS = 2**20  # for one choice, which is held in memory and has no full context to end it
MAX_PROMPT_LOGPROBS = 2**20  # for all of a request's choices, with the alternatives
_UNTIL_CONTEXT_IS_FULL = -2  # a value of -n


@dataclass(frozen=True)
class GenerationRequest:
    """A request with text prompts; `ChatRequest` extends it. Its options are read where they are used.

    `render` and `tokenise` each return a copy that is one step further.
    """

    app: AppState
    tenant: bytes
    body: GenerationFields
    _: KW_ONLY
    id: str = field(default_factory=new_reply_id)  # identifies the request in the response, the log and the trace
    prompts: Sequence[Prompt] = ()  # set by `tokenise`; each image is still one placeholder token
    sampling: SamplingParams = field(default_factory=SamplingParams)  # set by `tokenise`, as a bias may name text

    @cached_property
    def cache_options(self) -> CacheOptions:
        return replace(self.app.settings.defaults, **given_options(self.body, CacheOptions))

    def render(self) -> Self:
        return self

    def tokenise(self) -> Self:
        self.body.refuse_unsupported()
        prompts, per_prompt = self._tokenised_prompts(), self.body.choices_per_prompt
        if (choices := len(prompts) * per_prompt) > MAX_CHOICES:
            raise InvalidRequestError(
                f"invalid n: {per_prompt} for each of {len(prompts)} prompts is over {MAX_CHOICES} choices"
            )
        sampling = self.app.overridden(self.app.default_sampling, given_sampling(self.body))
        if (biases := len(sampling.logit_bias)) * choices > MAX_BIASES:
            raise InvalidRequestError(
                f"invalid logit_bias: {biases} tokens times {choices} choices is over {MAX_BIASES}"
            )
        return replace(self, prompts=prompts, sampling=sampling)

    async def engine_requests(self) -> list[EngineRequest]:
        """Returns one engine request for each choice, prompt by prompt. Choice i samples with the seed plus i."""
        app, body, sampling, prompts = self.app, self.body, self.sampling, await self._completed_prompts()
        cache, tokenizer = self.cache_options, app.model.tokenizer
        if grammar := prompts[0].grammar:  # all prompts have the same one
            await app.constraints.check(grammar)
        uses_dry = sampling.dry_multiplier and sampling.dry_penalty_last_n and "dry" in sampling.samplers
        breakers = await asyncio.to_thread(app.breakers.sequences, sampling.dry_sequence_breakers) if uses_dry else ()
        seed = sampling.seed if sampling.seed >= 0 else secrets.randbits(31)
        biases = (*sampling.logit_bias, *((token, -math.inf) for token in tokenizer.suppressed))
        (max_tokens, shifts_context), adapters = self.length(), app.adapters.for_request(body.lora)
        reuses_chunks = cache.cache_reuse > 0 and app.grants_shift() and cache.cache_prompt
        if (scored := body.prompt_logprobs_wanted()) is not None:
            _check_scoring(prompts, scored, body.choices_per_prompt)
            reuses_chunks = False
        return [
            EngineRequest(
                id=app.requests.new_request_id(),
                prompt=prompt.tokens,
                sampling=replace(sampling, seed=(seed + choice) & MAX_SEED, logit_bias=biases),
                max_tokens=max_tokens,
                stop_tokens=tokenizer.stop_tokens,
                dry_breakers=breakers,
                top_logprobs=body.top_logprobs_wanted(),
                prompt_logprobs=scored,
                post_sampling=bool(body.post_sampling_probs),
                cache_prompt=cache.cache_prompt,
                slot_id=None if body.id_slot is None or body.id_slot < 0 else body.id_slot % app.requests.slot_count,
                tenant=self.tenant,
                adapters=adapters,
                anchor_tokens=prompt.anchor_tokens,
                # Nothing is shifted in a prompt with images: reused text would carry what it had read in another image.
                cache_reuse=cache.cache_reuse if reuses_chunks and not prompt.images else 0,
                context_shift=self._context_shift(prompt) if shifts_context and not prompt.images else None,
                grammar=prompt.grammar,
                reasoning_budget=prompt.reasoning_budget,
                images=prompt.images,
                turn_ends=tokenizer.turn_ends,
                max_draft_tokens=_first_given(body.max_draft_tokens),
            )
            for prompt in prompts
            for choice in range(body.choices_per_prompt)
        ]

    def prompt_tokens(self, prompt: Mixed) -> list[int]:
        return self.app.encoder.prompt(prompt)

    def _tokenised_prompts(self) -> list[Prompt]:
        assert isinstance(self.body, TextCompletionFields)
        rule = self.app.constraints.rule(self.body)
        grammar, prompts = Grammar(f"start: {rule}") if rule else None, []
        for text in split_prompts(self.body.prompt):
            tokens, echo = self.prompt_tokens(text), ""
            if self.body.echo:
                echo = text if isinstance(text, str) else self.app.model.tokenizer.decode(tokens)
            prompts.append(Prompt(tokens, echo, grammar=grammar))
        return prompts

    async def _completed_prompts(self) -> Sequence[Prompt]:
        return self.prompts

    def length(self) -> tuple[int, bool]:
        """Returns a request's `max_tokens`, and whether it goes on when its context is full."""
        asked = _first_given(self.body.n_predict, self.body.max_completion_tokens, self.body.max_tokens)
        max_tokens = self.app.settings.defaults.max_tokens if asked < 0 else min(asked, MAX_INT32)
        if not self.app.shifts_context or max_tokens == _UNTIL_CONTEXT_IS_FULL:
            return max(max_tokens, -1), False
        if not self.body.stream and not 0 <= max_tokens <= MAX_UNSTREAMED_SHIFTED_TOKENS:
            return MAX_UNSTREAMED_SHIFTED_TOKENS, True
        return max_tokens, True

    def _context_shift(self, prompt: Prompt) -> ContextShift:
        """Converts `n_keep`, which does not count BOS and is -1 for the whole prompt."""
        asked = self.cache_options.keep_tokens
        keep_tokens = len(prompt.tokens) if asked < 0 else asked
        return ContextShift(keep_tokens + len(self.app.model.tokenizer.prefix), self.body.n_discard or 0)


def _check_scoring(prompts: Sequence[Prompt], top: int, choices_per_prompt: int) -> None:
    if any(prompt.images for prompt in prompts):
        raise InvalidRequestError("invalid prompt_logprobs: a prompt with images has none")
    if (count := (1 + top) * choices_per_prompt * sum(len(prompt.tokens) for prompt in prompts)) > MAX_PROMPT_LOGPROBS:
        raise InvalidRequestError(f"the prompts would have {count} logprobs; the limit is {MAX_PROMPT_LOGPROBS}")


def _first_given(*values: int | None) -> int:
    return next((value for value in values if value is not None), -1)
