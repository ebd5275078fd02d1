"""Checks each section of a configuration, and asks its pool about it."""

import contextlib
import re
from collections.abc import Iterator

from ..htcondor import ConfigurationError, Destination, ScheddError, StoreError, StoreUnavailable
from ..htcondor.core.commands import EXPRESSION_COMMANDS
from ..htcondor.core.destination import ScheddRoute
from ..htcondor.core.values import conceal, excerpt, format_size
from ..htcondor.engine.submit_once import NEEDS_SPOOLING
from ..htcondor.schedd.base import Ad, ScheddClient
from ..htcondor.schedd.clients import Clients
from ..htcondor.schedd.idle import RESOURCES, never_matches
from ..htcondor.submitfile.checks import check_streams
from ..htcondor.submitfile.description import Describer
from ..managers.config import ConfigSource
from ..managers.shared_directory import directory_sharing
from ..metrics.target import parse_target
from ..stores.base import FORMAT_VERSION
from ..stores.filesystems import locking_problem
from ..stores.peek import peek
from . import files
from .findings import ERROR, FAULT, NOTE, UNREACHABLE, CheckReport, Finding, Section


def check(source: ConfigSource = None) -> CheckReport:
    """Check our own configuration, a Pulsar app.yml or a Galaxy job_conf.yml. Without one, the default is checked.

    Raises ConfigurationError if it cannot even be divided into sections.
    """
    file = files.read(source)
    with contextlib.closing(Clients()) as clients:
        failed: dict[ScheddRoute, Finding] = {}
        sections = [_section(written, clients, failed) for written in file.sections]
    findings = [*file.findings, *(_store(file.store) if file.store else ())]
    if all(section.description is None and not section.findings for section in sections):
        findings.append(Finding(NOTE, "Nothing in this configuration leads to HTCondor."))
    return CheckReport(file.kind, sections, findings)


def _section(written: files.Written, clients: Clients, failed: dict[ScheddRoute, Finding]) -> Section:
    findings = list(written.findings)
    try:
        destination = written.destination()
    except ConfigurationError as error:
        return Section(written.name, written.type, [*findings, Finding(ERROR, str(error))])
    if destination is None:
        return Section(written.name, written.type, findings)
    findings += [Finding(FAULT, message) for message in destination.warnings]
    findings += _settings(destination)
    for pool in destination.routes:
        found: list[Finding] = []
        try:
            if pool not in failed:  # Each try at a stalled schedd takes the whole timeout.
                found += _pool(destination, clients[pool])
        except (ScheddError, ConfigurationError) as error:
            failed[pool] = Finding(UNREACHABLE if isinstance(error, ScheddError) else ERROR, str(error))
        found += [failed[pool]] if pool in failed else []
        which = f"On {pool.label}: " if len(destination.routes) > 1 else ""
        findings += [finding._replace(message=which + finding.message) for finding in found]
    description = "".join(conceal(f"{key} = {value}") + "\n" for key, value in Describer(destination).base.items())
    return Section(written.name, written.type, findings, description, failed.keys().isdisjoint(destination.routes))


def _settings(destination: Destination) -> Iterator[Finding]:
    try:
        parse_target(destination["metrics"])
    except ConfigurationError as error:
        yield Finding(FAULT, f"{error}. Jobs would run without metrics.")
    try:
        check_streams(destination)
    except ConfigurationError as error:
        yield Finding(ERROR, str(error))
    for key, value in destination.commands.items():
        if key[0] == "+" and re.fullmatch(r"(?i)(?!(true|false|undefined)$)[a-z_][\w-]*", value):
            given = excerpt(f"{key} = {value}")
            yield Finding(NOTE, f"{given} names another attribute. If it is text, write it in YAML as '\"text\"'.")
    for size in destination["retry_request_memory"]:
        if size not in destination.memory_steps[1:]:
            yield Finding(FAULT, f"retry_request_memory: {format_size(size)} is not above request_memory: never tried.")


