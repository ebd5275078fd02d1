"""The settings by which a job is followed and judged, as typed values."""

from __future__ import annotations

import functools
import json
import math
from typing import NamedTuple

from .destination import Destination, ScheddRoute
from .holds import HoldRule
from .mistakes import already_accepted
from .settings import NEVER


class Policy(NamedTuple):
    """A field that has the name of a setting or a submit command has its value. Times are in seconds."""

    route: ScheddRoute
    patience: float
    #: None if nobody chose, so that the job is taken to share this machine's files.
    spool: bool | None
    #: The job names no files, so its owner expects it to run in its own directory.
    runs_in_place: bool
    success_exit_code: int
    #: The job's requests and time limits, by the name of their setting, where they are plain numbers above zero.
    limits: dict[str, int]
    memory_steps: list[int]
    hold_rules: tuple[HoldRule, ...]
    hold_grace: float | None
    max_held_count: int
    periodic_release: bool
    leave_in_queue: bool
    stream_output: bool
    stream_error: bool
    event_log_reader: str | None
    query_interval: float
    silence_interval: float
    missing_log_grace: float
    status_error_grace: float
    forgotten_job_grace: float


_LIMITS = ("request_memory", "request_disk", "request_walltime", "allowed_job_duration", "allowed_execute_duration")


def policy_of(destination: Destination) -> Policy:
    def number(name: str) -> int:
        text = str(destination[name])
        return int(text) if text.isdecimal() else 0

    def is_on(name: str) -> bool:
        return destination[name] not in (None, "false")

    return Policy(
        route=destination.route,
        patience=destination.patience,
        spool=destination.as_dict().get("spool"),
        runs_in_place=destination["should_transfer_files"] == "IF_NEEDED",
        success_exit_code=number("success_exit_code"),
        limits={name: number(name) for name in _LIMITS if number(name)},
        memory_steps=destination.memory_steps,
        hold_rules=destination.hold_rules,
        hold_grace=math.inf if destination["hold_grace"] == NEVER else destination["hold_grace"],
        max_held_count=destination["max_held_count"],
        periodic_release=is_on("periodic_release"),
        leave_in_queue=is_on("leave_in_queue"),
        stream_output=is_on("stream_output"),
        stream_error=is_on("stream_error"),
        event_log_reader=destination["event_log_reader"],
        query_interval=destination["query_interval"],
        silence_interval=destination["silence_interval"],
        missing_log_grace=destination["missing_log_grace"],
        status_error_grace=destination["status_error_grace"],
        forgotten_job_grace=destination["forgotten_job_grace"],
    )


@functools.lru_cache(maxsize=1024)
def parse_terms(terms: str) -> Policy:
    """Return the policy in the text that `Destination.terms` gave."""
    return policy_of(Destination(already_accepted(json.loads(terms or "{}"))))
