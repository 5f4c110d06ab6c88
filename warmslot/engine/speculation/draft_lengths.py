"""How many tokens each run drafts: what they are likely to save, against what they add to the step."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from warmslot.engine.step_budget import DecodeCosts
from warmslot.kernels.interface import MAX_STEP_DRAFTS
from warmslot.settings import DraftSettings

MODEL_DRAFT_TOKENS = {"draft-mtp": 3, "draft-simple": 8}
MIN_GAIN = 1.03
"""Drafts must promise this much. They cost the host some time too, and keep a GPU's steps from overlapping."""


class DraftCandidate(NamedTuple):
    chances: Sequence[float]  # for each token, that it is right if those before it are
    is_of_model: bool = False  # which then runs once for each token of the longest such draft


class DraftLengths(NamedTuple):
    lengths: list[int]  # for each offer
    gain: float  # the geometric mean of the speed-ups that the decoding runs can expect


def draft_limits(settings: DraftSettings) -> tuple[int, int]:
    """The longest draft from n-grams, and from a model."""
    of_ngrams = settings.ngram_draft_tokens if "ngram-simple" in settings.drafters else 0
    of_model = max((MODEL_DRAFT_TOKENS.get(name, 0) for name in settings.drafters), default=0)
    if (given := settings.max_tokens) is not None:
        of_ngrams, of_model = min(of_ngrams, given), of_model and given
    return min(of_ngrams, MAX_STEP_DRAFTS), min(of_model, MAX_STEP_DRAFTS)


def choose_lengths(offers: Sequence[DraftCandidate], seqs: int, room: int, costs: DecodeCosts) -> DraftLengths:
    """Up to `room` tokens in all, for a step in which `seqs` decode, some of them with no offer.

    It maximises the product of their speeds. So drafts shorten as the device gets busier, and a run that drafts slows
    the others only by as much as it gains itself.
    """
    lengths, expected = [0] * len(offers), [1.0] * len(offers)  # tokens that each gets out of the step
    best, best_score = lengths.copy(), seqs * math.log(MIN_GAIN)
    step_s = plain_s = costs.step_s(seqs)
    rounds, growth = 0, 0.0
    # A token's worth is its chance of being accepted, over what its run expects without it.
    candidates = [(-offer.chances[0], offer.chances[0], index) for index, offer in enumerate(offers) if offer.chances]
    heapq.heapify(candidates)
    for _ in range(room):
        if not candidates or -candidates[0][0] * step_s <= seqs * costs.row_s:
            break
        loss, chance, index = heapq.heappop(candidates)
        chances, is_of_model = offers[index]
        lengths[index] = length = lengths[index] + 1
        expected[index] += chance
        growth += math.log1p(-loss)
        step_s += costs.row_s
        if is_of_model and length > rounds:
            rounds, step_s = length, step_s + costs.round_s
        if (score := growth - seqs * math.log(step_s / plain_s)) > best_score:
            best, best_score = lengths.copy(), score
        if length < len(chances):
            chance *= chances[length]
            heapq.heappush(candidates, (-chance / expected[index], chance, index))
    return DraftLengths(best, math.exp(best_score / seqs) if any(best) else 1.0)
