"""Two processes follow one job, and neither records something older than what the other has recorded."""

import pytest

from pulsar_like.htcondor import Destination, Engine, JobSpec, MemoryLedger


class Ledger(MemoryLedger):
    """Notes each state that is recorded, and can let something happen just before the next write."""

    def __init__(self):
        super().__init__()
        self.states, self.before_write = [], []

    def write(self, changes):
        while self.before_write:
            self.before_write.pop()()
        made = super().write(changes)
        self.states += [new.status.state for _, new in changes if made and [new.status.state] != self.states[-1:]]
        return made


def follow(schedd, tmp_path, spool, **settings):
    """Return a ledger, two engines on it, and a job that both have seen running."""
    ledger = Ledger()
    destination = Destination({"spool": spool, "max_held_count": 2, "skip_filechecks": True, **settings})
    first, second = (Engine(ledger, destination, log_directory=str(tmp_path)) for _ in range(2))
    first.launch({"a": JobSpec(["/bin/true"], str(tmp_path))})
    schedd.job("a").start()
    assert state(schedd, first) == state(schedd, second) == "running"
    ledger.states.clear()
    return ledger, first, second, schedd.job("a")


def state(schedd, engine):
    schedd.timer.sleep(6)
    return engine.status(["a"])["a"].state


def test_an_ad_that_was_kept_does_not_undo_a_later_hold(schedd, tmp_path):
    ledger, first, second, job = follow(schedd, tmp_path, spool=True)
    job.hold(26, 0, "By the site")
    job.ad["numholds"] = 6  # HTCondor's own count can be too high.
    assert [state(schedd, engine) for engine in (first, second, first, second)] == ["held"] * 4
    assert ledger.states == ["held"] and ledger.read(["a"])["a"].holds == 1


def test_an_answer_that_was_overtaken_on_its_way_is_not_recorded(schedd, tmp_path, monkeypatch):
    ledger, first, second, job = follow(schedd, tmp_path, spool=True)
    job.evict()

    def slow_query(*arguments):
        monkeypatch.undo()
        ads = schedd.query(*arguments)
        job.hold(26, 0, "By the site")
        assert state(schedd, second) == "held"
        return ads

    monkeypatch.setattr(schedd, "query", slow_query)
    assert state(schedd, first) == "held" and ledger.states == ["held"]
    job.release()
    assert state(schedd, first) == "queued"


@pytest.mark.parametrize("spool", [False, True])
def test_a_decision_that_loses_its_write_is_not_repeated_on_the_old_evidence(schedd, tmp_path, spool):
    ledger, first, second, job = follow(schedd, tmp_path, spool)
    job.evict()
    ledger.before_write.append(lambda: (job.hold(26, 0, "By the site"), state(schedd, second)))
    assert state(schedd, first) == "held" and ledger.states == ["held"]


def test_an_answer_does_not_undo_an_event_that_was_logged_while_it_was_on_its_way(schedd, tmp_path, monkeypatch):
    ledger, first, _, job = follow(schedd, tmp_path, spool=False)
    schedd.timer.sleep(200)

    def slow_query(*arguments):
        monkeypatch.undo()
        ads = schedd.query(*arguments)
        job.evict()
        return ads

    monkeypatch.setattr(schedd, "query", slow_query)
    assert state(schedd, first) == "queued" and ledger.states == ["queued"]


def test_output_is_not_fetched_again_once_another_monitor_has_reported_it(schedd, tmp_path, monkeypatch):
    _, first, second, job = follow(schedd, tmp_path, spool=True, hold_grace=600)
    job.hold(12, 0, "An output file is missing")
    fetches = []
    monkeypatch.setattr(schedd, "retrieve", fetches.append)
    assert state(schedd, second) == "held" and len(fetches) == 1
    assert state(schedd, first) == "held" and len(fetches) == 1
