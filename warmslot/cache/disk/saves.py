"""The device's side of writing sequences out: the backlog of saves, and their pages until a slot has fetched them."""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from warmslot.cache.checkpoints.store import Checkpoint, Checkpoints
from warmslot.cache.hashes import FULL_PAGE, TOKEN_BYTES, before_images
from warmslot.cache.messages import Save, SaveReason
from warmslot.cache.paged.prefix_tree import PageNode
from warmslot.cache.paged.region import Region
from warmslot.cache.paged.tiers import PageCache
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.settings import DiskSettings

MAX_WAITING_SAVES = 64
MAX_RESCUED_BYTES = 256 << 20
"""A disk that falls further behind than either limit loses saves. It never holds up a request."""

SLOT_FILE_CHECKPOINTS = 4
ALWAYS_OFFERED_CHECKPOINTS = 2  # a sequence's last checkpoints are offered again, in case the disk has evicted them


class _Unfinished(NamedTuple):
    save: Save
    nodes: list[PageNode]  # the last may be short
    tail: bytes  # the blob of the last page, if the save ends within it
    checkpoints: dict[int, Checkpoint]  # by position


class Saves:
    """Pins the pages of each save from when it falls due until its slot has finished it."""

    def __init__(self, cache: PageCache, disk: DiskSettings, checkpoints: Checkpoints | None) -> None:
        self.disk = disk
        self.unfinished: dict[int, _Unfinished] = {}  # by id, oldest first
        self.spare_slot_id = 0  # the slot that writes what belongs to no request
        self._cache = cache
        self._checkpoints = checkpoints
        self._ids = itertools.count()
        self._writers: dict[int, Callable[[Save], object]] = {}  # by the id of each slot that has an actor
        self._handed_out: dict[int, Save] = {}  # by id
        self._has_changed = False  # since saves were last handed out
        self._rescued: dict[PageNode, bytes] = {}  # pages that left memory before a slot had fetched them
        cache.before_loss = self._rescue

    def add_writer(self, slot_id: int, write: Callable[[Save], object]) -> None:
        self._writers[slot_id], self._has_changed = write, True

    def remove_writer(self, slot_id: int) -> None:
        self._writers.pop(slot_id, None)
        self.cancel(lambda save: save.slot_id == slot_id)

    def offer(self, slot_id: int, reason: SaveReason, region: Region, length: int) -> None:
        if self.disk.folder:
            self._offer(slot_id, reason, region.namespace, region.tokens[:length].tobytes(), [region])

    def offer_the_rest(self) -> None:
        for node in [node for node in self._cache.tree if self._cache.tree.is_leaf(node)]:
            self._offer_leaf(node, "shutdown")

    def start(
        self, slot_id: int, reason: SaveReason, namespace: bytes, packed: bytes, regions: Iterable[Region]
    ) -> Save:
        """Starts a save of as many of the tokens as the cache has, or a region has in its first private page."""
        nodes, length = self._cache.tree.match(namespace, packed)
        full, rows = divmod(length, PAGE_TOKENS)
        tail = (self._cache.rows(nodes[-1], rows) if rows else None) or b""
        parents, start = [namespace, *(node.key.hash for node in nodes[:full])], full * PAGE_TOKENS
        for region in regions:
            if (count := region.unsealed_match(parents[-1], packed[start * TOKEN_BYTES :])) > rows:
                tail, rows = self._cache.runner.read_rows(region.pages[full], count), count
        if len(nodes) > full and nodes[-1].count != rows:
            nodes.pop()
        packed = packed[: (start + rows) * TOKEN_BYTES]
        checkpoints = {each.position: each for each in self._checkpoints_for(reason, parents, packed)}
        save = Save(next(self._ids), slot_id, reason, namespace, packed, tuple(sorted(checkpoints)))
        self.unfinished[save.id], self._has_changed = _Unfinished(save, nodes, tail, checkpoints), True
        for checkpoint in checkpoints.values():
            checkpoint.pins += 1
        for node in nodes:
            node.savers += 1
            node.is_offered |= reason != "slot"
        return save

    def hand_out(self) -> None:
        """Gives waiting saves to their slots: one for each slot, and of those that start alike, one at a time.

        So what two saves share is written once, and a backlog stays here, where it is bounded.
        """
        if not self._has_changed:
            return
        for save in [save for save in self._waiting() if save.reason != "shutdown"][:-MAX_WAITING_SAVES]:
            self.finish(save.id, False)
        self._has_changed = False
        taken = {claim for save in self._handed_out.values() for claim in _claims(save)}
        for save in self._waiting():
            if save.slot_id in self._writers and taken.isdisjoint(_claims(save)):
                taken.update(_claims(save))
                self._handed_out[save.id] = save
                self._writers[save.slot_id](save)

    def export(self, save_id: int, page_indexes: Iterable[int]) -> list[bytes]:
        """Returns the pages' blobs, up to the first page that is gone."""
        if save_id not in self.unfinished:
            return []
        save, nodes, tail, _ = self.unfinished[save_id]
        last_index = (len(save.tokens) // TOKEN_BYTES - 1) // PAGE_TOKENS
        blobs = (
            tail
            if tail and index == last_index
            else self._cache.rows(nodes[index], PAGE_TOKENS) or self._rescued.get(nodes[index], b"")
            for index in page_indexes
        )
        return list(itertools.takewhile(len, blobs))

    def export_checkpoint(self, save_id: int, position: int) -> list[bytes]:
        """Returns the KV after the checkpoint's last full page and its state, or nothing if either is gone."""
        if save_id not in self.unfinished or not self._checkpoints:
            return []
        index, rows = divmod(position, PAGE_TOKENS)
        pages = self.export(save_id, [index]) if rows else [b""]
        blob = pages and self._checkpoints.blob(self.unfinished[save_id].checkpoints[position])
        return [pages[0][: rows * self._cache.token_bytes], blob] if blob else []

    def finish(self, save_id: int, is_stored: bool) -> bool:
        """Returns False if the save was cancelled. Pages whose save failed are offered again before they are lost."""
        if save_id not in self.unfinished:
            return False
        save, nodes, _, checkpoints = self.unfinished.pop(save_id)
        self._handed_out.pop(save_id, None)
        self._has_changed = True
        for checkpoint in checkpoints.values():
            checkpoint.pins -= 1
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
        return True

    def cancel(self, is_cancelled: Callable[[Save], bool]) -> None:
        for save in [each.save for each in self.unfinished.values() if is_cancelled(each.save)]:
            self.finish(save.id, False)

    def _waiting(self) -> list[Save]:
        """Lists the saves for the disk tier that no slot has yet. A slot file's save is its slot's from the start."""
        saves = (each.save for each in self.unfinished.values())
        return [save for save in saves if save.reason != "slot" and save.id not in self._handed_out]

    def _offer_leaf(self, node: PageNode, reason: SaveReason) -> None:
        length = (node.depth - 1) * PAGE_TOKENS + node.count
        if self.disk.folder and not node.is_offered and length >= self.disk.min_tokens:
            lineage = node.lineage()
            packed = b"".join(each.key.tokens for each in lineage)
            self._offer(self.spare_slot_id, reason, lineage[0].key.parent, packed, ())
            for each in lineage:  # also the pages after an image, or each would be offered as it is evicted
                each.is_offered = True

    def _offer(
        self, slot_id: int, reason: SaveReason, namespace: bytes, packed: bytes, regions: Iterable[Region]
    ) -> None:
        packed = packed if self.disk.saves_images else before_images(packed)
        if len(packed) // TOKEN_BYTES >= max(1, self.disk.min_tokens):
            self.start(slot_id, reason, namespace, packed, regions)

    def _checkpoints_for(self, reason: SaveReason, parents: list[bytes], packed: bytes) -> list[Checkpoint]:
        if not self._checkpoints:
            return []
        lasting = [checkpoint for checkpoint in self._checkpoints.along(parents, packed) if checkpoint.is_lasting]
        if reason == "slot":
            return sorted(lasting, key=lambda each: each.worth)[-SLOT_FILE_CHECKPOINTS:]
        offered = [each for each in lasting if not each.is_stored or each in lasting[-ALWAYS_OFFERED_CHECKPOINTS:]]
        return [each for each in offered if each.position >= self.disk.min_tokens]

    def _rescue(self, node: PageNode) -> None:
        """Copies an unsaved page that is being dropped. Sequences go from their end, so the newest copies are kept."""
        self._offer_leaf(node, "evict")
        if node.savers and node.is_full and not node.is_stored:
            blob = self._rescued[node] = self._cache.rows(node, PAGE_TOKENS) or b""
            if len(self._rescued) * len(blob) > MAX_RESCUED_BYTES:
                del self._rescued[next(iter(self._rescued))]


def _claims(save: Save) -> tuple[int, bytes]:
    """Returns what a save has to itself while it is written: its slot, and the sequences with its first page."""
    return save.slot_id, save.namespace + save.tokens[:FULL_PAGE]
