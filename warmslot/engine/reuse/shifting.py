"""Cache reuse and context shift: the KV shifts that carry a region's KV to other positions."""

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

from warmslot.cache.checkpoints.store import Checkpoints
from warmslot.cache.hashes import PageKey
from warmslot.cache.paged.region import Region
from warmslot.cache.shift.kv_shift import KvShift, Stretch, page_shifts, verified_stretches
from warmslot.cache.shift.quantised import QuantisedKvShift, Rope, Snapshot, chained, readable_tokens, rewind_point
from warmslot.engine.reuse.states import SequenceState
from warmslot.engine.start import SequenceStart

Shifts = Sequence[KvShift | QuantisedKvShift]


class OpenedRegion(NamedTuple):
    """The region that a request begins with."""

    region: Region
    kept_tokens: int  # the start of the prompt, which the slot's last sequence had too
    found_tokens: int  # the start of the prompt, which needs no computing
    shifts: Shifts = ()
    is_state_approximate: bool = False  # the slot's own state then stands at `found_tokens`


class Shifter:
    """Plans the KV shifts of a model without state."""

    def usable_tokens(self, old: Region, state: int, state_tokens: int) -> int:
        """Returns how many of a region's tokens have KV that can be shifted."""
        return max(old.length, old.cached().tokens)

    def open_region(
        self, old: Region, new: Region, start: SequenceStart, state: int, state_tokens: int
    ) -> OpenedRegion:
        """Opens a region for a request that asks for cache reuse. The slot's state has seen `state_tokens` of `old`."""
        exact = old.cached()
        old.cache.touch(exact.nodes)
        found, in_slot = new.touch_cached_prefix(), min(old.length, start.kept_tokens, len(new.tokens) - 1)
        usable = old.tokens[: max(old.length, exact.tokens)]

        def page_at(index: int) -> PageKey | bytes:
            is_private = len(old.sealed) <= index < len(old.pages) and old.length == len(usable)
            return old.blob(index) if is_private else exact.nodes[index].key

        stretches = _stretches(start, usable, new, max(found, in_slot))
        shifts = [shift for stretch in stretches for shift in page_shifts(stretch, page_at)]
        if in_slot > max(found, old.exact_limit):
            return OpenedRegion(old.continued_as(new, in_slot), start.kept_tokens, in_slot, shifts)
        old.release()
        return OpenedRegion(new, start.kept_tokens, max(found, min(in_slot, old.exact_limit)), shifts)

    def shift_context(self, region: Region, state: SequenceState, keep: int, discard: int) -> Shifts:
        """Cuts a full region back, and returns the shifts that fill it again without the discarded tokens."""
        shifts = list(page_shifts(Stretch(keep + discard, keep, region.length - keep - discard), region.blob))
        region.seal()
        region.truncate(keep)
        return shifts


