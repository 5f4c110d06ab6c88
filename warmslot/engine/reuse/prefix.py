"""Advancing a run without computing: from the cache, from another run, or by shifting its slot's old KV."""

from collections.abc import Iterable, Sequence

from warmslot.cache.hashes import PageKey
from warmslot.cache.paged.prefix_tree import PageNode
from warmslot.cache.paged.region import Region
from warmslot.cache.paged.tiers import PageCache
from warmslot.cache.prefix import common_prefix_length
from warmslot.cache.shift.kv_shift import KvShift, as_moves, common_stretches
from warmslot.cache.shift.quantised import QuantisedKvShift
from warmslot.engine.preemption import Admission
from warmslot.engine.reuse.boundaries import CheckpointBoundary
from warmslot.engine.reuse.shifting import Opening
from warmslot.engine.reuse.states import SequenceState
from warmslot.engine.sequence import ActiveSequence
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.requests import EngineRequest

MIN_AWAITED_TOKENS = 16
"""Fewer, such as a template's opening, are quicker to compute twice than to wait for."""

MAX_COPIED_BYTES = 32 << 20
"""For each step, as running streams wait for the copying."""


def may_shift(old: Region, root: bytes, request: EngineRequest) -> bool:
    return bool(request.cache_prompt and request.cache_reuse and old.root == root)


def open_region(old: Region, root: bytes, request: EngineRequest) -> Opening:
    """Makes a slot's region for a job, and gives up its old one. Shifted KV is kept only for a job that asks for it."""
    cache = old.cache
    region = Region(cache, root, request.prompt)
    wanted = region.tokens[:-1]
    if not may_shift(old, root, request):
        old.release()
        return Opening(region, [], _find(cache, root, wanted.tobytes()) if request.cache_prompt else 0)

    exact = old.cached()
    cache.touch(exact.nodes)
    found = _find(cache, root, wanted.tobytes())
    in_slot = min(old.length, common_prefix_length(old.tokens, wanted))
    usable = old.tokens[: max(old.length, exact.tokens)]

    def page_at(index: int) -> PageKey | bytes:
        is_private = len(old.sealed) <= index < len(old.pages) and old.length == len(usable)
        return old.blob(index) if is_private else exact.nodes[index].key

    stretches = common_stretches(usable, wanted, max(found, in_slot), request.cache_reuse)
    moves = [move for stretch in stretches for move in as_moves(stretch, page_at)]
    if in_slot > max(found, old.exact_limit):
        old.truncate(in_slot)
        old.tokens = region.tokens
        return Opening(old, moves, in_slot)
    old.release()
    return Opening(region, moves, max(found, min(in_slot, old.exact_limit)))


def _find(cache: PageCache, root: bytes, packed: bytes) -> int:
    nodes, tokens = cache.tree.match(root, packed)
    cache.touch(nodes)  # so that bringing the first of them back from RAM does not push the last ones out
    return tokens


def pair_twins(seq: ActiveSequence, others: Iterable[ActiveSequence], found_tokens: int) -> None:
    region = seq.region
    if seq.state and not seq.state.takes_copies:
        return
    for other in others:
        if seq.request.cache_prompt and other.request.cache_prompt and other.region.root == region.root:
            shared = common_prefix_length(region.tokens, other.region.tokens)
            is_worth_it = shared >= min(found_tokens + MIN_AWAITED_TOKENS, len(region.tokens) - 1)
            if is_worth_it and shared > found_tokens:
                seq.twins[other] = other.twins[seq] = shared
                for state in filter(None, (seq.state, other.state)):  # either may come to lead
                    state.marks.add(
                        CheckpointBoundary(min(shared, len(region.tokens) - 1, len(other.request.prompt) - 1), True)
                    )


def find_leader(seq: ActiveSequence, working: dict[ActiveSequence, int]) -> ActiveSequence | None:
    """A run that is ahead on tokens that this one needs too. `working` gives the ages of those that will go on."""
    for twin, shared in seq.twins.items():
        target = min(shared, seq.cache_limit, twin.exact_horizon)
        is_coming = twin in working and seq.position < target and twin.region.length < target
        if is_coming and (twin.position, -working[twin]) > (seq.position, -working[seq]):
            return twin
    return None


