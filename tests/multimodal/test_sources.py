"""What a URL may name, and what a file may hold. Every connection goes to a server of the test's, on loopback."""

import asyncio
import base64
import os
import socket
import struct
import zlib

import numpy as np
import pytest
from aiohttp import web
from PIL import Image

from tests.multimodal.support import CAT, file_of, noise
from warmslot.api.pipeline import image_sources
from warmslot.api.pipeline.image_sources import is_public, read_image
from warmslot.errors import InvalidRequestError
from warmslot.models.image_layouts import GridLayout
from warmslot.multimodal import pixels
from warmslot.settings import MediaSettings

PUBLIC, ANY = MediaSettings(fetches_images=True), MediaSettings(fetches_private_urls=True)
LAYOUT = GridLayout(8, 64, 6400)


async def refusal(url, settings):
    with pytest.raises(InvalidRequestError) as caught:
        await read_image(url, settings)
    return str(caught.value)


@pytest.fixture
async def site():
    """It listens on two loopback addresses, and lists the requests that it gets."""

    async def answer(request):
        requests.append(str(request.url))
        if "to" in request.query or request.path == "/loop":
            raise web.HTTPFound(request.query.get("to", "/loop"))
        if request.path in ("/endless", "/slow"):
            await (response := web.StreamResponse()).prepare(request)
            for _ in range(100):
                await response.write(b"x" * (100 if request.path == "/endless" else 1))
                await asyncio.sleep(0.01)
            return response
        return web.Response(
            body=b"x" * int(request.query.get("bytes", 3)), status=404 if "gone" in request.path else 200
        )

    requests, runner = [], web.ServerRunner(web.Server(answer, handler_cancellation=True))
    await runner.setup()
    for host in ("127.0.0.1", "127.0.0.2"):
        await web.TCPSite(runner, host, 0).start()
    yield *(f"http://{host}:{port}" for host, port in runner.addresses), requests
    await runner.cleanup()


async def test_nothing_is_fetched_or_read_without_a_flag(site, tmp_path):
    url, _, requests = site
    (tmp_path / "a.png").write_bytes(b"file")
    assert "--media-allow-urls" in await refusal(url, MediaSettings(media_path=str(tmp_path)))
    assert "--media-path" in await refusal(f"file://{tmp_path}/a.png", ANY)
    assert "must be base64, or a URL" in await refusal(f"{tmp_path}/a.png", MediaSettings(media_path=str(tmp_path)))
    assert not requests


async def test_a_private_address_is_refused_under_any_name(site, monkeypatch):
    url, _, requests = site
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *a, **k: look_up("127.0.0.1", *a, **k))
    for host in ("127.0.0.1", "pictures.test", "[::ffff:127.0.0.1]"):
        assert "not public" in await refusal(url.replace("127.0.0.1", host), PUBLIC)
    assert not requests
    assert await read_image(url.replace("127.0.0.1", "pictures.test"), ANY) == b"xxx"


async def test_each_redirect_is_checked(site, monkeypatch):
    url, other, requests = site
    monkeypatch.setattr(image_sources, "is_public", lambda address: address == "127.0.0.1")
    assert await read_image(f"{url}/?to=/there", PUBLIC) == b"xxx"
    assert "not public" in await refusal(f"{url}/?to={other}/", PUBLIC)
    assert not [request for request in requests if request.startswith(other)]
    assert "no valid http" in await refusal(f"{url}/?to=file:///a.png", ANY)
    assert "more than 5 times" in await refusal(f"{url}/loop", ANY)


async def test_a_fetch_is_bounded(site, monkeypatch):
    url, _, _ = site
    monkeypatch.setattr(image_sources, "MAX_FILE_BYTES", 250)
    assert len(await read_image(f"{url}/?bytes=250", ANY)) == 250
    assert "limit of 250 bytes" in await refusal(f"{url}/?bytes=251", ANY)
    assert "limit of 250 bytes" in await refusal(f"{url}/endless", ANY)
    assert "status 404" in await refusal(f"{url}/gone", ANY)
    assert "no valid http" in await refusal("http://", ANY)
    monkeypatch.setattr(image_sources, "FETCH_TIMEOUT_S", 0.05)
    assert "more than 0.05 s" in await refusal(f"{url}/slow", ANY)


