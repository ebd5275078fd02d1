"""Lets threads that want the same slow work done at the same time have it done once for all of them."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Callable, Generic, Hashable, Sequence, TypeVar

from .retrying import SYSTEM_TIMER, Timer

Item = TypeVar("Item")
Result = TypeVar("Result")

#: A group waits no longer than this many seconds for the one before it, which may be stuck.
LONGEST_WAIT = 0.25


class GroupFailed(Exception):
    """The work for a group of several raised an error, which may be another caller's. Part of it may have been done."""


class _Group(Generic[Item, Result]):
    def __init__(self) -> None:
        self.items: list[Item] = []
        self.results: Sequence[Result] | None = None
        self.is_open = True
        self.ended = threading.Event()


class GroupCommit(Generic[Item, Result]):
    """While `work` runs for one group, the callers who arrive form the next. A lone caller does not wait.

    `work` takes the items of a group and returns a result for each. It runs in the thread of the group's first caller.
    """

    def __init__(self, work: Callable[[Sequence[Item]], Sequence[Result]], timer: Timer = SYSTEM_TIMER) -> None:
        self._work, self._timer = work, timer
        # Both are keyed by process id, since a forked child has none of the threads that would end a group.
        self._locks: dict[int, threading.Lock] = {}
        self._latest: dict[Hashable, _Group[Item, Result]] = {}

    @property
    def _lock(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def run(self, item: Item, key: Hashable = None) -> Result:
        """Return the result for an item. Only items with the same `key` are grouped.

        A caller who was alone gets the error of `work`. Those of a larger group get GroupFailed, and have to try alone.
        """
        key = (os.getpid(), key)
        own: _Group[Item, Result] = _Group()
        try:
            with self._lock:
                group = previous = self._latest.get(key)
                if group is None or not group.is_open:
                    group = self._latest[key] = own
                position = len(group.items)
                group.items.append(item)
            if position:
                self._timer.wait(group.ended)
            else:
                self._run_group(group, previous)
                self._end(key, own)
        except BaseException:  # Wherever Ctrl-C strikes, no group may be left for others to join and wait for.
            self._end(key, own)
            raise
        if group.results is None:
            raise GroupFailed
        return group.results[position]

    def run_or_repeat_alone(self, item: Item, key: Hashable = None) -> Result:
        """Return the result for an item whose work can safely be done twice. Only its own error is raised."""
        with contextlib.suppress(GroupFailed):
            return self.run(item, key)
        return self._work([item])[0]

    def _run_group(self, group: _Group[Item, Result], previous: _Group[Item, Result] | None) -> None:
        try:
            if previous:
                self._timer.wait(previous.ended, LONGEST_WAIT)
            with self._lock:
                group.is_open = False
            group.results = self._work(group.items)
        except Exception:
            if len(group.items) == 1:
                raise

    def _end(self, key: Hashable, group: _Group[Item, Result]) -> None:
        with self._lock:
            if self._latest.get(key) is group:
                del self._latest[key]
        group.ended.set()
