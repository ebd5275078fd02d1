"""Passes on the commands of a job that comes from a submit file, to which nothing is added but our own."""

from __future__ import annotations

import functools
import re

from ..core.commands import EXPRESSION_COMMANDS, check_command
from ..core.errors import ConfigurationError
from ..core.quoting import protect_end, quote_environment
from ..core.settings import canonical_key
from ..core.spec import JobSpec

#: A destination may not give these, but a submit file describes the whole job.
_OF_THE_JOB = re.compile(r"executable|arguments2?|shell|initialdir|output|error|log|log_xml")


@functools.lru_cache(maxsize=1024)
def check_name(name: str) -> None:
    """Raise ValueError if a submit file's command cannot be honoured."""
    if name == "dagman_log":
        raise ValueError("cannot be set here: that event log is how the job is followed")
    if not _OF_THE_JOB.fullmatch(name):
        check_command(name[len("submit_") :] if name.startswith("submit_event_") else name)


def verbatim_commands(spec: JobSpec) -> dict[str, str]:
    """Return the job's commands, less those that its settings replace. Raises ConfigurationError."""
    replaced, commands = {canonical_key(key).lower() for key in spec.settings}, {}
    for name, value in spec.submit_commands.items():
        try:
            check_name(name)
            if canonical_key(name) in EXPRESSION_COMMANDS or not value or re.search("[\n\r\0]", value):
                raise ValueError("is empty, holds a line break, or is an expression that belongs among the settings")
        except ValueError as error:
            raise ConfigurationError(f"The submit command {name} {error}") from None
        if name.lower() not in replaced:
            commands["My." + name[1:] if name[0] == "+" else name] = protect_end(value)
    if spec.env:
        commands["environment"] = quote_environment(spec.env, commands.get("environment", ""))
    return commands
