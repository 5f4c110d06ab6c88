"""A device's cached pages and checkpoints taken together, as a slot that restores a prompt sees them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from warmslot.cache.blobs import are_rows_finite, is_state_finite
from warmslot.cache.checkpoints.keys import CheckpointKey
from warmslot.cache.checkpoints.store import Checkpoints
from warmslot.cache.hashes import TOKEN_BYTES, HashedTokens, PageKey, page_key
from warmslot.cache.messages import Origin
from warmslot.cache.paged.region import Region, give_up_idle_page
from warmslot.cache.paged.tiers import PageCache
from warmslot.kernels.interface import KvBlob
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.paging import PAGE_TOKENS, pages_for


@dataclass
class PrefixCache:
    """Finds prefixes, loads KV from outside, and exports KV to other replicas.

    An export pins nothing between calls, so the slot that reads it may die at any point.
    """

    pages: PageCache
    checkpoints: Checkpoints | None
    kv: KvShape
    regions: Callable[[], list[Region]]
    idle_regions: Sequence[Region]  # least recently used first

    def reach(self, namespace: bytes, packed: bytes) -> tuple[int, int]:
        """Returns how many of the tokens have cached KV, and from how many a sequence can resume."""
        if self.checkpoints:
            reach = self.checkpoints.reach(namespace, packed)
            return reach.tokens, reach.position
        tokens = self.pages.tree.match(namespace, packed).tokens
        return tokens, tokens

    def find(self, prompt: HashedTokens) -> int:
        """Returns how many of a prompt's tokens need no computing. A checkpoint counts only before its last token."""
        return self.reach(prompt.namespace, prompt.packed[:-TOKEN_BYTES] if self.checkpoints else prompt.packed)[1]

    def first_page_to_load(self, prompt: HashedTokens, taken_pages: set[int]) -> int | None:
        """Returns the prompt's first page that is not in the pool, or None if the taken pages leave no room for all.

        Pages in RAM are loaded again, since those that follow them could only go to RAM too, and might not fit.
        """
        nodes, tokens = self.pages.tree.match(prompt.namespace, prompt.packed)
        own = {node.page for node in nodes[: tokens // PAGE_TOKENS] if node.page is not None}
        return len(own) if len(taken_pages - own) + pages_for(len(prompt)) <= self.pages.pool.size else None

    def load_page(self, namespace: bytes, key: PageKey, blob: KvBlob, origin: Origin) -> bool:
        """Returns False if the page has no room or no parent. Raises ValueError if no step could have computed it."""
        if len(blob) != (expected_bytes := len(key.tokens) // TOKEN_BYTES * self.pages.token_bytes):
            raise ValueError(f"a page's KV has {len(blob)} bytes instead of {expected_bytes}")
        if not are_rows_finite(self.kv, blob):
            raise ValueError("a page's KV is not finite")
        parent, known = self.pages.tree.get(key.parent), self.pages.tree.covering(key)
        if parent is None and key.parent != namespace:
            return False
        was_on_device = known is not None and known.page is not None
        if node := self.pages.load(key, parent, blob, lambda: give_up_idle_page(self.idle_regions)):
            if not was_on_device:
                node.origin = "replica" if origin == "replica" else "disk"
            if origin == "disk" and node.key == key:
                node.is_offered = node.is_stored = True
        return node is not None

    def load_checkpoint(self, namespace: bytes, key: CheckpointKey, blobs: Sequence[KvBlob], origin: Origin) -> bool:
        """Works like `load_page`. `blobs` are the KV of the tokens after the last full page, and the state."""
        assert self.checkpoints
        rows, blob = blobs
        if len(blob) != (expected_bytes := self.kv.state_blob_bytes(key.position)):
            raise ValueError(f"a state has {len(blob)} bytes instead of {expected_bytes}")
        if not is_state_finite(self.kv, blob, key.position):
            raise ValueError("a state is not finite")
        if key.position >= PAGE_TOKENS and not self.pages.tree.get(key.parent):
            return False
        # The disk tier has the short page only within the checkpoint's file, so that page does not count as stored.
        page_origin: Origin = "file" if origin == "disk" else origin
        if key.tokens and not self.load_page(namespace, page_key(key.parent, key.tokens), rows, page_origin):
            return False
        if checkpoint := self.checkpoints.load(key, blob):
            checkpoint.is_stored |= origin == "disk"
        return checkpoint is not None

    def export_pages(self, page_hashes: Iterable[bytes]) -> list[bytes]:
        """Returns the pages' blobs, up to the first page that is gone."""
        nodes = map(self.pages.tree.get, page_hashes)
        return list(takewhile(len, ((node and self.pages.rows(node, PAGE_TOKENS)) or b"" for node in nodes)))

    def export_checkpoint(self, key: CheckpointKey) -> list[bytes]:
        """Returns the blobs that `load_checkpoint` takes, or nothing if either is gone."""
        assert self.checkpoints
        checkpoint = self.checkpoints.at(key)
        rows = self._rows_before(key) if key.tokens else b""
        if checkpoint and rows is not None and (blob := self.checkpoints.blob(checkpoint)):
            return [rows, blob]
        return []

    def announce_everything(self) -> None:
        """Reports all that is cached as index changes, for a scheduler that knows nothing yet."""
        self.pages.announce_everything()
        if self.checkpoints:
            self.checkpoints.announce_everything()

    def _rows_before(self, key: CheckpointKey) -> bytes | None:
        index, count = divmod(key.position, PAGE_TOKENS)
        node, shared = self.pages.tree.closest(key.parent, key.tokens)
        if node and shared == count:
            return self.pages.rows(node, count)
        writer = next((each for each in self.regions() if each.unsealed_match(key.parent, key.tokens) == count), None)
        return self.pages.runner.read_rows(writer.pages[index], count) if writer else None
