"""Gives a local job its files under the names that they have on a pool."""

import contextlib
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator

from ..htcondor import ConfigurationError, Destination, JobSpec
from ..htcondor.submitfile.checks import check_program, is_executable
from ..htcondor.submitfile.layout import COPIED, Layout, Layouts
from ..htcondor.submitfile.paths import Input, contains, is_url, leaves_directory
from ..htcondor.submitfile.transfers import Transfers

log = logging.getLogger(__name__)

#: The settings about files that mean the same here as on a pool.
HONOURED = ("shared_paths", "should_transfer_files", "skip_filechecks")
#: A job that ran without one of these would read other data, run other software or leave its files elsewhere.
REFUSED = (
    *("container_image", "docker_image", "environment", "input"),
    *("output_destination", "output_directory", "remote_initialdir", "transfer_output_remaps"),
)
_SCRATCH_PREFIX = ".pulsar-like-scratch-"
_SCHEMES = ("file://", "http://", "https://")
_DOWNLOAD_TIMEOUT = 60


class LocalLayouts:
    """Checks the jobs of one launch as a pool's manager would."""

    def __init__(self) -> None:
        self._by_settings: dict[str, tuple[Layouts, Transfers]] = {}
        self._warned = False

    def of(self, spec: JobSpec, destination: Destination) -> Layout:
        """Return a job's layout, or raise ConfigurationError. Files that only HTCondor cannot carry get a warning."""
        settings = {key: destination[key] for key in HONOURED if destination[key]}
        if repr(settings) not in self._by_settings:
            honoured = Destination(settings)
            self._by_settings[repr(settings)] = Layouts(honoured), Transfers(honoured)
        layouts, transfers = self._by_settings[repr(settings)]
        layout = layouts.of(_with_program_from_own_path(spec))
        layouts.check(spec, layout)
        if layouts.checked and not os.path.exists(layout.program.path):
            check_program(layout.program.path, must_exist=True, needs_exec_bit=True)
        for url in filter(is_url, spec.inputs):
            if not url.startswith(_SCHEMES) or not layouts.may_transfer:
                raise ConfigurationError(f"A local job cannot fetch {url!r}: it fetches only {', '.join(_SCHEMES)}")
        if not layouts.may_transfer:
            return layout._replace(inputs=())
        if (layout.inputs or layout.outputs) and not self._warned:
            try:
                transfers.commands(spec, layout)
            except ConfigurationError as error:
                self._warned = True
                log.warning("The job runs here, but a pool would refuse it. %s", error)
        return layout


def _with_program_from_own_path(spec: JobSpec) -> JobSpec:
    """Look a bare program name up on the job's own PATH, whose relative entries start at its `cwd`."""
    name, *arguments = spec.command
    if "/" in name or "\0" in name:
        return spec
    entries = [os.path.join(spec.cwd or "", entry) for entry in os.get_exec_path({**os.environ, **spec.env})]
    return spec._replace(command=[shutil.which(name, path=os.pathsep.join(entries)) or name, *arguments])


def _is_misplaced(item: Input, spec: JobSpec, layout: Layout) -> bool:
    """Say whether the job would look for an input under a name that its own directory does not have for it."""
    if is_url(item.source):
        return True
    there = os.path.join(spec.cwd or "", item.name)
    if item.given[0] != "/" or (os.path.exists(there) and os.path.samefile(there, item.source)):
        return False
    whole_path = re.compile(rf"(?<![\w.]){re.escape(item.source)}(?![\w.-])")
    read_in_place = any(whole_path.search(word) for word in (*spec.command[1:], *spec.env.values()))
    return not read_in_place or any(contains(item.name, path) for path in layout.outputs)


