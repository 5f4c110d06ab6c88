"""Connects each device to the front end, and nobody else.

A device gets a secret of its own through Ray, good for one connection. Each side proves that it has the secret by an
HMAC of the other's random challenge, so it never crosses this socket. The frames that follow are not encrypted.
"""

import asyncio
import hmac
import logging
import os
import secrets
import socket
from collections.abc import Callable
from typing import Any, NamedTuple, TextIO

from warmslot.errors import StartupError

logger = logging.getLogger("warmslot.runtime")

TOKEN_BYTES = 32  # the size of a secret, of a challenge and of a proof
HANDSHAKE_TIMEOUT_S = 30
MAX_HANDSHAKES = 256
STDERR = 2


def _proof(secret: bytes, role: bytes, challenge: bytes) -> bytes:
    return hmac.digest(secret, role + challenge, "sha256")


class Credentials(NamedTuple):
    """The address of the token socket, and the secret with which one device may connect to it once."""

    family: socket.AddressFamily
    address: Any
    secret: bytes

    def connect(self) -> tuple[socket.socket, TextIO | None]:
        """Returns the connection and, on one machine, the front end's stderr, so a progress bar sees the terminal."""
        connection, challenge = socket.socket(self.family), secrets.token_bytes(TOKEN_BYTES)
        connection.settimeout(HANDSHAKE_TIMEOUT_S)
        try:
            connection.connect(self.address)
            connection.sendall(challenge + _proof(self.secret, b"device", _read_token(connection)))
            if not hmac.compare_digest(_read_token(connection), _proof(self.secret, b"front end", challenge)):
                raise ConnectionRefusedError("it refused this device, or lacks the secret")
        except OSError as error:
            connection.close()
            raise StartupError(f"cannot reach the front end at {self.address} (see --token-port): {error}") from error
        connection.settimeout(None)
        if self.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return connection, None
        _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
        return connection, os.fdopen(descriptors[0], "w", buffering=1, errors="backslashreplace")


def _read_token(connection: socket.socket) -> bytes:
    token = b""
    while len(token) < TOKEN_BYTES and (piece := connection.recv(TOKEN_BYTES - len(token))):
        token += piece
    return token


def listen_for_devices(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise StartupError(f"cannot listen on --token-port {port}: {error.strerror}") from error


class TokenSocketServer:
    """Accepts connections, and hands each one that proves a secret to the protocol for which it was issued."""

    def __init__(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listener = listener
        self._expected: dict[bytes, asyncio.BaseProtocol] = {}  # by secret
        self._handshakes: dict[asyncio.Task[None], None] = {}  # oldest first
        self._accepting = asyncio.create_task(self._accept())

    def issue(self, protocol: asyncio.BaseProtocol) -> tuple[Credentials, Callable[[], object]]:
        """Returns new credentials, and a function that revokes them."""
        self._expected[secret := secrets.token_bytes(TOKEN_BYTES)] = protocol
        credentials = Credentials(self._listener.family, self._listener.getsockname(), secret)
        return credentials, lambda: self._expected.pop(secret, None)

    async def close(self) -> None:
        tasks = [self._accepting, *self._handshakes]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        self._listener.close()

    async def _accept(self) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # out of descriptors, for now
                await asyncio.sleep(1)
                continue
            self._handshakes[task := asyncio.create_task(self._handshake(connection))] = None
            task.add_done_callback(self._handshakes.pop)
            await asyncio.sleep(0)
            if len(self._handshakes) > MAX_HANDSHAKES:
                next(iter(self._handshakes)).cancel()

    async def _handshake(self, connection: socket.socket) -> None:
        with connection:
            try:
                protocol = await asyncio.wait_for(self._identify(connection), HANDSHAKE_TIMEOUT_S)
                if connection.family == socket.AF_UNIX:
                    socket.send_fds(connection, [b"!"], [STDERR])
                else:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, connection.dup())
            except OSError as error:
                logger.debug("refused a connection to the token socket: %r", error)

    async def _identify(self, connection: socket.socket) -> asyncio.BaseProtocol:
        loop, answer = asyncio.get_running_loop(), b""
        await loop.sock_sendall(connection, challenge := secrets.token_bytes(TOKEN_BYTES))
        while len(answer) < 2 * TOKEN_BYTES:
            if not (piece := await loop.sock_recv(connection, 2 * TOKEN_BYTES - len(answer))):
                raise ConnectionResetError
            answer += piece
        for secret in self._expected:
            if hmac.compare_digest(answer[TOKEN_BYTES:], _proof(secret, b"device", challenge)):
                protocol = self._expected.pop(secret)
                await loop.sock_sendall(connection, _proof(secret, b"front end", answer[:TOKEN_BYTES]))
                return protocol
        raise PermissionError("the peer lacks the secret")
