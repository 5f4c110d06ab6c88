"""Prompt logprobs, as they travel and as cached pages keep them.

A token's score is its logprob after the tokens before it, with the likeliest tokens for its place. So a page's hash
covers all that the scores of its tokens depend on. The first token of a sequence has none, and its record is zeros.
"""

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.void]
"""A record of `score_type` for each of some consecutive tokens."""

MAX_KEPT_TOP = 20
"""A page keeps this many alternatives for each token, which is the most that OpenAI's API gives."""


def score_type(top: int) -> np.dtype[np.void]:
    return np.dtype([("logprob", "<f8"), ("top_tokens", "<i4", (top,)), ("top_logprobs", "<f8", (top,))])


def top_count(scores: Scores) -> int:
    return scores["top_tokens"].shape[1]


def narrowed(scores: Scores, top: int) -> Scores:
    """Returns a copy with only the first alternatives of each token."""
    copy = np.empty(len(scores), score_type(top))
    copy["logprob"] = scores["logprob"]
    for name in ("top_tokens", "top_logprobs"):
        copy[name] = scores[name][:, :top]
    return copy


def better_scores(old: Scores | None, new: Scores) -> Scores | None:
    """Chooses which scores of its leading tokens a page keeps: those of more tokens, or else with more alternatives."""
    top = min(top_count(new), MAX_KEPT_TOP)
    is_better = (len(new), top) > (len(old), top_count(old)) if old is not None else len(new) > 0
    return narrowed(new, top) if is_better else old
