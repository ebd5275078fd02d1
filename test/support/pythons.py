"""Old Pythons, in environments that do not have pulsar_like."""

import os
import shutil
import subprocess
from pathlib import Path

from pulsar_like.sandbox.pytest_plugin import unavailable


def _output(*command):
    """What a command prints, or None if it is absent or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=240).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def _candidates(version, directory):
    yield shutil.which(f"python{version}")
    if root := _output("pyenv", "root") or os.environ.get("PYENV_ROOT"):
        yield from Path(root).glob(f"versions/{version}.*/bin/python")
    _output("micromamba", "create", "-y", "-p", directory, "-c", "conda-forge", f"python={version}")
    yield directory / "bin/python"


def environment(version, directory, *packages):
    """The interpreter of a new virtual environment with this version of Python and only these packages."""
    for python in filter(None, _candidates(version, directory / "conda")):
        # A pyenv shim is on PATH whether or not it works.
        if (_output(python, "--version") or "").startswith(f"Python {version}."):
            break
    else:
        unavailable(f"no Python {version} on PATH, in pyenv or from micromamba")
    venv = directory / "venv"
    subprocess.run([python, "-m", "venv", *(() if packages else ["--without-pip"]), venv], check=True)
    if packages and _output(venv / "bin/python", "-m", "pip", "install", "--only-binary=:all:", *packages) is None:
        unavailable(f"pip cannot install {' '.join(packages)} for Python {version}")
    return venv / "bin/python"
