"""Finds the subjobs whose results no longer follow from their files, leaving out what the job has written itself.

No record says who has written a file, so its time of change decides. A change is the job's own if it was made while a
subjob that names the file was running or, if it is spooled, being fetched. There are four exceptions:

- A script or a program is never the job's own work.
- Nor is an input of a subjob that declares its outputs on a pool, because it works on a copy. The job's outputs can
  still land there.
- Nor is a file that a subjob which started later has left as it was.
- Nor is a file that a subjob of an earlier job may have written, because that was running at the time too.

While earlier jobs run again, equal bytes prove nothing to a subjob that was in the queue: it may have read a part.
"""

import bisect
import contextlib
import functools
import itertools
import json
import math
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from ..htcondor import COMPLETE, QUEUED, Attempt, overlaid
from ..htcondor.core.settings import canonical_key
from ..htcondor.submitfile.paths import contains
from ..stores import JobRecord, Subjob, stages
from .fingerprints import Fingerprints, Written, declared_outputs, full_path, is_code
from .runs import TICK, Rivals, Run, end_of, runs_of
from .specs import Row, setting_text, settings_of

#: A submit file can name an output with a macro that only HTCondor works out, as in `$INT(Cluster)`.
_MACRO = re.compile(r"\$\w*\(")
#: A directory with more entries than this takes too long to look through at the end of every row.
_MOST_WATCHED = 500


def _changed_at(path: str) -> float:
    """Unlike the time of modification, this is also renewed when an older file is moved or linked into place."""
    with contextlib.suppress(OSError):
        return max(os.stat(path).st_ctime, os.lstat(path).st_ctime)
    return 0


class Edits:
    """Voids the fingerprint of each file that changed while an attempt was in the queue, in case that is undone.

    It looks at each file once, however many rows name it, so it is for one moment only.
    """

    def __init__(self, home: str) -> None:
        self._files = Fingerprints(home)
        self._change_times = functools.cache(self._read_change_times)

    def noted(self, subjob: Subjob, ended: Attempt) -> Subjob:
        row, recorded = subjob.fields(), json.loads(subjob.files or "{}")
        edited = {path: "edited" for path in recorded if self._is_edited(row, path, recorded[path], ended)}
        return subjob._replace(files=json.dumps({**recorded, **edited})) if edited else subjob

    def _is_edited(self, row: Row, path: str, recorded: str, ended: Attempt) -> bool:
        full, end = full_path(row, path), end_of(ended, None)
        times = self._change_times(full)
        touched = [entry for entry, moment in times.items() if ended.began - TICK <= moment <= end]
        if any(contains(full, written) for written in (row["cwd"], *declared_outputs(row))):
            touched = list(filter(is_code, touched))  # Otherwise its own outputs would have every row read it all.
        if not touched or self._files.of(full) in (recorded, None):
            return False
        # A file that was only added, such as an index or an editor's swap file, is no edit.
        older = [entry for entry, moment in times.items() if moment < ended.began]
        return not os.path.isdir(full) or self._files.of_directory(full, older) != recorded

    def _read_change_times(self, path: str) -> dict[str, float]:
        entries = list(itertools.islice(self._files.entries(path), _MOST_WATCHED + 1))
        return {entry: _changed_at(entry) for entry in entries} if len(entries) <= _MOST_WATCHED else {}


class _Changes(NamedTuple):
    """When a file, or anything in a directory, was last changed by the job, and by anybody else."""

    own: float
    foreign: float


