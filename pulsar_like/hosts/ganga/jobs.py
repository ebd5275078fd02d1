"""Puts our statuses on Ganga's job objects, by the transitions that Ganga allows."""

import gzip
import shutil
from collections.abc import Container
from pathlib import Path
from typing import Any

from GangaCore.Core.FileWorkspace import gettop
from GangaCore.Utility.logging import getLogger

from ...htcondor import CANCELLED, COMPLETE, FAILED, HELD, LOST, QUEUED, RUNNING, JobStatus

log = getLogger("GangaCore.HTCondor")
#: Ganga has no status for a hold. In any other state of ours a job keeps the status that it has.
STATUSES = {
    QUEUED: "submitted",
    HELD: "submitted",
    RUNNING: "running",
    COMPLETE: "completed",
    FAILED: "failed",
    CANCELLED: "killed",
}
LIVE = ("submitted", "running")
UNSENT = ("new", "submitting")


def ledger_directory(master_id: object) -> Path:
    """Return the directory of a master's ledger and event logs. It is in the workspace, and is removed with the job."""
    return Path(gettop(), str(master_id), "pulsar_like").expanduser().absolute()


def statuses_of(owner: Any) -> dict[str, str]:
    """Return Ganga's status of each subjob without loading it, or the job's own if it is not split."""
    subjobs, fqid = owner.subjobs, owner.fqid
    found = subjobs.getAllSJStatus() if hasattr(subjobs, "getAllSJStatus") else [job.status for job in subjobs]
    return {f"{fqid}.{index}": status for index, status in enumerate(found)} or {fqid: owner.status}


def subjobs_in(owner: Any, wanted: Container[str]) -> dict[str, Any]:
    subjobs = owner.subjobs or [owner]
    return {key: subjobs[index] for index, (key, now) in enumerate(statuses_of(owner).items()) if now in wanted}


def set_status(job: Any, status: str) -> None:
    """Change a job's status. Its master is not updated, since each such update looks at every subjob."""
    now = job.status
    if now == "new" and status != "submitting":
        job.updateStatus(now := "submitting", update_master=False)
    if now == "submitting" and status not in (now, "submitted", "failed"):
        job.updateStatus(now := "submitted", update_master=False)
    if now != status:
        job.updateStatus(status, update_master=False)


def fill_backend(job: Any, status: JobStatus) -> None:
    backend = job.backend
    for name, value in (
        ("id", backend.id if status.state == LOST else status.external_id or ""),
        ("status", status.state),
        ("failure", status.failure or ""),
        ("exitcode", status.exit_code),
        ("reason", status.message),
        ("actualCE", status.usage.host or ""),
    ):
        if getattr(backend, name) != value:  # Each assignment makes Ganga rewrite a file at its next flush.
            setattr(backend, name, value)


def apply_status(job: Any, status: JobStatus) -> None:
    fill_backend(job, status)
    if status.state == COMPLETE:
        _compress_outputs(job)
    set_status(job, STATUSES.get(status.state, job.status))
    if job.status == "failed":
        if status.state == COMPLETE:
            job.backend.reason = "The program exited with 0, but an output file is missing or a post-processor objects."
        log.warning("Job %s failed: %s", job.fqid, repr(job.backend.reason)[1:-1])


def _compress_outputs(job: Any) -> None:
    for wanted in (file for file in job.outputfiles if file.compressed):
        for path in Path(job.outputdir).glob(wanted.namePattern):
            if path.is_file() and path.suffix != ".gz":
                with path.open("rb") as plain, gzip.open(f"{path}.gz", "wb") as packed:
                    shutil.copyfileobj(plain, packed)
                path.unlink()


def roll_up(master: Any) -> None:
    if master.subjobs and (found := set(statuses_of(master).values())).isdisjoint(UNSENT):
        if master.status in UNSENT or (master.status not in LIVE and not found.isdisjoint(LIVE)):
            set_status(master, "submitted")
        if not all(status.endswith("_frozen") for status in found):
            master.updateMasterJobStatus()


def flush(job: Any) -> None:
    """Save the job and its subjobs now. Ganga would wait for up to 30 seconds."""
    job._getRegistry()._flush([job.master or job])
