"""Says in which directory a subjob's output and event log go, so that no directory gets very many files.

The subjobs whose number is below the record's `flat_outputs` use the job's directory. Each further thousand use a
subdirectory that is named after the first of them. A number's directory never changes.
"""

from ..stores.records import JobRecord

MOST_FLAT = 10_000
PER_DIRECTORY = 1000


def flat_outputs_of_new_job(size: int) -> int:
    return 0 if size > MOST_FLAT else MOST_FLAT


def flat_outputs_after_update(record: JobRecord) -> int:
    """Return the value for an update of this record. Format 1 put the files of all its subjobs in one directory."""
    return max(MOST_FLAT, record.numbers_used or record.size) if record.flat_outputs is None else record.flat_outputs


def directory_of(record: JobRecord, number: int) -> str:
    if record.flat_outputs is None or number < record.flat_outputs:
        return record.directory
    return f"{record.directory}/{number - number % PER_DIRECTORY}"