class Staleness:
    """`add` is given every subjob of a job, and `reasons` then has the answer.

    With `trusting`, any doubtful change before the job's last run ended counts as the job's own.
    """

    def __init__(self, record: JobRecord, home: str, is_on_pool: bool, trusting: bool = False) -> None:
        self._files, self._is_on_pool, self._trusting = Fingerprints(home), is_on_pool, trusting
        self._settings = record.manager["settings"]
        #: Since when the jobs before this one have been writing their outputs again, or 0.
        self._rerun_since = record.recheck_since if record.recheck else 0.0
        #: Each file that has gone since then, with the number of a subjob and its name for it.
        self._gone: list[tuple[str, int, str]] = []
        self._last_change = functools.cache(lambda path: max(map(_changed_at, self._files.entries(path)), default=0))
        self._reasons: dict[int, str] = {}
        #: For each subjob with changed files that the job may have written: its number, when it was sent, those files.
        self._doubtful: list[tuple[int, float, dict[str, str]]] = []
        #: Those of these files of which a subjob has got a copy.
        self._copied: set[str] = set()
        self._last_end = 0.0

    def add(self, subjob: Subjob, row: Row | None) -> None:
        """Take note of a subjob. It is checked only if its `row` is given, and if it has a fingerprint."""
        if subjob.tag:
            self._last_end = max(self._last_end, subjob.ended or math.inf)
        if row is None or not subjob.files:
            return
        changed = {}
        for path, recorded in json.loads(subjob.files).items():
            present = self._files.of(full := full_path(row, path))
            # As a rule a file that is gone is no reason to run: the job may have used it up, and could only fail.
            if present is None and self._rerun_since:
                self._gone.append((full, subjob.number, path))
            elif present and (present != recorded or self._may_have_read_a_part(subjob, row, path)):
                changed[full] = path
        for full, path in changed.items():
            if is_code(full):
                self._reasons[subjob.number] = f"{path} has changed"
                return
        if stages.STATE_OF[subjob.stage] == COMPLETE:
            for full in declared_outputs(row):
                if not os.path.lexists(full) and not _MACRO.search(full):
                    self._reasons[subjob.number] = f"its output {os.path.relpath(full, row['cwd'])} is gone"
                    return
        copied = {full: path for full, path in changed.items() if self._works_on_a_copy(row, path)}
        self._copied.update(copied)
        if self._trusting and subjob.stage in stages.LIVE:
            changed = {full: path for full, path in copied.items() if not os.path.isdir(full)}
        if changed:
            self._doubtful.append((subjob.number, subjob.attempt().began, changed))

    def _works_on_a_copy(self, row: Row, path: str) -> bool:
        """On a pool, that holds for a row's inputs and for those of its settings, but not for a mere argument."""
        if not self._is_on_pool or "outputs" not in row:
            return False
        settings = overlaid(self._settings, settings_of(row))
        is_shared = os.path.isabs(path) and "shared_paths" in map(canonical_key, settings)
        is_input = path in row.get("inputs", ()) or not any(word.endswith(path) for word in row["command"])
        return is_input and not is_shared and setting_text(settings, "should_transfer_files").upper() != "NO"

    def _declares_all_outputs(self, row: Row) -> bool:
        """A submit file has a log and names with macros, and settings can add outputs or move them."""
        settings = overlaid(self._settings, settings_of(row))
        has_others = "submit_commands" in row or any("output_" in key.lower() for key in settings)
        return "outputs" in row and not has_others

    def _may_have_read_a_part(self, subjob: Subjob, row: Row, path: str) -> bool:
        """Say whether a file was written again by an earlier job's rerun, while the subjob could still read it."""
        if not self._rerun_since:
            return False
        attempt = subjob.attempt()
        until, started_at = end_of(attempt, subjob.ended), attempt.status.usage.started_at
        if self._works_on_a_copy(row, path) and started_at and attempt.status.state != QUEUED:
            until = min(until, started_at + 1)
        return until >= self._rerun_since and self._last_change(full_path(row, path)) >= self._rerun_since - TICK

    def note_set_aside(self, paths: Iterable[str]) -> None:
        """Take the paths from which outputs of earlier jobs have been set aside. They are read only if needed."""
        withdrawn = Written(paths if self._gone else (), are_all_known=True)
        for full, number, path in self._gone:
            if full in withdrawn:
                self._reasons.setdefault(number, f"a job before it no longer writes {path}")

    def reasons(self, subjobs: Iterable[Subjob], earlier: Iterable[Subjob]) -> dict[int, str]:
        """Say, by number, why subjobs are out of date.

        `subjobs` gives them all as they are now, and `earlier` those of the jobs before. Each is read only if needed.
        """
        trusting, outputs, are_all_known = self._trusting, list[str](), True
        paths = {full for _, _, changed in self._doubtful for full in changed}
        runs: dict[str, list[Run]] = {path: [] for path in paths if _changed_at(path) <= self._last_end}
        first_change = min((_changed_at(entry) for path in runs for entry in self._files.entries(path)), default=0)
        for subjob in subjobs if runs and (self._copied or not trusting) else ():
            if subjob.ended and subjob.ended + 1 < first_change:  # It has written none of them, and read none since.
                continue
            row = subjob.fields()
            if self._copied:
                outputs += declared_outputs(row)
                are_all_known = are_all_known and self._declares_all_outputs(row)
            for full in runs.keys() & {full_path(row, path) for path in json.loads(subjob.files or "{}")}:
                runs[full] += runs_of(subjob)
        rivals = Rivals(earlier if runs and not trusting else (), first_change)
        whole_job, written = [Run(0, self._last_end)], Written(outputs, are_all_known)
        changes = {
            path: self._changes(path, whole_job if trusting else runs.get(path, []), written, rivals) for path in paths
        }
        for number, sent, changed in self._doubtful:
            for full, path in changed.items():
                if changes[full].foreign > sent or changes[full].own < sent - TICK:
                    self._reasons.setdefault(number, f"{path} has changed")
        return self._reasons

    def _changes(self, path: str, runs: list[Run], written: Written, rivals: Rivals) -> _Changes:
        starts, ends = sorted(run.start for run in runs), sorted(run.end for run in runs)
        is_directory, own, foreign = os.path.isdir(path), 0.0, 0.0
        only_outputs = path in self._copied and self._allows_only_outputs(is_directory, written)
        for entry in self._files.entries(path):
            moment = _changed_at(entry)
            started, ended = bisect.bisect(starts, moment), bisect.bisect_left(ends, moment)
            was_running = started > ended and (is_directory or started == len(starts))
            is_output = entry in written if only_outputs else not is_code(entry)
            if was_running and is_output and not rivals.may_have_written(entry, moment):
                own = max(own, moment)
            else:
                foreign = max(foreign, moment)
        return _Changes(own, foreign)

    def _allows_only_outputs(self, is_directory: bool, written: Written) -> bool:
        """Say whether a change to a copied input is the job's own only if it is among the declared outputs."""
        if is_directory:  # Much else can land in a directory, such as what the waiting command prints.
            return written.are_all_known and not self._trusting
        return written.are_all_known or not self._trusting
