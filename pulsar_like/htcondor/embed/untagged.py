"""Finds recorded clusters that HTCondor has, although a lookup by their tag did not show them."""

from __future__ import annotations

from typing import Sequence

from ..core.attempt import Attempt
from ..schedd.base import ScheddClient

# History is in the order of leaving the queue by the schedd's clock, which can differ from ours.
_CLOCK_SLACK = 3600


def untagged_clusters(client: ScheddClient, attempts: Sequence[Attempt], tag: str) -> set[int]:
    """Return the ids of these attempts' clusters that are in the queue or in history, and lack the attribute `tag`.

    Such a cluster may be the attempt's own, submitted with another tag attribute, so it must not count as gone.
    A cluster that has the attribute with another value is another job's, which got the same id after a reset.
    """
    wanted = {attempt.cluster for attempt in attempts if attempt.cluster is not None}

    def untagged(clusters: set[int]) -> str:
        return f"member(ClusterId, {{{','.join(map(str, sorted(clusters)))}}}) && !isString({tag})"

    found = {ad["ClusterId"] for ad in client.query(untagged(wanted), ["ClusterId"])} if wanted else set()
    if wanted - found:
        until = f"EnteredCurrentStatus < {int(min(attempt.began for attempt in attempts)) - _CLOCK_SLACK}"
        found |= {ad["ClusterId"] for ad in client.history(untagged(wanted - found), ["ClusterId"], until)}
    return found
