"""Writes a pool's directory: its configuration file, its tools and the daemons' own directories."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ._errors import SandboxError

CONFIG_FILE = "condor_config"
SUBDIRECTORIES = ("bin", "execute", "lock", "log", "run", "spool")
_LONGEST_PATH = 200

_TEMPLATE = """\
# Written afresh each time the sandbox starts.
RELEASE_DIR = {prefix}
LIBEXEC = {libexec}
LOCAL_DIR = {directory}
BIN = $(LOCAL_DIR)/bin
EXECUTE = $(LOCAL_DIR)/execute
LOCK = $(LOCAL_DIR)/lock
LOG = $(LOCAL_DIR)/log
RUN = $(LOCAL_DIR)/run
SPOOL = $(LOCAL_DIR)/spool
CONDOR_IDS = {uid}.{gid}
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD

# Nothing is shared with another HTCondor on this machine or in this account.
LOCAL_CONFIG_FILE =
LOCAL_CONFIG_DIR =
USER_CONFIG_FILE =
SEC_PASSWORD_DIRECTORY = $(RUN)/passwords
SEC_TOKEN_SYSTEM_DIRECTORY = $(RUN)/tokens
SEC_SYSTEM_KNOWN_HOSTS = $(RUN)/known_hosts
COLLECTOR_BOOTSTRAP_SSL_CERTIFICATE = False

# Every daemon listens on a free port of 127.0.0.1, and clients find it through its address file.
NETWORK_INTERFACE = 127.0.0.1
NETWORK_HOSTNAME = localhost
BIND_ALL_INTERFACES = False
ENABLE_IPV6 = False
USE_SHARED_PORT = False
CONDOR_HOST = 127.0.0.1
COLLECTOR_HOST = 127.0.0.1:0
COLLECTOR_ADDRESS_FILE = $(RUN)/collector.address
SCHEDD_ADDRESS_FILE = $(RUN)/schedd.address
UID_DOMAIN = localhost
FILESYSTEM_DOMAIN = localhost

# A job has the rights of whoever started the pool, so nobody else is let in.
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
SANDBOX_OWNER = $(USERNAME)@*/127.0.0.1
ALLOW_READ = $(SANDBOX_OWNER)
ALLOW_WRITE = $(SANDBOX_OWNER)
ALLOW_DAEMON = $(SANDBOX_OWNER)
ALLOW_NEGOTIATOR = $(SANDBOX_OWNER)
ALLOW_ADMINISTRATOR = $(SANDBOX_OWNER)

# No mail, no usage reports, no changes to the kernel's settings or to cgroups.
MAIL = /bin/true
PUBLISH_OBITUARIES = False
CONDOR_DEVELOPERS = NONE
CONDOR_DEVELOPERS_COLLECTOR = NONE
ENABLE_KERNEL_TUNING = False
BASE_CGROUP =
CREATE_CGROUP_WITHOUT_ROOT = False

# The same machine wherever it runs. Without cgroups, a policy has to hold jobs that outgrow their memory.
NUM_CPUS = 8
MEMORY = 8192
use POLICY : HOLD_IF_MEMORY_EXCEEDED

# Skip the probes that slow the startd's start.
RUNBENCHMARKS = False
DOCKER =
SINGULARITY = /bin/false
STARTD_DETECT_GPUS =
ENABLE_URL_TRANSFERS = False

# 25.14 otherwise stops matching an owner's jobs at the first that fits no slot.
NEGOTIATOR_RESOURCE_REQUEST_LIST_SIZE = 1

# A daemon that dies is back in a second, however often it happens.
MASTER_BACKOFF_CONSTANT = 1
MASTER_BACKOFF_FACTOR = 1
MASTER_BACKOFF_CEILING = 1

# Match, update and apply policy about once a second.
NEGOTIATOR_INTERVAL = 1
NEGOTIATOR_MIN_INTERVAL = 1
NEGOTIATOR_CYCLE_DELAY = 1
SCHEDD_INTERVAL = 2
SCHEDD_MIN_INTERVAL = 1
UPDATE_INTERVAL = 2
POLLING_INTERVAL = 1
PERIODIC_EXPR_INTERVAL = 1
PID_SNAPSHOT_INTERVAL = 1
STARTER_INITIAL_UPDATE_INTERVAL = 1
STARTER_UPDATE_INTERVAL = 1
SHADOW_QUEUE_UPDATE_INTERVAL = 2
"""

_BEFORE_25 = """
# Newer bindings fail FS authentication at these daemons unless this check is off.
SEC_FS_ENFORCE_CHANNEL_BINDING = False
"""


class Installation(NamedTuple):
    prefix: Path  # This directory holds bin and sbin.
    version: tuple[int, ...]


def check_path(path: Path, remedy: str) -> None:
    """Refuse a path that HTCondor would split, expand or cut short: its configuration has no quoting."""
    if odd := re.search(r"[^\w/.+@=~-]", str(path)):
        raise SandboxError(f"HTCondor cannot use {str(path)!r}, which contains {odd[0]!r}: {remedy}")
    if len(bytes(path)) > _LONGEST_PATH:
        raise SandboxError(f"HTCondor cannot use {path}, which is longer than {_LONGEST_PATH} bytes: {remedy}")


def populate(directory: Path, installation: Installation, extra: Sequence[str]) -> None:
    """Lay the directory out for a start. The queue, history and logs of an earlier run are kept."""
    for name in ("bin", "run"):
        shutil.rmtree(directory / name, ignore_errors=True)
    for name in SUBDIRECTORIES:
        (directory / name).mkdir(mode=0o700, exist_ok=True)
    prefix = installation.prefix
    # The tools are linked, because /usr/bin at the front of a client's PATH would hide its Python. The master is
    # left out, so that a sandbox started under that PATH does not take it for an installed one.
    tools = {tool.name: tool for place in ("sbin", "bin") for tool in (prefix / place).glob("condor_*")}
    for name in tools.keys() - {"condor_master"}:
        (directory / "bin" / name).symlink_to(tools[name])
    places = (prefix / "libexec/condor", prefix / "lib/condor/libexec")
    libexec = next((place for place in places if place.is_dir()), prefix / "libexec")
    text = _TEMPLATE.format(prefix=prefix, libexec=libexec, directory=directory, uid=os.getuid(), gid=os.getgid())
    if installation.version < (25,):
        text += _BEFORE_25
    (directory / CONFIG_FILE).write_text("\n".join([text, *extra, ""]), encoding="utf-8")
