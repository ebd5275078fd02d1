"""The schedd client that runs HTCondor's command-line tools, for where the bindings cannot be installed."""

from __future__ import annotations

import contextlib
import json
import re
import subprocess
from typing import Sequence

from ..core.destination import Pool
from ..core.errors import AccessDenied, ConfigurationError, ScheddError
from ..submitfile.description import for_condor_submit
from .base import (
    NO_HISTORY,
    REASON,
    RELEASE,
    Ad,
    ScheddClient,
    client_environment,
    only_schedd,
    schedd_error,
    submit_error,
)

_TOTALS = re.compile(r"\d+ Succeeded, (\d+) Failed,.* (\d+) Permission Denied")
_NO_JOBS = re.compile(r"(?m)^Total for query: 0 jobs")
# condor_submit's words for trouble with the schedd. Any other ERROR is about the description.
_CONNECTION = re.compile(r"ERROR: Failed to (commit|create (cluster|proc)|queue|connect|send)")


class ToolsClient(ScheddClient):
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._collector = ["-pool", pool.collector] if pool.collector else []

    def _run(self, tool: str, *arguments: str, feed: str = "") -> tuple[int, str, str]:
        try:
            done = subprocess.run(
                [tool, *arguments],
                input=feed.encode(),
                capture_output=True,
                env=client_environment(self._pool.config),
                cwd="/",
                timeout=self._pool.timeout,
                start_new_session=True,
            )
        except FileNotFoundError:
            raise ConfigurationError(f"{tool} is not on PATH: install HTCondor's command-line tools") from None
        except subprocess.TimeoutExpired:
            raise ScheddError(f"{tool} did not answer within {self._pool.timeout:g} s (htcondor_timeout)") from None
        except OSError as error:
            raise ScheddError(f"{tool} could not be run: {error}") from None
        out, err = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
        if done.returncode and re.search(r"(?i)Configuration Error", err):
            raise ConfigurationError(f"HTCondor cannot load its configuration ({self._pool.config}): {err.strip()}")
        return done.returncode, out, err

    def _schedd(self) -> list[str]:
        name = self._pool.schedd
        if not name and self._pool.collector:
            ads = self._ads("query the collector", "condor_status", [*self._collector, "-schedd"], "true", ["Name"])
            name = only_schedd([ad["Name"] for ad in ads], self._pool.collector)
        return [*self._collector, "-name", name] if name else []

    def _ads(self, doing: str, tool: str, options: list[str], constraint: str, attributes: Sequence[str]) -> list[Ad]:
        def ask(question: str, *form: str) -> str:
            code, out, err = self._run(tool, *options, "-constraint", question, *form)
            if code:
                raise schedd_error(doing, err or out or f"{tool} ended with status {code}")
            return out

        as_json = ("-json", "-attributes", ",".join(attributes))
        out = ask(constraint, *as_json)
        if not out.strip():
            return []
        start = re.search(r"(?m)^\[\s*[{\]]", out)  # Sites wrap the tools in scripts that print notices.
        if start:
            with contextlib.suppress(ValueError):
                return list(json.JSONDecoder(strict=False).raw_decode(out, start.start())[0])
        # No ads are printed as nothing at all, so this is notices alone or an answer that we cannot read.
        elif _NO_JOBS.search(ask(constraint, "-totals")) if tool == "condor_q" else out == ask("false", *as_json):
            return []
        raise ScheddError(f"Could not {doing}: {tool} printed {out[:200]!r}")

    def submit(self, description: str, spool: bool = False) -> tuple[int, int]:
        # Without its file checks, a missing input ends in the same hold as it does through the bindings.
        feed = for_condor_submit(description)
        code, out, err = self._run("condor_submit", *self._schedd(), "-terse", "-disable", "-", feed=feed)
        procs = re.search(r"(?m)^(\d+)\.0 - \1\.(\d+)\s*$", out)
        if code or not procs:
            err = re.sub(r"WARNING: .*", "", err)
            raise submit_error(err or out, sent=code != 1 or "ERROR" not in err or bool(_CONNECTION.search(err)))
        return int(procs.group(1)), int(procs.group(2)) + 1

    def spool(self, cluster: int) -> None:
        raise ConfigurationError("Spooling needs the bindings")

    def retrieve(self, constraint: str) -> None:
        raise ConfigurationError("Spooling needs the bindings")

    def query(self, constraint: str, attributes: Sequence[str]) -> list[Ad]:
        doing = f"query the schedd {self._pool.schedd or ''}".rstrip()
        return self._ads(doing, "condor_q", [*self._schedd(), "-allusers"], constraint, attributes)

    def history(self, constraint: str, attributes: Sequence[str], until: str) -> list[Ad]:
        options = [*self._schedd(), "-since", until]
        try:
            return self._ads("read the schedd's history", "condor_history", options, constraint, attributes)
        except ScheddError as error:
            if NO_HISTORY.search(str(error)):
                return []
            raise

    def act(self, action: str, constraint: str) -> None:
        tool = "condor_release" if action == RELEASE else "condor_rm"
        # The exit status is 1 when nothing matched, so the totals are what tells.
        _, out, err = self._run(tool, *self._schedd(), "-totals", "-reason", REASON, "-constraint", constraint)
        totals = _TOTALS.search(out)
        if not totals or int(totals.group(1)):
            raise schedd_error(f"{action} jobs", err or out)
        if int(totals.group(2)):
            raise AccessDenied(f"The schedd refused to {action} jobs: permission denied")

    def edit(self, constraint: str, attribute: str, value: str) -> None:
        code, out, err = self._run("condor_qedit", *self._schedd(), "-constraint", constraint, attribute, value)
        if code and "No jobs match" not in out + err:
            raise schedd_error("edit jobs", err or out)

    def machines(self, constraint: str, attributes: Sequence[str]) -> list[Ad]:
        return self._ads("query the collector", "condor_status", self._collector, constraint, attributes)
