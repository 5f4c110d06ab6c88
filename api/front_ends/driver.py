"""What a front end may ask of the driver."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from datetime import date
from typing import Any, TypeVar

from warmslot.actors.supervision.hosting import for_nodes, hub_token
from warmslot.actors.supervision.request_runner import SharedIds
from warmslot.api.app_state import AppState
from warmslot.api.front_ends.attachment import Attachment
from warmslot.api.front_ends.calls import FrontEndCalls, Lease, ModelFacts
from warmslot.api.front_ends.link import Link, LinkLostError
from warmslot.api.http.errors import ApiError
from warmslot.api.http.forwarding import Action, ForwardedRequest, Notes, Respond
from warmslot.api.http.site import Site
from warmslot.api.monitoring.metrics import Counts
from warmslot.api.resumable.streams import StreamKey
from warmslot.api.router.manager import ModelManager
from warmslot.api.router.served_model import ServedModel
from warmslot.cache.misses import ClosestSequence, Outcome
from warmslot.chat.replay import ReplyStore, StoredReply
from warmslot.errors import GenerationError, UnavailableError
from warmslot.scheduler.messages import QueuedRequest, Release, Work

T = TypeVar("T")

ANSWER_TIMEOUT_S = 2
"""A question to all front ends goes without the answer of one that is frozen."""


async def ask_each(front_ends: Collection["DriverCalls"], ask: Callable[["DriverCalls"], Awaitable[T]]) -> list[T]:
    async def answers(front_end: DriverCalls) -> list[T]:
        with suppress(LinkLostError, TimeoutError):
            return [await asyncio.wait_for(ask(front_end), ANSWER_TIMEOUT_S)]
        return []

    return list(itertools.chain.from_iterable(await asyncio.gather(*map(answers, front_ends))))


class DriverCalls:
    """Serves one front end, from its start to its loss. A `key` is that of a `Lease`."""

    def __init__(self, number: int, models: ModelManager, site: Site, front_ends: Collection["DriverCalls"]) -> None:
        """`front_ends` are those that are running at any time."""
        self.number, self.link = number, Link(self)
        self._models, self._site, self._front_ends = models, site, front_ends
        self._numbers = itertools.count()
        self._attachments: dict[int, Attachment] = {}
        self._holds: dict[int, asyncio.Task[None]] = {}
        self._closings: set[asyncio.Task[None]] = set()
        self._followers: dict[int, Respond] = {}  # the other front ends' clients that follow its streams

    def key_of(self, app: AppState) -> int | None:
        return next((key for key, each in self._attachments.items() if each.app is app), None)

    def end(self) -> None:
        """Undoes all that the front end has left open."""
        self.link.close()
        for task in *self._holds.values(), *self._closings:
            task.cancel()
        while self._attachments:
            self._attachments.popitem()[1].detach()

    # Models.

    def use(self, hold: int, name: str, may_load: bool, may_wait: bool) -> Awaitable[Lease | None]:
        """Keeps the model awake until `finish`. Unless it `may_wait`, the answer for one that is not awake is None."""
        served = self._models.find(name) if self._models.is_router else self._models.models[0]
        answer: asyncio.Future[Lease | None] = asyncio.get_running_loop().create_future()
        if served.is_awake or may_wait:
            self._holds[hold] = asyncio.create_task(self._hold(served, may_load, answer))
        else:
            answer.set_result(None)
        return answer

    def finish(self, hold: int) -> None:
        if task := self._holds.pop(hold, None):
            task.cancel()

    async def only_model(self) -> int | None:
        """Returns the key of a server's one model without waking it, so that a new front end can open it at once."""
        return None if self._models.is_router or not self._models.apps else self._attach(self._models.apps[0])

    async def describe(self, key: int) -> ModelFacts:
        app = self._app(key)
        offline = app.settings.source.offline or not app.settings.cluster.ray_address
        settings, model = for_nodes(app.settings).updated(hf_token=hub_token(app.settings), offline=offline), app.model
        identity = app.runtime.cache_info.identity
        return ModelFacts(settings, model.weights.spec, model.template.source, app.limits, identity, model.name)

    async def connect_devices(self, key: int) -> list[int]:
        await self._app(key).runtime.supervisor.add_front_end(attachment := self._attachments[key])
        return attachment.lost_devices

    def lose_device(self, key: int, replica: int, lost_devices: int) -> None:
        """The front end's requests there would hang, so the device is replaced although the driver may hear it."""
        if (own := self._app(key).runtime.supervisor.replicas[replica]).lost_devices == lost_devices:
            own.complaint = f"front end {self.number} has lost its connection to the device"

    def submit(self, key: int, submission: Sequence[Work]) -> Awaitable[None]:
        return self._attachment(key).submit(submission)

    def resubmit(self, key: int, queued_requests: list[QueuedRequest]) -> None:
        self._attachment(key).resubmit(queued_requests)

    def enter_quarantine(self, key: int, queued_requests: list[QueuedRequest]) -> None:
        self._attachment(key).enter_quarantine(queued_requests)

    def leave_quarantine(self, key: int, attempt_id: int) -> None:
        self._app(key).runtime.supervisor.leave_quarantine(attempt_id)

    def release(self, key: int, releases: list[Release]) -> None:
        self._attachment(key).release(releases)

    # What all front ends share.

    async def elapsed_s(self) -> float:
        """Reads the clock from which the ids of requests and the numbers of streams are made."""
        return SharedIds(0).elapsed_s

    async def settle(self) -> None:
        """Answers once all earlier calls have had their effect."""

    def log(self, name: str, level: int, message: str) -> None:
        logging.getLogger(name).log(level, "%s", message)

    def trace(self, line: bytes) -> None:
        self._models.shared.trace.append(line)

    def add_metrics(self, key: int, counts: Counts) -> None:
        self._app(key).metrics.add(counts)

    async def closest(self, key: int, scope: bytes, prompts: Sequence[bytes]) -> list[ClosestSequence]:
        return [
            each._replace(packed=bytes(each.packed)) for each in await self._app(key).sequences.closest(scope, prompts)
        ]

    async def days_to_try(self, key: int, earlier: ClosestSequence, today: date) -> list[date]:
        return await self._app(key).sequences.days_to_try(earlier, today)

    def add_sequence(self, key: int, scope: bytes, packed: bytes, outcome: Outcome) -> None:
        self._app(key).sequences.add(scope, packed, outcome)

    def put_response(self, tenant: bytes, name: str, value: bytes) -> None:
        self._models.shared.responses.put(tenant, name, value)

    async def responses(
        self, tenant: bytes, name: str | None, next_name: Callable[[bytes], str | None], most: int
    ) -> list[bytes]:
        return self._models.shared.responses.get_chain(tenant, name, next_name, most)

    def put_reply(self, key: int, tenant: bytes, reply_id: str, reply: StoredReply, on_disk: bool) -> None:
        self._replies(key).put(tenant, reply_id, reply, on_disk=on_disk)

    async def find_replies(self, key: int, tenant: bytes, reply_ids: set[str]) -> dict[str, StoredReply]:
        return await asyncio.to_thread(self._replies(key).find, tenant, reply_ids)

    async def restore_reply(self, key: int, tenant: bytes, reply_id: str, encrypted: str) -> None:
        await asyncio.to_thread(self._replies(key).restore, tenant, reply_id, encrypted)

    async def reply_secret(self, key: int) -> bytes:
        cipher = self._replies(key).cipher
        assert cipher
        return await asyncio.to_thread(cipher.load)

    # Requests that another process answers.

    async def serve(self, request: ForwardedRequest, exchange: int) -> Notes:
        return await self._site.serve_forwarded(request, self._responder(exchange))

    async def follow(self, key: StreamKey, request: ForwardedRequest, exchange: int) -> Notes | None:
        """Has the front end that holds the stream answer the request. Returns None if none does."""

        async def holder(other: DriverCalls) -> DriverCalls | None:
            return other if await other.link.ask(FrontEndCalls.has_stream, key) else None

        if not (owner := next(filter(None, await ask_each(self._others, holder)), None)):
            return None
        owner._followers[number := next(owner._numbers)] = self._responder(exchange)
        try:
            return await owner.link.ask(FrontEndCalls.serve, request, number)
        except LinkLostError as error:
            raise UnavailableError("the front end that held this stream is lost: send the request again") from error
        finally:
            del owner._followers[number]

    def respond(self, exchange: int, action: Action, arguments: tuple[Any, ...]) -> Awaitable[None]:
        if exchange not in self._followers:
            raise ConnectionResetError
        return self._followers[exchange](action, arguments)

    async def streams_of(self, tenant: bytes) -> list[dict[str, Any]]:
        found = await ask_each(self._others, lambda other: other.link.ask(FrontEndCalls.streams_of, tenant))
        return list(itertools.chain.from_iterable(found))

    async def end_stream(self, key: StreamKey, error: ApiError, before: int) -> None:
        await ask_each(self._others, lambda other: other.link.ask(FrontEndCalls.end_stream, key, error, before))

    @property
    def _others(self) -> list["DriverCalls"]:
        return [each for each in self._front_ends if each is not self]

    def _responder(self, exchange: int) -> Respond:
        return lambda action, arguments: self.link.ask(FrontEndCalls.respond, exchange, action, arguments)

    async def _hold(self, served: ServedModel, may_load: bool, answer: asyncio.Future[Lease | None]) -> None:
        try:
            async with self._models.using(served, may_load) as app:
                answer.set_result(Lease(self._attach(app), served.name, app.adapters.scales))
                await asyncio.Future()
        except Exception as error:
            if not answer.done():
                answer.set_exception(error)

    def _attach(self, app: AppState) -> int:
        async def close(key: int) -> None:
            self.link.tell(FrontEndCalls.close_model, key, await app.runtime.failure())
            app.runtime.supervisor.front_ends.discard(self._attachments.pop(key))

        if (key := self.key_of(app)) is None:
            key = next(self._numbers)
            self._attachments[key] = Attachment(self.link, self.number, key, app)
            self._closings.add(task := asyncio.create_task(close(key)))
            task.add_done_callback(self._closings.discard)
        return key

    def _attachment(self, key: int) -> Attachment:
        if key not in self._attachments:
            raise GenerationError("the model was unloaded")
        return self._attachments[key]

    def _app(self, key: int) -> AppState:
        return self._attachment(key).app

    def _replies(self, key: int) -> ReplyStore:
        replies = self._app(key).replies
        assert replies
        return replies
