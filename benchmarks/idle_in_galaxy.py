"""A real Galaxy with our runner watches 1,500 idle jobs under `ulimit -n 1024`. Run it in Galaxy's environment.

One job comes through Galaxy's API. The others are real jobs in the queue, each with its directory, record and log,
whose rows in Galaxy's database are copies of that one's. Galaxy takes them up as it does after any restart.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "test"))

from hosts.galaxy_server import OURS, Galaxy
from support import pools, wait_for

from pulsar_like.htcondor.embed.scripts import Script, ScriptEngine, cluster_id
from pulsar_like.sandbox import Sandbox


def external_ids(galaxy, state):
    statement = "SELECT job_runner_external_id FROM job WHERE state = ? AND job_runner_external_id IS NOT NULL"
    return sorted(int(found) for (found,) in galaxy.query(statement, state))


def multiply(galaxy, count):
    """Add jobs 2 to `count`."""
    settings = {"htcondor_config": galaxy.pool.config_file, "outage_grace": 60}  # So `start` waits for the id.
    engine = ScriptEngine(str(galaxy.directory / "removals"), settings)
    rows = []
    for number in range(2, count + 1):
        directory = galaxy.directory / f"data/jobs_directory/{number // 1000:03}/{number}"
        directory.mkdir(parents=True)
        files = [directory / f"galaxy_{number}.{suffix}" for suffix in ("sh", "o", "e", "condor.log", "ec")]
        files[0].write_text("#!/bin/sh\n")
        rows.append([number, cluster_id(engine.start(Script(str(number), str(directory), *map(str, files)), {}))])
    engine.shutdown()
    columns = {name for _, name, *_ in galaxy.query("PRAGMA table_info(job)")} - {"id", "job_runner_external_id"}
    names = ", ".join(f'"{name}"' for name in columns)
    galaxy.query(
        f"INSERT INTO job (id, job_runner_external_id, {names}) SELECT json_extract(value, '$[0]'),"
        f" json_extract(value, '$[1]'), {names} FROM json_each(?), (SELECT {names} FROM job)",
        json.dumps(rows),
    )


def watch(galaxy, seconds):
    """Galaxy's CPU seconds for each second, and the most descriptors that it had open."""

    def cpu():
        fields = Path(f"/proc/{galaxy.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    began, before, most = time.monotonic(), cpu(), 0
    while time.monotonic() < began + seconds:
        most = max(most, len(os.listdir(f"/proc/{galaxy.pid}/fd")))
        time.sleep(0.05)
    return {"cpu_per_second": round((cpu() - before) / (time.monotonic() - began), 3), "descriptors": most}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1500)
    parser.add_argument("--seconds", type=float, default=200, help="to watch for; the schedd is asked every 180")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as here, Sandbox(config=pools.NO_STARTD) as pool, Galaxy(here, pool) as galaxy:
        galaxy.add("idle", "true")
        galaxy.start({"htcondor": OURS}, open_files=1024).submit("idle")
        wait_for(lambda: external_ids(galaxy, "queued"), 300)
        figures = {"1 job": watch(galaxy, 20)}
        galaxy.stop()
        multiply(galaxy, options.jobs)

        galaxy.start({"htcondor": OURS}, open_files=1024)
        assert "1024" in next(line for line in open(f"/proc/{galaxy.pid}/limits") if "open files" in line).split()
        galaxy.submit("idle")
        wait_for(lambda: len(external_ids(galaxy, "queued")) == options.jobs + 1, 600, "a new job to be queued")
        figures[f"{options.jobs} jobs"] = watch(galaxy, options.seconds)
        assert galaxy.state("idle") == "queued"
        queued = external_ids(galaxy, "queued")
        assert queued == sorted(ad["ClusterId"] for ad in pools.queue(pool, "JobStatus == 1"))
        assert len(queued) == options.jobs + 1

        # Galaxy is really watching: it notices a removal anywhere among them, and fails no other.
        removed = queued[::-50]
        pool.run("condor_rm", *map(str, removed))
        wait_for(lambda: external_ids(galaxy, "error") == sorted(removed), 600, "the removals to be noticed")
        assert len(external_ids(galaxy, "queued")) == len(queued) - len(removed)
        assert "Too many open files" not in galaxy.log()
        print(json.dumps(dict(figures, removals_noticed=len(removed))))


if __name__ == "__main__":
    main()
