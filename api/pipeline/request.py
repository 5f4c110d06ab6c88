"""The one request that every dialect is translated to."""

import dataclasses
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from warmslot.requests import (
    MAX_SEED,
    ContextShift,
    EngineRequest,
    Grammar,
    ImageInput,
    ReasoningBudget,
    SamplingParams,
)
from warmslot.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    echo: str = ""  # sent to the client ahead of the generated text
    anchor_tokens: int = 0
    grammar: Grammar | None = None
    reasoning_budget: ReasoningBudget | None = None
    images: tuple[ImageInput, ...] = ()


@dataclass(frozen=True)
class GenerationRequest:
    """Validated, with every default applied. Fields that `EngineRequest` has too mean the same."""

    prompts: list[Prompt]
    choices_per_prompt: int
    sampling: SamplingParams
    max_tokens: int
    stop_strings: tuple[str, ...]
    top_logprobs: int | None
    post_sampling: bool
    cache_prompt: bool
    cache_salt: str
    cache_reuse: int
    shifts_context: bool
    keep_tokens: int  # as users give it: -1 is the whole prompt, and BOS is not counted
    discard_tokens: int
    max_draft_tokens: int
    slot_id: int | None
    stream: bool
    returns_tokens: bool
    reports_progress: bool
    timings_per_token: bool

    @property
    def uses_dry(self) -> bool:
        sampling = self.sampling
        return bool(sampling.dry_multiplier and sampling.dry_penalty_last_n and "dry" in sampling.samplers)

    def requests(
        self, new_id: Callable[[], int], tokenizer: Tokenizer, tenant: bytes, dry_breakers: tuple[tuple[int, ...], ...]
    ) -> list[EngineRequest]:
        """One for each choice, prompt by prompt. A prompt's choice i samples with the seed plus i.

        Nothing is shifted in a prompt with images: reused text would carry what it had read in another image.
        """
        seed = self.sampling.seed if self.sampling.seed >= 0 else secrets.randbits(31)
        return [
            EngineRequest(
                id=new_id(),
                prompt=prompt.tokens,
                sampling=dataclasses.replace(self.sampling, seed=(seed + choice) & MAX_SEED),
                max_tokens=self.max_tokens,
                stop_tokens=tokenizer.stop_tokens,
                dry_breakers=dry_breakers,
                top_logprobs=self.top_logprobs,
                post_sampling=self.post_sampling,
                cache_prompt=self.cache_prompt,
                slot_id=self.slot_id,
                tenant=tenant,
                anchor_tokens=prompt.anchor_tokens,
                cache_reuse=self.cache_reuse if self.cache_prompt and not prompt.images else 0,
                context_shift=self._context_shift(prompt, len(tokenizer.prefix)),
                grammar=prompt.grammar,
                reasoning_budget=prompt.reasoning_budget,
                images=prompt.images,
                turn_ends=tokenizer.turn_ends,
                max_draft_tokens=self.max_draft_tokens,
            )
            for prompt in self.prompts
            for choice in range(self.choices_per_prompt)
        ]

    def _context_shift(self, prompt: Prompt, bos_tokens: int) -> ContextShift | None:
        if not self.shifts_context or prompt.images:
            return None
        keep_tokens = len(prompt.tokens) if self.keep_tokens < 0 else self.keep_tokens
        return ContextShift(keep_tokens + bos_tokens, self.discard_tokens)


def sampling_params(sampling: SamplingParams, max_tokens: int) -> dict[str, Any]:
    """Generation settings as llama-server reports them. A ban's bias, -inf, is encoded as null."""
    biases = [{"token": token, "bias": bias} for token, bias in sampling.logit_bias]
    return vars(sampling) | {"logit_bias": biases, "n_predict": max_tokens, "max_tokens": max_tokens}
