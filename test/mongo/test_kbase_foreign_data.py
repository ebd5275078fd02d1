"""The resolver never overwrites what the service wrote, and concludes nothing about what it does not understand."""

# ruff: noqa: F811
import asyncio

import pymongo
import pytest
from support import pools
from support.clients import connected
from support.kbase import IDLE, OLD, answer, service  # noqa: F401

from pulsar_like.hosts.kbase import AsyncResolver, MayStillBeSubmitting, WillNeverHaveId
from pulsar_like.htcondor import ConfigurationError
from pulsar_like.htcondor.core.destination import ScheddRoute
from pulsar_like.htcondor.schedd.helper import HelperClient

#: No pool of the tests reaches this cluster id.
GONE = {"htcondor_details": {"cluster_id": [999_999]}, "state": "download_submitted"}


def everything(service):
    return list(service.db.jobs.find()), list(service.db.subjobs.find())


def set_fields(service, job_id, sub_id, **fields):
    service.db.subjobs.update_one({"id": job_id, "sub_id": sub_id}, {"$set": fields})


def test_the_services_own_stats_are_kept_and_ours_go_beside_them(service):
    own = [{"cpu_hours": 3.5}, {}, [None], "n/a", 0, {"missing": None, "version": 1}]
    job_id, resolver = service.save(len(own) + 1, age=OLD, **GONE), service.resolver()
    for sub_id, stats in enumerate([*own, None]):
        set_fields(service, job_id, sub_id, state="complete", stats=stats)
    assert [resolver.backfill_stats(), resolver.backfill_stats()] == [len(own) + 1, 0]
    *theirs, ours = service.subjobs(job_id)
    assert [subjob["stats"] for subjob in theirs] == own
    assert all(subjob["pulsar_like"]["stats"] == ours["stats"] for subjob in theirs) and ours["stats"]["missing"]


def test_the_services_own_messages_are_kept(service):
    lost, dead = service.save(age=OLD, error="theirs", admin_error="also theirs"), service.save(age=OLD, **GONE)
    set_fields(service, dead, 0, admin_error="a note", exit_code=5)
    resolver = service.resolver()
    assert answer(resolver, lost) is WillNeverHaveId and resolver.detect_dead_subjobs() == 2
    job, (subjob,) = service.job(lost), service.subjobs(dead)
    assert (job["state"], job["error"], job["admin_error"]) == ("error", "theirs", "also theirs")
    assert (subjob["state"], subjob["admin_error"], subjob["exit_code"]) == ("error", "a note", 5)
    assert "not found" in job["pulsar_like"]["gave_up"]["message"] and "no record" in subjob["pulsar_like"]["message"]


def test_unknown_states_and_odd_fields_are_skipped_with_one_warning_each(service, caplog):
    odd = [{"state": "COMPLETE"}, {"state": None}, {"_update_time": 5.0}, {"transition_times": {}}, {"pulsar_like": 1}]
    job_id = service.save(len(odd), age=OLD, **GONE)
    for sub_id, fields in enumerate(odd):
        set_fields(service, job_id, sub_id, **fields)
    archived = service.save(age=OLD, state="archived")
    service.save(age=OLD, **dict(GONE, state="DONE"))
    before, resolver = everything(service), service.resolver()
    for _ in range(2):
        assert (resolver.detect_dead_subjobs(), resolver.backfill_stats(), resolver.sweep()) == (0, 0, [])
    for words in ("'COMPLETE'", "None", "_update_time", "transition_times", "in pulsar_like", "'archived'", "'DONE'"):
        assert sum(words in message for message in caplog.messages) == 1, words
    assert answer(resolver, archived) is MayStillBeSubmitting
    assert everything(service) == before


