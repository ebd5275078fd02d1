"""Lists HTCondor's submit commands and those that only we may set, and writes their values as submit text."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import re
from typing import Mapping

from .quoting import quote_environment
from .values import parse_boolean, parse_count, parse_duration, parse_size

BOOLEAN_COMMANDS = frozenset(
    """copy_to_spool docker_override_entrypoint encrypt_execute_directory nice_user noop_job preserve_relative_paths
    run_as_owner skip_filechecks stream_error stream_input stream_output transfer_container transfer_error
    transfer_executable transfer_input transfer_output use_scitokens use_x509userproxy want_graceful_removal
    want_io_proxy""".split()
)
EXPRESSION_COMMANDS = frozenset(
    """leave_in_queue on_exit_hold on_exit_hold_reason on_exit_hold_subcode on_exit_remove periodic_hold
    periodic_hold_reason periodic_hold_subcode periodic_release periodic_remove periodic_vacate rank require_gpus
    requirements retry_until""".split()
)
#: HTCondor takes these in seconds only.
DURATION_COMMANDS = frozenset(
    """allowed_execute_duration allowed_job_duration deferral_window job_lease_duration job_max_vacate_time
    keep_claim_idle max_job_retirement_time next_job_start_delay""".split()
)
_SIZE_UNITS = {"request_memory": "m", "request_disk": "k", "gpus_minimum_memory": "m"}
#: Commands that no destination may give, and why.
RESERVED = {
    **dict.fromkeys(("executable", "arguments", "args"), "it comes from the job's command"),
    **dict.fromkeys(("initialdir", "iwd", "output", "error", "stdout", "stderr"), "it comes from the job"),
    **dict.fromkeys(("log", "user_log", "log_xml"), "the event log is how the job is followed"),
    **dict.fromkeys(("event_notes", "event_user_notes", "event_notes_attrs"), "the notes carry the job's tag"),
    **dict.fromkeys(("max_idle", "max_materialize"), "a batch is queued whole; use max_in_flight"),
    **dict.fromkeys(("queue", "include", "use", "if", "elif", "else", "endif", "warning"), "it is a keyword"),
    "hold": "the library uses that hold to keep a job from starting before its id is recorded",
}
#: More keys that no destination may give. A pattern sees the key without its underscores.
_UNSAFE = (
    (
        r"materializemaxidle|\+?jobmaterialize\w*|factory\..*",
        "it makes a job factory, whose jobs could start before their ids are recorded. Use max_in_flight",
    ),
    (r"shareclusters", "jobs that are submitted apart no longer share a cluster. Delete this setting"),
    (r"shell", "it would replace the job's command. Give `sh -c LINE` as the command"),
    (r"\+(out|err|args)|arguments2", "it would replace what comes from the job"),
    (r"\+?userlogusexml", "the event log is how the job is followed"),
    (r"step|process|\+?(procid|clusterid)|\+(qdate|lastjobstatus|lastholdreason\w*)", "HTCondor has to set it itself"),
)
#: The usual commands. A host may write them without `submit_`, and they are suggested for misspellings.
KNOWN_COMMANDS = frozenset(
    """accounting_group accounting_group_user batch_name checkpoint_exit_code concurrency_limits
    concurrency_limits_expr container_image container_service_names container_target_dir coresize cuda_version
    deferral_time description docker_image docker_network_type docker_pull_policy email_attributes environment getenv
    gpus_maximum_capability gpus_minimum_capability gpus_minimum_runtime grid_resource image_size input
    job_ad_information_attrs job_machine_attrs kill_sig machine_count max_retries max_transfer_input_mb
    max_transfer_output_mb notification notify_user output_destination priority remote_initialdir request_cpus
    request_gpus scitokens_file should_transfer_files stack_size success_exit_code transfer_checkpoint_files
    transfer_input_files transfer_output_files transfer_output_remaps transfer_plugins universe use_oauth_services
    when_to_transfer_output x509userproxy retry_request_disk retry_request_memory_increase retry_request_memory_max
    checkpoint_destination deferral_prep_time erase_output_and_error_on_restart hold_kill_sig kill_sig_timeout
    output_directory public_input_files remove_kill_sig""".split()
).union(BOOLEAN_COMMANDS, EXPRESSION_COMMANDS, DURATION_COMMANDS, _SIZE_UNITS)
#: HTCondor has these commands too, so they get no warning.
RARE_COMMANDS = frozenset(
    """batch_extra_submit_args batch_id batch_project batch_queue batch_runtime container_is_common core_size
    cron_day_of_month cron_day_of_week cron_hour cron_minute cron_month cron_prep_time cron_window dagman_log
    delegate_job_gsi_credentials_lifetime docker_send_credentials dont_encrypt_input_files dont_encrypt_output_files
    encrypt_input_files encrypt_output_files env get_env jar_files job_machine_attrs_history_length jobset load_profile
    manifest manifest_dir match_list_length mount_under_scratch node_count noop_job_exit_code noop_job_exit_signal prio
    primary_unix_group rendezvousdir send_credential skip_if_dataflow starter_debug starter_log stdin
    ulog_execute_attrs use_scitoken want_job_networking""".split()
)
#: HTCondor lets these attributes replace commands that we add to or judge by. They are read as the commands.
COMMAND_OF_ATTRIBUTE = {
    "requirements": "requirements",
    "leavejobinqueue": "leave_in_queue",
    **{f"request{resource}": f"request_{resource}" for resource in ("cpus", "gpus", "memory", "disk")},
}
_BARE_SIZE_UNITS = {
    **_SIZE_UNITS,
    "retry_request_disk": "k",
    "retry_request_memory_increase": "m",
    "retry_request_memory_max": "m",
}

# An attribute would silently replace what the submission protocol relies on.
_RESERVED_ATTRIBUTE = re.compile(
    r"(?i)PulsarLike\w*|JobStatus|HoldReason\w*|Periodic(Hold\w*|Release|Remove)|UserLog|Arguments|Environment|Cmd|Iwd"
)
_EXPRESSION = re.compile(r"(?i)[(*+?]|\w\s*/\s*\d|^(my|target)\.")


@functools.lru_cache(maxsize=1024)
def why_unsafe(key: str) -> str:
    """Say why a key must not reach HTCondor. The answer is empty for a key that may, or that is in RESERVED."""
    squashed = key.lower().replace("_", "").replace("-", "")
    return next((reason for pattern, reason in _UNSAFE if re.fullmatch(pattern, squashed)), "")


def check_command(key: str) -> None:
    if not re.fullmatch(r"(\+[A-Za-z_]\w*|[A-Za-z_][\w.]*)", key) or not key.isascii():
        raise ValueError("not the name of a setting, a submit command or a +Attribute")
    if key in RESERVED or why_unsafe(key):
        raise ValueError(f"cannot be set here: {RESERVED.get(key) or why_unsafe(key)}")
    if key.startswith("pl_"):
        raise ValueError("cannot be set here: names that start with pl_ carry the jobs of a batch")
    if key[0] == "+" and _RESERVED_ATTRIBUTE.fullmatch(key[1:]):
        raise ValueError("cannot be set as an attribute: use the submit command, if it has one")


def check_enclosable(expression: str) -> None:
    """Refuse an expression such as `a) || (b`, which would escape from the parentheses that we put around it."""
    code = re.sub(r""" "(?:[^"\\]|\\.)*" | '(?:[^'\\]|\\.)*' | /\*.*?\*/ """, "", expression, flags=re.VERBOSE)
    depths = [0, *itertools.accumulate(1 if mark == "(" else -1 for mark in re.findall("[()]", code))]
    # HTCondor refuses the other unbalanced ones itself, in its own words.
    if min(depths) < 0 and (depths[-1] == 0 or "//" in code):
        raise ValueError("it closes a parenthesis that it has not opened")


