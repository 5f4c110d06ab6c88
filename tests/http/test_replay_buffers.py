"""The bounds on resumable streams and on slow readers, with handlers that are scripts."""

import asyncio
import random
import threading

import aiohttp
import msgspec
import pytest

from warmslot.api.http.errors import ApiError
from warmslot.api.resumable import streams
from warmslot.api.resumable.replay_buffer import RING_BYTES

PIECE = random.Random(0).randbytes(50_021)
SOCKET_BYTES = 16 * 2**20  # more than the kernel and the client hold between them


class Body(msgspec.Struct):
    stream: bool = False


class Source:
    """Sends `?pieces=` pieces, and then waits for `ending` if `?waits`."""

    def __init__(self):
        self.sent_bytes = 0
        self.ending = asyncio.Event()

    async def __call__(self, app, ctx):
        for _ in range(int(ctx.http_request.query["pieces"])):
            await ctx.send_events(PIECE)
            self.sent_bytes += len(PIECE)
            await asyncio.sleep(0)
        if "waits" in ctx.http_request.query:
            await self.ending.wait()

    async def held(self):
        """Waits until it has stopped sending."""
        before = -1
        while before != self.sent_bytes:
            before = self.sent_bytes
            await asyncio.sleep(0.1)


def start(server, name, query):
    return server.request("POST", f"/script?{query}", headers={"X-Conversation-Id": name})


async def lookup(server, *names):
    async with server.request("POST", "/v1/streams/lookup", json={"conversation_ids": names}) as answer:
        return {entry["conversation_id"]: entry for entry in await answer.json()}


async def until(server, name, condition):
    async with asyncio.timeout(60):
        while not condition(entry := (await lookup(server, name)).get(name)):  # noqa: ASYNC110 - a client polls
            await asyncio.sleep(0.01)
    return entry


def is_done(entry):
    return entry and entry["is_done"]


@pytest.mark.parametrize("name", ["", "recorded"])
async def test_a_reader_that_pauses_holds_only_its_own_stream_back_and_loses_nothing(scripted, name):
    server = await scripted(source := Source())
    async with start(server, name, "pieces=1000") as paused:
        await source.held()
        assert source.sent_bytes < RING_BYTES + SOCKET_BYTES
        async with start(server, "other", "pieces=200") as other:
            assert await other.read() == PIECE * 200
        assert await paused.read() == PIECE * 1000


async def test_a_stalled_connection_does_not_hold_back_the_one_that_resumes(scripted):
    server = await scripted(source := Source())
    async with start(server, "a", "pieces=1000") as stalled:
        await source.held()
        offset = source.sent_bytes - 7
        async with server.request("GET", f"/v1/stream/a?from={offset}") as resumed:
            assert await resumed.read() == (PIECE * 1000)[offset:]
        with pytest.raises(aiohttp.ClientError):
            await stalled.read()

    first_offset = 1000 * len(PIECE) - RING_BYTES
    async with server.request("GET", f"/v1/stream/a?from={first_offset}") as answer:
        assert await answer.read() == (PIECE * 1000)[first_offset:]
    async with server.request("GET", f"/v1/stream/a?from={first_offset - 1}") as answer:
        assert answer.status == 400


async def test_a_stalled_reader_is_dropped_and_then_a_stream_that_nobody_can_resume_is_ended(scripted):
    server = await scripted(Source(), timeout_s=0.2)
    (await start(server, "whole", "pieces=2&waits")).close()
    async with start(server, "overrun", "pieces=1000&waits"):
        size = (await until(server, "overrun", is_done))["total_bytes"]
    async with server.request("GET", f"/v1/stream/overrun?from={size - 200}") as answer:
        assert b"nobody followed it for 0.2 s" in await answer.read()
    assert not is_done((await lookup(server, "whole"))["whole"])


async def test_a_stream_is_ended_when_unfollowed_for_long_and_forgotten_later(scripted, monkeypatch):
    monkeypatch.setattr(streams, "MAX_UNFOLLOWED_S", 0.1)
    monkeypatch.setattr(streams, "RETENTION_S", 0.1)
    server = await scripted(Source(), timeout_s=0.1)
    async with start(server, "followed", "pieces=1&waits") as followed:
        await followed.content.readexactly(len(PIECE))
        (await start(server, "left", "pieces=1&waits")).close()
        await until(server, "left", lambda entry: not entry)
        assert not is_done((await lookup(server, "followed"))["followed"])


async def test_finished_streams_make_room_oldest_first_and_running_ones_never(scripted, monkeypatch):
    monkeypatch.setattr(streams, "MAX_STREAMS", 3)
    monkeypatch.setattr(streams, "MAX_FINISHED_BYTES", 5 * len(PIECE))
    server = await scripted(Source())
    steps = [
        ("a", "pieces=1&waits", "a"),
        ("b", "pieces=1", "ab"),
        ("c", "pieces=1", "abc"),
        ("d", "pieces=1", "acd"),  # by count
        ("e", "pieces=5", "ae"),  # and by bytes
        ("f", "pieces=1&waits", "aef"),
        ("g", "pieces=1&waits", "afg"),
        ("g", "pieces=1&waits", "afg"),
    ]
    for name, query, kept in steps:
        async with start(server, name, query) as answer:
            assert answer.status == 200
        if "waits" not in query:
            await until(server, name, is_done)
        assert set(await lookup(server, *"abcdefg")) == set(kept)
    async with start(server, "h", "pieces=1") as answer:
        assert answer.status == 429


async def test_a_failure_before_the_first_byte_is_a_plain_error_and_leaves_nothing(scripted):
    async def handler(app, ctx):
        await ctx.claim_stream_id(streamed=True)
        raise ApiError(429, "the queue is full")

    server = await scripted(handler)
    async with start(server, "a", "") as answer:
        assert (answer.status, (await answer.json())["error"]["message"]) == (429, "the queue is full")
    assert await lookup(server, "a") == {}


@pytest.mark.parametrize("streamed", [True, False])
async def test_only_a_stream_survives_a_client_that_leaves_while_its_body_is_parsed(scripted, streamed):
    parsing, may_go_on, ended = threading.Event(), threading.Event(), asyncio.Event()
    seen = []

    async def handler(app, ctx):
        seen.append(ctx.connection)
        try:
            await ctx.parse(Body, lambda body: (parsing.set(), may_go_on.wait(60)))
            await ctx.send_events(PIECE)
        finally:
            ended.set()

    server = await scripted(handler)
    body, headers = {"stream": streamed, "padding": "x" * 10**4}, {"X-Conversation-Id": "a"}
    asking = asyncio.ensure_future(server.request("POST", "/script", json=body, headers=headers))
    await asyncio.to_thread(parsing.wait, 60)
    asking.cancel()
    await until(server, "a", lambda _: seen[0].drop_reason)
    may_go_on.set()
    await ended.wait()
    assert list(await lookup(server, "a")) == ["a"] * streamed


async def test_shutting_down_ends_every_follower_in_the_dialects_words(scripted):
    async def handler(app, ctx):
        ctx.failure = lambda error: b" %d" % error.status
        await ctx.send_events(b"begun")
        await asyncio.Event().wait()

    server = await scripted(handler)
    async with start(server, "a", "") as first, server.request("GET", "/v1/stream/a?from=2") as second:
        await server.close()
        assert (await first.read(), await second.read()) == (b"begun 503", b"gun 503")
