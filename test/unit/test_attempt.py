"""An attempt's transitions, and its encoding."""

import json
import pickle

import pytest

from pulsar_like.htcondor import Attempt, JobSpec, JobStatus
from pulsar_like.htcondor.core.attempt import INTERRUPTION, TRANSITIONS, cancelled
from pulsar_like.htcondor.ledger.encoding import decode, encode

EVENTS = {
    "intend": lambda a: a.intended(f"tag{len(a.tag) % 2 * '1'}", "schedd", "{}", "log", 1.0),
    "adopt": lambda a: a.adopted(7, 0, "{}", "log", 1.0),
    "record": lambda a: a.recorded(7, 0),
    "record late": lambda a: a.recorded(7, None) if a.status.final else a,
    "close": lambda a: a.closed(JobStatus("failed", "hold")),
    "close quietly": lambda a: a.closed(JobStatus("complete"), remove=False),
    "close interrupted": lambda a: a.closed(INTERRUPTION),
    "close interrupted quietly": lambda a: a.closed(INTERRUPTION, remove=False),
    "cancel the resend": lambda a: cancelled(a) if a.status.interrupted else a,
    "confirm removal": Attempt.removal_confirmed,
    "reopen": Attempt.reopened,
}


def test_the_table_is_exactly_what_can_happen_and_no_outcome_or_id_ever_changes():
    seen, frontier = set(), {Attempt("job")}
    for _ in range(5):
        following = set()
        for old in frontier:
            for event, apply in EVENTS.items():
                new = apply(old)
                if new is old:
                    continue
                following.add(new)
                seen.add(("close" if event.startswith("close") else event, old.phase, new.phase))
                if old.status.final:
                    assert old.status in (new.status, *new.earlier)
                if old.cluster is not None and event != "reopen":
                    assert (new.cluster, new.tag, new.schedd) == (old.cluster, old.tag, old.schedd)
        frontier = following
    assert seen == {(event, old, new) for event, row in TRANSITIONS.items() for old in row for new in row[old]}


@pytest.mark.parametrize("change", [lambda a: a._replace(holds=1), Attempt.reopened])
def test_fields_of_a_later_release_survive_a_rewrite(change):
    status = {"state": "failed", "colour": "red", "usage": {"cpu_seconds": 1, "joules": 5}}
    stored = {"job_id": "job", "revision": 3, "status": status, "priority": [1, {"a": None}]}
    attempt = decode(json.dumps(stored))
    assert (attempt.status.state, attempt.status.usage.cpu_seconds) == ("failed", 1)
    written = json.loads(encode(change(attempt)))
    first = written.get("earlier", [written["status"]])[0]
    assert (written["priority"], first["colour"], first["usage"]["joules"]) == (stored["priority"], "red", 5)


def test_a_spec_can_go_to_another_process():
    spec = JobSpec(["true"])
    assert pickle.loads(pickle.dumps(spec)) == spec and spec.env == {}
