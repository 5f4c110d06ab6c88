"""Where in its prompt a request takes lasting checkpoints. Slot actors import this, so it stays light."""

from bisect import bisect_right, insort
from collections.abc import Iterator
from typing import NamedTuple

from warmslot.cache.checkpoints.keys import TRAIL_STEP_TOKENS
from warmslot.cache.hashes import TOKEN_BYTES, HashedTokens, pack
from warmslot.requests import EngineRequest

MIN_GAP_TOKENS = 16
"""A checkpoint ends a step and takes room, which fewer tokens since the last one are not worth."""


class CheckpointBoundary(NamedTuple):
    position: int
    is_branch: bool = False  # other sequences are likely to start from it


class CheckpointPlan(NamedTuple):
    """The checkpoint boundaries that follow from a prompt alone."""

    final: int = 0  # the position of the prompt's last checkpoint
    boundaries: tuple[CheckpointBoundary, ...] = ()  # in order


def plan_checkpoints(request: EngineRequest, prompt: HashedTokens) -> CheckpointPlan:
    ends = sorted(end for token in request.turn_ends for end in _positions_after(token, prompt.packed[:-TOKEN_BYTES]))
    # A template may write the reply's opening otherwise in the next turn, so the last message's end serves better.
    final = ends[-1] if ends and ends[-1] >= len(prompt) - TRAIL_STEP_TOKENS else len(prompt) - 1
    # Harmony's system prompt is two messages.
    branches = [*ends[:2], request.anchor_tokens, *(image.start for image in request.images[:1])]
    # A message's end stands in for a branch that follows too closely to get a checkpoint of its own.
    turns = [
        CheckpointBoundary(end, any(0 <= at - end < MIN_GAP_TOKENS for at in branches))
        for end in _spaced(ends, len(prompt))
    ]
    return CheckpointPlan(final, tuple(sorted([*turns, *(CheckpointBoundary(at, True) for at in branches)])))


class CheckpointBoundaries:
    """A slot's plan, with the intervals and the branches that only the device can know."""

    def __init__(self, plan: CheckpointPlan, prompt_tokens: int, step_tokens: int) -> None:
        self._final, self._planned = plan.final, list(plan.boundaries)
        self._prompt_tokens, self._step_tokens = prompt_tokens, step_tokens
        self.branch = 0  # where the prompt was last seen to leave the cached tokens

    def is_final(self, position: int) -> bool:
        """Tells whether a position is near enough to the prompt's end to regenerate the reply from."""
        return position >= self._prompt_tokens - TRAIL_STEP_TOKENS

    def add(self, boundary: CheckpointBoundary) -> None:
        insort(self._planned, boundary)

    def passes_interval(self, last: int, position: int) -> bool:
        return self._step_tokens > 0 and position // self._step_tokens > last // self._step_tokens

    def next(self, last: int, position: int) -> CheckpointBoundary | None:
        """Returns the first boundary past `position`, given that the last checkpoint is at `last`."""
        if self.is_final(last) or position >= self._final:
            return None
        after = max(position, last + MIN_GAP_TOKENS - 1)
        index = bisect_right(self._planned, CheckpointBoundary(after, True))
        ahead = self._planned[index : index + 3]
        ahead += CheckpointBoundary(self._final), CheckpointBoundary(self.branch, True)
        if (step := self._step_tokens) > 0:
            ahead.append(CheckpointBoundary((max(position, last + min(step, MIN_GAP_TOKENS) - 1) // step + 1) * step))
        due = [each for each in ahead if each.position > (after if each.is_branch else position)]
        return min(due, key=lambda each: (each.position, not each.is_branch))


def _positions_after(token: int, packed: bytes) -> Iterator[int]:
    pattern, found = pack([token]), -1
    while (found := packed.find(pattern, found + 1)) >= 0:
        if not found % TOKEN_BYTES:
            yield found // TOKEN_BYTES + 1


def _spaced(ends: list[int], prompt_tokens: int) -> list[int]:
    """Picks the last three message ends, and then one each time the distance from the prompt's end has doubled."""
    chosen: list[int] = []
    for end in reversed(ends):
        if len(chosen) < 3 or prompt_tokens - end >= 2 * (prompt_tokens - chosen[-1]):
            chosen.append(end)
    return chosen