def with_units(key: str, text: str) -> str:
    """Give each bare size in a command's value its unit, which a pool with SUBMIT_REQUEST_MISSING_UNITS demands."""
    if key in _BARE_SIZE_UNITS and re.fullmatch(r"[\w., ]+", text):
        return re.sub(r"(?<![^, ])[\d.]+(?= *(?:,|$))", r"\g<0>" + _BARE_SIZE_UNITS[key].upper(), text)
    return text


def command_value(key: str, value: object) -> str:
    """Write a value, given as JSON data, as submit-file text. The text is empty if the value asks for nothing."""
    if isinstance(value, (list, tuple)) and key.endswith(("_files", "_attrs", "_limits", "getenv")):
        value = ", ".join(map(str, value))
    if isinstance(value, Mapping) and key == "environment":
        value = quote_environment({str(name): _plain(item) for name, item in value.items()}) if value else ""
    text = _plain(value).strip()
    if key in EXPRESSION_COMMANDS:
        text = " ".join(line.strip() for line in text.split("\n"))
    if re.search("[\n\r\0\ud800-\udfff]", text):
        raise ValueError("a submit command cannot hold a line break, a NUL or bytes that are not UTF-8")
    if text and key == "success_exit_code" and "$(" not in text:
        if not re.fullmatch(r"\d{1,3}(\.0*)?", text) or parse_count(text) > 255:
            raise ValueError("expected an exit code from 0 to 255")
        return str(parse_count(text))
    if text and not _EXPRESSION.search(text):
        if key in ("request_cpus", "request_gpus"):
            return str(parse_count(text) or "")
        if key in _SIZE_UNITS:
            return str(parse_size(text, _SIZE_UNITS[key]))
        if key in DURATION_COMMANDS:
            return str(math.ceil(parse_duration(text)))
    if key in BOOLEAN_COMMANDS and "(" not in text:
        return str(parse_boolean(text)).lower()
    # YAML reads an unquoted YES or NO as a boolean, and HTCondor wants its own word for each.
    yes, no = {"should_transfer_files": ("YES", "NO"), "notification": ("Always", "Never")}.get(key, ("true", "false"))
    if key in ("should_transfer_files", "notification", "getenv"):
        with contextlib.suppress(ValueError):
            return yes if parse_boolean(text) else no
    return text


def _plain(value: object) -> str:
    if not isinstance(value, (str, int, float)):
        raise ValueError("expected a single value")
    return str(value).lower() if isinstance(value, bool) else str(value)
