"""The handle on one job."""

import itertools
import shutil
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Mapping
from typing import Any

from ..htcondor import CANCELLED, FAILED, QUEUED, Attempt, ConfigurationError, StoreError
from ..htcondor.core.destination import overlaid
from ..htcondor.core.retrying import retry_store
from ..htcondor.core.status import FINAL_STATES
from .claims import expecting_outcomes
from .delivery import Delivery
from .errors import JobNotFinished
from .results import STATE_ORDER, Report, Result, job_state
from .submitter import Submitter
from .tally import is_finished, split_id
from .watcher import Watcher

_ASYNC_POLL_SECONDS = 0.05


class Job:
    """A job in a store. It comes from a Client, and may be used from any thread.

    `indices` picks subjobs; the default is all of them. In asyncio, `await job` is `wait()` and `async for` is
    `results()`.
    """

    def __init__(self, submitter: Submitter, watcher: Watcher, delivery: Delivery | None) -> None:
        self.name = submitter.record.name
        #: The number of subjobs.
        self.size = submitter.record.size
        #: When it was first submitted, in seconds since the epoch.
        self.created = submitter.record.created
        self._submitter, self._watcher, self._delivery = submitter, watcher, delivery
        self._context, self._tally = submitter.context, submitter.tally
        self._changed = self._context.feed.changed

    def __repr__(self) -> str:
        return f"<Job {self.name!r} {self.state}>"

    @property
    def counts(self) -> dict[str, int]:
        """The number of subjobs in each state, as last seen. It asks no one."""
        with self._changed:
            return _ordered(self._tally.counts)

    @property
    def state(self) -> str:
        """As last seen: the first of submitting, running, queued, held, failed, cancelled, complete of any subjob."""
        return job_state(self.counts)

    @property
    def runs_here(self) -> bool:
        """Whether this client has started subjobs that cannot go on without it, as `local` ones cannot."""
        return self._submitter.launched and not self._submitter.manager.durable

    def _picked(self, indices: Iterable[int] | None) -> list[int] | range:
        if indices is None:
            return range(self.size)
        if not isinstance(indices, Iterable):
            raise ConfigurationError(f"indices = {indices!r}: expected a list of the indices of subjobs")
        picked = set()
        for index in indices:
            if not isinstance(index, int) or not 0 <= index < self.size:
                raise ConfigurationError(f"{self.name!r} has no subjob {index!r}: it has 0 to {self.size - 1}")
            picked.add(index)
        return sorted(picked)

    def _look(self) -> None:
        self._context.check_open()
        self._context.claims.current(self._submitter.record)
        self._context.feed.sync()
        self._watcher.look([self._submitter])

    def _report(self, picked: Iterable[int]) -> Report:
        with self._changed:
            subjobs = list(map(self._submitter.result, picked))
        if not subjobs:
            raise ConfigurationError("No subjob was picked")
        counts = _ordered(Counter(result.state for result in subjobs))
        return Report(self.name, job_state(counts), counts, subjobs)

    def status(self, indices: Iterable[int] | None = None) -> Report:
        """Look at the store and the event logs now."""
        picked = self._picked(indices)
        self._look()
        return self._report(picked)

    def why_idle(self, indices: Iterable[int] | None = None) -> dict[int, str]:
        """By index, why each queued subjob has not started. It asks the pool, and raises ScheddError."""
        picked = self._picked(indices)
        self._look()
        queued = self._submitter.ids(index for index in picked if self._tally.attempts[index].status.state == QUEUED)
        reasons = self._submitter.manager.why_idle(queued) if queued else {}
        return {split_id(job_id)[1]: reason for job_id, reason in reasons.items()}

    def _want(self) -> None:
        """See the job through: follow it, and send what a dead submitter has left."""
        submitter = self._submitter
        self._context.check_open()
        submitter.wanted = True
        if not submitter.thread:
            self._context.feed.sync()
            submitter.claim()
        if self._delivery and submitter not in self._delivery:
            self._delivery.listen(submitter)
        submitter.follow_error = None
        self._watcher.follow(submitter)

    def _raise_trouble(self) -> None:
        self._context.check_open()
        submitter = self._submitter
        error = submitter.follow_error or (submitter.send_error if submitter.has_work else None)
        if error:
            submitter.error_reported = True
            raise error

    def _await_news(self, deadline: float | None) -> None:
        self._raise_trouble()
        if deadline is not None and deadline <= time.monotonic():
            raise TimeoutError(f"The job {self.name!r} is still {self.state}")
        self._changed.wait(None if deadline is None else min(deadline - time.monotonic(), threading.TIMEOUT_MAX))

    def wait_submitted(self, timeout: float | None = None) -> Report:
        """Return once no subjob is `submitting`. Raises ScheddError if the pool stays out of reach."""
        deadline = _deadline(timeout)
        self._want()
        with self._changed:
            while self._submitter.has_work:
                self._await_news(deadline)
            return self._report(range(self.size))

    def _finishing(self, picked: list[int] | range) -> Iterator[Result | None]:
        """Each outcome once, and None whenever there is no news. Each step needs the lock, and does no I/O."""
        tally, position = self._tally, 0
        chosen = picked if isinstance(picked, range) else set(picked)
        while True:
            if position < len(tally.outcomes):
                index, attempt = tally.outcomes[position]
                position += 1
                if index in chosen and tally.attempts[index].status.attempt == attempt:
                    yield self._submitter.result(index)
                continue
            done = not tally.unfinished or (
                len(chosen) < self.size and all(is_finished(tally.attempts[index]) for index in chosen)
            )
            if done and not (self._delivery and self._delivery.is_behind(self._submitter)):
                return
            yield None

    def results(self, indices: Iterable[int] | None = None, timeout: float | None = None) -> Iterator[Result]:
        """Each subjob's outcome as it comes, starting with those that are there. Raises TimeoutError."""
        steps, deadline = self._finishing(self._picked(indices)), _deadline(timeout)
        self._want()
        while True:
            with self._changed:
                for result in steps:
                    if result:
                        break
                    self._await_news(deadline)
                else:
                    return
            yield result

    def wait(self, indices: Iterable[int] | None = None, timeout: float | None = None) -> Report:
        """Return once every subjob has an outcome, good or bad. Raises TimeoutError."""
        picked, deadline = self._picked(indices), _deadline(timeout)
        while True:
            for _ in self.results(None if indices is None else picked, deadline and deadline - time.monotonic()):
                pass
            if report := self._final_report(picked):
                return report

    def _final_report(self, picked: Iterable[int]) -> Report | None:
        """None if a retry has come since the last outcome."""
        report = self._report(picked)
        return report if all(result.final and not result.interrupted for result in report.subjobs) else None

    async def __aiter__(self) -> AsyncIterator[Result]:
        import asyncio

        await asyncio.to_thread(self._want)
        steps = self._finishing(range(self.size))
        while True:
            with self._changed:
                news = list(itertools.islice(steps, 1))
            if not news:
                return
            if news[0]:
                yield news[0]
            else:
                self._raise_trouble()
            await asyncio.sleep(0 if news[0] else _ASYNC_POLL_SECONDS)

    def __await__(self) -> Generator[Any, None, Report]:
        async def wait() -> Report:
            import asyncio

            while True:
                async for _ in self:
                    pass
                if report := await asyncio.to_thread(self._final_report, range(self.size)):
                    return report

        return wait().__await__()

    def cancel(self, indices: Iterable[int] | None = None, timeout: float = 30.0) -> Report:
        """Cancel the subjobs that have not ended, submitted or not, and give them `timeout` seconds to leave the queue.

        If they have not, it raises ScheddError. They are cancelled all the same, and their removal stays owed.
        """
        picked = self._picked(indices)
        self._look()
        attempts = self._tally.attempts
        job_ids = self._submitter.ids(i for i in picked if not is_finished(attempts[i]) or attempts[i].removal_owed)
        if job_ids:
            self._submitter.manager.kill(job_ids)
            self._context.feed.sync(job_ids)
            self._submitter.manager.drain(timeout)
        return self._report(picked)

    def retry(
        self,
        indices: Iterable[int] | None = None,
        *,
        memory: str | int | None = None,
        walltime: str | int | None = None,
    ) -> list[int]:
        """Run the failed subjobs again as new attempts, and return their indices.

        `indices` can pick cancelled ones too. `memory` and `walltime` replace their requests from now on.
        """
        picked, submitter = self._picked(indices), self._submitter
        self._look()
        states = (FAILED,) if indices is None else (FAILED, CANCELLED)
        chosen = {index: attempt for index in picked if (attempt := self._tally.attempts[index]).status.state in states}
        asked = {"request_memory": memory, "request_walltime": walltime}
        settings = {key: value for key, value in asked.items() if value is not None}

        def notes(attempt: Attempt) -> Mapping[str, Any]:
            old = attempt.notes or {}
            return {**old, "settings": overlaid(old.get("settings", {}), settings)} if settings else old

        reopened: list[str] = []
        if chosen:
            claims = self._context.claims
            # Unusable settings are refused while the old outcomes still stand.
            submitter.manager.prepare(
                [submitter.specs.for_attempt(index, a._replace(notes=notes(a))) for index, a in chosen.items()]
            )
            claims.take(submitter.record, "submitter")
            try:
                reopened = submitter.manager.reopen({a.job_id: a.status for a in chosen.values()}, notes)
            finally:
                # A write in any case, which keeps a submitter or listener elsewhere from finishing without a look.
                claims.amend(submitter.record, expecting_outcomes)
                self._context.feed.sync(reopened)
                submitter.owed = submitter.wanted = True
                submitter.claim()
        self._want()
        return [split_id(job_id)[1] for job_id in reopened]

    def forget(self, force: bool = False) -> None:
        """Drop a finished job and its directory of output and logs, which frees its name.

        `force` drops it even if its pool has not confirmed that the subjobs we ended have left the queue.
        """
        self._look()
        record, store, claims = self._submitter.record, self._context.store, self._context.claims
        self._check_finished()
        if self._tally.in_flight and not force:
            self._submitter.manager.drain()
        # With the claim in hand, no retry can send a subjob while its record goes.
        with claims.as_submitter(record) as ours:
            if not ours:
                raise JobNotFinished(f"Another process is still at work on the job {self.name!r}")
            self._context.feed.sync()
            self._check_finished()
            try:
                shutil.rmtree(record.directory)
            except FileNotFoundError:
                pass
            except OSError as error:
                raise StoreError(f"The job is kept, as its files cannot be removed: {error}") from None
            retry_store(lambda: store.delete_job(record), store.patience)

    def _check_finished(self) -> None:
        if self.state not in FINAL_STATES or self._submitter.has_work:
            raise JobNotFinished(f"The job {self.name!r} is still {self.state}: wait for it, or cancel it")


def _ordered(counts: Mapping[str, int]) -> dict[str, int]:
    return {state: counts[state] for state in STATE_ORDER if counts.get(state)}


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout
