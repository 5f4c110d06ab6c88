"""Advances a sequence without computing: from the prefix cache, from another sequence, or by its KV shifts."""

from collections.abc import Iterable, Sequence

from warmslot.cache.hashes import PageKey, common_prefix_length
from warmslot.cache.paged.prefix_tree import PageNode
from warmslot.cache.paged.region import Region
from warmslot.cache.paged.tiers import PageCache
from warmslot.cache.shift.kv_shift import KvShift
from warmslot.cache.shift.quantised import QuantisedKvShift
from warmslot.engine.preemption import Admission
from warmslot.engine.reuse.boundaries import CheckpointBoundary
from warmslot.engine.sequence import ActiveSequence
from warmslot.kernels.paging import PAGE_TOKENS

MIN_AWAITED_TOKENS = 16
"""Fewer shared tokens, such as a template's opening, are quicker to compute twice than to wait for."""

MAX_COPIED_BYTES = 32 << 20
"""The most KV that is copied before one step, since the running streams wait for the copying."""


def link_prefix_sharers(seq: ActiveSequence, others: Iterable[ActiveSequence], found_tokens: int) -> None:
    """Sets up in-flight prefix sharing, so that only one of two sequences computes an uncached prefix of both."""
    region, last = seq.region, len(seq.region.tokens) - 1
    if seq.state.is_only_copy or not seq.request.cache_prompt:
        return
    for other in others:
        if other.request.cache_prompt and other.region.namespace == region.namespace:
            shared = common_prefix_length(region.tokens, other.region.tokens)
            if shared > found_tokens and shared >= min(found_tokens + MIN_AWAITED_TOKENS, last):
                seq.prefix_sharers[other] = other.prefix_sharers[seq] = shared
                branch = min(shared - bool(seq.scorer), last, len(other.request.prompt) - 1)
                for each in (seq, other):  # either may come to lead
                    each.state.add_boundary(CheckpointBoundary(branch, True))


def find_leader(seq: ActiveSequence, ages: dict[ActiveSequence, int]) -> ActiveSequence | None:
    """Returns a sequence that is ahead on tokens that this one needs too. `ages` lists those that will go on."""
    for other, shared in seq.prefix_sharers.items():
        target = min(seq.awaited_tokens(other, shared), other.exact_horizon)
        is_coming = other in ages and seq.position < target and other.region.length < target
        if is_coming and (other.position, -ages[other]) > (seq.position, -ages[seq]):
            return other
    return None


def adopt_pages(seq: ActiveSequence) -> None:
    """Takes the full cached pages that are on the device. That costs neither a page nor a copy."""
    region, limit = seq.region, seq.reuse_limit
    while region.length < region.sealed_tokens + PAGE_TOKENS <= limit:
        node, count = region.cache.tree.closest(region.tip, region.next_page_tokens(limit))
        if node is None or node.page is None or count < PAGE_TOKENS:
            break
        seq.sources.note(node)
        region.adopt(node)
    seq.count_reuse()


class PageCopier:
    """Fills admitted sequences' private pages within one step's allowance.

    This is where copy-on-write happens: a sequence that shares only part of a sealed page gets a private copy of it.
    """

    def __init__(self, cache: PageCache, admission: Admission, regions: Sequence[Region]) -> None:
        self._cache, self._admission, self._regions = cache, admission, regions
        self._copied_bytes = 0

    def catch_up(self, seq: ActiveSequence) -> bool:
        """Returns False if there is more to copy in a later step."""
        while self._is_behind(seq):
            if self._copied_bytes >= MAX_COPIED_BYTES:
                return False
            if seq.region.length < seq.reuse_limit:
                with self._cache.swapping():
                    self._copy_page(seq)
            elif isinstance(shift := seq.shifts[0], KvShift):
                self._apply_shift(seq, shift)
            else:
                self._apply_quantised_shift(seq, shift)
            adopt_pages(seq)
        if not seq.is_in_step:  # the pages that led to its state are gone
            seq.state.is_stranded = True
        return seq.is_in_step

    def _is_behind(self, seq: ActiveSequence) -> bool:
        region = seq.region
        if region.length < seq.reuse_limit:
            return region.sealed_tokens + self._source(seq)[1] > region.length
        if not seq.shifts or (shift := seq.shifts[0]).position != region.length:
            return False
        return isinstance(shift, KvShift) or shift.has_begun or seq.is_in_step

    def _source(self, seq: ActiveSequence) -> tuple[PageNode | Region | None, int]:
        """Returns the sealed page or the region that has the most of the sequence's next page, and how many tokens."""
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
            cache.runner.write_rows(region.pages[index], 0, cache.rows_in_ram(source, count))
        region.length = start + count
        region.seal()
        self._copied_bytes += PAGE_TOKENS * cache.token_bytes

    def _apply_shift(self, seq: ActiveSequence, shift: KvShift) -> None:
        region, token_bytes = seq.region, self._cache.token_bytes
        position, page, first_row, rows, distance = shift
        if blob := page if isinstance(page, bytes) else self._cached_rows(page, first_row + rows):
            self._admission.reserve(region, position + rows)
            region.exact_limit = min(region.exact_limit, position)
            region.write(memoryview(blob)[first_row * token_bytes : (first_row + rows) * token_bytes], distance)
            self._copied_bytes += len(blob)
        seq.shifts.popleft()

    def _apply_quantised_shift(self, seq: ActiveSequence, shift: QuantisedKvShift) -> None:
        """Applies one piece. Encoding is far slower than copying, so that uses up the step's allowance."""
        region, state, runner = seq.region, seq.state, self._cache.runner
        self._admission.reserve(region, shift.next_position)
        if not shift.has_begun:
            shift.begin(runner.read_state(state.number, shift.position))
            state.become_approximate(shift.position)
            region.exact_limit = min(region.exact_limit, shift.position)
        shift.advance(region)
        if shift.position == shift.end:
            runner.write_state(state.number, shift.end, shift.tail)
            state.become_approximate(shift.end)
            seq.shifts.popleft()
        self._copied_bytes += MAX_COPIED_BYTES

    def _cached_rows(self, key: PageKey, count: int) -> bytes | None:
        node = self._cache.tree.covering(key)
        return self._cache.rows(node, count) if node else None
