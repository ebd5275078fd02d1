"""A removal that has moved out of its job's directory still keeps the job's next run from starting beside it."""

import pytest

from pulsar_like.htcondor import Destination, Engine, JobSpec, MemoryLedger, StoreError

JOBS = {"job": JobSpec(["/bin/true"])}


def test_nothing_is_launched_while_a_detached_removal_cannot_be_read(schedd, tmp_path):
    removals = tmp_path / "removals"

    def new_engine():
        options = {"log_directory": str(tmp_path), "removal_directory": str(removals)}
        return Engine(MemoryLedger(), Destination({"outage_grace": 0}), **options)

    first = new_engine()
    first.launch(JOBS)
    schedd.down = True
    first.kill(JOBS)
    first.detach_removals(JOBS)
    first.shutdown(0)
    schedd.down = False
    [earlier], [ledger] = schedd.queue, removals.glob("*/ledger")
    (removals / "stray file").touch()
    ledger.rename(tmp_path / "aside")
    ledger.symlink_to(ledger)

    second = new_engine()
    with pytest.raises(StoreError, match="symbolic links"):
        second.launch(JOBS)
    assert schedd.queue == [earlier]

    ledger.unlink()
    (tmp_path / "aside").rename(ledger)
    assert second.launch(JOBS)["job"].state == "queued"
    assert len(schedd.queue) == 1 and earlier not in schedd.queue
