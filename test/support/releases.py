"""The code of an earlier release, from the repository's own history."""

import io
import subprocess
import tarfile
from pathlib import Path

import pytest

FIRST, SECOND = "75daf82", "b3841f6"


def checkout(commit, directory):
    """Unpack a release's package and test support into a directory, which can then go on PYTHONPATH."""
    command = ["git", "-C", str(Path(__file__).parents[2]), "archive", commit, "pulsar_like", "test/support"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout does not have the commit {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(directory, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
    return directory
