"""Offers the resolver to asyncio, by running each call in a worker thread."""

import asyncio
import contextvars
import functools
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, TypeVar

from typing_extensions import Self

from .database import LOOP
from .ledger import cluster_id_of
from .resolver import Resolver

P = ParamSpec("P")
T = TypeVar("T")


def _threaded(
    method: Callable[Concatenate[Resolver, P], T],
) -> Callable[Concatenate["AsyncResolver", P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: "AsyncResolver", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        loop, context = asyncio.get_running_loop(), contextvars.copy_context()
        context.run(LOOP.set, loop)
        work = functools.partial(method, self._resolver, *arguments, **keywords)
        return await loop.run_in_executor(self._threads, context.run, work)

    return call


class _UncheckedResolver(Resolver):
    def _check_at_start(self) -> None:
        """Leave the check to `async with` or to the first call, since it would block the loop here."""


class AsyncResolver:
    """Has Resolver's arguments, and its methods as coroutines. It also takes an AsyncMongoClient's database and an
    async `roll_up`. A call that is cancelled runs on to its end in its thread.
    """

    def __init__(self, database: Any, settings: Any = None, **options: Any) -> None:
        self._resolver = _UncheckedResolver(database, settings, **options)
        # The loop's own executor will not do: a stalled schedd would fill it, and the database driver needs it.
        self._threads = ThreadPoolExecutor(32, "pulsar_like kbase")

    async def get_cluster_id(self, job: object) -> int:
        """Call Resolver.get_cluster_id. A job that has its id is answered without waiting for a thread."""
        return cluster_id_of(job, self._resolver.schema) or await self._get_cluster_id(job)

    _check_at_start = _threaded(Resolver._check_at_start)
    _get_cluster_id = _threaded(Resolver.get_cluster_id)
    record_cluster_id = _threaded(Resolver.record_cluster_id)
    submit = _threaded(Resolver.submit)
    detect_dead_subjobs = _threaded(Resolver.detect_dead_subjobs)
    backfill_stats = _threaded(Resolver.backfill_stats)
    sweep = _threaded(Resolver.sweep)

    async def close(self) -> None:
        """Wait for the calls in progress, then release the connections that this made."""
        await asyncio.to_thread(self._threads.shutdown)
        await asyncio.to_thread(self._resolver.close)

    async def __aenter__(self) -> Self:
        try:
            await self._check_at_start()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
