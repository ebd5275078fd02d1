"""Compares a job with the work that is asked for now, and with its files. It starts and cancels nothing."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..htcondor import CANCELLED, COMPLETE, FAILED, RUNNING, JobSpec
from ..htcondor.core.settings import canonical_key
from ..htcondor.core.values import excerpt
from ..stores import NO_POSITION, JobRecord, Store, Subjob, indexed_label, stages
from . import reports
from .changes import RowChange, earlier_jobs
from .describing import stem_of
from .earlier_outputs import former_paths
from .results import Changes, RowUpdate
from .session import Session
from .specs import Request, Row, encode_row, row_hash, settings_of
from .staleness import Staleness

_WORK_FIELDS = [name for name in JobSpec._fields if name != "label"]
#: These settings say what a subjob needs, and not what it does.
_REQUESTS = {f"request_{name}" for name in ("cpus", "memory", "walltime", "disk", "gpus")} | {"retry_request_memory"}


class Comparison(NamedTuple):
    changes: list[RowChange]
    counts: Changes
    #: The rows that are to run or to be dropped, with the reasons.
    rows: list[RowUpdate]
    numbers_used: int


def _pairs(store: Store, record: JobRecord, request: Request) -> Iterator[tuple[Subjob, int | None]]:
    """Yield each subjob with its requested row's index: by label, or else by position if one of the two has none."""
    by_label = {indexed_label(label): index for label, index in request.labels.items()}
    labels = {index: label for label, index in by_label.items()}
    for subjob in reports.subjobs(store, record):
        index, label = by_label.get(subjob.label), labels.get(subjob.position)
        if index is None and subjob.position < len(request.rows):
            is_free = label is None or (subjob.label is None and store.position_of(record.uid, label) is None)
            index = subjob.position if is_free else None
        yield subjob, index


def compare(session: Session, record: JobRecord, request: Request) -> Comparison:
    """Work out an update. New, changed, failed and stale rows are to run, and the others keep their attempts."""
    comparer = _Comparer(session, record, request)
    for subjob, index in _pairs(session.store, record, request):
        if index is None:
            comparer.drop(subjob)
        else:
            comparer.compare_specs(subjob, index)
    comparer.compare_files()
    comparer.add_new_rows()
    return comparer.result()


class _Comparer:
    """A subjob has a `number` for good, a `position` in the job as it is, and an `index` in the request."""

    def __init__(self, session: Session, record: JobRecord, request: Request) -> None:
        self._session, self._record, self._request = session, record, request
        self._staleness = Staleness(record, session.home, session.manager(record.manager).durable)
        self._changes: dict[int, RowChange] = {}
        self._rows: list[RowUpdate] = []
        self._counts = Counter[str]()
        self._matched = bytearray(len(request.rows))
        #: The position and the index of each subjob that is kept unless its files have changed, by its number.
        self._kept: dict[int, tuple[int, int]] = {}
        self._numbers_used = record.numbers_used or record.size

    def drop(self, subjob: Subjob) -> None:
        self._changes[subjob.number] = RowChange(subjob.number)
        dropped = to_run(self._record, subjob, subjob.fields(), "it is no longer asked for")
        self._rows.append(dropped._replace(dropped=True))
        self._counts["removed"] += 1
        self._staleness.add(subjob, None)

    def compare_specs(self, subjob: Subjob, index: int) -> None:
        record, old, number, text = self._record, subjob.fields(), subjob.number, self._request.rows[index]
        self._matched[index] = 1
        state = FAILED if subjob.stage == stages.UNTOUCHED and record.interrupted else stages.STATE_OF[subjob.stage]
        new, kind, reason = _updated(old, old if text == subjob.spec else json.loads(text), state)
        if reason or new != old or index != subjob.position:
            label = indexed_label(new.get("label"))
            self._changes[number] = RowChange(number, index, label, encode_row(new), runs=bool(reason))
        if reason:
            self._rows.append(to_run(record, subjob, new, reason)._replace(index=index))
            self._counts[kind] += 1
        else:
            self._kept[number] = subjob.position, index
        # A job that is to be checked again has its files looked at then, when the jobs before it have ended.
        files_matter = not (reason or state == CANCELLED or record.recheck)
        self._staleness.add(subjob, old if files_matter else None)

    def compare_files(self) -> None:
        """Have those of the kept subjobs run again whose files have changed."""
        stale = _reasons(self._staleness, self._session, self._record)
        for subjob in reports.subjobs(self._session.store, self._record, [self._kept[number][0] for number in stale]):
            number = subjob.number
            _, index = self._kept.pop(number)
            row = json.loads(self._changes[number].spec) if number in self._changes else subjob.fields()
            self._changes[number] = run_again(subjob, row)._replace(position=index)
            self._rows.append(to_run(self._record, subjob, row, stale[number])._replace(index=index))
            self._counts["changed"] += 1

    def add_new_rows(self) -> None:
        for index, text in enumerate(self._request.rows):
            if not self._matched[index]:
                number, row = self._numbers_used, json.loads(text)
                self._changes[number] = RowChange(number, index, indexed_label(row.get("label")), text, runs=True)
                self._rows.append(new_row(self._record.name, index, row))
                self._counts["new"] += 1
                self._numbers_used += 1

    def result(self) -> Comparison:
        counts = Changes(**self._counts, kept=len(self._kept))
        rows = sorted(self._rows, key=lambda row: (row.dropped, row.index))
        return Comparison(list(self._changes.values()), counts, rows, self._numbers_used)


