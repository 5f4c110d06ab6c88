"""A sequence's state, on a model that has any: where it resumes from, and the copies that it leaves behind."""

import logging
import sys
from collections import deque
from typing import NamedTuple

from warmslot.cache.checkpoints.keys import TRAIL_STEP_TOKENS, CheckpointKey
from warmslot.cache.checkpoints.store import Checkpoint, Checkpoints
from warmslot.cache.paged.region import Region
from warmslot.engine.reuse.boundaries import MIN_GAP_TOKENS, CheckpointBoundaries, CheckpointBoundary
from warmslot.engine.start import SequenceStart
from warmslot.kernels.paging import PAGE_TOKENS

log = logging.getLogger("warmslot.engine")

TRAIL_COPIES = 4
"""This many copies span a reply's lead over its reader, and one step more for tokens that its client has not seen."""

UNKNOWN = -1


class _Copy(NamedTuple):
    position: int
    state: int
    is_lasting: bool
    is_branch: bool


class SequenceState:
    """What the step loop asks of a state. This class serves a model without one, which resumes at any token."""

    exists = False
    position = 0  # how many tokens it has seen, with those in flight
    is_stranded = False  # it must go back to a checkpoint that its region can reach
    takes_copies = False
    rollback_limit = sys.maxsize  # a stop string may have begun after this position
    final_key: CheckpointKey | None = None  # where it stands once closed, if no checkpoint was taken there
    recompute_reason = ""

    def __init__(self, number: int) -> None:
        self.number = number  # among the runner's states; without any, it still tells the running sequences apart

    @property
    def is_only_copy(self) -> bool:
        return self.exists and not self.takes_copies

    def stands_at(self, position: int) -> bool:
        return True

    def tokens_to_boundary(self) -> int:
        """Returns how far the next chunk may go, since a copy can be taken only between steps."""
        return sys.maxsize

    def add_boundary(self, boundary: CheckpointBoundary) -> None: ...

    def resume(self, limit: int) -> None:
        """Moves to the furthest position up to `limit` that needs no computing. Nothing may be in flight."""

    def prepare(self, length: int, may_wait: bool = True) -> bool:
        """Gets ready for a chunk of that length. Returns False if it must wait, as no state is free for its copy."""
        return True

    def copy_if_due(self, length: int) -> None:
        """Advances by the chunk that was prepared, once its step has been submitted."""

    def commit(self) -> None:
        """Turns the copies that the region has caught up with into checkpoints."""

    def become_approximate(self, position: int) -> None:
        """Expects to be overwritten with a shifted tail that stands at `position`. No copy of that is ever taken."""

    def lose_steps(self) -> None:
        """Notes that the steps in flight will not be committed, but may have advanced the state."""

    def close(self, kept_tokens: int, wanted_tokens: int) -> None:
        """Leaves checkpoints for a next request that shares `wanted_tokens` to `kept_tokens` and computes its last."""


