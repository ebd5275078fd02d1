"""Notices when two subjobs of a job would write the same file."""

import logging
import os
from collections.abc import Iterable

from ..htcondor import JobSpec

log = logging.getLogger(__name__)


class SharedOutputs:
    """Takes the normalized specs of one job in order, and warns once if two name one output, stdout or stderr.

    It is no refusal, because subjobs may well put files of different names into one output directory.
    """

    def __init__(self) -> None:
        # A million paths would take far more memory than their hashes.
        self._first_writers: dict[int, int] = {}
        self._count = 0
        self._warned = False

    def add(self, specs: Iterable[JobSpec]) -> None:
        for spec in specs:
            index, self._count = self._count, self._count + 1
            if self._warned or not (spec.outputs or spec.stdout or spec.stderr):
                continue
            for given in filter(None, (*spec.outputs, spec.stdout, spec.stderr)):
                path = os.path.normpath(os.path.join(spec.cwd or "", given))
                first = self._first_writers.setdefault(hash(path), index)
                if first != index and not path.startswith("/dev/"):
                    log.warning(
                        "Subjobs %d and %d both write %r, and of files with one name only the last will survive. Give"
                        " each subjob a path of its own, for example with {} for a line of --each, or with {column} for"
                        " a cell of --table.",
                        *(first, index, path),
                    )
                    self._warned, self._first_writers = True, {}
                    break
