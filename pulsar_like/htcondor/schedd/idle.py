"""Explains why a job does not start.

The job's own values are written into its requirements, and the collector evaluates the result against each slot. So
no ClassAd is evaluated here, and the answer is the same through every client.
"""

from __future__ import annotations

import json
import re
from typing import Any, Iterable, Mapping, Sequence

from ..core.attempt import Attempt
from ..core.holds import BARRIER_ATTRIBUTE, BARRIER_OPEN, NEW_JOB_HOLDS
from ..core.values import format_size
from .base import Ad, ScheddClient
from .lookup import Lookup

# A string, or a name that is neither a function's nor part of a number.
_TOKEN = re.compile(r'(?i)"(?:\\.|[^"\\])*"|(?<![\w.])(?:(my|target)\.)?([a-z_]\w*)\b(?!\s*\()')
RESOURCES = {"memory": "Memory", "cpus": "Cpus", "disk": "Disk", "gpus": "GPUs"}
_REQUEST = re.compile(r"(?i)TARGET\.(\w+) >= (?:MY\.)?Request\1\b")
_BARRIER = re.compile(rf'(?i)MY\.{BARRIER_ATTRIBUTE} (=\?=|is) "{BARRIER_OPEN}"')
#: Each distinct set of requirements costs the collector a query or more, so one call explains no more than this.
_MOST_KINDS = 20
#: One call reads about this many jobs' own ads. Beyond that, the larger clusters are each explained by one job.
_MOST_ADS = 2000
_REQUESTED = ("Cpus", "Memory", "Disk")
# How far one attribute is followed to the next, which may refer back to it.
_DEEPEST = 8


class NeverMatches(str):
    """The reason for a job that no machine of the pool could run."""

    #: The resources of which it requests more than any machine has, such as "memory".
    unmet_requests: frozenset[str] = frozenset()


def _expression(value: Any) -> str:
    if isinstance(value, str):
        return value[6:-2] if value.startswith("/Expr(") else '"' + value.replace('"', '\\"') + '"'
    if isinstance(value, list):
        return "{" + ",".join(map(_expression, value)) + "}"
    return "undefined" if value is None or isinstance(value, dict) else json.dumps(value)


def for_slots(expression: str, job: Mapping[str, Any], when_empty: bool, depth: int = 0) -> str:
    """Turn an expression of a job's into a constraint on slots. `job` has lower-case keys.

    `when_empty` asks what a slot could offer if nothing else ran on it.
    """

    def replace(token: re.Match[str]) -> str:
        scope, name = (token.group(1) or "").lower(), token.group(2)
        if name is None:
            return token.group()
        key = name.lower()
        if scope == "my" or (not scope and key in job):
            value = _expression(job.get(key)) if depth < _DEEPEST else "undefined"
            return f"({for_slots(value, job, when_empty, depth + 1)})"
        return f"(TotalSlot{name} ?: {name})" if when_empty and key in RESOURCES else name

    return _TOKEN.sub(replace, expression)


def clauses(expression: str) -> list[str]:
    """The parts that `&&` joins at the top of an expression."""
    expression = expression.strip()
    parts, depth, start, wrapped = [], 0, 0, expression.startswith("(")
    for token in re.finditer(r'"(?:\\.|[^"\\])*"|=\?=|&&|\|\||[?()\[\]{}]', expression):
        text = token.group()
        depth += (text in "([{") - (text in ")]}")
        wrapped &= depth > 0 or token.end() == len(expression)
        if not depth and text in ("||", "?"):
            return [expression]
        if not depth and text == "&&":
            parts.append(expression[start : token.start()])
            start = token.end()
    if parts:
        return [clause for part in (*parts, expression[start:]) for clause in clauses(part)]
    return clauses(expression[1:-1]) if wrapped and expression.endswith(")") else [expression]


def _machines(client: ScheddClient, constraint: str) -> int:
    return len({ad.get("Machine") for ad in client.machines(constraint, ["Machine"])})


def _lowered(ad: Ad) -> Ad:
    return {key.lower(): value for key, value in ad.items()}


def _requirements(job: Mapping[str, Any]) -> str:
    """Return a job's requirements without the start barrier, and with the requests that a slot checks for itself."""
    requests = [f"TARGET.{name} >= Request{name}" for name in _REQUESTED if f"request{name.lower()}" in job]
    own = clauses(_expression(job.get("requirements", True)))
    return " && ".join((*(f"({clause})" for clause in own if not _BARRIER.fullmatch(clause)), *requests)) or "true"


def never_matches(client: ScheddClient, ad: Ad) -> str | None:
    """Say why no machine of the pool could run this job even when empty. Return None if one could."""
    job = _lowered(ad)
    requirements = _requirements(job)
    if _machines(client, for_slots(requirements, job, True)):
        return None
    if not _machines(client, "true"):
        return "No machine can run it: the pool has no machines at present."
    failing = [one for one in dict.fromkeys(clauses(requirements)) if not _machines(client, for_slots(one, job, True))]
    unmet = dict.fromkeys(_unmet(client, clause, job) for clause in failing)
    together = f"each of its requirements is met somewhere, but no machine meets them all: {requirements}"
    reason = NeverMatches(f"No machine can ever match: {'; '.join(unmet) or together}.")
    reason.unmet_requests = frozenset(name.lower() for clause in failing for name in _REQUEST.findall(clause))
    return reason


