"""Runs one of HTCondor's command-line tools, and reads the ads that it prints."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
from typing import Mapping, Sequence

from ..core.destination import ScheddRoute
from ..core.errors import ConfigurationError, ScheddError
from .base import Ad, client_environment
from .messages import schedd_error

_NO_JOBS = re.compile(r"(?m)^Total for query: 0 jobs")


class ToolRunner:
    """Takes the tools from `directory`, or else from PATH."""

    def __init__(self, route: ScheddRoute, directory: str = "") -> None:
        self._route = route
        self._directory = directory

    def run(
        self, tool: str, *arguments: str, feed: str = "", settings: Mapping[str, str] | None = None, timeout: float = 0
    ) -> tuple[int, str, str]:
        environment = client_environment(self._route.config)
        environment.update((f"_CONDOR_{name}", value) for name, value in (settings or {}).items())
        limit = f"{timeout:g} s (transfer_timeout)" if timeout else f"{self._route.timeout:g} s (htcondor_timeout)"
        try:
            done = subprocess.run(
                [os.path.join(self._directory, tool), *arguments],
                input=feed.encode(),
                capture_output=True,
                env=environment,
                cwd="/",
                timeout=timeout or self._route.timeout,
                start_new_session=True,
            )
        except FileNotFoundError:
            raise ConfigurationError(f"{tool} is not on PATH: install HTCondor's command-line tools") from None
        except subprocess.TimeoutExpired:
            raise ScheddError(f"{tool} did not answer within {limit}") from None
        except OSError as error:
            raise ScheddError(f"{tool} could not be run: {error}") from None
        out, err = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
        if done.returncode and re.search(r"(?i)Configuration Error", err):
            raise ConfigurationError(f"HTCondor cannot load its configuration ({self._route.config}): {err.strip()}")
        return done.returncode, out, err

    def ads(
        self,
        doing: str,
        command: list[str],
        constraint: str,
        attributes: Sequence[str],
        settings: Mapping[str, str] | None = None,
    ) -> list[Ad]:
        tool = command[0]

        def ask(question: str, *form: str) -> str:
            code, out, err = self.run(*command, "-constraint", question, *form, settings=settings)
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
