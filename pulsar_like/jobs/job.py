"""The handle on one job."""

import math
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, overload

from ..htcondor import SUBMITTING, ConfigurationError, PulsarLikeError, overlaid, with_absolute_paths
from ..stores import JobRecord, indexed_label, pages, stages
from . import changes, pipelines, reports, updates
from .describing import RowDescriber, shown_attempt
from .driver_job import DriverJob
from .followed import View
from .forgetting import forget_job
from .loop import Loop
from .output import Output, Subjobs, read_output
from .overview import state_of
from .plan import Interest
from .results import STATE_ORDER, WAITING, Changes, Report, Result, RowUpdate, job_state
from .usage import UsageReport, usage_of
from .waiting import OutcomeReader, Waiter, has_ended

T = TypeVar("T")
_ASYNC_POLL_SECONDS = 0.05
_IDS_PER_CANCEL = 100_000


class Job:
    """A job in a store. It comes from a Client, and may be used from any thread.

    `indices` picks subjobs; the default is all of them. A job is also a sequence of its subjobs' results as the store
    has them, in which a label can stand for an index. In asyncio, `await job` is `wait()` and `async for` is
    `results()`.

    With `brief`, a Report of a whole job of more than 1,000 subjobs counts them all, but lists only the first of each
    kind.
    """

    def __init__(self, record: JobRecord, loop: Loop) -> None:
        self.name = record.name
        #: When it was first submitted, in seconds since the epoch.
        self.created = record.created
        #: Its event logs are here, and by default its output.
        self.directory = record.directory
        #: What the `submit` that returned this handle changed, if it updated the job, in counts and row by row.
        self.changes: Changes | None = None
        self.updated: list[RowUpdate] = []
        #: Whether the `submit` that returned this handle found the job finished, and so ran nothing.
        self.ran_nothing = False
        #: The jobs that waited for this one just after it was updated or retried through this handle.
        self.carried_on: Sequence[Job] = ()
        self._record, self._loop, self._session = record, loop, loop.session
        self._store = loop.session.store

    def __repr__(self) -> str:
        try:
            return f"<Job {self.name!r} {self.state}>"
        except PulsarLikeError:
            return f"<Job {self.name!r}>"

    def _read(self, look: Callable[[JobRecord], T], is_recent: bool = False) -> T:
        """Call `look` on one version of the job, and remember its record."""
        self._session.check_process()
        self._record, found = changes.at_one_version(self._store, self._record, lambda now: (now, look(now)), is_recent)
        return found

    @property
    def size(self) -> int:
        """The number of subjobs, as this handle last saw it."""
        return self._record.size

    @property
    def after(self) -> list[str]:
        """The names of the jobs that this one runs after."""
        return list(self._record.after)

    @property
    def detached(self) -> bool:
        """Whether the store's driver sends the job."""
        return self._record.detached

    @property
    def counts(self) -> dict[str, int]:
        """The number of subjobs in each state, as the store has them. No pool is asked."""
        self._session.check_process()
        if (followed := self._loop.jobs.get(self._record.uid)) and not followed.busy:
            followed.poll_at = -math.inf  # A caller who watches the counts needs the job's news.
        job = reports.overview(self._store, self._record, upstream=False)
        self._record = job.record
        return job.counts

    @property
    def state(self) -> str:
        """The first of waiting, submitting, running, queued, held, failed, cancelled and complete among `counts`."""
        return job_state(self.counts)

    @property
    def runs_here(self) -> bool:
        """Whether this client has started subjobs that cannot go on without it, as `local` ones cannot."""
        return self._record.uid in self._loop.runs_here

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[Result]:
        for page in pages(range(self._read(lambda record: record.size))):
            yield from self[page[0] : page[-1] + 1]

    @overload
    def __getitem__(self, key: int | str) -> Result: ...
    @overload
    def __getitem__(self, key: slice) -> list[Result]: ...
    def __getitem__(self, key: int | str | slice) -> Result | list[Result]:
        def look(record: JobRecord) -> list[Result]:
            if isinstance(key, slice):
                found = reports.results(self._store, record, sorted(range(record.size)[key]))
                return found if (key.step or 1) > 0 else found[::-1]
            if isinstance(key, str):
                index = self._store.position_of(record.uid, indexed_label(key) or "")
                return reports.results(self._store, record, [] if index is None else [index])
            return reports.results(
                self._store, record, [key % record.size] if -record.size <= key < record.size else []
            )

        found = self._read(look)
        if isinstance(key, slice):
            return found
        if not found and isinstance(key, str):
            raise KeyError(f"{self.name!r} has no subjob with the label {key!r}")
        if not found:
            raise IndexError(self._no_such_subjob(key))
        return found[0]

    def indices(self, state: str) -> list[int]:
        """Return the indices of the subjobs that the store has in a state."""
        if state not in STATE_ORDER:
            raise ConfigurationError(f"state = {state!r}: expected one of {', '.join(STATE_ORDER)}")

        def look(record: JobRecord) -> list[int]:
            wanted = [stage for stage in stages.STATE_OF if state_of(record, stage) == state]
            return [entry.position for entry in self._store.each(record.uid, wanted)]

        return self._read(look)

    def _no_such_subjob(self, index: object) -> str:
        return f"{self.name!r} has no subjob {index!r}: it has 0 to {self.size - 1}"

    def _checked(self, indices: Iterable[int] | None) -> list[int] | None:
        if indices is None:
            return None
        if not isinstance(indices, Iterable):
            raise ConfigurationError(f"indices = {indices!r}: expected a list of the indices of subjobs")
        picked, size = set(), self._read(lambda record: record.size)
        for index in indices:
            if not isinstance(index, int) or not 0 <= index < size:
                raise ConfigurationError(self._no_such_subjob(index))
            picked.add(index)
        return sorted(picked)

    def _refresh(self, indices: Iterable[int] | None = None) -> list[int] | None:
        """Bring the job up to date, and return the checked indices."""
        self._session.check_open()
        self._record = reports.refresh(self._session, self._record)
        return self._checked(indices)

    def _report(self, picked: Sequence[int] | None, brief: bool, is_recent: bool = False) -> Report:
        return self._read(lambda record: reports.report(self._store, record, picked, brief), is_recent)

    def status(self, indices: Iterable[int] | None = None, *, brief: bool = False) -> Report:
        """Look at the store and the event logs now."""
        report = self._report(self._refresh(indices), brief)
        followed = self._loop.jobs.get(self._record.uid)
        if report.state in (WAITING, SUBMITTING) and not (followed and followed.interest >= Interest.RUN):
            note = DriverJob(self._session).why_unsent(self._record)
            for position, result in enumerate(report.subjobs):
                if note and result.state in (WAITING, SUBMITTING):
                    report.subjobs[position] = result._replace(message=f"{result.message} {note}".lstrip())
        return report

    def as_of(self, indices: Iterable[int] | None = None) -> float | None:
        """Return None if `status` is current, and otherwise the Unix time of the oldest state that may not be.

        Only the schedd knows of a spooled subjob, so this waits for its answer.
        """
        picked = self._refresh(indices)
        return reports.as_of(self._session, self._record, picked)

    def why_idle(self, indices: Iterable[int] | None = None) -> dict[int, str]:
        """Say, by index, why each queued subjob has not started. It asks the pool, and raises ScheddError."""
        picked = self._refresh(indices)
        return reports.why_idle(self._session, self._record, range(self.size) if picked is None else set(picked))

    def logs(
        self, indices: Iterable[int] | None = None, *, stderr: bool = False, follow: bool = False
    ) -> Iterator[Output]:
        """Give what the subjobs have printed so far, piece by piece. With `follow`, go on until they have ended."""
        picked, finished_ids = self._checked(indices), set[str]()

        def described(record: JobRecord, positions: Iterable[int]) -> Subjobs:
            describer = RowDescriber(record)
            for subjob in reports.subjobs(self._store, record, positions):
                if follow and subjob.stage in stages.FINISHED:
                    finished_ids.add(subjob.id)
                yield describer.result(subjob), shown_attempt(subjob)

        def look() -> tuple[Subjobs, bool]:
            self._refresh()
            job = reports.overview(self._store, self._record)
            if picked is not None:
                listed = list(described(job.record, picked))
                return listed, all(result.final or (job.blocked and result.state == WAITING) for result, _ in listed)
            sent = self._store.each(job.record.uid, (*stages.LIVE, *stages.FINISHED))
            ended = has_ended(job) or not job.counts.keys() & {WAITING, SUBMITTING, *stages.LIVE}
            return described(job.record, (entry.position for entry in sent if entry.id not in finished_ids)), ended

        return read_output(look, stderr, follow)

    def usage(self, indices: Iterable[int] | None = None) -> UsageReport:
        """Compare what the subjobs requested with what they used, and suggest a request."""
        return usage_of(self.status(indices))

    def dependents(self) -> list["Job"]:
        """Return the jobs that still wait for this one, directly or through others."""
        self._session.check_open()
        return [Job(job.record, self._loop) for job in pipelines.dependents(self._store, self.name)]

    def wait_submitted(self, timeout: float | None = None, *, brief: bool = False) -> Report:
        """Return once no subjob is `submitting`. Raises ScheddError if the pool stays out of reach."""
        waiter = Waiter(self._loop, self._record, timeout)
        if waiter.await_launch():
            report = self._report(None, brief, is_recent=True)
            # The rows of a later version, or those that another client has taken over, are not the ones launched.
            is_ours = not self._record.version and all(r.attempt == 1 and not r.interrupted for r in report.subjobs)
            if is_ours and SUBMITTING not in report.counts:
                return report
        while not waiter.next().sent:
            pass
        return self._report(None, brief)

    def results(self, indices: Iterable[int] | None = None, timeout: float | None = None) -> Iterator[Result]:
        """Give each subjob's outcome as it comes, starting with those that are there. Raises TimeoutError.

        If the job waits for one that has failed, its subjobs are given as `waiting`.
        """
        reader, waiter = OutcomeReader(self._store, self._checked(indices)), Waiter(self._loop, self._record, timeout)
        while not reader.ended:
            view = waiter.next()
            self._record = view.facts.job.record
            yield from reader.read(view.facts.job, may_end=not waiter.callback_is_behind(view))

    def wait(
        self, indices: Iterable[int] | None = None, timeout: float | None = None, *, brief: bool = False
    ) -> Report:
        """Return once every subjob has an outcome, good or bad. Raises TimeoutError.

        It also returns, with the state `waiting`, if the job waits for one that has failed.
        """
        picked, waiter = self._checked(indices), Waiter(self._loop, self._record, timeout)
        while not (report := self._final_report(waiter, waiter.next(), picked, brief)):
            pass
        return report

    def _final_report(self, waiter: Waiter, view: View, picked: list[int] | None, brief: bool) -> Report | None:
        job = view.facts.job
        if waiter.callback_is_behind(view) or (picked is None and not has_ended(job)):
            return None
        report = self._report(picked, brief)
        # A retry or an update may have come since the view, in this job or in one that it waits for.
        if all((r.final and not r.interrupted) or (job.blocked and r.state == WAITING) for r in report.subjobs):
            return report
        if has_ended(job):
            waiter.look_again()
        return None

    async def __aiter__(self) -> AsyncIterator[Result]:
        import asyncio

        reader, waiter = OutcomeReader(self._store, None), Waiter(self._loop, self._record, None)
        while not reader.ended:
            view = await _next_view(waiter)
            batches = pages(reader.read(view.facts.job, may_end=not waiter.callback_is_behind(view)), 1000)
            while results := await asyncio.to_thread(next, batches, list[Result]()):
                for result in results:
                    yield result

    def __await__(self) -> Generator[Any, None, Report]:
        async def wait() -> Report:
            import asyncio

            waiter = Waiter(self._loop, self._record, None)
            while True:
                if report := await asyncio.to_thread(self._final_report, waiter, await _next_view(waiter), None, False):
                    return report

        return wait().__await__()

    def cancel(self, indices: Iterable[int] | None = None, timeout: float = 30.0, *, brief: bool = False) -> Report:
        """Cancel the subjobs that have not ended, submitted or not, and wait until they have left the queue.

        It raises ScheddError if none has left for `timeout` seconds. They are cancelled all the same, and their removal
        stays owed.
        """
        session = self._session
        session.check_open()
        picked, record = self._checked(indices), self._read(lambda record: record)
        updates.give_up_waiting_results(session, record, picked)
        changes.cancel_successors(self._store, record, picked)
        unfinished = self._store.ids_in(record.uid, (*stages.UNFINISHED, *stages.LEAVING), picked)
        for job_ids in pages(unfinished, _IDS_PER_CANCEL):
            session.manager(record.manager).kill(job_ids)
        changes.retire(session, record, timeout)
        reports.drain(session, record, timeout, picked)
        return self._report(picked, brief)

    def retry(
        self,
        indices: Iterable[int] | None = None,
        *,
        memory: str | int | None = None,
        walltime: str | int | None = None,
        cpus: str | int | None = None,
        disk: str | int | None = None,
        gpus: str | int | None = None,
        settings: Mapping[str, Any] | None = None,
        force: bool = False,
    ) -> list[int]:
        """Run the failed subjobs again as new attempts, and return their indices.

        `indices` can pick cancelled ones too. `force` also replaces those that are queued, held or not yet sent, and
        the complete ones among `indices`. The requests and `settings` apply to these subjobs from now on. The jobs
        after this one are carried on as well.
        """
        if not isinstance(settings, Mapping | None):
            raise ConfigurationError(f"settings must be a mapping, not a {type(settings).__name__}")
        asked = {"memory": memory, "walltime": walltime, "cpus": cpus, "disk": disk, "gpus": gpus}
        requests = {f"request_{name}": value for name, value in asked.items() if value is not None}
        changed = with_absolute_paths(overlaid(settings or {}, requests))
        picked = self._refresh(indices)
        again = updates.retry(self._session, self._record, picked, changed, force)
        job = reports.overview(self._store, self._record)
        self._record = record = job.record
        if record.detached and (job.waiting or record.max_in_flight):
            self._loop.follow(record, Interest.RUN)
            if job.has_work and not job.blocked:
                DriverJob(self._session).ensure_running(record)
        elif again:
            pipelines.send(self._loop, record)
        else:
            self._loop.follow(record, Interest.RUN)
        dependents = pipelines.send_dependents(self._loop, self.name, has_new_work=bool(again))
        self.carried_on = [Job(later, self._loop) for later in dependents]
        return again

    def forget(self, force: bool = False) -> None:
        """Drop a finished job and its directory of output and logs, which frees its name.

        `force` drops it even if its pool has not confirmed that the subjobs we ended have left the queue, if some of
        its records are damaged, or if other jobs wait for it.
        """
        self._session.check_open()
        forget_job(self._session, self._record, force)


async def _next_view(waiter: Waiter) -> View:
    import asyncio

    while not (view := waiter.poll()):
        await asyncio.sleep(_ASYNC_POLL_SECONDS)
    return view
