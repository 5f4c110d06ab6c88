import contextlib
from types import SimpleNamespace

import aiohttp
import openai
import pytest

from tests.http.wire import CRAMPED_DISK_MIN_TOKENS, CRAMPED_KEYS, CRAMPED_POOL_TOKENS, PAGE_ORIGIN, SMOL, TINY_KEY, key
from tests.server import Server
from tests.tiny_models import write_tiny_model
from warmslot.actors.supervision.runtime import Health
from warmslot.api.http.routes import ROUTES, Route
from warmslot.api.http.server import HttpServer
from warmslot.api.router.dispatch import waking
from warmslot.settings import Settings


@pytest.fixture(scope="package")
def smol():
    with Server("-m", SMOL, "--quantize", "q8_0", "-c", 8192, "--embeddings") as server:
        yield server


@pytest.fixture(scope="package")
def slot_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cramped") / "slots"
    folder.mkdir()
    return folder


@pytest.fixture(scope="package")
def trace_file(slot_folder):
    return slot_folder.parent / "trace"


@pytest.fixture(scope="package")
def cramped(slot_folder, trace_file):
    """Two slots on a small pool, with every tier, several tenants and context shift."""
    flags = ["-np", 2, "-kvu", "-c", CRAMPED_POOL_TOKENS, "--cache-ram", 256, "--context-shift"]
    flags += ["--kv-disk-dir", slot_folder.parent / "disk", "--kv-cache-min-tokens", CRAMPED_DISK_MIN_TOKENS]
    flags += ["--slot-save-path", slot_folder, "--api-key", ",".join(CRAMPED_KEYS), "--metrics", "--trace", trace_file]
    with Server("-m", SMOL, "--quantize", "q8_0", *flags) as server:
        server.headers = key(CRAMPED_KEYS[0])
        yield server


@pytest.fixture
def client(smol):
    with openai.OpenAI(base_url=f"{smol.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="package")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="package")
def tiny(tiny_model):
    """Random weights over bytes, so its replies are full of invalid and split UTF-8."""
    flags = ["-np", 2, "-t", 1, "-n", 24, "--timeout", 3, "--top-k", 200, "--temp", 5, "-a", "team/tiny,small"]
    with Server("-m", tiny_model, *flags, "--embeddings", "--api-key", f"other,{TINY_KEY}") as server:
        server.headers = key(TINY_KEY)
        yield server


@pytest.fixture(scope="package")
def pinged(tiny_model):
    """One slot whose replies can be endless, with pings, tenants and a second origin."""
    flags = [
        "-np",
        1,
        "-c",
        2048,
        "-t",
        1,
        "--context-shift",
        "--sse-ping-interval",
        0.2,
        "--cors-origins",
        PAGE_ORIGIN,
    ]
    with Server("-m", tiny_model, *flags, "--api-key", f"other,{TINY_KEY}") as server:
        server.headers = key(TINY_KEY)
        yield server


@pytest.fixture
async def scripted(monkeypatch):
    """Starts a server with no model, on which `handler` answers POST /script."""
    async with contextlib.AsyncExitStack() as cleanup:

        async def start(handler=None, **settings):
            monkeypatch.setitem(ROUTES, "/script", Route({"POST": waking(handler)}))
            server = await HttpServer.bind(given := Settings.of(port=0, **settings))
            runtime = SimpleNamespace(health=lambda: Health(1, 1, ""))
            served, server.models.is_ready = server.models.models[0], True
            served.app, served.is_awake = SimpleNamespace(settings=given, runtime=runtime, names=["model"]), True
            cleanup.push_async_callback(server.close)
            session = aiohttp.ClientSession(server.url, timeout=aiohttp.ClientTimeout(60))
            await cleanup.enter_async_context(session)
            return SimpleNamespace(url=server.url, close=server.close, request=session.request)

        yield start
