"""Gives a job all of its host's environment where the pool allows that, and otherwise the variables it needs."""

from __future__ import annotations

import logging
from typing import Any, cast

from ..core.destination import Pool
from ..core.errors import SubmitRejected
from ..schedd.base import ScheddClient
from ..schedd.clients import Clients

log = logging.getLogger(__name__)

#: The default `getenv` of a host's jobs. InheritingClients try `true` in its place.
NEEDED = (
    "PATH, HOME, USER, LOGNAME, SHELL, LANG, LC_*, TZ, LD_LIBRARY_PATH, PYTHONPATH, PYTHONHOME, VIRTUAL_ENV, CONDA_*"
)
_LINE = f"\ngetenv = {NEEDED}\n"


class _Inheriting:
    """Wraps a client, and submits with `getenv = true` until the pool refuses that."""

    def __init__(self, client: ScheddClient) -> None:
        self._client = client
        self._refused = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def submit(self, description: str, spool: bool = False) -> tuple[int, int]:
        if not self._refused and _LINE in description:
            try:
                return self._client.submit(description.replace(_LINE, "\ngetenv = true\n", 1), spool)
            except SubmitRejected as error:
                if "getenv" not in str(error).lower():
                    raise
                self._refused = True
                log.warning("The pool refuses getenv = true, so jobs inherit only %s. Set getenv for others.", NEEDED)
        return self._client.submit(description, spool)


class InheritingClients(Clients):
    """A submit description cannot read SUBMIT_ALLOW_GETENV, so these learn it from the pool's first refusal."""

    def connect(self, pool: Pool) -> ScheddClient:
        return cast(ScheddClient, _Inheriting(super().connect(pool)))
