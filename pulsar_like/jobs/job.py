"""The handle on one job."""

import contextlib
import functools
import itertools
import threading
import time
from array import array
from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

from ..htcondor import QUEUED, SUBMITTING, ConfigurationError
from ..htcondor.core.settings import overlaid, with_absolute_paths
from . import codes, reporting, updates
from .coordinator import Coordinator
from .errors import NoSuchJob
from .forgetting import forget_job
from .open_job import OpenJob
from .outcome_reader import OutcomeReader
from .output import Output, Subjobs, read_output
from .results import STATE_ORDER, WAITING, Changes, Report, Result, job_state
from .retries import retry_subjobs
from .subjob_table import BULK, pages
from .usage import UsageReport, usage_of

_ASYNC_POLL_SECONDS = 0.05


class Job:
    """A job in a store. It comes from a Client, and may be used from any thread.

    `indices` picks subjobs; the default is all of them. A job is also a sequence of its subjobs' results as they were
    last seen, in which a label can stand for an index. In asyncio, `await job` is `wait()` and `async for` is
    `results()`.

    With `brief`, a Report of a whole job of more than 1,000 subjobs counts them all, but lists only the first of each
    kind. Its cost then does not grow with the job.
    """

    def __init__(self, job: OpenJob, coordinator: Coordinator) -> None:
        self.name = job.name
        #: When it was first submitted, in seconds since the epoch.
        self.created = job.record.created
        #: Its event logs are here, and by default its output.
        self.directory = job.record.directory
        #: What the `submit` that returned this handle changed, if it updated the job.
        self.changes: Changes | None = None
        #: Whether the `submit` that returned this handle found the job finished, and so ran nothing.
        self.ran_nothing = False
        self._job, self._coordinator, self._context = job, coordinator, job.context

    def __repr__(self) -> str:
        return f"<Job {self.name!r} {'of the parent process' if self._context.inherited else self.state}>"

    @property
    def _changed(self) -> threading.Condition:
        self._context.check_process()  # In a forked child, a thread that no longer exists may hold the lock.
        return self._context.cache.changed

    @property
    def size(self) -> int:
        """The number of subjobs."""
        return self._job.record.size

    @property
    def after(self) -> list[str]:
        """The names of the jobs that this one runs after."""
        return list(self._job.record.after)

    @property
    def detached(self) -> bool:
        """Whether the store's driver sends the job."""
        return self._job.record.detached

    @property
    def counts(self) -> dict[str, int]:
        """The number of subjobs in each state, as last seen. It asks no one."""
        with self._changed:
            return self._job.counts

    @property
    def state(self) -> str:
        """The first of waiting, submitting, running, queued, held, failed, cancelled and complete among `counts`."""
        return job_state(self.counts)

    @property
    def runs_here(self) -> bool:
        """Whether this client has started subjobs that cannot go on without it, as `local` ones cannot."""
        return self._job.sender.has_launched and not self._job.manager.durable

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[Result]:
        for first in range(0, self.size, BULK):
            yield from self[first : first + BULK]

    @overload
    def __getitem__(self, key: int | str) -> Result: ...
    @overload
    def __getitem__(self, key: slice) -> list[Result]: ...
    def __getitem__(self, key: int | str | slice) -> Result | list[Result]:
        self._context.check_process()
        return self._job.read(lambda: self._item(key))

    def _item(self, key: int | str | slice) -> Result | list[Result]:
        job = self._job
        if isinstance(key, slice):
            indices: Sequence[int] = range(self.size)[key]
        elif isinstance(key, str):
            index = job.specs.index_of(key)
            if index is None:
                raise KeyError(f"{self.name!r} has no subjob with the label {key!r}")
            indices = [index]
        else:
            try:
                indices = [range(self.size)[key]]
            except IndexError:
                raise IndexError(self._no_such_subjob(key)) from None
        results = reporting.readable_results(job, indices) if job.table.partial else job.results(indices)
        return results if isinstance(key, slice) else results[0]

    def indices(self, state: str) -> list[int]:
        """Return the indices of the subjobs that were last seen in a state."""
        if state not in STATE_ORDER:
            raise ConfigurationError(f"state = {state!r}: expected one of {', '.join(STATE_ORDER)}")
        with self._changed:
            return reporting.indices_in_state(self._job, state)

    def _no_such_subjob(self, index: object) -> str:
        return f"{self.name!r} has no subjob {index!r}: it has 0 to {self.size - 1}"

    def _checked(self, indices: Iterable[int] | None) -> list[int] | None:
        if indices is None:
            return None
        if not isinstance(indices, Iterable):
            raise ConfigurationError(f"indices = {indices!r}: expected a list of the indices of subjobs")
        picked = set()
        for index in indices:
            if not isinstance(index, int) or not 0 <= index < self.size:
                raise ConfigurationError(self._no_such_subjob(index))
            picked.add(index)
        return sorted(picked)

    def _look(self, indices: Iterable[int] | None = None, ask: bool = True) -> list[int] | None:
        """Bring the job up to date, and return the checked indices."""
        self._context.check_open()
        self._coordinator.watcher.look(self._job, ask)
        return self._checked(indices)

    def _report(self, picked: list[int] | None, brief: bool) -> Report:
        return self._job.read(lambda: reporting.report(self._job, picked, brief))

    def status(self, indices: Iterable[int] | None = None, *, brief: bool = False) -> Report:
        """Look at the store and the event logs now."""
        report = self._report(self._look(indices), brief)
        if note := self._coordinator.why_unsent(self._job):
            for position, result in enumerate(report.subjobs):
                if result.state in (WAITING, SUBMITTING):
                    report.subjobs[position] = result._replace(message=f"{result.message} {note}".lstrip())
        return report

    def as_of(self, indices: Iterable[int] | None = None) -> float | None:
        """Return None if `status` is current, and otherwise the Unix time of the oldest state that may not be.

        Only the schedd knows of a spooled subjob, so this waits for its answer.
        """
        picked = self._look(indices)
        with self._changed:
            in_flight = self._job.table.in_flight
            job_ids = [in_flight[index] for index in (in_flight if picked is None else picked) if index in in_flight]
        return self._job.manager.as_of(job_ids) if job_ids else None

    def why_idle(self, indices: Iterable[int] | None = None) -> dict[int, str]:
        """Say, by index, why each queued subjob has not started. It asks the pool, and raises ScheddError."""
        picked = self._look(indices)
        with self._changed:
            table = self._job.table
            chosen = table.in_state(QUEUED) if picked is None else table.present(picked)
            queued = {table.in_flight[i]: i for i in chosen if i in table.in_flight and table.state(i) == QUEUED}
        reasons = self._job.manager.why_idle(list(queued)) if queued else {}
        return {queued[job_id]: reason for job_id, reason in reasons.items()}

    def logs(
        self, indices: Iterable[int] | None = None, *, stderr: bool = False, follow: bool = False
    ) -> Iterator[Output]:
        """Give what the subjobs have printed so far, piece by piece. With `follow`, go on until they have ended."""
        sources = reporting.OutputSources(self._job, self._checked(indices))

        def look() -> tuple[Subjobs, bool]:
            self._look()
            return sources.next()

        return read_output(look, stderr, follow)

    def usage(self, indices: Iterable[int] | None = None) -> UsageReport:
        """Compare what the subjobs requested with what they used, and suggest a request."""
        return usage_of(self.status(indices))

    def dependents(self) -> list["Job"]:
        """Return the jobs that still wait for this one, directly or through others."""
        self._context.check_open()
        return [Job(job, self._coordinator) for job in self._coordinator.dependents(self._job)]

    def _raise_trouble(self) -> None:
        self._context.check_open()
        if error := self._job.trouble:
            self._job.sender.error_reported = True
            raise error

    def _await_news(self, deadline: float | None) -> None:
        self._raise_trouble()
        if deadline is not None and deadline <= time.monotonic():
            raise TimeoutError(f"The job {self.name!r} is still {self.state}")
        self._changed.wait(None if deadline is None else min(deadline - time.monotonic(), threading.TIMEOUT_MAX))

    def wait_submitted(self, timeout: float | None = None, *, brief: bool = False) -> Report:
        """Return once no subjob is `submitting`. Raises ScheddError if the pool stays out of reach."""
        deadline = _deadline(timeout)
        self._coordinator.see_through(self._job)
        self._job.sender.await_first_batch(timeout)
        with self._changed:
            while self._job.has_work and (not self._job.waiting or self._job.record.superseded):
                self._await_news(deadline)
        return self._report(None, brief)

    def _is_done(self, reader: OutcomeReader) -> bool:
        return reader.done and not self._coordinator.callback_is_behind(self._job)

    def _next_outcomes(self, reader: OutcomeReader) -> tuple[list[Result], bool]:
        """Return the next outcome if there is one, or else those that end the wait, and whether it has ended."""
        if result := reader.next():
            return [result], False
        if self._is_done(reader):
            return reader.still_waiting(), True
        if self._job.table.partial and not self._job.follow_error:  # Reading its attempts may have found more work.
            self._coordinator.watcher.follow(self._job)
        return [], False

    def results(self, indices: Iterable[int] | None = None, timeout: float | None = None) -> Iterator[Result]:
        """Give each subjob's outcome as it comes, starting with those that are there. Raises TimeoutError.

        If the job waits for one that has failed, its subjobs are given as `waiting`.
        """
        reader, deadline = OutcomeReader(self._job, self._checked(indices)), _deadline(timeout)
        self._coordinator.see_through(self._job)

        def await_outcomes() -> tuple[list[Result], bool]:
            while not any(found := self._next_outcomes(reader)):
                self._await_news(deadline)
            return found

        ended = False
        while not ended:
            self._context.check_process()
            results, ended = self._job.read(await_outcomes)
            yield from results

    def wait(
        self, indices: Iterable[int] | None = None, timeout: float | None = None, *, brief: bool = False
    ) -> Report:
        """Return once every subjob has an outcome, good or bad. Raises TimeoutError.

        It also returns, with the state `waiting`, if the job waits for one that has failed.
        """
        picked, deadline = self._checked(indices), _deadline(timeout)
        while True:
            reader = OutcomeReader(self._job, self._checked(picked))
            self._coordinator.see_through(self._job)
            with self._changed:
                reader.skip()
                while not self._is_done(reader):
                    self._await_news(deadline)
                    reader.skip()
            if report := self._final_report(picked, brief):
                return report

    def _final_report(self, picked: list[int] | None, brief: bool = False) -> Report | None:
        """Return None if a retry or an update has come since the last outcome."""
        with contextlib.suppress(NoSuchJob):
            self._job.reload()
        report, blocked = self._job.read(lambda: (reporting.report(self._job, picked, brief), self._job.blocked))
        ended = all((r.final and not r.interrupted) or (blocked and r.state == WAITING) for r in report.subjobs)
        return report if ended else None

    async def __aiter__(self) -> AsyncIterator[Result]:
        import asyncio

        await asyncio.to_thread(self._coordinator.see_through, self._job)
        reader, ended = OutcomeReader(self._job, None), False
        step = functools.partial(self._job.read, lambda: self._next_outcomes(reader))
        while not ended:
            self._context.check_process()
            # The outcomes of a large job are read from the store, which must not hold up the loop.
            results, ended = await asyncio.to_thread(step) if self._job.table.partial else step()
            for result in results:
                yield result
            if not results and not ended:
                self._raise_trouble()
            await asyncio.sleep(0 if results or ended else _ASYNC_POLL_SECONDS)

    def __await__(self) -> Generator[Any, None, Report]:
        async def wait() -> Report:
            import asyncio

            while True:
                async for _ in self:
                    pass
                if report := await asyncio.to_thread(self._final_report, None):
                    return report

        return wait().__await__()

    def cancel(self, indices: Iterable[int] | None = None, timeout: float = 30.0, *, brief: bool = False) -> Report:
        """Cancel the subjobs that have not ended, submitted or not, and wait until they have left the queue.

        It raises ScheddError if none has left for `timeout` seconds. They are cancelled all the same, and their removal
        stays owed.
        """
        # A manager looks at each subjob before it cancels it, so it need not be asked about them all first.
        picked, job = self._look(indices, ask=indices is not None), self._job
        with self._changed:
            table, chosen = job.table, None if picked is None else set(picked)
            in_order = sorted(table.in_flight.items())  # Neighbours share a cluster, which makes their removal cheap.
            in_flight = [job_id for index, job_id in in_order if chosen is None or index in chosen]
            unsent = table.of_kind(codes.UNWRITTEN, codes.UNSENT, codes.INTERRUPTED)
            rest = array("i", (i for i in unsent if (chosen is None or i in chosen) and i not in table.in_flight))
        # A sender may be filling the queue, so the subjobs that it would send next go with those in flight.
        later = (table.ids(page) for page in pages(rest, BULK))
        ended = in_flight + next(later, [])
        for job_ids in itertools.chain([ended] if ended else [], later):
            job.manager.kill(job_ids)
            self._context.cache.sync(job_ids)
        updates.cancel_replaced(job, job.record)
        if ended:
            with self._changed:
                ended += [table.in_flight[index] for index in rest[BULK:] if index in table.in_flight]
            job.drain(ended, timeout)
        return self._report(picked, brief)

    def retry(
        self,
        indices: Iterable[int] | None = None,
        *,
        memory: str | int | None = None,
        walltime: str | int | None = None,
        cpus: str | int | None = None,
        settings: Mapping[str, Any] | None = None,
        force: bool = False,
    ) -> list[int]:
        """Run the failed subjobs again as new attempts, and return their indices.

        `indices` can pick cancelled ones too. `force` also replaces those that are queued, held or not yet sent.
        `memory`, `walltime`, `cpus` and `settings` apply to these subjobs from now on. The jobs that wait for this one
        are carried on as well.
        """
        if not isinstance(settings, Mapping | None):
            raise ConfigurationError(f"settings must be a mapping, not a {type(settings).__name__}")
        asked = {"request_memory": memory, "request_walltime": walltime, "request_cpus": cpus}
        asked = {key: value for key, value in asked.items() if value is not None}
        changed = with_absolute_paths(overlaid(settings or {}, asked))
        return retry_subjobs(self._coordinator, self._job, self._look(indices), changed, force)

    def forget(self, force: bool = False) -> None:
        """Drop a finished job and its directory of output and logs, which frees its name.

        `force` drops it even if its pool has not confirmed that the subjobs we ended have left the queue, if some of
        its records are damaged, or if other jobs wait for it.
        """
        self._look()
        forget_job(self._coordinator, self._job, force)


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout
