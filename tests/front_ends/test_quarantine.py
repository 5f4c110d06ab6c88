"""The suspects of two real front ends take turns. The driver runs here, so that it can lose them before they start."""

import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import psutil
import pytest

from tests.server import wait_until
from warmslot.api.http.server import HttpServer
from warmslot.settings import Settings

pytestmark = pytest.mark.slow

SHORT = {"prompt": [5, 6, 7], "n_predict": 20, "ignore_eos": True, "seed": 1, "return_tokens": True}


async def test_one_suspect_runs_at_a_time(model, lines_to, monkeypatch):
    settings = Settings.of(model=str(model), device="cpu", front_ends=2, port=0, slots=2, threads=1)
    async with AsyncExitStack() as cleanup:
        server = await HttpServer.bind(settings)
        cleanup.push_async_callback(server.models.close)
        cleanup.push_async_callback(server.close)
        await server.start()
        here = SimpleNamespace(process=psutil.Process(), url=server.url, headers={})
        lines, runtime, held = await asyncio.to_thread(lines_to, here), server.models.apps[0].runtime, []
        supervisor = runtime.supervisor
        with monkeypatch.context() as holding:
            holding.setattr(supervisor, "submit", lambda work: asyncio.sleep(0, held.extend(work)))
            holding.setattr(supervisor.calls, "post", lambda resubmission: held.extend(resubmission.requests))
            replies = asyncio.gather(*(asyncio.to_thread(line.json, "/completion", SHORT) for line in lines))
            for count in 2, 4:
                await asyncio.to_thread(wait_until, lambda count=count: len(held) == count)
                runtime.lose([each.id for each in held[-2:]], "it died")
            await asyncio.to_thread(wait_until, lambda: len(supervisor.quarantine._attempts) == 2)
        assert len(held) == 5
        supervisor.resubmit(held[-1:])
        first, second = await replies
        assert first["tokens"] == second["tokens"] and len(first["tokens"]) == 20
