"""A network namespace with only loopback, so that neither an agent nor the server can reach anything else."""

import fcntl
import shutil
import socket
import struct
import sys

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def isolated(command):
    """The command line that runs `command` in a new namespace. It needs no privileges."""
    if not shutil.which("unshare"):
        sys.exit("the agents run only in a network namespace, which takes Linux and its `unshare`")
    return ["unshare", "--map-root-user", "--net", *command]


def require_only_loopback():
    """Exits unless loopback is the only interface, and brings it up."""
    if (names := [name for _, name in socket.if_nameindex()]) != ["lo"]:
        sys.exit(f"refusing to run the agents beside these network interfaces: {', '.join(names)}")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
