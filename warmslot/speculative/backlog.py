"""The tokens that the target has computed and its drafter has not yet.

A step of their own for each of the target's would read the drafter's weights once more. So they wait, and go along
with the first step of the next draft, or with each other. A row's bits do not depend on its step, so nobody can tell.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.interface import MAX_STEP_DRAFTS, SequenceChunk
from warmslot.kernels.paging import PAGE_TOKENS, pages_for

MAX_OWED_TOKENS = 64
"""Drafts aside. Running streams wait while they are computed."""


class Owed(NamedTuple):
    chunk: SequenceChunk  # with lists of its own, and the pages up to its end
    hidden: NDArray[np.float32] | None = None  # for an MTP head: the hidden state before each token
    drafts: int = 0  # its last tokens, which may yet be rejected

    @property
    def end(self) -> int:
        return self.chunk.position + len(self.chunk.tokens)

    def leads_to(self, later: SequenceChunk) -> bool:
        """Whether that goes on from it, and in the same pages."""
        chunk = self.chunk
        if later.state != chunk.state or not self.end - self.drafts <= later.position <= self.end:
            return False
        shared = pages_for(min(self.end, later.position + 1))
        is_alike = not (chunk.inserted or later.inserted) and type(chunk.coordinates) is type(later.coordinates)
        return is_alike and chunk.pages[:shared] == later.pages[:shared]

    def followed_by(self, later: "Owed") -> "Owed":
        """Without its rejected drafts."""
        first, second = self.chunk, later.chunk
        kept = second.position - first.position

        def joined(rows: NDArray | None, later_rows: NDArray | None) -> NDArray | None:
            return None if rows is None or later_rows is None else np.concatenate([rows[:kept], later_rows])

        tokens, coordinates = [*first.tokens[:kept], *second.tokens], joined(first.coordinates, second.coordinates)
        chunk = second._replace(tokens=tokens, position=first.position, coordinates=coordinates)
        return Owed(chunk, joined(self.hidden, later.hidden), later.drafts)


def is_due(backlog: Sequence[Owed]) -> bool:
    return sum(len(each.chunk.tokens) - each.drafts for each in backlog) >= MAX_OWED_TOKENS


def merged(backlog: Sequence[Owed], batch: Sequence[Owed], batch_tokens: int) -> list[Owed] | None:
    """One step that does what the two would in turn, with the batch's chunks last. None if there is none."""
    others, continued = list(backlog), []
    for later in batch:
        index = next((index for index, each in enumerate(others) if each.leads_to(later.chunk)), None)
        if index is None:
            return None  # it may read pages that the backlog writes
        earlier = others.pop(index)
        own = earlier.chunk.pages[later.chunk.position // PAGE_TOKENS :]
        fresh = [page for page in later.chunk.pages[later.chunk.position // PAGE_TOKENS :] if page not in own]
        if any(page in each.chunk.pages for page in fresh for each in backlog):
            return None  # a page has changed hands
        continued.append(earlier.followed_by(later))
    step = others + continued
    fits = sum(len(each.chunk.tokens) for each in step) <= batch_tokens
    return step if fits and sum(each.drafts for each in step) <= MAX_STEP_DRAFTS else None
