"""A Ray cluster whose nodes each have a network namespace, on a bridge that leads nowhere else.

This process must have a namespace of its own, which holds the bridge and the head.
"""

import os
import subprocess
import sys
from pathlib import Path

from tests.cluster import ray_nodes
from tests.server import wait_until

HEAD = "10.77.0.1"


def enter_own_namespace():
    """Starts this program again in a new network namespace, which has only a loopback."""
    if not os.environ.get("CHAOS_HAS_NAMESPACE"):
        as_root = ["--map-root-user"] * bool(os.geteuid())
        os.execvpe("unshare", ["unshare", "--net", *as_root, *sys.orig_argv], os.environ | {"CHAOS_HAS_NAMESPACE": "1"})
    for command in "link set lo up", "link add hub type bridge", f"addr add {HEAD}/24 dev hub", "link set hub up":
        ip(command)


def ip(command, within=()):
    subprocess.run([*within, "ip", *command.split()], check=True)


class Host:
    """A namespace that lasts as long as this process, with the Ray node that runs in it."""

    def __init__(self, cluster, number):
        self.cluster, self.address, self._port = cluster, f"10.77.0.{number}", f"port{number}"
        self._holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        wait_until(lambda: Path(f"/proc/{self._holder.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink())
        self._within = "nsenter", "--net", f"--target={self._holder.pid}"
        ip(f"link add {self._port} type veth peer name eth0 netns {self._holder.pid}")
        ip(f"link set {self._port} master hub up")
        for command in "link set lo up", f"addr add {self.address}/24 dev eth0", "link set eth0 up":
            ip(command, self._within)
        self.start()

    def start(self):
        self.node = self.cluster.add_node(gpus=0, address=self.address, within=self._within).wait()

    def set_link(self, is_up):
        """Its packets are dropped in silence, as when a cable is pulled behind a switch."""
        ip(f"link set {self._port} {'master hub' if is_up else 'nomaster'}")

    def set_route(self, other, is_up):
        """Makes only one other host unreachable, by sending its packets to an address that nobody has."""
        lost = f"replace {other.address} lladdr 02:00:00:00:00:99 nud permanent"
        ip(f"neigh {f'del {other.address}' if is_up else lost} dev eth0", self._within)


def new_cluster():
    cluster = ray_nodes.Cluster(takes_jobs=False, head_address=HEAD)
    cluster.head.wait()
    return cluster
