"""What the device, the slots and the scheduler tell each other about the cache. All import this, so it stays light."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from warmslot.settings import DiskSettings

Tier = Literal["device", "ram"]
Origin = Literal["disk", "file", "replica"]  # where loaded KV comes from: the disk tier, a slot file or another replica
SaveReason = Literal["cold", "continued", "finished", "evict", "shutdown", "slot"]


class IndexedCheckpoint(NamedTuple):
    parent: bytes  # the hash of the last full page before the checkpoint, or a namespace
    tokens: bytes  # the packed tokens between that page and the checkpoint


IndexChanges = dict[bytes | IndexedCheckpoint, Tier | None]
"""The new tier of full pages, by hash, and of lasting checkpoints; None for those that have left memory."""


class Save(NamedTuple):
    """A sequence that a slot should write out. The device keeps its pages for export until the save is finished."""

    id: int
    slot_id: int
    reason: SaveReason
    namespace: bytes
    tokens: bytes  # packed
    checkpoints: tuple[int, ...] = ()  # the positions of the checkpoints to write with it, in order


class SaveSchedule(NamedTuple):
    """The lengths at which a running request is saved. Its slot sets them, and the device pins the pages at each."""

    cold_point: int = 0  # where the prompt is first saved; 0: nowhere
    interval_tokens: int = 0  # the tokens between continued saves; 0: there are none

    @classmethod
    def of(cls, disk: DiskSettings, prompt_tokens: int, anchor_tokens: int) -> "SaveSchedule":
        align = max(1, disk.boundary_align_tokens)
        interval_tokens = -(-disk.continued_interval_tokens // align) * align
        if not disk.min_tokens <= prompt_tokens <= disk.cold_max_tokens:
            return cls(0, interval_tokens)
        cuts = anchor_tokens, (prompt_tokens - disk.boundary_trim_tokens) // align * align
        return cls(next((cut for cut in cuts if cut >= max(1, disk.min_tokens)), prompt_tokens), interval_tokens)

    def passed(self, before: int, now: int) -> Iterator[tuple[SaveReason, int]]:
        """Yields the saves, each with its length, that fall due as a sequence grows from `before` to `now` tokens."""
        if before < self.cold_point <= now:
            yield "cold", self.cold_point
        if self.interval_tokens and before < (length := now - now % self.interval_tokens):
            yield "continued", length