def _pool(destination: Destination, client: ScheddClient) -> Iterator[Finding]:
    client.query("false", ["ClusterId"])
    if "spool" not in destination.as_dict() and client.is_remote():
        yield Finding(FAULT, NEEDS_SPOOLING)
    unparsable = list(_unparsable(destination, client))
    yield from unparsable
    if unparsable or str(destination["universe"]).lower() in ("local", "scheduler", "grid"):
        return
    if not client.machines("true", ["Machine"]):
        yield Finding(NOTE, "The pool has no machines at present, so the requests could not be matched.")
        return
    sharing = directory_sharing(client, destination)
    if sharing and sharing.sharing < sharing.machines:
        yield Finding(NOTE, sharing.message)
    try:
        yield from _unmatched(destination, client)
    except ScheddError as error:
        client.machines("false", ["Machine"])  # This raises if the trouble is with the pool, and not with a request.
        yield Finding(NOTE, conceal(f"The requests could not be matched with the pool's machines: {error}"))


def _unmatched(destination: Destination, client: ScheddClient) -> Iterator[Finding]:
    ad = _job_ad(destination)
    if "$(" in str(ad) or any("$(" in text for key, text in destination.commands.items() if key.startswith("request_")):
        yield Finding(NOTE, "The requests were not matched, as they may depend on a $(macro).")
    elif reason := never_matches(client, ad):
        yield Finding(FAULT, conceal(reason))
    elif steps := destination.memory_steps:
        if reason := never_matches(client, dict(ad, RequestMemory=steps[-1])):
            yield Finding(FAULT, f"At the last size of retry_request_memory: {conceal(reason)}")


def _unparsable(destination: Destination, client: ScheddClient) -> Iterator[Finding]:
    """Put each expression into a query that matches nothing, so that HTCondor's own parser judges it."""
    for key, value in destination.commands.items():
        expression = key in EXPRESSION_COMMANDS or key.startswith(("+", "request_"))
        if expression and "$(" not in value:
            try:
                client.query(f"false && ({value})", ["ClusterId"])
            except ScheddError:
                client.query("false", ["ClusterId"])  # This raises if the trouble is with the schedd.
                given = excerpt(f"{key} = {value}")
                yield Finding(FAULT, f"{given} is not a ClassAd expression, so HTCondor would refuse every job.")


def _store(where: str) -> Iterator[Finding]:
    try:
        found = peek(where).format
    except (StoreError, ConfigurationError) as error:
        yield Finding(UNREACHABLE if isinstance(error, StoreUnavailable) else ERROR, conceal(str(error)))
        return
    if 0 < found < FORMAT_VERSION:
        upgrade = f"Its next use makes that {FORMAT_VERSION}, which earlier releases refuse."
        yield Finding(NOTE, f"The store has format {found}. {upgrade}")
    if "://" not in where and (problem := locking_problem(where)):
        yield Finding(NOTE, problem)


def _job_ad(destination: Destination) -> Ad:
    """Build as much of a job ad as it takes to match a destination against the pool, without submitting anything."""
    commands = destination.commands
    ad: Ad = {key[1:]: f"/Expr({value})/" for key, value in commands.items() if key[0] == "+"}
    requirements = [f"({commands['requirements']})"] if "requirements" in commands else []
    for key, value in commands.items():
        if key.startswith("request_") and "$(" not in value:
            name = RESOURCES.get(key[8:], key[8:])
            ad[f"Request{name}"] = int(value) if value.isdigit() else f"/Expr({value})/"
            requirements.append(f"(TARGET.{name} >= Request{name})")
    for key, attribute in (("docker_image", "HasDocker"), ("container_image", "HasContainer")):
        if key in commands:
            requirements.append(f"TARGET.{attribute}")
    return dict(ad, Requirements=f"/Expr({' && '.join(requirements) or 'true'})/")