def _updated(old: Row, asked: Row, state: str) -> tuple[Row, str, str]:
    """Return what a subjob's row becomes and, if it is to run, the field of Changes that counts it and the reason."""
    differing = [] if asked is old else _differing_fields(old, asked)
    requests = _differing_keys(old.get("settings"), asked.get("settings")) if differing == ["settings"] else []
    if differing and not (requests and all(canonical_key(key) in _REQUESTS for key in requests)):
        return asked, "changed", f"it differs in {_in_words(old, asked)}"
    new = {**{name: value for name, value in old.items() if name not in (*JobSpec._fields, "asked")}, **asked}
    if requests:
        replaced = set(map(canonical_key, requests))
        overrides = {k: v for k, v in new.pop("overrides", {}).items() if canonical_key(k) not in replaced}
        new.update({"overrides": overrides} if overrides else {})
        if state not in (COMPLETE, RUNNING, CANCELLED):
            return _for_new_attempt(new), "changed", f"it takes the new {', '.join(requests)}"
        new.setdefault("ran_with", settings_of(old))
    return (_for_new_attempt(new), "failed", "it has failed") if state == FAILED else (new, "", "")


def _for_new_attempt(row: Row) -> Row:
    return {name: value for name, value in row.items() if name != "ran_with"}


def run_again(subjob: Subjob, row: Row) -> RowChange:
    label = indexed_label(row.get("label"))
    return RowChange(subjob.number, subjob.position, label, encode_row(_for_new_attempt(row)), runs=True)


def to_run(record: JobRecord, subjob: Subjob, row: Row, reason: str) -> RowUpdate:
    return new_row(record.name, subjob.position, row)._replace(reason=reason, cancelled=subjob.stage in stages.LIVE)


def new_row(name: str, index: int, row: Row) -> RowUpdate:
    named = (*row.get("outputs", ()), *filter(None, map(row.get, ("stdout", "stderr"))))
    return RowUpdate(name, index, row.get("label"), "it is new", cwd=row["cwd"], outputs=named)


def stale_subjobs(
    session: Session, record: JobRecord, states: tuple[str, ...], trusting: bool = False
) -> dict[int, str]:
    """Say, by position, why those of the subjobs in these states are out of date that are."""
    staleness, positions = Staleness(record, session.home, session.manager(record.manager).durable, trusting), {}
    for subjob in reports.subjobs(session.store, record):
        positions[subjob.number] = subjob.position
        staleness.add(subjob, subjob.fields() if stages.STATE_OF[subjob.stage] in states else None)
    reasons = _reasons(staleness, session, record)
    return {positions[number]: reason for number, reason in reasons.items()}


def _reasons(staleness: Staleness, session: Session, record: JobRecord) -> dict[int, str]:
    def present() -> Iterator[Subjob]:
        """Read the rows once the schedd has answered, so that a spooled one is `queued` only if it has not started."""
        reports.as_of(session, record)
        yield from reports.subjobs(session.store, record)
        yield from session.store.subjobs(record.uid, [NO_POSITION])  # What a dropped row has written stays.

    def earlier() -> Iterator[Subjob]:
        for job in earlier_jobs(session.store, record):
            yield from reports.subjobs(session.store, job)

    def set_aside() -> Iterator[str]:
        for job in earlier_jobs(session.store, record):
            for subjob in reports.subjobs(session.store, job):
                if subjob.attempt().began >= record.recheck_since:
                    yield from former_paths(stem_of(job, subjob.number), subjob.fields()["cwd"])

    staleness.note_set_aside(set_aside())
    return staleness.reasons(present(), earlier())


def _differing_fields(old: Row, new: Row) -> list[str]:
    fields = [name for name in _WORK_FIELDS if old.get(name) != new.get(name)]
    # The same request from another shell can have found its program in another place.
    return [] if fields and "asked" in old and old["asked"] == new.get("asked", row_hash(encode_row(new))) else fields


def _differing_keys(old: Mapping[str, Any] | None, new: Mapping[str, Any] | None) -> list[str]:
    old, new = old or {}, new or {}
    return sorted(key for key in {*old, *new} if old.get(key) != new.get(key))


def differences(store: Store, record: JobRecord, request: Request, manager_name: str) -> str:
    """Say how a request differs from a job's work."""
    found, differing = [], 0
    if manager_name != record.manager["name"]:
        found.append(f"its manager is {record.manager['name']}, not {manager_name}")
    if len(request.rows) != record.size:
        found.append(f"it has {record.size:,} subjob{'' if record.size == 1 else 's'}, not {len(request.rows):,}")
    for subjob, index in _pairs(store, record, request):
        if index is not None and _differing_fields(old := subjob.fields(), new := json.loads(request.rows[index])):
            differing += 1
            if differing <= 3:
                name = excerpt(repr(new["label"])) if "label" in new else index
                found.append(f"subjob {name} differs in {_in_words(old, new)}")
    if differing > 3:
        found.append(f"{differing - 3:,} more differ")
    return "; ".join(found) or "its subjobs have other labels or another order"


def _in_words(old: Row, new: Row) -> str:
    """Values that may be secret are not shown."""
    return " and ".join(_difference(name, old.get(name), new.get(name)) for name in _differing_fields(old, new))


def _difference(field: str, old: Any, new: Any) -> str:
    if field in ("env", "settings"):
        return f"{field} ({excerpt(', '.join(_differing_keys(old, new)))})"
    if field == "command" and len(old) == len(new):
        old, new = next((was, now) for was, now in zip(old, new, strict=True) if was != now)
    return f"{field} ({excerpt(repr(old))}, now {excerpt(repr(new))})"
