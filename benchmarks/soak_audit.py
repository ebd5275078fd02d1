"""Compares what the soak's store has recorded with the history of each schedd, and with what the callbacks got."""

import contextlib
from collections import Counter
from pathlib import Path
from typing import Any

from support import pools

from pulsar_like import Result
from pulsar_like.htcondor import Attempt
from pulsar_like.sandbox import Sandbox
from pulsar_like.stores import open_store

from . import soak_worker

Ad = dict[str, Any]
#: The ads of all procs, by the schedd's name and the proc's id. Different schedds give out the same ids.
History = dict[tuple[str | None, str | None], Ad]

_ATTRIBUTES = ("PulsarLikeJob", "PulsarLikeBarrier", "GlobalJobId", "NumJobStarts")
_ATTRIBUTES += ("ExitBySignal", "ExitCode", "LastHoldReasonCode")


def _history(sandboxes: list[Sandbox]) -> History:
    ads = [ad for sandbox in sandboxes for ad in pools.history(sandbox, "true", *_ATTRIBUTES)]
    return {(ad["GlobalJobId"].partition("#")[0], f"{ad['ClusterId']}.{ad['ProcId']}"): ad for ad in ads}


def _attempts(url: str, results: list[Result]) -> list[Attempt]:
    with contextlib.closing(open_store(url)) as store:
        uids = {record.name: record.uid for record in store.jobs()}
        return [store.subjobs(uids[result.job], [result.index])[0].attempt() for result in results]


def _outcome(ad: Ad) -> str:
    """Return how HTCondor says that a proc ended."""
    if ad["JobStatus"] == 4:
        return "killed" if ad["ExitBySignal"] else "exit_code" if ad["ExitCode"] else "complete"
    return {3: "walltime", 13: "files"}.get(ad.get("LastHoldReasonCode"), "cancelled")


def _describe(history: History) -> None:
    print(f"Procs by schedd: {dict(Counter(schedd for schedd, _ in history))}")
    print(f"HTCondor itself started {sum(ad.get('NumJobStarts', 0) > 1 for ad in history.values())} procs again.")


def audit(sandboxes: list[Sandbox], url: str, results: list[Result]) -> list[str]:
    """Return a line for each thing that is wrong."""
    history, delivered = _history(sandboxes), set(Path("delivered").read_text().splitlines())
    _describe(history)
    wrong = []
    for result, attempt in zip(results, _attempts(url, results), strict=True):
        ours, meant = result.failure or result.state, soak_worker.kinds_of(result.job)[result.index]
        ad = history.pop((attempt.schedd, result.external_id), None)
        theirs = _outcome(ad) if ad else "nothing" if result.external_id else "submit"
        if not ours == theirs == meant:
            wrong.append(f"Meant to end as {meant}, and {attempt.schedd} says {theirs}: {result}")
        if ad and ad["PulsarLikeJob"] != attempt.job_id:
            wrong.append(f"Recorded with the proc of {ad['PulsarLikeJob']}: {result}")
        line = soak_worker.line_for(result)
        if line not in delivered:
            wrong.append(f"Never delivered: {result}")
        # A subjob whose submitter was killed can fail as interrupted, and is then sent again as its next attempt.
        if not all(earlier.interrupted for earlier in result.earlier):
            wrong.append(f"Sent again after an outcome: {result}")
    # The procs that are left lost a race or were given up. None may have got past its start barrier.
    wrong += [
        f"Ran unrecorded, or twice: {ad}"
        for ad in history.values()
        if ad["JobStatus"] != 3 or ad.get("NumJobStarts") or ad["PulsarLikeBarrier"] == "open"
    ]
    print(f"{len(history)} surplus procs were removed from behind their start barrier.")
    return wrong
