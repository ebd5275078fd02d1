"""Dry runs, other names in the database, and several schedds."""

import json
import logging
from pathlib import Path

import bson
import pytest
from bson import json_util
from support import pools, several, wait_for
from support.kbase import IDLE, OLD, answer, service  # noqa: F401

from pulsar_like import ConfigurationError, JobSpec
from pulsar_like.hosts.kbase import Schema, WillNeverHaveId
from pulsar_like.htcondor.engine import placement
from pulsar_like.sandbox import Sandbox

# ruff: noqa: F811

FIELDS = {"id": "task", "state": "status", "htcondor_details": "condor", "cluster_id": "ids", "stats": "usage"}
FIELDS.update(transition_times="steps", time="at", sub_id="n", admin_error="why")
STATES = {"created": "NEW", "download_submitted": "QUEUED", "error": "FAILED", "complete": ["DONE", "ARCHIVED"]}
IDLE_SPEC = JobSpec(["/bin/true"], settings={"requirements": "false"})


def leave_work(service, pool):
    """A job without its id, a lost one, one with a held proc, a finished subjob, and a duplicate cluster."""
    unrecorded, _, held = service.save(job_id="unrecorded"), service.save(2, OLD, "lost"), service.save(2, 0, "held")
    service.condor_submit(unrecorded, IDLE)
    service.start(held, IDLE, "periodic_hold = ProcId == 0", scripts=["true"] * 2)
    service.condor_submit(held, IDLE)
    service.move(service.save(1, OLD, "gone", htcondor_details={"cluster_id": [99999]}), "complete", 0)
    wait_for(lambda: pools.queue(pool, "JobStatus == 5"))


def test_a_dry_run_changes_nothing_and_reports_what_the_real_pass_does(service, pool, caplog):
    def snapshot():
        documents = [bson.encode(one) for name in ("jobs", "subjobs") for one in service.db[name].find()]
        ads = json.loads(pool.run("condor_q", "-json"))
        return documents, [{key: value for key, value in ad.items() if not _is_the_schedds_own(key)} for ad in ads]

    def logged(call):
        caplog.clear()
        return call(), sorted(one.message for one in caplog.records if one.name == "pulsar_like.hosts.kbase")

    leave_work(service, pool)
    caplog.set_level(logging.INFO)
    rolled_up = []
    dry, real = (service.resolver(dry_run=flag, roll_up=rolled_up.append) for flag in (True, False))
    for name in ("detect_dead_subjobs", "sweep", "backfill_stats"):
        if name == "backfill_stats":
            pools.assert_empty(pool, "JobStatus == 3")
        before = snapshot(), list(rolled_up)
        foreseen, lines = logged(getattr(dry, name))
        assert (snapshot(), rolled_up) == before
        done, real_lines = logged(getattr(real, name))
        assert foreseen and (foreseen, lines) == (done, [f"Dry run: {line}" for line in real_lines])
        pools.assert_empty(pool, "JobStatus == 3")
        assert snapshot() != before[0]
    with pytest.raises(ConfigurationError, match="dry run"):
        dry.submit(service.save(), [IDLE_SPEC])


def _is_the_schedds_own(attribute):
    """The time of the answer, and what each negotiation notes in an idle job's ad."""
    return attribute == "ServerTime" or attribute.startswith(("LastRejMatch", "AutoCluster"))


def renamed(value):
    if isinstance(value, list):
        return list(map(renamed, value))
    if not isinstance(value, dict):
        return value
    ours = {FIELDS.get(key, key): renamed(item) for key, item in value.items()}
    if "status" in ours:
        name = STATES[ours["status"]]
        ours["status"] = name if isinstance(name, str) else name[-1]
    return ours


