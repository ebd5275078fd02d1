"""Recognizes keys that would not do what their writer meant. HTCondor itself accepts any key without a word.

The functions take canonical names (see `destination.canonical_key`), and the names of our own settings.
"""

from __future__ import annotations

import functools
import re
from typing import Iterable, Mapping

from .commands import KNOWN_COMMANDS, RARE_COMMANDS, RESERVED

MACRO = re.compile(r"\$\w*\(([\w.]+)[^()]*\)")

#: The keys that are left out of the submit description, and why. A pattern sees the key without its underscores.
_DROPPED = (
    (
        r"materializemaxidle|\+?jobmaterialize\w*|factory\..*",
        "it makes a job factory, whose jobs could start before their ids are recorded. Use max_in_flight",
    ),
    (r"shell", "it would replace the job's command. Give `sh -c LINE` as the command"),
    (r"\+(out|err|args)|arguments2", "it would replace what comes from the job"),
    (r"\+?userlogusexml", "the event log is how the job is followed"),
    (r"step|process|\+?(procid|clusterid)|\+(qdate|lastjobstatus|lastholdreason\w*)", "HTCondor has to set it itself"),
)
#: The keys that HTCondor ignores, though people expect something of them, and what to do instead.
_USELESS = {
    "user": "Jobs run as the account that submits them. For accounting, use accounting_group_user",
    "native_specification": "Write each submit command as a key of its own",
    **dict.fromkeys(("initial_dir", "job_iwd", "cwd"), "The directory comes from the job"),
    **dict.fromkeys(("cmd", "command"), "The program comes from the job's command"),
    **dict.fromkeys(("max_in_flight", "keep_going", "batch_size"), "It is an option of the submission, not a setting"),
    "num_concurrent_jobs": "It is for the type local. On a pool, use max_in_flight",
}
#: The words that other schedulers and tools use, with or without `request_` before them.
_SYNONYMS = {
    word: meant
    for meant, words in {
        "request_memory": "memory mem ram mem_mb memory_mb",
        "request_cpus": "cpus cpu cores ncpus num_cpus threads cpus_per_task",
        "request_gpus": "gpus gpu ngpus num_gpus",
        "request_disk": "disk disk_mb",
        "request_walltime": "walltime wall_time time time_limit runtime max_runtime",
        "htcondor_schedd": "schedd schedd_name",
        "htcondor_collector": "collector pool",
        "htcondor_config": "config condor_config",
    }.items()
    for word in words.split()
}
_KNOWN_FAMILIES = re.compile(
    r"(arc|aws|azure|cloud|ec2|gce|gs|java_vm|s3|tool_daemon|vm|xen)_.*|.*_(container_port|oauth_permissions|oauth_resource).*"
)


def why_dropped(name: str) -> str:
    """Say why a key must not reach HTCondor. The answer is empty for a key that may."""
    squashed = name.lower().replace("_", "").replace("-", "")
    return next((reason for pattern, reason in _DROPPED if re.fullmatch(pattern, squashed)), "")


def is_known(name: str, settings: frozenset[str]) -> bool:
    """Whether the name is one of our settings, a submit command or an attribute."""
    listed = any(name in names for names in (settings, KNOWN_COMMANDS, RARE_COMMANDS, RESERVED))
    return listed or name[:1] == "+" or bool(_KNOWN_FAMILIES.fullmatch(name))


@functools.lru_cache(maxsize=1024)
def intended_key(name: str, settings: frozenset[str]) -> str:
    """Return the known key that an unknown one was probably meant to be, or an empty string."""
    if is_known(name, settings) or len(name) > 60:
        return ""
    synonym = _SYNONYMS.get(re.sub("^request_?", "", name))
    if synonym:
        return synonym
    from difflib import get_close_matches

    matches = get_close_matches(name, sorted(settings | KNOWN_COMMANDS), 1, 0.85)
    # No submit command starts like this, so any setting of the family is a better guess than none.
    if not matches and re.match("(ht)?condor", name):
        matches = get_close_matches(name, sorted(key for key in settings if key.startswith("htcondor_")), 1, 0)
    return "".join(matches)


def key_mistake(key: str, name: str, settings: frozenset[str]) -> str:
    """Say what is wrong with a key, judged by its name alone. `key` is as it was written."""
    prefix = "submit_" * key.lower().startswith("submit_")
    if why_dropped(name):
        return f"{key} is ignored: {why_dropped(name)}."
    if name in _USELESS:
        return f"{key} does nothing in HTCondor. {_USELESS[name]}."
    if key.lower().startswith("submit_submit_"):
        return f"{key} has the prefix submit_ twice. Write submit_{name}."
    meant = intended_key(name, settings)
    return meant and f"{key} is neither a setting nor a known submit command. Did you mean {prefix}{meant}?"


def unused_key(key: str, name: str, settings: frozenset[str]) -> str:
    """Describe a key that is not known at all. A `request_` or `require_` key names a site's own resource."""
    if is_known(name, settings) or name.startswith(("request_", "require_")):
        return ""
    return (
        f"{key} is neither a setting nor a known submit command, and no value uses it as a macro."
        " HTCondor ignores it, unless your site defines it."
    )


def command_mistake(name: str, commands: Mapping[str, str]) -> str:
    """Say why a well-spelt command would have no effect among `commands`, whose names are in lower case."""
    if re.search(r"(?i)\bJobDurationSeconds\b", commands.get(name.lower(), "")):
        return f"{name} uses JobDurationSeconds, which no job has. Use request_walltime."
    attribute = "+" + name.replace("_", "")
    if name.startswith("request_") and name in commands and attribute in commands:
        written = "+" + name.title().replace("_", "")
        return f"{name} has no effect, because the attribute {written} replaces it. Give only {name}."
    return ""


def macros_used(values: Iterable[object]) -> set[str]:
    """Return the names, in lower case, that these values use as `$(name)`."""
    return {name.lower() for value in values if isinstance(value, str) for name in MACRO.findall(value)}
