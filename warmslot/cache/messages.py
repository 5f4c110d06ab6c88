"""What the device tells slots and the scheduler about its cache. They import this, so it stays light."""

from typing import Literal, NamedTuple

Tier = Literal["device", "ram"]
Origin = Literal["disk", "file", "replica"]  # of loaded KV: the disk tier, a slot file or another replica
SaveReason = Literal["cold", "continued", "finished", "evict", "shutdown", "slot"]

IndexChanges = dict[bytes, Tier | None]
"""Where full pages now lie, by name; None for those that are gone. A page in memory has all before it in memory.

A lasting checkpoint goes by its parent's name, the tokens after that page, and a dot.
"""


class Save(NamedTuple):
    """A sequence that a slot should write out. The device keeps its pages for export until the save is finished."""

    id: int
    slot_id: int
    reason: SaveReason
    root: bytes
    tokens: bytes  # packed
    checkpoints: tuple[int, ...] = ()  # the positions of those to write with it, in order
