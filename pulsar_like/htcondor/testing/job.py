"""One proc of a FakeSchedd: how its ad changes, and what it writes to its event log."""

from __future__ import annotations

import contextlib
import os
import re
import time
from typing import Any, Callable, Mapping

from ..core.holds import (
    HOLD_REASON_EXECUTE_DURATION,
    HOLD_REASON_JOB_DURATION,
    HOLD_REASON_JOB_POLICY,
    HOLD_REASON_SPOOLING,
    HOLD_REASON_SUBMITTED_ON_HOLD,
    HOLD_REASON_USER,
)
from ..core.markers import LAUNCHER_PREFIX
from ..eventlog import events
from ..submitfile.barrier import JOB_ATTRIBUTE
from .classads import Expression, Scope, is_true, parse
from .descriptions import split_arguments

#: The values of JobStatus.
IDLE, RUNNING, REMOVED, COMPLETED, HELD = 1, 2, 3, 4, 5
_STATES = {IDLE: "idle", RUNNING: "running", REMOVED: "removed", COMPLETED: "completed", HELD: "held"}
_HOLD_ATTRIBUTES = ("holdreason", "holdreasoncode", "holdreasonsubcode")
_DURATIONS = {"AllowedJobDuration": HOLD_REASON_JOB_DURATION, "AllowedExecuteDuration": HOLD_REASON_EXECUTE_DURATION}
_MATCHES = (
    "Requirements && TARGET.Cpus >= RequestCpus && TARGET.Memory >= RequestMemory && TARGET.Disk >= RequestDisk"
    " && MaxHosts =!= 0"
)
_SUBSTITUTION = re.compile(r"\$\$\((\w+)\)")
_ADDRESS = "<127.0.0.1:9618>"
_RUN_USAGE = [f"\tUsr 0 00:00:00, Sys 0 00:00:00  -  Run {side} Usage" for side in ("Remote", "Local")]
_TOTAL_USAGE = [line.replace("Run", "Total") for line in _RUN_USAGE]
_RUN_BYTES = ["0  -  Run Bytes Sent By Job", "0  -  Run Bytes Received By Job"]
_TOTAL_BYTES = [line.replace("Run", "Total") for line in _RUN_BYTES]


