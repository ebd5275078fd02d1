"""The front door."""

import contextlib
import logging
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from ..htcondor import ConfigurationError, PulsarLikeError, StoreError
from ..htcondor.core.retrying import retry_store
from ..htcondor.engine.launch import BATCH_SIZE
from ..managers import ManagerInterface
from ..managers.base import default_home
from ..managers.config import Config, ConfigSource, load_config, nearest
from ..stores import open_store
from ..stores.base import JobRecord
from .context import Context
from .delivery import Delivery
from .errors import JobExists, NoSuchJob
from .job import Job
from .results import Result
from .specs import Request, Subjob
from .submitter import Submitter
from .watcher import Watcher

if TYPE_CHECKING:
    from typing_extensions import Self

log = logging.getLogger(__name__)
_NAME = re.compile(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,200}")


class Reconciliation(NamedTuple):
    """What `reconcile` did."""

    #: Of the subjobs that dead submitters left, how many the schedd had, and how many it did not.
    adopted: int
    not_submitted: int
    #: The ids of our procs that no live job owned.
    removed: list[str]
    #: What could not be settled, and why.
    problems: list[str]


class Client:
    """Submits jobs and finds them again. Safe from any thread; use it in a `with` block, or `close` it.

    `config` is a YAML file or the same data. `store` (a SQLite path, a MongoDB URL or a pymongo database) and `home`
    beat the configuration and PULSAR_LIKE_HOME. `on_outcome` is called on a thread of ours with each Result, and
    again after a crash or an exception until it has returned. With `recover`, opening calls `recover()`.
    """

    def __init__(
        self,
        config: ConfigSource | Config = None,
        *,
        store: str | os.PathLike[str] | Any = None,
        home: str | os.PathLike[str] | None = None,
        on_outcome: Callable[[Result], object] | None = None,
        recover: bool = True,
    ) -> None:
        if on_outcome:
            _check_callback(on_outcome)
        self._config = config if isinstance(config, Config) else load_config(config)
        home = os.path.abspath(os.path.expanduser(home)) if home else default_home()
        where = (self._config.store or os.path.join(home, "store.sqlite")) if store is None else store
        self._context = context = Context(open_store(where), home)
        self._delivery = delivery = Delivery(context, on_outcome, self._listen) if on_outcome else None
        self._watcher = Watcher(context, delivery.__contains__ if delivery else lambda job: False)
        self._jobs: weakref.WeakValueDictionary[str, Submitter] = weakref.WeakValueDictionary()
        self._managers: dict[str, tuple[dict[str, Any], ManagerInterface]] = {}
        self._lock = threading.RLock()
        try:
            if recover:
                self.recover()
            if delivery:
                delivery.search()
                delivery.thread.start()
        except BaseException:
            self.close(wait=False)
            raise

    def _manager(self, name: str | None) -> tuple[dict[str, Any], ManagerInterface]:
        config = self._config.manager(name)
        with self._lock:
            if config.name not in self._managers:
                self._managers[config.name] = self._context.build(config)
            return self._managers[config.name]

    def manager(self, name: str | None = None) -> ManagerInterface:
        """The manager that `submit` uses under this name."""
        return self._manager(name)[1]

    def submit(
        self,
        work: Subjob | Iterable[Subjob],
        *,
        name: str | None = None,
        manager: str | None = None,
        keep_going: bool = True,
        max_in_flight: int | None = None,
        batch_size: int = BATCH_SIZE,
    ) -> Job:
        """Record a job, and send it in the background. `work` is a command or a JobSpec, or one for each subjob.

        The same work under the same `name` is the same job, whose submission is finished if it was interrupted;
        other work under that name raises JobExists. Without `keep_going`, sending stops at the first subjob that is
        refused. No more than `max_in_flight` are in the queue at once, nor `batch_size` in a cluster.
        """
        context = self._context
        context.check_open()
        if name is not None:
            _check_name(name)
        for key, value in (("max_in_flight", max_in_flight), ("batch_size", batch_size or 0)):
            if value is not None and (not isinstance(value, int) or value < 1):
                raise ConfigurationError(f"{key} = {value!r}: expected a whole number above zero")
        described, chosen = self._manager(manager)
        request, uid = Request(work, chosen), os.urandom(8).hex()
        name = name or f"{re.sub(r'[^A-Za-z0-9_.]+', '_', request.program)[:40]}-{uid[:10]}"
        options: dict[str, Any] = {"keep_going": keep_going, "max_in_flight": max_in_flight, "batch_size": batch_size}
        directory, me, notify = os.path.join(context.home, "jobs", uid), context.claims.me, bool(self._delivery)
        record = JobRecord(name, uid, request.size, request.digest, time.time(), directory, described, request.pools)
        record = record._replace(own_streams=request.own_streams, submitter=me, listener=me * notify, notify=notify)
        record = record._replace(**options)

        tally = context.feed.open(uid, record.size, new=True)  # Before anyone else can know of the job.
        context.claims.beat()
        stored = retry_store(lambda: context.store.add_job(record, request.chunks), context.store.patience)
        if stored.digest != record.digest:
            raise JobExists(
                f"The name {name!r} belongs to a job with another command, directory, manager or settings."
                " Choose another name, or forget that job first."
            )
        submitter = self._submitter(stored)
        if chosen.durable and not submitter.manager.durable:
            raise JobExists(f"The name {name!r} belongs to a job that was run locally. Choose another, or forget it.")
        submitter.owed = submitter.wanted = True
        job = self._handle(submitter)
        if submitter.tally is tally:
            if self._delivery:
                self._delivery.listen(submitter, claimed=True)
            submitter.start_new(request.chunks[0])
            self._watcher.follow(submitter)
        else:
            context.claims.amend(stored, lambda r: r if r._replace(**options) == r else r._replace(**options))
            job._want()
        return job

    def _submitter(self, record: JobRecord) -> Submitter:
        with self._lock:
            found = self._jobs.get(record.uid)
            if found is None:
                tally = self._context.feed.open(record.uid, record.size)
                found = self._jobs[record.uid] = Submitter(self._context, record, tally)
            return found

    def _handle(self, submitter: Submitter) -> Job:
        return Job(submitter, self._watcher, self._delivery)

    def _listen(self, record: JobRecord) -> None:
        assert self._delivery is not None
        with contextlib.suppress(NoSuchJob):
            submitter = self._submitter(record)
            self._delivery.listen(submitter)
            self._watcher.follow(submitter)

    def _records(self, claimed_only: bool = False) -> list[JobRecord]:
        store = self._context.store
        self._context.check_open()
        return sorted(retry_store(lambda: store.jobs(claimed_only), store.patience), key=lambda record: record.created)

    def names(self) -> list[str]:
        """The names of all jobs in the store, oldest first."""
        return [record.name for record in self._records()]

    def job(self, name: str) -> Job:
        """Attach to a job, whichever process submitted it. Raises NoSuchJob."""
        store = self._context.store
        self._context.check_open()
        _check_name(name)
        record = retry_store(lambda: store.job(name), store.patience)
        if record is None:
            raise NoSuchJob(f"{store.label} has no job {name!r}.{nearest(name, self.names()[-1000:])}")
        return self._handle(self._submitter(record))

    def _recover(self, record: JobRecord) -> tuple[int, int]:
        claims = self._context.claims
        if record.submitter == claims.me or not claims.is_open(record.submitter):
            return 0, 0
        submitter = self._submitter(record)
        return submitter.recover() if record.submitter or submitter.tally.unsent else (0, 0)

    def recover(self) -> None:
        """Adopt the subjobs of dead submitters that the schedd has, and fail the rest. A pool's trouble is logged."""
        for record in self._records(claimed_only=True):
            problems: list[str] = []
            with _noting(problems, record):
                if record.submitter:
                    self._recover(record)
            for problem in problems:
                log.warning("An interrupted submission could not be settled yet. %s", problem)

    def reconcile(self) -> Reconciliation:
        """Recover, bring every job up to date, and remove this store's clusters that no live job owns."""
        adopted = failed = 0
        problems: list[str] = []
        removed: list[str] = []
        pools: dict[str, tuple[Any, Any]] = {}
        for record in self._records():
            with _noting(problems, record):
                submitter = self._submitter(record)
                counts = self._recover(record)
                adopted, failed = adopted + counts[0], failed + counts[1]
                if submitter.tally.in_flight:
                    self._watcher.look([submitter])
                    submitter.manager.drain()
            pools.update({repr((record.manager, pool)): (record.manager, pool) for pool in ({}, *record.pools)})
        for name in self._config.managers:
            described = self._manager(name)[0]
            pools[repr((described, {}))] = (described, {})
        for described, pool in pools.values():
            try:
                removed += self._context.manager(described).sweep(pool)
            except ConfigurationError as error:  # An old job's pool, such as a sandbox, that is no more.
                log.info("Not looking for stray clusters of the manager %s: %s", described["name"], error)
            except PulsarLikeError as error:
                problems.append(f"Manager {described['name']}: {error}")
        retry_store(self._context.store.prune, self._context.store.patience)
        return Reconciliation(adopted, failed, list(dict.fromkeys(removed)), problems)

    def close(self, wait: bool = True) -> None:
        """Stop. Jobs in a pool go on, and `local` ones are cancelled.

        With `wait`, first finish sending what this client has submitted or retried, and hand over the outcomes seen.
        """
        context, delivery = self._context, self._delivery
        if context.closed.is_set():
            return
        with contextlib.ExitStack() as closing:
            closing.callback(context.store.close)
            closing.callback(self._resign)
            closing.callback(self._join)
            closing.callback(context.shut_down_managers)
            closing.callback(context.feed.notify)
            closing.callback(context.closed.set)
            for job in self._watcher.jobs if wait else ():
                with context.feed.changed:
                    context.feed.changed.wait_for(lambda: _is_sent(job) and not (delivery and delivery.is_behind(job)))  # noqa: B023
                if job.owed and job.has_work and job.send_error and not job.error_reported:
                    closing.callback(_raise, job.send_error)

    def _join(self) -> None:
        self._watcher.join()
        with self._lock:
            threads = [job.thread for job in self._jobs.values()]
        for thread in (*threads, self._delivery.thread if self._delivery else None):
            if thread and thread.is_alive() and thread is not threading.current_thread():
                thread.join()

    def _resign(self) -> None:
        with contextlib.suppress(StoreError):  # Then our claims open when this process ends or falls silent.
            self._context.claims.resign()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.close(wait=kind is None)


def _is_sent(job: Submitter) -> bool:
    if job.send_error or job.follow_error:
        return True
    return not job.owed if job.has_work else not job.thread


def _raise(error: Exception) -> None:
    raise error


@contextlib.contextmanager
def _noting(problems: list[str], record: JobRecord) -> Iterator[None]:
    """One job's pool or manager being out of order is no reason to leave the other jobs."""
    try:
        yield
    except NoSuchJob:
        pass
    except StoreError:
        raise
    except PulsarLikeError as error:
        problems.append(f"Job {record.name}: {error}")


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ConfigurationError(f"name = {name!r:.220}: expected 1 to 200 characters, with no control characters")


def _check_callback(callback: Callable[[Result], object]) -> None:
    import inspect

    if not callable(callback) or inspect.iscoroutinefunction(callback):
        raise ConfigurationError(
            "on_outcome must be a plain function. It can wait for a coroutine with"
            " asyncio.run_coroutine_threadsafe(coroutine, loop).result()"
        )
