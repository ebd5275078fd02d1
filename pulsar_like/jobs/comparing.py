"""Compares a job with the work that is asked for now, and with its files. It starts and cancels nothing."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..htcondor import CANCELLED, COMPLETE, FAILED, RUNNING, JobSpec
from ..htcondor.core.settings import canonical_key
from ..htcondor.core.values import excerpt
from ..stores import JobRecord, Store, Subjob, indexed_label, stages
from . import reports
from .changes import Change
from .describing import settings_of
from .results import Changes, RowUpdate
from .session import Session
from .specs import Request, Row, encode_row, row_hash
from .staleness import Staleness

_WORK_FIELDS = [name for name in JobSpec._fields if name != "label"]
#: These settings say what a subjob needs, and not what it does.
_REQUESTS = {f"request_{name}" for name in ("cpus", "memory", "walltime", "disk", "gpus")} | {"retry_request_memory"}


class Comparison(NamedTuple):
    changes: list[Change]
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
    store, staleness = session.store, Staleness(session.home, session.manager(record.manager).durable)
    changes: dict[int, Change] = {}
    rows, counts, matched = list[RowUpdate](), Counter[str](), bytearray(len(request.rows))
    #: The old position and the new index of each subjob that is kept unless it is stale, by its number.
    kept: dict[int, tuple[int, int]] = {}
    for subjob, index in _pairs(store, record, request):
        old, number = subjob.fields(), subjob.number
        if index is None:
            changes[number] = Change(number)
            rows.append(to_run(record, subjob, old, "it is no longer asked for")._replace(dropped=True))
            staleness.add(subjob, None)
            continue
        matched[index], text = 1, request.rows[index]
        state = FAILED if subjob.stage == stages.UNTOUCHED and record.interrupted else stages.STATE_OF[subjob.stage]
        new, kind, reason = _updated(old, old if text == subjob.spec else json.loads(text), state)
        if reason or new != old or index != subjob.position:
            changes[number] = Change(number, index, indexed_label(new.get("label")), encode_row(new), bool(reason))
        if reason:
            rows.append(to_run(record, subjob, new, reason)._replace(index=index))
            counts[kind] += 1
        else:
            kept[number] = subjob.position, index
        # A job that is to be checked again has its files looked at then, when the jobs before it have ended.
        staleness.add(subjob, None if reason or state == CANCELLED or record.recheck else old)
    stale = staleness.reasons(lambda: _present_subjobs(session, record))
    for subjob in reports.subjobs(store, record, [kept[number][0] for number in stale]):
        _, index = kept.pop(subjob.number)
        row = json.loads(changes[subjob.number].spec) if subjob.number in changes else subjob.fields()
        changes[subjob.number] = run_again(subjob, row)._replace(position=index)
        rows.append(to_run(record, subjob, row, stale[subjob.number])._replace(index=index))
        counts["changed"] += 1
    number = record.numbers_used or record.size
    for index in (index for index, is_matched in enumerate(matched) if not is_matched):
        row = json.loads(request.rows[index])
        changes[number] = Change(number, index, indexed_label(row.get("label")), request.rows[index], runs=True)
        rows.append(new_row(record.name, index, row))
        counts["new"], number = counts["new"] + 1, number + 1
    totals = Changes(**counts, removed=record.size - sum(matched), kept=len(kept))
    return Comparison(list(changes.values()), totals, sorted(rows, key=lambda row: (row.dropped, row.index)), number)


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


def run_again(subjob: Subjob, row: Row) -> Change:
    label = indexed_label(row.get("label"))
    return Change(subjob.number, subjob.position, label, encode_row(_for_new_attempt(row)), runs=True)


def to_run(record: JobRecord, subjob: Subjob, row: Row, reason: str) -> RowUpdate:
    return new_row(record.name, subjob.position, row)._replace(reason=reason, cancelled=subjob.stage in stages.LIVE)


def new_row(name: str, index: int, row: Row) -> RowUpdate:
    named = (*row.get("outputs", ()), *filter(None, map(row.get, ("stdout", "stderr"))))
    return RowUpdate(name, index, row.get("label"), "it is new", cwd=row["cwd"], outputs=named)


def stale_subjobs(
    session: Session, record: JobRecord, states: tuple[str, ...], trusting: bool = False
) -> dict[int, str]:
    """Say, by position, why those of the subjobs in these states are out of date that are."""
    staleness, positions = Staleness(session.home, session.manager(record.manager).durable), {}
    for subjob in reports.subjobs(session.store, record):
        positions[subjob.number] = subjob.position
        staleness.add(subjob, subjob.fields() if stages.STATE_OF[subjob.stage] in states else None)
    reasons = staleness.reasons(lambda: _present_subjobs(session, record), trusting)
    return {positions[number]: reason for number, reason in reasons.items()}


def _present_subjobs(session: Session, record: JobRecord) -> Iterator[Subjob]:
    """Read the rows once the schedd has answered, so that a spooled one is `queued` only if it has not started."""
    reports.as_of(session, record)
    return reports.subjobs(session.store, record)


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
