"""The token socket, over TCP on the loopback."""

import asyncio
import socket

import msgpack
import pytest
import pytest_asyncio

from warmslot.actors.transport.token_server import TokenSocketServer
from warmslot.actors.transport.token_socket import DeviceEnd, Frame, FrontEnd
from warmslot.engine.messages import ActionResult, RequestFailure
from warmslot.errors import StartupError
from warmslot.requests import EngineOutput

FRAME = msgpack.packb((Frame.FAILURE, RequestFailure(7, "x" * 100)))


@pytest_asyncio.fixture
async def line():
    server, heard = TokenSocketServer(socket.create_server(("127.0.0.1", 0))), asyncio.Queue()
    credentials, revoke = server.issue(channel := FrontEnd(lambda news, _: heard.put_nowait(news)))
    yield credentials, revoke, heard, channel
    channel.close()
    await server.close()


async def test_only_a_peer_with_the_secret_is_heard_and_only_once(line):
    credentials, _, heard, _ = line
    with pytest.raises(StartupError, match="refused this device"):
        await asyncio.to_thread(credentials._replace(secret=bytes(32)).connect)
    with socket.create_connection(credentials.address) as blunt, socket.create_connection(credentials.address):
        blunt.sendall(FRAME)  # and the other stays silent
        connection, _ = await asyncio.to_thread(credentials.connect)
    with connection:
        assert heard.empty()
        connection.sendall(FRAME)
        assert (await asyncio.wait_for(heard.get(), 30)).request_id == 7 and heard.empty()
        with pytest.raises(StartupError, match="refused this device"):
            await asyncio.to_thread(credentials.connect)


async def test_revoked_credentials_are_void(line):
    credentials, revoke, *_ = line
    revoke()
    with pytest.raises(StartupError, match="refused this device"):
        await asyncio.to_thread(credentials.connect)


async def test_a_device_refuses_a_front_end_without_the_secret(line):
    async def pretend(reader, writer):
        writer.write(bytes(64))
        await reader.read()
        writer.close()

    async with await asyncio.start_server(pretend, "127.0.0.1", 0) as server:
        with pytest.raises(StartupError, match="lacks the secret"):
            await asyncio.to_thread(line[0]._replace(address=server.sockets[0].getsockname()).connect)


async def test_each_kind_of_frame_arrives_as_what_was_sent(line):
    credentials, _, heard, front_end = line
    connection, _ = await asyncio.to_thread(credentials.connect)
    with connection:
        device = DeviceEnd(connection)
        output = EngineOutput._make(range(len(EngineOutput._fields)))
        sent = [output, RequestFailure(1, "", True), ActionResult(2, 3, 4)]
        device.queue_outputs([output])
        device.queue_news(sent[1])
        device.queue_news(sent[2])
        device.exchange(wait=False)
        found = [await asyncio.wait_for(heard.get(), 30) for _ in sent]
        assert [(type(each), each) for each in found] == [(type(each), each) for each in sent]

        front_end.ping()  # sends nothing, as the device has just been heard
        front_end.ping()
        front_end.acknowledge(1, 32, 2)
        front_end.halt([1, 2])
        receipts = []
        async with asyncio.timeout(30):
            assert front_end.unanswered_pings == 1
            while front_end.unanswered_pings or len(receipts) < 3:
                receipts += device.exchange(wait=False)
                await asyncio.sleep(0.01)
        assert receipts == [(1, 32, 2), (1, None, 0), (2, None, 0)] and heard.empty()
