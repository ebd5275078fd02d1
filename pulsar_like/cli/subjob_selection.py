"""The --index option, which takes indices, ranges and labels, and the way in which messages name subjobs."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Sequence

import click

from ..htcondor import ConfigurationError
from ..jobs import Job, Result, RowUpdate
from ..managers.config import nearest
from .output import one_line

_RANGE = re.compile(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", re.ASCII)
_MOST_NAMED = 8

index_option = click.option(
    "--index", "picks", multiple=True, metavar="N", help="Only these subjobs, by index or label: 0,5-9,liver."
)


def picked(job: Job, picks: Sequence[str]) -> list[int] | None:
    """Return the indices that the values of --index stand for, or None if there are no values."""
    indices: set[int] = set()
    for value in picks:
        is_one_label = _labelled(job, value) or _labelled(job, value.removeprefix("label:"))
        for part in [value] if is_one_label else value.split(","):
            indices.update(_subjobs(job, part))
    return sorted(indices) or None


def _labelled(job: Job, label: str) -> list[int]:
    with contextlib.suppress(KeyError):
        return [job[label].index]
    return []


def _numbered(text: str) -> range:
    found = _RANGE.fullmatch(text)
    return range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)


def _subjobs(job: Job, part: str) -> Sequence[int]:
    by_label = _labelled(job, part.removeprefix("label:")) or _labelled(job, part.strip())
    by_number = _numbered(part.removeprefix("index:"))
    if by_label:
        # Nobody writes an index as 007, so that is the label.
        also_an_index = by_number and by_number[-1] < job.size and not re.match(r"\s*0\d", part)
        if also_an_index and list(by_number) != by_label:
            raise ConfigurationError(
                f"--index {part} is ambiguous, as it is also the label of subjob {by_label[0]}."
                f" Write index:{part} or label:{part}"
            )
        return by_label
    if by_number and job[0].label and re.match(r"\s*0\d", part):
        by_number = range(0)  # It is a label that the job does not have.
    if not by_number:
        labels = [subjob.label for subjob in job[:2000] if subjob.label]
        raise ConfigurationError(
            f"--index: {part!r} is not an index such as 3, a range such as 5-9, or a label of {job.name!r}."
            + nearest(part, labels)
        )
    if by_number[-1] >= job.size:
        raise ConfigurationError(f"{job.name!r} has no subjob {by_number[-1]}: it has 0 to {job.size - 1}")
    return by_number


def _ranges(results: Iterable[Result]) -> list[str]:
    runs = itertools.groupby(enumerate(result.index for result in results), lambda pair: pair[1] - pair[0])
    spans = ([index for _, index in run] for _, run in runs)
    return [str(span[0]) if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in spans]


def name_of(result: Result | RowUpdate) -> str:
    """Return a subjob's index, and its label if it has one."""
    return f"{result.index} ({one_line(result.label)})" if result.label else str(result.index)


def which(results: Sequence[Result]) -> str:
    """Name some subjobs in a few words."""
    labelled = any(result.label for result in results)
    names = [name_of(result) for result in results[: _MOST_NAMED + 1]] if labelled else _ranges(results)
    shown = [*names[:_MOST_NAMED], "..."] if len(names) > _MOST_NAMED else names
    return f"{'subjobs' if len(results) > 1 else 'subjob'} {(', ' if labelled else ',').join(shown)}"


def index_arguments(results: Sequence[Result]) -> tuple[str, ...]:
    """Return the arguments that pick exactly these subjobs, or none if that would take too many words."""
    labels = [result.label or "" for result in results]
    if len(labels) <= _MOST_NAMED and all(re.fullmatch(r"\w[\w.-]*", label) for label in labels):
        return "--index", ",".join(f"label:{label}" if _RANGE.fullmatch(label) else label for label in labels)
    ranges = _ranges(results)
    prefix = "index:" if any(labels) else ""
    return ("--index", ",".join(prefix + span for span in ranges)) if len(ranges) <= _MOST_NAMED else ()