@contextlib.contextmanager
def working_directory(spec: JobSpec, layout: Layout) -> Iterator[tuple[str, str]]:
    """Yield the directory that the job runs in and the program to start there. Raises OSError or ValueError.

    The directory is the job's own, unless an input or the program has to be copied. Then it is a scratch directory with
    the copies and a link to everything else in the job's own, and what the job wrote is moved back at the end.
    """
    cwd, name, program = spec.cwd or "", spec.command[0], layout.program
    needs_exec_bit = program.way == COPIED and not is_executable(program.path)
    if not needs_exec_bit and not any(_is_misplaced(item, spec, layout) for item in layout.inputs):
        yield cwd, name
        return
    scratch = os.path.realpath(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=cwd if os.access(cwd, os.W_OK) else None))
    try:
        for item in layout.inputs:
            if item.name and (item.given[0] == "/" or is_url(item.source) or not leaves_directory(item.given)):
                _copy(item.source, os.path.join(scratch, item.name))
        name = program.path if "/" in name else name
        if needs_exec_bit:
            name = shutil.copyfile(program.path, os.path.join(scratch, program.name))
            os.chmod(name, 0o755)
        _link_the_rest(cwd, scratch)
        given = dict(_entries(scratch))
    except BaseException:
        shutil.rmtree(scratch, ignore_errors=True)
        raise
    try:
        yield scratch, name
    finally:
        # If this fails, the scratch directory stays, with the files that could not be moved.
        _move_back(scratch, cwd, given, layout)
        shutil.rmtree(scratch, ignore_errors=True)


def _copy(source: str, target: str) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    if is_url(source):
        from urllib.request import urlopen  # This module is slow to import, and few jobs need it.

        with urlopen(source, timeout=_DOWNLOAD_TIMEOUT) as download, open(target, "wb") as file:
            shutil.copyfileobj(download, file)
    elif os.path.isdir(source):
        os.makedirs(target, exist_ok=True)
        for entry in list(os.scandir(source)):
            below = os.path.join(target, entry.name)
            if entry.is_symlink() and entry.is_dir():  # The link could lead back to a parent, so it is not followed.
                if not os.path.lexists(below):
                    os.symlink(entry.path, below)
            elif not entry.name.startswith(_SCRATCH_PREFIX):
                _copy(entry.path, below)
    elif not os.path.lexists(target):
        (shutil.copy2 if os.path.isfile(source) else os.symlink)(source, target)


def _link_the_rest(directory: str, scratch: str) -> None:
    """Show the job what it would have seen in its own directory, wherever no copy has taken the name."""
    for name in os.listdir(directory):
        source, target = os.path.join(directory, name), os.path.join(scratch, name)
        if not os.path.lexists(target):
            if not name.startswith(_SCRATCH_PREFIX):
                os.symlink(source, target)
        elif os.path.isdir(source) and os.path.isdir(target) and not os.path.islink(target):
            _link_the_rest(source, target)


def _entries(scratch: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield each path in a scratch directory, parents first, with a stamp that changes when a file is written."""
    for directory, subdirectories, files in os.walk(scratch):
        for path in (os.path.join(directory, name) for name in (*subdirectories, *files)):
            found = os.lstat(path)
            stamp = () if os.path.isdir(path) and not os.path.islink(path) else (found.st_ino, found.st_mtime_ns)
            yield path[len(scratch) + 1 :], stamp and (*stamp, found.st_size)


def _move_back(scratch: str, cwd: str, given: dict[str, tuple[int, ...]], layout: Layout) -> None:
    """Move what is new or changed into the job's own directory."""
    foreign = [item.name for item in layout.inputs if layout.outputs and (item.given[0] == "/" or is_url(item.source))]
    # Links go first, while the files that they point to are still there.
    for name, stamp in sorted(_entries(scratch), key=lambda entry: not os.path.islink(os.path.join(scratch, entry[0]))):
        if given.get(name) == stamp:
            continue
        # As on a pool, an edited copy of a file from elsewhere stays behind if the job has named other outputs.
        is_copy = name in given and any(contains(copy, name) for copy in foreign)
        if is_copy and not any(contains(output, name) for output in layout.outputs):
            continue
        source, target = os.path.join(scratch, name), os.path.realpath(os.path.join(cwd, name))
        os.makedirs(os.path.dirname(target) if stamp else target, exist_ok=True)
        if not stamp or os.path.realpath(source) == target:
            continue
        if os.path.isdir(target):
            raise IsADirectoryError(f"{source} cannot replace the directory {target}")
        if os.path.islink(source) and os.path.isfile(source) and os.path.realpath(source).startswith(scratch + "/"):
            shutil.copy2(source, target)  # The link's target may stay in the scratch directory.
        else:
            shutil.move(source, target)
