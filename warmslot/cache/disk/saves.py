"""The device's side of writing sequences out: which are due, and their pages until a slot has fetched them."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from warmslot.cache.checkpoints.store import Checkpoint, Checkpoints
from warmslot.cache.hashes import TOKEN_BYTES, before_images
from warmslot.cache.messages import Save, SaveReason
from warmslot.cache.paged.prefix_tree import PageNode
from warmslot.cache.paged.region import Region
from warmslot.cache.paged.tiers import PageCache
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.settings import DiskSettings

MAX_RESCUED_BYTES = 256 << 20
"""A disk that falls further behind than this loses saves. It never holds up a request."""

SLOT_FILE_CHECKPOINTS = 4
ALWAYS_OFFERED_CHECKPOINTS = 2  # the last ones, in case the disk has evicted them


class _Unfinished(NamedTuple):
    save: Save
    nodes: list[PageNode]  # the last may be short
    tail: bytes  # the blob of the last page, if the save ends within it
    checkpoints: dict[int, Checkpoint]  # by position


class Saves:
    def __init__(self, cache: PageCache, disk: DiskSettings, checkpoints: Checkpoints | None = None) -> None:
        self._cache = cache
        self._checkpoints = checkpoints
        self._disk = disk
        self._ids = itertools.count()
        self._unfinished: dict[int, _Unfinished] = {}
        self._due: list[Save] = []
        self._rescued: dict[PageNode, bytes] = {}  # pages that left memory before a slot had fetched them
        self.spare_slot_id = 0  # writes what belongs to no request
        cache.before_loss = self._rescue

    def cold_point(self, prompt_tokens: int, anchor_tokens: int) -> int:
        """Where a prompt is first saved; 0 for nowhere."""
        disk = self._disk
        if not disk.folder or not disk.min_tokens <= prompt_tokens <= disk.cold_max_tokens:
            return 0
        trimmed = prompt_tokens - disk.boundary_trim_tokens
        aligned = trimmed - trimmed % max(1, disk.boundary_align_tokens)
        return next((cut for cut in (anchor_tokens, aligned) if cut >= max(1, disk.min_tokens)), prompt_tokens)

    def follow(self, slot_id: int, region: Region, before: int, cold_point: int) -> None:
        """Makes the saves due that a region has passed since it had `before` tokens."""
        disk, now = self._disk, region.exact_tokens
        if not disk.folder:
            return
        if before < cold_point <= now:
            self.offer(slot_id, "cold", region, cold_point)
        if disk.continued_interval_tokens:
            align = max(1, disk.boundary_align_tokens)
            frontier = now - now % (-(-disk.continued_interval_tokens // align) * align)
            if before < frontier:
                self.offer(slot_id, "continued", region, frontier)

    def offer(self, slot_id: int, reason: SaveReason, region: Region, length: int) -> None:
        if self._disk.folder:
            self._offer(slot_id, reason, region.root, region.tokens[:length].tobytes(), [region])

    def offer_the_rest(self) -> None:
        for node in [node for node in self._cache.tree if self._cache.tree.is_leaf(node)]:
            self._offer_leaf(node, "shutdown")

    def start(self, slot_id: int, reason: SaveReason, root: bytes, packed: bytes, regions: Iterable[Region]) -> Save:
        """Covers as much as the cache has, or one of the regions in its first private page."""
        nodes, length = self._cache.tree.match(root, packed)
        full, rows = divmod(length, PAGE_TOKENS)
        tail = (self._cache.rows(nodes[-1], rows) if rows else None) or b""
        tip, start = nodes[full - 1].key.hash if full else root, full * PAGE_TOKENS
        for region in regions:
            if (count := region.unsealed_match(tip, packed[start * TOKEN_BYTES :])) > rows:
                tail, rows = self._cache.runner.read_rows(region.pages[full], count), count
        if len(nodes) > full and nodes[-1].count != rows:
            nodes.pop()
        packed = packed[: (start + rows) * TOKEN_BYTES]
        checkpoints = {each.position: each for each in self._checkpoints_for(reason, root, nodes[:full], packed)}
        save = Save(next(self._ids), slot_id, reason, root, packed, tuple(sorted(checkpoints)))
        self._unfinished[save.id] = _Unfinished(save, nodes, tail, checkpoints)
        for checkpoint in checkpoints.values():
            checkpoint.reapers += 1
        for node in nodes:
            node.savers += 1
            node.is_offered |= reason != "slot"
        return save

    def take_due(self) -> list[Save]:
        due, self._due = self._due, []
        return [save for save in due if save.id in self._unfinished]

    def export(self, save_id: int, page_indexes: Iterable[int]) -> list[bytes]:
        if save_id not in self._unfinished:
            return []
        save, nodes, tail, _ = self._unfinished[save_id]
        last_index = (len(save.tokens) // TOKEN_BYTES - 1) // PAGE_TOKENS
        blobs = (
            tail
            if tail and index == last_index
            else self._cache.rows(nodes[index], PAGE_TOKENS) or self._rescued.get(nodes[index], b"")
            for index in page_indexes
        )
        return list(itertools.takewhile(len, blobs))

    def export_checkpoint(self, save_id: int, position: int) -> list[bytes]:
        """The KV of the tokens after its last full page, and its state. Nothing if either is gone."""
        if save_id not in self._unfinished or not self._checkpoints:
            return []
        index, rows = divmod(position, PAGE_TOKENS)
        pages = self.export(save_id, [index]) if rows else [b""]
        blob = pages and self._checkpoints.blob(self._unfinished[save_id].checkpoints[position])
        return [pages[0][: rows * self._cache.token_bytes], blob] if blob else []

    def finish(self, save_id: int, is_stored: bool) -> None:
        """Pages whose save failed are offered once more, when they are about to be lost."""
        if save_id not in self._unfinished:
            return
        save, nodes, _, checkpoints = self._unfinished.pop(save_id)
        for checkpoint in checkpoints.values():
            checkpoint.reapers -= 1
            checkpoint.is_stored |= is_stored
        if self._checkpoints:
            self._checkpoints.note_change()
        for node in nodes:
            node.savers -= 1
            if save.reason != "slot":
                node.is_stored |= is_stored
            if not node.savers:
                self._rescued.pop(node, None)
                if save.reason not in ("slot", "evict"):
                    node.is_offered = node.is_stored

    def abandon(self, slot_id: int) -> None:
        for save, *_ in list(self._unfinished.values()):
            if save.slot_id == slot_id:
                self.finish(save.id, False)

    def _offer_leaf(self, node: PageNode, reason: SaveReason) -> None:
        length = (node.depth - 1) * PAGE_TOKENS + node.count
        if self._disk.folder and not node.is_offered and length >= self._disk.min_tokens:
            lineage = node.lineage()
            packed = b"".join(each.key.tokens for each in lineage)
            self._offer(self.spare_slot_id, reason, lineage[0].key.parent, packed, ())
            for each in lineage:  # also those after an image, or each would be offered as it goes
                each.is_offered = True

    def _offer(self, slot_id: int, reason: SaveReason, root: bytes, packed: bytes, regions: Iterable[Region]) -> None:
        packed = packed if self._disk.saves_images else before_images(packed)
        if len(packed) // TOKEN_BYTES >= max(1, self._disk.min_tokens):
            self._due.append(self.start(slot_id, reason, root, packed, regions))

    def _checkpoints_for(
        self, reason: SaveReason, root: bytes, nodes: list[PageNode], packed: bytes
    ) -> list[Checkpoint]:
        if not self._checkpoints:
            return []
        along = self._checkpoints.along([root, *(node.key.hash for node in nodes)], packed)
        lasting = [checkpoint for checkpoint in along if checkpoint.is_lasting]
        if reason == "slot":
            return sorted(lasting, key=lambda each: each.worth)[-SLOT_FILE_CHECKPOINTS:]
        offered = [each for each in lasting if not each.is_stored or each in lasting[-ALWAYS_OFFERED_CHECKPOINTS:]]
        return [each for each in offered if each.position >= self._disk.min_tokens]

    def _rescue(self, node: PageNode) -> None:
        """Sequences are lost from their end, so of too many pages the last ones rescued are those worth keeping."""
        self._offer_leaf(node, "evict")
        if node.savers and node.is_full and not node.is_stored:
            blob = self._rescued[node] = self._cache.rows(node, PAGE_TOKENS) or b""
            if len(self._rescued) * len(blob) > MAX_RESCUED_BYTES:
                del self._rescued[next(iter(self._rescued))]
