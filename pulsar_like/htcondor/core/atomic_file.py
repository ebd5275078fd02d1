"""Writes a file so that a reader finds either all of it or what was there before."""

from __future__ import annotations

import contextlib
import os


def write_atomically(path: str | os.PathLike[str], content: bytes, mode: int = 0o666, sync: bool = False) -> None:
    """Write a draft beside `path` and rename it, which replaces a link too. `sync` first puts the draft on the disk."""
    directory, name = os.path.split(os.fspath(path))
    draft = os.path.join(directory, f".{name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
