"""Sorts jobs into batches that can each go to HTCondor as one cluster. Nothing is sent or stored here."""

from __future__ import annotations

import os
import re
from typing import Callable, Hashable, Mapping, NamedTuple, Sequence

from ..core.attempt import Attempt
from ..core.commands import BOOLEAN_COMMANDS
from ..core.destination import Destination
from ..core.errors import ConfigurationError
from ..core.quoting import quote_path
from ..core.spec import JobSpec
from ..submitfile.barrier import JOB_ATTRIBUTE, tag_commands, with_barrier
from ..submitfile.description import SEPARATOR, Describer, render
from ..submitfile.paths import is_url

# The jobs of one cluster have to agree on these. Their values decide which attributes a job gets, and a later job would
# inherit those of the first that it lacks. Or they are about the submit as a whole.
_PER_CLUSTER = BOOLEAN_COMMANDS | set(
    """universe executable environment getenv should_transfer_files when_to_transfer_output container_image docker_image
    grid_resource machine_count accounting_group accounting_group_user use_oauth_services x509userproxy scitokens_file
    transfer_plugins""".split()
)
# The procs of a parallel cluster are the nodes of one job.
_PARALLEL_UNIVERSES = ("parallel", "11")


class Member(NamedTuple):
    """One job, described and ready to go into a cluster."""

    destination: Destination
    #: What the ledger keeps of its destination.
    terms: str
    #: The commands that its destination and its program give it, and those that come from the rest of its spec.
    shared: Mapping[str, str]
    own: Mapping[str, str]
    #: Its event log, or the directory for one. A spooled job has none.
    log: str
    #: Jobs with the same key can share a cluster.
    key: Hashable


class Batcher:
    """Describes the jobs of one launch. The work for each distinct set of settings is done once."""

    def __init__(self, destination_for: Callable[[Mapping[str, object]], Destination], log_directory: str | None):
        self._destination_for = destination_for
        self.log_directory = log_directory
        self._describers: dict[str, Describer] = {}
        #: For each of the describers' own objects of shared commands, those with the barrier and their part of a key.
        self._commands: dict[int, tuple[Mapping[str, str], Hashable]] = {}

    def describe(self, job_id: str, spec: JobSpec) -> Member:
        """Work out the commands of a job with a normalized spec. Raises ConfigurationError."""
        settings = repr(spec.settings) if spec.settings else ""
        if settings not in self._describers:
            self._describers[settings] = Describer(self._destination_for(spec.settings), self.log_directory)
        describer = self._describers[settings]
        destination = describer.destination
        shared, shared_key = self._common(describer.shared_commands(spec), destination)
        own = {**describer.own_commands(spec), f"My.{JOB_ATTRIBUTE}": f'"{job_id}"'}
        log = "" if destination["spool"] else spec.log or self.log_directory
        if log is None:
            raise ConfigurationError("The job has no event log: give its spec a `log`")
        quote_path(log, "The event log")
        # One unreadable file fails the spooling of its whole cluster.
        unsendable = not log and not all(os.access(os.path.join(spec.cwd or "", path), os.R_OK) for path in spec.inputs)
        parallel = shared.get("universe", "").strip().lower() in _PARALLEL_UNIVERSES
        alone = job_id if unsendable or parallel or SEPARATOR in "".join((*own.values(), log)) else None
        key = (shared_key, tuple(own), _inherited(spec), alone)
        return Member(destination, describer.terms(own), shared, own, log, key)

    def _common(self, commands: Mapping[str, str], destination: Destination) -> tuple[Mapping[str, str], Hashable]:
        if id(commands) not in self._commands:
            spool = destination["spool"]
            shared = with_barrier(commands, spool)
            per_proc = _per_proc_keys(shared)
            fixed = ((key, None if key in per_proc else value) for key, value in shared.items())
            self._commands[id(commands)] = shared, frozenset((destination.routes, spool, *fixed))
        return self._commands[id(commands)]


def _inherited(spec: JobSpec) -> Hashable:
    """Return what the jobs of a cluster have to agree on, because HTCondor would give the first job's to them all.

    Each job gets the first one's variables beside its own. If the first sends a stream to /dev/null, no job's is
    brought back. The transfer plugins that the first wants are asked for by every job that wants none.
    """
    has_urls = any(map(is_url, spec.inputs))
    return frozenset(spec.env or ()), spec.stdout == os.devnull, spec.stderr == os.devnull, has_urls


def _per_proc_keys(commands: Mapping[str, str]) -> list[str]:
    """Return the commands in which the jobs of a cluster may differ."""
    fixed = _PER_CLUSTER & commands.keys()
    macros = {name.lower() for key in fixed for name in re.findall(r"\$\w*\((\w+)", commands[key])}
    if not macros.isdisjoint(commands):  # Any of the others may then decide one of those.
        return []
    return [
        key for key, value in commands.items() if key not in fixed and SEPARATOR not in value and value != os.devnull
    ]


def describe_batch(attempts: Sequence[Attempt], members: Mapping[str, Member], owner: str) -> str:
    """Return the submit description of one cluster, for attempts that share a tag and whose members share a key."""
    batch = [members[attempt.job_id] for attempt in attempts]
    first, jobs = batch[0].shared, [member.own for member in batch]
    if any(member.shared is not first for member in batch):
        keys = _per_proc_keys(first)
        jobs = [{**{key: member.shared[key] for key in keys}, **member.own} for member in batch]
    # A submit file keeps its own `log`, so ours is then the second one that HTCondor offers, which DAGMan uses too.
    log_command = "dagman_log" if "log" in jobs[0] else "log"
    if any(attempt.log != attempts[0].log for attempt in attempts):
        jobs = [{**own, log_command: quote_path(attempt.log)} for own, attempt in zip(jobs, attempts)]
    return render({**first, **tag_commands(attempts[0].tag, owner, attempts[0].log, log_command)}, jobs)
