"""Guards a server without keys against DNS rebinding.

A site can point its own name at 127.0.0.1. To the browser its page then has this server's origin, and only the Host
header gives it away.
"""

import re
import socket
from fnmatch import fnmatchcase
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

from aiohttp import web

from warmslot.api.http.errors import ApiError
from warmslot.settings import HttpSettings

HOSTS_FILE = Path("/etc/hosts")

_PRIVATE_NAMES = ("localhost", "*.localhost", "*.internal")  # reserved, so no site can own one


class HostGuard:
    def __init__(self, settings: HttpSettings) -> None:
        self._is_needed = not settings.api_keys and "*" not in settings.cors_origins
        self._patterns = [*_PRIVATE_NAMES, *map(_name, settings.allowed_hosts)]
        machine = socket.gethostname()
        short = machine.partition(".")[0]
        origins = (origin.partition("://")[2].rstrip("/") for origin in settings.cors_origins)
        self._names = set(map(_name, (machine, short, f"{short}.local", *settings.hosts, *origins, *_pinned_names())))

    def check(self, request: web.Request) -> None:
        """Raises a 403 if the request came to a loopback address under a name that a site could own."""
        if not self._is_needed or not _came_to_loopback(request):
            return
        name = _name(request.headers.get("Host", ""))
        if not name or name in self._names or _address(name) or any(fnmatchcase(name, each) for each in self._patterns):
            return
        raise ApiError(
            403,
            f"this server has no API key, so it does not answer to the host name {name[:100]!a} (DNS rebinding); "
            "behind a proxy or a tunnel, add the name to --allowed-hosts or set --api-key",
        )


def _name(host: str) -> str:
    """Takes off the port, an IPv6 address's brackets and a final dot."""
    return re.sub(r":[0-9]*\Z", "", host.lower()).strip("[]").removesuffix(".")


def _address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(text)
    except ValueError:
        return None


def _came_to_loopback(request: web.Request) -> bool:
    """Returns False for a Unix socket, which no browser can reach and which has a path in place of an address."""
    local = request.protocol.sockname
    address = _address(local[0]) if isinstance(local, tuple) else None
    return address is not None and (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _pinned_names() -> list[str]:
    """Lists the names that the hosts file gives to loopback addresses. DNS cannot move those."""
    try:
        lines = HOSTS_FILE.read_text(errors="replace").splitlines()
    except OSError:
        return []
    entries = filter(None, (line.partition("#")[0].split() for line in lines))
    return [name for address, *names in entries if address.startswith("127.") or address == "::1" for name in names]
