"""The guard against DNS rebinding."""

import socket

import aiohttp
import pytest

from warmslot.api.http import hosts
from warmslot.api.http.server import HttpServer
from warmslot.settings import Settings


async def status(server, host, path="/health"):
    async with server.request("GET", path, headers={"Host": host}) as answer:
        return answer.status


async def test_a_keyless_server_answers_to_the_names_that_local_clients_use(scripted, tmp_path, monkeypatch):
    (pinned := tmp_path / "hosts").write_text("# 127.0.0.1 old.test\n\n127.0.1.1 box.corp.test\n10.0.0.7 lan.test\n")
    monkeypatch.setattr(hosts, "HOSTS_FILE", pinned)
    monkeypatch.setattr(socket, "gethostname", lambda: "Box.home.test")
    server = await scripted()
    own = "localhost LOCALHOST.:80 llm.localhost:1 127.0.0.1 0.0.0.0:8080 10.0.2.2:8080 [::1]:8080 [::1] [::]:1"
    own += " host.docker.internal:8080 host.containers.internal box box.local:8080 box.home.test box.corp.test"
    foreign = "site.example site.example:8080 localhost.site.example 127.0.0.1.site.example box.site.example"
    foreign += " notlocalhost host.docker.internal.site.example other.local old.test lan.test é.example *"
    assert [host for host in own.split() if await status(server, host) != 200] == []
    assert [host for host in foreign.split() if await status(server, host) != 403] == []


async def test_a_rebound_page_is_refused_before_anything_is_done_and_told_the_cure(scripted):
    calls = []

    async def act(app, ctx):
        calls.append(ctx)

    server = await scripted(act)
    page = {"Host": "site.example:8080", "Origin": "http://site.example:8080", "X-Forwarded-Host": "localhost"}
    async with server.request("POST", "/script", headers=page) as answer:
        error = (await answer.json())["error"]
    assert (error["code"], error["type"], calls) == (403, "permission_error", [])
    assert all(word in error["message"] for word in ("'site.example'", "--allowed-hosts", "--api-key"))
    assert {await status(server, "site.example", path) for path in ("/", "/slots", "/v1/messages", "/none")} == {403}


@pytest.mark.parametrize(
    ("settings", "other"),
    [
        ({"allowed_hosts": ("LLM.site.example:443",)}, 403),
        ({"allowed_hosts": ("*.site.example",)}, 403),
        ({"cors_origins": ("https://llm.site.example/",)}, 403),
        ({"allowed_hosts": ("*",)}, 200),
        ({"cors_origins": ("*",)}, 200),
        ({"api_keys": ("key",)}, 200),
    ],
)
async def test_the_cures_admit_a_proxys_name(scripted, settings, other):
    server = await scripted(**settings)
    assert (await status(server, "llm.site.example"), await status(server, "evilsite.example")) == (200, other)


async def test_a_unix_socket_takes_any_host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server = await HttpServer.bind(Settings.of(hosts=("llm.sock",)))
    try:
        async with aiohttp.ClientSession("http://site.example", connector=aiohttp.UnixConnector("llm.sock")) as session:
            assert await status(session, "site.example", "/") == 200
    finally:
        await server.close()
