"""The live jobs that a monitor follows, and the event logs that they share. The monitor's lock guards all of it."""

from __future__ import annotations

import collections
import contextlib
import math
from typing import Iterable, Iterator, NamedTuple

from ..core.attempt import LIVE, Attempt, is_ours
from ..core.destination import ScheddRoute
from ..core.status import LOST, JobStatus
from ..eventlog.events import Reader, read_text
from ..eventlog.log_file import EventLog
from .watch import LONG_AGO, Watch

_LOST = JobStatus(LOST, message="The ledger has no such job.")
_MOST_OPENED_TAGS = 10_000


def _state(attempt: Attempt) -> Attempt:
    """Return the attempt without the fields that say nothing about the job's state in the pool."""
    return attempt._replace(revision=0, doubted_since=None, notes=None)


def _reader(attempt: Attempt) -> Reader:
    """Both readers give the same events, so a copy without the bindings uses the other."""
    if attempt.policy.event_log_reader == "bindings":
        with contextlib.suppress(ModuleNotFoundError):
            from ..schedd.bindings_reader import read_with_bindings

            return read_with_bindings
    return read_text


class Group(NamedTuple):
    """The jobs that are asked about together."""

    route: ScheddRoute
    #: Their output is fetched as they are asked about. That can take an hour, so they have a worker of their own.
    spooled: bool


def group_of(watch: Watch) -> Group:
    return Group(watch.attempt.route, not watch.attempt.log)


class Followed:
    def __init__(self) -> None:
        self._watches: dict[str, Watch] = {}
        self.get = self._watches.get
        #: For each group, the earliest time at which one of its jobs needs a question.
        self.ask_at: dict[Group, float] = {}
        self._logs: dict[str, EventLog] = {}
        self._readers_of_log: collections.Counter[str] = collections.Counter()
        self._opened_tags: collections.OrderedDict[str, None] = collections.OrderedDict()

    def __contains__(self, watch: Watch) -> bool:
        return self._watches.get(watch.attempt.job_id) is watch

    def __iter__(self) -> Iterator[Watch]:
        return iter(self._watches.values())

    def has_dropped(self, watch: Watch) -> bool:
        """Whether a watch is no longer followed although its job is live, in another attempt than it began with."""
        return watch.attempt.phase == LIVE and watch not in self and is_ours(watch.attempt)

    def plan_question(self, watch: Watch, when: float) -> None:
        watch.ask_at, group = when, group_of(watch)
        self.ask_at[group] = min(self.ask_at.get(group, math.inf), when)

    def note_opened(self, tags: Iterable[str]) -> None:
        """Remember that this process opened these clusters' barriers, which saves asking the schedd whether it did."""
        for tag in tags:
            self._opened_tags[tag] = None
            if len(self._opened_tags) > _MOST_OPENED_TAGS:
                self._opened_tags.popitem(last=False)

    def add(self, attempt: Attempt) -> Watch:
        """Return a watch for this attempt. It is kept and followed only if the attempt is live."""
        watch = self._watches.get(attempt.job_id)
        if watch is not None:  # Another thread was quicker.
            return watch
        watch = Watch(attempt, None)
        if attempt.phase != LIVE or not is_ours(attempt):
            watch.review_at, watch.status = math.inf, attempt.status if attempt.revision else _LOST
            return watch
        watch.opened = attempt.tag in self._opened_tags
        if attempt.log:
            if attempt.log not in self._logs:
                self._logs[attempt.log] = EventLog(attempt.log, _reader(attempt))
            watch.log = self._logs[attempt.log]
            self._readers_of_log[attempt.log] += 1
        self._watches[attempt.job_id] = watch
        return watch

    def update(self, watch: Watch, stored: Attempt, own: bool) -> None:
        """Tell a watch what the ledger holds, and stop following it if that attempt is no longer live.

        `own` says that this monitor has just written it.
        """
        known = watch.attempt
        # A lower revision of the same attempt was read before our own last write.
        if stored == known or (0 < stored.revision < known.revision and stored.tag == known.tag):
            return
        if 0 < stored.revision < known.revision:
            # It is an earlier attempt, or else the host has replaced the record. Only the ledger can say which.
            self.remove(watch)
            return
        watch.status, watch.review_at = stored.status if stored.revision else _LOST, LONG_AGO
        if stored.phase != LIVE or (stored.tag, stored.cluster) != (known.tag, known.cluster):
            self.remove(watch)
        # Several revisions may have led away from the known state and back to it.
        elif not own and (stored.revision > known.revision + 1 or _state(stored) != _state(known)):
            watch.overtake(stored.revision)
        watch.attempt = stored

    def remove(self, watch: Watch) -> None:
        if watch not in self:
            return
        del self._watches[watch.attempt.job_id]
        watch.review_at = watch.ask_at = math.inf
        if watch.log is not None:
            path, watch.log = watch.log.path, None
            self._readers_of_log[path] -= 1
            if not self._readers_of_log[path]:
                del self._logs[path], self._readers_of_log[path]
