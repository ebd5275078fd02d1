"""A pool with a real condor_credd, and the programs that a site would give it."""


def credd_config(directory):
    """Return the lines that start a credd, which keeps Kerberos tickets and OAuth tokens under `directory`."""
    for name in ("krb", "oauth"):
        (directory / name).mkdir(mode=0o700)
    (directory / "secret").touch(0o600)
    (directory / "secret").write_text("secret")
    return [
        "DAEMON_LIST = $(DAEMON_LIST) CREDD",
        "CREDD_ADDRESS_FILE = $(RUN)/credd.address",
        "CREDD_ARGS =",
        "SEC_DEFAULT_ENCRYPTION = REQUIRED",
        # Only the credd knows the directories. A schedd that knew them would wait for a credmon, and there is none.
        f"CREDD.SEC_CREDENTIAL_DIRECTORY_KRB = {directory}/krb",
        f"CREDD.SEC_CREDENTIAL_DIRECTORY_OAUTH = {directory}/oauth",
        "CREDD_POLLING_TIMEOUT = 0",
        "CREDMON_WEB_PREFIX = https://ap.example.org",
        "BOX_CLIENT_ID = id",
        f"BOX_CLIENT_SECRET_FILE = {directory}/secret",
        "BOX_RETURN_URL_SUFFIX = /return/box",
        "BOX_AUTHORIZATION_URL = https://box.example.org/authorize",
        "BOX_TOKEN_URL = https://box.example.org/token",
    ]


def producer(path, line="echo ticket"):
    """Write a credential producer, and return the line that configures it."""
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)
    return f"SEC_CREDENTIAL_PRODUCER = {path}"


def tickets(directory):
    return [path.read_text() for path in (directory / "krb").glob("*.cred")]
