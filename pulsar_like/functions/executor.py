"""Offers a manager's jobs through Python's own Executor interface."""

import concurrent.futures
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

from ..htcondor import ConfigurationError, overlaid
from ..managers import Config, load_config
from ..managers.config import ConfigSource, manager_config
from .calls import CallFiles, in_chunks
from .dispatcher import BATCH_SIZE, Dispatcher
from .workspace import Workspace

_P = ParamSpec("_P")
_T = TypeVar("_T")
_dispatchers: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()


class Executor(concurrent.futures.Executor):
    """Runs each call as a job. It behaves as a ProcessPoolExecutor does, and is safe from any thread.

    `config` is a YAML file or the same data, and `manager` names one of its managers. `settings` beat that manager's.
    No more than `max_workers` calls are in the queue at once. `python` is the interpreter on the execute machines; the
    default is the first of this one's path, `python3.x` and `python3` that has this one's version.
    """

    def __init__(
        self,
        config: ConfigSource | Config = None,
        manager: str | None = None,
        *,
        max_workers: int | None = None,
        python: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        if isinstance(config, int):
            raise ConfigurationError(f"The first argument is a configuration. Did you mean max_workers={config}?")
        if max_workers is not None and (not isinstance(max_workers, int) or max_workers < 1):
            raise ConfigurationError(f"max_workers = {max_workers!r}: expected a whole number above zero")
        for key in settings.keys() & {"initializer", "initargs", "mp_context", "max_tasks_per_child"}:
            raise ConfigurationError(f"{key} does not apply, since each call is a job with a process of its own")
        chosen = (config if isinstance(config, Config) else load_config(config)).manager(manager)
        if settings:
            given = manager_config(chosen.name, settings, "Executor", "")
            chosen = chosen._replace(type=given.type or chosen.type, settings=overlaid(chosen.settings, given.settings))
        workspace = Workspace(chosen)
        try:
            files = CallFiles(workspace.directory)
            files.write_worker(python)
            workspace.manager.prepare([files.spec()])
        except BaseException:
            workspace.close()
            raise
        # Dask reads this to decide how many tasks to submit at a time.
        self._max_workers = max_workers or BATCH_SIZE
        self._dispatcher = Dispatcher(workspace, files, max_workers or sys.maxsize)
        _dispatchers.add(self._dispatcher)
        weakref.finalize(self, self._dispatcher.close)

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> concurrent.futures.Future[_T]:
        """Pickle the call now, and send it in the background with the other calls that are made close to it."""
        return self._dispatcher.submit(fn, args, kwargs)

    def map(self, fn: Callable[..., _T], *iterables: Iterable[Any], chunksize: int = 1, **options: Any) -> Iterator[_T]:
        """Yield the values in order, with one job for each `chunksize` calls. It also takes a `timeout`."""
        call_each, chunks = in_chunks(fn, iterables, chunksize)
        return (value for values in super().map(call_each, chunks, **options) for value in values)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. Ctrl-C during the wait removes all the jobs."""
        self._dispatcher.close()
        if cancel_futures:
            self._dispatcher.cancel()
        if wait:
            _join([self._dispatcher])

    def terminate_workers(self) -> None:
        """Shut down and remove all the jobs. Calls that have not started are cancelled; the rest raise JobFailed."""
        _terminate([self._dispatcher])

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Ctrl-C reaches the workers of a ProcessPoolExecutor too, but it does not reach a job.
        if kind is not None and issubclass(kind, KeyboardInterrupt):
            self.terminate_workers()
        self.shutdown()


def _terminate(dispatchers: list[Dispatcher]) -> None:
    for dispatcher in dispatchers:
        dispatcher.close()
        dispatcher.cancel()
        dispatcher.terminate()
    for dispatcher in dispatchers:
        dispatcher.join()


def _join(dispatchers: list[Dispatcher]) -> None:
    try:
        for dispatcher in dispatchers:
            dispatcher.join()
    except KeyboardInterrupt:
        _terminate(dispatchers)
        raise


def _at_exit() -> None:
    """Wait for the calls of executors that were not shut down, unless Ctrl-C is what ended the program."""
    dispatchers = list(_dispatchers)
    for dispatcher in dispatchers:
        dispatcher.close()
    # At a prompt, the last exception is not what ended the program.
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
        _terminate(dispatchers)
    _join(dispatchers)


# The standard executors use this hook too. Unlike atexit, it runs while threads can still be started.
threading._register_atexit(_at_exit)  # type: ignore[attr-defined]
