"""The token socket, over TCP on the loopback."""

import asyncio
import socket

import msgpack
import pytest
import pytest_asyncio

from warmslot.actors.transport.token_server import TokenSocketServer
from warmslot.actors.transport.token_socket import FrontEnd
from warmslot.engine.messages import RequestFailure
from warmslot.errors import StartupError

FRAME = msgpack.packb(RequestFailure(7, "x" * 100)._asdict())


@pytest_asyncio.fixture
async def line():
    board, heard = TokenSocketServer(socket.create_server(("127.0.0.1", 0))), asyncio.Queue()
    credentials, withdraw = board.invite(channel := FrontEnd(heard.put_nowait))
    yield credentials, withdraw, heard
    channel.close()
    await board.close()


async def test_only_a_peer_with_the_secret_is_heard_and_only_once(line):
    credentials, _, heard = line
    with pytest.raises(StartupError, match="refused this device"):
        await asyncio.to_thread(credentials._replace(secret=bytes(32)).accept)
    with socket.create_connection(credentials.address) as blunt, socket.create_connection(credentials.address):
        blunt.sendall(FRAME)  # and the other stays silent
        connection, _ = await asyncio.to_thread(credentials.accept)
    with connection:
        assert heard.empty()
        connection.sendall(FRAME)
        assert (await asyncio.wait_for(heard.get(), 30)).request_id == 7 and heard.empty()
        with pytest.raises(StartupError, match="refused this device"):
            await asyncio.to_thread(credentials.accept)


async def test_a_withdrawn_credentials_is_void(line):
    credentials, withdraw, _ = line
    withdraw()
    with pytest.raises(StartupError, match="refused this device"):
        await asyncio.to_thread(credentials.accept)


async def test_a_device_refuses_a_front_end_without_the_secret(line):
    async def pretend(reader, writer):
        writer.write(bytes(64))
        await reader.read()
        writer.close()

    async with await asyncio.start_server(pretend, "127.0.0.1", 0) as server:
        with pytest.raises(StartupError, match="lacks the secret"):
            await asyncio.to_thread(line[0]._replace(address=server.sockets[0].getsockname()).accept)
