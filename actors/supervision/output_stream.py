"""The outputs of one submission's requests, as their reader takes them."""

import asyncio
from array import array
from collections import deque
from collections.abc import Callable, Iterable
from typing import Self

from warmslot.actors.supervision.retries import DeviceChannel
from warmslot.cache.checkpoints.keys import ACKNOWLEDGE_TRAIL_TOKENS
from warmslot.engine.messages import RequestFailure, TokenRun
from warmslot.requests import EngineOutput
from warmslot.scheduler.messages import Release

ACKNOWLEDGE_EVERY_TOKENS = 32
"""This is well within the lead that the device allows, so a reader that keeps up never holds its request back."""


class _Taken:
    """What the reader has seen of one request."""

    def __init__(self) -> None:
        self.latest: EngineOutput | None = None
        self.reply = array("i")
        self.held_tokens = 0
        self.is_embedding = False

    def release(self, request_id: int) -> Release:
        """The last token of a reply was drawn but need not have been computed, so it is never kept."""
        if self.is_embedding or not (latest := self.latest):
            return Release(request_id)
        return Release(
            request_id,
            keep_tokens=latest.read_tokens + max(0, len(self.reply) - 1),
            reply=self.reply,
            is_shifted=latest.is_approximate or latest.is_truncated,
            computed_tokens=latest.read_tokens - latest.cached_tokens,
            prompt_s=latest.prompt_ms / 1000,
            total_s=(latest.prompt_ms + latest.predicted_ms) / 1000,
        )


class OutputStream:
    """A request holds its slot until its reader takes its last output, stops it or leaves. Each releases it, once."""

    def __init__(
        self,
        request_ids: Iterable[int],
        channel: DeviceChannel,
        release: Callable[[list[Release]], None],
        has_state: bool = False,
    ) -> None:
        self._receipt_tokens = ACKNOWLEDGE_TRAIL_TOKENS if has_state else ACKNOWLEDGE_EVERY_TOKENS
        self._channel = channel
        self._release = release
        self._open = {request_id: _Taken() for request_id in request_ids}
        self._arrived: deque[EngineOutput | TokenRun | RequestFailure] = deque()
        self._waiter: asyncio.Future[None] | None = None
        self.take_at_once: Callable[[TokenRun], bool] | None = None
        """A reader that waits is offered each run through this, since waking it costs as much as the run's tokens."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> EngineOutput:
        if not await self.wait():
            raise StopAsyncIteration
        return self.take()

    async def wait(self) -> bool:
        """Waits for the next output, and returns False if none is left."""
        while not self.ready():
            if not self._open:
                return False
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return True

    def take(self) -> EngineOutput:
        """Returns the next output, which must be ready."""
        if isinstance(output := self._arrived.popleft(), TokenRun):
            output, *later = output.outputs()
            self._arrived.extendleft(reversed(later))
        if isinstance(output, RequestFailure):
            self.cancel()
            raise output.error()
        self._take(output)
        return output

    def next_run(self) -> TokenRun | None:
        """Returns the next outputs if they came as a run, which `take_run` may then take in place of `take`."""
        return run if isinstance(run := self._arrived[0], TokenRun) else None

    def take_run(self, run: TokenRun, held_tokens: int) -> None:
        """Takes the next run, or its start if the request is stopped there. `held_tokens` is as in `hold_back`."""
        self._arrived.popleft()
        taken = self._open[run.last.request_id]
        taken.latest, taken.held_tokens = run.last, held_tokens
        taken.reply.extend(run.tokens)
        if len(taken.reply) % self._receipt_tokens < len(run.tokens):
            self._channel.acknowledge(run.last.request_id, len(taken.reply), held_tokens)

    def ready(self) -> bool:
        """Tells whether the next output is there without waiting."""
        arrived = self._arrived
        while arrived and arrived[0].request_id not in self._open:
            arrived.popleft()
        return bool(arrived)

    def hold_back(self, request_id: int, tokens: int) -> None:
        """The last `tokens` taken may be the start of a stop string, so a checkpoint before them must be kept."""
        if taken := self._open.get(request_id):
            taken.held_tokens = tokens

    def stop(self, request_id: int) -> None:
        """Ends a request as a success. Its slot keeps what the reader has taken, as if it had finished there."""
        if request_id in self._open:
            self._channel.halt([request_id])
            self._finish(request_id)
            self._wake()

    def cancel(self) -> None:
        """Ends every unfinished request and clears its slot."""
        if request_ids := list(self._open):
            self._open.clear()
            self._channel.halt(request_ids)
            self._release([Release(request_id) for request_id in request_ids])
            self._wake()

    def deliver(self, news: EngineOutput | TokenRun | RequestFailure) -> None:
        self._arrived.append(news)
        if self.take_at_once and isinstance(news, TokenRun) and (waiter := self._waiter) and not waiter.done():
            try:
                if self.take_at_once(news):
                    return
            except Exception as error:  # it is the reader's, and not that of the socket which delivers
                waiter.set_exception(error)
        self._wake()

    def _take(self, output: EngineOutput) -> None:
        taken = self._open[output.request_id]
        taken.latest = output
        taken.is_embedding |= bool(output.embedding)
        if output.token is not None:
            taken.reply.append(output.token)
            if not len(taken.reply) % self._receipt_tokens:
                held_tokens = taken.held_tokens and taken.held_tokens + 1  # with this one, which it has not judged yet
                self._channel.acknowledge(output.request_id, len(taken.reply), held_tokens)
        if output.finish:
            self._finish(output.request_id)

    def _finish(self, request_id: int) -> None:
        self._release([self._open.pop(request_id).release(request_id)])

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
