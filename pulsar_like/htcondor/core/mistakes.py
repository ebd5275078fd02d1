"""Recognizes keys that would not do what their writer meant. HTCondor itself accepts any key without a word."""

from __future__ import annotations

import functools
import re
from typing import Any, Iterable, Mapping

from .commands import KNOWN_COMMANDS, RARE_COMMANDS, RESERVED, why_unsafe
from .settings import SETTINGS, canonical_key, is_empty, own_settings, prefixed
from .values import excerpt

MACRO = re.compile(r"\$\w*\(([\w.]+)[^()]*\)")
# Each of these is compared with every known key, so of thousands only the first ones are.
_MOST_COMPARED = 500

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


def _is_known(name: str) -> bool:
    listed = any(name in names for names in (SETTINGS, KNOWN_COMMANDS, RARE_COMMANDS, RESERVED))
    return listed or name[:1] == "+" or bool(_KNOWN_FAMILIES.fullmatch(name) or why_unsafe(name))


@functools.lru_cache(maxsize=1024)
def _closest(name: str) -> str:
    """Return the known key of which an unknown one looks like a misspelling, or an empty string."""
    from difflib import get_close_matches

    matches = get_close_matches(name[:60], sorted({*SETTINGS, *KNOWN_COMMANDS}), 1, 0.85)
    # No submit command starts like this, so any setting of the family is a better guess than none.
    if not matches and re.match("(ht)?condor", name):
        matches = get_close_matches(name[:60], sorted(key for key in SETTINGS if key.startswith("htcondor_")), 1, 0)
    return "".join(matches)


def is_deliberate(key: str) -> bool:
    """Whether a key is to be sent as it is. A misspelt name of the pool never is: jobs would go to another pool."""
    return prefixed(key) and not canonical_key(key).startswith("htcondor_")


def key_mistakes(settings: Mapping[str, Any], others: Iterable[object] = (), strict: bool = True) -> dict[str, str]:
    """Say what is wrong with each key that is misspelt, does nothing or, if `strict`, is not known at all.

    A key that these values or the `others` use as a macro is the user's own, and may have any name.
    """
    texts = (value for value in (*settings.values(), *others) if isinstance(value, str))
    macros = {name.lower() for text in texts for name in MACRO.findall(text)}
    found, compared = {}, 0
    for key, value in settings.items():
        name = canonical_key(key)
        if isinstance(value, str) and re.search(r"(?i)\bJobDurationSeconds\b", value):
            found[key] = f"{excerpt(str(key))} uses JobDurationSeconds, which no job has. Use request_walltime."
        elif not (is_empty(value) or name in macros or _is_known(name)):
            compared += 1
            found[key] = _unknown_key(str(key), name, _closest(name) if compared <= _MOST_COMPARED else "", strict)
    return {key: message for key, message in found.items() if message}


def _unknown_key(key: str, name: str, closest: str, strict: bool) -> str:
    written = excerpt(key)
    if name in _USELESS:
        return f"{written} does nothing in HTCondor. {_USELESS[name]}."
    problem = f"{written} is neither a setting nor a known submit command."
    if prefixed(key):
        return closest and f"{problem} Did you mean submit_{closest}?"
    meant = _SYNONYMS.get(re.sub("^request_?", "", name), closest)
    way_out = "" if name.startswith("htcondor_") else f" To send it as it is, write submit_{written}."
    if meant:
        return f"{problem} Did you mean {meant}?{way_out}"
    # A `request_` or `require_` key names a site's own resource.
    return problem + way_out if strict and not name.startswith(("request_", "require_")) else ""


def stray_settings(section: Mapping[str, Any]) -> list[str]:
    """Return a message for each key that `own_settings` leaves to the host, although it looks meant for us."""
    ours = own_settings(section)
    theirs = {key: value for key, value in section.items() if key not in ours and not is_useless(key)}
    return list(key_mistakes(theirs, ours.values(), strict=False).values())


def is_useless(key: str) -> bool:
    """Whether a key does nothing in HTCondor. In a host's configuration it may be meant for the host."""
    return canonical_key(key) in _USELESS


def already_accepted(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored settings in a form that is not refused, and that sends what they sent when they were stored."""
    mistakes, kept = key_mistakes(settings), {}
    for key, value in settings.items():
        if key in mistakes and is_deliberate(f"submit_{key}"):
            kept[key if prefixed(key) else f"submit_{key}"] = value
        elif key not in mistakes and not why_unsafe(canonical_key(key)):
            kept[key] = value
    return kept
