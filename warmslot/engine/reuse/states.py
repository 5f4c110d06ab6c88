"""The state of one run on a model that has any: where it resumes from, and the copies that it leaves behind."""

import logging
import sys
from collections import deque
from typing import NamedTuple

from warmslot.cache.checkpoints.keys import TRAIL_STEP_TOKENS, CheckpointKey
from warmslot.cache.checkpoints.store import Checkpoint, Checkpoints
from warmslot.cache.hashes import page_key
from warmslot.cache.paged.region import Region
from warmslot.engine.reuse.boundaries import MIN_GAP_TOKENS, CheckpointBoundaries, CheckpointBoundary
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.requests import EngineRequest

log = logging.getLogger("warmslot.engine")

TRAIL_COPIES = 4
"""They span a reply's lead over its reader, and one more step for the tokens that its client has not seen."""

UNKNOWN = -1


class _Copy(NamedTuple):
    position: int
    state: int
    is_lasting: bool
    is_branch: bool


class SequenceState:
    """A run computes only while its region and its state stand at the same token.

    The state is loaded first, and the region then follows through the cache. If it cannot, the run is stranded, and
    goes back to the last checkpoint that it can reach. Its newest copies are its trail, which stays on the device.
    """

    def __init__(
        self, checkpoints: Checkpoints, request: EngineRequest, region: Region, number: int, found: CheckpointKey | None
    ) -> None:
        """`found` is where the slot's last run left the state."""
        self.number = number
        self.position = 0  # how many tokens it has seen, with those in flight
        self.is_stranded = True
        self.marks = CheckpointBoundaries(request, checkpoints.settings.step_tokens)
        self.takes_copies = bool(checkpoints.settings.per_sequence and not request.pooling)
        self.rollback_limit = sys.maxsize  # a stop string may have begun after it
        self.final_place: CheckpointKey | None = None
        self.recompute_reason = ""
        self._checkpoints = checkpoints
        self._request = request
        self._region = region
        self._parents = [region.root]
        self._seen_clock = 0
        self._has_computed = False
        self._last_lasting = self._last_copy = 0
        self._spare: int | None = None
        self._due: CheckpointBoundary | None = None
        self._in_flight: deque[_Copy] = deque()
        self._trail: deque[Checkpoint] = deque()
        self._kept: list[Checkpoint] = []
        if found and found.position < len(request.prompt) and self._place(found.position) == found:
            self.position = found.position

    @property
    def tokens_to_mark(self) -> int:
        """A copy can be taken only between steps."""
        mark = self._next_mark()
        return mark.position - self.position if mark else sys.maxsize

    def resume(self, limit: int) -> None:
        """Moves to the furthest position up to `limit` that needs no computing. Nothing may be in flight."""
        checkpoints, region = self._checkpoints, self._region
        if not self.is_stranded and self._seen_clock == checkpoints.clock:
            return
        reach = checkpoints.reach(region.root, region.tokens[:limit].tobytes())
        if not self._has_computed:
            self.marks.branch = reach.tokens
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
                if not self._has_computed and self.marks.is_final(self.position):
                    self._keep(checkpoint)
        self.is_stranded, self._seen_clock = False, checkpoints.clock

    def prepare(self, length: int, may_wait: bool = True) -> bool:
        """For a step that computes this many. False if it has to wait, as no state for its copy can be freed now."""
        self._due = self._copy_at(self.position + length)
        if self._due and self._spare is None:
            if len(self._in_flight) >= TRAIL_COPIES:  # with more stages than that
                return False
            while len(self._trail) + len(self._in_flight) >= TRAIL_COPIES:
                self._shorten_trail()
            if may_wait and not self._checkpoints.can_take_state:
                return False
            self._spare = self._checkpoints.take_state()
        return True

    def copy_if_due(self, length: int) -> None:
        """Once the step that was prepared has been submitted."""
        start, mark = self.position, self._due and self._next_mark()
        if not self._has_computed:
            self._has_computed = True
            self._explain()
        self.position = end = start + length
        if self._due and self._spare is not None:
            is_marked = mark is not None and mark.position == end
            is_in_reply = end >= len(self._request.prompt)
            is_lasting = is_marked or (is_in_reply and self.marks.passes_interval(self._last_lasting, end))
            self._checkpoints.runner.copy_state(self.number, self._spare, end)
            self._in_flight.append(_Copy(end, self._spare, is_lasting, self._due.is_branch))
            self._spare, self._last_copy = None, end
            if is_lasting:
                self._last_lasting = end

    def accept_draft(self) -> None:
        """One more token of the step just collected. Its copy can be taken only now, before the state's next step."""
        self.prepare(1, may_wait=False)
        self.copy_if_due(1)

    def commit(self) -> None:
        """The region has grown by a step."""
        while self._in_flight and self._in_flight[0].position <= self._region.length:
            position, state, is_lasting, is_branch = self._in_flight.popleft()
            self._trail.append(checkpoint := self._checkpoints.add(self._place(position), state))
            checkpoint.holders += 1
            checkpoint.is_branch |= is_branch
            if is_lasting:
                self._keep(checkpoint)

    def become_approximate(self, position: int) -> None:
        """It is about to be overwritten with a shifted tail that stands there. No copy of that is ever taken."""
        self.close(self.position, self.position)
        self.position, self.is_stranded, self.final_place = position, False, None

    def lose_steps(self) -> None:
        """Those in flight will not be committed, but may have advanced the state."""
        self.position, self.is_stranded = UNKNOWN, True
        while self._in_flight:
            self._checkpoints.give_back(self._in_flight.popleft().state)

    def close(self, kept_tokens: int, wanted_tokens: int) -> None:
        """The next request is likely to share `wanted_tokens` to `kept_tokens`, and must compute its last token."""
        checkpoints, trail = self._checkpoints, list(self._trail)
        if self._spare is not None:
            checkpoints.give_back(self._spare)
        first = max((each.position for each in trail if each.position <= wanted_tokens), default=0)
        for checkpoint in trail:
            if first <= checkpoint.position <= max(wanted_tokens, kept_tokens - 1):
                self._keep(checkpoint)
        for checkpoint in trail:
            checkpoints.let_go(checkpoint, stays=checkpoint.position <= kept_tokens)
        if 0 < self.position <= kept_tokens and not self._region.is_approximate:
            if not checkpoints.settings.per_sequence:
                self.final_place = self._place(self.position)
            elif self.takes_copies and self._has_computed:
                self._leave_own(is_lasting=self.position <= wanted_tokens)
        for checkpoint in self._kept:
            checkpoint.reapers -= 1
        checkpoints.note_change()
        self.takes_copies, self._spare, self._trail, self._kept = False, None, deque(), []

    def _shorten_trail(self) -> None:
        """By its oldest copy, unless that is the last before what may become a stop string."""
        trail = self._trail
        index = int(len(trail) > 1 and trail[0].position <= self.rollback_limit < trail[1].position)
        self._checkpoints.let_go(trail[index])
        del trail[index]

    def _leave_own(self, is_lasting: bool) -> None:
        checkpoints, place = self._checkpoints, self._place(self.position)
        if (checkpoint := checkpoints.at(place)) is None:
            if (state := checkpoints.take_state()) is None:
                return
            checkpoints.runner.copy_state(self.number, state, self.position)
            checkpoint = checkpoints.add(place, state)
        if is_lasting:
            self._keep(checkpoint)

    def _next_mark(self) -> CheckpointBoundary | None:
        return self.marks.next(self._last_lasting, self.position) if self.takes_copies else None

    def _copy_at(self, end: int) -> CheckpointBoundary | None:
        if (mark := self._next_mark()) and mark.position == end:
            return mark
        # With two steps in flight, a cancellation finds the state ahead of the KV that is kept.
        leaves_trail = end >= len(self._request.prompt) or self._checkpoints.runner.steps_in_flight > 1
        return (
            CheckpointBoundary(end)
            if self.takes_copies and leaves_trail and end >= self._last_copy + TRAIL_STEP_TOKENS
            else None
        )

    def _keep(self, checkpoint: Checkpoint) -> None:
        checkpoints, packed = self._checkpoints, self._region.tokens.tobytes()
        checkpoints.make_lasting(checkpoint)
        checkpoint.ends_prompt |= self.marks.is_final(checkpoint.position) and checkpoint.position < len(
            self._request.prompt
        )
        checkpoint.reapers += 1
        self._kept.append(checkpoint)
        checkpoints.thin(checkpoints.along(self._parents_of(checkpoint.position), packed))

    def _place(self, position: int) -> CheckpointKey:
        tokens = self._region.tokens[position - position % PAGE_TOKENS : position]
        return CheckpointKey.after(self._parents_of(position)[position // PAGE_TOKENS], tokens.tobytes(), position)

    def _parents_of(self, position: int) -> list[bytes]:
        """At least up to there. The region names only the pages that it has sealed."""
        parents, tokens = self._parents, self._region.tokens
        for start in range((len(parents) - 1) * PAGE_TOKENS, position - PAGE_TOKENS + 1, PAGE_TOKENS):
            parents.append(page_key(parents[-1], tokens[start : start + PAGE_TOKENS].tobytes()).hash)
        return parents

    def _explain(self) -> None:
        cached_tokens = self.marks.branch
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
