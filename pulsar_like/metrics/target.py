"""Parses the setting `metrics`, which is an address to listen on or a file to write."""

import os
import re
from importlib.util import find_spec
from typing import NamedTuple

from ..home import default_home
from ..htcondor import ConfigurationError

DEFAULT_PORT = 9464
_ADDRESS = re.compile(r"(?:(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<host>[\w.-]*)):)?(?P<port>[0-9]{1,5})")


class Target(NamedTuple):
    """Says where metrics go. It has either an address or a file."""

    #: The processes that have this target add up their figures in files whose paths begin with this.
    stem: str
    address: tuple[str, int] | None = None
    file: str | None = None

    def __str__(self) -> str:
        return "{} port {}".format(*self.address) if self.address else str(self.file)


def parse_target(setting: str | None) -> Target | None:
    """Return None if metrics are off. Raises ConfigurationError, also if prometheus_client is missing."""
    text = (setting or "").strip()
    if text.lower() in ("", "false", "no", "off", "0"):
        return None
    found = _ADDRESS.fullmatch(str(DEFAULT_PORT) if text.lower() in ("true", "yes", "on", "1") else text)
    path = os.path.expanduser(text)
    if found and 0 < int(found["port"]) < 65536:
        host, port = found["v6"] or found["host"] or "127.0.0.1", int(found["port"])
        # A home directory can be shared by several machines, and a port cannot.
        target = Target(os.path.join(default_home(), "metrics", f"{os.uname().nodename}-{host}-{port}"), (host, port))
    elif os.path.isabs(path) and path.endswith(".prom") and path.isprintable():
        path = os.path.realpath(path)
        target = Target(path, file=path)
    else:
        raise ConfigurationError(
            f"metrics = {text[:100]!r}: expected a port, HOST:PORT, or an absolute path that ends in .prom"
        )
    if not find_spec("prometheus_client"):
        raise ConfigurationError("metrics needs prometheus_client: install the extra, pulsar_like[metrics]")
    return target
