"""Ports on loopback, for the servers that tests start."""

import os
import socket
from contextlib import suppress

# Below the ports that the system hands to outgoing connections, one of which could take a port
# before its server binds it. Suites that run side by side start at different places.
UNTRIED = iter(range(20_000 + os.getpid() % 50 * 200, 32_000))


def free_port():
    for port in UNTRIED:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no port is free")


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
