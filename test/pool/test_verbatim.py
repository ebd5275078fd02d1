"""Arguments, environment, paths and submit commands arrive as they were given, or are refused by name."""

import json
import random
import shutil

import pytest
from support import pools
from support.driving import HTCONDOR_TYPES, NEVER_STARTS, finish, manager_of, outcomes

from pulsar_like import JobSpec
from pulsar_like.htcondor.core.quoting import MAX_WORD_BYTES

pytestmark = pytest.mark.core

AWKWARD = [
    *("", " ", " two  words ", "\t", "'", "''", '"', '""', "it's", "\\", "a\\", '\\"', "\\\\", "\\n", "\\'"),
    *(
        "$",
        "$$",
        "$HOME",
        "$(x)",
        "$(Cluster)",
        "$$(Arch)",
        "$$([1+1])",
        "$$$(x)",
        "$$$$(x)",
        "$ENV(HOME)",
        "$INT(x)",
        "$Fn(x)",
    ),
    *("$(DOLLAR)", "$$(DOLLARDOLLAR)", "$(pl_c0)", "(", ")", "((", "#", "# x", ",", "a,b", ";", "a;b=c", "=", "|", "*"),
    *("%s", "`id`", "-x", "queue 3", "é", "日本語", "🙂", "\u00a0", "\u2028", "\x01", "\x0b", "\x7f", "@=end"),
]
_rng = random.Random(6)
WORDS = AWKWARD + ["".join(_rng.choices(AWKWARD, k=4)) for _ in range(150)]
NAMES = ['it\'s "é日本" a=b:c', "#(x) $x $(Cluster) $ENV(HOME)", "*a\\b %d", ") a,b", " lead"]
REPORT = 'for word; do printf "%s\\0" "$word"; done; cat /proc/$$/environ >&2'


@pytest.fixture(params=HTCONDOR_TYPES)
def kind(request, pool):
    return request.param


def reporter(directory, name, words, **fields):
    env = {f"V{index}": word for index, word in enumerate(words)}
    return JobSpec(
        ["/bin/sh", "-c", REPORT, "sh", *words], str(directory), env, stdout=name, stderr=f"{name}.env", **fields
    )


def environment(path):
    return dict(pair.split("=", 1) for pair in path.read_bytes().decode().split("\0")[:-1])


def clusters(statuses, prefix):
    return {status.external_id.partition(".")[0] for name, status in statuses.items() if name.startswith(prefix)}


def test_arguments_and_environment(kind, tmp_path):
    # Each batch job ends in another of the words that item data could trip over.
    words = {f"batch{index}": [*WORDS[index:], *WORDS[:index], end] for index, end in enumerate(("\\", " ", '\\"', ""))}
    words["batch-long"] = [*WORDS, "x" * (MAX_WORD_BYTES - 5)]
    words["alone"] = [*WORDS, "with the field\x1fseparator", "\\"]
    with manager_of(kind) as manager:
        manager.launch({name: reporter(tmp_path, name, own) for name, own in words.items()})
        statuses = finish(manager, words)
    assert set(outcomes(statuses).values()) == {"complete"}, statuses
    assert len(clusters(statuses, "batch")) == 1
    for name, own in words.items():
        assert (tmp_path / name).read_bytes().decode().split("\0")[:-1] == own
        arrived = environment(tmp_path / f"{name}.env")
        assert [arrived.get(f"V{index}") for index in range(len(own))] == own


def test_arguments_with_line_breaks(kind, tmp_path):
    words = ["\n", "\r", "a\r\n\n", "\nqueue 3\n", "<n0>\n<n1><r0>\r", "\n)\n#", *(f"{w}\n{w}" for w in WORDS)]
    script = 'for word\ndo printf "%s\\0" "$word"\ndone\n'
    endings = {"plain": "", "exit": "exit 139\n", "signal": "ulimit -c 0\nkill -11 $$\n"}
    (tmp_path / "in").touch()
    jobs = {
        f"{name}{len(inputs)}": JobSpec(["sh", "-c", script + ending, "sh", *words], str(tmp_path), inputs=inputs)
        for name, ending in endings.items()
        for inputs in ([], ["in"])
    }
    with manager_of(kind) as manager:
        manager.launch({name: spec._replace(stdout=name) for name, spec in jobs.items()})
        statuses = finish(manager, jobs)
    expected = {"plain": (0, None), "exit": (139, None), "signal": (None, 11)}
    for name, status in statuses.items():
        assert (status.exit_code, status.signal) == expected[name[:-1]], status
        assert (tmp_path / name).read_bytes().decode().split("\0")[:-1] == words


