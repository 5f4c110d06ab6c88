"""A real cluster on the loopback, with token authentication. Run as a module, this is one more node.

`ray start --address` will not run with the variable that keeps Ray on the loopback, so workers start as those of
`ray.cluster_utils` do.
"""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.server import wait_until

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
LOOPBACK = "127.0.0.1"
STORE_BYTES = 100 << 20
NODE_PORTS = (
    "dashboard-agent-listen-port",
    "dashboard-agent-grpc-port",
    "runtime-env-agent-port",
    "metrics-export-port",
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Node:
    """It has a home of its own, where a file keeps Ray from probing for cloud metadata."""

    def __init__(self, cluster, *command):
        self.home = Path(tempfile.mkdtemp(dir=cluster.folder))
        (self.home / "ray_bootstrap_config.yaml").write_text("{}\n")
        with (self.home / "log").open("w") as log:
            self.process = psutil.Popen(
                command,
                env=os.environ | cluster.variables | {"HOME": str(self.home), "HF_HOME": str(self.home / "hub")},
                stdout=log,
                stderr=log,
                cwd=self.home,
                start_new_session=True,
            )

    def wait(self):
        wait_until(
            lambda: "Ray runtime started" in (self.home / "log").read_text() or self.process.poll() is not None, 120
        )
        assert self.process.poll() is None, (self.home / "log").read_text()
        return self

    def processes(self, name=""):
        found = []
        for process in self.process.children(recursive=True) if self.process.poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                found += [process] * (name in process.name() and process.status() != psutil.STATUS_ZOMBIE)
        return found

    def kill(self):
        for process in [self.process, *self.processes()]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


class Cluster:
    def __init__(self, takes_jobs=True, head_address=LOOPBACK, **variables):
        """Jobs need the dashboard, which takes longer to start than the rest of Ray.

        Only a network namespace that leads nowhere may have another address than the loopback's.
        """
        self.folder, self.nodes = Path(tempfile.mkdtemp(dir="/tmp")), []
        port, dashboard_port = free_port(), free_port()
        self.address, self.jobs_url = f"{head_address}:{port}", f"http://127.0.0.1:{dashboard_port}"
        cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
        self.variables = variables | {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(head_address != LOOPBACK)),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "XDG_CACHE_HOME": cache,
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "no_proxy": "*",
        }
        quick = '{"health_check_period_ms": 500, "health_check_initial_delay_ms": 0, "worker_niceness": 0}'
        flags = "--head", f"--port={port}", f"--dashboard-port={dashboard_port}", f"--temp-dir={self.folder}/ray"
        flags += f"--ray-client-server-port={free_port()}", f"--system-config={quick}"
        flags += *(f"--{name}={free_port()}" for name in NODE_PORTS), "--min-worker-port=0", "--max-worker-port=0"
        flags += "--num-cpus=0", "--num-gpus=0", '--resources={"TPU": 0}', f"--object-store-memory={STORE_BYTES}"
        flags += () if head_address == LOOPBACK else (f"--node-ip-address={head_address}",)
        flags += () if takes_jobs else ("--include-dashboard=false", "--include-log-monitor=false")
        self.head = self._start(BIN / "ray", "start", "--block", "--disable-usage-stats", "--no-monitor", *flags)

    def add_node(self, gpus, forwards_logs=False, address=LOOPBACK, within=()):
        """`within` is the command that enters the network namespace with that address."""
        return self._start(*within, sys.executable, __file__, self.address, str(gpus), str(int(forwards_logs)), address)

    def ray(self, *arguments, **variables):
        environment = os.environ | self.variables | {"HOME": str(self.head.home)} | variables
        command = [BIN / "ray", *map(str, arguments)]
        return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=180)

    def actors(self):
        names = ("ray::Device", "ray::Slot", "ray::Scheduler")
        return [process for node in self.nodes for name in names for process in node.processes(name)]

    def close(self):
        for node in reversed(self.nodes):
            node.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _start(self, *command):
        self.nodes.append(node := Node(self, *command))
        return node


def run_worker(address, gpus, forwards_logs, own_address):
    from ray._private import node, parameter

    options = {"num_cpus": 2, "num_gpus": int(gpus), "resources": {"TPU": 0}, "object_store_memory": STORE_BYTES}
    options |= {"node_manager_port": 0, "dashboard_agent_listen_port": 0, "min_worker_port": 0, "max_worker_port": 0}
    options["runtime_env_dir_name"] = f"runtime_resources_{os.getpid()}"  # or nodes would unpack over each other
    options["include_log_monitor"] = forwards_logs == "1"
    worker = node.Node(parameter.RayParams(gcs_address=address, node_ip_address=own_address, **options))
    print("Ray runtime started as", worker.node_id, flush=True)
    signal.pause()


if __name__ == "__main__":
    run_worker(*sys.argv[1:])
