"""A real schedd client of any of the three kinds, for the length of a block."""

import contextlib
import os
from unittest import mock

from pulsar_like.htcondor.schedd.bindings import BindingsClient
from pulsar_like.htcondor.schedd.clients import connect
from pulsar_like.htcondor.schedd.helper import import_bindings


@contextlib.contextmanager
def connected(pool):
    if pool.client != "in_process":
        with contextlib.closing(connect(pool)) as client:
            yield client
        return
    # The bindings have one configuration for the whole process, which each test has to put back.
    try:
        yield BindingsClient(_bindings_with(pool.config), pool)
    finally:
        _bindings_with(os.devnull)


def _bindings_with(config):
    with mock.patch.dict(os.environ, CONDOR_CONFIG=os.devnull):
        bindings = import_bindings()
        os.environ["CONDOR_CONFIG"] = config
        bindings.reload_config()
    return bindings
