"""Writes the submit description of a job that is a whole cluster."""

from __future__ import annotations

import json
import os
from typing import Sequence

from ..core.destination import Destination
from ..core.errors import ConfigurationError
from ..core.quoting import quote_path
from ..core.spec import JobSpec, check_job_id, normalized
from ..engine.submit_once import Submission
from ..submitfile.barrier import needs_hold, with_barrier
from ..submitfile.description import SEPARATOR, Describer, render
from .procs import OWN_RELEASE_ATTRIBUTE, STEPS_ATTRIBUTE


def describe_cluster(specs: Sequence[JobSpec], base: Destination, job_id: str, tag: str, number: str) -> Submission:
    """Describe one cluster behind a start barrier, with a proc for each spec. Raises ConfigurationError."""
    if not isinstance(specs, Sequence) or not specs or not all(isinstance(spec, JobSpec) for spec in specs):
        raise ConfigurationError("Expected a list of JobSpec, one for each proc")
    specs = [normalized(spec, os.getcwd()) for spec in specs]
    destination = base.for_job(specs[0].settings)
    if destination.routes != base.routes or destination["spool"]:
        raise ConfigurationError("A job that is a whole cluster can neither choose its own pool nor be spooled")
    describer = Describer(destination)
    shared, procs = describer.shared_commands(specs[0]), [describer.own_commands(spec) for spec in specs]
    for index, (spec, own) in enumerate(zip(specs, procs)):
        if spec.log:
            log = os.path.join(spec.log, f"{job_id}.log") if os.path.isdir(spec.log) else spec.log
            own["log"] = quote_path(log, "The event log")
        if spec.settings != specs[0].settings or describer.shared_commands(spec) != shared:
            raise ConfigurationError(f"Spec {index} differs from spec 0 in program or settings, which a cluster shares")
        if own.keys() != procs[0].keys():
            differing = ", ".join(sorted(own.keys() ^ procs[0].keys()))
            raise ConfigurationError(f"Of specs 0 and {index} only one has {differing}: give it to all or to none")
        _check_nothing_is_inherited(specs[0], spec, index)
        if any(SEPARATOR in value + procs[0][key] and value != procs[0][key] for key, value in own.items()):
            raise ConfigurationError(f"Specs 0 and {index} differ in a text that holds {SEPARATOR!r}")
    ours = {f"My.{tag}": f'"{check_job_id(job_id)}"', f"My.{number}": "$(ProcId)"}
    if destination.memory_steps:
        ours[f"My.{STEPS_ATTRIBUTE}"] = f'"{",".join(map(str, destination.memory_steps))}"'
        ours[f"My.{OWN_RELEASE_ATTRIBUTE}"] = str("periodic_release" in json.loads(destination.terms)).lower()
    description = render({**with_barrier(shared), **ours}, procs)
    return Submission(lambda _: description, held=needs_hold(shared))


def _check_nothing_is_inherited(first: JobSpec, spec: JobSpec, index: int) -> None:
    """HTCondor gives every proc the first one's variables, and discards a stream of each if the first discards it."""
    passed_on = sorted(set(first.env or ()) - set(spec.env or ()))
    if passed_on:
        raise ConfigurationError(f"Spec {index} would get {', '.join(passed_on)} from spec 0: give it its own value")
    for stream in ("stdout", "stderr"):
        if getattr(first, stream) == os.devnull != getattr(spec, stream):
            raise ConfigurationError(f"Spec {index} would lose its {stream}, as spec 0 sends its own to {os.devnull}")
