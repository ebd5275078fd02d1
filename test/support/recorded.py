"""The recorded event logs, and new stories told with their events."""

import json
import re
from pathlib import Path

DIRECTORY = Path(__file__).parent.parent / "event-logs"
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())
TEXT_LOGS = [name for name in EXPECTED if name not in ("format-xml.log", "format-json.log")]


def recorded(name):
    return (DIRECTORY / name).read_text(encoding="utf-8")


def event(name, number, job="001.000"):
    """The first event with this number in a recorded log, as another job's."""
    text = next(text for text in recorded(name).split("...\n") if text.startswith(f"{number:03} "))
    return re.sub(r"\(\d+\.\d+\.", f"({job}.", text, count=1) + "...\n"


def held(code, subcode=0, reason="the reason", job="001.000"):
    first = event("hold-memory.log", 12, job).partition("\n")[0]
    return f"{first}\n\t{reason}\n\tCode {code} Subcode {subcode}\n...\n"


SUBMIT, EXECUTE, EXIT_0 = (event("success.log", number) for number in (0, 1, 5))
EXIT_3 = event("exit3.log", 5)
EVICTED = event("hold-memory.log", 4)
SHADOW_EXCEPTION = event("shadow-exception.log", 7)
ABORTED = event("removed-idle.log", 9)
RELEASED = event("hold-release-success.log", 13)
