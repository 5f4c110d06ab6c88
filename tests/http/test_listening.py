"""The addresses of --host, and more connections than the process may have files."""

import asyncio
import errno
import resource
import select
import socket
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import psutil
import pytest

from tests.http.wire import ENDLESS, connect, head, post, response
from tests.server import Server
from warmslot.api.http import acceptor
from warmslot.api.http.listeners import Listeners
from warmslot.api.http.server import HttpServer
from warmslot.errors import StartupError
from warmslot.settings import Settings


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    """A socket's path must be short, so the tests give relative ones."""
    monkeypatch.chdir(tmp_path)


async def page_status(url):
    is_unix = url.startswith("unix://")
    connector = aiohttp.UnixConnector(Path(url).name) if is_unix else None
    async with aiohttp.request("GET", "http://localhost" if is_unix else url, connector=connector) as answer:
        status = answer.status
    if connector:
        await connector.close()
    return status


@pytest.mark.skipif(not has_ipv6_loopback(), reason="the machine has no ::1")
async def test_every_host_is_served_and_all_share_one_free_port():
    server = await HttpServer.bind(Settings.of(hosts=("llm.sock", "127.0.0.1", "::1", "localhost"), port=0))
    try:
        port = urlsplit(server.url).port
        tcp = [f"http://{host}:{port}" for host in ("127.0.0.1", "[::1]", "localhost")]
        assert server.urls == [*tcp, f"unix://{Path.cwd()}/llm.sock"]
        assert [await page_status(url) for url in server.urls] == [200] * 4
    finally:
        await server.close()
    assert list(Path.cwd().iterdir()) == []


def test_a_socket_file_is_replaced_only_if_nothing_listens_on_it():
    with socket.socket(socket.AF_UNIX) as killed:
        killed.bind("llm.sock")
    with closing(Listeners(["llm.sock"], 0)):
        with pytest.raises(StartupError, match=r"llm\.sock: Address already in use"):
            Listeners(["llm.sock"], 0)
        with socket.socket(socket.AF_UNIX) as client:
            client.connect("llm.sock")
    Path("notes.sock").write_text("mine")
    with pytest.raises(StartupError, match=r"notes\.sock: it exists, and is not a socket"):
        Listeners(["notes.sock"], 0)
    assert Path("notes.sock").read_text() == "mine"


def test_a_link_to_a_stale_socket_is_left_alone():
    with socket.socket(socket.AF_UNIX) as killed:
        killed.bind("other.sock")
    Path("llm.sock").symlink_to("other.sock")
    with pytest.raises(StartupError, match="is not a socket"):
        Listeners(["llm.sock"], 0)
    assert Path("llm.sock").is_symlink() and Path("other.sock").is_socket()


@pytest.mark.skipif(not has_ipv6_loopback(), reason="the machine has no ::1")
def test_all_ipv6_addresses_do_not_open_ipv4():
    with closing(Listeners(["::"], 0)) as listeners:
        assert [each.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY) for each in listeners.sockets] == [1]


def test_a_server_that_stops_leaves_its_successors_socket_file():
    with closing(Listeners(["llm.sock"], 0)) as first:
        Path("llm.sock").unlink()
        with closing(Listeners(["llm.sock"], 0)):
            first.close()
            assert Path("llm.sock").is_socket()


@pytest.mark.parametrize(("host", "cause"), [("gone/llm.sock", "No such file"), ("a" * 200 + ".sock", "too long")])
def test_one_bad_host_is_named_and_leaves_nothing_open(host, cause):
    files = psutil.Process().num_fds()
    with pytest.raises(StartupError, match=f"cannot listen on {host}: .*{cause}"):
        Listeners(["127.0.0.1", "good.sock", host], 0)
    assert list(Path.cwd().iterdir()) == [] and psutil.Process().num_fds() <= files


def test_a_name_is_served_on_those_of_its_addresses_that_the_machine_has(monkeypatch):
    def without_ipv6(address, *, family, **options):
        if family == socket.AF_INET6:
            raise OSError(errno.EADDRNOTAVAIL, "")
        return create_server(address, family=family, **options)

    create_server = socket.create_server
    both = [each for host in ("::1", "127.0.0.1") for each in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    monkeypatch.setattr(socket, "create_server", without_ipv6)
    with pytest.raises(StartupError, match=r"cannot listen on \[::1\]:\d+"):
        Listeners(["127.0.0.1", "::1"], 0)
    for found in both, both[::-1]:
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, found=found, **__: found)
        with closing(Listeners(["localhost"], 0)) as listeners:
            assert [each.getsockname()[0] for each in listeners.sockets] == ["127.0.0.1"]


def is_dropped(connection):
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it sets another process's limit")
@pytest.mark.slow
def test_idle_connections_give_way_when_files_run_out(tiny_model):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with Server("-m", tiny_model, "-np", 2, "-t", 1, "--context-shift") as server, ExitStack() as stack:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (1024, 1024))
        stream = response(stack.enter_context(post(server, "/completion", ENDLESS | {"stream": True})))
        kept_alive = stack.enter_context(post(server, "/tokenize", {"content": "a"}))
        response(kept_alive).read()
        uploading = stack.enter_context(connect(server))
        uploading.sendall(head(server, "/tokenize", {"Content-Length": 15}) + b'{"content":')
        server.json("/health")
        idle = [stack.enter_context(connect(server)) for _ in range(1100)]

        assert server.json("/completion", {"prompt": "a", "n_predict": 1})["tokens_predicted"] == 1
        dropped = list(map(is_dropped, idle))
        assert is_dropped(kept_alive) and not is_dropped(uploading)
        uploading.sendall(b'"a"}')
        assert response(uploading).status == 200
        assert dropped == sorted(dropped, reverse=True) and 1100 - 1024 < sum(dropped) < 550
        assert psutil.Process(server.process.pid).num_fds() < 1024 - 100
        assert server.json("/slots")[0]["is_processing"] and stream.readline().startswith(b"data: ")
        assert sum("ulimit -n" in line for line in server.log) == 1
        assert not any("Traceback" in line for line in server.log)


async def test_clients_wait_their_turn_while_every_connection_is_in_use(scripted, monkeypatch):
    async def answer_slowly(app, ctx):
        contexts.add(ctx)
        open_counts.append(len(contexts))
        await asyncio.sleep(acceptor.MIN_IDLE_S * 1.2)
        contexts.remove(ctx)
        await ctx.send_json("done")

    async def call():
        async with server.request("POST", "/script") as answer:
            return await answer.json()

    contexts, open_counts = set(), []
    monkeypatch.setattr(acceptor, "_has_spare_files", lambda _: False)
    server = await scripted(answer_slowly)
    assert await asyncio.gather(*(call() for _ in range(12))) == ["done"] * 12
    assert max(open_counts) < 12
