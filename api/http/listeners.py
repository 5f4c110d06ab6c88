"""Opens the TCP and Unix sockets that --host and --port name."""

import errno
import os
import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from warmslot.errors import StartupError
from warmslot.settings import HttpSettings

_BACKLOG = 1024
_FREE_PORT_ATTEMPTS = 5
_NO_SUCH_ADDRESS = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


class Listeners:
    """Listens on all the hosts, or raises StartupError and listens on none."""

    def __init__(self, hosts: Sequence[str], port: int, scheme: str = "http") -> None:
        self._scheme = scheme
        self.sockets: list[socket.socket] = []
        self.urls: list[str] = []  # those of TCP come first, since every client can use them
        self._files: dict[Path, os.stat_result] = {}
        try:
            self._listen_on_port([host for host in hosts if not is_socket_path(host)], port)
            for path in filter(is_socket_path, hosts):
                self._listen_on_path(path)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Removes the socket files too, except any that another server has replaced."""
        while self._files:
            path, own = self._files.popitem()
            with suppress(OSError):
                if os.path.samestat(path.lstat(), own):
                    path.unlink()
        while self.sockets:
            self.sockets.pop().close()

    def _listen_on_port(self, hosts: list[str], port: int) -> None:
        """Retries port 0, since the free port that the first address gets may be taken on another address."""
        for _ in range(0 if port else _FREE_PORT_ATTEMPTS - 1):
            with suppress(_AddressInUseError):
                return self._bind_hosts(hosts, port)
            self.close()
        return self._bind_hosts(hosts, port)

    def _bind_hosts(self, hosts: list[str], port: int) -> None:
        bound: set[str] = set()
        for host in hosts:
            with _failing_as(_authority(host, port)):
                found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
                for number, (family, *_, (address, _, *scope)) in enumerate(found, 1):
                    if address in bound:
                        continue
                    try:
                        listener = socket.create_server((address, port, *scope), family=family, backlog=_BACKLOG)
                    except OSError as error:
                        # A name may have an address that the machine lacks, as localhost has ::1 without IPv6.
                        has_other = number < len(found) or any(each[4][0] in bound for each in found)
                        if error.errno in _NO_SUCH_ADDRESS and has_other:
                            continue
                        raise
                    self.sockets.append(listener)
                    bound.add(str(address))
                    port = listener.getsockname()[1]
        self.urls = [f"{self._scheme}://{_authority(host, port)}" for host in hosts]

    def _listen_on_path(self, name: str) -> None:
        """Binds by the name as it was given, since a socket's path may have only about 100 bytes."""
        with _failing_as(name):
            if (path := Path(name).absolute()).is_symlink() or (path.exists() and not path.is_socket()):
                raise StartupError(f"cannot listen on {name}: it exists, and is not a socket")
            if _is_stale(name):
                path.unlink()
            self.sockets.append(listener := socket.socket(socket.AF_UNIX))
            listener.bind(name)
            self._files[path] = path.stat()
            listener.listen(_BACKLOG)
        self.urls.append(f"unix://{path}")


class _AddressInUseError(StartupError):
    pass


def tls_context(settings: HttpSettings) -> ssl.SSLContext | None:
    if not settings.ssl_cert_file:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.ssl_cert_file, settings.ssl_key_file, password="")  # never ask at a terminal
    except OSError as error:
        needs = "they must be PEM files that belong together, and the key must have no passphrase"
        cause = needs if isinstance(error, ssl.SSLError) else error.strerror
        raise StartupError(f"cannot use --ssl-cert-file and --ssl-key-file: {cause}") from None
    return context


def is_socket_path(host: str) -> bool:
    return host.endswith(".sock") or "/" in host


def _authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _is_stale(path: str) -> bool:
    """Tells whether nothing listens on a socket file, as after its server was killed."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(path) == errno.ECONNREFUSED


@contextmanager
def _failing_as(address: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        code, cause = getattr(error, "errno", None), getattr(error, "strerror", None) or error
        kind = _AddressInUseError if code == errno.EADDRINUSE else StartupError
        # A resolver's codes are negative, and its own text names them.
        raise kind(f"cannot listen on {address}: {os.strerror(code) if code and code > 0 else cause}") from None
