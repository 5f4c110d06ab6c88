"""A front end's view of a model, over a real link to a driver whose device cannot reach it."""

import asyncio
import socket
from contextlib import closing

import pytest

from warmslot.actors.supervision.request_runner import SharedIds
from warmslot.actors.transport.token_server import TokenSocketServer, listen_for_devices
from warmslot.api.front_ends.calls import ModelFacts
from warmslot.api.front_ends.link import Link
from warmslot.api.front_ends.models import RemoteModels
from warmslot.cache.hashes import Identity
from warmslot.errors import StartupError, UnavailableError
from warmslot.loading.builder import plan_limits
from warmslot.loading.model import open_model
from warmslot.settings import Settings


async def test_a_failed_connection_leaves_nothing_that_watches_the_device(model):
    class Driver:
        async def describe(self, key):
            limits = plan_limits((opened := open_model(settings)).weights, settings)
            return ModelFacts(settings, opened.weights.spec, opened.template.source, limits, Identity(), "tiny")

        async def connect_devices(self, key):
            models.runners[key].expect_device(0, token_server)
            raise StartupError("cannot reach the front end")

    settings, token_server = Settings.of(model=str(model)), TokenSocketServer(listen_for_devices("127.0.0.1", 0))
    with closing(Link(None)) as link, closing(Link(Driver())) as drivers_link:
        for each, end in zip((link, drivers_link), socket.socketpair(), strict=True):
            await asyncio.get_running_loop().connect_accepted_socket(lambda each=each: each, end)
        models, tasks = RemoteModels(link, settings, SharedIds(1)), asyncio.all_tasks()
        with pytest.raises(UnavailableError, match="a front end cannot serve tiny: cannot reach the front end"):
            await models.opened(0)
        await asyncio.sleep(0)
        assert not models.runners and asyncio.all_tasks() == tasks
    await token_server.close()