def test_which_addresses_are_public():
    """Nothing is connected to."""
    private = "0.0.0.0 10.1.2.3 100.64.0.1 127.9.9.9 169.254.1.1 172.16.0.1 192.168.1.1 224.0.0.1 255.255.255.255"
    private += " :: ::1 ::10.0.0.1 ::ffff:10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2002:a00:1:: 2001::1 fc00::1 fe80::1%1"
    assert [address for address in f"{private} fec0::1 ff0e::1".split() if is_public(address)] == []
    assert all(map(is_public, ["93.184.216.34", "::ffff:93.184.216.34", "64:ff9b::5db8:d822", "2606:2800::1"]))


async def test_files_are_confined_to_the_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "media").mkdir()
    (tmp_path / "media-2").mkdir()
    for path in (folder / "a b.png", tmp_path / "secret.png", tmp_path / "media-2/secret.png"):
        path.write_bytes(path.name.encode())
    for name, target in {"in": "a b.png", "out": "../secret.png", "up": "..", "loop": "loop"}.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe")
    (tmp_path / "link").symlink_to(folder)
    settings = MediaSettings(media_path=str(tmp_path / "link"))
    for name in ("a b.png", "a%20b.png", "in", f"{folder}/a b.png"):
        assert await read_image(f"file://{name}", settings) == b"a b.png"
    outside = ["../secret.png", "%2e%2e/secret.png", "out", "up/secret.png", f"{tmp_path}/media-2/secret.png"]
    for name in (*outside, "loop", "pipe", "", "none.png", "a%00", "a" * 5000):
        assert await refusal(f"file://{name}", settings) == "there is no such file within --media-path"
    monkeypatch.setattr(image_sources, "MAX_FILE_BYTES", 6)
    assert "limit of 6 bytes" in await refusal("file://in", settings)


async def test_data_urls(monkeypatch):
    file = np.random.default_rng(0).bytes(400_000)
    for text in (base64.b64encode(file), base64.encodebytes(file), base64.b64encode(file).rstrip(b"=")):
        assert await read_image(f"DATA:image/png;charset=utf-8;base64,{text.decode()}", MediaSettings()) == file
        assert await read_image(text.decode().replace("\n", "\r\n\t"), MediaSettings()) == file
    for text in ("ab!d", "abcde", "äbcd"):
        assert "not valid base64" in await refusal(f"data:;base64,{text}", MediaSettings())
    assert "has the form" in await refusal("data:image/svg+xml,<svg/>", MediaSettings())
    monkeypatch.setattr(image_sources, "MAX_FILE_BYTES", 4)
    assert await read_image("data:;base64,YWJjZA==", MediaSettings()) == b"abcd"
    assert "limit of 4 bytes" in await refusal("data:;base64,YWJjZGU=", MediaSettings())


def claiming(width, height):
    """A PNG of a few bytes, whose header has that size."""
    file = file_of(noise(1, 1))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (claiming(8193, 8192), "8193 x 8192 pixels"),
        (claiming(70000, 1), "65535 a side"),
        (claiming(60000, 60000), "too many pixels"),
        (file_of(noise(64, 64))[:5000], "damaged"),
        (file_of(noise(64, 64), "JPEG")[:1000], "damaged"),
        (file_of(noise(8, 8), "TIFF"), "no PNG, JPEG"),
        (b"", "no PNG, JPEG"),
    ],
    ids=range(7),
)
def test_files_that_are_refused(file, message):
    with pytest.raises(InvalidRequestError, match=message):
        pixels.examine(file, LAYOUT)


def test_deep_grey_and_damaged_exif_are_read():
    grey = noise(16, 8).convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    files = [file_of(grey), file_of(deep), file_of(grey, exif=b"Exif\0\0not TIFF")]
    assert len({pixels.examine(file, LAYOUT).digest for file in files}) == 1


def test_a_photo_is_the_same_image_in_any_container():
    photo, turned = Image.open(CAT), Image.Exif()
    turned[0x0112] = 6
    sideways = photo.transpose(Image.Transpose.ROTATE_90)
    lossless = [CAT.read_bytes(), CAT.read_bytes() + b"a motion photo's video", file_of(photo, "BMP")]
    lossless += [file_of(sideways, kind, exif=turned, lossless=True, method=0) for kind in ("PNG", "WEBP")]
    assert len({pixels.examine(file, LAYOUT).digest for file in lossless}) == 1

    def seen(file):
        return pixels.views(pixels.examine(file, LAYOUT).data(file), LAYOUT).astype(int)

    for file in (
        file_of(photo.convert("CMYK"), "JPEG"),
        file_of(sideways, "JPEG", exif=turned, progressive=True),
        file_of(sideways, "MPO", exif=turned, save_all=True, append_images=[noise(9, 9)]),  # as phones write
        file_of(photo, "GIF"),
    ):
        assert np.abs(seen(file) - seen(lossless[0])).mean() < 3
