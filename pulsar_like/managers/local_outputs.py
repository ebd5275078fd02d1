"""Tells what a local job has written at its outputs. It runs among files that were there before, unlike on a pool."""

import os
import threading
from collections.abc import Iterator

from ..htcondor import JobSpec
from ..htcondor.submitfile.layout import Layout
from ..htcondor.submitfile.paths import contains, is_in_place, tidy

_lock = threading.Lock()
_watches: set["OutputWatch"] = set()


class OutputWatch:
    """Compares a job's outputs after its run with what they were before. Its `with` block spans the run."""

    def __init__(self, spec: JobSpec, layout: Layout) -> None:
        self._spec, self._cwd = spec, spec.cwd or ""
        self._inputs = [item.name for item in layout.inputs if is_in_place(item, self._cwd)]
        self._paths = {name: os.path.realpath(os.path.join(self._cwd, name)) for name in layout.outputs if name}
        #: The outputs that other local jobs had too while this one ran, so that a new file may be anybody's.
        self._shared: set[str] = set()
        self._before: dict[str, dict[str, tuple[int, ...]]] = {}
        self._after: dict[str, dict[str, tuple[int, ...]]] = {}

    def __enter__(self) -> "OutputWatch":
        with _lock:
            for other in _watches:
                self._note_overlap(other)
                other._note_overlap(self)
            _watches.add(self)
        self._before = {name: dict(self._stamps(name)) for name in self._paths}
        return self

    def __exit__(self, *exception: object) -> None:
        self._after = {name: dict(self._stamps(name)) for name in self._paths}
        with _lock:
            _watches.remove(self)

    def _note_overlap(self, other: "OutputWatch") -> None:
        streams = [os.path.realpath(path) for path in (other._spec.stdout, other._spec.stderr) if path]
        for theirs in (*other._paths.values(), *streams):
            self._shared.update(name for name, ours in self._paths.items() if contains(ours, theirs))
            self._shared.update(name for name, ours in self._paths.items() if contains(theirs, ours))

    def _stamps(self, name: str, follow: bool = True) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yield each path at or under a name with a stamp that any write changes. A directory's ends in a slash."""
        path = os.path.join(self._cwd, name)
        try:
            found = os.stat(path, follow_symlinks=follow)
            is_directory = os.path.isdir(path) and (follow or not os.path.islink(path))
            entries = os.listdir(path) if is_directory else []
        except OSError:
            return
        yield f"{name}/" if is_directory else name, (found.st_ino, found.st_ctime_ns, found.st_size)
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

    def write_manifest(self) -> None:
        """List what is surely the job's. In a directory, a file that has merely changed may have been edited."""
        if not self._spec.manifest:
            return
        written = []
        for name in self._paths.keys() - self._shared:
            before, for_others_too = self._before[name], f"{name}/" in self._spec.outputs
            for path, stamp in self._after[name].items():
                is_new = path not in before or (path == name and stamp != before[path])
                if is_new and not (for_others_too and path.endswith("/")):
                    written.append(path)
        with open(self._spec.manifest, "wb") as file:
            file.writelines(os.fsencode(path) + b"\0" for path in written)
