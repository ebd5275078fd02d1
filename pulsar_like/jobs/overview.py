"""Sums a job up from its record and the store's counts. Only `read_overviews` and `count_stages` do I/O."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ..htcondor import COMPLETE, FAILED, SUBMITTING, PulsarLikeError
from ..stores import Damaged, DamagedRecord, JobRecord, Store, stages
from .results import WAITING, job_state, ordered


def state_of(record: JobRecord, stage: str) -> str:
    """Return the state that a caller sees of a subjob in this stage."""
    state = stages.STATE_OF[stage]
    is_unsent = state == SUBMITTING or stage in stages.ANY_INTERRUPTED
    if record.waiting_for and (is_unsent or (record.recheck and state in (COMPLETE, FAILED))):
        return WAITING
    return FAILED if stage == stages.UNTOUCHED and record.interrupted else state


class Upstream(NamedTuple):
    """What keeps a job waiting."""

    #: The names of the jobs before it that are not complete.
    unfinished: Sequence[str] = ()
    #: What has to be put right before the wait can end, as a clause that starts with a job's name.
    obstacle: str = ""

    @property
    def message(self) -> str:
        listed = ", ".join(map(repr, self.unfinished[:5]))
        if len(self.unfinished) > 5:
            listed += f" and {len(self.unfinished) - 5:,} more"
        return f"Waiting for {self.obstacle or listed or 'a client or the driver to send it'}."


class Overview(NamedTuple):
    record: JobRecord
    #: The number of subjobs in each stage. It is empty while the job is changing.
    stages: Mapping[str, int]
    upstream: Upstream = Upstream()

    def count(self, wanted: Iterable[str]) -> int:
        return sum(self.stages.get(stage, 0) for stage in wanted)

    @property
    def counts(self) -> dict[str, int]:
        """The number of subjobs in each state."""
        counts = Counter[str]()
        for stage in self.stages.keys() & stages.STATE_OF.keys():
            counts[state_of(self.record, stage)] += self.stages[stage]
        return ordered(counts)

    @property
    def waiting(self) -> bool:
        """Whether it has subjobs that wait, or live ones that are to be checked again when the wait is over."""
        has_live_to_check = self.record.recheck and self.count(stages.LIVE) > 0
        return bool(self.record.waiting_for) and (WAITING in self.counts or has_live_to_check)

    @property
    def blocked(self) -> bool:
        """Whether it waits for a job that will not be complete until somebody steps in."""
        return bool(self.upstream.obstacle) and self.waiting

    @property
    def has_work(self) -> bool:
        """Whether anything is left to send or to replace, now or once the wait is over."""
        unsent = self.count((*stages.UNSENT, *stages.ANY_INTERRUPTED, *stages.OUTGOING))
        return bool(unsent) or self.record.changing or self.waiting

    @property
    def finished(self) -> bool:
        return self.count(stages.FINISHED) == self.record.size and not self.waiting

    @property
    def complete(self) -> bool:
        return self.counts.get(COMPLETE) == self.record.size and not self.count(stages.OUTGOING)


#: By name, each job that has been read, or why it cannot be. A job that the store does not have is left out.
Overviews = dict[str, Overview | PulsarLikeError]


def read_overviews(store: Store, names: Iterable[str], upstream: bool = True) -> Overviews:
    """Read these jobs and, with `upstream`, all that they wait for, directly or not."""
    records: dict[str, JobRecord] = {}
    damaged, asked, missing = Damaged(), set[str](), set(names)
    while missing:
        asked |= missing
        found = store.jobs(sorted(missing), damaged=damaged)
        records.update((record.name, record) for record in found)
        missing = {name for record in found if upstream and record.waiting_for for name in record.after} - asked
    counts = count_stages(store, records.values())
    doubtful = [record for record in records.values() if _total(counts[record.uid]) != record.size]
    recounted = count_stages(store, doubtful)
    overviews: Overviews = dict(damaged)
    # The records are read again, because the counts mean nothing if their job has changed meanwhile.
    for now in store.jobs(list(records), damaged=Damaged()) if records else ():
        record = records[now.name]
        if record.changing or (now.uid, now.version) != (record.uid, record.version):
            overviews[now.name] = Overview(now._replace(changing=True), {})
        elif recounted.get(record.uid) == counts[record.uid]:
            overviews[now.name] = DamagedRecord(f"{store.label} is damaged: it has lost subjobs of {record.name!r}")
        else:
            overviews[now.name] = Overview(record, recounted.get(record.uid, counts[record.uid]))
    return with_upstreams(overviews) if upstream else overviews


def count_stages(store: Store, jobs: Iterable[JobRecord], undelivered: bool = False) -> dict[str, dict[str, int]]:
    sizes = {job.uid: job.size for job in jobs}
    counts: dict[str, dict[str, int]] = {uid: {} for uid in sizes}
    for uid, stage, count in store.count(sizes, undelivered) if sizes else ():
        counts[uid][stage] = count
    return counts


def _total(counts: Mapping[str, int]) -> int:
    return sum(count for stage, count in counts.items() if stage in stages.STATE_OF)


def with_upstreams(overviews: Overviews) -> Overviews:
    """Return the same jobs with their `upstream`, each after those for which it waits."""
    done: Overviews = {}
    stack, entered = list(overviews), set()
    while stack:  # A pipeline can be longer than Python's limit on recursion.
        name = stack[-1]
        job = overviews[name]
        if name in done or not isinstance(job, Overview) or not job.waiting:
            done.setdefault(stack.pop(), job)
        elif name in entered:
            done[stack.pop()] = job._replace(upstream=_upstream(job.record, overviews, done))
        else:
            entered.add(name)
            stack += [parent for parent in job.record.after if parent in overviews and parent not in entered]
    return done


def _upstream(record: JobRecord, overviews: Overviews, done: Overviews) -> Upstream:
    unfinished, obstacles = [], []
    for name in record.after:
        parent = done.get(name)
        if name not in overviews:
            if name in record.waiting_for:
                obstacles.append(f"{name!r}, which has been forgotten. Submit a job of that name")
        elif parent is None:
            obstacles.append(f"{name!r}, which waits for this job in turn. Update one of them")
        elif not isinstance(parent, Overview):
            obstacles.append(f"{name!r}, whose record is damaged")
        elif not parent.complete:
            unfinished.append(name)
            if parent.blocked:
                obstacles.append(f"{name!r}, and so for {parent.upstream.obstacle.rpartition(', and so for ')[2]}")
            elif parent.finished and not parent.has_work:
                how = "has failed" if job_state(parent.counts) == FAILED else "was cancelled"
                obstacles.append(f"{name!r}, which {how}. A retry of {name!r} carries the pipeline on")
    return Upstream(unfinished, obstacles[0] if obstacles else "")
