"""Turns a Ganga job and its input sandbox into a JobSpec."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from GangaCore.GPIDev.Lib.File import File, FileBuffer

from ...htcondor import ConfigurationError, JobSpec
from .jobs import ledger_directory


class SpecBuilder:
    """Builds specs. It copies each input into the master's workspace once, so that later edits reach no job."""

    def __init__(self, master: Any, shared_config: Any) -> None:
        self._master = master
        self._shared = [*(shared_config.getSandboxFiles() if shared_config else master.inputsandbox)]
        self._sandbox = Path(master.getInputWorkspace().getPath())
        self._logs = str(ledger_directory(master.id))
        self._staged: dict[str, dict[str, str]] = {}

    def build(self, job: Any, config: Any) -> JobSpec:
        if job.virtualization:
            raise ConfigurationError("job.virtualization is not supported: use the setting container_image")
        files = [*self._shared, *config.getSandboxFiles(), *map(File, config.getSharedFiles()), *self._inputs(job)]
        staged = {name: path for file in files for name, path in self._stage(file).items()}
        program, settings = config.getExeString(), dict(job.backend.settings)
        if shipped := staged.pop(os.path.normpath(program), None):
            program, settings = shipped, {**settings, "transfer_executable": True}
        return JobSpec(
            [program, *config.getArgStrings()],
            cwd=job.getOutputWorkspace().getPath(),
            env=config.env or {},
            # A file that belongs in a subdirectory travels in it.
            inputs=list(dict.fromkeys(path.rsplit("/", name.count("/"))[0] for name, path in staged.items())),
            settings=settings,
            stdout="stdout",
            stderr="stderr",
            log=self._logs,
        )

    def _inputs(self, job: Any) -> Iterable[Any]:
        yield from job.inputfiles or self._master.inputfiles
        if data := job.inputdata or self._master.inputdata:
            if getattr(data, "treat_as_inputfiles", False):
                yield from data.files
            if hasattr(data, "getFilenameList"):
                yield FileBuffer("__GangaInputData.txt__", "\n".join(data.getFilenameList()))

    def _stage(self, file: Any) -> dict[str, str]:
        """Copy what `file` stands for, and return the copies by their paths in the job's directory."""
        traits = ("name", "subdir", "contents", "namePattern", "localDir", "lfn", "locations")
        key = repr([type(file).__name__, *(getattr(file, trait, None) for trait in traits)])
        if key not in self._staged:
            place = self._sandbox / hashlib.sha256(key.encode()).hexdigest()[:16]
            if not place.exists():
                with tempfile.TemporaryDirectory(dir=self._sandbox) as draft:
                    _copy(file, Path(draft, "files"))
                    Path(draft, "files").rename(place)
            self._staged[key] = {str(path.relative_to(place)): str(path) for path in place.rglob("*") if path.is_file()}
        return self._staged[key]


def _copy(file: Any, directory: Path) -> None:
    directory.mkdir()
    if not isinstance(file, File | FileBuffer):
        file.copyTo(str(directory))
        if not any(directory.iterdir()):
            raise ConfigurationError(f"no input file matches {os.path.join(file.localDir or '', file.namePattern)}")
        return
    target = Path(os.path.normpath(directory / file.getPathInSandbox()))
    if directory not in target.parents:
        raise ConfigurationError(f"the input file {file.getPathInSandbox()} would be outside the job's directory")
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(file, File):
        shutil.copy(file.name, target)
    else:
        target.write_bytes(os.fsencode(file.getContents()))
    if file.isExecutable():
        target.chmod(target.stat().st_mode | 0o100)
