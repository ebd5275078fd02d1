"""Several real schedds behind one manager."""

import pytest
from support import pools, several, wait_for
from support.driving import manager_of, outcomes, shell

from pulsar_like.htcondor.engine import placement


@pytest.fixture(scope="module")
def three(htcondor_pool):
    with several.three_schedds(*pools.NO_STARTD) as sandboxes:
        yield sandboxes


def test_each_subjob_runs_once_while_schedds_are_killed_paused_and_restarted(htcondor_pool, tmp_path):
    _, placed, _ = several.trial(tmp_path, 60)
    assert len(placed) > 1


@pytest.mark.parametrize("kind", ["queued_htcondor", "queued_condor"])
def test_batches_go_where_there_is_room_and_a_schedd_off_the_list_is_drained(three, pool, tmp_path, kind, monkeypatch):
    monkeypatch.setattr(placement, "STRAGGLER_SECONDS", 4)  # However busy this machine is, a sound schedd is heard.

    def launch(manager, name, count):
        return manager.launch({f"{name}{n}": shell("true", tmp_path) for n in range(count)})

    def queued():
        return [len(pools.queue(sandbox)) for sandbox in three]

    with manager_of(kind, tmp_path, **several.settings_for(three[:1])) as manager:
        first = launch(manager, "first", 5)
    with manager_of(kind, tmp_path, **several.settings_for(three, htcondor_timeout=30)) as manager:
        with pools.paused(three[1].pid("schedd")):
            second = launch(manager, "second", 3)
        assert queued() == [5, 0, 3]
        later = []
        wait_for(lambda: later.extend(launch(manager, f"later{len(later)}-", 1)) or queued()[1])
    with manager_of(kind, tmp_path, **several.settings_for(three[1:2])) as manager:
        assert set(outcomes(manager.status([*first, *second])).values()) == {"queued"}
        manager.kill([*first, *second, *later]), manager.drain()
    assert queued() == [0, 0, 0]
