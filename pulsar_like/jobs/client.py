"""Submits jobs and finds them again."""

import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from ..home import make_home
from ..htcondor import ConfigurationError
from ..htcondor.core.settings import overlaid
from ..htcondor.engine.launch import BATCH_SIZE
from ..managers import ManagerInterface
from ..managers.config import Config, ConfigSource, load_config, nearest
from ..stores import open_store
from ..stores.base import Damaged, DamagedRecord
from ..stores.records import JobRecord
from . import pipelines, recovery, updates
from .context import Context
from .coordinator import Coordinator
from .environment import environment_to_keep
from .errors import JobExists, NoSuchJob
from .forgetting import remove_directory
from .job import Job
from .leases import NOBODY, with_work_to_send
from .listing import JobListing, list_jobs
from .open_job import OpenJob
from .output_paths import flat_outputs_of_new_job
from .recovery import Reconciliation
from .results import Changes, Result
from .specs import Request, Subjob, pool_settings
from .stored_specs import chunks_of

if TYPE_CHECKING:
    from typing_extensions import Self

_T = TypeVar("_T")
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
        self._context = Context(open_store(where), home)
        self._coordinator = Coordinator(self._context, on_outcome)
        self._managers: dict[str, tuple[dict[str, Any], ManagerInterface]] = {}
        self._lock = threading.Lock()
        try:
            if recover:
                self.recover()
            if callbacks := self._coordinator.callbacks:
                callbacks.search()
                callbacks.thread.start()
        except BaseException:
            self.close(wait=False)
            raise

    def _manager(self, name: str | None) -> tuple[dict[str, Any], ManagerInterface]:
        """Return the data that describes a manager in a job's record, and the manager."""
        self._context.check_process()
        config = self._config.manager(name)
        with self._lock:
            if config.name not in self._managers:
                self._managers[config.name] = self._context.build(config)
            return self._managers[config.name]

    def manager(self, name: str | None = None) -> ManagerInterface:
        """Return the manager that `submit` uses under this name."""
        _, manager = self._manager(name)
        return manager

    def submit(
        self,
        work: Subjob | Iterable[Subjob],
        *,
        name: str | None = None,
        manager: str | None = None,
        keep_going: bool = True,
        max_in_flight: int | None = None,
        batch_size: int = BATCH_SIZE,
        update: bool = False,
        after: Job | str | Iterable[Job | str] | None = None,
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
        context = self._context
        context.check_open()
        if name is not None:
            _check_name(name)
        elif update:
            raise ConfigurationError("update needs the name of the job")
        for key, value in (("max_in_flight", max_in_flight), ("batch_size", batch_size or 0)):
            if value is not None and (not isinstance(value, int) or value < 1):
                raise ConfigurationError(f"{key} = {value!r}: expected a whole number above zero")
        described, chosen = self._manager(manager)
        if detach:
            self._coordinator.driver.check_possible(chosen)
        parents = self._parents(name, after)
        request, uid = Request(work, chosen), os.urandom(8).hex()
        notify = self._coordinator.callbacks is not None
        record = JobRecord(
            name=name or f"{re.sub(r'[^A-Za-z0-9_.]+', '_', request.program)[:40]}-{uid[:10]}",
            uid=uid,
            size=len(request.rows),
            digest=request.digest,
            created=time.time(),
            directory=os.path.join(context.home, "jobs", uid),
            manager=described,
            pools=request.pools,
            keep_going=keep_going,
            max_in_flight=max_in_flight,
            batch_size=batch_size,
            notify=notify,
            submitter=NOBODY if parents or detach else context.leases.me,
            listener=context.leases.me if notify else "",
            after=parents or (),
            waiting_for=parents or (),
            detached=bool(detach),
            environment=environment_to_keep(described["settings"], request.rows) if detach else None,
            flat_outputs=flat_outputs_of_new_job(len(request.rows)),
        )
        new = context.open_job(record, request.rows)  # It is open before anyone else can know of it and write to it.
        context.leases.heartbeat()
        job = context.open_job(context.store.add_job(record, chunks_of(request.rows, request.labels)))
        handle = Job(job, self._coordinator)
        if job is new:
            self._coordinator.start_new(job)
        else:
            if chosen.durable and not job.manager.durable:
                raise JobExists(
                    f"The name {name!r} belongs to a job that was run locally. Choose another, or forget it."
                )
            if detach:
                self._coordinator.driver.check_possible(job.manager)
            handle.changes = self._submit_again(job, record, request, parents, update)
            handle.ran_nothing = not (job.table.unfinished or (handle.changes and handle.changes.to_run))
        if detach and job.record.submitter:
            self._coordinator.driver.ensure_running(job)
        return handle

    def map(
        self, function: Callable[..., _T], *iterables: Iterable[Any], name: str | None = None, **options: Any
    ) -> Iterator[_T]:
        """Call `function` on each item in a job, and yield the values in order. It needs the extra `functions`.

        The same call under the same `name` runs only what has no value yet. The options are `manager`, `chunksize`,
        `max_in_flight`, `python` and `settings`.
        """
        from ..functions.durable_map import durable_map

        return durable_map(self, self._context.home, function, iterables, name=name, **options)

    def _parents(self, name: str | None, after: Job | str | Iterable[Job | str] | None) -> tuple[str, ...] | None:
        """Check `after`, and return its names."""
        if after is None:
            return None
        given = list(after) if isinstance(after, Iterable) and not isinstance(after, Job | str) else [after]
        for parent in given:
            if not isinstance(parent, Job | str):
                raise ConfigurationError(f"after: expected jobs or their names, not {parent!r:.200}")
            if isinstance(parent, Job) and parent._context.store.owner != self._context.store.owner:
                raise ConfigurationError(f"after: the job {parent.name!r} is in another store")
        names = tuple(dict.fromkeys(parent if isinstance(parent, str) else parent.name for parent in given))
        if name is not None:
            pipelines.check_no_cycle(self._context.store, name, names)
        return tuple(self._record(parent).name for parent in names)

    def _submit_again(
        self, job: OpenJob, asked: JobRecord, request: Request, parents: tuple[str, ...] | None, update: bool
    ) -> Changes | None:
        """Carry on with the job that already has the name, and with `update` give it the requested work."""
        leases, before = self._context.leases, job.record
        _check_same_job(job, asked, request, parents, update)

        def with_options(record: JobRecord) -> JobRecord:
            new = record._replace(keep_going=asked.keep_going, max_in_flight=asked.max_in_flight)
            new = new._replace(batch_size=asked.batch_size, detached=record.detached or asked.detached)
            new = new._replace(environment=asked.environment or record.environment)
            if parents is not None and set(parents) != set(record.after):
                new = new._replace(after=parents, waiting_for=parents)
            if asked.detached and (job.table.unsent or job.table.interrupted):
                new = with_work_to_send(new._replace(interrupted=False))
            return record if new == record else new

        def with_new_work(record: JobRecord, changes: Changes) -> JobRecord:
            record = with_options(record)
            if changes.to_run:  # The jobs before it may be running again too, so it waits for those that still exist.
                waiting_for = (name for name in record.after if name in record.waiting_for or self._exists(name))
                record = record._replace(waiting_for=tuple(waiting_for))
            old_pool = pool_settings(record.manager["settings"])
            moved = old_pool != pool_settings(asked.manager["settings"]) and job.manager.durable
            return record._replace(manager=asked.manager, pools=[*record.pools, *[old_pool] * moved])

        changes = None
        self._context.cache.sync()
        if update:
            self._coordinator.watcher.look(job)
            changes = updates.update_job(job, request, with_new_work)
        job.apply(leases.update(job.record, with_options))
        if job.record.after != before.after:
            try:  # Another client may have added the other half of a cycle at the same moment.
                pipelines.check_no_cycle(self._context.store, job.name, job.record.after)
            except ConfigurationError:
                leases.update(before, lambda r: r._replace(after=before.after, waiting_for=before.waiting_for))
                raise
        if not asked.detached:
            self._coordinator.submit_again(job)
        elif self._coordinator.callbacks:
            self._coordinator.callbacks.listen(job)
            self._coordinator.watcher.follow(job)
        if update:
            self._coordinator.carry_on_dependents(job)
        return changes

    def _exists(self, name: str) -> bool:
        return self._context.store.uid_of(name) is not None

    def _record(self, name: str) -> JobRecord:
        store = self._context.store
        self._context.check_open()
        _check_name(name)
        record = store.job(name)
        if record is None:
            raise NoSuchJob(f"{store.label} has no job {name!r}.{nearest(name, self.names()[-1000:])}")
        return record

    def names(self) -> list[str]:
        """Return the names of all jobs in the store, oldest first. Those whose record is damaged come last."""
        self._context.check_open()
        damaged = Damaged()
        return [*(record.name for record in self._context.store.jobs(damaged=damaged)), *damaged]

    def listing(self) -> Iterator[JobListing]:
        """Yield the present counts of every job, in the order of `names`. This is far cheaper than each `status`."""
        self._context.check_open()
        return list_jobs(self._context, self.job)

    def job(self, name: str) -> Job:
        """Attach to a job, whichever process submitted it. Raises NoSuchJob."""
        return Job(self._context.open_job(self._record(name)), self._coordinator)

    def reconfigure(self, name: str) -> bool:
        """Give a job's later attempts the settings that its manager has in this client's configuration.

        It returns False, and changes nothing, if the configuration has no manager of that name and type.
        """
        job = self._context.open_job(self._record(name))
        old = job.record.manager
        config = self._config.managers.get(old["name"])
        if config is None or config.resolved().type != old["type"]:
            return False
        # A file that names no HTCondor configuration must not move the job to the one of today's shell.
        pinned = {key: value for key, value in old["settings"].items() if key == "htcondor_config"}
        new, _ = self._context.build(config._replace(settings=overlaid(pinned, config.settings)))

        def change(record: JobRecord) -> JobRecord:
            old_pool = pool_settings(record.manager["settings"])
            moved = [old_pool] if old_pool != pool_settings(new["settings"]) else []
            return record if record.manager == new else record._replace(manager=new, pools=[*record.pools, *moved])

        job.apply(self._context.leases.update(job.record, change))
        return True

    def forget(self, name: str, force: bool = False) -> None:
        """Forget a job as `Job.forget` does. With `force`, this also drops one that is too damaged to be opened."""
        try:
            job = self.job(name)
        except DamagedRecord:
            if not force:
                raise
            uid = self._context.store.uid_of(name)
            if uid and uid.isalnum():
                remove_directory(os.path.join(self._context.home, "jobs", uid))
            self._context.store.delete_job(JobRecord(name, uid or "", 0, "", 0, "", {}))
        else:
            job.forget(force)

    def recover(self) -> None:
        """Adopt the subjobs of dead submitters that the schedd has, and fail the rest. A job's trouble is logged."""
        self._context.check_open()
        recovery.recover(self._context)

    def reconcile(self) -> Reconciliation:
        """Recover, bring every job up to date, and remove this store's clusters that no live job owns.

        It also starts the driver again if detached jobs need it.
        """
        self._context.check_open()
        managers = [described for described, _ in map(self._manager, self._config.managers)]
        done = recovery.reconcile(self._context, self._coordinator.watcher, managers)
        done.problems.extend(self._coordinator.driver.restart_if_needed())
        return done

    def close(self, wait: bool = True) -> None:
        """Stop. Jobs in a pool go on, and `local` ones are cancelled.

        With `wait`, it first finishes sending what this client has submitted or retried and has not detached, and
        gives the callback the outcomes that there are. In a forked child it does nothing.
        """
        self._coordinator.close(send=wait, deliver=wait)

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.close(wait=kind is None)


def _check_same_job(
    job: OpenJob, asked: JobRecord, request: Request, parents: tuple[str, ...] | None, update: bool
) -> None:
    """Raise JobExists, with what differs, unless the request may go on with this job."""
    record, problem = job.record, ""
    ours, theirs = (f"{manager['name']} ({manager['type']})" for manager in (record.manager, asked.manager))
    if update and ours != theirs:
        raise JobExists(f"The job {job.name!r} cannot be updated: its manager is {ours}, not {theirs}.")
    if not update and record.digest != asked.digest:
        problem = updates.differences(job, request, asked.manager["name"])
    elif not update and parents is not None and set(parents) != set(record.after):
        problem = f"it runs after {list(record.after) or 'no job'}, not {list(parents) or 'no job'}"
    if problem:
        raise JobExists(
            f"The name {job.name!r} belongs to a job with another command, directory, manager or settings: {problem}."
            " To run only what has changed, update it (--update, or update=True). Otherwise choose another name, or"
            " forget that job first."
        )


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
