"""How a job enters the scheduler and leaves it. Tokens are arrays, which take a ninth of a list's memory."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from warmslot.jobs import Job


def token_array(tokens: Iterable[int] = ()) -> "array[int]":
    return array("i", tokens)


class Ticket(NamedTuple):
    """A job on its way to the device."""

    job: Job  # with an empty prompt
    prompt: "array[int]"

    def unpack(self) -> Job:
        return replace(self.job, prompt=self.prompt.tolist())


def issue_tickets(jobs: Sequence[Job]) -> list[Ticket]:
    """The choices of one request share their prompt, and so do their tickets."""
    prompts = {id(job.prompt): job.prompt for job in jobs}
    packed = {key: token_array(prompt) for key, prompt in prompts.items()}
    return [Ticket(replace(job, prompt=[]), packed[id(job.prompt)]) for job in jobs]


class Release(NamedTuple):
    """The end of a job, as its reader saw it. A job id alone is a cancellation, which keeps nothing."""

    job_id: int
    keep_tokens: int = 0  # of the prompt followed by the reply
    reply: Sequence[int] = ()
