"""What the front end settles with a replica's node, and what it takes for an actor's death."""

from types import SimpleNamespace

import psutil
import pytest
from ray.exceptions import OutOfMemoryError

from warmslot.actors.device import DeviceConfig
from warmslot.actors.supervision.liveness import Heartbeat, Starts
from warmslot.actors.supervision.resources import ReplicaResources
from warmslot.actors.supervision.supervisor import Supervisor
from warmslot.errors import StartupError
from warmslot.kernels.interface import EngineLimits
from warmslot.loading import devices
from warmslot.loading.builder import host_memory
from warmslot.settings import Rank, Settings

NODE = {"NodeID": "a", "Resources": {"CPU": 2}}
PARTS = {
    "spec": "model",
    "drafter": SimpleNamespace(spec="small"),
    "vision": SimpleNamespace(digest=b"1"),
    "adapters": (),
}


@pytest.fixture
def supervisor(monkeypatch):
    monkeypatch.setattr(Supervisor, "_new_scheduler", lambda _: None)
    supervisor = Supervisor(SimpleNamespace(driver=None), Settings.of(replicas=2), None, SimpleNamespace(fail=None))
    supervisor._weights, supervisor._resources = SimpleNamespace(**PARTS), ReplicaResources("CPU", 1)
    return supervisor


def device_config(share_bytes=0, **parts):
    settings = Settings.of(host_share_bytes=share_bytes)
    return DeviceConfig(SimpleNamespace(**PARTS | parts), settings, EngineLimits(64, 1, 64, 1), 0)


@pytest.mark.parametrize(
    ("parts", "name"),
    [
        ({"drafter": None}, "drafter"),
        ({"vision": SimpleNamespace(digest=b"2")}, "projector"),
        ({"adapters": [SimpleNamespace(digest=b"3")]}, "adapter"),
    ],
)
def test_a_node_with_another_drafter_or_projector_is_refused(supervisor, parts, name):
    with pytest.raises(StartupError, match=f"its {name} is missing, or not the one"):
        supervisor.agreed(device_config(**parts), NODE)


def test_a_restarted_replica_gets_the_share_of_memory_that_its_node_had_at_first(supervisor):
    for share_bytes in (1000, 400):
        supervisor.agreed(device_config(share_bytes), NODE)
    assert host_memory(supervisor.settings_on(NODE)).available_bytes == 1000
    assert supervisor.settings_on(NODE | {"NodeID": "b"}).assigned.host_share_bytes == 0


async def test_a_kill_by_rays_memory_monitor_is_a_death():
    async def killed():
        raise OutOfMemoryError("the node is low on memory")

    actor = SimpleNamespace(watch=SimpleNamespace(remote=killed))
    assert await Heartbeat("the actor", actor, Starts()).end() == "the actor died"


async def test_a_check_of_the_gpu_that_does_not_end_is_killed(monkeypatch):
    monkeypatch.setattr(devices, "CHECK_TIMEOUT_S", 0.001)
    before = psutil.Process().children()
    with pytest.raises(StartupError, match="checking the GPU did not end within"):
        await devices._preflight(None, Settings.of(ranks=(Rank(range(1)),)), 0)
    assert psutil.Process().children() == before
