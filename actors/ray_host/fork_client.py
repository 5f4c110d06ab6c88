"""The raylet runs this script for each new worker. It asks the fork server for that worker, and exits.

It runs without site-packages, and imports only what Python has built in.
"""

import _socket
import marshal
import os
import sys

SOCKET_FILE = "fork"
EARLY_WORK_FILE = "early_work"
"""Both files lie in Ray's private folder, which is also the raylet's home. The second holds a pickled function."""

if __name__ == "__main__":
    connection = _socket.socket(_socket.AF_UNIX)
    connection.connect(f"{os.environ['HOME']}/{SOCKET_FILE}")
    connection.sendall(marshal.dumps((sys.argv[1:], dict(os.environ))))
