"""Maps a function over items as one stored job, so that the same call in a later process carries on with it."""

import contextlib
import hashlib
import json
import logging
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..htcondor import CANCELLED, FAILED, RUNNING, ConfigurationError, JobStatus
from ..jobs import Client, Job, JobExists, NoSuchJob, Result
from ..progress_bar import progress_bar
from .calls import PYTHON_VERSION, CallFiles
from .chunks import Chunking, in_chunks
from .dispatcher import IDLE_SECONDS, report_idle
from .fingerprint import fingerprint
from .map_files import claim, remove_unclaimed, write_calls
from .modules import own_modules
from .pickling import modules_reached
from .results import Outcome, Results

log = logging.getLogger(__name__)

#: This file in the job's directory has the checksum of each of the user's modules, so that a refusal can name one.
_MODULES = "modules.json"
_EARLIER_FORMAT = re.compile(r"map-[0-9a-f]{32}")
#: A chunksize is advised if it would be at least this, and there are at least twice as many jobs.
_LEAST_ADVISED = 10


class DurableMap:
    """One call of `Client.map`, on the store whose mark is `owner`. The files of the calls are under `home`."""

    job: Job
    _directory: Path

    def __init__(
        self,
        client: Client,
        home: str,
        owner: str,
        function: Callable[..., Any],
        iterables: Iterable[Iterable[Any]],
        chunksize: int | None,
    ) -> None:
        if not callable(function):
            raise ConfigurationError(f"Expected a function, not {function!r:.100}")
        self._client, self._root, self._owner, self._function = client, Path(home, "functions"), owner, function
        self.chunks = list(in_chunks(zip(*iterables, strict=False), chunksize))

    def _place(self, name: str, stored: Path | None) -> tuple[Path, dict[str, str]]:
        """Return the directory for the calls, and the checksums of the user's modules by their paths.

        The directory is part of each subjob's command, so other calls under this name are other work to the store.
        """
        if stored and _EARLIER_FORMAT.fullmatch(stored.name):
            if stored.name == f"map-{fingerprint(name, self._function, *self.chunks, by_parts=False)[:32]}":
                return self._root / stored.name, {}
        calls = fingerprint(self._owner, name, self._function, self.chunks)
        modules = own_modules(modules_reached((self._function, self.chunks))).values()
        checksums = {module.path: hashlib.sha256(module.source).hexdigest() for module in modules}
        return self._root / f"map-{calls[:24]}-{fingerprint(*checksums.values())[:16]}", checksums

    def submit(
        self,
        name: str | None,
        python: str | os.PathLike[str] | None,
        settings: Mapping[str, Any],
        update: bool,
        **options: Any,
    ) -> None:
        """Record the job or find it again, and have all that has no value run."""
        if update and name is None:
            raise ConfigurationError("update needs the name of the map")
        name = f"map-{os.urandom(5).hex()}" if name is None else name
        try:
            before = self._client.job(name)
            subjobs = before.status().subjobs
        except NoSuchJob:
            before, subjobs = None, []
        stored = self._stored_directory(subjobs)
        remove_unclaimed(self._root)
        directory, checksums = self._place(name, stored)
        if before and stored and (directory == stored or not update):
            _check_same_code(before, stored, {} if directory == stored else checksums)
        is_new, is_earlier_format = not directory.exists(), bool(_EARLIER_FORMAT.fullmatch(directory.name))
        names = write_calls(directory, self._function, self.chunks, python, is_earlier_format)
        files = CallFiles(str(directory))
        specs = [files.spec(*each, settings=settings) for each in names]
        try:
            self.job = self._client.submit(specs, name=name, update=update, **options)
        except ConfigurationError as error:
            if is_new:
                shutil.rmtree(directory, ignore_errors=True)
            if isinstance(error, JobExists):
                also = "For a map, the function and the items have to be the same too, and so does Python's version."
                raise JobExists(f"{error} {also}") from None
            raise
        self._directory = directory
        claim(directory, Path(self.job.directory))
        CallFiles(self.job.directory).create(_MODULES, json.dumps(checksums).encode())
        if stored and stored != directory:
            shutil.rmtree(stored, ignore_errors=True)
            return
        # Submitting has run the interrupted subjobs again, and an update the failed ones too.
        states = (CANCELLED,) if update else (FAILED, CANCELLED)
        if again := [result.index for result in subjobs if result.state in states and not result.interrupted]:
            self.job.retry(again)

    def _stored_directory(self, subjobs: list[Result]) -> Path | None:
        """Return the directory of a stored job's calls, if the job is a map."""
        directory = Path(subjobs[0].command[-1]).parent if subjobs and subjobs[0].command else Path()
        return directory if directory.parent == self._root and directory.name.startswith("map-") else None

    def _read(self, result: Result, may_run_again: bool = True) -> list[Outcome]:
        status = JobStatus(**{field: getattr(result, field) for field in JobStatus._fields})
        results = Results(status, result.stdout, result.stderr, len(self.chunks[result.index]))
        outcomes = [outcome if outcome.begun else Outcome(error=results.failure()) for outcome in results]
        if not (results.damaged and may_run_again):
            return outcomes
        log.warning("The result of subjob %d of %r is damaged, so it runs again.", result.index, self.job.name)
        self.job.retry([result.index], force=True)
        return self._read(self.job.wait([result.index]).subjobs[0], may_run_again=False)

    def _advise(self, outcomes: list[Outcome]) -> None:
        chunking = Chunking(self.job.size, 0)
        chunking.measured([outcome.seconds for outcome in outcomes if outcome.seconds is not None])
        if (size := min(chunking.size, self.job.size // 2)) >= _LEAST_ADVISED:
            log.warning(
                "A call of the map %r took far less time than a job takes to start. The map would be much faster with"
                " chunksize=%d, and with update=True if it keeps its name.",
                self.job.name,
                size,
            )

    def values(self, return_exceptions: bool, advise: bool, goes_on: bool) -> Iterator[Any]:
        """Yield the values in order. `goes_on` says whether the subjobs outlive this process."""
        job, ended, count, has_failed = self.job, dict[int, Result](), 0, False
        results = _outcomes(job)
        try:
            with progress_bar(job):
                for index in range(job.size):
                    while index not in ended:
                        result = next(results)
                        ended[result.index], count = result, count + 1
                    outcomes = self._read(ended.pop(index))
                    if advise and index == 0 and not job.ran_nothing:
                        self._advise(outcomes)
                    has_failed = has_failed or any(outcome.error is not None for outcome in outcomes)
                    if index == job.size - 1 and not has_failed:
                        shutil.rmtree(self._directory, ignore_errors=True)
                    for outcome in outcomes:
                        if outcome.error is not None and not return_exceptions:
                            raise outcome.error
                        yield outcome.pop_value() if outcome.error is None else outcome.error
        finally:
            if goes_on and count < job.size and not job.ran_nothing:
                log.warning(
                    "The map's subjobs that are in the pool go on. To go on too, make the same call with name=%r."
                    " To stop them: pulsar-like cancel %s",
                    job.name,
                    shlex.quote(job.name),
                )


def _check_same_code(job: Job, stored: Path, checksums: Mapping[str, str]) -> None:
    """Raise JobExists if the stored calls are another Python's, or if a module has another checksum on record."""
    version, recorded = CallFiles(str(stored)).python_version(), {}
    if version not in (None, PYTHON_VERSION):
        raise JobExists(
            f"The calls of the map {job.name!r} were pickled by Python {version}, and {PYTHON_VERSION} cannot run them."
            f" Go on with Python {version}, choose another name, or forget that job first."
        )
    with contextlib.suppress(OSError, ValueError):
        recorded = json.loads(Path(job.directory, _MODULES).read_text())
    if changed := [path for path, checksum in checksums.items() if recorded.get(path, checksum) != checksum]:
        raise JobExists(
            f"The map {job.name!r} is out of date: {', '.join(changed)} has changed. To run its items again, pass"
            " update=True. Otherwise choose another name, or forget that job first."
        )


def _outcomes(job: Job) -> Iterator[Result]:
    """Yield each subjob's outcome as it comes, and log why if none comes and none is running."""
    remaining, patience = set(range(job.size)), IDLE_SECONDS
    while remaining:
        before = len(remaining)
        try:
            for result in job.results(remaining if before < job.size else None, timeout=patience):
                remaining.discard(result.index)
                yield result
        except TimeoutError:
            if len(remaining) == before and RUNNING not in job.counts:
                patience *= 2
                report_idle(lambda: job.why_idle().values())
