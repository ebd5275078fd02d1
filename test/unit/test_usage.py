"""The request that `usage` suggests."""

import pytest

from pulsar_like.htcondor import JobStatus, Usage
from pulsar_like.jobs import Report, Requested, Result
from pulsar_like.jobs.usage import usage_of


def subjob(cpu, wall, memory, state="complete", failure=None):
    return JobStatus(state, failure, usage=Usage(cpu, wall, memory))


def usage(*statuses):
    more = {"stdout": "", "stderr": "", "earlier": (), "requested": Requested(8, 4096, 7200)}
    results = [Result("job", index, **status._asdict(), **more) for index, status in enumerate(statuses)]
    return usage_of(Report("job", "complete", {}, results))


@pytest.mark.parametrize(
    ("statuses", "cpus", "memory_mib", "walltime_seconds"),
    [
        ([subjob(1100, 1000, 900), subjob(500, 500, 100)], 1, 1280, 1500),
        ([subjob(35000, 10000, 10000)], 4, 12288, 18000),
        ([subjob(1, 0, 0)], None, None, 300),
        ([subjob(None, None, None)], None, None, None),
        ([subjob(9, 9, 5, "failed", "exit_code"), subjob(9, 9, 5, "running")], None, None, None),
        ([subjob(60, 60, 4100, "failed", "memory")], None, 10240, None),
        ([subjob(60, 60, 100), subjob(None, None, None, "failed", "walltime")], 1, 128, 21600),
    ],
)
def test_suggestions(statuses, cpus, memory_mib, walltime_seconds):
    expected = {"cpus": cpus, "memory_mib": memory_mib, "disk_mib": None, "walltime_seconds": walltime_seconds}
    assert usage(*statuses).as_dict()["suggested"] == expected


def test_disk_is_suggested_like_memory():
    fitted = JobStatus("complete", usage=Usage(peak_disk_mib=900))
    assert usage(fitted).disk_mib.suggested == 1280
    assert usage(fitted._replace(state="failed", failure="disk")).disk_mib.suggested == 2560


def test_a_subjob_without_a_figure_is_not_counted_as_zero():
    memory = usage(subjob(1, 1, 100), subjob(None, None, None, "queued"), subjob(1, 1, 300)).memory_mib
    assert (memory.requested, memory.median, memory.peak, memory.peak_index, memory.measured) == (4096, 200, 300, 2, 2)


def test_an_earlier_attempt_that_used_more_counts():
    [retried] = usage(subjob(1, 10, 139)).subjobs
    retried = retried._replace(earlier=(subjob(1, 5, 509, "failed", "memory"),))
    memory = usage_of(Report("job", "complete", {}, [retried])).memory_mib
    assert (memory.peak, memory.suggested) == (509, 640)