def adopt_pages(seq: ActiveSequence) -> None:
    """Takes the full pages that are on the device. That costs neither a page nor a copy."""
    region, limit = seq.region, seq.reuse_limit
    while region.length < region.sealed_tokens + PAGE_TOKENS <= limit:
        node, count = region.cache.tree.closest(region.tip, region.next_page_tokens(limit))
        if node is None or node.page is None or count < PAGE_TOKENS:
            break
        seq.sources.note(node)
        region.adopt(node)
    seq.count_reuse()


class Copier:
    """Fills seated runs' private pages, within one step's allowance."""

    def __init__(self, cache: PageCache, admission: Admission, regions: Sequence[Region]) -> None:
        self._cache, self._admission, self._regions = cache, admission, regions
        self._copied_bytes = 0

    def catch_up(self, seq: ActiveSequence) -> bool:
        """False if there is more to copy in a later step."""
        while self._is_behind(seq):
            if self._copied_bytes >= MAX_COPIED_BYTES:
                return False
            if seq.region.length < seq.reuse_limit:
                with self._cache.swapping():
                    self._copy_page(seq)
            elif isinstance(move := seq.moves[0], KvShift):
                self._move(seq, move)
            elif seq.state:
                self._splice(seq, seq.state, move)
            adopt_pages(seq)
        if seq.state and not seq.is_in_step:  # the pages that led to its state are gone
            seq.state.is_stranded = True
        return seq.is_in_step

    def _is_behind(self, seq: ActiveSequence) -> bool:
        region = seq.region
        if region.length < seq.reuse_limit:
            return region.sealed_tokens + self._source(seq)[1] > region.length
        if not seq.moves or (move := seq.moves[0]).position != region.length:
            return False
        return isinstance(move, KvShift) or move.has_begun or seq.is_in_step

    def _source(self, seq: ActiveSequence) -> tuple[PageNode | Region | None, int]:
        """Who has the most of the run's next page, and how many tokens of it."""
        tip, tokens = seq.region.tip, seq.region.next_page_tokens(seq.reuse_limit)
        sources: list[tuple[PageNode | Region | None, int]] = [self._cache.tree.closest(tip, tokens)]
        sources += [(other, other.unsealed_match(tip, tokens)) for other in self._regions]
        return max(sources, key=lambda source: source[1])

    def _copy_page(self, seq: ActiveSequence) -> None:
        region, cache = seq.region, self._cache
        index, start = len(region.sealed), region.sealed_tokens
        self._admission.reserve(region, start + 1)
        source, count = self._source(seq)  # only now, as making room may have moved it
        if source is None or start + count <= region.length:
            return
        if isinstance(source, PageNode):
            seq.sources.note(source)
        page = source.pages[index] if isinstance(source, Region) else source.page
        if page is not None:
            cache.runner.copy_page(page, region.pages[index])
        elif isinstance(source, PageNode) and source.blob:
            cache.runner.write_rows(region.pages[index], 0, memoryview(source.blob)[: count * cache.token_bytes])
        region.length = start + count
        region.seal()
        self._copied_bytes += PAGE_TOKENS * cache.token_bytes

    def _move(self, seq: ActiveSequence, move: KvShift) -> None:
        region, token_bytes = seq.region, self._cache.token_bytes
        position, page, first_row, rows, shift = move
        if blob := page if isinstance(page, bytes) else self._cached_rows(page, first_row + rows):
            self._admission.reserve(region, position + rows)
            region.exact_limit = min(region.exact_limit, position)
            region.write(memoryview(blob)[first_row * token_bytes : (first_row + rows) * token_bytes], shift)
            self._copied_bytes += len(blob)
        seq.moves.popleft()

    def _splice(self, seq: ActiveSequence, state: SequenceState, splice: QuantisedKvShift) -> None:
        """Encoding is far slower than copying, so one piece uses up the step's allowance."""
        region, runner = seq.region, self._cache.runner
        self._admission.reserve(region, splice.next_position)
        if not splice.has_begun:
            splice.begin(runner.read_state(state.number, splice.position))
            state.become_approximate(splice.position)
            region.exact_limit = min(region.exact_limit, splice.position)
        splice.advance(region)
        if splice.position == splice.end:
            runner.write_state(state.number, splice.end, splice.tail)
            state.become_approximate(splice.end)
            seq.moves.popleft()
        self._copied_bytes += MAX_COPIED_BYTES

    def _cached_rows(self, key: PageKey, count: int) -> bytes | None:
        node = self._cache.tree.covering(key)
        return self._cache.rows(node, count) if node else None