class FakeJob:
    """No program runs: a test says what happens. A step that HTCondor could not take raises AssertionError."""

    def __init__(
        self, commands: Mapping[str, str], ad: dict[str, Any], machine: Mapping[str, Any], now: Callable[[], float]
    ) -> None:
        #: The submit commands, with keys in lower case and macros expanded.
        self.commands = commands
        #: The attributes, with keys in lower case. `job["Name"]` evaluates one.
        self.ad = ad
        #: The id that HTCondor gave the job, such as "12.0", and the id that the engine's caller gave it.
        self.external_id = f"{ad['clusterid']}.{ad['procid']}"
        self.job_id: str = ad.get(JOB_ATTRIBUTE.lower(), self.external_id)
        self._machine = machine
        self._now = now

    def __repr__(self) -> str:
        return f"<FakeJob {self.job_id} ({self.external_id}), {self.state}>"

    def __getitem__(self, expression: str) -> Any:
        """Evaluate an attribute, or any expression, against the pool's machine. None stands for undefined."""
        return parse(expression).evaluate(Scope(self.ad, self._machine, self._now()))

    @property
    def command(self) -> list[str]:
        """The program and its arguments, as the job would get them."""
        arguments = split_arguments(self["arguments"] or "")
        if os.path.basename(self.ad["cmd"]).startswith(LAUNCHER_PREFIX):
            return arguments[2 * arguments[::2].index("--") + 1 :]
        return [self.ad["cmd"], *arguments]

    @property
    def state(self) -> str:
        """One of idle, running, held, completed and removed."""
        return _STATES[self.ad["jobstatus"]]

    @property
    def ended(self) -> bool:
        return self.ad["jobstatus"] in (COMPLETED, REMOVED)

    @property
    def can_start(self) -> bool:
        return self.ad["jobstatus"] == IDLE and is_true(self[_MATCHES])

    def start(self) -> None:
        """Match the job to the machine. It is held instead if it has a `$$(Name)` that the machine cannot fill in."""
        for name in ("Cpus", "Memory", "Disk"):
            wanted, offered = self[f"Request{name}"], self[f"TARGET.{name}"]
            fits = is_true(self[f"TARGET.{name} >= Request{name}"])
            self._require(fits, f"start: its Request{name} is {wanted}, and the machine has {offered}")
        self._require(self.can_start, f"start with the requirements {self._source('Requirements')}")
        for name in _SUBSTITUTION.findall(" ".join(value for value in self.ad.values() if type(value) is str)):
            if name.lower() not in self._machine:
                return self.hold(0, 0, f"Cannot expand $$ expression ({name}).")
        now, slot, memory = int(self._now()), self._machine["name"], self["RequestMemory"]
        self._enter(RUNNING, remotehost=slot, memoryprovisioned=memory, numjobstarts=self.ad["numjobstarts"] + 1)
        self.ad.update(jobcurrentstartdate=now, jobcurrentstartexecutingdate=now, remoteusercpu=0.0, remotesyscpu=0.0)
        self._log(events.EXECUTE, f"Job executing on host: {_ADDRESS}", f"SlotName: {slot}", f"Memory = {memory}")

    def finish(self, exit_code: int = 0, signal: int | None = None) -> None:
        """End the job's program with an exit code or by a signal. An idle job is started first."""
        if self.ad["jobstatus"] != RUNNING:
            self.start()
        self._require(self.ad["jobstatus"] == RUNNING, "finish")
        if signal is None:
            self.ad.update(exitbysignal=False, exitcode=exit_code)
            how = [f"(1) Normal termination (return value {exit_code})"]
        else:
            self.ad.update(exitbysignal=True, exitsignal=signal, exitcode=None)
            how = [f"(0) Abnormal termination (signal {signal})", "(0) No core file"]
        self.ad["numjobcompletions"] = self.ad.get("numjobcompletions", 0) + 1
        if is_true(self["OnExitHold"]):
            self._hold_by_policy("OnExitHold")
        elif self["OnExitRemove"] is False:
            self.evict()
        else:
            self._enter(COMPLETED, completiondate=int(self._now()))
            self._log(
                events.TERMINATED, "Job terminated.", *how, *_RUN_USAGE, *_TOTAL_USAGE, *_RUN_BYTES, *_TOTAL_BYTES
            )

    def evict(self) -> None:
        """Take the job off its machine. It is idle again."""
        self._require(self.ad["jobstatus"] == RUNNING, "be evicted")
        self._enter(IDLE)
        self._log(events.EVICTED, "Job was evicted.", "(0) CPU times", *_RUN_USAGE, *_RUN_BYTES)

    def hold(self, code: int = HOLD_REASON_USER, subcode: int = 0, reason: str = "") -> None:
        reason = reason or ("via condor_hold" if code == HOLD_REASON_USER else f"Held with code {code}")
        self._require(self.ad["jobstatus"] in (IDLE, RUNNING), "be held")
        self._enter(HELD, holdreason=reason, holdreasoncode=code, holdreasonsubcode=subcode)
        self.ad["numholds"] = self.ad.get("numholds", 0) + 1
        self._log(events.HELD, "Job was held.", reason, f"Code {code} Subcode {subcode}")

    def release(self, reason: str = "via condor_release") -> None:
        self._require(self.ad["jobstatus"] == HELD, "be released")
        self._enter(IDLE, releasereason=reason)
        self._log(events.RELEASED, "Job was released.", reason)

    def remove(self, reason: str = "via condor_rm") -> None:
        self._require(self.ad["jobstatus"] != REMOVED, "be removed")
        self._enter(REMOVED, removereason=reason)
        self._log(events.ABORTED, "Job was aborted.", reason)

    def enqueue(self, submitted_at: float, spool: bool) -> None:
        """The schedd calls this when it commits the job."""
        self.ad.update(jobstatus=IDLE, qdate=int(submitted_at), enteredcurrentstatus=int(submitted_at), numjobstarts=0)
        if spool:
            self.ad.update(jobstatus=HELD, holdreasoncode=HOLD_REASON_SPOOLING, holdreason="Spooling input data files")
        elif self.commands.get("hold", "").lower() == "true":
            reason = "submitted on hold at user's request"
            self.ad.update(jobstatus=HELD, holdreasoncode=HOLD_REASON_SUBMITTED_ON_HOLD, holdreason=reason)
        notes = filter(None, map(self.commands.get, ("submit_event_notes", "submit_event_user_notes")))
        self._log(events.SUBMIT, f"Job submitted from host: {_ADDRESS}", *notes, indent="    ")

    def apply_policy(self) -> None:
        """Act on the first of the job's limits and periodic expressions that is true, in the schedd's order."""
        status = self.ad["jobstatus"]
        for limit, code in _DURATIONS.items() if status == RUNNING else ():
            if is_true(self[f"time() - JobCurrentStartDate > {limit}"]):
                return self.hold(code, 0, f"The job exceeded its {limit} of {self[limit]} seconds")
        if status in (IDLE, RUNNING) and is_true(self["PeriodicHold"]):
            self._hold_by_policy("PeriodicHold")
        elif status == HELD and self.ad["holdreasoncode"] != HOLD_REASON_USER and is_true(self["PeriodicRelease"]):
            self.release(self._policy_reason("PeriodicRelease"))
        elif status != REMOVED and is_true(self["PeriodicRemove"]):
            self.remove(self._policy_reason("PeriodicRemove"))

    def _hold_by_policy(self, policy: str) -> None:
        subcode = self[f"{policy}SubCode"]
        self.hold(HOLD_REASON_JOB_POLICY, subcode if type(subcode) is int else 0, self._policy_reason(policy))

    def _policy_reason(self, policy: str) -> str:
        own = self[f"{policy}Reason"]
        default = f"The job attribute {policy} expression '{self._source(policy)}' evaluated to TRUE"
        return own if own and isinstance(own, str) else default

    def _source(self, attribute: str) -> str:
        value = self.ad[attribute.lower()]
        return value.text if isinstance(value, Expression) else str(value).lower()

    def _require(self, possible: bool, step: str) -> None:
        if not possible:
            raise AssertionError(f"Job {self.job_id} is {self.state}, and cannot {step}")

    def _enter(self, status: int, **attributes: Any) -> None:
        ad, now = self.ad, int(self._now())
        if ad["jobstatus"] == HELD:
            ad.update({f"last{name}": ad.pop(name) for name in _HOLD_ATTRIBUTES if name in ad})
        elif ad["jobstatus"] == RUNNING:
            ad.update(lastremotehost=ad.pop("remotehost"), lastremotewallclocktime=now - ad["jobcurrentstartdate"])
        ad.update(attributes, lastjobstatus=ad["jobstatus"], jobstatus=status, enteredcurrentstatus=now)

    def _log(self, number: int, title: str, *lines: str, indent: str = "\t") -> None:
        if "userlog" not in self.ad:
            return
        now = self._now()
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(now))
        header = f"{number:03} ({self.ad['clusterid']:03}.{self.ad['procid']:03}.000) {when} {title}"
        # HTCondor, too, goes on when a log's directory has been deleted.
        with contextlib.suppress(FileNotFoundError), open(self.ad["userlog"], "ab", buffering=0) as file:
            file.write((f"\n{indent}".join((header, *lines)) + events.TERMINATOR).encode())
            os.utime(file.fileno(), (now, now))
