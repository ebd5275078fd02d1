"""The driver's program, which the schedd runs. It sends a store's detached jobs, and ends when none is left to send.

It is an ordinary client, so it can be killed and started again at any moment. driver_job.py is what starts it.
"""

import contextlib
import json
import logging
import os
import sys
import time

from ..htcondor import PulsarLikeError
from ..htcondor.core.log_once import LogOnce
from ..managers.processes import this_process
from ..stores import StoreGone, open_store
from . import closing
from .driver_job import DriverRecord, change_record, jobs_to_drive
from .loop import Loop
from .plan import Interest
from .session import Session

log = logging.getLogger("pulsar_like.jobs.driver")

_POLL_SECONDS = 0.2
_LISTING_SECONDS = 1.0
#: The driver gives up when the store has been unusable for this long.
_OUTAGE_SECONDS = 6 * 3600.0


class Driver:
    def __init__(self, session: Session, run: str) -> None:
        self._session, self._run = session, run
        self._loop = Loop(session, None)
        self._list_at = 0.0
        self._warned = LogOnce(log)

    def drive(self) -> bool:
        """Send until nothing is left or another driver has taken over. Return False if that one is of the same run."""
        me, worked_at = this_process(), time.monotonic()
        try:
            change_record(self._session.store, lambda r: r._replace(process=me) if r.run == self._run else r)
            while True:
                try:
                    record = change_record(self._session.store)
                    if record.run != self._run or record.process != me:
                        return record.run != self._run
                    self._step(record)
                    worked_at = time.monotonic()
                except Exception as error:
                    if isinstance(error, StoreGone) or time.monotonic() - worked_at > _OUTAGE_SECONDS:
                        raise
                    self._warned.warning(f"Looking for jobs to send failed, and will be tried again: {error}", error)
                time.sleep(_POLL_SECONDS)
        finally:
            closing.close(self._loop, send=False, deliver=False)

    def _step(self, record: DriverRecord) -> None:
        if record.answered == record.asked and time.monotonic() < self._list_at:
            return
        self._list_at = time.monotonic() + _LISTING_SECONDS
        jobs = jobs_to_drive(self._session.store)
        for job in jobs:
            followed = self._loop.jobs.get(job.uid)
            if not followed or followed.interest < Interest.RUN:
                self._loop.follow(job, Interest.RUN)

        def answer(stored: DriverRecord) -> DriverRecord:
            if stored.run != self._run:
                return stored
            done = not jobs and stored.asked == record.asked
            return stored._replace(answered=max(stored.answered, record.asked), run="" if done else stored.run)

        change_record(self._session.store, answer)


def main(path: str) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    try:
        with open(path) as file:
            private = json.load(file)
    except OSError as error:
        sys.exit(f"The driver's file cannot be read on the schedd's machine, or its run has ended: {error}")
    os.environ.update(private["env"])
    address = private["store"]
    if "://" not in address and not os.path.exists(address):
        sys.exit(f"The store {address} does not exist on the schedd's machine")
    try:
        run_is_over = Driver(Session(open_store(address), private["home"]), private["run"]).drive()
    except PulsarLikeError as error:
        sys.exit(str(error))
    if run_is_over:
        with contextlib.suppress(OSError):
            os.unlink(path)


if __name__ == "__main__":
    main(sys.argv[1])
