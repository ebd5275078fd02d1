"""The twelve scenarios in an unmodified Snakemake."""

import pytest
from hosts.scenarios import FULL_OUTPUT, SCENARIOS, Trial
from hosts.snakemake_runs import run_table


@pytest.fixture(scope="module")
def table(htcondor_pool, tmp_path_factory):
    directory = tmp_path_factory.mktemp("table")
    trials = {scenario.name: Trial(scenario, htcondor_pool, directory) for scenario in SCENARIOS}
    return trials, run_table(directory, list(trials.values()))


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_scenario(table, scenario):
    trial, told = (by_name[scenario.name] for by_name in table)
    assert told and told.ok == (scenario.state == "complete"), told
    if told.ok:
        assert told.output == FULL_OUTPUT
    assert all(word in told.message for word in scenario.words), told
    assert scenario.exit_code in (None, told.exit_code)
    trial.assert_clean()
