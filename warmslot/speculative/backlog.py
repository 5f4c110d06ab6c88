"""Holds the tokens that the target has computed and its drafter has not yet.

A drafter step for each step of the target would read the drafter's weights once more. So the tokens are deferred, and
join the first step of the next draft, or each other. The kernels are batch-invariant, so no result changes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.interface import MAX_STEP_DRAFTS, SequenceChunk
from warmslot.kernels.paging import PAGE_TOKENS, pages_for

MAX_DEFERRED_TOKENS = 64
"""The backlog is computed once it has this many tokens besides drafts. Running streams wait meanwhile."""


class DeferredChunk(NamedTuple):
    """A chunk that the drafter has yet to compute."""

    chunk: SequenceChunk  # a copy, with the pages up to its end
    hidden: NDArray[np.float32] | None = None  # for an MTP head: the hidden state before each token
    drafts: int = 0  # how many of its last tokens may yet be rejected

    def leads_to(self, later: SequenceChunk) -> bool:
        """Tells whether the later chunk continues this one, in the same pages."""
        chunk = self.chunk
        if later.state != chunk.state or not chunk.end - self.drafts <= later.position <= chunk.end:
            return False
        shared = pages_for(min(chunk.end, later.position + 1))
        is_alike = not (chunk.inserted or later.inserted) and type(chunk.coordinates) is type(later.coordinates)
        return is_alike and chunk.pages[:shared] == later.pages[:shared]

    def followed_by(self, later: "DeferredChunk") -> "DeferredChunk":
        """Joins the two chunks, without the drafts that the later one rejects."""
        first, second = self.chunk, later.chunk
        kept = second.position - first.position

        def joined(rows: NDArray | None, later_rows: NDArray | None) -> NDArray | None:
            return None if rows is None or later_rows is None else np.concatenate([rows[:kept], later_rows])

        tokens, coordinates = [*first.tokens[:kept], *second.tokens], joined(first.coordinates, second.coordinates)
        chunk = second._replace(tokens=tokens, position=first.position, coordinates=coordinates)
        return DeferredChunk(chunk, joined(self.hidden, later.hidden), later.drafts)


def is_due(backlog: Sequence[DeferredChunk]) -> bool:
    return sum(len(each.chunk.tokens) - each.drafts for each in backlog) >= MAX_DEFERRED_TOKENS


def merged(
    backlog: Sequence[DeferredChunk], batch: Sequence[DeferredChunk], batch_tokens: int
) -> list[DeferredChunk] | None:
    """Returns one step that does what the two would in turn, with the batch's chunks last, or None if none can."""
    others, continued = list(backlog), []
    for later in batch:
        index = next((index for index, each in enumerate(others) if each.leads_to(later.chunk)), None)
        if index is None:
            return None  # it may read pages that the backlog writes
        earlier = others.pop(index)
        own = earlier.chunk.pages[later.chunk.position // PAGE_TOKENS :]
        fresh = [page for page in later.chunk.pages[later.chunk.position // PAGE_TOKENS :] if page not in own]
        if any(page in each.chunk.pages for page in fresh for each in backlog):
            return None  # a page has gone to another sequence
        continued.append(earlier.followed_by(later))
    step = others + continued
    fits = sum(len(each.chunk.tokens) for each in step) <= batch_tokens
    return step if fits and sum(each.drafts for each in step) <= MAX_STEP_DRAFTS else None
