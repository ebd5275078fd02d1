"""Chooses which HTCondor a pool runs."""

import os
import re
import shutil
from pathlib import Path

from . import _debian
from ._commands import environment, output_of
from ._config import Installation
from ._errors import SandboxError

_SYSTEM_PATH = ("/usr/sbin", "/usr/local/sbin")  # Ordinary accounts often have neither on their PATH.
_ADVICE = (
    "Install HTCondor's daemons (the package `condor`; see https://htcondor.org/downloads/) and put condor_master "
    "on PATH. The `htcondor` package on PyPI has the bindings only."
)


def find(version: str | None) -> Installation:
    """Return the installed HTCondor if it is of that version or none is asked for, and otherwise Debian's."""
    version = version or os.environ.get("PULSAR_LIKE_SANDBOX_VERSION", "")
    wanted = _parse(version) if version else ()
    master = shutil.which("condor_master", path=os.pathsep.join([*os.get_exec_path(), *_SYSTEM_PATH]))
    if master:
        installed = _inspect(Path(master).resolve().parent.parent)
        if installed.version[: len(wanted)] == wanted:
            return installed
    name = f"HTCondor {version}".strip()
    try:
        debian = _inspect(_debian.unpacked(_suite(wanted)))
        if debian.version[: len(wanted)] != wanted:
            raise SandboxError(f"{debian.prefix.parent} holds {'.'.join(map(str, debian.version))}")
    except (SandboxError, OSError) as error:
        raise SandboxError(f"{name} is not installed, and Debian's cannot be used: {error}\n{_ADVICE}") from error
    return debian


def _parse(version: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]+(\.[0-9]+){0,2}(\.x)?", version):
        raise SandboxError(f"{version!r} is not an HTCondor version; give one such as '23.9' or '25'")
    return tuple(int(part) for part in version.removesuffix(".x").split("."))


def _suite(wanted: tuple[int, ...]) -> str:
    if not wanted or wanted[0] >= 25:
        return "sid"
    if wanted[:2] in ((23,), (23, 9)):
        return "trixie"
    raise SandboxError("Debian has only 23.9, and 25 or later")


def _inspect(prefix: Path) -> Installation:
    banner = output_of(prefix / "bin/condor_version", env=environment({"CONDOR_CONFIG": os.devnull}), timeout=60)
    found = re.search(r"CondorVersion: (\d+\.\d+\.\d+)", banner)
    if not found:
        raise SandboxError(f"{prefix}/bin/condor_version names no version: {banner.strip()!r}")
    return Installation(prefix, _parse(found[1]))
