"""Adds the backend `HTCondor` to a Ganga that has `[Configuration] RUNTIME_PATH = pulsar_like.hosts.ganga`.

Ganga calls these hooks. The backend is imported no earlier, since defining a plug-in needs Ganga's configuration.
"""

__all__ = ["loadPlugins", "postBootstrapHook"]

NAME = "HTCondor"


def loadPlugins(config: object = None) -> None:
    from .backend import register

    register()


def postBootstrapHook() -> None:
    from .tracker import tracker

    tracker().begin()