class TailShifter(Shifter):
    """Plans the KV shifts of a model whose only state is the tail of its quantised KV.

    A tail cannot be rewound exactly. It is rebuilt from the pages instead, which is as approximate as a shift.
    """

    def __init__(self, checkpoints: Checkpoints, rope: Rope) -> None:
        self._checkpoints, self._rope = checkpoints, rope
        self._kv = checkpoints.settings.kv

    def usable_tokens(self, old: Region, state: int, state_tokens: int) -> int:
        tail_position, _ = self._newest_tail(old, state, state_tokens)
        return readable_tokens(self._kv.format, super().usable_tokens(old, state, state_tokens), tail_position)

    def open_region(
        self, old: Region, new: Region, start: SequenceStart, state: int, state_tokens: int
    ) -> OpenedRegion:
        """Opens a request's region with the runs of the old one that can be shifted into place.

        With nothing to shift, an exact region stays exact, however much that leaves to compute.
        """
        cache, kv_format, exact = old.cache, self._kv.format, old.cached()
        cache.touch(exact.nodes)
        paged_tokens = max(old.length, exact.tokens)
        found = self._checkpoints.reach(old.namespace, new.tokens[:-1].tobytes()).position
        tail_position, read_tail = self._newest_tail(old, state, state_tokens)
        usable = old.tokens[: readable_tokens(kv_format, paged_tokens, tail_position)]
        shared = min(len(usable), start.kept_tokens, len(new.tokens) - 1)
        stretches = _stretches(start, usable, new, max(found, shared))

        def page_at(index: int) -> bytes:
            if index < len(old.pages) and old.length == paged_tokens:
                return old.blob(index)
            return cache.rows(exact.nodes[index], exact.nodes[index].count) or b""

        keeps_slot = shared > max(found, old.exact_limit)
        position = shared if keeps_slot and shared == state_tokens else rewind_point(kv_format, shared)
        skips_gap = any(chained(kv_format, stretches)) and position - found >= start.request.cache_reuse
        rewinds = position != state_tokens or shared != position if keeps_slot else skips_gap
        if rewinds:
            stretches.insert(0, Stretch(position, position, shared - position))
        shifts: Shifts = ()
        if stretches:
            source = Snapshot(self._kv, read_tail(), tail_position)
            shifts = self._shifts(source, stretches, page_at, paged_tokens)
            if rewinds:
                self._rewind(source, state, position, page_at, paged_tokens)
        if keeps_slot:
            new = old.continued_as(new, position)
        else:
            old.release()
        if not (keeps_slot or rewinds):
            return OpenedRegion(new, start.kept_tokens, found, shifts)
        new.exact_limit = min(new.exact_limit, position)
        return OpenedRegion(new, start.kept_tokens, position, shifts, is_state_approximate=True)

    def shift_context(self, region: Region, state: SequenceState, keep: int, discard: int) -> Shifts:
        length, start = region.length, rewind_point(self._kv.format, keep)
        source = Snapshot(self._kv, self._checkpoints.runner.read_state(state.number, length), length)
        stretches = [Stretch(start, start, keep - start), Stretch(keep + discard, keep, length - keep - discard)]
        shifts = self._shifts(source, stretches, region.blob, length)
        state.become_approximate(start)
        self._rewind(source, state.number, start, region.blob, length)
        region.seal()
        region.truncate(start)
        region.exact_limit = min(region.exact_limit, start)
        return shifts

    def _newest_tail(self, old: Region, state: int, state_tokens: int) -> tuple[int, Callable[[], bytes]]:
        """Returns the position of the newest tail that is known, and a function that reads its blob."""
        reach = self._checkpoints.reach(old.namespace, old.tokens[: old.exact_limit].tobytes())
        if state_tokens > reach.position:
            return state_tokens, lambda: self._checkpoints.runner.read_state(state, state_tokens)
        return reach.position, lambda: (reach.checkpoint and self._checkpoints.blob(reach.checkpoint)) or b""

    def _shifts(
        self, source: Snapshot, stretches: list[Stretch], page_at: Callable[[int], bytes], paged_tokens: int
    ) -> Shifts:
        shifts = []
        for chain, tokens in chained(self._kv.format, stretches):
            for first, _, count in chain:
                source.fetch(range(first, first + count), page_at, paged_tokens)
            shifts.append(QuantisedKvShift(source, chain, self._rope, tokens))
        return shifts

    def _rewind(
        self, source: Snapshot, state: int, position: int, page_at: Callable[[int], bytes], paged_tokens: int
    ) -> None:
        kept = self._kv.tail_ring.kept(position)
        for tokens in kept:
            source.fetch(tokens, page_at, paged_tokens)
        self._checkpoints.runner.write_state(state, position, b"".join(map(source.tail_rows, kept)))


def _stretches(start: SequenceStart, usable: "array[int]", new: Region, found_tokens: int) -> list[Stretch]:
    """Returns the parts of the slot's stretches that the device really has, and that the prompt still needs."""
    proposed = start.shifts.stretches if start.shifts else ()
    return list(verified_stretches(proposed, usable, new.tokens[:-1], found_tokens, start.request.cache_reuse))
