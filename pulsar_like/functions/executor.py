"""Offers a manager's jobs through Python's own Executor interface."""

import concurrent.futures
import functools
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, ParamSpec, TypeVar

from ..htcondor import ConfigurationError, Destination, overlaid
from ..managers import Config, ConfigSource, load_config, manager_config
from .chunks import Chunking, in_chunks
from .dispatcher import BATCH_SIZE, Backlog, Dispatcher
from .workspace import Workspace

_P = ParamSpec("_P")
_T = TypeVar("_T")
_dispatchers: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()


class _Submitted(concurrent.futures.Executor):
    """Takes futures in place of arguments, so that the standard `map` can wait for calls that are submitted already."""

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        return args[0]


_SUBMITTED = _Submitted()


class Executor(concurrent.futures.Executor):
    """Runs calls as jobs. It behaves as a ProcessPoolExecutor does, and is safe from any thread.

    `config` is a YAML file or the same data, and `manager` names one of its managers. `settings` beat that manager's.
    No more than `max_workers` jobs are in the queue at once. `python` is the interpreter on the execute machines; the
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
            raise ConfigurationError(f"max_workers must be greater than 0 and a whole number, not {max_workers!r}")
        for key in settings.keys() & {"initializer", "initargs", "mp_context", "max_tasks_per_child"}:
            raise ConfigurationError(f"{key} does not apply, since each job has a process of its own")
        chosen = (config if isinstance(config, Config) else load_config(config)).manager(manager)
        if settings:
            given = manager_config(chosen.name, settings, "Executor", "")
            chosen = chosen._replace(type=given.type or chosen.type, settings=overlaid(chosen.settings, given.settings))
        limit = {key: value for key, value in chosen.settings.items() if key.lower().endswith("request_walltime")}
        self._walltime = float(Destination(limit, source=chosen.source)["request_walltime"])
        _wait_at_exit()
        workspace = Workspace(chosen, python)
        self._files = workspace.files
        # Dask reads this to decide how many tasks to submit at a time.
        self._max_workers = max_workers or BATCH_SIZE
        self._dispatcher = Dispatcher(workspace, max_workers or sys.maxsize)
        _dispatchers.add(self._dispatcher)
        weakref.finalize(self, self._dispatcher.close)

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> concurrent.futures.Future[_T]:
        """Pickle the call now, and send it in the background with the other calls that are made close to it."""
        from .pickling import CallPickler

        return self._dispatcher.submit(lambda: CallPickler(self._files, fn).calls([args], kwargs), 1, in_map=False)[0]

    def map(
        self, fn: Callable[..., _T], *iterables: Iterable[Any], chunksize: int | None = None, **options: Any
    ) -> Iterator[_T]:
        """Yield the values in order. Without a `chunksize`, short calls share jobs. It also takes a `timeout`."""
        from .pickling import CallPickler, shared_parts

        rows: Iterable[tuple[Any, ...]] = zip(*iterables, strict=False)
        # A generator may change an object between two items, so each of its items is pickled in full when it comes.
        if all(isinstance(each, Sized | itertools.repeat) for each in iterables) and not options.get("buffersize"):
            rows = list(rows)
            shared = shared_parts(fn, *rows[:1], *rows[-1:])
        else:
            shared = shared_parts(fn)
        pickler = CallPickler(self._files, fn, shared)
        backlog = None if chunksize else Backlog(Chunking(0, self._walltime))
        futures = (
            future
            for chunk in in_chunks(rows, chunksize)
            for future in self._dispatcher.submit(
                functools.partial(pickler.calls, chunk, {}), len(chunk), in_map=True, backlog=backlog
            )
        )
        outcomes: Iterator[Any] = _SUBMITTED.map(fn, futures, **options)
        return (outcome.pop_value() for outcome in outcomes)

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


@functools.cache
def _wait_at_exit() -> None:
    """The standard executors use this hook too. Unlike atexit, it runs while threads can still be started."""
    threading._register_atexit(_at_exit)  # type: ignore[attr-defined]
