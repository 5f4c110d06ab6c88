"""The pictures of prompts on the device: encoded off the step loop, and only if their tokens have to be computed."""

from collections.abc import Callable

from warmslot.errors import WarmslotError
from warmslot.jobs import Job
from warmslot.kernels.interface import Segment
from warmslot.models.config import ModelWeights
from warmslot.settings import Settings


class Pictures:
    """One job's."""

    failure: WarmslotError | None = None
    plain_prompt: list[int]  # with a token of the vocabulary for each of a picture's

    def ready_tokens(self, position: int) -> int:
        """How many from there on can be computed now. It sets to work on the picture that holds up the rest."""
        raise NotImplementedError

    def dressed(self, segment: Segment) -> Segment:
        """With plain tokens, the pictures' rows and the coordinates."""
        raise NotImplementedError

    def close(self) -> None:
        """The job is over."""


class Gallery:
    def __init__(self, weights: ModelWeights, settings: Settings, wake: Callable[[], None]) -> None:
        """`wake` is called, from any thread, when a job can go on."""

    def pictures_for(self, job: Job) -> Pictures | None:
        return None

    def close(self) -> None:
        pass
