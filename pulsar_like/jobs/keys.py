"""Maps the indices of a job's subjobs to the keys that end their ids, and back.

A key is `<number>`, or `<number>-<generation>` for a row that an update has added or replaced. The number stays with a
row through every update, and names its output files. Until the first update, each key is its subjob's index.
"""

import bisect
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Run(NamedTuple):
    """Subjobs with consecutive indices and consecutive numbers, whose keys were made by one generation."""

    generation: str
    number: int
    length: int
    first_index: int


def parts_of(key: str) -> tuple[str, int]:
    """Return a key's generation and its number. Raises ValueError."""
    number, _, generation = key.partition("-")
    return generation, int(number)


def number_of(key: str) -> int:
    _, number = parts_of(key)
    return number


def runs_of(keys: Iterable[str]) -> list[Run]:
    starts: list[tuple[str, int, int]] = []
    expected, size = ("", -1), 0
    for index, (generation, number) in enumerate(map(parts_of, keys)):
        if (generation, number) != expected:
            starts.append((generation, number, index))
        expected, size = (generation, number + 1), index + 1
    ends = [*(index for _, _, index in starts), size][1:]
    return [Run(name, number, end - index, index) for (name, number, index), end in zip(starts, ends, strict=True)]


class Keys:
    """Its size grows with the number of runs, and not with the number of subjobs."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._by_index = runs
        self._first_indices = [run.first_index for run in runs]
        #: The runs in the order of their generations and numbers.
        self.runs = sorted(runs)

    @classmethod
    def of_new_job(cls, size: int) -> "Keys":
        return cls([Run("", 0, size, 0)])

    def key(self, index: int) -> str:
        run = self._by_index[bisect.bisect(self._first_indices, index) - 1]
        number = run.number + index - run.first_index
        return f"{number}-{run.generation}" if run.generation else str(number)

    def index_of(self, key: str) -> int | None:
        try:
            generation, number = parts_of(key)
        except ValueError:
            return None
        run = self.runs[bisect.bisect(self.runs, (generation, number + 1)) - 1]
        offset = number - run.number
        return run.first_index + offset if run.generation == generation and 0 <= offset < run.length else None
