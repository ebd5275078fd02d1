"""Adds `map` to the client of durable jobs. This is the class that the package's front calls Client."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from .. import jobs

_T = TypeVar("_T")


class Client(jobs.Client):
    __doc__ = jobs.Client.__doc__

    def map(
        self,
        function: Callable[..., _T],
        *iterables: Iterable[Any],
        name: str | None = None,
        manager: str | None = None,
        chunksize: int | None = None,
        max_in_flight: int | None = None,
        python: str | os.PathLike[str] | None = None,
        settings: Mapping[str, Any] | None = None,
        update: bool = False,
        return_exceptions: bool = False,
    ) -> Iterator[_T]:
        """Call `function` on each item in a job, and yield the values in order. It needs the extra `functions`.

        The same call under the same `name` runs only what has no value yet. After a change to the function, its modules
        or the items it raises JobExists, but with `update` the items run again. With `return_exceptions`, an item's
        exception is yielded and not raised.
        """
        from .durable_map import DurableMap

        work = DurableMap(self, self._session.home, self._session.store.owner, function, iterables, chunksize)
        if not work.chunks:
            return iter(())
        work.submit(name, python, settings or {}, update, manager=manager, max_in_flight=max_in_flight)
        return work.values(return_exceptions, advise=chunksize is None, goes_on=self.manager(manager).durable)
