"""The kind of each hold that HTCondor is known to give."""

import pytest

from pulsar_like.htcondor import Destination
from pulsar_like.htcondor.core.holds import SUBCODE_IDLE, SUBCODE_WALLTIME, Hold, classify_hold, memory_hold_expression
from pulsar_like.sandbox.pytest_plugin import unavailable

KINDS = {
    "memory": [
        Hold(21, 102),
        Hold(21, 0, "Error from slot1@node: Job used more Memory than it requested"),
        Hold(34, 102, "on a disk-less node"),
        Hold(34, 0, "Job has gone over cgroup memory limit of 128 megabytes"),
        Hold(34, 0, "Job has encountered an out-of-memory event"),
        Hold(34, 0, "Error from slot1@disk07.example.org: Docker job has gone over memory limit of 128 Mb"),
    ],
    "disk": [
        Hold(21, 104, "on a high-memory node"),
        Hold(21, 0, "disk usage exceeded request_disk"),
        Hold(21, 0, "Error from slot1@bigmemory3.example.org: disk usage exceeded request_disk"),
        Hold(34, 104),
        Hold(34, 0, "Job has exceeded its scratch disk quota"),
    ],
    "walltime": [Hold(3, SUBCODE_WALLTIME), Hold(46), Hold(47)],
    "executable": [Hold(6, 2), Hold(6, 13), Hold(6, 0)],
    "files": [Hold(code, 2, "no memory of such a file") for code in (7, 8, 9, 10, 12, 13, 14, 22, 32, 33)],
    "hold": [
        *(Hold(code) for code in (0, 1, 3, 4, 5, 15, 16, 19, 21, 23, 26, 27, 35, 43, 44, 45, 48, 999)),
        Hold(1, 102, "memory"),
        Hold(3, 4242, "walltime exceeded"),
        Hold(3, SUBCODE_IDLE),
        Hold(21, 7, "Error from slot1@bigmemory3.example.org: the owner wants the machine back"),
        Hold(26, 120, "CPU overuse"),
        Hold(26, 102, "memory"),
        Hold(26, SUBCODE_WALLTIME),
    ],
}
TABLE = [(hold, kind) for kind, holds in KINDS.items() for hold in holds]
SITE_RULES = [
    {"failure": "Memory", "Code": "26", "subcode": 102},
    {"failure": "walltime", "text": "WALLTIME (soft)"},
    {"failure": "hold", "code": 34, "text": "docker"},
]
BY_SITE_RULES = [
    (Hold(26, 102), "memory"),
    (Hold(26, 103), "hold"),
    (Hold(3, 0, "over the walltime (soft) limit"), "walltime"),
    (Hold(34, 0, "Docker job has gone over memory limit"), "hold"),
    (Hold(34, 102), "memory"),
]


@pytest.mark.parametrize("hold, kind", TABLE, ids=str)
def test_the_table(hold, kind):
    assert classify_hold(hold) == kind


@pytest.mark.parametrize("hold, kind", BY_SITE_RULES, ids=str)
def test_a_destinations_rules_come_first(hold, kind):
    assert classify_hold(hold, Destination({"hold_rules": SITE_RULES}).hold_rules) == kind


@pytest.mark.parametrize("rules, table", [([], TABLE), (SITE_RULES, BY_SITE_RULES)])
def test_the_schedd_takes_the_same_holds_for_memory(rules, table):
    try:
        import classad2
    except ImportError:
        unavailable("no classad2")
    expression = classad2.ExprTree(memory_hold_expression("HoldReason", Destination({"hold_rules": rules}).hold_rules))
    for hold, kind in table:
        ad = classad2.ClassAd(dict(zip(("HoldReasonCode", "HoldReasonSubCode", "HoldReason"), hold, strict=True)))
        assert expression.eval(ad) is (kind == "memory"), hold
