"""A real RabbitMQ from conda-forge. The broker, Erlang's distribution and epmd all listen on loopback only."""

import contextlib
import os
import socket
from pathlib import Path

from pulsar_like.htcondor.schedd.child_process import ChildProcess

from . import wait_for
from .programs import free_ports, from_conda_forge


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class RabbitMQ:
    """Raises RuntimeError if there is none to be had. It ends with this process."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self._bin = from_conda_forge("rabbitmq-server", "rabbitmq", "rabbitmq-server").parent
        self.port, self._epmd_port, self._distribution_port = self.ports = free_ports(3)
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}//"
        self._children = contextlib.ExitStack()

    def _spawn(self, program, port):
        here = self.directory
        env = {
            "PATH": f"{self._bin}:{os.defpath}",
            "HOME": str(here),  # Erlang writes its cookie there.
            "LC_ALL": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(self._epmd_port),
            # Without the last flags, Erlang's idle schedulers spin.
            "ERL_AFLAGS": "-kernel inet_dist_use_interface {127,0,0,1} +sbwt none +sbwtdcpu none +sbwtdio none",
            "RABBITMQ_NODENAME": "test@localhost",
            "RABBITMQ_DIST_PORT": str(self._distribution_port),
            "RABBITMQ_MNESIA_BASE": str(here / "data"),
            "RABBITMQ_LOG_BASE": str(here / "log"),
            "RABBITMQ_CONFIG_FILE": str(here / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(here / "enabled_plugins"),
            # With this the script becomes the broker, and does not start it in another process group.
            "RUNNING_UNDER_SYSTEMD": "true",
        }
        with open(here / "output", "ab") as log:
            child = ChildProcess([self._bin / program], cwd=here, env=env, stdout=log, stderr=log)
        self._children.callback(child.close)

        def listens():
            assert child.process.poll() is None, (here / "output").read_text()[-4000:]
            return accepts(port)

        wait_for(listens, 600, f"{program} to listen")

    def __enter__(self):
        settings = f"listeners.tcp.1 = 127.0.0.1:{self.port}\ndistribution.listener.interface = 127.0.0.1\n"
        (self.directory / "rabbitmq.conf").write_text(settings)
        (self.directory / "enabled_plugins").write_text("[].\n")
        try:
            self._spawn("epmd", self._epmd_port)  # The broker would start one that outlives it.
            self._spawn("rabbitmq-server", self.port)
        except BaseException:
            self._children.close()
            raise
        return self

    def __exit__(self, *_):
        self._children.close()
