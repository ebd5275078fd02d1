"""Maps a function over items as one stored job, so that the same call in a later process carries on with it."""

import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from ..htcondor import CANCELLED, FAILED, RUNNING, ConfigurationError, JobStatus
from ..jobs import Client, Job, JobExists, NoSuchJob, Result
from .calls import CallFiles, in_chunks, read_result, writing
from .dispatcher import IDLE_SECONDS, report_idle
from .fingerprint import fingerprint

_T = TypeVar("_T")
_FUNCTION = "call-function"
#: Files of calls that no job has claimed by then were left by a process that died before it submitted them.
_UNCLAIMED_SECONDS = 24 * 3600


def durable_map(
    client: Client,
    home: str,
    function: Callable[..., _T],
    iterables: Iterable[Iterable[Any]],
    *,
    name: str | None = None,
    manager: str | None = None,
    chunksize: int = 1,
    max_in_flight: int | None = None,
    python: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Iterator[_T]:
    """Do the work of `Client.map`, with the files of the calls under `home`."""
    if not callable(function):
        raise ConfigurationError(f"Expected a function, not {function!r:.100}")
    call_each, rest = in_chunks(function, iterables, chunksize)
    chunks = list(rest)
    if not chunks:
        return iter(())
    name = f"map-{os.urandom(5).hex()}" if name is None else name
    failed = _failed_earlier(client, name)
    root = Path(home, "functions")
    _remove_unclaimed(root)
    # The directory is part of each subjob's command, so other calls under this name are other work to the store.
    files = CallFiles(str(root / f"map-{fingerprint(name, function, *chunks)[:32]}"))
    is_new = _write_calls(Path(files.directory), call_each, chunks)
    files.write_worker(python)
    specs = (files.spec(_FUNCTION, f"call-{index}", settings=settings or {}) for index in range(len(chunks)))
    try:
        job = client.submit(specs, name=name, manager=manager, max_in_flight=max_in_flight)
    except ConfigurationError as error:
        if is_new:
            shutil.rmtree(files.directory, ignore_errors=True)
        if isinstance(error, JobExists):
            raise JobExists(f"{error} For a map, the function and the items have to be the same too.") from None
        raise
    claim = _claim(Path(files.directory), Path(job.directory))
    if failed:
        job.retry(failed)
    return _values(job, claim)


def _failed_earlier(client: Client, name: str) -> list[int]:
    """Return the subjobs that have no value and that submitting the name again would not run."""
    try:
        subjobs = client.job(name).status().subjobs
    except NoSuchJob:
        return []
    return [result.index for result in subjobs if result.state in (FAILED, CANCELLED) and not result.interrupted]


def _write_calls(directory: Path, function: Callable[..., Any], chunks: list[Any]) -> bool:
    """Make the directory appear whole, unless it is there already. Return whether it is new."""
    if directory.exists():
        return False
    with writing(str(directory)):
        directory.parent.mkdir(parents=True, exist_ok=True)
        draft = CallFiles(tempfile.mkdtemp(prefix="map-draft-", dir=directory.parent))
        try:
            draft.write(_FUNCTION, function)
            for index, chunk in enumerate(chunks):
                draft.write(f"call-{index}", (chunk,), {})
            os.rename(draft.directory, directory)
        except OSError:
            if not directory.exists():  # Otherwise another process has just written the same calls.
                raise
            return False
        finally:
            shutil.rmtree(draft.directory, ignore_errors=True)
    return True


def _claim(calls: Path, results: Path) -> Path:
    """Make the job's directory private, and link to it from the calls. The link breaks when the job is forgotten."""
    link = calls / "jobs" / results.name
    with writing(str(results)):
        results.mkdir(parents=True, exist_ok=True)
        results.chmod(0o700)
        # Another process may have made the link, or finished the job and removed the calls.
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(results)
    return link


def _remove_unclaimed(root: Path) -> None:
    for directory in root.glob("map-*"):
        with contextlib.suppress(OSError):
            links = list(directory.glob("jobs/*"))
            if not any(map(Path.exists, links)):
                if links or time.time() - directory.stat().st_mtime > _UNCLAIMED_SECONDS:
                    shutil.rmtree(directory)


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


@contextlib.contextmanager
def _progress(job: Job) -> Iterator[Callable[[], None]]:
    """Show a bar if stderr is a terminal, and give the function that advances it."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich import console, progress

    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
    # Where stdout is the terminal too, what the program prints has to go above the bar.
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        *columns,
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),
    ) as bar:
        task = bar.add_task(job.name, total=job.size)
        yield lambda: bar.advance(task)


def _values(job: Job, claim: Path) -> Iterator[Any]:
    ended: dict[int, Result] = {}
    outcomes = _outcomes(job)
    with _progress(job) as advance:
        for index in range(job.size):
            while index not in ended:
                result = next(outcomes)
                ended[result.index] = result
                advance()
            result = ended.pop(index)
            status = JobStatus(**{field: getattr(result, field) for field in JobStatus._fields})
            values, error = read_result(status, result.stdout, result.stderr)
            if error is not None:
                raise error
            if index == job.size - 1:
                _release(claim)
            yield from values


def _release(claim: Path) -> None:
    """Remove the calls of a job that has all its values, unless a job in another store needs them too."""
    with contextlib.suppress(OSError):
        claim.unlink()
        claim.parent.rmdir()
        shutil.rmtree(claim.parent.parent)
