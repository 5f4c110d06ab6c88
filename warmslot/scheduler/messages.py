"""What the scheduler exchanges with the front end and with the slots."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from warmslot.cache.hashes import HashedTokens, Identity, adapted
from warmslot.cache.messages import IndexChanges
from warmslot.errors import WarmslotError
from warmslot.requests import EngineRequest, SamplingParams
from warmslot.scheduler.plan import ReusePlan

ActionKind = Literal["save", "erase", "clear"]


class QueuedRequest(NamedTuple):
    """A request on its way to a slot."""

    request: EngineRequest  # with an empty prompt
    prompt: HashedTokens
    has_state: bool = False  # the model resumes only at checkpoints
    slot_file: Path | None = None  # a file to restore the prompt's pages from
    plan: ReusePlan = ReusePlan()  # made when the request is placed
    dead_slots: int = 0  # how many slots have died after it was placed in them and before they began it
    has_waited: bool = False  # it has already waited for the replica that has its prefix

    @property
    def id(self) -> int:
        return self.request.id

    @property
    def slot_id(self) -> int | None:
        return self.request.slot_id


class SlotAction(NamedTuple):
    """Work on the sequence that a slot holds. It waits for its slot like a pinned request."""

    id: int  # from the same series as request ids
    slot_id: int
    kind: ActionKind
    namespace: bytes  # the tenant's, without adapters; a slot with another tenant's sequence looks empty
    path: Path | None = None

    def empties(self, held: HashedTokens) -> bool:
        return self.kind == "clear" or (
            self.kind == "erase" and held.namespace == adapted(self.namespace, held.adapters)
        )


Work = QueuedRequest | SlotAction


def make_queued_requests(
    requests: Sequence[EngineRequest], identity: Identity, has_state: bool = False
) -> list[QueuedRequest]:
    """Gives each request its cache namespace and hashes its prompt, once for all the choices that share it."""
    keys = [(id(request.prompt), request.tenant, request.adapters) for request in requests]
    prompts = {key: HashedTokens.of(each, identity) for key, each in dict(zip(keys, requests, strict=True)).items()}
    keyed = zip(keys, requests, strict=True)
    return [QueuedRequest(replace(each, prompt=[]), prompts[key], has_state) for key, each in keyed]


class Release(NamedTuple):
    """The end of a request, as its reader saw it. A request id alone is a cancellation, which leaves the slot empty."""

    request_id: int
    keep_tokens: int = 0  # counts the prompt and then the reply
    reply: Sequence[int] = ()
    is_shifted: bool = False
    computed_tokens: int = 0  # the prompt's tokens that were not cached
    prompt_s: float = 0.0
    total_s: float = 0.0

    def kept(self, prompt: HashedTokens) -> HashedTokens:
        return prompt.extended(self.reply).first(self.keep_tokens)


class Submission(NamedTuple):
    work: Sequence[Work]


class Resubmission(NamedTuple):
    """Requests that were accepted before, and have been lost."""

    requests: Sequence[QueuedRequest]


class IndexUpdate(NamedTuple):
    changes: IndexChanges
    replica: int


SchedulerInput = Submission | Resubmission | Release | IndexUpdate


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
