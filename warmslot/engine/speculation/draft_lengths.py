"""Chooses how many tokens each sequence drafts, weighing the steps that drafts save against the time that they add."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from warmslot.engine.step_budget import DecodeCosts
from warmslot.kernels.interface import MAX_STEP_DRAFTS
from warmslot.settings import DraftSettings

MODEL_DRAFT_TOKENS = {"draft-mtp": 3, "draft-simple": 8}
MIN_GAIN = 1.03
"""The least expected speed-up to draft for. Drafts also cost the host time, and keep a GPU's steps from overlapping."""


class DraftCandidate(NamedTuple):
    """The longest draft that a drafter could make for one sequence."""

    chances: Sequence[float]  # each token's chance of acceptance, given that those before it are accepted
    is_of_model: bool = False  # it is the draft model's, which runs once for each token of its longest draft


class DraftLengths(NamedTuple):
    lengths: list[int]  # one for each candidate
    gain: float  # the geometric mean of the speed-ups that the decoding sequences can expect


def draft_limits(settings: DraftSettings) -> tuple[int, int]:
    """Returns the most tokens that the n-gram drafter may draft, and the most that a draft model may."""
    of_ngrams = settings.ngram_draft_tokens if "ngram-simple" in settings.drafters else 0
    of_model = max((MODEL_DRAFT_TOKENS.get(name, 0) for name in settings.drafters), default=0)
    if (given := settings.max_tokens) is not None:
        of_ngrams, of_model = min(of_ngrams, given), of_model and given
    return min(of_ngrams, MAX_STEP_DRAFTS), min(of_model, MAX_STEP_DRAFTS)


def choose_lengths(candidates: Sequence[DraftCandidate], seqs: int, room: int, costs: DecodeCosts) -> DraftLengths:
    """Shares out up to `room` draft tokens in a step that decodes `seqs` sequences, some without a candidate.

    It maximises the product of the sequences' speeds. So drafts shorten as the device gets busier, and a sequence that
    drafts slows the others only by as much as it gains itself.
    """
    lengths, expected = [0] * len(candidates), [1.0] * len(candidates)  # the tokens that each gains in the step
    best, best_score = lengths.copy(), seqs * math.log(MIN_GAIN)
    step_s = plain_s = costs.step_s(seqs)
    rounds, growth = 0, 0.0
    # A token's worth is its chance of being accepted, over the tokens that its sequence expects without it.
    heap = [(-each.chances[0], each.chances[0], index) for index, each in enumerate(candidates) if each.chances]
    heapq.heapify(heap)
    for _ in range(room):
        if not heap or -heap[0][0] * step_s <= seqs * costs.row_s:
            break
        loss, chance, index = heapq.heappop(heap)
        chances, is_of_model = candidates[index]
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
            heapq.heappush(heap, (-chance / expected[index], chance, index))
    return DraftLengths(best, math.exp(best_score / seqs) if any(best) else 1.0)
