"""Publishes a process's figures: it adds them to the totals, and serves those or writes them to a file."""

import atexit
import contextlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

from ..home import make_home
from .series import Figures, add, families
from .target import Target
from .totals import Totals

log = logging.getLogger(__name__)

#: A process that is killed loses the counts of this many seconds at most.
INTERVAL = 1.0
_LAST_TRIES = 200


class Gauges(Protocol):
    def levels(self) -> Figures: ...


class Exporter:
    """A process has one of these for each target. Its own thread does all the I/O, so that no job waits for it."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.gauges: weakref.WeakSet[Gauges] = weakref.WeakSet()
        self._server: Any = None
        self._totals: Totals | None = None
        self.reset()

    def reset(self) -> None:
        """Begin with nothing counted and nothing open, as a forked child must."""
        if self._server:
            self._server.socket.close()
        if self._totals:
            self._totals.close()
        self._server = self._totals = None
        self._counting, self._publishing = threading.Lock(), threading.RLock()
        self._started = self._ended = False
        #: These counts are not in the totals yet.
        self._counts: Figures = {}
        self._published_levels: Figures | None = None
        self._written: Figures | None = None
        self._warned: set[str] = set()

    def count(self, figures: Figures, start: bool = True) -> None:
        with self._counting:
            add(self._counts, figures)
            if start and not self._started:
                self._started = True
                threading.Thread(target=self._run, name="pulsar_like-metrics", daemon=True).start()

    def _run(self) -> None:
        while not self._ended:
            with self._publishing:
                self._publish()
                if self._target.address and not self._server:
                    self._listen(*self._target.address)
            time.sleep(INTERVAL)

    def end(self) -> None:
        """Publish the last counts, and withdraw the gauges."""
        self._ended = True
        self.gauges.clear()
        for _ in range(_LAST_TRIES):
            if not self._started or self._publish():
                return
            time.sleep(0.01)

    @contextlib.contextmanager
    def _warning(self, consequence: str) -> Iterator[None]:
        """Log the block's error instead of raising it, once until the block succeeds again."""
        try:
            yield
        except Exception as error:
            if consequence not in self._warned:
                self._warned.add(consequence)
                log.warning("%s: %s. Jobs are not affected, and it is tried again.", consequence, error)
        else:
            self._warned.discard(consequence)

    def _levels(self) -> Figures:
        levels: Figures = {}
        for source in list(self.gauges):
            add(levels, source.levels())
        return levels

    def _publish(self) -> bool:
        """Return False if it is another process's turn."""
        own_only = ", so only this process's are served" if self._target.address else ""
        with self._publishing, self._warning(f"Metrics cannot be kept in {self._target.stem}.json{own_only}"):
            if self._target.address and not self._totals:
                make_home()  # The totals of a port are kept there.
            totals = self._totals = self._totals or Totals(self._target.stem)
            levels = self._levels()
            with totals.turn() as taken:
                if not taken:
                    return False
                if self._counts or levels != self._published_levels:
                    self._update(totals, levels)
                if self._target.file and (figures := totals.figures()) != self._written:
                    from prometheus_client import write_to_textfile

                    write_to_textfile(self._target.file, _registry(lambda: figures))
                    self._written = figures
        return True

    def _update(self, totals: Totals, levels: Figures) -> None:
        with self._counting:
            counts, self._counts = self._counts, {}
        try:
            totals.update(counts, levels)
        except OSError:
            self.count(counts)
            raise
        self._published_levels = levels

    def _listen(self, host: str, port: int) -> None:
        with self._warning(f"Metrics cannot be served on {self._target}"):
            from prometheus_client import start_http_server

            if not self._totals or self._totals.become_listener():
                try:
                    self._server, _ = start_http_server(port, host, _registry(self._figures))
                finally:
                    if self._totals and not self._server:
                        self._totals.stop_being_listener()

    def _figures(self) -> Figures:
        with self._publishing:
            self._publish()
            figures = self._totals.figures() if self._totals else {}
            if self._published_levels is None:
                add(figures, self._levels())
            with self._counting:
                return add(figures, self._counts)


def _registry(figures: Any) -> Any:
    """Return a registry of our own, so that a host's metrics and ours stay apart."""
    from prometheus_client import CollectorRegistry

    class Collector:
        def collect(self) -> Iterator[Any]:
            return families(figures())

    registry = CollectorRegistry()
    registry.register(Collector())
    return registry


_exporters: dict[Target, Exporter] = {}


def exporter_for(target: Target) -> Exporter:
    return _exporters.setdefault(target, Exporter(target))


def _reset_all() -> None:
    for exporter in _exporters.values():
        exporter.reset()


@atexit.register
def _end_all() -> None:
    for exporter in list(_exporters.values()):
        exporter.end()


os.register_at_fork(after_in_child=_reset_all)
