"""`start`, `connect` and the client that they give."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Hashable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Self

import aiohttp

from warmslot.client.body import Prompt, build_request
from warmslot.client.child import ChildServer
from warmslot.client.chunks import Chunk, read_chunk
from warmslot.client.generation import Generation, Transfer
from warmslot.errors import GenerationError, InvalidRequestError, WarmslotError
from warmslot.flags.parsing import parse_flags

_CONNECT_TIMEOUT_S = 30
_LOADING_POLL_S = 0.1
_UNIX = "unix://"


class Client:
    """A connection to a server, made by `start` or `connect`. It belongs to the event loop that made it."""

    def __init__(self, url: str, api_key: str | None, child: ChildServer | None = None) -> None:
        path = url[len(_UNIX) :] if url.lower().startswith(_UNIX) else None
        self.url = url if path else url.rstrip("/").removesuffix("/v1")
        self._base = "http://localhost" if path else self.url
        connector = partial(aiohttp.UnixConnector, path) if path else aiohttp.TCPConnector
        self._child = child
        self._transfers: dict[Transfer, Hashable] = {}  # the conversation of each transfer under way
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            connector=connector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S),
        )

    def generate(
        self, prompt: Prompt, *, conversation: Hashable = None, logprobs: int = 0, **options: Any
    ) -> Generation:
        """Starts a reply to text, token ids or chat messages. `options` are the request's other fields.

        An unfinished reply in the same `conversation` is cancelled, and ends with finish_reason "replaced".
        """
        if self._session.closed:
            raise GenerationError("the client is closed")
        path, body = build_request(prompt, logprobs, options)
        replaced = [old for old, its in self._transfers.items() if conversation is not None and its == conversation]
        for old in replaced:
            old.interrupt(Chunk(finish_reason="replaced"))
        transfer = Transfer(partial(self._complete, path, body, [old.task for old in replaced]))
        self._transfers[transfer] = conversation
        transfer.task.add_done_callback(lambda _: self._transfers.pop(transfer))
        return Generation(transfer)

    async def close(self) -> None:
        """Stops this client's generations, and the server if `start` made it."""
        for transfer in self._transfers:
            transfer.interrupt(GenerationError("the client was closed"))
        try:
            await self._session.close()
        finally:
            if self._child:
                await self._child.stop()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _complete(
        self, path: str, body: bytes, replaced: list[asyncio.Task[None]], deliver: Callable[[Chunk], None]
    ) -> None:
        if replaced:
            await asyncio.wait(replaced)  # so that the server hears of the cancellation first
        async with self._request("POST", path, body) as response:
            async for event in _events(response):
                if "error" in event:
                    raise _error(event["error"])
                if event["choices"] and ((chunk := read_chunk(event)).text or chunk.tokens or chunk.finish_reason):
                    deliver(chunk)

    @asynccontextmanager
    async def _request(self, method: str, path: str, body: bytes | None) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = {"Content-Type": "application/json"}
        try:
            async with self._session.request(method, self._base + path, data=body, headers=headers) as response:
                if not response.ok:
                    raise await _refusal(response)
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise GenerationError(f"no answer from {self.url}: {error}") from error

    async def _wait_until_ready(self) -> None:
        try:
            while await self._health() == 503:  # noqa: ASYNC110
                await asyncio.sleep(_LOADING_POLL_S)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise WarmslotError(f"cannot reach {self.url}: {error}") from error
        async with self._request("GET", "/props", None):  # unlike /health, it checks the key
            pass

    async def _health(self) -> int:
        async with self._session.get(f"{self._base}/health") as response:
            return response.status


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    """Yields the server-sent events. It splits the lines itself, as aiohttp limits their length."""
    unread = b""
    async for data in response.content.iter_any():
        *lines, unread = (unread + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data:"))


async def _refusal(response: aiohttp.ClientResponse) -> WarmslotError:
    try:
        return _error(json.loads(await response.read())["error"])
    except (ValueError, KeyError, TypeError):  # from a proxy, perhaps
        return _error({"code": response.status, "message": f"{response.url} answered {response.status}"})


def _error(error: dict[str, Any]) -> WarmslotError:
    is_requests_fault = error["code"] < 500 and error["code"] != 429
    return (InvalidRequestError if is_requests_fault else GenerationError)(error["message"])


class Opening:
    """Opens a `Client` when it is awaited, or entered with `async with`."""

    def __init__(self, open_client: Callable[[], Awaitable[Client]]) -> None:
        self._open = open_client

    def __await__(self) -> Generator[Any, None, Client]:
        return self._open().__await__()

    async def __aenter__(self) -> Client:
        self._client = await self._open()
        return self._client

    async def __aexit__(self, *exception: object) -> None:
        await self._client.close()


def connect(url: str = "http://127.0.0.1:8080", *, api_key: str | None = None) -> Opening:
    """Attaches to a running server, waiting while it loads its model."""

    async def attach() -> Client:
        if not url.lower().startswith(("http://", "https://", _UNIX)):
            raise WarmslotError(f"expected a URL such as http://127.0.0.1:8080 or unix:///run/llm.sock, got {url!r}")
        client = Client(url, api_key)
        try:
            await client._wait_until_ready()
        except BaseException:
            await client.close()
            raise
        return client

    return Opening(attach)


def start(model: str | os.PathLike[str] | None = None, *flags: str | int | float | os.PathLike[str]) -> Opening:
    """Starts a server on a free loopback port, with `warmslot serve`'s flags. Raises StartupError."""
    arguments = [str(word) for word in (flags if model is None else ("--model", model, *flags))]

    async def launch() -> Client:
        settings, _ = parse_flags(arguments, os.environ)
        child = ChildServer(arguments)
        try:
            return Client(await child.url(), next(iter(settings.http.api_keys), None), child)
        except BaseException:
            await child.stop()
            raise

    return Opening(launch)
