"""Starts the least Ray that can run actors, prints its address, and becomes the reaper of its processes.

`ray.init` and `ray start` always add a dashboard process, an autoscaler, a log monitor and two agents, which outweigh
our actors. Leaving them out takes Ray's private API, so the project pins Ray's minor version.
"""

import ctypes
import os
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray import _raylet
from ray._private import services, utils
from ray._private.node import Node
from ray._private.parameter import RayParams

from warmslot.actors.ray_host import fork_client, fork_server

WEEK_MS = 7 * 24 * 3_600_000
OBJECT_STORE_BYTES = 80 << 20  # about the least that Ray accepts; it stays untouched
NO_PORT = -1
AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port", "runtime_env_agent_port")
PR_SET_CHILD_SUBREAPER = 36
POLL_S = 0.01
POLLS = 500

SYSTEM_CONFIG: dict[str, Any] = {
    # Ray's default of 15 would put the kernels behind every other process.
    "worker_niceness": 0,
    # Ray would start a worker for each core, and each that no actor takes holds about 49 MB.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    # A frozen actor cannot end itself or its stages, whose memory its successor needs.
    "kill_worker_timeout_milliseconds": 200,
    "process_group_cleanup_enabled": True,
    # A long prompt travels inside its call. Through the object store, 400 kB take about twice as long.
    "max_direct_call_object_size": 64 << 20,
    "task_rpc_inlined_bytes_limit": 128 << 20,
    # Ray's records of calls grow by about 8 kB for each call, and by more for a large one.
    "task_events_report_interval_ms": 0,
    # Each process would add its statistics to its log every minute, for as long as the server runs.
    "event_stats": False,
    # The monitor would kill an actor because of another program's memory.
    "memory_monitor_refresh_ms": 0,
    # On one machine a death closes a socket. A process that is only slow, or stopped by Ctrl-Z, is not dead.
    "health_check_period_ms": WEEK_MS,
    "health_check_timeout_ms": WEEK_MS,
    "grpc_keepalive_time_ms": WEEK_MS,
    "grpc_client_keepalive_time_ms": WEEK_MS,
    "subscriber_timeout_ms": WEEK_MS,
}


class BareNode(Node):
    """A head node without the dashboard process and the agents, which would reach or listen beyond the loopback."""

    def start_api_server(self, **_: Any) -> None:
        """Starts nothing. Ray runs this process even with the dashboard off, to report usage and probe clouds."""

    def start_raylet(self, *arguments: Any, **options: Any) -> None:
        services._build_python_executable_command_memory_profileable = _idle_agent  # type: ignore[assignment]
        utils.get_dashboard_dependency_error = ImportError  # Ray would import the agents' libraries to find out
        for name in AGENT_PORTS:  # the raylet waits until its agents have written these
            _raylet.persist_port(self.get_session_dir_path(), self.node_id, name, NO_PORT)  # type: ignore[attr-defined]
        super().start_raylet(*arguments, **options)
        for _ in range(POLLS):  # Ray's own wait for the raylet looks only once a second
            if self.get_gcs_client().get_all_node_info():
                break
            time.sleep(POLL_S)


def _idle_agent(*_: Any) -> list[str]:
    """The raylet insists on its two agents and dies with them. This one waits for the raylet to close its stdin."""
    return ["/bin/sh", "-c", "read _", "agent"]


def start_node(folder: Path, cpus: int, gpus: int, store_bytes: int) -> Node:
    """Ray opens the folder to all users, so it must lie within a private one."""
    folder.mkdir()
    parameters = RayParams(
        node_ip_address="127.0.0.1",
        num_cpus=max(cpus, os.cpu_count() or 1),  # also how many actors may start at once
        num_gpus=gpus,  # with none, Ray leaves CUDA_VISIBLE_DEVICES alone
        resources={"TPU": 0},  # Ray would ask the cloud's metadata server about any that it found
        memory=OBJECT_STORE_BYTES,
        object_store_memory=max(store_bytes, OBJECT_STORE_BYTES),
        temp_dir=str(folder),
        plasma_directory=str(folder),
        plasma_store_socket_name=str(folder / "store"),
        raylet_socket_name=str(folder / "raylet"),
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        _system_config=dict(SYSTEM_CONFIG),
    )
    if sys.platform == "linux":  # the raylet runs Python with these two arguments, and then a worker's own
        parameters.update(setup_worker_path="-IS", worker_path=fork_client.__file__)
    # On Linux this has the kernel end Ray, even if our own reaper is killed outright.
    return BareNode(parameters, head=True, shutdown_at_exit=False, spawn_reaper=sys.platform == "linux")


def main(folder: Path, stderr: int, *resources: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so the reaper can wait for orphaned actors
        fork_server.start(folder, stderr)
    else:  # macOS's libraries are not safe in a fork
        os.close(stderr)
    try:
        address = start_node(folder / "ray", *resources).gcs_address
    except Exception:
        traceback.print_exc()
        address = ""
    with suppress(BrokenPipeError):  # the front end has died meanwhile
        print(address, flush=True)
    os.execv(sys.executable, [sys.executable, "-P", str(Path(__file__).with_name("reaper.py")), str(folder)])


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