class CheckpointedState(SequenceState):
    """A sequence computes only while its region and its state stand at the same token.

    The state is loaded first, and the region then follows through the cache. If it cannot, the state is stranded, and
    goes back to the last checkpoint that the region can reach. Its newest copies, its trail, stay on the device.
    """

    exists = True

    def __init__(
        self, checkpoints: Checkpoints, start: SequenceStart, region: Region, number: int, left_at: CheckpointKey | None
    ) -> None:
        """`left_at` is where the slot's last sequence left the state."""
        super().__init__(number)
        self.is_stranded = True
        self.takes_copies = bool(checkpoints.settings.per_sequence and not start.request.pooling)
        self._checkpoints, self._region, self._prompt_tokens = checkpoints, region, len(start.prompt)
        self._boundaries = CheckpointBoundaries(start.checkpoints, len(start.prompt), checkpoints.settings.step_tokens)
        self._seen_clock = 0
        self._has_computed = False
        self._last_lasting = self._last_copy = 0
        self._spare: int | None = None
        self._due: CheckpointBoundary | None = None
        self._in_flight: deque[_Copy] = deque()
        self._trail: deque[Checkpoint] = deque()
        self._kept: list[Checkpoint] = []
        if left_at and left_at.position < self._prompt_tokens and self._key_at(left_at.position) == left_at:
            self.position = left_at.position

    def stands_at(self, position: int) -> bool:
        return not self.is_stranded and self.position == position

    def tokens_to_boundary(self) -> int:
        boundary = self._next_boundary()
        return boundary.position - self.position if boundary else sys.maxsize

    def add_boundary(self, boundary: CheckpointBoundary) -> None:
        self._boundaries.add(boundary)

    def resume(self, limit: int) -> None:
        checkpoints, region = self._checkpoints, self._region
        if not self.is_stranded and self._seen_clock == checkpoints.clock:
            return
        reach = checkpoints.reach(region.namespace, region.tokens[:limit].tobytes())
        if not self._has_computed:
            self._boundaries.branch = reach.tokens
        is_lost = self.is_stranded and not 0 <= self.position <= max(reach.tokens, region.length)
        if is_lost or reach.position > self.position:
            if (checkpoint := reach.checkpoint) and checkpoint.state is None and not checkpoints.can_move:
                self.is_stranded = True
                return
            self.position = self._last_lasting = self._last_copy = reach.position
            if region.length > self.position:
                region.truncate(self.position)
                checkpoints.note_change()
            if checkpoint:
                checkpoints.restore(checkpoint, self.number)
                if not self._has_computed and self._boundaries.is_final(self.position):
                    self._keep(checkpoint)
        self.is_stranded, self._seen_clock = False, checkpoints.clock

    def prepare(self, length: int, may_wait: bool = True) -> bool:
        self._due = self._copy_at(self.position + length)
        if self._due and self._spare is None:
            most = min(TRAIL_COPIES, self._checkpoints.copies_per_slot)
            if len(self._in_flight) >= most:  # with more pipeline stages than copies
                return False
            while len(self._trail) + len(self._in_flight) >= most:
                self._shorten_trail()
            if may_wait and not self._checkpoints.can_take_state:
                return False
            self._spare = self._checkpoints.take_state()
        return True

    def copy_if_due(self, length: int) -> None:
        start, boundary = self.position, self._due and self._next_boundary()
        if not self._has_computed:
            self._has_computed = True
            self._explain()
        self.position = end = start + length
        if self._due and self._spare is not None:
            is_at_boundary = boundary is not None and boundary.position <= end
            is_in_reply = end >= self._prompt_tokens
            is_lasting = is_at_boundary or (is_in_reply and self._boundaries.passes_interval(self._last_lasting, end))
            self._checkpoints.runner.copy_state(self.number, self._spare, end)
            self._in_flight.append(_Copy(end, self._spare, is_lasting, self._due.is_branch))
            self._spare, self._last_copy = None, end
            if is_lasting:
                self._last_lasting = end

    def commit(self) -> None:
        while self._in_flight and self._in_flight[0].position <= self._region.length:
            position, state, is_lasting, is_branch = self._in_flight.popleft()
            self._trail.append(checkpoint := self._checkpoints.add(self._key_at(position), state))
            checkpoint.holders += 1
            checkpoint.is_branch |= is_branch
            if is_lasting:
                self._keep(checkpoint)

    def become_approximate(self, position: int) -> None:
        self.close(self.position, self.position)
        self.position, self.is_stranded, self.final_key = position, False, None

    def lose_steps(self) -> None:
        self.position, self.is_stranded = UNKNOWN, True
        while self._in_flight:
            self._checkpoints.give_back(self._in_flight.popleft().state)

    def close(self, kept_tokens: int, wanted_tokens: int) -> None:
        checkpoints, trail = self._checkpoints, list(self._trail)
        if self._spare is not None:
            checkpoints.give_back(self._spare)
        first = max((each.position for each in trail if each.position <= wanted_tokens), default=0)
        for checkpoint in trail:
            if first <= checkpoint.position <= max(wanted_tokens, kept_tokens - 1):
                self._keep(checkpoint)
        for checkpoint in trail:
            checkpoints.release_hold(checkpoint, stays=checkpoint.position <= kept_tokens)
        if 0 < self.position <= kept_tokens and not self._region.is_approximate:
            if not checkpoints.settings.per_sequence:
                self.final_key = self._key_at(self.position)
            elif self.takes_copies and self._has_computed:
                self._leave_own(is_lasting=self.position <= wanted_tokens)
        for checkpoint in self._kept:
            checkpoint.pins -= 1
        checkpoints.note_change()
        self.takes_copies, self._spare, self._trail, self._kept = False, None, deque(), []

    def _shorten_trail(self) -> None:
        """Drops the trail's oldest copy, unless that is the last before what may become a stop string."""
        trail = self._trail
        index = int(len(trail) > 1 and trail[0].position <= self.rollback_limit < trail[1].position)
        self._checkpoints.release_hold(trail[index])
        del trail[index]

    def _leave_own(self, is_lasting: bool) -> None:
        checkpoints, key = self._checkpoints, self._key_at(self.position)
        if (checkpoint := checkpoints.at(key)) is None:
            if (state := checkpoints.take_state()) is None:
                return
            checkpoints.runner.copy_state(self.number, state, self.position)
            checkpoint = checkpoints.add(key, state)
        if is_lasting:
            self._keep(checkpoint)

    def _next_boundary(self) -> CheckpointBoundary | None:
        return self._boundaries.next(self._last_lasting, self.position) if self.takes_copies else None

    def _copy_at(self, end: int) -> CheckpointBoundary | None:
        """A boundary inside a two-way image gets its copy at the image's end, since no chunk can end at it."""
        if (boundary := self._next_boundary()) and boundary.position <= end:
            return boundary
        # With two steps in flight, a cancellation finds the state ahead of the KV that is kept.
        leaves_trail = end >= self._prompt_tokens or self._checkpoints.runner.steps_in_flight > 1
        is_due = self.takes_copies and leaves_trail and end >= self._last_copy + TRAIL_STEP_TOKENS
        return CheckpointBoundary(end) if is_due else None

    def _keep(self, checkpoint: Checkpoint) -> None:
        checkpoints, region, position = self._checkpoints, self._region, checkpoint.position
        checkpoints.make_lasting(checkpoint)
        checkpoint.ends_prompt |= self._boundaries.is_final(position) and position < self._prompt_tokens
        checkpoint.pins += 1
        self._kept.append(checkpoint)
        checkpoints.thin(checkpoints.along(region.parents(position), region.tokens.tobytes()))

    def _key_at(self, position: int) -> CheckpointKey:
        tokens = self._region.tokens[position - position % PAGE_TOKENS : position]
        return CheckpointKey.after(self._region.parents(position)[position // PAGE_TOKENS], tokens.tobytes(), position)

    def _explain(self) -> None:
        cached_tokens = self._boundaries.branch
        if cached_tokens - self.position < MIN_GAP_TOKENS:
            return
        if not self._checkpoints.settings.per_sequence:
            cause = "checkpoints are turned off"
        elif self.position:
            cause = f"the last checkpoint among them is at token {self.position}"
        else:
            cause = "no checkpoint lies among them"
        self.recompute_reason = f"{cached_tokens} tokens are cached, but {cause}"
        level = logging.DEBUG if self.position else logging.INFO
        log.log(level, "a prompt is computed from token %d: %s", self.position, self.recompute_reason)
