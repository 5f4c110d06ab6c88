"""What the scheduler tells a front end."""

from dataclasses import dataclass
from typing import NamedTuple

from warmslot.errors import WarmslotError
from warmslot.requests import SamplingParams


class QueueFullError(WarmslotError):
    """The queue has no room for a submission, so none of its requests was queued."""


@dataclass(frozen=True)
class SlotStatus:
    """An idle slot still describes its last request, unless it was cleared."""

    id: int
    is_processing: bool
    cached_tokens: int
    request_id: int | None = None
    sampling: SamplingParams | None = None
    max_tokens: int = -1
    decoded_tokens: int = 0
    tenant: bytes = b""
    is_ready: bool = True  # the slot has an actor, and that actor has a device


class SlotTransfer(NamedTuple):
    """What went into a slot file, or came out of one."""

    tokens: int
    bytes: int
