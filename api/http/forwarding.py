"""Lets one process run the handler of a request whose client is connected to another."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal, NamedTuple, cast

from aiohttp import web
from multidict import MultiDict

from warmslot.api.http.connection import Connection
from warmslot.api.http.context import MAX_BODY_BYTES, RequestContext

Action = Literal["send", "begin_events", "send_events", "drop"]
Respond = Callable[[Action, tuple[Any, ...]], Awaitable[None]]
"""Calls a method of the client's `Connection`, whether or not it is awaited."""


class ForwardedRequest(NamedTuple):
    """Has those parts of aiohttp's request that handlers read."""

    route: str
    method: str
    path: str
    query: MultiDict[str]
    match_info: dict[str, str]
    headers: dict[str, str]
    body: bytearray
    api_key: str

    @classmethod
    async def of(cls, ctx: RequestContext) -> "ForwardedRequest":
        """Reads the body only of a POST. No other handler takes one, and some of them need no key."""
        request = ctx.http_request
        body = await ctx.connection.read(MAX_BODY_BYTES) if request.method == "POST" else bytearray()
        parts = request.method, request.path, MultiDict(request.query), dict(request.match_info)
        return cls(ctx.route, *parts, {}, body, ctx.api_key)


class Notes(NamedTuple):
    """What a handler has left for the request's line in the log."""

    model_name: str
    summary: str


class ForwardedConnection(Connection):
    """Stands for the client's connection. Its own `response` is never sent, and only says what has been."""

    def __init__(self, request: ForwardedRequest, respond: Respond) -> None:
        super().__init__(cast(web.Request, request), 0)
        self._body, self._respond, self._has_begun = request.body, respond, False

    @property
    def has_begun(self) -> bool:
        return self._has_begun

    async def read(self, max_bytes: int) -> bytearray:
        return self._body

    async def send(self, data: bytes, status: int, headers: dict[str, str]) -> None:
        await self._respond("send", (data, status, headers))

    async def begin_events(self) -> None:
        self._has_begun = True
        await self._respond("begin_events", ())

    async def send_events(self, data: bytes) -> None:
        self._has_begun = True
        await self._respond("send_events", (data,))

    def drop(self, drop_reason: str) -> ConnectionError:
        self._respond("drop", (drop_reason,))
        return ConnectionResetError()


async def act(connection: Connection, action: Action, arguments: tuple[Any, ...]) -> None:
    """Carries out on the client's connection what a `ForwardedConnection` was asked to."""
    if action == "drop":
        connection.drop(*arguments)
    else:
        await getattr(connection, action)(*arguments)
