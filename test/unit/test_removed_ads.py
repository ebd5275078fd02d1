"""History's record of a job that was removed while on hold, as HTCondor 25.14.1 writes it."""

import pytest

from pulsar_like.htcondor import EventLogSummary
from pulsar_like.htcondor.core.policy import parse_terms
from pulsar_like.htcondor.policy.outcomes import status_of
from pulsar_like.htcondor.schedd.lookup import never_released

REMOVED = {"ClusterId": 1, "ProcId": 0, "JobStatus": 3, "LastJobStatus": 5}


# A schedd that is killed just after a removal writes the record again, with the hold that the cluster was born with.
@pytest.mark.parametrize("shown", [None, 15, 16])
def test_the_last_hold_counts_whatever_the_cluster_shows(shown):
    ran = {**REMOVED, "HoldReasonCode": shown, "LastHoldReasonCode": 3, "LastHoldReasonSubCode": 7601}
    status = status_of(EventLogSummary.from_ad(ran), parse_terms(""))
    assert (status.failure, status.interrupted, never_released(ran)) == ("walltime", False, False)
    assert never_released({**REMOVED, "HoldReasonCode": shown, "LastHoldReasonCode": shown or 15})
