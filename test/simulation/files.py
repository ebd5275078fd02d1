"""A pipeline over real files is run to its end. Then, day by day, something is edited and clients make one update."""

import contextlib
import os
import re
from collections import Counter
from pathlib import Path

from pulsar_like import JobSpec
from pulsar_like.htcondor import COMPLETE, FAILURE_FILES, FAILURE_SUBMIT
from pulsar_like.jobs import leases, staleness

from .checks import Violation, require
from .job_checks import JobChecks
from .jobs import OUTAGES, ClientsSchedule
from .schedule import ENDINGS

STAGES = ("align", "count", "merge")
EDITS = ("edit_script", "edit_comment", "edit_input", "same_bytes", "new_row", "drop_row", "delete_output", "ask_more")


class FilesChecks(JobChecks):
    def _is_true(self, job_id, status, proc):
        """A row whose input is missing fails before it is sent. The schedule judges whether one may be missing."""
        if proc or status.failure != FAILURE_FILES:
            super()._is_true(job_id, status, proc)


class FilesSchedule(ClientsSchedule):
    """A row's command is a script, the files that it reads and the one that it writes."""

    checks_class = FilesChecks
    rare_events = ("crash", "crash", "freeze", "evict", "release_all", "toggle_outage", "fill_queue")

    def __init__(self, seed, directory):
        super().__init__(seed, directory)
        self.settings.update(skip_filechecks=False)
        self.project = Path(directory, "project")
        self.project.mkdir()
        #: Whether the first stage declares its inputs. If not, only their times tell who has changed them.
        self.declares_inputs = self.random.random() < 0.6
        self.samples, self.memory, self.edits = [], dict.fromkeys(STAGES, 100), 0
        #: By path, the simulated time at which each file was last written.
        self.written_at = {}
        #: What each proc that has started is going to write. It is None if an input was missing.
        self.results = {}
        #: The name and the text of each output that has been written, and that the user has not deleted.
        self.outputs = Counter()
        #: The stages that have been edited since all was last complete.
        self.edited = set(STAGES)
        for stage in STAGES:
            self.write(f"{stage}.sh", f"#!/bin/sh\n{stage}\n")
            (self.project / f"{stage}.sh").chmod(0o755)
        for _ in range(self.random.randint(1, 2)):
            self.new_row()

    def replacements(self):
        return [*super().replacements(), (staleness, "_changed_at", lambda path: self.written_at.get(path, 0))]

    def read(self, name):
        with contextlib.suppress(FileNotFoundError), open(os.path.join(self.project, name)) as file:
            return file.read()
        return None

    def write(self, name, text):
        path = os.path.join(self.project, name)
        with open(path, "w") as file:
            file.write(text)
        self.written_at[path] = self.world.timer.now()

    def rows(self, stage):
        """Return, by label, the files that each row reads and the file that it writes."""
        if stage == "merge":
            return {"all": ([f"{sample}.count" for sample in self.samples], "all.merge")}
        before = "in" if stage == "align" else "align"
        return {sample: ([f"{sample}.{before}"], f"{sample}.{stage}") for sample in self.samples}

    def work(self, stage):
        specs = []
        for label, (inputs, output) in self.rows(stage).items():
            spec = JobSpec([f"./{stage}.sh", *inputs, output], str(self.project), inputs=inputs, outputs=[output])
            if stage == "align" and not self.declares_inputs:
                spec = spec._replace(command=[spec.command[0], str(self.project / inputs[0]), output], inputs=())
            specs.append(spec._replace(label=label, settings={"request_memory": self.memory[stage]}))
        return specs

    # What the programs do.

    def begin_program(self, proc):
        script, *inputs, _ = proc.command
        self.results[proc] = _computed(self.read(script), list(map(self.read, inputs)))

    def end_program(self, proc):
        if self.results[proc] is None:
            return ENDINGS[1]
        output = proc.command[-1]
        self.write(output, self.results[proc])
        self.outputs[output, self.results[proc]] += 1
        manifest = re.search(r"manifest=([^;]*)\"$", proc.commands["transfer_output_remaps"])[1]
        Path(manifest).write_text(f"{output}\0")
        return ENDINGS[0]

    # What the user edits. Each returns the stages that are then to be updated.

    def edit_script(self):
        stage = self.random.choice(STAGES)
        self.write(f"{stage}.sh", f"#!/bin/sh\n{stage}{self.edits}\n")
        return [stage]

    def edit_comment(self):
        stage = self.random.choice(STAGES)
        self.write(f"{stage}.sh", f"{self.read(f'{stage}.sh')}# {self.edits}\n")
        return [stage]

    def edit_input(self):
        self.write(f"{self.random.choice(self.samples)}.in", f"reads{self.edits}")
        return ["align"]

    def same_bytes(self):
        name = f"{self.random.choice(self.samples)}.in"
        self.write(name, self.read(name))
        return ["align"]

    def new_row(self):
        self.edits += 1
        self.samples.insert(self.random.randint(0, len(self.samples)), f"s{self.edits}")
        self.write(f"s{self.edits}.in", f"reads{self.edits}")
        return STAGES

    def drop_row(self):
        if self.samples[1:]:
            self.samples.remove(self.random.choice(self.samples))
        return STAGES

    def delete_output(self):
        stage = self.random.choice(STAGES)
        _, output = self.random.choice(list(self.rows(stage).values()))
        if text := self.read(output):
            self.outputs[output, text] -= 1
            os.unlink(self.project / output)
        return [stage]

    def ask_more(self):
        stage = self.random.choice(STAGES)
        self.memory[stage] *= 2
        return [stage]

    # A day.

    def play(self):
        rng, fault_rate = self.random, self.world.fault_rate
        self.recover()
        days = rng.randint(1, 3)
        for day in range(days):
            was_complete, before = not self.edited, self.texts()
            edit = rng.choice(EDITS)
            if edit == "edit_input" and not (was_complete or self.declares_inputs):
                edit = "edit_script"  # A change to an undeclared file while its row runs counts as the row's own.
            self.edits += 1
            self.event(edit)
            self.world.timer.sleep(rng.choice((0.05, 5)))
            self.edited.update(getattr(self, edit)())
            self.world.timer.sleep(0.05)
            named, earlier = self.dry_run() if was_complete else None, set(self.results)
            self.world.fault_rate, self.most_spawned = fault_rate, self.spawned + 3
            self.interleave()
            if day == days - 1 or rng.random() < 0.6:
                self.recover()
                if was_complete:
                    self.check_runs(named, before, [proc for proc in self.results if proc not in earlier])
            else:
                self.event("edit in flight")
        self.check_queues(lambda: self.open_client().reconcile())

    def dry_run(self):
        with self.open_client() as client:
            rows = [row for stage in self.due() for row in client.dry_run(self.work(stage), name=stage)]
        self.event("dry run", [(row.job, row.label, row.reason) for row in rows])
        return [row for row in rows if not row.dropped]

    def due(self):
        return [stage for stage in STAGES if stage in self.edited]

    def update(self, client, stages):
        for stage in stages:
            after = STAGES[: STAGES.index(stage)][-1:] or None
            job = self.submit(client, stage, self.work(stage), update=True, after=after)
            self.world.note("UPDATES", stage, job.changes)

    def program(self, process):
        def use_client():
            client = self.open_client(recover=self.random.random() < 0.7)
            self.update(client, STAGES if self.random.random() < 0.3 else self.due())
            with contextlib.suppress(TimeoutError):
                client.job("merge").wait(timeout=self.random.choice((0.01, 1)))
            client.close(wait=False)

        self.attempt("update", self.due(), use_client, OUTAGES)

    def recover(self):
        """The same update is made once more, with no faults, and then the files have to be right."""
        self.stop_faults()
        self.land_all()
        self.world.timer.sleep(leases.SILENCE_SECONDS + 1)
        client = self.open_client()
        for stages in (self.due(), STAGES):  # The second is only for rows that the schedd has rejected.
            self.update(client, stages)
            reports = self.wait_for_all(client, ["merge"])
            require(reports, "job lost", "the pipeline never ends")
            if reports["merge"].state == COMPLETE:
                break
            self.event("second update")
            failures = {result.failure for stage in STAGES for result in client.job(stage)} - {None}
            require(failures == {FAILURE_SUBMIT}, "job lost", "the pipeline stops with {}", failures)
        else:
            raise Violation("job lost", "updates do not mend the pipeline")
        client.close()
        self.edited.clear()
        self.check_files()

    # What has to be true afterwards.

    def texts(self):
        return {name: self.read(name) for name in os.listdir(self.project)}

    def check_files(self):
        found = self.texts()
        expected = dict(found)
        for stage in STAGES:
            for inputs, output in self.rows(stage).values():
                expected[output] = _computed(found[f"{stage}.sh"], [expected[name] for name in inputs])
        require(found == expected, "stale result", "the files are {}, and not {}", found, expected)
        set_aside = Path(self.directory).glob("home/jobs/*/*.earlier/*/*")
        kept = Counter([*found.items(), *((path.name, path.read_text()) for path in set_aside)])
        require(not self.outputs - kept, "output lost", "{} are nowhere", self.outputs - kept)

    def check_runs(self, named, before, procs):
        """Exactly the rows that the dry run has named have run, once each."""
        expected = set()
        for row in named:
            inputs, output = self.rows(row.job)[row.label]
            if "unless" not in row.reason or any(before.get(name) != self.read(name) for name in inputs):
                expected.add(output)
        ran = sorted(proc.command[-1] for proc in procs)
        require(ran == sorted(expected), "wrong rows ran", "{} were written, and not {}", ran, sorted(expected))


def _computed(script, inputs):
    """Only the line after `#!` has an effect."""
    return None if None in inputs else f"{script.splitlines()[1]}({','.join(inputs)})"