def test_a_cluster_under_other_attributes_is_left_alone_but_a_reused_id_is_not(service, pool, caplog):
    queued, ended, renumbered, reused = (service.save(2, age=OLD) for _ in range(4))
    service.start(queued, IDLE, scripts=["true"] * 2, tag="OtherJobID")
    service.run("condor_rm", str(service.start(ended, IDLE, scripts=["true"] * 2, tag="OtherJobID")))
    pools.assert_empty(pool, f'OtherJobID =?= "{ended}"')
    cluster = service.start(renumbered, IDLE, "+CTSContainerNumber = undefined", scripts=["true"] * 2)
    for sub_id in (1, 0):
        service.db.subjobs.update_one({"id": renumbered, "sub_id": sub_id}, {"$inc": {"sub_id": 1}})
    set_fields(service, ended, 0, state="complete")
    before, resolver = everything(service)[1], service.resolver(give_up_after="1h")
    assert (resolver.detect_dead_subjobs(), resolver.backfill_stats()) == (0, 0)
    assert everything(service)[1] == before and len(pools.queue(pool, "JobStatus == 1")) == 4
    assert (caplog.text.count("check tag_attribute"), caplog.text.count("check container_attribute")) == (2, 1)

    service.db.jobs.update_one({"id": reused}, {"$set": dict(GONE, htcondor_details={"cluster_id": [cluster]})})
    assert resolver.detect_dead_subjobs() == 2
    assert [subjob["state"] for subjob in service.subjobs(reused)] == ["error"] * 2


def test_with_a_wrong_tag_attribute_nothing_is_given_up(service, pool, caplog):
    recorded, unrecorded = service.save(), service.save(age=OLD)
    cluster = service.start(recorded, IDLE, '+Other = "not an id"')
    service.condor_submit(unrecorded, IDLE)
    before = service.job(unrecorded), service.subjobs(unrecorded)
    for attribute in ("CTSJobNumber", "Other", "CTSJobNumber"):
        resolver = service.resolver(tag_attribute=attribute)
        with pytest.raises(ConfigurationError, match=f"{attribute}: check tag_attribute"):
            resolver.get_cluster_id(unrecorded)
        assert (resolver.detect_dead_subjobs(), resolver.backfill_stats()) == (0, 0)
        if attribute == "Other":  # History is as good a witness as the queue.
            service.run("condor_rm", str(cluster))
            pools.assert_empty(pool, f"ClusterId == {cluster}")
    assert (service.job(unrecorded), service.subjobs(unrecorded)) == before and "is left alone" in caplog.text
    assert answer(service.resolver(), service.save(age=OLD)) is WillNeverHaveId


@pytest.mark.parametrize("client", ["helper", pytest.param("tools", marks=pytest.mark.core)])
def test_the_owner_is_our_own_account_and_a_wrong_one_gives_nothing_up(service, pool, client):
    job_id, settings = service.save(age=OLD), {"htcondor_client": client}
    cluster = service.condor_submit(job_id, IDLE)
    [ad] = pools.queue(pool, "true", "Owner")
    with connected(ScheddRoute(client, str(pool.config_file))) as schedd:
        assert schedd.owner() == ad["Owner"]
    with pytest.raises(ConfigurationError, match=f"belongs to {ad['Owner']}: check owner"):
        service.resolver(settings=settings, owner="stranger").get_cluster_id(job_id)
    assert service.resolver(settings=settings).get_cluster_id(job_id) == cluster


def test_by_default_another_accounts_cluster_is_neither_adopted_nor_swept(service, pool, monkeypatch):
    unrecorded, canceled = service.save(), service.save()
    for job_id in (unrecorded, canceled):
        service.condor_submit(job_id, IDLE)
    service.move(canceled, "canceled")
    monkeypatch.setattr(HelperClient, "owner", lambda _: "stranger")  # The pool has only one account.
    resolver = service.resolver()
    assert (answer(resolver, unrecorded), resolver.sweep()) == (MayStillBeSubmitting, [])


def test_with_several_sites_and_none_named_the_resolver_refuses(service):
    async def start():
        async with pymongo.AsyncMongoClient(service.url) as client, AsyncResolver(client.get_default_database()):
            pass

    on_empty = service.resolver()
    ours = service.save(age=OLD)
    on_one_site = service.resolver()
    theirs = service.save(age=OLD, job_input={"cluster": "nersc"})
    before = everything(service)
    calls = [service.resolver, lambda: asyncio.run(start()), lambda: on_empty.get_cluster_id(theirs)]
    for call in (*calls, on_one_site.detect_dead_subjobs, on_one_site.backfill_stats):
        with pytest.raises(ConfigurationError, match="sites 'kbase', 'nersc'.*`site`"):
            call()
    assert everything(service) == before
    assert service.resolver(site="kbase").detect_dead_subjobs() == 1
    assert [service.job(job_id)["state"] for job_id in (ours, theirs)] == ["error", "created"]


def test_a_misspelt_pool_is_refused(service):
    with pytest.raises(ConfigurationError, match="htcondor_confg"):
        service.resolver(settings={"htcondor_confg": "/the/other/pool"})
