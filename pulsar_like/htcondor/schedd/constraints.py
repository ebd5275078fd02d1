"""Writes constraints that name very many jobs, and still cost the schedd little.

The schedd tries a constraint on every job in its queue. For an edit, a release or a removal, each try takes time for
every operand and operator of the constraint, even for those that are not evaluated, but hardly any for the length of a
string. So many jobs are named in strings, and a tree of comparisons picks the one string to search.
"""

from __future__ import annotations

import itertools
import re
from typing import Callable, Collection, Iterable, Iterator, NamedTuple, Sequence, TypeVar

from ..core.attempt import Attempt
from ..core.quoting import quote_string

T = TypeVar("T")

# This many conditions are simply joined with `||`.
_FEW = 8
# A run of this many procs gets a condition of its own.
_LONG_RUN = 64
# Each string adds operands, and a search takes time for the string's length. These limits keep both small.
_MOST_STRINGS = 64
_FEWEST_ITEMS = 4
#: HTCondor's tools and its history helper take a constraint as one argument, which Linux limits to 128 KB.
MOST_CHARACTERS = 100_000
# The schedd has 20 s for a call, and a constraint without lists is slow in proportion to its length.
_MOST_PLAIN_CHARACTERS = 12_000
# HTCondor splits a list at commas and spaces, and its order of other characters may not be Python's.
_LISTABLE = re.compile(r"[\w./:@+=~-]+", re.ASCII)


class _Run(NamedTuple):
    """Consecutive procs of one cluster, which have `value` in `attribute`. No `procs` stands for the whole cluster."""

    cluster: int
    procs: range
    attribute: str
    value: str

    def __str__(self) -> str:
        text = f"ClusterId == {self.cluster} && {self.attribute} =?= {quote_string(self.value)}"
        if len(self.procs) > 1:
            return f"{text} && ProcId >= {self.procs[0]} && ProcId <= {self.procs[-1]}"
        return f"{text} && ProcId == {self.procs[0]}" if self.procs else text


def having_any(attribute: str, values: Collection[str]) -> str:
    """Return a constraint for the jobs whose attribute is one of these strings."""
    listed = {value for value in values if _LISTABLE.fullmatch(value)} if len(values) > _FEW else set()
    terms = [f"{attribute} =?= {quote_string(value)}" for value in sorted(set(values) - listed)]
    if listed:
        # The operator `<` ignores case, so values that differ only in case have to be in the same string.
        ordered = sorted(sorted(listed), key=str.lower)
        entries = [(key, ",".join(same)) for key, same in itertools.groupby(ordered, str.lower)]
        strings = _pick_string(entries, lambda _, first: f'{attribute} < "{first}"')
        terms.append(f"isString({attribute}) && stringListMember({attribute}, {strings})")
    return " || ".join(terms)


def exactly(attempts: Iterable[Attempt], tag_attribute: str) -> list[str]:
    """Return constraints that together match the recorded procs of these attempts, and no job with another tag."""
    runs = _runs(attempts, tag_attribute)
    plain: list[_Run] = []
    lists: dict[tuple[str, bool], list[_Run]] = {}
    for run in runs:
        if len(runs) > _FEW and len(run.procs) < _LONG_RUN and _LISTABLE.fullmatch(run.value):
            lists.setdefault((run.attribute, bool(run.procs)), []).append(run)
        else:
            plain.append(run)
    found = [_any_of(group) for group in _divided(plain, lambda run: len(str(run)) + 20, _MOST_PLAIN_CHARACTERS)]
    for (attribute, by_proc), listed in lists.items():
        found += _listing(listed, attribute, by_proc)
    return found


def _runs(attempts: Iterable[Attempt], tag_attribute: str) -> list[_Run]:
    clusters: dict[tuple[int, str, str], set[int | None]] = {}
    for attempt in attempts:
        # A job that another program submitted has no tag, and its log's path is as good as one.
        attribute, value = (tag_attribute, attempt.tag) if attempt.tag else ("UserLog", attempt.log)
        if attempt.cluster is not None:
            clusters.setdefault((attempt.cluster, attribute, value), set()).add(attempt.proc)
    runs = []
    for (cluster, attribute, value), procs in clusters.items():
        if None in procs:
            runs.append(_Run(cluster, range(0), attribute, value))
            continue
        for _, pairs in itertools.groupby(enumerate(sorted(p or 0 for p in procs)), lambda pair: pair[1] - pair[0]):
            numbers = [proc for _, proc in pairs]
            runs.append(_Run(cluster, range(numbers[0], numbers[-1] + 1), attribute, value))
    return sorted(runs, key=lambda run: (run.cluster, run.procs.start))


def _divided(items: Sequence[T], length: Callable[[T], int], most: int) -> list[list[T]]:
    groups: dict[int, list[T]] = {}
    for item, end in zip(items, itertools.accumulate(map(length, items))):
        groups.setdefault(end // most, []).append(item)
    return list(groups.values())


def _any_of(runs: Sequence[_Run]) -> str:
    """Join sorted runs as a tree of ranges, so that few of them are evaluated for any one job."""
    if len(runs) <= _FEW:
        return " || ".join(map(str, runs))
    bounds, middle = f"ClusterId >= {runs[0].cluster} && ClusterId <= {runs[-1].cluster}", len(runs) // 2
    return f"{bounds} && ({_any_of(runs[:middle])} || {_any_of(runs[middle:])})"


def _listing(runs: Sequence[_Run], attribute: str, by_proc: bool) -> Iterator[str]:
    """Yield constraints that look up "cluster/tag/proc", or without `by_proc` "cluster/tag/", in lists of the runs."""
    items: dict[tuple[int, int], list[str]] = {}
    for run in runs:
        for proc in run.procs or [0]:
            items.setdefault((run.cluster, proc), []).append(f"{run.cluster}/{run.value}/{proc if by_proc else ''}")
    # An id has several items only if it was reused.
    entries = [(job, ",".join(same_id)) for job, same_id in sorted(items.items())]
    proc_id = ", ProcId" if by_proc else ""
    item = f'strcat(ClusterId, "/", {attribute}, "/"{proc_id})'
    for group in _divided(entries, lambda entry: len(entry[1]) + 2, MOST_CHARACTERS):
        ((first, _), _), ((last, _), _) = group[0], group[-1]
        bounds = f"ClusterId >= {first} && ClusterId <= {last} && isString({attribute})"
        yield f"{bounds} && stringListMember({item}, {_pick_string(group, _is_before)})"


def _is_before(last: tuple[int, int], first: tuple[int, int]) -> str:
    cluster, proc = first
    if last[0] < cluster:
        return f"ClusterId < {cluster}"
    return f"ClusterId < {cluster} || ClusterId == {cluster} && ProcId < {proc}"


def _pick_string(
    entries: Sequence[tuple[T, str]], is_before: Callable[[T, T], str], strings: int = _MOST_STRINGS
) -> str:
    """Return an expression for the one short list in which a job can be. The entries are sorted by distinct keys.

    `is_before` takes the last key of one half and the first of the other, and gives the condition for the former half.
    """
    if strings < 2 or len(entries) < 2 * _FEWEST_ITEMS:
        return quote_string(",".join(items for _, items in entries))
    middle = len(entries) // 2
    lower, upper = (_pick_string(half, is_before, strings // 2) for half in (entries[:middle], entries[middle:]))
    return f"(({is_before(entries[middle - 1][0], entries[middle][0])}) ? {lower} : {upper})"