def _unmet(client: ScheddClient, clause: str, job: Mapping[str, Any]) -> str:
    request = _REQUEST.search(clause)
    if request:
        key = request.group(1).lower()
        name = RESOURCES.get(key, request.group(1))
        slots = client.machines("true", [name, f"TotalSlot{name}"])
        offers = (value for slot in slots for key, value in slot.items() if key.lower().endswith(name.lower()))
        most = max((offer for offer in offers if isinstance(offer, (int, float))), default=0)
        wanted = job.get(f"request{key}")
        asks = f"is {_amount(key, wanted)}" if isinstance(wanted, (int, float)) else "is too large"
        return f"request_{key} {asks}, and the most on offer is {_amount(key, most)}"
    names = {token.group(2) for token in _TOKEN.finditer(for_slots(clause, job, False)) if token.group(2)}
    offered: dict[str, set[str]] = {}
    for slot in client.machines("true", sorted(names)) if names else ():
        for name, value in slot.items():
            if name.lower() in map(str.lower, names):
                offered.setdefault(name, set()).add(_expression(value))
    offers_text = "; ".join(f"{name} = {', '.join(sorted(values)[:5])}" for name, values in sorted(offered.items()))
    return f"none meets the requirement {clause}" + (f" (on offer: {offers_text})" if offered else "")


def _amount(resource: str, amount: float) -> str:
    return {"memory": format_size(amount), "disk": format_size(amount / 1024)}.get(resource, f"{amount:g}")


def explain_wait(client: ScheddClient, ad: Ad) -> str:
    job = _lowered(ad)
    requirements = _requirements(job)
    matching = _machines(client, for_slots(requirements, job, True))
    if not matching:
        return never_matches(client, ad) or "The pool's machines are changing."
    count = "1 machine matches" if matching == 1 else f"{matching} machines match"
    if _machines(client, f'State == "Unclaimed" && ({for_slots(requirements, job, False)})'):
        return f"{count}, with room free: it waits for the next negotiation, a quota or the machine's own policy."
    return f"{count}, and {'it is' if matching == 1 else 'all are'} busy."


def _job_ads(lookup: Lookup, attempts: Iterable[Attempt]) -> list[Ad]:
    """Return the ads of queued jobs, with lower-case keys and with all that their requirements refer to."""
    constraints = lookup.constraints(attempts)
    wanted = {"ClusterId", "ProcId", "JobStatus", "HoldReasonCode", "Requirements", BARRIER_ATTRIBUTE}
    wanted.update(f"Request{name}" for name in _REQUESTED)
    for _ in range(_DEEPEST):
        jobs = [_lowered(ad) for constraint in constraints for ad in lookup.client.query(constraint, sorted(wanted))]
        # The schedd adds them to its answer, but condor_q prints only those that were asked for.
        texts = {_expression(value) for job in jobs for value in job.values()}
        tokens = [token for text in texts for token in _TOKEN.finditer(text) if token.group(2)]
        names = {token.group(2) for token in tokens if (token.group(1) or "").lower() != "target"}
        if names <= wanted:
            break
        wanted |= names
    return jobs


def why_idle(lookup: Lookup, attempts: Sequence[Attempt], held: bool = False) -> dict[str, str]:
    """Return, by job id, the reason for each of these jobs that is idle (or, with `held`, still in the queue)."""
    samples = _samples(attempts)
    by_id, by_kind = {}, {}  # type: dict[tuple[int | None, int], str], dict[str, str]
    for job in _job_ads(lookup, samples.values()):
        job_id = (job["clusterid"], job["procid"])
        kind = for_slots(_requirements(job), job, True)
        closed = job.get(BARRIER_ATTRIBUTE.lower(), BARRIER_OPEN) != BARRIER_OPEN
        if closed or (job["jobstatus"] == 5 and job.get("holdreasoncode") in NEW_JOB_HOLDS):
            by_id[job_id] = "Its submitter has not let it start, or has not sent its input files, yet."
        elif held or job["jobstatus"] in (1, 2):
            if kind not in by_kind and len(by_kind) < _MOST_KINDS:
                by_kind[kind] = explain_wait(lookup.client, job)
            if kind in by_kind:
                by_id[job_id] = by_kind[kind]
    reasons = ((name, by_id.get((sample.cluster, sample.proc or 0))) for name, sample in samples.items())
    return {name: reason for name, reason in reasons if reason}


def _samples(attempts: Sequence[Attempt]) -> dict[str, Attempt]:
    """Return, by job id, the job whose ad is to explain each. The jobs of a cluster can differ in their requests."""
    clusters: dict[tuple[str, int | None], list[Attempt]] = {}
    for attempt in attempts:
        clusters.setdefault((attempt.tag, attempt.cluster), []).append(attempt)
    samples: dict[str, Attempt] = {}
    for jobs in sorted(clusters.values(), key=len):
        each_its_own = len(samples) + len(jobs) <= _MOST_ADS
        # A cluster's last job is the likeliest to be waiting still.
        samples.update((job.job_id, job if each_its_own else jobs[-1]) for job in jobs)
    return {attempt.job_id: samples[attempt.job_id] for attempt in attempts}
