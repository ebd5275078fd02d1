"""Installs servers for the tests, and finds them ports on loopback."""

import contextlib
import fcntl
import ipaddress
import os
import random
import shutil
import socket
import subprocess
from pathlib import Path


def from_conda_forge(package, directory, program):
    """Return the path of a program, which is installed into the cache first. Raises RuntimeError if it cannot be."""
    prefix = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pulsar-like", directory)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with open(prefix.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "bin" / program).exists():
            tool = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
            if not tool:
                raise RuntimeError(f"there is no micromamba, mamba or conda to install {package} with")
            command = [tool, "create", "-y", "-p", prefix, "--override-channels", "-c", "conda-forge", package]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"conda-forge's {package} could not be installed: {done.stderr[-500:]}")
    return prefix / "bin" / program


def free_ports(count):
    """Choose ports below those that Linux gives out itself. One of those can be taken meanwhile, even by its client."""
    ports = []
    for port in random.SystemRandom().sample(range(10_000, 25_000), 1000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    raise RuntimeError("No port is free")


def listening_on(port):
    """The addresses on which this machine listens at a TCP port, as Linux lists them."""
    found = set()
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        for _, local, _, state, *_ in map(str.split, table.read_text().splitlines()[1:]):
            address, number = local.split(":")
            if state == "0A" and int(number, 16) == port:
                words = (bytes.fromhex(address[start : start + 8])[::-1] for start in range(0, len(address), 8))
                found.add(str(ipaddress.ip_address(b"".join(words))))
    return found
