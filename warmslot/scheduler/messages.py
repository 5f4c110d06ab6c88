"""How work enters the scheduler and leaves it. Tokens are packed, which takes a ninth of a list's memory."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from warmslot.cache.hashes import TOKEN_BYTES, Identity, pack, unpack
from warmslot.errors import GenerationError, InvalidRequestError, UnavailableError, WarmslotError
from warmslot.requests import ContextShift, Job
from warmslot.scheduler.prefix_index import PageNames


class Donor(NamedTuple):
    """Another replica, which has more of a prompt."""

    replica: int
    tokens: int
    is_computing: bool  # them, perhaps still


class Ticket(NamedTuple):
    """A job on its way to the device."""

    job: Job  # with an empty prompt
    prompt: bytes
    names: PageNames
    slot_file: Path | None = None  # has the prompt's pages
    dead_slots: int = 0  # that it was placed in and that never began it
    root: bytes | None = None  # given if the model resumes only at checkpoints
    donor: Donor | None = None
    has_waited: bool = False  # for the replica that has its cache

    @property
    def id(self) -> int:
        return self.job.id

    @property
    def slot_id(self) -> int | None:
        return self.job.slot_id

    def unpack(self) -> Job:
        return replace(self.job, prompt=unpack(self.prompt))


class Errand(NamedTuple):
    """Work on what a slot holds. It waits for its slot like a pinned job, and ends with `Done` or `Loss`."""

    id: int  # from the same series as job ids
    slot_id: int
    action: Literal["save", "erase", "clear"]
    tenant: bytes
    path: Path | None = None
    tokens: bytes = b""  # the tenant's in that slot, which the scheduler fills in
    shift: ContextShift | None = None  # of the job that left them

    def held_tokens(self, context_tokens: int) -> bytes:
        """Without those that context shifts have dropped."""
        if self.shift is None:
            return self.tokens
        count, (keep, _) = len(self.tokens) // TOKEN_BYTES, self.shift.cut(context_tokens)
        dropped = count - self.shift.held_tokens(count, context_tokens)
        return self.tokens[: keep * TOKEN_BYTES] + self.tokens[(keep + dropped) * TOKEN_BYTES :]


Work = Ticket | Errand


def issue_tickets(jobs: Sequence[Job], identity: Identity, has_state: bool = False) -> list[Ticket]:
    """The choices of one request share their prompt, and so do their tickets."""
    prompts: dict[tuple[int, bytes], tuple[bytes, PageNames]] = {}
    tickets = []
    for job in jobs:
        if (key := (id(job.prompt), job.tenant)) not in prompts:
            packed = pack(job.prompt)
            prompts[key] = packed, PageNames.of(identity.root(job.tenant), packed)
        root = identity.root(job.tenant) if has_state else None
        tickets.append(Ticket(replace(job, prompt=[]), *prompts[key], root=root))
    return tickets


class Release(NamedTuple):
    """The end of a job, as its reader saw it. A job id alone is a cancellation, which leaves the slot empty."""

    job_id: int
    keep_tokens: int = 0  # of the prompt followed by the reply
    reply: Sequence[int] = ()
    is_shifted: bool = False
    computed_tokens: int = 0  # of the prompt
    prompt_s: float = 0.0
    total_s: float = 0.0


class Loss(NamedTuple):
    job_id: int
    cause: str
    is_invalid: bool = False  # the request is at fault
    is_unavailable: bool = False

    def error(self) -> WarmslotError:
        kind = InvalidRequestError if self.is_invalid else UnavailableError if self.is_unavailable else GenerationError
        return kind(self.cause)


class Done(NamedTuple):
    """The result of an errand."""

    job_id: int
    tokens: int
    bytes: int = 0
