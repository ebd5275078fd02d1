"""The schedd client that runs HTCondor's command-line tools, for where the bindings cannot be installed."""

from __future__ import annotations

import contextlib
import re
from typing import Iterator, Sequence

from ..core.destination import ScheddRoute
from ..core.errors import AccessDenied, ConfigurationError, ScheddError, ScheddUnreachable
from ..submitfile.description import SEPARATOR
from .base import REASON, RELEASE, Ad
from .direct import LOCATION_ATTRIBUTES, DirectClient, Location, address_settings
from .messages import credential_error, login_needed, schedd_error, submit_error, submit_warnings, warnings_in
from .tool_runner import ToolRunner

_TOTALS = re.compile(r"\d+ Succeeded, (\d+) Failed,.* (\d+) Permission Denied")
# These are condor_submit's words for trouble with the schedd. Any other ERROR is about the description.
_CONNECTION = re.compile(r"ERROR: Failed to (commit|create (cluster|proc)|queue|connect|send)")
_CREDENTIALS = re.compile(r"(?s)Failed to process job credential requests(?: \(-?\d+\))?: '(.*)'; BAILING OUT")


class ToolsClient(DirectClient):
    def __init__(self, route: ScheddRoute) -> None:
        super().__init__(route)
        self._tools = ToolRunner(route)
        self._collector = ["-pool", route.collector] if route.collector else []
        self._spool_errors: dict[int, str] = {}

    def _target(self, location: Location, address_option: str = "-addr") -> list[str]:
        """Return the options that send a tool to this schedd, whatever the configuration says by now."""
        return [*self._collector, "-name", location.name] if location.advertised else [address_option, location.address]

    def _default_schedd(self) -> Location:
        address, is_default = self._local_schedd()
        if address and is_default:
            return self._schedd_at(address)
        # The heading of condor_q has the name of the schedd that it found, and the beginning of its address.
        _, out, err = self._tools.run("condor_q", "-totals", "-constraint", "false")
        heading = re.search(r"(?m)^-- Schedd: (\S+) : (<[^?>]+)", out)
        if not heading:
            raise schedd_error("find the schedd", err or out)
        location = self._advertised(heading.group(1))
        if location:
            return location
        if address and address.startswith(heading.group(2)):
            return self._schedd_at(address)
        raise ScheddUnreachable(f"The collector knows no schedd named {heading.group(1)}")

    def _schedd_ads(self, source: str | None, constraint: str) -> list[Ad]:
        doing = f"find the schedd {self._route.name or self._route.schedd or ''}".rstrip()
        command = ["condor_status", "-schedd", *(["-pool", source] if source else [])]
        return self._tools.ads(doing, command, constraint, LOCATION_ATTRIBUTES)

    def _settings(self, location: Location | None, *names: str) -> dict[str, str]:
        target = ["-address", location.address] if location else []
        code, out, err = self._tools.run("condor_config_val", *target, "-verbose", *names)
        values = dict(re.findall(r"(?m)^(?:\w+\.)?(\w+) = *(.*)$", out))
        # The exit status is also 1 when a name has no value.
        if code and not all(name in values or f"Not defined: {name}" in err for name in names):
            raise schedd_error("read HTCondor's settings", err or out)
        return {name: values[name].strip() for name in names if values.get(name, "").strip()}

    @contextlib.contextmanager
    def _submit_target(self, location: Location) -> Iterator[tuple[list[str], dict[str, str]]]:
        """Give the options and the settings that send condor_submit to this schedd.

        Its -addr is of no use: 23.9 then takes the schedd for a very old one, and renames the job's stdout and stderr.
        """
        if location.advertised:
            yield self._target(location), {}
            return
        address, is_default = self._local_schedd()
        if is_default and address == location.address:
            yield [], {}  # Settings are variables, which `getenv = true` would hand to the job.
            return
        with address_settings("SCHEDD", location.address, location.version) as settings:
            yield [], settings

    def submit(self, description: str, spool: bool = False) -> tuple[int, int]:
        feed = _for_condor_submit(description)

        def submit(location: Location) -> tuple[int, int]:
            # With -disable, a missing file gives the same result as it does through the bindings.
            options = [*(["-spool"] if spool else []), "-terse", "-disable", "-"]
            timeout = self._route.transfer_timeout if spool else 0
            with self._submit_target(location) as (target, settings):
                code, out, err = self._tools.run(
                    "condor_submit", *target, *options, feed=feed, settings=settings, timeout=timeout
                )
            procs = re.search(r"(?m)^(\d+)\.0 - \1\.(\d+)\s*$", out)
            if not procs or (code and not spool):
                raise _submit_failure(code, out, err, description)
            if code:
                self._spool_errors[int(procs.group(1))] = err
            else:
                for warning in warnings_in(err):
                    submit_warnings.warning(warning)
            return int(procs.group(1)), int(procs.group(2)) + 1

        return self._call(submit, repeatable=False)

    def spool(self, cluster: int) -> None:
        """condor_submit has sent the files already, so this only reports how that went."""
        if cluster in self._spool_errors:
            raise schedd_error("send the input files", self._spool_errors.pop(cluster))

    def retrieve(self, constraint: str) -> None:
        def retrieve(location: Location) -> None:
            options = [*self._target(location), "-constraint", constraint]
            code, out, err = self._tools.run("condor_transfer_data", *options, timeout=self._route.transfer_timeout)
            if code:
                raise schedd_error("fetch the output files", err or out)

        self._call(retrieve, repeatable=False)

    def owner(self) -> str:
        def ping(location: Location) -> str:
            code, out, err = self._tools.run("condor_ping", "-address", location.address, "-verbose", "WRITE")
            mapped = re.search(r"(?m)^Remote Mapping: *([^@\s]+)", out)
            if code or not mapped:
                raise schedd_error("ask the schedd who we are", err or out)
            return mapped.group(1)

        return self._call(ping)

    def job_count(self) -> int:
        totals = self.query("false", ["AllusersJobs"], "-totals")
        if not totals:
            raise ScheddError("Could not count the schedd's jobs: condor_q printed no totals")
        return int(totals[0]["AllusersJobs"])

    def query(self, constraint: str, attributes: Sequence[str], *options: str) -> list[Ad]:
        def ask(location: Location) -> list[Ad]:
            doing, command = f"query the schedd {location.name}", ["condor_q", "-allusers", *options]
            if location.advertised:
                return self._tools.ads(doing, [*command, *self._target(location)], constraint, attributes)
            with address_settings("SCHEDD", location.address, location.version) as settings:
                return self._tools.ads(doing, command, constraint, attributes, settings)

        return self._call(ask)

    def _ask_history(self, location: Location, constraint: str, attributes: Sequence[str], until: str) -> list[Ad]:
        command = ["condor_history", *self._target(location, "-name"), "-since", until]
        return self._tools.ads("read the schedd's history", command, constraint, attributes)

    def act(self, action: str, constraint: str) -> None:
        tool = "condor_release" if action == RELEASE else "condor_rm"

        def act(location: Location) -> None:
            # The exit status is 1 when nothing matched, so the totals are what tells.
            options = [*self._target(location), "-totals", "-reason", REASON, "-constraint", constraint]
            _, out, err = self._tools.run(tool, *options)
            totals = _TOTALS.search(out)
            if not totals or int(totals.group(1)):
                raise schedd_error(f"{action} jobs", err or out)
            if int(totals.group(2)):
                raise AccessDenied(f"The schedd refused to {action} jobs: permission denied")

        self._call(act)

    def _edit(self, location: Location, constraint: str, attribute: str, value: str) -> None:
        options = [*self._target(location, "-name"), "-constraint", constraint, attribute, value]
        code, out, err = self._tools.run("condor_qedit", *options)
        if code:
            raise schedd_error("edit jobs", err or out)
        with contextlib.suppress(ScheddError, ConfigurationError):
            self._tools.run("condor_reschedule", "-addr", location.address)

    def machines(self, constraint: str, attributes: Sequence[str], timeout: float | None = None) -> list[Ad]:
        tools = ToolRunner(self._route._replace(timeout=timeout or self._route.timeout))
        return tools.ads("query the collector", ["condor_status", *self._collector], constraint, attributes)


