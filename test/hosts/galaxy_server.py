"""A real Galaxy server, driven through its API. Each job has its own tool and destination, added before a start."""

import json
import sqlite3
import time
from contextlib import closing

from .server import Server, Told

OURS = {"load": "pulsar_like.hosts.galaxy:HTCondorJobRunner"}
STOCK = {"load": "galaxy.jobs.runners.htcondor:HTCondorJobRunner"}
_TOOL = """<tool id="{name}" name="{name}" version="1" profile="24.0">
<requirements>{requirements}</requirements>
<command detect_errors="exit_code">sh '$__tool_directory__/{name}.sh' > '$output'</command>
<inputs/><outputs><data name="output" format="txt"/></outputs>
</tool>"""


class Galaxy(Server):
    ready_path = "/api/version"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.destinations, self.jobs = {}, {}
        self._tools, self._key, self._history = [], None, None
        self.query("PRAGMA journal_mode = WAL")  # Or readers and writers lock each other out on a busy machine.

    def query(self, statement, *values):
        with closing(sqlite3.connect(self.directory / "galaxy.sqlite", timeout=300)) as database, database:
            return database.execute(statement, values).fetchall()

    def add(self, name, line, settings=None, runner="htcondor", requirements=""):
        (self.directory / f"{name}.sh").write_text(line + "\n")
        (self.directory / f"{name}.xml").write_text(_TOOL.format(name=name, requirements=requirements))
        self._tools.append(name)
        # The job also runs Galaxy's Python, to set metadata.
        memory = {} if "url" in (settings or {}) else {"request_memory": 900}
        self.destinations[name] = {"runner": runner, **memory, **(settings or {})}

    def _configure(self, runners, config):
        here = self.directory
        job_conf = {
            "runners": runners,
            "execution": {"default": self._tools[0], "environments": self.destinations},
            "tools": [{"id": name, "environment": name} for name in self._tools],
        }
        # Left to its defaults, Galaxy contacts outside hosts as it starts.
        galaxy = {
            "data_dir": f"{here}/data",
            "database_connection": f"sqlite:///{here}/galaxy.sqlite?isolation_level=IMMEDIATE&timeout=300",
            "managed_config_dir": f"{here}/data/config",
            "tool_config_file": f"{here}/tool_conf.xml",
            "job_config_file": f"{here}/job_conf.yml",
            "tool_sheds_config_file": f"{here}/sheds.xml",
            "tool_data_table_config_path": f"{here}/tables.xml",
            "bootstrap_admin_api_key": f"bootstrap-{here.name}-{self.port}",
            "id_secret": "for a test only",
            "conda_auto_init": False,
            "conda_auto_install": False,
            "dependency_resolvers": [],
            "involucro_auto_init": False,
            "enable_mulled_containers": False,
            "dynamic_proxy_manage": False,
            "static_enabled": False,
            "tool_training_recommendations": False,
            "gtn_database_url": "",
            "edam_panel_views": "",
            "galaxy_infrastructure_url": self.url,
            "cleanup_job": "never",
            "check_job_script_integrity": False,  # It syncs every disk of the machine for each job.
            **config,
        }
        tools = "".join(f'<tool file="{name}.xml"/>' for name in self._tools)
        (here / "tool_conf.xml").write_text(f'<toolbox tool_path="{here}">{tools}</toolbox>')
        (here / "sheds.xml").write_text("<tool_sheds/>")
        (here / "tables.xml").write_text("<tables/>")
        (here / "job_conf.yml").write_text(json.dumps(job_conf))
        (here / "galaxy.yml").write_text(json.dumps({"galaxy": galaxy}))
        return galaxy["bootstrap_admin_api_key"]

    def start(self, runners, config=None, **options):
        admin = {"x-api-key": self._configure(runners, config or {})}
        self._start("galaxy-web", "-c", self.directory / "galaxy.yml", "-b", f"127.0.0.1:{self.port}", **options)
        if not self._key:
            user = {"username": "tester", "email": "tester@example.org", "password": "for a test only"}
            user = self.call("POST", "/api/users", json=user, headers=admin)
            self._key = self.call("POST", f"/api/users/{user['id']}/api_key", headers=admin)
            self._history = self.api("POST", "/api/histories", json={})["id"]
        return self

    def api(self, method, path, **options):
        return self.call(method, path, headers={"x-api-key": self._key}, **options)

    def submit(self, name):
        reply = self.api("POST", "/api/tools", json={"tool_id": name, "history_id": self._history, "inputs": {}})
        self.jobs[name] = reply["jobs"][0]["id"], reply["outputs"][0]["id"]

    def cancel(self, name):
        self.api("DELETE", f"/api/jobs/{self.jobs[name][0]}")

    def state(self, name):
        time.sleep(0.5)  # A dozen clients that ask without a pause leave Galaxy little time for its jobs.
        return self.api("GET", f"/api/jobs/{self.jobs[name][0]}")["state"]

    def told(self, name):
        state = self.state(name)
        if state not in ("ok", "error", "deleted"):
            return None
        job_id, dataset_id = self.jobs[name]
        job = self.api("GET", f"/api/jobs/{job_id}", params={"full": "true"})
        dataset = self.api("GET", f"/api/datasets/{dataset_id}")
        output = self.api("GET", f"/api/datasets/{dataset_id}/display", raw=True) if state == "ok" else ""
        return Told(state == "ok", job["exit_code"], dataset["misc_info"] or "", output)
