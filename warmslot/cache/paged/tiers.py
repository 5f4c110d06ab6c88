"""Moves sealed pages between the pool and host RAM, and drops them."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from warmslot.cache.hashes import PageKey
from warmslot.cache.messages import IndexChanges, IndexedCheckpoint, Tier
from warmslot.cache.paged.pool import PagePool
from warmslot.cache.paged.prefix_tree import PageNode, PrefixTree
from warmslot.kernels.interface import KvBlob, ModelRunner, QueuedBlob, arrived
from warmslot.kernels.paging import PAGE_TOKENS

DOUBLINGS_PER_TURNOVER = 10


class EvictionPolicy:
    """Evicts the least recently used page first, where time is counted in pages sealed.

    A page that was hit often, or that ends a long sequence, counts as younger, by at most one turnover of the tier. So
    a side request's pages go before a conversation's, and yet nothing stale stays for good.
    """

    def __init__(self, tier_pages: int) -> None:
        self._tier_pages = tier_pages
        self._entries: dict[PageNode, tuple[float, int, PageNode]] = {}
        self._heap: list[tuple[float, int, PageNode]] = []  # with outdated entries among them
        self._arrivals = itertools.count()

    def add(self, node: PageNode) -> None:
        worth = min(1, math.log2((1 + node.hits) * node.depth) / DOUBLINGS_PER_TURNOVER)
        entry = self._entries[node] = node.used_at + worth * self._tier_pages, next(self._arrivals), node
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._entries) + 16:
            self._heap = sorted(self._entries.values())

    def discard(self, node: PageNode) -> None:
        self._entries.pop(node, None)

    def first(self) -> PageNode | None:
        heap = self._heap
        while heap and self._entries.get(heap[0][2]) is not heap[0]:
            heapq.heappop(heap)
        return heap[0][2] if heap else None


class PageCache:
    """A page lies in one tier. Sequences leave a tier from their end, so what stays is always a prefix."""

    def __init__(self, runner: ModelRunner, pages: int, token_bytes: int, ram_bytes: int | None) -> None:
        """`ram_bytes` is None for no limit."""
        self.runner = runner
        self.token_bytes = token_bytes
        self.pool = PagePool(pages)
        self.tree = PrefixTree()
        ram_pages = (ram_bytes or 0) // (PAGE_TOKENS * token_bytes)
        self.ram_limit_bytes = ram_bytes if ram_pages or ram_bytes is None else 0
        self._given_ram_bytes, self.ram_bytes = self.ram_limit_bytes, 0
        self.device_pages = 0
        self.held_pages = 0  # the sealed pages that a region lists
        self.before_loss: Callable[[PageNode], None] = lambda _: None
        """This is called with a page that is about to be dropped for lack of room."""
        self.after_removal: Callable[[PageNode], None] = lambda _: None
        self._device_eviction, self._ram_eviction = EvictionPolicy(pages), EvictionPolicy(ram_pages)
        self._clock = 0
        self._is_swapping = False
        self._changes: IndexChanges = {}

    def tier_tokens(self) -> dict[Tier, int | None]:
        """Returns how many tokens each tier can hold, or None for no limit."""
        ram_bytes = self.ram_limit_bytes
        return {"device": self.pool.size * PAGE_TOKENS, "ram": ram_bytes and ram_bytes // self.token_bytes}

    def take_index_changes(self) -> IndexChanges:
        changes, self._changes = self._changes, {}
        return changes

    def announce(self, checkpoint: IndexedCheckpoint, tier: Tier | None) -> None:
        self._changes[checkpoint] = tier

    def announce_everything(self) -> None:
        self._changes |= {node.key.hash: "ram" if node.page is None else "device" for node in self.tree if node.is_full}

    def rows(self, node: PageNode, count: int) -> bytes | None:
        if node.page is not None:
            return self.runner.read_rows(node.page, count)
        return bytes(self.rows_in_ram(node, count)) if node.blob else None

    def rows_in_ram(self, node: PageNode, count: int) -> KvBlob:
        """It waits if the page has only just been evicted."""
        return arrived(node.blob or b"")[: count * self.token_bytes]

    def touch(self, nodes: Iterable[PageNode]) -> None:
        for node in nodes:
            node.used_at = self._clock
            self._rank(node)

    def hold(self, node: PageNode) -> None:
        """Keeps a page on the device. A holder holds the pages before it too."""
        self.held_pages += not node.holders
        node.holders += 1
        self._device_eviction.discard(node)

    def release_hold(self, node: PageNode, last_step: int) -> None:
        node.holders -= 1
        self.held_pages -= not node.holders
        node.last_step = max(node.last_step, last_step)
        self.touch([node])

    def seal(self, key: PageKey, parent: PageNode | None, page: int, last_step: int) -> PageNode:
        """Takes over a private page. If its tokens are cached already, it returns the page that has them."""
        node = self.tree.covering(key)
        if node:
            node.hits += 1
        else:
            node = self._add(key, parent)
        if node.page is None and node.key == key:
            node.last_step = last_step
            self._set_tier(node, page=page)
        else:
            self.pool.give_back([page], last_step)
        self.touch([node])
        return node

    def unseal(self, node: PageNode) -> bool:
        """Gives a page back to its only holder, unless it has ever been of use to another."""
        if node.holders > 1 or node.hits or node.savers or not self.tree.is_leaf(node):
            return False
        self.release_hold(node, 0)
        self._remove(node)
        return True

    def load(
        self, key: PageKey, parent: PageNode | None, blob: KvBlob, make_room: Callable[[], bool]
    ) -> PageNode | None:
        """Adds a page from outside, to the device if it can, even if RAM has it. Returns None if no tier has room.

        `make_room` has a region give up a page once none is left to evict, and returns whether one did.
        """
        if (node := self.tree.covering(key)) and (node.page is not None or node.key != key):
            return node
        if parent is None or parent.page is not None:
            while not self.pool.free_count and (self.evict(spared=parent) or make_room()):
                pass
            if self.pool.free_count:
                self.runner.write_rows(self.pool.next_free, 0, blob)
                return self.seal(key, parent, self.pool.take(1)[0], 0)
        if (node := self.tree.covering(key)) or self.ram_limit_bytes == 0:
            return node
        self._set_tier(node := self._add(key, parent), blob=bytes(blob))
        self._trim_ram()
        return node if node in self.tree else None

    def evict(self, spared: PageNode | None = None) -> bool:
        """Takes one page that nobody holds off the device. The pool may go on holding it for a step in flight."""
        if spared:
            self._device_eviction.discard(spared)
        node = self._device_eviction.first()
        if spared:
            self._rank(spared)
        if node is None:
            return False
        assert node.page is not None, "only pages on the device are ranked for this"
        if self.ram_limit_bytes == 0 and not self._is_swapping:
            self.before_loss(node)
            self._drop(node)
        else:
            blob = self.runner.queue_read(node.page, node.count)
            self._free_page(node)
            self._set_tier(node, blob=blob)
            self._trim_ram()
        return True

    def empty_pool(self, room_bytes: int) -> None:
        """Moves every page to RAM, which may take `room_bytes` more. No region may hold a page.

        The tier's limit rises to what it then holds, and is never more than one pool above the one that it was given.
        """
        if (limit := self._given_ram_bytes) is not None:
            pool_bytes = self.pool.size * PAGE_TOKENS * self.token_bytes
            self.ram_limit_bytes = max(limit, min(self.ram_bytes + room_bytes, limit + pool_bytes))
        while self.evict():
            pass
        for node in self.tree:
            if isinstance(node.blob, QueuedBlob):  # it would keep the runner alive
                node.blob = bytes(node.blob.result())
        self.ram_limit_bytes = None if limit is None else max(limit, self.ram_bytes)

    @contextmanager
    def swapping(self) -> Iterator[None]:
        """Keeps evicted pages in RAM until the block ends, so making room for a page's copy cannot drop that page."""
        self._is_swapping = True
        try:
            yield
        finally:
            self._is_swapping = False
            self._trim_ram()

    def erase(self, namespace: bytes, packed: bytes) -> None:
        """Drops a sequence from its end, up to a page that another one holds or continues from."""
        nodes, tokens = self.tree.match(namespace, packed)
        if nodes and (len(nodes) - 1) * PAGE_TOKENS + nodes[-1].count > tokens:
            return
        while nodes and not nodes[-1].holders and self.tree.is_leaf(nodes[-1]):
            self._drop(nodes.pop())

    def _add(self, key: PageKey, parent: PageNode | None) -> PageNode:
        if outgrown := self.tree.outgrown_by(key):
            self._drop(outgrown)
        self._clock += 1
        node = PageNode(key, parent, parent.depth + 1 if parent else 1, used_at=self._clock)
        node.scores = outgrown.scores if outgrown else None
        self.tree.add(node)
        return node

    def _trim_ram(self) -> None:
        while not self._is_swapping and self.ram_limit_bytes is not None and self.ram_bytes > self.ram_limit_bytes:
            node = self._ram_eviction.first()
            assert node, "the pages in RAM are the ends of their sequences"
            self.before_loss(node)
            self._drop(node)

    def _drop(self, node: PageNode) -> None:
        self._free_page(node)
        self._remove(node)

    def _free_page(self, node: PageNode) -> None:
        if node.page is not None:
            self.pool.give_back([node.page], node.last_step)

    def _remove(self, node: PageNode) -> None:
        self.tree.remove(node)
        self._set_tier(node)
        self.after_removal(node)

    def _set_tier(self, node: PageNode, page: int | None = None, blob: bytes | QueuedBlob | None = None) -> None:
        """Every change of tier goes through here, so that the counts, the ranks and the index follow it."""
        arrivals = (page is not None) - (node.page is not None)
        self.device_pages += arrivals
        self.ram_bytes += len(blob or b"") - len(node.blob or b"")
        node.page, node.blob = page, blob
        self._rank(node)
        if node.parent:
            node.parent.children_on_device += arrivals
            self._rank(node.parent)
        if node.is_full:
            self._changes[node.key.hash] = "device" if page is not None else "ram" if blob else None

    def _rank(self, node: PageNode) -> None:
        self._device_eviction.discard(node)
        self._ram_eviction.discard(node)
        if node.page is not None and not node.holders and not node.children_on_device:
            self._device_eviction.add(node)
        elif node.blob and self.tree.is_leaf(node):
            self._ram_eviction.add(node)
