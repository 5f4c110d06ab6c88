"""A lone device on the CPU loads its model before Ray has made it an actor."""

import asyncio
import subprocess
import sys
from functools import partial

import psutil
import pytest

from tests.runtime.harness import Rig, drawn, eventually, process_of, prompt
from tests.tiny_models import write_tiny_model
from warmslot.actors.supervision.replica import Replica
from warmslot.actors.supervision.runtime import Runtime
from warmslot.errors import StartupError

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")]


@pytest.fixture(autouse=True)
def loads_early(monkeypatch):
    monkeypatch.setattr(Runtime, "start", partial(Runtime.start, loads_early=True))


@pytest.mark.parametrize("is_killed", [False, True])
async def test_the_device_gets_the_process_that_has_loaded_unless_that_has_died(
    model_folder, monkeypatch, capfd, is_killed
):
    others, admit, loaders, log = set(psutil.Process().children(recursive=True)), Replica.admit, [], []

    async def read_log():
        log.append(capfd.readouterr().err)
        return "".join(log)

    async def admit_once_loaded(replica):
        await eventually(read_log, lambda text: "Loading weights: 100%" in text)
        ours = set(psutil.Process().children(recursive=True)) - others
        loaders.extend(each for each in ours if any("/numpy/" in area.path for area in each.memory_maps()))
        if is_killed:
            loaders[0].kill()
            await eventually(lambda: asyncio.to_thread(loaders[0].is_running), lambda runs: not runs)
        await admit(replica)

    monkeypatch.setattr(Replica, "admit", admit_once_loaded)
    async with asyncio.timeout(120), Rig(model_folder, slots=2, device="cpu") as rig:
        text, (loader,) = await read_log(), loaders
        assert (await process_of(rig.replica.device) == loader) != is_killed
        assert text.count("Loading weights: 100%") == 1 + is_killed
        assert ":job_id:" not in text and ":actor_name:" not in text
        assert drawn(await rig.run(request := rig.make_request(prompt(0)))) == rig.cold(request)


async def test_an_error_of_the_load_arrives_as_its_line(tmp_path):
    rig = Rig(write_tiny_model(tmp_path), slots=1, device="cpu")
    (tmp_path / "model.safetensors").write_bytes(b"")
    with pytest.raises(StartupError, match=r"^\S+model.safetensors is truncated: [^\n]*$"):
        await rig.__aenter__()


def test_the_fork_server_has_one_thread_and_no_numpy():
    """A fork would inherit the locks of other threads, and numpy starts some."""
    script = """
import importlib, os, sys
from warmslot.actors.ray_host import fork_server, head
for name in fork_server.SHARED_MODULES:
    importlib.import_module(name)
print(len(os.listdir("/proc/self/task")), "numpy" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1 False\n"
