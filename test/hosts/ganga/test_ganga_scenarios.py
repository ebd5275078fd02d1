"""The table of scenarios, in a real Ganga on a real pool."""

import pytest
from hosts.ganga.trials import STATUSES, all_trials
from hosts.scenarios import FULL_OUTPUT, SCENARIOS


@pytest.fixture(scope="module")
def trials(htcondor_pool, tmp_path_factory):
    with all_trials(htcondor_pool, tmp_path_factory.mktemp("trials")) as running:
        yield running


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_scenario(trials, scenario):
    trial, future = trials[scenario.name]
    job = future.result()
    assert (job["status"], job["state"]) == (STATUSES[scenario.state], scenario.state), job
    assert (job["failure"] or None, job["exitcode"]) == (scenario.failure, scenario.exit_code), job
    assert all(word in job["reason"] for word in scenario.words), job
    assert (job["stdout"] == FULL_OUTPUT) == (scenario.state == "complete"), job
    trial.assert_clean()