def _submit_failure(code: int, out: str, err: str, description: str) -> Exception:
    url, credentials = re.search(r"Please visit: (\S+)", out), _CREDENTIALS.search(out + err)
    if url:
        return login_needed(url.group(1))
    if credentials:
        # What the site's credential program printed often names the cure.
        return credential_error(f"{credentials.group(1)} {_CREDENTIALS.sub('', err)}")
    err = re.sub(r"WARNING: .*", "", err)
    sent = code != 1 or "ERROR" not in err or bool(_CONNECTION.search(err))
    return submit_error(err or out, sent, description)


def _for_condor_submit(description: str) -> str:
    """Rewrite what `render` gave with a macro for each item, which HTCondor takes three times as long to read.

    The condor_submit of 23.9 splits a row at spaces and commas instead of SEPARATOR, which could shift the fields.
    """
    commands, found, table = description.partition("\nqueue pl_first,")
    if not found:
        return description
    names, *rows = table.split("\n")[:-2]
    lines = [commands]
    for column, items in zip(names.split(",")[:-1], zip(*(row.split(SEPARATOR)[1:-1] for row in rows))):
        lines.append(f"{column} = $({column}_$(Step))")
        lines.extend(f"{column}_{step} = {item}" for step, item in enumerate(items))
    return "\n".join((*lines, f"queue {len(rows)}\n"))
