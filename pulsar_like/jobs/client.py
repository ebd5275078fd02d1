"""Submits jobs and finds them again."""

import itertools
import json
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ..home import make_home
from ..htcondor import ConfigurationError, overlaid
from ..htcondor.core.spec import current_directory
from ..htcondor.engine.launch import BATCH_SIZE
from ..managers import ManagerInterface
from ..managers.config import Config, ConfigSource, load_config, nearest
from ..stores import NOBODY, Damaged, DamagedRecord, JobRecord, Subjob, indexed_label, open_store
from . import closing, comparing, describing, pipelines, recovery, reports, resubmitting, sending, updates
from .callbacks import Callbacks
from .driver_job import DriverJob
from .dry_run import dry_run
from .environment import environment_to_keep
from .errors import NoSuchJob
from .forgetting import remove_files
from .job import Job
from .leases import change_record
from .listing import JobListing, list_jobs
from .loop import Loop
from .plan import Interest
from .recovery import Reconciliation
from .results import Result, RowUpdate
from .session import Session
from .specs import Request, Work

if TYPE_CHECKING:
    from typing_extensions import Self

After = Job | str | Iterable[Job | str] | None
_NAME = re.compile(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,200}")


class Client:
    """Submits jobs and finds them again. It is safe from any thread. Use it in a `with` block, or `close` it.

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
        home = make_home(home)
        where = (self._config.store or os.path.join(home, "store.sqlite")) if store is None else store
        self._session = session = Session(open_store(where), home)
        self._loop = Loop(session, Callbacks(session, on_outcome) if on_outcome else None)
        closing.close_at_exit(self._loop)
        self._managers: dict[str, tuple[dict[str, Any], ManagerInterface]] = {}
        self._lock = threading.Lock()
        try:
            if recover:
                self.recover()
            self._loop.start()
        except BaseException:
            self.close(wait=False)
            raise

    def _manager(self, name: str | None) -> tuple[dict[str, Any], ManagerInterface]:
        """Return the data that describes a manager in a job's record, and the manager."""
        self._session.check_process()
        config = self._config.manager(name)
        with self._lock:
            if config.name not in self._managers:
                self._managers[config.name] = self._session.build(config)
            return self._managers[config.name]

    def manager(self, name: str | None = None) -> ManagerInterface:
        """Return the manager that `submit` uses under this name."""
        _, manager = self._manager(name)
        return manager

    def submit(
        self,
        work: Work,
        *,
        name: str | None = None,
        manager: str | None = None,
        keep_going: bool = True,
        max_in_flight: int | None = None,
        batch_size: int = BATCH_SIZE,
        update: bool = False,
        after: After = None,
        detach: bool = False,
    ) -> Job:
        """Record a job, and send it in the background. `work` is a command or a JobSpec, or one for each subjob.

        The same work under the same `name` is the same job, whose submission is finished if it was interrupted.
        Other work under that name raises JobExists, but with `update` its new, changed and failed subjobs run.
        Without `keep_going`, sending stops at the first subjob that is refused. No more than `max_in_flight` are in
        the queue at once, nor `batch_size` in a cluster.

        Nothing is sent until the jobs in `after` are complete. With `detach`, the store's driver does the sending, so
        this process need not stay. If the driver does not start, that raises DriverError, and the job stays on record.
        """
        session = self._session
        session.check_open()
        if name is not None:
            _check_name(name)
        elif update:
            raise ConfigurationError("update needs the name of the job")
        for key, value in (("max_in_flight", max_in_flight), ("batch_size", batch_size or 0)):
            if value is not None and (not isinstance(value, int) or value < 1):
                raise ConfigurationError(f"{key} = {value!r}: expected a whole number above zero")
        described, chosen = self._manager(manager)
        if detach:
            DriverJob(session).check_possible(chosen)
        parents = self._parents(name, after)
        request = Request(work, chosen)
        notify, me = self._loop.callbacks is not None, session.leases.me
        asked = self._new_record(name, described, request)._replace(
            keep_going=keep_going,
            max_in_flight=max_in_flight,
            batch_size=batch_size,
            notify=notify,
            submitter=NOBODY if parents or detach else me,
            listener=me if notify else "",
            after=parents or (),
            waiting_for=parents or (),
            detached=bool(detach),
            environment=environment_to_keep(described["settings"], request.rows) if detach else None,
        )
        record = (session.store.job(name) if name else None) or self._add(asked, request)
        if record.uid == asked.uid:
            handle = Job(record, self._loop)
        else:
            job, found = resubmitting.submit_again(self._loop, record, asked, request, parents is not None, update)
            record, handle = job.record, Job(job.record, self._loop)
            if found:
                handle.changes, handle.updated = found.counts, found.rows
                dependents = pipelines.send_dependents(self._loop, record.name, found.counts.to_run > 0)
                handle.carried_on = [Job(later, self._loop) for later in dependents]
            handle.ran_nothing = job.finished and not (found and found.counts.to_run)
        if detach and record.submitter:
            DriverJob(session).ensure_running(record)
        return handle

    def _new_record(self, name: str | None, manager: dict[str, Any], request: Request) -> JobRecord:
        uid, size = os.urandom(8).hex(), len(request.rows)
        return JobRecord(
            name=name or f"{re.sub(r'[^A-Za-z0-9_.]+', '_', request.program)[:40]}-{uid[:10]}",
            uid=uid,
            size=size,
            digest=request.digest,
            created=self._session.timer.now(),
            directory=os.path.join(self._session.home, "jobs", uid),
            manager=manager,
            pools=request.pools,
            flat_outputs=0 if size > describing.MOST_FLAT else describing.MOST_FLAT,
            project=current_directory(),
        )

    def _add(self, record: JobRecord, request: Request) -> JobRecord:
        """Record a new job, and begin to send it. If its name has just been taken, return the job that has it."""
        session, uid = self._session, record.uid
        labels = {index: indexed_label(label) for label, index in request.labels.items()}
        subjobs = (
            Subjob(f"{uid}.{index}", uid, f"{uid}.{index}", index, labels.get(index), spec, added=record.created)
            for index, spec in enumerate(request.rows)
        )
        room = min(record.batch_size, record.max_in_flight or record.size) if record.submitter != NOBODY else 0
        first_batch = sending.with_fingerprints(session, record, itertools.islice(subjobs, room))
        session.leases.heartbeat()
        stored = session.store.add_job(record, itertools.chain(first_batch, subjobs))
        if stored.uid == uid and not record.detached:
            self._loop.send_new_job(record, first_batch)
            closing.keep_process_until_sent(self._loop)
        elif stored.uid == uid and record.notify:
            self._loop.follow(record, Interest.LOOK)
        return stored

    def dry_run(self, work: Work, *, name: str, manager: str | None = None, after: After = None) -> list[RowUpdate]:
        """Say which rows `submit` with `update` would run or drop, and why, in later jobs too. It changes nothing."""
        session = self._session
        session.check_open()
        _check_name(name)
        described, chosen = self._manager(manager)
        parents, request, record = self._parents(name, after), Request(work, chosen), session.store.job(name)
        if record is None:
            return [comparing.new_row(name, index, json.loads(row)) for index, row in enumerate(request.rows)]
        resubmitting.check_update(session, record, self._new_record(name, described, request), request)
        return dry_run(session, reports.refresh(session, record), request, record.after if parents is None else parents)

    def _parents(self, name: str | None, after: After) -> tuple[str, ...] | None:
        """Check `after`, and return its names."""
        if after is None:
            return None
        given = list(after) if isinstance(after, Iterable) and not isinstance(after, Job | str) else [after]
        for parent in given:
            if not isinstance(parent, Job | str):
                raise ConfigurationError(f"after: expected jobs or their names, not {parent!r:.200}")
            if isinstance(parent, Job) and parent._store.owner != self._session.store.owner:
                raise ConfigurationError(f"after: the job {parent.name!r} is in another store")
        names = tuple(dict.fromkeys(parent if isinstance(parent, str) else parent.name for parent in given))
        if name is not None:
            pipelines.check_no_cycle(self._session.store, name, names)
        return tuple(self._record(parent).name for parent in names)

    def _record(self, name: str) -> JobRecord:
        store = self._session.store
        self._session.check_open()
        _check_name(name)
        record = store.job(name)
        if record is None:
            raise NoSuchJob(f"{store.label} has no job {name!r}.{nearest(name, self.names()[-1000:])}")
        return record

    def names(self) -> list[str]:
        """Return the names of all jobs in the store, oldest first. Those whose record is damaged come last."""
        self._session.check_open()
        damaged = Damaged()
        return [*(record.name for record in self._session.store.jobs(damaged=damaged)), *damaged]

    def listing(self) -> Iterator[JobListing]:
        """Yield the present counts of every job, in the order of `names`. This is far cheaper than each `status`."""
        self._session.check_open()
        return list_jobs(self._session)

    def job(self, name: str) -> Job:
        """Attach to a job, whichever process submitted it. Raises NoSuchJob."""
        return Job(self._record(name), self._loop)

    def reconfigure(self, name: str) -> bool:
        """Give a job's later attempts the settings that its manager has in this client's configuration.

        It returns False, and changes nothing, if the configuration has no manager of that name and type.
        """
        record = self._record(name)
        config = self._config.managers.get(record.manager["name"])
        if config is None or config.resolved().type != record.manager["type"]:
            return False
        # A file that names no HTCondor configuration must not move the job to the one of today's shell.
        pinned = {key: value for key, value in record.manager["settings"].items() if key == "htcondor_config"}
        new, _ = self._session.build(config._replace(settings=overlaid(pinned, config.settings)))
        change_record(self._session.store, record, lambda stored: updates.with_manager(stored, new))
        return True

    def forget(self, name: str, force: bool = False) -> None:
        """Forget a job as `Job.forget` does. With `force`, this also drops one that is too damaged to be opened."""
        try:
            job = self.job(name)
        except DamagedRecord:
            if not force:
                raise
            uid = self._session.store.uid_of(name)
            if uid and uid.isalnum():
                remove_files(self._session.home, os.path.join(self._session.home, "jobs", uid))
            self._session.store.delete_job(name, uid or "")
        else:
            job.forget(force)

    def recover(self) -> None:
        """Adopt the subjobs of dead submitters that the schedd has, and fail the rest. A job's trouble is logged."""
        self._session.check_open()
        recovery.recover(self._session)

    def reconcile(self) -> Reconciliation:
        """Recover, bring every job up to date, and remove this store's clusters that no live job owns.

        It also starts the driver again if detached jobs need it.
        """
        self._session.check_open()
        managers = [described for described, _ in map(self._manager, self._config.managers)]
        done = recovery.reconcile(self._session, managers)
        done.problems.extend(DriverJob(self._session).restart_if_needed())
        return done

    def close(self, wait: bool = True) -> None:
        """Stop. Jobs in a pool go on, and `local` ones are cancelled.

        With `wait`, it first finishes sending what this client has submitted or retried and has not detached, and
        gives the callback the outcomes that there are. In a forked child it does nothing.
        """
        closing.close(self._loop, send=wait, deliver=wait)

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.close(wait=kind is None)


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
