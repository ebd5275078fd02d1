"""Runs a program to its end, and raises SandboxError for every kind of failure."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from ._errors import SandboxError


def output_of(*argv: str | Path, env: Mapping[str, str] | None = None, timeout: float | None = None) -> str:
    name = Path(argv[0]).name
    try:
        done = subprocess.run(
            argv, check=False, env=env, timeout=timeout, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )
    except OSError as error:
        raise SandboxError(f"cannot run {name}: {error.strerror}") from error
    except subprocess.TimeoutExpired:
        raise SandboxError(f"{name} did not finish in {timeout:.0f} s") from None
    if done.returncode:
        raise SandboxError(f"{name} exited with {done.returncode}: {done.stderr.strip() or done.stdout.strip()}")
    return done.stdout


def environment(overrides: Mapping[str, str]) -> dict[str, str]:
    """Return this process's environment, without the variables that would override a pool's configuration file."""
    kept = {name: value for name, value in os.environ.items() if not name.upper().startswith(("_CONDOR_", "CONDOR_"))}
    return {**kept, **overrides}
