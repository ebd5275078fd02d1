"""Tells what a local job has written at its outputs. It runs among files that were there before, unlike on a pool."""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from ..htcondor import JobSpec
from ..htcondor.submitfile.layout import Layout
from ..htcondor.submitfile.paths import contains, is_in_place, tidy

#: The manifest of a running job is dated this far ahead, so that it covers the job's last writes if both are killed.
_LEASE_SECONDS = 1.0
#: Listing a running job's outputs takes at most this share of the time.
_LISTING_SHARE = 0.05

_lock = threading.Lock()
_watches: set["OutputWatch"] = set()


class _Stamp(NamedTuple):
    """Any write to a file changes its stamp."""

    inode: int
    changed_ns: int
    size: int
    owner: int


#: For each output, the stamp of each path at or under it.
_Stamps = dict[str, dict[str, _Stamp]]


class OutputWatch:
    """Compares a job's outputs after its run with what they were before. Its `with` block spans the run.

    The manifest is locked meanwhile, so that whoever clears the way for the next attempt waits for this one to stop.
    """

    def __init__(self, spec: JobSpec, layout: Layout) -> None:
        self._spec, self._cwd = spec, spec.cwd or ""
        self._inputs = [item.name for item in layout.inputs if is_in_place(item, self._cwd)]
        self._paths = {name: os.path.realpath(os.path.join(self._cwd, name)) for name in layout.outputs if name}
        #: The outputs that other local jobs had too while this one ran, so that a new file may be anybody's.
        self._shared: set[str] = set()
        self._before: _Stamps = {}
        self._after: _Stamps = {}
        self._manifest: BinaryIO | None = None
        self._listed: list[str] = []
        self._next_listing = 0.0

    def __enter__(self) -> "OutputWatch":
        if self._spec.manifest:
            self._manifest = open(self._spec.manifest, "wb")
            with contextlib.suppress(OSError):  # Some network filesystems have no locks.
                fcntl.flock(self._manifest, fcntl.LOCK_EX)
        with _lock:
            for other in _watches:
                self._note_overlap(other)
                other._note_overlap(self)
            _watches.add(self)
        self._before = self._look()
        return self

    def __exit__(self, *exception: object) -> None:
        self._after = self._look()
        with _lock:
            _watches.remove(self)
        if self._manifest:
            with self._manifest:
                self._list(self._after, self._manifest)
                os.utime(self._manifest.fileno())
                with contextlib.suppress(OSError):  # Closing would leave the lock with a forked copy of this process.
                    fcntl.flock(self._manifest, fcntl.LOCK_UN)

    def note_progress(self) -> None:
        """Keep the manifest current while the job runs, since nobody will write it if this process is killed."""
        if self._manifest:
            with contextlib.suppress(OSError):  # If the trouble lasts, the end of the run reports it.
                if (began := time.monotonic()) >= self._next_listing:
                    self._list(self._look(), self._manifest)
                    self._next_listing = began + (time.monotonic() - began) / _LISTING_SHARE
                os.utime(self._manifest.fileno(), (time.time(), time.time() + _LEASE_SECONDS))

    def _look(self) -> _Stamps:
        return {name: dict(self._stamps(name)) for name in self._paths}

    def _note_overlap(self, other: "OutputWatch") -> None:
        streams = [os.path.realpath(path) for path in (other._spec.stdout, other._spec.stderr) if path]
        for theirs in (*other._paths.values(), *streams):
            self._shared.update(name for name, ours in self._paths.items() if contains(ours, theirs))
            self._shared.update(name for name, ours in self._paths.items() if contains(theirs, ours))

    def _stamps(self, name: str, follow: bool = True) -> Iterator[tuple[str, _Stamp]]:
        """Yield each path at or under a name with its stamp. A directory's path ends in a slash."""
        path = os.path.join(self._cwd, name)
        try:
            found = os.stat(path, follow_symlinks=follow)
            is_directory = os.path.isdir(path) and (follow or not os.path.islink(path))
            entries = os.listdir(path) if is_directory else []
        except OSError:
            return
        yield f"{name}/" if is_directory else name, _Stamp(found.st_ino, found.st_ctime_ns, found.st_size, found.st_uid)
        for entry in entries:
            yield from self._stamps(f"{name}/{entry}", follow=False)

    def problem(self) -> str | None:
        """Say which output the job has not made, if there is one."""
        for name, after in self._after.items():
            path = tidy(os.path.join(self._cwd, name))
            if not after:
                return f"A file or directory of the job is missing: {path}"
            may_be_unchanged = list(after) == [f"{name}/"] or any(contains(name, item) for item in self._inputs)
            if after == self._before[name] and not may_be_unchanged:
                return f"The job did not write its output {path}, which is still as it was before."
        return None

    def _list(self, found: _Stamps, manifest: BinaryIO) -> None:
        """List what the job has written. In a directory, a file that is another account's or not new is left out."""
        written = []
        for name in self._paths.keys() - self._shared:
            before, for_others_too = self._before[name], f"{name}/" in self._spec.outputs
            for path, stamp in found[name].items():
                if path == name:
                    is_its_own = stamp != before.get(path)
                else:
                    is_its_own = path not in before and stamp.owner == os.geteuid()
                if is_its_own and not (for_others_too and path.endswith("/")):
                    written.append(path)
        if written != self._listed:
            manifest.seek(0)
            manifest.truncate()
            manifest.writelines(os.fsencode(path) + b"\0" for path in written)
            manifest.flush()
            self._listed = written