def test_a_jobs_environment_is_laid_over_its_destinations(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("BROUGHT", "from here")
    monkeypatch.setenv("LEFT", "behind")
    spellings = {"new": "\"V0=lost SITE='a b'\"", "old": "V0=lost;SITE=a b", "mapping": {"V0": "lost", "SITE": "a b"}}
    with manager_of(kind, getenv="BROUGHT") as manager:
        manager.launch({n: reporter(tmp_path, n, ["won"], settings={"environment": e}) for n, e in spellings.items()})
        finish(manager, spellings)
    for name in spellings:
        arrived = environment(tmp_path / f"{name}.env")
        assert [arrived.get(key) for key in ("V0", "SITE", "BROUGHT", "LEFT")] == ["won", "a b", "from here", None]


def test_paths(kind, tmp_path):
    """Each name as a directory, as the streams and, with file transfer, as an input and an output."""
    jobs = {}
    for index, name in enumerate(NAMES):
        for way in ("shared", "sent"):
            directory = tmp_path / way / name
            directory.mkdir(parents=True)
            (directory / name).write_text(name)
            files = {"inputs": [name], "outputs": [f"{name}.copy"]} if way == "sent" else {}
            command = ["/bin/sh", "-c", 'cp "./$1" "./$1.copy"; cat "./$1"; cat "./$1" >&2', "sh", name]
            jobs[f"{way}{index}"] = JobSpec(command, str(directory), stdout=f"o{name}", stderr=f"e{name}", **files)
    with manager_of(kind) as manager:
        manager.launch(jobs)
        statuses = finish(manager, jobs)
    assert len(clusters(statuses, "shared")) == 1
    refused = set()
    for job_id, spec in jobs.items():
        name, status, directory = spec.command[-1], statuses[job_id], tmp_path / spec.cwd
        if status.failure == "submit" and repr(name)[:-1] in status.message and spec.inputs:
            refused.add(name)
        else:
            assert status.state == "complete", (name, status)
            found = {path.name: path.read_text() for path in directory.iterdir()}
            assert found == dict.fromkeys((name, f"{name}.copy", f"o{name}", f"e{name}"), name), job_id
    assert refused == {") a,b", " lead", "*a\\b %d"}


def test_an_awkward_program_stream_and_event_log(kind, tmp_path):
    directory = tmp_path / 'it\'s "é", $(x); #1'
    directory.mkdir()
    shutil.copy("/bin/echo", directory / "a b,$(c) ")
    spec = JobSpec([f"{directory}/a b,$(c) ", "hi"], str(directory), stdout="out\\", log="the $(log) ")
    with manager_of(kind, should_transfer_files="NO") as manager:
        manager.launch({"job": spec})
        assert finish(manager, ["job"])["job"].state == "complete"
    assert "Job terminated" in (directory / "the $(log) ").read_text()
    assert (directory / "out\\").read_text() == "hi\n"


def test_what_cannot_be_carried_is_refused_by_name_and_the_rest_goes_on(kind, pool, tmp_path):
    refused = {
        "'a\\nqueue 3'": JobSpec(["true"], stdout="x", outputs=["a\nqueue 3"]),
        "'d/a\\rb'": JobSpec(["true"], inputs=["."], outputs=["d/a\rb"]),
        "not UTF-8": JobSpec(["true", b"\xff"]),
        "131071 bytes": JobSpec(["true", "x" * (MAX_WORD_BYTES + 1)]),
        "'DB_PASSWORD'": JobSpec(["true"], env={"DB_PASSWORD": "hunter2\n"}),
        "'A B'": JobSpec(["true"], env={"A B": "c"}),
        "$$(Arch)": JobSpec(["true"], stdout="$$(Arch)"),
        "a;b'": JobSpec(["true"], stdout="a;b", outputs=["r"]),
        "err '": JobSpec(["true"], stderr="err ", outputs=["r"]),
        "backslash": JobSpec(["true"], log="a\\/log"),
        "+Note": JobSpec(["true"], settings={"+Note": '"a"\nqueue 3'}),
        "'../out'": JobSpec(["true"], outputs=["../out"]),
    }
    jobs = {f"job{index}": spec._replace(cwd=str(tmp_path)) for index, spec in enumerate(refused.values())}
    with manager_of(kind, **NEVER_STARTS) as manager:
        statuses = manager.launch({**jobs, "good": JobSpec(["true"], str(tmp_path))})
    for job_id, named in zip(jobs, refused, strict=True):
        assert statuses[job_id].failure == "submit"
        assert named in statuses[job_id].message and "hunter2" not in statuses[job_id].message
    assert (statuses["good"].state, len(pools.queue(pool))) == ("queued", 1)


def test_paths_when_spooling(pool, tmp_path):
    name = 'it\'s"é":$(x)#'
    directory = tmp_path / name
    directory.mkdir()
    (directory / name).write_text("sent")
    sound = JobSpec(["/bin/sh", "-c", 'tee "a b" < "$0"', name], str(directory), inputs=[name], outputs=["a b"])
    refused = {"input": {"inputs": ["a b"]}, "space": {"stdout": "a b"}, "equals": {"stderr": "a=b"}}
    jobs = {"sound": sound._replace(stdout=f"o{name}"), **{key: sound._replace(**own) for key, own in refused.items()}}
    with manager_of(spool=True) as manager:
        manager.launch(jobs)
        statuses = finish(manager, jobs)
    assert outcomes(statuses) == {"sound": "complete", **dict.fromkeys(refused, "submit")}, statuses
    assert all("b'" in statuses[key].message and "spooled" in statuses[key].message for key in refused)
    assert (directory / "a b").read_text() == (directory / f"o{name}").read_text() == "sent"


PASSED_ON = {
    "gpus": (
        {"submit_request_gpus": "2", "require_gpus": "Capability >= 8.0", "gpus_minimum_memory": "16 GiB"},
        {"RequestGPUs": 2, "GPUsMinMemory": 16384},
    ),
    "docker": ({"universe": "docker", "docker_image": "example/tool:1.2"}, {"DockerImage": "example/tool:1.2"}),
    "container": ({"container_image": "docker://example/tool:1.2"}, {"ContainerImage": "docker://example/tool:1.2"}),
    "accounting": (
        {"accounting_group": "group_bio.seq", "accounting_group_user": 40123, "priority": -5},
        {"AccountingGroup": "group_bio.seq.40123", "JobPrio": -5},
    ),
    "attributes": (
        {"+Group": '""', "+Project": '"café, \\"x\\""', "MY.Fast": True, "submit_+Cores": 4, "description": "a b"},
        {"Group": "", "Project": 'café, "x"', "Fast": True, "Cores": 4, "JobDescription": "a b"},
    ),
    "sizes": (
        {"Request_Memory": "11.399999999999999G", "RequestDisk": "1 GiB", "request_cpus": "3", "request_gpus": "0"},
        {"RequestMemory": 11674, "RequestDisk": 1048576, "RequestCpus": 3, "RequestGPUs": None},
    ),
    "words": (
        {"should_transfer_files": True, "notification": False, "allowed_job_duration": "1-0:00:00"},
        {"ShouldTransferFiles": "YES", "JobNotification": 0, "AllowedJobDuration": 86400},
    ),
    "ours": ({"request_walltime": "90m", "max_held_count": 2}, {"RequestWalltime": None}),
}


def test_submit_commands_reach_the_job_ad(kind, pool, tmp_path):
    in_image = ("docker", "container")
    jobs = {
        name: JobSpec(["in-the-image" if name in in_image else "true", "a b"], str(tmp_path), settings=settings)
        for name, (settings, _) in PASSED_ON.items()
    }
    with manager_of(kind, **NEVER_STARTS) as manager:
        statuses = manager.launch(jobs)
    assert set(outcomes(statuses).values()) == {"queued"}, statuses
    listed = json.loads(pool.run("condor_q", "-allusers", "-json"), strict=False)
    ads = {ad["PulsarLikeJob"]: {key.lower(): value for key, value in ad.items()} for ad in listed}
    for name, (_, expected) in PASSED_ON.items():
        assert {key: ads[name].get(key.lower()) for key in expected} == expected
    assert "Capability >= 8.0" in ads["gpus"]["requiregpus"]
    started = [(ads[name]["cmd"], ads[name]["arguments"]) for name in in_image]
    assert started == [("in-the-image", "'a b'"), ("/usr/bin/env", "'in-the-image' 'a b'")]
    assert "walltime" not in ads["ours"]["requirements"].lower()
