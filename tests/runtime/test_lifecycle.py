"""Starting and ending Ray. Each test has a runtime of its own."""

import asyncio
import fcntl
import ipaddress
import logging
import os
import shutil
import signal
import socket
import threading
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from tests.cluster.timers import next_wake_up_s
from tests.runtime.harness import ENDLESS, Rig, drawn, eventually, process_of, prompt, take_tokens
from tests.server import Server, wait_until
from tests.tiny_models import write_tiny_model
from warmslot.actors.ray_host import local_ray
from warmslot.actors.supervision.runtime import Runtime
from warmslot.errors import GenerationError, StartupError
from warmslot.kernels.errors import DeviceLostError
from warmslot.models.derived_weights import with_rows
from warmslot.settings import DiskSettings

pytestmark = pytest.mark.slow


def family(process=None):
    return set((process or psutil.Process()).children(recursive=True))


def living(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return set(filter(is_alive, processes))


def named(processes, name):
    return next(process for process in processes if process.name() == name)


def folder_of(processes):
    return Path(named(processes, "raylet").environ()["HOME"])


@pytest.fixture
def others(monkeypatch):
    """The processes that are not the test's. Afterwards, they are the only ones, and no folder or variable is left."""
    folders, before = [], family()
    make_folder = local_ray._private_folder
    monkeypatch.setattr(local_ray, "_private_folder", lambda: folders.append(make_folder()) or folders[-1])
    yield before
    assert family() <= before
    assert folders and not any(folder.exists() for folder in folders)
    assert "RAY_AUTH_TOKEN" not in os.environ


async def test_ray_is_private_and_leaves_the_process_as_it_was(model_folder, others, monkeypatch, tmp_path):
    (tmp_path / "numba.py").write_text("raise SystemExit('the current folder was searched')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setattr("tempfile.tempdir", str(long_folder := tmp_path / ("long" * 30)))
    long_folder.mkdir()
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    with socket.create_server(("127.0.0.1", 0)) as users_cluster:
        address = f"127.0.0.1:{users_cluster.getsockname()[1]}"
        monkeypatch.setenv("RAY_ADDRESS", address)
        monkeypatch.setenv("RAY_REDIS_ADDRESS", address)
        async with Rig(model_folder, slots=1) as rig:
            await rig.run(rig.make_request(prompt(0)))
            ours = family() - others
            assert_only_on_loopback(ours)
            assert_least_ray(ours)
            assert os.getsid(0) not in {os.getsid(process.pid) for process in ours}  # so Ctrl-C reaches none of them
            device = await process_of(rig.replica.device)
            assert device.nice() == psutil.Process().nice()
            actors = [each for each in ours if each.name().startswith("ray::")]
            wake_ups_s = await asyncio.gather(*(asyncio.to_thread(next_wake_up_s, actor) for actor in actors))
            assert [wake_up_s > 0.1 for wake_up_s in wake_ups_s] == [True] * 3
            cache = await rig.replica.device.__ray_call__.remote(lambda _: os.environ["XDG_CACHE_HOME"])
            assert cache == (os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"))
            assert await rig.replica.device.__ray_call__.remote(lambda _: os.getenv("CUDA_VISIBLE_DEVICES")) == "3"
            assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == handlers
            with pytest.raises(StartupError, match="already connected"):
                await Runtime.start(rig.weights, rig.limits, rig.settings)
        users_cluster.setblocking(False)
        with pytest.raises(BlockingIOError):
            users_cluster.accept()
    assert os.environ["RAY_ADDRESS"] == address


def assert_only_on_loopback(processes):
    sockets = [each for process in processes for each in process.net_connections()]
    sockets += [each for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
    assert sum(each.status == psutil.CONN_LISTEN for each in sockets) >= 7  # GCS, two of the raylet, actors, driver
    for address in [end for each in sockets for end in (each.laddr, each.raddr) if end]:
        assert ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback


def assert_least_ray(processes):
    names = sorted(process.name().partition(".")[0] for process in processes if "python" not in process.name())
    assert names == ["gcs_server", "ray::DeviceActor", "ray::SchedulerActor", "ray::SlotActor", "raylet", "sh", "sh"]
    assert len(processes) == len(names) + 2  # the reaper and the fork server
    home = folder_of(processes)
    assert (home / "ray_bootstrap_config.yaml").exists() and home.stat().st_mode & 0o077 == 0
    logs = [(home / "ray/session_latest/logs" / name).read_bytes() for name in ("raylet.out", "gcs_server.out")]
    assert not any(b"Event stats" in log for log in logs)  # they are written at the start, and again every minute


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("raylet", "Ray died"),
        ("gcs_server", "Ray died"),
    ],
)
async def test_losing_a_process_of_ray_fails_every_stream(model_folder, others, target, cause):
    async with asyncio.timeout(120), Rig(model_folder, slots=1) as rig:
        generate = rig.runtime.generate
        async with (
            generate([rig.make_request(prompt(0), ENDLESS)]) as running,
            generate([rig.make_request(prompt(1))]) as queued,
        ):
            await take_tokens(running, 1)
            next(process for process in family() - others if process.name().startswith(target)).kill()
            assert cause in await rig.runtime.failure()
            for stream in (running, queued):
                with pytest.raises(GenerationError, match=cause):
                    await take_tokens(stream, 1000)
        with pytest.raises(GenerationError, match=cause):
            await rig.run(rig.make_request(prompt(0)))


async def test_a_lone_device_is_replaced_after_a_fault_unless_its_model_has_changed(tmp_path, others, monkeypatch):
    def spoil(actor):
        def fail(batch):
            raise DeviceLostError("the GPU has failed")

        actor._loop._engine.cache.runner.compute = fail

    monkeypatch.setattr("warmslot.actors.supervision.replica.MAX_BACKOFF_S", 0)
    rig = Rig(write_tiny_model(tmp_path), slots=1)
    async with asyncio.timeout(120), rig:
        async with rig.runtime.generate([request := rig.make_request(prompt(0), 300)]) as stream:
            outputs = await take_tokens(stream, 1)
            await rig.replica.device.__ray_call__.remote(spoil)
            assert drawn(outputs + [output async for output in stream]) == rig.cold(request)
        (tmp_path / "model.safetensors").touch()
        (await process_of(rig.replica.device)).kill()
        assert await rig.runtime.failure() == f"{tmp_path}/model.safetensors has changed since the server opened it"


async def test_a_deleted_folder_is_restored_for_each_successor_unless_its_name_is_taken(
    model_folder, others, monkeypatch
):
    monkeypatch.setattr("warmslot.actors.supervision.replica.MAX_BACKOFF_S", 0)
    async with asyncio.timeout(120), Rig(model_folder, slots=1) as rig:
        folder, supervisor = folder_of(family() - others), rig.runtime.supervisor
        for target in (lambda: rig.replica.slots[0], lambda: supervisor.scheduler, lambda: rig.replica.device):
            assert_locked_against_cleaners(folder)
            process = await process_of(target())
            async with rig.runtime.generate([request := rig.make_request(prompt(0), 300)]) as stream:
                outputs = await take_tokens(stream, 1)
                shutil.rmtree(folder)
                process.kill()
                assert drawn(outputs + [output async for output in stream]) == rig.cold(request)
            await rig.whole()
            assert (folder / "ray_bootstrap_config.yaml").exists() and folder.stat().st_mode & 0o077 == 0

        shutil.rmtree(folder)
        folder.mkdir()
        folder.chmod(0o777)
        (await process_of(rig.replica.slots[0])).kill()
        assert f"{folder} was deleted, and cannot be restored" in await rig.runtime.failure()
        assert not list(folder.iterdir())


def assert_locked_against_cleaners(folder):
    descriptor = os.open(folder, os.O_RDONLY)
    with pytest.raises(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(descriptor)


async def test_a_frozen_raylet_ends_the_server_once_an_actor_is_needed(model_folder, others, monkeypatch):
    async with asyncio.timeout(120), Rig(model_folder, slots=1) as rig:
        monkeypatch.setattr("warmslot.actors.supervision.liveness.START_TIMEOUT_S", 1)
        monkeypatch.setattr("warmslot.actors.ray_host.driver.CLOSE_TIMEOUT_S", 2)
        monkeypatch.setattr("warmslot.actors.ray_host.driver.LAST_TIMEOUT_S", 60)  # then it would end this process
        named(family() - others, "raylet").suspend()
        await rig.run(rig.make_request(prompt(0)))
        (await process_of(rig.replica.slots[0])).kill()
        with pytest.raises(GenerationError, match="Ray did not start the actor of slot 0 within 1 s"):
            await rig.run(rig.make_request(prompt(0)))


@pytest.mark.parametrize("fault", ["stopped", "hung", "slow"])
async def test_a_load_is_given_up_only_if_it_does_not_advance(model_folder, others, monkeypatch, tmp_path, fault):
    timeout_s, reached = 6, tmp_path / "reached"

    def read():
        reached.touch()
        if fault == "stopped":
            os.kill(os.getpid(), signal.SIGSTOP)
        elif fault == "hung":
            threading.Event().wait()
        until = time.monotonic() + timeout_s + 2
        while time.monotonic() < until:
            sum(range(1_000_000))
            time.sleep(0.1)
        raise StartupError("the load has run to its end")

    monkeypatch.setattr("warmslot.actors.supervision.replica.MIN_LOADING_TIMEOUT_S", 0)
    monkeypatch.setattr("warmslot.actors.supervision.replica.PULSE_INTERVAL_S", 0.5)
    rig = Rig(model_folder, slots=1, device_timeout_s=timeout_s)
    matrices = {name: with_rows(matrix, matrix.rows, read) for name, matrix in rig.weights.matrices.items()}
    with pytest.raises(StartupError, match="run to its end" if fault == "slow" else r"^the device actor is frozen"):
        async with asyncio.timeout(120):
            await Runtime.start(replace(rig.weights, matrices=matrices), rig.limits, rig.settings)
    assert reached.exists()


@pytest.mark.parametrize("processes_started", [1, 6])
async def test_a_cancelled_start_leaves_nothing(model_folder, others, processes_started):
    rig = Rig(model_folder)
    starting = asyncio.create_task(Runtime.start(rig.weights, rig.limits, rig.settings))
    await eventually(lambda: asyncio.to_thread(family), lambda now: len(now - others) >= processes_started)
    starting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starting


async def test_an_unusable_disk_folder_is_refused_before_ray_starts(model_folder, others, tmp_path):
    (tmp_path / "file").touch()
    rig = Rig(model_folder, disk=DiskSettings(str(tmp_path / "file")))
    with pytest.raises(StartupError, match=r"^cannot use --kv-disk-dir [^\n]*$"):
        await Runtime.start(rig.weights, rig.limits, rig.settings)


async def test_a_startup_error_in_the_device_arrives_as_its_line(model_folder, others, capfd):
    def read():
        logging.getLogger("warmslot.models").info("reading a matrix")
        raise StartupError("the file is cut short")

    rig = Rig(model_folder, slots=1)
    matrices = {name: with_rows(matrix, matrix.rows, read) for name, matrix in rig.weights.matrices.items()}
    with pytest.raises(StartupError, match=r"^the file is cut short$"):
        await Runtime.start(replace(rig.weights, matrices=matrices), rig.limits, rig.settings)
    assert " I reading a matrix\n" in capfd.readouterr().err


def test_two_servers_run_side_by_side_and_take_their_ray_along_when_killed(model_folder):
    first, second = (Server("-m", model_folder, "-np", 1) for _ in range(2))
    with first, second:
        for server, kill_reaper_too in ((first, False), (second, True)):
            assert server.json("/completion", {"prompt": "hello", "n_predict": 2, "ignore_eos": True})["stop"]
            front_end = psutil.Process(server.process.pid)
            processes, (reaper,) = family(front_end), front_end.children()
            folder = folder_of(processes)
            if kill_reaper_too:
                reaper.kill()
            front_end.kill()
            wait_until(lambda processes=processes: not living(processes))
            assert folder.exists() == kill_reaper_too
            shutil.rmtree(folder, ignore_errors=True)
