"""Compares the job ads that we make of a submit file with those that condor_submit makes of it, in a real schedd."""

import json
import re

from pulsar_like import Client
from pulsar_like.inputs import from_submit_file

#: These differ between any two submits.
_OF_THE_SUBMIT = {
    "ClusterId",
    "ProcId",
    "GlobalJobId",
    "QDate",
    "EnteredCurrentStatus",
    "ServerTime",
    "JobSubmitMethod",
}
_OF_THE_SUBMIT |= {"JobSubmitFile", "TotalSubmitProcs", "AutoClusterId", "AutoClusterAttrs"}
#: The bindings and the tool come from different builds.
_OF_THE_SUBMIT |= {"SubmitVersion", "CondorVersion", "CondorPlatform"}
#: We set these: the tags, the second log and the job's name.
_OURS = re.compile(r"PulsarLike\w+|SubmitEvent(User)?Notes|DAGManNodesLog|JobBatchName|FlockTo|PeriodicRemoveReason")


#: The schedd's cluster ids are to look like no other number in an ad.
CONFIG = ("SCHEDD_CLUSTER_INITIAL_VALUE = 7654321",)
_WITHOUT_US = {"MaxHosts": 1, "PeriodicHold": False, "PeriodicRemove": False, "PeriodicHoldReason": "undefined"}


def _ads(pool):
    """Take the jobs out of the queue, and return their ads by id, each with a word in place of its cluster's id."""
    ads = [ad for ad in json.loads(pool.run("condor_q", "-json") or "[]") if ad["JobStatus"] != 3]
    if ads:
        pool.run("condor_rm", *{str(ad["ClusterId"]) for ad in ads})
    ids = [(ad.pop("ClusterId"), ad["ProcId"]) for ad in ads]
    return {key: json.loads(json.dumps(ad).replace(str(key[0]), "0")) for key, ad in zip(ids, ads, strict=True)}


def _once_open(value):
    """Return an expression as it is once the start barrier is open, without spaces and brackets."""
    text = re.sub(r"[\s()]", "", str(value).removeprefix("/Expr(").removesuffix(")/")).lower()
    text = re.sub(r'my.pulsarlikebarrier(is|=\?=)"open"&&', "", text)
    return re.sub(r'^ifthenelsepulsarlikebarrier.*?(>\d+|recorded"|unparserequirements,0),', "", text, count=1)


def differences(pool, path, *assignments, **settings):
    """Return the number of our clusters, and each attribute that differs with its proc and both values."""
    pool.run("condor_submit", path, *assignments)
    theirs = [ad for _, ad in sorted(_ads(pool).items())]
    with Client({"manager": {"htcondor_config": str(pool.config_file), **settings}}) as client:
        report = client.submit(from_submit_file(path, dict(a.split("=", 1) for a in assignments))).wait_submitted()
    by_id, found = _ads(pool), []
    assert report.counts == {"queued": len(theirs)}, report
    for result, their in zip(report.subjobs, theirs, strict=True):
        our = by_id[tuple(map(int, result.external_id.split(".")))]
        spelling = {name.lower(): name for name in our}
        their = {spelling.get(name.lower(), name): value for name, value in their.items()}
        for name in (our.keys() | their.keys()) - _OF_THE_SUBMIT:
            pair = our.get(name), their.get(name)
            if _OURS.fullmatch(name) or (name == "UserLog" and name not in their) or pair[0] == pair[1]:
                continue
            is_wrapped = "PulsarLikeBarrier" in str(pair[0])
            if not is_wrapped or _once_open(pair[0]) != _once_open(their.get(name, _WITHOUT_US.get(name))):
                found.append((result.index, name, *pair))
    return len({cluster for cluster, _ in by_id}), found
