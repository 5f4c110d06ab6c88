"""Where in its prompt a request takes lasting checkpoints."""

from bisect import bisect_right, insort
from typing import NamedTuple

import numpy as np

from warmslot.cache.checkpoints.keys import TRAIL_STEP_TOKENS
from warmslot.requests import EngineRequest

MIN_GAP_TOKENS = 16
"""A checkpoint ends a step and takes room, which fewer tokens since the last one are not worth."""


class CheckpointBoundary(NamedTuple):
    position: int
    is_branch: bool = False  # other sequences are likely to start from it


class CheckpointBoundaries:
    def __init__(self, request: EngineRequest, step_tokens: int) -> None:
        self._step_tokens = step_tokens
        self._prompt_tokens = len(request.prompt)
        ends = (
            (np.flatnonzero(np.isin(request.prompt[:-1], list(request.turn_ends))) + 1).tolist()
            if request.turn_ends
            else []
        )
        # A template may write the reply's opening otherwise in the next turn, so the last message's end serves better.
        self._final = ends[-1] if ends and self.is_final(ends[-1]) else self._prompt_tokens - 1
        # Harmony's system prompt is two messages.
        branches = [*ends[:2], request.anchor_tokens, *(image.start for image in request.images[:1])]
        # A message's end stands in for a branch that follows too closely to get a checkpoint of its own.
        turns = [
            CheckpointBoundary(end, any(0 <= at - end < MIN_GAP_TOKENS for at in branches))
            for end in _spaced(ends, len(request.prompt))
        ]
        self._marks = sorted([*turns, *(CheckpointBoundary(at, True) for at in branches)])
        self.branch = 0  # where the prompt was last seen to leave the cached tokens

    def is_final(self, position: int) -> bool:
        """Whether it is near enough to the prompt's end for a regenerated reply."""
        return position >= self._prompt_tokens - TRAIL_STEP_TOKENS

    def add(self, mark: CheckpointBoundary) -> None:
        insort(self._marks, mark)

    def passes_interval(self, last: int, position: int) -> bool:
        return self._step_tokens > 0 and position // self._step_tokens > last // self._step_tokens

    def next(self, last: int, position: int) -> CheckpointBoundary | None:
        """The first past `position`, given the last checkpoint's."""
        if self.is_final(last) or position >= self._final:
            return None
        after = max(position, last + MIN_GAP_TOKENS - 1)
        index = bisect_right(self._marks, CheckpointBoundary(after, True))
        marks = [
            CheckpointBoundary(self._final),
            CheckpointBoundary(self.branch, True),
            *self._marks[index : index + 3],
        ]
        if (step := self._step_tokens) > 0:
            marks.append(CheckpointBoundary((max(position, last + min(step, MIN_GAP_TOKENS) - 1) // step + 1) * step))
        due = [mark for mark in marks if mark.position > after or (not mark.is_branch and mark.position > position)]
        return min(due, key=lambda mark: (mark.position, not mark.is_branch))


def _spaced(ends: list[int], prompt_tokens: int) -> list[int]:
    """The last three, and then one each time the distance from the prompt's end has doubled."""
    chosen: list[int] = []
    for end in reversed(ends):
        if len(chosen) < 3 or prompt_tokens - end >= 2 * (prompt_tokens - chosen[-1]):
            chosen.append(end)
    return chosen
