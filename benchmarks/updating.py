"""An update of very many complete rows, of which one has a changed input. Each update is a whole command."""

import os
from pathlib import Path

from support import pools
from support.commands import COMMAND
from support.large import give_outcomes

from pulsar_like import Client

from .scaling import Cost, cost_of
from .submitting import bench

SHARED_BYTES = 10 * 1000**3


def one_changed(store: str, rows: int, repeat: int) -> tuple[list[Cost], list[Cost]]:
    """Return the costs without and with a large input that all rows share.

    The rows are sent to a real schedd, which gives them their fingerprints. Their outcomes are written, not run.
    """
    with bench() as here:
        directory = here.directory / "project"
        (directory / "in").mkdir(parents=True)
        here.options["cwd"] = directory
        for row in range(rows):
            (directory / f"in/{row}").write_text(f"{row}\n")
        (directory / "sheet.csv").write_text("\n".join(("sample", *map(str, range(rows)))))
        (directory / "shared").touch()
        os.truncate(directory / "shared", SHARED_BYTES)
        costs = []
        for name, shared in (("own", ()), ("shared", ("--input", "shared"))):
            options = ["--store", store, "--name", name, "--update", "--table", "sheet.csv", "--key", "sample", *shared]
            command = [*COMMAND, "submit", *options, "--input", "in/{sample}", "--", "/bin/cat", "in/{sample}"]
            here.run(*command)
            costs.append([])
            with Client(store=store, recover=False) as client:
                job = client.job(name)
                give_outcomes(job, range(rows))
                here.pool.run("condor_rm", "-all")
                pools.assert_empty(here.pool)
                for row in range(repeat):
                    Path(directory, f"in/{row}").write_text(f"changed for {name}\n")
                    costs[-1].append(cost_of(here, command))
                    if job.counts != {"queued": row + 1, "complete": rows - row - 1}:
                        raise RuntimeError(f"The update has left {job.counts}")
    return costs[0], costs[1]
