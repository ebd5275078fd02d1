"""A real Pulsar without a web server, driven through a message queue by Pulsar's own client, as Galaxy drives it."""

import json

import amqp
import kombu
from pulsar.client.manager import build_client_manager
from support import wait_for

from .pulsar_server import Pulsar


class PulsarOverAMQP(Pulsar):
    def __init__(self, broker, *arguments):
        super().__init__(*arguments)
        self._broker, self._client_managers = broker, {}
        #: All the status messages that have come, by job id.
        self.updates = {}

    def start(self, managers, **options):
        self._configure(managers, message_queue_url=self._broker.url)
        for name in managers.keys() - self._client_managers.keys():
            client_manager = self._client_managers[name] = build_client_manager(amqp_url=self._broker.url, manager=name)
            client_manager.ensure_has_status_update_callback(
                lambda update: self.updates.setdefault(update["job_id"], []).append(update)
            )
        wait_for(lambda: not any(self._consumers("setup")), what="the broker to drop the last Pulsar")
        self._start("pulsar-main", "-c", self.directory, "--app_conf_path", "app.yml", **options)
        return self

    def _consumers(self, kind):
        with kombu.Connection(self._broker.url) as connection:
            for name in self._client_managers:
                queue = f"pulsar__{kind}" if name == "_default_" else f"pulsar_{name}__{kind}"
                try:
                    yield connection.channel().queue_declare(queue, passive=True).consumer_count
                except amqp.NotFound:
                    yield 0

    def _answers(self):
        """A message that is sent before its queue has been declared is dropped."""
        assert self._child.process.poll() is None, self.log()[-4000:]
        return all(all(self._consumers(kind)) for kind in ("setup", "kill", "status", "status_update"))

    def _client(self, name):
        manager, job = self._jobs[name]
        settings = {f"submit_{key}": value for key, value in json.loads(job["params"]).items()}
        destination = {"jobs_directory": str(self.directory / "staging"), **settings}
        return self._client_managers[manager].get_client(destination, name)

    def submit(self, name):
        client = self._client(name)
        client.launch(self._jobs[name][1]["command_line"], job_config=client.setup("tool", "1"))

    def cancel(self, name):
        self._client(name).kill()

    def status(self, name):
        """The last message that has come."""
        return self.updates.get(name, [{"status": None, "complete": "false"}])[-1]

    def ask(self, name):
        """Ask for one more message, and return its state."""
        before = len(self.updates.get(name, ()))
        self._client(name).get_status()
        wait_for(lambda: len(self.updates.get(name, ())) > before, what=f"the status of {name}")
        return self.state(name)

    def __exit__(self, *_):
        self.kill()
        for client_manager in self._client_managers.values():
            client_manager.shutdown()
        for client_manager in self._client_managers.values():
            client_manager.callback_thread.join()
