"""Running the pulsar-like command as a user does."""

import json
import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "pulsar_like.cli"]


def start(*arguments, program=COMMAND, home=None, **options):
    env = {**os.environ, "PULSAR_LIKE_HOME": str(home)} if home else None
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": env}
    return subprocess.Popen([*program, *map(str, arguments)], **{**pipes, **options})


def finish(process, code=0):
    """Its stdout and stderr. A `code` of None allows any."""
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    assert code in (None, process.returncode) and "Traceback" not in str(err), (process.returncode, out, err)
    return out, err


def cli(*arguments, code=0, **options):
    return finish(start(*arguments, **options), code)


def cli_json(command, *arguments, **options):
    return json.loads(cli(command, "--json", *arguments, **options)[0])
