"""Reads the file that an image's URL stands for. Only inline data is read, unless a flag allows more."""

import asyncio
import base64
import os
import socket
import stat
from ipaddress import IPv6Address, IPv6Network, ip_address
from pathlib import Path
from urllib.parse import unquote

import aiohttp

from warmslot.errors import InvalidRequestError
from warmslot.settings import MediaSettings

MAX_FILE_BYTES = 32 << 20
MAX_REDIRECTS = 5
FETCH_TIMEOUT_S = 20

_SLICE_CHARS = 1 << 18  # decoded at a time, under the GIL
_UNICAST, _NAT64 = IPv6Network("2000::/3"), IPv6Network("64:ff9b::/96")


async def read_image(url: str, settings: MediaSettings) -> bytes:
    scheme = url[:8].partition(":")[0].lower()
    if scheme == "data":
        return await asyncio.to_thread(_inline, url)
    if scheme == "file":
        if not settings.media_path:
            raise InvalidRequestError("this server reads no files; send a data URL, or start it with --media-path")
        return await asyncio.to_thread(_local, url, settings.media_path)
    if scheme not in ("http", "https"):
        complaint = "it must be base64, or a URL that starts with data:, file://, http:// or https://"
        return await asyncio.to_thread(_from_base64, url, complaint)
    if not (settings.fetches_images or settings.fetches_private_urls):
        raise InvalidRequestError("this server fetches no URLs; send a data URL, or start it with --media-allow-urls")
    return await _remote(url, settings.fetches_private_urls)


def is_public(address: str) -> bool:
    """Says whether an address is public. An IPv6 address that stands for an IPv4 one is judged as that."""
    parsed = ip_address(address)
    if isinstance(parsed, IPv6Address):
        if inner := ip_address(parsed.packed[-4:]) if parsed in _NAT64 else parsed.ipv4_mapped or parsed.sixtofour:
            return is_public(str(inner))
        if parsed not in _UNICAST:
            return False
    return parsed.is_global and not parsed.is_multicast


def _inline(url: str) -> bytes:
    """Decodes a data URL. Its declared media type is ignored, as clients often get it wrong."""
    head, _, text = url.partition(",")
    if not head.lower().endswith(";base64"):
        raise InvalidRequestError("a data URL has the form data:image/png;base64,...")
    return _from_base64(text, "its data is not valid base64")


def _from_base64(text: str, complaint: str) -> bytes:
    for space in " \t\r\n":
        text = text.replace(space, "")
    text += "=" * (-len(text) % 4)
    _require_small(len(text) // 4 * 3 - text.count("=", -2))
    try:
        starts = range(0, len(text), _SLICE_CHARS)
        return b"".join([base64.b64decode(text[at : at + _SLICE_CHARS], validate=True) for at in starts])
    except ValueError:
        raise InvalidRequestError(complaint) from None


def _local(url: str, folder: str) -> bytes:
    """Reads a file within the folder. All failures share one message, which reveals nothing of what lies outside."""
    try:
        root = Path(folder).resolve()
        path = (root / unquote(url[len("file:") :].removeprefix("//"))).resolve()
        if path.is_relative_to(root):
            with open(path, "rb", opener=_open_without_waiting) as file:
                if stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
                    _require_small(status.st_size)
                    return file.read(status.st_size)
    except (OSError, ValueError, RuntimeError):  # the last two: a null character, and a loop of links
        pass
    raise InvalidRequestError("there is no such file within --media-path")


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


def _public_socket(target: aiohttp.AddrInfoType) -> socket.socket:
    """Refuses a private address. Every connection starts here, after any lookup or redirect."""
    family, kind, protocol, _, address = target
    if not is_public(str(address[0])):
        raise OSError("its address is not public, and the server has no --media-allow-private-urls")
    return socket.socket(family, kind, protocol)


async def _remote(url: str, allows_private: bool) -> bytes:
    """Fetches a URL with no proxy, cookies or compression."""
    connector = aiohttp.TCPConnector(socket_factory=None if allows_private else _public_socket)
    headers = {"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": "warmslot"}
    try:
        async with (
            aiohttp.ClientSession(
                connector=connector, headers=headers, cookie_jar=aiohttp.DummyCookieJar(), auto_decompress=False
            ) as session,
            asyncio.timeout(FETCH_TIMEOUT_S),
            session.get(url, max_redirects=MAX_REDIRECTS + 1) as response,
        ):
            if response.status != 200:
                raise InvalidRequestError(f"its URL answered with status {response.status}")
            _require_small(response.content_length or 0)
            file = bytearray()
            async for piece in response.content.iter_any():
                file += piece
                _require_small(len(file))
            return bytes(file)
    except TimeoutError:
        cause = f"it took more than {FETCH_TIMEOUT_S} s"
    except aiohttp.TooManyRedirects:
        cause = f"it redirects more than {MAX_REDIRECTS} times"
    except aiohttp.ClientConnectorError as error:
        cause = error.os_error.strerror or str(error.os_error)
    except aiohttp.ClientResponseError:  # its message quotes what the other side sent
        cause = "the answer is not HTTP"
    except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError, ValueError):
        cause = "it, or where it redirects to, is no valid http or https URL"
    except (aiohttp.ClientError, OSError):
        cause = "the connection broke"
    raise InvalidRequestError(f"its URL cannot be fetched: {cause[:300]}")


def _require_small(count: int) -> None:
    if count > MAX_FILE_BYTES:
        raise InvalidRequestError(f"it is larger than the limit of {MAX_FILE_BYTES} bytes")
