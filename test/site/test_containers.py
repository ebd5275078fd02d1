"""Jobs in real Apptainer containers, and programs that the execute host lacks."""

import json
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

from support import containers
from support.containers import MARKER
from support.layouts import tree

RUN_ALL = """
    import json
    from pulsar_like import Client, JobSpec

    with Client({config!r}) as client:
        specs = [JobSpec(**fields) for fields in {jobs!r}]
        print(json.dumps(client.submit(specs, name="all").wait().as_dict()))
"""


def in_parallel(*calls):
    with ThreadPoolExecutor(len(calls)) as threads:
        for future in [threads.submit(*call) for call in calls]:
            future.result()


def cases():
    """Give each job's fields, and its failure, exit code, signal and stdout."""
    sent = {"settings": {"container_image": "images/n/"}}
    script = "echo 'one\ntwo'\nulimit -c 0\n"
    temporary = "mkdir -p tmp scratch && echo 1 > tmp/r && echo 1 > scratch/r && echo 1 > /tmp/t && cat /tmp/t"
    return [
        ({"command": ["cat", "/etc/marker"]}, (None, 0, None, MARKER)),
        ({"command": ["only-here"], "outputs": ["/dev/null"]}, (None, 0, None, MARKER)),
        ({"command": ["only-here"], "settings": {"transfer_output_files": '""'}}, (None, 0, None, MARKER)),
        ({"command": ["absent"]}, ("executable", None, None, "")),
        ({"command": ["cat", "data/in"], "inputs": ["data/in"], **sent}, (None, 0, None, "sent\n")),
        ({"command": ["sh", "-c", "mkdir o; only-here >o/r"], "inputs": ["."], **sent}, (None, 0, None, "")),
        ({"command": ["sh", "-c", temporary], "inputs": ["data/in"]}, (None, 0, None, "1\n")),
        ({"command": ["sh", "-c", script + "exit 139"]}, ("exit_code", 139, None, "one\ntwo\n")),
        ({"command": ["sh", "-c", script + "kill -11 $$"], "outputs": ["r"]}, ("killed", None, 11, "one\ntwo\n")),
    ]


def run_cases(host, kind, image):
    containers.build_image(host.directory / "images/n")
    (host.directory / "data").mkdir()
    (host.directory / "data/in").write_text("sent\n")
    host.configure(type=kind)
    jobs, expected = zip(*cases(), strict=True)
    for job in jobs:
        settings = job.get("settings", {})
        if "container_image" not in settings:
            job["settings"] = {**settings, "container_image": str(image), "transfer_container": False}
    results = json.loads(host.python(RUN_ALL.format(config=str(host.config), jobs=jobs)))["subjobs"]
    for result, outcome in zip(results, expected, strict=True):
        with open(result["stdout"]) as stdout:
            assert (result["failure"], result["exit_code"], result["signal"], stdout.read()) == outcome, result
    assert (host.directory / "o/r").read_text() == MARKER
    assert sorted(path.name for path in host.directory.iterdir()) == ["data", "images", "o", "scratch", "tmp"]
    assert [tree(host.directory / name) for name in ("scratch", "tmp")] == [{"r": "1\n"}] * 2


def retry_with_another_image(host):
    containers.build_image(host.directory / "image")
    host.configure(max_held_count=2)
    for option, cure in (("--container=ubuntu:24.04", "docker://ubuntu:24.04"), ("--disk=20", "20G")):
        assert cure in host.cli("run", option, "true", code=2)[1]
    requests = ("--container", "/no/such/", "--set", "transfer_container=false", "--disk", "2G", "--gpus", "0")
    printed = "".join(host.cli("run", "--name", "job", *requests, "--", "only-here", code=1))
    assert "lstat /no: no such file" in printed and "--container IMAGE" in printed
    host.cli("retry", "--container", "image", "--set", "transfer_container=true", "--disk", "200M", "job")
    host.cli("wait", "job")
    assert host.cli("logs", "job")[0] == MARKER
    disk = host.cli_json("usage", "job")["disk_mib"]
    assert disk["requested"] == 200 and 0 < disk["peak"] < disk["suggested"]
    assert "--disk 128M" in host.cli("usage", "job")[0]
    host.cli("submit", "--name", "gpu", "--gpus", "1", "true")
    assert "--gpus N" in "".join(host.cli("status", "gpu", code=None))


def follow_the_advice(host, *command):
    (host.directory / "venv/bin").mkdir(parents=True)
    (host.directory / "venv/pyvenv.cfg").touch()
    shutil.copy("/bin/sh", host.directory / "venv/bin/sh")
    (host.directory / "s.sh").write_text("#!/bin/sh\necho ran\n")
    (host.directory / "s.sh").chmod(0o755)
    host.environ["PATH"] = f"{host.directory}/venv/bin:{host.environ['PATH']}"
    printed = "".join(host.cli("run", "--", *command, code=1))
    [advice] = [line.rpartition(": ")[2] for line in printed.splitlines() if "If the machines lack" in line]
    assert host.cli("run", *shlex.split(advice))[0] == "ran\n"


def test_programs_images_signals_and_files_in_a_container(site):
    access_point = site.access_point()
    image = containers.build_image(access_point.shared / "image")
    in_parallel((run_cases, access_point, "queued_condor", image), (run_cases, site.laptop(), "queued_htcondor", image))


def test_a_job_that_cannot_start_fails_with_a_remedy_that_works(site):
    with_script = site.access_point()
    in_parallel(
        (retry_with_another_image, site.access_point()),
        (follow_the_advice, site.access_point(), "sh", "s.sh"),
        (follow_the_advice, with_script, f"{with_script.directory}/s.sh"),
    )
