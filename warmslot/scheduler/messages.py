"""How work enters the scheduler and leaves it. Tokens are packed, which takes a ninth of a list's memory."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from warmslot.cache.hashes import TOKEN_BYTES, Identity, pack, unpack
from warmslot.requests import ContextShift, EngineRequest
from warmslot.scheduler.prefix_index import PageHashes


class SourceReplica(NamedTuple):
    """Another replica, which has more of a prompt."""

    replica: int
    tokens: int
    is_computing: bool  # them, perhaps still


class QueuedRequest(NamedTuple):
    """A request on its way to the device."""

    request: EngineRequest  # with an empty prompt
    prompt: bytes
    names: PageHashes
    slot_file: Path | None = None  # has the prompt's pages
    dead_slots: int = 0  # that it was placed in and that never began it
    root: bytes | None = None  # given if the model resumes only at checkpoints
    source_replica: SourceReplica | None = None
    has_waited: bool = False  # for the replica that has its cache

    @property
    def id(self) -> int:
        return self.request.id

    @property
    def slot_id(self) -> int | None:
        return self.request.slot_id

    def unpack(self) -> EngineRequest:
        return replace(self.request, prompt=unpack(self.prompt))


class SlotAction(NamedTuple):
    """Work on what a slot holds. It waits for its slot like a pinned request, and ends with a result or a failure."""

    id: int  # from the same series as request ids
    slot_id: int
    action: Literal["save", "erase", "clear"]
    tenant: bytes
    path: Path | None = None
    tokens: bytes = b""  # the tenant's in that slot, which the scheduler fills in
    shift: ContextShift | None = None  # of the request that left them

    def held_tokens(self, context_tokens: int) -> bytes:
        """Without those that context shifts have dropped."""
        if self.shift is None:
            return self.tokens
        count, (keep, _) = len(self.tokens) // TOKEN_BYTES, self.shift.cut(context_tokens)
        dropped = count - self.shift.held_tokens(count, context_tokens)
        return self.tokens[: keep * TOKEN_BYTES] + self.tokens[(keep + dropped) * TOKEN_BYTES :]


Work = QueuedRequest | SlotAction


def make_queued_requests(
    requests: Sequence[EngineRequest], identity: Identity, has_state: bool = False
) -> list[QueuedRequest]:
    """The choices of one request share their prompt, and so do their requests."""
    prompts: dict[tuple[int, bytes], tuple[bytes, PageHashes]] = {}
    queued_requests = []
    for request in requests:
        if (key := (id(request.prompt), request.tenant)) not in prompts:
            packed = pack(request.prompt)
            prompts[key] = packed, PageHashes.of(identity.root(request.tenant), packed)
        root = identity.root(request.tenant) if has_state else None
        queued_requests.append(QueuedRequest(replace(request, prompt=[]), *prompts[key], root=root))
    return queued_requests


class Release(NamedTuple):
    """The end of a request, as its reader saw it. A request id alone is a cancellation, which leaves the slot empty."""

    request_id: int
    keep_tokens: int = 0  # of the prompt followed by the reply
    reply: Sequence[int] = ()
    is_shifted: bool = False
    computed_tokens: int = 0  # of the prompt
    prompt_s: float = 0.0
    total_s: float = 0.0
