"""Refuses a job in which two subjobs would write the same file."""

import os
import re
from collections.abc import Iterable

from ..htcondor import ConfigurationError, JobSpec
from ..htcondor.submitfile.paths import check_output_name


class SharedOutputs:
    """Takes the normalized specs of one job in order. Raises ConfigurationError.

    Subjobs may share a directory, since they can put files of different names into it.
    """

    def __init__(self) -> None:
        # A million paths would take far more memory than their hashes.
        self._first_writers: dict[int, int] = {}
        self._count = 0

    def add(self, specs: Iterable[JobSpec]) -> None:
        for spec in specs:
            index, self._count = self._count, self._count + 1
            if not spec.submit_commands:
                for output in spec.outputs:
                    check_output_name(output)
            for given in filter(None, (*spec.outputs, spec.stdout, spec.stderr)):
                path = os.path.normpath(os.path.join(spec.cwd or "", given))
                first = self._first_writers.setdefault(hash((path, *_late_values(spec, given, index))), index)
                if first != index and not _can_be_shared(given, path):
                    raise ConfigurationError(
                        f"Subjobs {first} and {index} would both write {path!r}, and only one's would survive. Give"
                        " each a path of its own, with {} for a line of --each, {column} for a cell of --table or"
                        " $(Process) in a submit file. If it is a directory for them all, end it in a slash."
                    )


def _late_values(spec: JobSpec, path: str, index: int) -> list[object]:
    """Return what tells a submit file's path from another of the same text, once HTCondor has filled in its macros."""
    if not spec.submit_commands:
        return []
    values = [spec.submit_commands.get(name.lower(), "") for name in re.findall(r"\$\w+\(\s*([\w.]+)", path)]
    differs_in_each = re.search(r"(?i)\$RANDOM_|\$\w*\(jobid\b", " ".join((path, *values)))
    return [index] if differs_in_each else [*values]


def _can_be_shared(given: str, path: str) -> bool:
    """Say whether a path is a directory, or a device such as /dev/null."""
    return given.endswith("/") or (os.path.exists(path) and not os.path.isfile(path))
