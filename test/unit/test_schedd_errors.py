"""What HTCondor's words for a failed submit mean. The texts were recorded while a schedd was killed over and over."""

import pytest

from pulsar_like.htcondor import ScheddUnreachable
from pulsar_like.htcondor.core.errors import SubmitFailed
from pulsar_like.htcondor.schedd.messages import submit_error


@pytest.mark.parametrize(
    "text, sent, kind",
    [
        ("Failed to create new cluster.", True, SubmitFailed),
        ("Unable to commit transaction, ", True, SubmitFailed),
        ("expected next ProcId to be 16, but Schedd says -1", True, SubmitFailed),
        ("ERROR: Failed to commit job submission into the queue.", True, SubmitFailed),
        ("ERROR: Failed to set JobStatus=1 for job 52.2 (110)\nERROR: Failed to queue job.", True, SubmitFailed),
        ("ERROR: \n", False, SubmitFailed),
        ("ERROR: Failed to connect to local queue manager", True, ScheddUnreachable),
    ],
)
def test_a_dying_schedd_has_not_rejected_the_job(text, sent, kind):
    assert type(submit_error(text, sent)) is kind