def test_a_service_with_its_own_names_gets_the_same_treatment(service, pool):
    leave_work(service, pool)
    for ours, theirs in (("jobs", "tasks"), ("subjobs", "parts")):
        service.db[theirs].insert_many(map(renamed, service.db[ours].find()))
    foreign = {**service.db.parts.find_one({"task": "lost"}), "_id": "foreign", "n": 7, "status": "created"}
    service.db.parts.insert_one(foreign)
    resolver = service.resolver(schema=Schema("tasks", "parts", FIELDS, STATES))
    assert resolver.detect_dead_subjobs() == 3 and resolver.backfill_stats() >= 3

    found, lost = (service.db.tasks.find_one({"task": name}) for name in ("unrecorded", "lost"))
    assert [step["status"] for step in found["steps"]] == ["NEW", "QUEUED"] and "at" in found["steps"][1]
    assert resolver.get_cluster_id(found) == found["condor"]["ids"][0] and answer(resolver, lost) is WillNeverHaveId
    part = service.db.parts.find_one({"task": "lost", "n": 0})
    assert (lost["status"], part["status"], part["usage"]["missing"]) == ("FAILED", "FAILED", True) and part["why"]
    assert service.db.parts.find_one({"task": "gone"})["usage"]["missing"]
    assert not FIELDS.keys() & {*found, *lost, *part} and service.db.parts.find_one({"_id": "foreign"}) == foreign
    assert service.job("unrecorded")["state"] == "created"


@pytest.mark.parametrize(
    "names, words",
    [
        ({"fields": {"staet": "x"}}, "no field 'staet'"),
        ({"fields": {"id": "state"}}, "two fields"),
        ({"fields": {"id": "_id"}}, "reserved"),
        ({"states": {"error": []}}, "not empty"),
        ({"states": {"error": "X", "complete": ["X"]}}, "two states"),
    ],
)
def test_a_schema_that_cannot_work_is_refused(names, words):
    with pytest.raises(ConfigurationError, match=words):
        Schema(**names)


def test_each_job_is_followed_on_its_own_schedd(service, pool, caplog, monkeypatch):
    with Sandbox(config=[*pools.NO_STARTD, "SCHEDD_NAME = other@localhost"]) as other:
        both = service.resolver(settings=several.settings_for([pool, other]))
        jobs = [service.save(1, OLD) for _ in range(2)]
        with monkeypatch.context() as patch:
            patch.setattr(placement, "STRAGGLER_SECONDS", 60)  # However busy this machine is, both schedds are heard.
            for job_id in jobs:
                both.submit(job_id, [IDLE_SPEC])
        assert len(pools.queue(pool)) == len(pools.queue(other)) == 1
        [there] = [job_id for job_id in jobs if service.job(job_id)["pulsar_like"]["schedd"] == "other@localhost"]
        service.db.subjobs.update_many(
            {}, {"$set": {"_update_time": service.job(there)["transition_times"][0]["time"]}}
        )

        with pools.paused(other.pid("schedd")):
            fresh = service.resolver(settings=several.settings_for([other, pool], htcondor_timeout=900))
            third = service.save()
            fresh.submit(third, [IDLE_SPEC])
        service.move(third, "canceled"), fresh.sweep()

        service.resolver().detect_dead_subjobs()
        assert service.subjobs(there)[0]["state"] == "download_submitted"
        assert f"{there!r} are left alone" in caplog.text and "other@localhost" in caplog.text
        other.run("condor_rm", "-all")
        assert wait_for(both.detect_dead_subjobs) == 1
        assert service.subjobs(there)[0]["pulsar_like"]["failure"] == "removed"
        wait_for(lambda: len(pools.queue(pool)) == 1)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_stored_fields_of_each_version(service, version):
    sample = json_util.loads((Path(__file__).parents[1] / f"formats/resolver-{version}.json").read_text())
    for name, documents in sample.items():
        service.db[name].insert_many(documents)
    before, rolled_up = list(service.db.subjobs.find({"id": "lost"})), []
    resolver = service.resolver(roll_up=rolled_up.append, settings={"missing_log_grace": "1000w"})
    assert (answer(resolver, "lost"), answer(resolver, "found")) == (WillNeverHaveId, 1)
    assert (resolver.detect_dead_subjobs(), resolver.backfill_stats(), rolled_up) == (0, 0, ["found"])
    assert list(service.db.subjobs.find({"id": "lost"})) == before and before[0]["stats"]["missing"]
