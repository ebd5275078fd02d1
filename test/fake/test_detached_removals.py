"""A removal that has moved out of its job's directory still keeps the job's next run from starting beside it."""

import shutil

import pytest

from pulsar_like.htcondor import Destination, Engine, FileLedger, JobSpec, MemoryLedger, StoreError

JOBS = {"job": JobSpec(["/bin/true"])}


@pytest.fixture
def new_engine(tmp_path):
    options = {"log_directory": str(tmp_path), "removal_directory": str(tmp_path / "removals")}
    return lambda: Engine(MemoryLedger(), Destination({"outage_grace": 0}), **options)


@pytest.fixture
def ledger(schedd, new_engine, tmp_path):
    """The journal of a removal that an engine has left undone, because the schedd was down."""
    first = new_engine()
    first.launch(JOBS)
    schedd.down = True
    first.kill(JOBS)
    first.detach_removals(JOBS)
    first.shutdown(0)
    schedd.down = False
    [journal] = tmp_path.glob("removals/*/ledger")
    return journal


def test_nothing_is_launched_while_a_detached_removal_cannot_be_read(schedd, new_engine, ledger, tmp_path):
    [earlier] = schedd.queue
    (tmp_path / "removals" / "stray file").touch()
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
    assert not ledger.parent.exists()


@pytest.mark.parametrize("kept", [0, 30, 80], ids=["emptied", "cut in its id", "cut after its id"])
def test_nothing_is_launched_until_a_damaged_removal_has_been_dealt_with(schedd, new_engine, ledger, kept):
    [earlier], file = schedd.queue, ledger / "1.jsonl"
    file.write_bytes(file.read_bytes()[:kept])

    second = new_engine()
    with pytest.raises(StoreError, match="is damaged.*condor_rm") as refusal:
        second.launch(JOBS)
    assert f"delete {ledger.parent}." in str(refusal.value) and schedd.queue == [earlier]

    earlier.remove()
    shutil.rmtree(ledger.parent)
    assert second.launch(JOBS)["job"].state == "queued"


def test_a_removal_that_another_process_confirms_meanwhile_holds_nothing_up(schedd, new_engine, ledger, monkeypatch):
    read = FileLedger.read

    def read_after_the_other(journal, job_ids):
        monkeypatch.setattr(FileLedger, "read", read)
        schedd.job("job").remove()
        owing = read(journal, job_ids)["job"]
        assert journal.write([(owing, owing.removal_confirmed()._replace(revision=owing.revision + 1))])
        return read(journal, job_ids)

    monkeypatch.setattr(FileLedger, "read", read_after_the_other)
    assert new_engine().launch_later(JOBS)["job"].state == "queued"
