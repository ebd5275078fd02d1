"""What must stay true of durable jobs. These checks see the whole store after each write."""

import json

from pulsar_like.htcondor import CANCELLED, COMPLETE
from pulsar_like.stores import JobRecord, Subjob, stages

from .checks import Checks, require, row_of


class JobChecks(Checks):
    def __init__(self, schedds):
        super().__init__(schedds)
        #: The records by name and the rows by key, as the store has them.
        self.records, self.rows = {}, {}
        #: By a job's name, each list of commands that has been asked for.
        self.asked = {}
        #: By a job's uid, what `_finished` was whenever a cancel of it began.
        self._job_cancels = {}
        #: The ids that have been in the store while their job was free to be sent.
        self._free_ids = set()
        self._forgotten_names = set()
        self._decoded = {}

    def stored(self, db, note):
        with self.noting():
            before, self.records = self.records, {}
            for (data,) in db.execute("SELECT data FROM named_jobs"):
                if data not in self._decoded:
                    record = self._decoded[data] = JobRecord.decode(data)
                    note("    job", record.name, {field: getattr(record, field) for field in _SHOWN})
                self.records[self._decoded[data].name] = self._decoded[data]
            uids = {record.uid for record in self.records.values()}
            for record in before.values():
                if record.uid not in uids:
                    self._forgotten(record)
            old_rows, self.rows = self.rows, {}
            for row in db.execute("SELECT * FROM subjobs WHERE length(job) = 16"):
                if row[1] in uids:
                    old = old_rows.get(row[0])
                    self.rows[row[0]] = new = old if old == row else Subjob._make(row)
                    if new is not old:
                        note("    row", new.position, new.stage, new.attempt())
                        self._row_written(old, new)
            for key, row in old_rows.items():
                require(key in self.rows or row.job not in uids, "attempt lost", "{} is gone", row)
            for record in self.records.values():
                if not record.changing:
                    self._is_whole(record)
                if not record.waiting_for:
                    self._may_be_sent(record)

    def rows_of(self, record):
        rows = (row for row in self.rows.values() if row.job == record.uid and row.position >= 0)
        return sorted(rows, key=lambda row: row.position)

    def cancelling_job(self, uid):
        self._job_cancels.setdefault(uid, []).append(set(self._finished))

    def _row_written(self, old, new):
        attempt, key = new.attempt(), new.key
        if new.tag and not (old and old.tag and old.id == new.id):
            require(new.id in self._free_ids, "stage started early", "{} is sent while its job waits", new.id)
        if new.stage in stages.LIVE:
            require(new.files, "stale result", "{} is in the queue, and has no fingerprint", new.id)
        # An attempt that was cancelled before it was sent leaves no trace, and its number is used again.
        if old and old.id != new.id and not old.tag and old.attempt().status.state == CANCELLED:
            self.outcomes.pop((key, old.attempt_number()), None)
        self._cancels[key] += self._job_cancels.get(new.job, ())
        if new.stage == stages.REPLACED:
            self.cancelling([key])
        elif new.position < 0:  # Nobody sees the outcome of a dropped row, so its log is not read first.
            self._cancels[key].append(set())
        history = [status.external_id for status in (*attempt.earlier, attempt.status)]
        for (row, number), proc in self.procs.items():
            if row == key:
                kept = history[number - 1 : number] == [proc.external_id]
                require(kept, "attempt lost", "{} was attempt {}, and the row now has {}", proc, number, history)
        self.written(attempt)
        proc = self.procs.get((key, attempt.status.attempt))
        if proc and new.position >= 0 and new.stage != stages.REPLACED:
            same = proc.command[1:] == json.loads(new.spec)["command"][1:]
            require(same, "stale result", "{} ran {}, and stands for {}", proc, proc.command, new.spec)

    def _is_whole(self, record):
        rows = self.rows_of(record)
        found = [(row.position, row.fields()["command"]) for row in rows]
        whole = len(rows) == record.size and any(found == list(enumerate(asked)) for asked in self.asked[record.name])
        require(whole, "half an update", "{} has the rows {}", record.name, found)

    def _may_be_sent(self, record):
        """While a job does not wait, each job before it is complete, or has a change that is going to make it wait."""
        self._free_ids.update(row.id for row in self.rows.values() if row.job == record.uid)
        require(not record.recheck, "stale result", "{} is never checked again", record.name)
        for parent in [self.records[name] for name in record.after if name not in self._forgotten_names]:
            if not parent.changing:
                states = {stages.STATE_OF[row.stage] for row in self.rows_of(parent)}
                detail = "{} does not wait, and {} is {}"
                require(states == {COMPLETE}, "stage started early", detail, record.name, parent.name, states)

    def _forgotten(self, record):
        self._forgotten_names.add(record.name)
        live = [proc for proc in self.procs.values() if proc.job_id.startswith(record.uid) and not proc.ended]
        require(not live, "job left behind", "{} are in the queue, and their job has been forgotten", live)

    def started(self, proc):
        super().started(proc)
        for other in self.procs.values():
            if other is not proc and other["NumJobStarts"] and row_of(other.job_id) == row_of(proc.job_id):
                require(other["Out"] != proc["Out"], "output lost", "{} overwrites the output of {}", proc, other)


_SHOWN = ("uid", "version", "changing", "waiting_for", "recheck", "submitter", "listener", "interrupted")
