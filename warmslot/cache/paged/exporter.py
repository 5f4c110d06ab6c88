"""What one replica's cache hands to another. Nothing is pinned between calls, so a borrower may die at any point."""

from collections.abc import Callable, Iterable
from itertools import takewhile

from warmslot.cache.checkpoints.store import Checkpoints
from warmslot.cache.hashes import TOKEN_BYTES, Identity
from warmslot.cache.paged.region import Region
from warmslot.cache.paged.tiers import PageCache
from warmslot.kernels.paging import PAGE_TOKENS


class KvExporter:
    def __init__(
        self, cache: PageCache, identity: Identity, checkpoints: Checkpoints | None, regions: Callable[[], list[Region]]
    ) -> None:
        self._cache, self._identity, self._checkpoints, self._regions = cache, identity, checkpoints, regions

    def reach(self, tenant: bytes, packed: bytes) -> tuple[int, int]:
        """How many of the tokens are cached, and from how many a borrower can resume."""
        root = self._identity.root(tenant)
        if self._checkpoints:
            reach = self._checkpoints.reach(root, packed)
            return reach.tokens, reach.position
        tokens = self._cache.tree.match(root, packed).tokens
        return tokens, tokens - tokens % PAGE_TOKENS

    def pages(self, names: Iterable[bytes]) -> list[bytes]:
        """Stops at a page that is gone."""
        nodes = map(self._cache.tree.named, names)
        return list(takewhile(len, ((node and self._cache.rows(node, PAGE_TOKENS)) or b"" for node in nodes)))

    def checkpoint(self, tenant: bytes, packed: bytes) -> list[bytes]:
        """That after just these tokens: the KV since its last full page, and its state. Nothing if either is gone."""
        assert self._checkpoints
        found = self._checkpoints.reach(self._identity.root(tenant), packed).checkpoint
        if not found or found.position != len(packed) // TOKEN_BYTES:
            return []
        index, count = divmod(found.position, PAGE_TOKENS)
        rows = self._first_rows(found.place.key.parent, found.place.tokens, index) if count else b""
        blob = None if rows is None else self._checkpoints.blob(found)
        return [rows or b"", blob] if blob else []

    def _first_rows(self, parent: bytes, tokens: bytes, index: int) -> bytes | None:
        count = len(tokens) // TOKEN_BYTES
        node, shared = self._cache.tree.closest(parent, tokens)
        if node and shared == count:
            return self._cache.rows(node, count)
        writer = next((region for region in self._regions() if region.unsealed_match(parent, tokens) == count), None)
        return self._cache.runner.read_rows(writer.pages[index], count) if writer else None
