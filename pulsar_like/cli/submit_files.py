"""Recognizes an HTCondor submit file or DAG that was given as the command, and says how to express it here."""

import contextlib
import os

from ..htcondor import ConfigurationError

_SUBMIT_FILE = """is an HTCondor submit file, and the command has to be the program itself. Write its lines as options:
  executable, arguments            -- ./program ARG...
  request_cpus, request_memory     --cpus 4 --memory 8G
  output, error                    --stdout PATH --stderr PATH
  transfer_input_files             --input FILE, and --output FILE for what comes back
  queue x from list.txt            --each list.txt, with {} for $(x)
  queue x,y from rows.csv          --table rows.csv, with a header, and {x} for $(x)
  any other command                --set KEY=VALUE
Or give the file to condor_submit, and its log to `pulsar-like explain`."""
_DAG = """is a DAGMan file, and the command has to be a program. Submit each stage as a named job:
  JOB a a.sub                      pulsar-like submit --name a -- ./program ARG...
  PARENT a b CHILD c               pulsar-like submit --name c --after a --after b -- ./program ARG...
  nodes that differ only in VARS   one job with --table rows.csv, and {x} for $(x)
  a rescue DAG                     pulsar-like retry NAME
Or give the file to condor_submit_dag."""
_ADVICE = {".sub": _SUBMIT_FILE, ".submit": _SUBMIT_FILE, ".dag": _DAG}


def refuse_submit_file(program: str) -> None:
    advice = _ADVICE.get(os.path.splitext(program)[1].lower())
    if advice and not _is_program(program):
        raise ConfigurationError(f"{program} {advice} Nothing was submitted.")


def _is_program(path: str) -> bool:
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read(4).startswith((b"#!", b"\x7fELF"))
    return False
