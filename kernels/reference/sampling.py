"""Sampling in plain torch. The whole row is kept throughout, with -inf for a token that is out."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from warmslot.kernels.sampler_io import (
    ADAPTIVE_SHARPNESS,
    ADAPTIVE_WIDTH,
    LOGIT_LIMIT,
    MIN_REPORTED_LOGPROB,
    MIN_TEMPERATURE,
    MIROSTAT_FIT_TOKENS,
    NO_EDITS,
    Dry,
    Edits,
    Mask,
    Penalties,
    Purpose,
    SamplerInput,
    SamplerOutput,
    SamplerParams,
    Step,
    adapted_target,
    next_mu,
)


def sample(logits: Tensor, draw: SamplerInput) -> SamplerOutput:
    """Samples from one row of logits, which is as long as the vocabulary."""
    params = draw.params
    raw = left = _limited(logits.cpu())
    if draw.mask is not None:
        tokens = torch.arange(len(raw))
        left = raw.masked_fill(torch.tensor(draw.mask)[tokens // 32] >> tokens % 32 & 1 == 0, -math.inf)
    filtered = left
    for step in params.steps:
        left = _apply(step, left, draw)
        if step != Step.ADAPTIVE_P:
            filtered = left
    cumulative = left.softmax(0).cumsum(0)
    token = int((cumulative <= draw.chance(Purpose.TOKEN) * cumulative[-1]).sum())
    surprise = -float(filtered.log_softmax(0)[token]) / math.log(2)
    if params.top_logprobs < 0:
        return SamplerOutput(token, None, (), surprise)
    reported = left if params.post_sampling else raw
    logprobs = reported.log_softmax(0)
    top = [(index, float(logprobs[index])) for index in _ranking(reported)[: params.top_logprobs].tolist()]
    if params.post_sampling:
        top = [entry for entry in top if entry[1] >= MIN_REPORTED_LOGPROB]
    return SamplerOutput(token, float(logprobs[token]), tuple(top), surprise)


def completed(draw: SamplerInput, before: SamplerOutput) -> SamplerInput:
    """Returns the draw that the host would have described, had it seen the output of the draw before."""
    assert draw.unseen
    (_, penalties, dry), mu = draw.unseen, next_mu(draw.params, draw.mu, before)
    with np.errstate(over="ignore", invalid="ignore"):
        by_count = _penalties(penalties, before.token) if penalties else NO_EDITS
        edits = draw.edits[Step.BIAS], by_count, _repeats(dry, before.token) if dry else NO_EDITS
    target = adapted_target(draw.params, mu) if Step.ADAPTIVE_P in draw.params.steps else 0.0
    return draw._replace(edits=edits, mu=mu, adapted_target=target, unseen=None)


def _as_edits(amounts: Mapping[int, np.float32]) -> Edits:
    tokens = sorted(amounts)
    limited = _limited(torch.tensor([float(amounts[token]) for token in tokens]))
    return Edits(np.array(tokens, np.int32), limited.float().numpy())


def _penalties(penalties: Penalties, token: int) -> Edits:
    frequency, presence = np.float32(penalties.frequency), np.float32(penalties.presence)
    counts = Counter([*penalties.window.tolist(), token])
    return _as_edits({each: np.float32(count) * -frequency - presence for each, count in counts.items()})


def _repeats(dry: Dry, token: int) -> Edits:
    def is_in(mask: Mask | None, token: int) -> bool:
        return mask is not None and bool(mask[token // 32] >> token % 32 & 1)

    window, lengths = [*dry.window.tolist(), token], dict[int, int]()
    longest = 0 if is_in(dry.breakers, token) or is_in(dry.endings, token) else dry.longest
    for end in range(1, len(window)):
        length = 0
        while length < min(end, longest) and window[end - 1 - length] == window[-1 - length]:
            length += 1
        if length >= dry.allowed and not is_in(dry.breakers, window[end]):
            lengths[window[end]] = max(length, lengths.get(window[end], 0))
    amounts = {}
    for each, length in lengths.items():
        power, square = np.float32(1), np.float32(dry.base)
        for bit in reversed(f"{length - dry.allowed:b}"):
            power, square = power * square if bit == "1" else power, square * square
        amounts[each] = -np.float32(dry.multiplier) * power
    return _as_edits(amounts)


def _apply(step: Step, logits: Tensor, draw: SamplerInput) -> Tensor:
    params = draw.params
    probabilities = logits.softmax(0)
    match step:
        case Step.BIAS | Step.DRY:
            return _edited(logits, draw.edits[step], 1.0)
        case Step.PENALTIES:
            return _edited(logits, draw.edits[step], params.repeat_penalty)
        case Step.TEMPERATURE:
            return _tempered(logits, params)
        case Step.XTC:
            return _without_top_choices(logits, params) if draw.xtc_fires else logits
        case Step.ADAPTIVE_P:
            distance = (probabilities - draw.adapted_target).abs() / ADAPTIVE_WIDTH
            return _limited(-ADAPTIVE_SHARPNESS * distance**2 / (1 + distance)).where(logits.isfinite(), -math.inf)
        case Step.TYP_P:
            mean = (probabilities * logits).nansum().float()
            order = _ranking(-(logits.float() - mean).abs())
            count = int((probabilities[order].cumsum(0) <= params.typical_p).sum()) + 1
            return _only(logits, order[: max(count, params.min_keep)])
        case Step.TOP_N_SIGMA:
            ordinary = logits[logits > -LOGIT_LIMIT]
            deviation = float(ordinary.std(correction=0)) if len(ordinary) else 0.0
            count = int((logits >= logits.max() - params.top_n_sigma * deviation).sum())
        case Step.TOP_K:
            count = params.top_k
        case Step.TOP_P:
            count = max(int((probabilities[_ranking(logits)].cumsum(0) < params.top_p).sum()) + 1, params.min_keep)
        case Step.MIN_P:
            count = max(int((probabilities >= params.min_p * probabilities.max()).sum()), params.min_keep)
        case Step.MIROSTAT_1:
            count = _mirostat_count(logits, draw.mu)
        case Step.MIROSTAT_2:
            count = int((-logits.log_softmax(0) / math.log(2) <= draw.mu).sum())
    return _only(logits, _ranking(logits)[: max(count, 1)])


def _limited(logits: Tensor) -> Tensor:
    """Logits are rounded to float32 after every step; probabilities are worked out in float64."""
    return logits.double().nan_to_num(-LOGIT_LIMIT).clamp(-LOGIT_LIMIT, LOGIT_LIMIT).float().double()


def _ranking(keys: Tensor) -> Tensor:
    return keys.argsort(descending=True, stable=True)


def _only(logits: Tensor, tokens: Tensor) -> Tensor:
    kept = torch.full_like(logits, -math.inf)
    kept[tokens] = logits[tokens]
    return kept


def _edited(logits: Tensor, edits: Edits, penalty: float) -> Tensor:
    tokens, amounts = torch.tensor(edits.tokens, dtype=torch.int64), torch.tensor(edits.amounts)
    before = logits[tokens]
    after = _limited(torch.where(before > 0, before / penalty, before * penalty) + amounts)
    return logits.index_put((tokens,), after.masked_fill(before.isneginf() | amounts.isneginf(), -math.inf))


def _tempered(logits: Tensor, params: SamplerParams) -> Tensor:
    temperature = params.temperature
    count = int(logits.isfinite().sum())
    if params.dynatemp_range > 0 and count > 1:
        coldest, hottest = max(0.0, temperature - params.dynatemp_range), temperature + params.dynatemp_range
        evenness = torch.special.entr(logits.softmax(0)).sum() / math.log(count)
        temperature = coldest + (hottest - coldest) * float(evenness**params.dynatemp_exponent)
    if temperature >= MIN_TEMPERATURE:
        return _limited(logits / temperature).masked_fill(logits.isneginf(), -math.inf)
    return _only(logits, _ranking(logits)[:1])


def _without_top_choices(logits: Tensor, params: SamplerParams) -> Tensor:
    live = logits.isfinite()
    removed = int((logits.softmax(0)[live] >= params.xtc_threshold).sum()) - 1
    if removed < 1 or int(live.sum()) - removed < params.min_keep:
        return logits
    return _only(logits, _ranking(logits)[removed:])


def _mirostat_count(logits: Tensor, mu: float) -> int:
    """Fits Zipf's law to the likeliest tokens, and finds how many to keep for a surprise of `mu`."""
    best = logits[logits.isfinite()].sort(descending=True).values[:MIROSTAT_FIT_TOKENS]
    rank_gaps = torch.arange(1, len(best) + 1, dtype=torch.float64).log().diff()
    slope = (rank_gaps * -best.diff()).sum() / rank_gaps.square().sum()
    excess = slope - 1
    count = (excess * torch.tensor(mu, dtype=torch.float64).exp2() / (1 - len(logits) ** -excess)) ** (1 / slope)
    return int(count.nan_to_num(1).clamp(1, len(logits)))
