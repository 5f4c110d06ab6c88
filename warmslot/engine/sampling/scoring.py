"""Computes a prompt's logprobs with the sampler itself, so that they are the bits that generating would report."""

from collections.abc import Iterable, Sequence

import numpy as np

from warmslot.cache.paged.prefix_tree import Match
from warmslot.cache.scores import Scores, narrowed, score_type, top_count
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.kernels.sampler_io import LOGIT_LIMIT, NO_EDITS, Edits, SamplerInput, SamplerOutput, SamplerParams, Step

_OVERWHELMING = np.array([LOGIT_LIMIT], np.float32)


class PromptScorer:
    """Gathers one prompt's scores from its start on: from cached pages, from other requests, and from its own steps."""

    def __init__(self, prompt: Sequence[int], top: int) -> None:
        self.top = top
        self._prompt, self._all = prompt, np.zeros(len(prompt), score_type(top))
        self._count = 1
        self._params = SamplerParams((Step.BIAS, Step.TEMPERATURE), top_logprobs=top)

    @property
    def scores(self) -> Scores:
        """The scores of the leading tokens that have one so far."""
        return self._all[: self._count]

    @property
    def next_row(self) -> int:
        """The first position whose logits are still needed. No cached KV can take the place of computing it."""
        return self._count - 1

    def draws(self, start: int, end: int) -> list[SamplerInput]:
        """Returns the draws for those positions of a chunk that need one. Each is forced to the prompt's next token."""
        tokens = np.array(self._prompt[max(start, self.next_row) + 1 : end + 1], np.int32)
        biases = (Edits(token, _OVERWHELMING) for token in tokens[:, None])
        return [SamplerInput(self._params, 0, (bias, NO_EDITS, NO_EDITS)) for bias in biases]

    def add_drawn(self, first_row: int, outputs: Iterable[SamplerOutput]) -> None:
        records = [(each.logprob, [token for token, _ in each.top], [of for _, of in each.top]) for each in outputs]
        self.add(first_row + 1, np.array(records, self._all.dtype))

    def add_cached(self, match: Match) -> None:
        for index, node in enumerate(match.nodes):
            if node.scores is not None:
                self.add(start := index * PAGE_TOKENS, node.scores[: match.tokens - start])

    def add(self, start: int, scores: Scores) -> None:
        """Takes the scores of the tokens from `start` on, if they continue its own and have enough alternatives."""
        if start <= self._count < (end := start + len(scores)) and top_count(scores) >= self.top:
            self._all[self._count : end] = narrowed(scores[self._count - start :], self.top)
            self._count = end
