"""Turns a request's sampling parameters and its history into one `SamplerInput` for each position."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from warmslot.engine.sampling.repetition import (
    DrySampler,
    TokenHistory,
    Tokens,
    as_edits,
    unseen_penalties,
    window_penalties,
    window_size,
)
from warmslot.kernels.sampler_io import (
    MAX_STEPS,
    NO_EDITS,
    Edits,
    Mask,
    SamplerInput,
    SamplerOutput,
    SamplerParams,
    Step,
    Unseen,
    adapted_target,
    longest_window,
    mask_of,
    next_mu,
)
from warmslot.requests import MAX_TOP_LOGPROBS, EngineRequest, SamplingParams

MAX_SAMPLERS = MAX_STEPS - 1  # the logit bias takes a step too

_MAX_ADAPTIVE_DECAY = 0.99
_KEEP_THE_LIKELIEST = (Step.TOP_N_SIGMA, Step.TOP_K, Step.TOP_P, Step.MIN_P)


class RequestSampler:
    """Builds the device sampler's input for each draw of one request.

    Its only state that does not follow from the tokens is one number: Mirostat's bound on surprise, or adaptive_p's
    moving average of the probabilities of the tokens drawn.
    """

    def __init__(self, request: EngineRequest, vocab_size: int) -> None:
        self._sampling = request.sampling
        self._bias = _bias(request, vocab_size)
        steps = _steps(request.sampling)
        is_biased = len(self._bias.tokens) or request.is_guided
        self._params = _params(request, (Step.BIAS, *steps) if is_biased else steps, vocab_size)
        bans = self._bias.tokens[self._bias.amounts == -math.inf]
        self._unbanned = ~mask_of(bans, vocab_size) if request.is_guided and len(bans) else None
        self._penalizes = Step.PENALTIES in steps
        self._dry = DrySampler(request.sampling, request.dry_breakers, vocab_size) if Step.DRY in steps else None
        self._history = TokenHistory()
        self._adapts = Step.ADAPTIVE_P in steps
        first_state = request.sampling.adaptive_target if self._adapts else 2 * request.sampling.mirostat_tau
        self.state = first_state if request.sampler_state is None else request.sampler_state
        self.supports_drafts = not (request.sampling.mirostat or self._adapts)  # these two need each draw's result
        self.looks_back = bool(self._penalizes or self._dry or not self.supports_drafts)
        self._longest_window = longest_window(vocab_size)

    def draw(self, tokens: list[int], mask: Mask | None = None) -> SamplerInput:
        """Returns the input for the draw after `tokens`, the prompt and reply so far, which may only grow.

        If the logit bias bans every token that the grammar's mask allows, the mask wins.
        """
        history = self._history.of(tokens) if self._penalizes or self._dry else None
        return self._draw(history, len(tokens), self._dry, mask)

    def can_draw_ahead(self, length: int) -> bool:
        """Whether the device can look back on a history of this length by itself."""
        if self._penalizes and window_size(length, self._sampling.repeat_last_n) > self._longest_window:
            return False
        if not self._dry:
            return True
        window_tokens = window_size(length, self._sampling.dry_penalty_last_n)
        return window_tokens <= self._longest_window and self._dry.suits_device(window_tokens)

    def draw_ahead(self, tokens: list[int], draw_index: int, mask: Mask | None = None) -> SamplerInput:
        """Returns the input for the draw after `tokens` and one more, which has that index in the step in flight."""
        unseen = None
        if self.looks_back:
            history = self._history.of(tokens)
            penalties = unseen_penalties(history, self._sampling) if self._penalizes else None
            unseen = Unseen(draw_index, penalties, self._dry.unseen(history) if self._dry else None)
        return self._draw(None, len(tokens) + 1, None, mask, unseen)

    def draft_draws(self, tokens: list[int], draft: list[int], masks: Sequence[Mask | None]) -> list[SamplerInput]:
        """Returns what `draw` would return after each token of the draft, without changing any state."""
        history = self._history.of(tokens, draft) if self._penalizes or self._dry else None
        dry, ends = self._dry and self._dry.fork(), range(len(tokens) + 1, len(tokens) + len(draft) + 1)
        return [self._draw(history, end, dry, mask) for end, mask in zip(ends, masks, strict=True)]

    def accept(self, drawn: SamplerOutput) -> None:
        if not self.supports_drafts:
            self.state = next_mu(self._params, self.state, drawn)

    def _draw(
        self,
        history: Tokens | None,
        position: int,
        dry: DrySampler | None,
        mask: Mask | None,
        unseen: Unseen | None = None,
    ) -> SamplerInput:
        penalties = repeats = NO_EDITS
        if history is not None:
            penalties = window_penalties(history[:position], self._sampling) if self._penalizes else NO_EDITS
            repeats = dry.penalties(history[:position]) if dry else NO_EDITS
        is_overruled = mask is not None and self._unbanned is not None and not np.count_nonzero(mask & self._unbanned)
        bias = NO_EDITS if is_overruled else self._bias
        target = adapted_target(self._params, self.state) if self._adapts else 0.0
        return SamplerInput(self._params, position, (bias, penalties, repeats), self.state, mask, target, unseen)


def _bias(request: EngineRequest, vocab_size: int) -> Edits:
    totals: defaultdict[int, float] = defaultdict(float)
    banned = set(request.stop_tokens if request.sampling.ignore_eos else ())
    for token, amount in request.sampling.logit_bias:
        totals[token] += amount
        if amount == -math.inf:
            banned.add(token)
    tokens = [token for token in totals.keys() | banned if 0 <= token < vocab_size]
    bans = [index for index, token in enumerate(tokens) if token in banned]
    if not tokens or len(bans) == vocab_size:
        return NO_EDITS
    edits = as_edits(tokens, [totals[token] for token in tokens])
    edits.amounts[bans] = -math.inf
    return edits


def _steps(sampling: SamplingParams) -> tuple[Step, ...]:
    """Returns the sampler chain, without the samplers that cannot change the result."""
    if sampling.mirostat:
        return (Step.TEMPERATURE, Step.MIROSTAT_1 if sampling.mirostat == 1 else Step.MIROSTAT_2)
    penalties = (sampling.repeat_penalty, sampling.frequency_penalty, sampling.presence_penalty)
    active = {
        "penalties": sampling.repeat_last_n != 0 and penalties != (1, 0, 0),
        "dry": sampling.dry_multiplier != 0 and sampling.dry_base >= 1 and sampling.dry_penalty_last_n != 0,
        "top_n_sigma": sampling.top_n_sigma > 0,
        "top_k": sampling.top_k > 0,
        "typ_p": sampling.typical_p < 1,
        "top_p": sampling.top_p < 1,
        "min_p": sampling.min_p > 0,
        "xtc": sampling.xtc_probability > 0 and sampling.xtc_threshold <= 0.5,
        "temperature": sampling.temperature != 1 or sampling.dynatemp_range > 0,
    }
    names = sampling.samplers[:MAX_SAMPLERS]
    steps = [Step[name.upper()] for name in names if name != "adaptive_p" and active[name]]
    if "adaptive_p" in names and sampling.adaptive_target >= 0:  # runs once and last, wherever it is named
        steps.append(Step.ADAPTIVE_P)
    if Step.TEMPERATURE in steps and sampling.temperature <= 0 and sampling.dynatemp_range <= 0:
        del steps[steps.index(Step.TEMPERATURE) :]
        while steps and steps[-1] in _KEEP_THE_LIKELIEST:
            steps.pop()
        steps.append(Step.TEMPERATURE)
    return tuple(steps)


def _params(request: EngineRequest, steps: tuple[Step, ...], vocab_size: int) -> SamplerParams:
    sampling = request.sampling
    state_rate, state_target = (sampling.mirostat_eta, sampling.mirostat_tau) if sampling.mirostat else (0.0, 0.0)
    if Step.ADAPTIVE_P in steps:
        state_rate, state_target = 1 - min(sampling.adaptive_decay, _MAX_ADAPTIVE_DECAY), sampling.adaptive_target
    return SamplerParams(
        steps=steps,
        seed=sampling.seed % 2**64,
        repeat_penalty=sampling.repeat_penalty,
        top_n_sigma=sampling.top_n_sigma,
        top_k=max(1, min(sampling.top_k, vocab_size)),
        typical_p=sampling.typical_p,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        xtc_probability=sampling.xtc_probability,
        xtc_threshold=sampling.xtc_threshold,
        temperature=sampling.temperature,
        dynatemp_range=0.0 if sampling.mirostat else sampling.dynatemp_range,
        dynatemp_exponent=sampling.dynatemp_exponent,
        min_keep=max(1, min(sampling.min_keep, vocab_size)),
        top_logprobs=-1 if request.top_logprobs is None else min(request.top_logprobs, MAX_TOP_LOGPROBS, vocab_size),
        post_sampling=request.post_sampling,
        state_rate=state_rate,
        state_target=state_target,
    )
