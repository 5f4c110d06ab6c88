"""Cache reuse and context shift for a model whose only state is the tail of its quantised KV."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from warmslot.cache.checkpoints.store import Checkpoints
from warmslot.cache.paged.region import Region
from warmslot.cache.prefix import common_prefix_length
from warmslot.cache.shift.kv_shift import KvShift, Stretch, common_stretches
from warmslot.cache.shift.quantised import QuantisedKvShift, Rope, Snapshot, readable_tokens, rewind_point, spliced
from warmslot.engine.reuse.states import SequenceState
from warmslot.requests import EngineRequest


class Opening(NamedTuple):
    region: Region
    moves: Sequence[KvShift | QuantisedKvShift]
    found_tokens: int
    is_state_approximate: bool = False  # the slot's own then stands at `found_tokens`


class Shifter:
    """A tail cannot be rewound exactly. It is rebuilt from the pages instead, which is as approximate as a shift."""

    def __init__(self, checkpoints: Checkpoints, rope: Rope) -> None:
        self._checkpoints, self._rope = checkpoints, rope
        self._runner, self._kv = checkpoints.runner, checkpoints.settings.kv

    def open_region(self, old: Region, request: EngineRequest, state: int, state_tokens: int) -> Opening:
        """For a job of the same tenant that asks for cache reuse. The slot's state has seen so many of the old tokens.

        With nothing to shift, an exact region stays exact, however much that leaves to compute.
        """
        cache, kv_format = old.cache, self._kv.format
        region, exact = Region(cache, old.root, request.prompt), old.cached()
        cache.touch(exact.nodes)
        wanted, paged_tokens = region.tokens[:-1], max(old.length, exact.tokens)
        found = self._checkpoints.reach(old.root, wanted.tobytes()).position
        tail_position, read_tail = self._tail_of(old, state, state_tokens)
        usable = old.tokens[: readable_tokens(kv_format, paged_tokens, tail_position)]
        shared = common_prefix_length(usable, wanted)
        stretches = list(common_stretches(usable, wanted, max(found, shared), request.cache_reuse))

        def page_at(index: int) -> bytes:
            if index < len(old.pages) and old.length == paged_tokens:
                return old.blob(index)
            return cache.rows(exact.nodes[index], exact.nodes[index].count) or b""

        keeps_slot = shared > max(found, old.exact_limit)
        start = shared if keeps_slot and shared == state_tokens else rewind_point(kv_format, shared)
        skips_gap = any(spliced(kv_format, stretches)) and start - found >= request.cache_reuse
        rewinds = start != state_tokens or shared != start if keeps_slot else skips_gap
        if rewinds:
            stretches.insert(0, Stretch(start, start, shared - start))
        moves: list[QuantisedKvShift] = []
        if rewinds or stretches:
            source = Snapshot(self._kv, read_tail(), tail_position)
            moves = self._splices(source, stretches, page_at, paged_tokens)
            if rewinds:
                self._rewind(source, state, start, page_at, paged_tokens)
        if keeps_slot:
            old.truncate(start)
            old.tokens, region = region.tokens, old
        else:
            old.release()
        if not (keeps_slot or rewinds):
            return Opening(region, moves, found)
        region.exact_limit = min(region.exact_limit, start)
        return Opening(region, moves, start, is_state_approximate=True)

    def drop(self, region: Region, state: SequenceState, keep: int, discard: int) -> list[QuantisedKvShift]:
        """A context shift. It cuts the region back, and answers with what fills it again."""
        length, start = region.length, rewind_point(self._kv.format, keep)
        source = Snapshot(self._kv, self._runner.read_state(state.number, length), length)
        stretches = [Stretch(start, start, keep - start), Stretch(keep + discard, keep, length - keep - discard)]
        moves = self._splices(source, stretches, region.blob, length)
        state.become_approximate(start)
        self._rewind(source, state.number, start, region.blob, length)
        region.seal()
        region.truncate(start)
        region.exact_limit = min(region.exact_limit, start)
        return moves

    def _tail_of(self, old: Region, state: int, state_tokens: int) -> tuple[int, Callable[[], bytes]]:
        """The newest that is known: its position, and what reads its blob."""
        reach = self._checkpoints.reach(old.root, old.tokens[: old.exact_limit].tobytes())
        if state_tokens > reach.position:
            return state_tokens, lambda: self._runner.read_state(state, state_tokens)
        return reach.position, lambda: (reach.checkpoint and self._checkpoints.blob(reach.checkpoint)) or b""

    def _splices(
        self, source: Snapshot, stretches: list[Stretch], page_at: Callable[[int], bytes], paged_tokens: int
    ) -> list[QuantisedKvShift]:
        splices = []
        for chain, tokens in spliced(self._kv.format, stretches):
            for first, _, count in chain:
                source.fetch(range(first, first + count), page_at, paged_tokens)
            splices.append(QuantisedKvShift(source, chain, self._rope, tokens))
        return splices

    def _rewind(
        self, source: Snapshot, state: int, position: int, page_at: Callable[[int], bytes], paged_tokens: int
    ) -> None:
        kept = self._kv.tail_ring.kept(position)
        for tokens in kept:
            source.fetch(tokens, page_at, paged_tokens)
        self._runner.write_state(state, position, b"".join(map(source.tail_rows, kept)))
