"""A job's paths mean the same on every manager, and what is wrong with its files is found before it is queued."""

import contextlib
import os
import socket
import venv

import pytest
from support import layouts, pools, wait_for
from support.driving import HTCONDOR_TYPES, NEVER_STARTS, finish, manager_of, outcomes, shell

from pulsar_like import JobSpec
from pulsar_like.checking import check
from pulsar_like.sandbox import Sandbox

MANAGERS = {
    "local": {"kind": "local"},
    "bindings": {"kind": "queued_htcondor"},
    "tools": {"kind": "queued_condor"},
    "spool": {"kind": "queued_htcondor", "spool": True},
}
#: For a longer run by hand: PULSAR_LIKE_LAYOUTS="seed count".
SEED, COUNT = map(int, os.environ.get("PULSAR_LIKE_LAYOUTS", "1 30").split())


@pytest.fixture(scope="module")
def unshared_pool(htcondor_pool):
    """A pool whose machine claims not to share files with the access point, and can fetch file:// URLs."""
    config = ["STARTD.FILESYSTEM_DOMAIN = elsewhere", "STARTER.FILESYSTEM_DOMAIN = elsewhere"]
    config += ["ENABLE_URL_TRANSFERS = True", "FILETRANSFER_PLUGINS = $(LIBEXEC)/curl_plugin"]
    with Sandbox(config=config) as box:
        yield box


@pytest.fixture
def unshared(unshared_pool, monkeypatch):
    yield from pools.as_own(unshared_pool, monkeypatch)


def run_everywhere(tmp_path, jobs_for, names=tuple(MANAGERS)):
    """Run the jobs that `jobs_for(name)` gives on each manager at once. Returns the first and the last statuses."""
    with contextlib.ExitStack() as stack:
        managers = {n: stack.enter_context(manager_of(directory=tmp_path / f"{n}.state", **MANAGERS[n])) for n in names}
        first = {name: manager.launch(jobs_for(name)) for name, manager in managers.items()}
        return first, {name: finish(manager, first[name]) for name, manager in managers.items()}


@pytest.mark.core
def test_generated_layouts_leave_the_same_tree_everywhere(unshared, tmp_path):
    cases = {f"case{index}": case for index, case in enumerate(layouts.generate(SEED, COUNT))}
    expected = {
        name: {key: layouts.Expectation(case, tmp_path / name / key, name != "local") for key, case in cases.items()}
        for name in MANAGERS
    }
    first, last = run_everywhere(tmp_path, lambda name: {key: each.spec for key, each in expected[name].items()})
    wrong = []
    for key, case in cases.items():
        trees = {name: layouts.tree(tmp_path / name / key) for name in MANAGERS}
        for name in MANAGERS:
            status, model = last[name][key], expected[name][key]
            if status.failure != model.failure or (model.failure and first[name][key] != status):
                wrong.append(f"{name} {key} {case}: expected {model.failure}, got {status.failure}: {status.message}")
            elif trees[name] != model.tree:
                wrong.append(f"{name} {key} {case}: {sorted(trees[name].items() ^ model.tree.items())}")
            elif model.failure == expected["local"][key].failure and trees[name] != trees["local"]:
                wrong.append(f"{name} {key} {case}: differs from local")
    assert not wrong, "\n".join(wrong)
    refused = sum(bool(each.failure) for each in expected["local"].values())
    assert 0 < refused < len(cases) / 2


def write(path, text="#!/bin/sh\necho ran\n", mode=0o755):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    path.chmod(mode)


@pytest.mark.core
def test_gathered_outputs_are_told_apart_and_come_back_whole(unshared, tmp_path):
    long = "результаты_эксперимента/первая_серия_опытов"
    cases = {
        "long": (f"echo 1 > {long}/a", [f"{long}/in"], [f"{long}/a", f"{long}/b"]),
        "link": ("echo 1 > d/o; ln -s d/o latest", ["d/in"], ["d/o", "latest"]),
        "copy": ("cp -p d/new d/old", ["d/new", "d/old"], []),
    }

    def jobs_for(manager):
        for name, (_, inputs, _) in cases.items():
            for path in inputs:
                write(tmp_path / manager / name / path, path)
        return {
            name: JobSpec(["sh", "-c", script], cwd=str(tmp_path / manager / name), inputs=inputs, outputs=outputs)
            for name, (script, inputs, outputs) in cases.items()
        }

    for manager, last in run_everywhere(tmp_path, jobs_for)[1].items():
        assert [last[name].failure for name in cases] == ["files", None, None], (manager, last)
        assert (tmp_path / manager / "link/latest").read_text() == "1\n"
        assert (tmp_path / manager / "copy/d/old").read_text() == "d/new"


def test_faults_are_found_before_queueing_in_the_same_words_everywhere(pool, tmp_path):
    work = tmp_path / "work"
    for name in ("a/f", "b/f", "a/run", "run"):
        write(work / name)
    write(work / "crlf", "#!/bin/sh\r\necho ran\r\n")
    write(work / "plain", mode=0o644)
    write(work / "bare", "echo ran\n")
    write(work / "both", "echo ran\n", 0o644)
    write(work / "marked", "\ufeff#!/bin/sh\necho ran\n")
    (work / "dangling").symlink_to("nowhere")
    faults = {
        "crlf": (JobSpec(["./crlf"]), "executable", "CRLF", "dos2unix"),
        "crlf-by-full-path": (JobSpec([work / "crlf"]), "executable", "CRLF"),
        "crlf-sent": (JobSpec(["./crlf"], inputs=["run"]), "executable", "CRLF"),
        "no-exec-bit": (JobSpec([work / "plain"]), "executable", "chmod +x"),
        "no-interpreter": (JobSpec(["./bare"]), "executable", "no #! line"),
        "neither": (JobSpec([work / "both"]), "executable", "chmod +x", "no #! line"),
        "byte-order-mark": (JobSpec(["./marked"]), "executable", "byte order mark"),
        "directory": (JobSpec(["./a"]), "executable", "is a directory"),
        "no-program": (JobSpec(["./absent"]), "executable", "absent' does not exist"),
        "no-input": (JobSpec(["true"], inputs=["absent"]), "files", "absent' does not exist", "skip_filechecks"),
        "dangling": (JobSpec(["true"], inputs=["dangling"]), "files", "a link to 'nowhere'"),
        "no-directory": (JobSpec(["true"], cwd="absent"), "submit", "directory", "absent' does not exist"),
        "stdout-directory": (JobSpec(["true"], stdout="a"), "files", "stdout", "is a directory"),
        "stderr-under-file": (JobSpec(["true"], stderr="run/err"), "files", "run' is not a directory"),
        "output-under-file": (JobSpec(["true"], outputs=["run/r"]), "files", "run' is not a directory"),
        "like-names": (JobSpec(["true"], inputs=[work / "a/f", work / "b/f"]), "submit", "a/f' and", "b/f' would"),
        "like-the-program": (JobSpec(["./run"], inputs=[work / "a/run"]), "submit", "'./run' and", "a/run' would"),
        "stdout-on-input": (JobSpec(["cat", "run"], inputs=["run"], stdout="run"), "submit", "would overwrite"),
        "stdout-on-program": (JobSpec(["./run"], stdout="run"), "submit", "would overwrite"),
        "empty": (JobSpec(["true"], outputs=[""]), "submit", "empty"),
    }
    jobs = {name: spec._replace(cwd=str(work / (spec.cwd or ""))) for name, (spec, *_) in faults.items()}
    first, _ = run_everywhere(tmp_path, lambda name: jobs)
    for name, (_, failure, *words) in faults.items():
        status = first["local"][name]
        assert status.failure == failure and all(word in status.message for word in words), (name, status)
    assert first["local"] == first["bindings"] == first["tools"] == first["spool"]
    assert (work / "run").read_text().startswith("#!")


@pytest.mark.core
def test_programs_start_and_keep_their_files(pool, tmp_path, caplog):
    def jobs_for(name):
        work = tmp_path / name
        venv.create(work / "v", symlinks=True)
        write(next(work.glob("v/lib/*/site-packages")) / "mine.py", "print('ran')\n")
        for path in ("run", "in", "tools/run", "tools/other"):
            write(work / path)
        jobs = {
            "environment": JobSpec(["v/bin/python", "-c", "import mine"], inputs=["in"]),
            "alone": JobSpec(["tools/run"], inputs=["in"]),
            "all": JobSpec(["sh", "-c", "mkdir made; sh tools/other | tee made/r"], inputs=["./tools"], outputs=["."]),
            "everything": JobSpec(["sh", "other"], cwd="tools", inputs=["."], stdout="../everything"),
            "stdout-is-output": JobSpec(["./run"], outputs=["stdout-is-output"]),
        }
        if name != "spool":
            jobs["no-transfer"] = JobSpec(["./run"], settings={"should_transfer_files": "NO"})
        return {k: s._replace(cwd=str(work / (s.cwd or "")), stdout=s.stdout or k) for k, s in jobs.items()}

    _, last = run_everywhere(tmp_path, jobs_for)
    for name, statuses in last.items():
        assert set(outcomes(statuses).values()) == {"complete"}, (name, statuses)
        assert {(tmp_path / name / path).read_text() for path in (*statuses, "made/r")} == {"ran\n"}
    assert "'tools/run' is copied to the job's scratch directory without the files beside it" in caplog.text
    assert "'v/bin/python' is part of an environment" in caplog.text


def test_a_destinations_own_transfer_commands(pool, tmp_path):
    def jobs_for(name):
        work = tmp_path / name
        for path in ("conf/c", "data/d", "other/c"):
            write(work / path, path)
        own = {"transfer_input_files": "conf/c"}
        nested = {"inputs": ["data/d"], "outputs": ["o/r"]}
        remap = {"transfer_output_remaps": '"o/r = elsewhere/s"'}
        return {
            "joined": shell("cat c d > joined", work, inputs=[work / "data/d"], settings=own),
            "flipped": shell("true", work, **nested, settings=own),
            "clash": shell("true", work, inputs=[work / "other/c"], settings=own),
            "missing": shell("true", work, settings={"transfer_input_files": "absent"}),
            "kept": shell(
                "cat conf/c > kept", work, outputs=["kept"], settings={**own, "preserve_relative_paths": True}
            ),
            "flat": shell(
                "mkdir o; cat d > o/flat",
                work,
                **{**nested, "outputs": ["o/flat"]},
                settings={"preserve_relative_paths": False},
            ),
            "flat-clash": shell("true", work, outputs=["a/r", "b/r"], settings={"preserve_relative_paths": False}),
            "remapped": shell("mkdir o; echo moved > o/r", work, outputs=["o/r"], settings=remap),
        }

    for name in ("bindings", "tools"):
        (tmp_path / name / "elsewhere").mkdir(parents=True)
    _, last = run_everywhere(tmp_path, jobs_for, ("bindings", "tools"))
    for name, statuses in last.items():
        failed = {key: status.failure for key, status in statuses.items() if status.failure}
        assert failed == {"flipped": "submit", "clash": "submit", "flat-clash": "submit", "missing": "files"}, statuses
        assert "preserve_relative_paths" in statuses["flipped"].message
        made = {path: text for path, text in layouts.tree(tmp_path / name).items() if path != text}
        assert made == {"joined": "conf/cdata/d", "kept": "conf/c", "flat": "data/d", "elsewhere/s": "moved\n"}


@pytest.mark.parametrize("kind", HTCONDOR_TYPES)
def test_skip_filechecks_lets_an_input_arrive_later(kind, pool, tmp_path):
    with manager_of(kind, skip_filechecks=True, **NEVER_STARTS) as manager:
        assert outcomes(manager.launch({"job": shell("true", tmp_path, inputs=["later"])})) == {"job": "queued"}


@pytest.mark.parametrize("kind", HTCONDOR_TYPES)
def test_the_user_is_told_once_that_the_machines_do_not_share_the_directory(kind, unshared, tmp_path, caplog):
    with manager_of(kind, **NEVER_STARTS) as manager:
        manager.launch({"named": shell("true", tmp_path, outputs=["o"])})
        manager.launch({"kept": shell("true", tmp_path, settings={"should_transfer_files": "NO"})})
        assert not caplog.messages
        for job_id in "ab":
            manager.launch({job_id: shell("true", tmp_path)})
    [notice] = caplog.messages
    assert notice.startswith("0 of the pool's 1 machine(s) share this directory") and "--input" in notice


@pytest.mark.parametrize("kind", HTCONDOR_TYPES)
def test_a_sites_default_for_file_transfer(kind, pool, tmp_path, caplog, monkeypatch):
    write(tmp_path / "run")
    for default, told in (("IF_NEEDED", False), ("YES", True)):
        monkeypatch.setenv("_CONDOR_SUBMIT_DEFAULT_SHOULD_TRANSFER_FILES", default)
        with manager_of(kind, **NEVER_STARTS) as manager:
            assert manager.launch({default: JobSpec(["./run"], cwd=str(tmp_path))})[default].message == ""
        assert ("SUBMIT_DEFAULT_SHOULD_TRANSFER_FILES" in caplog.text) == told == bool(caplog.messages)


def test_a_collector_that_does_not_answer_does_not_stop_a_submit(unshared, tmp_path, caplog, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent, monkeypatch.context() as patch:
        patch.setenv("_CONDOR_COLLECTOR_HOST", f"127.0.0.1:{silent.getsockname()[1]}")
        with manager_of(**NEVER_STARTS) as manager:
            assert outcomes(manager.launch({"job": shell("true", tmp_path)})) == {"job": "queued"}
        silent.setblocking(False)
        silent.accept()[0].close()  # It was asked.
    assert not caplog.messages


def test_streaming_keeps_what_a_stopped_job_printed(pool, tmp_path):
    for name, settings in (("local", {}), ("bindings", {"stream_output": True})):
        write(tmp_path / name / "in")
        job = shell("echo progress; sleep 100", tmp_path / name, inputs=["in"], stdout="out", settings=settings)
        with manager_of(directory=tmp_path / f"{name}.state", **MANAGERS[name]) as manager:
            manager.launch({"job": job})
            out = tmp_path / name / "out"
            wait_for(lambda out=out: out.exists() and out.read_text())
            manager.kill(["job"])
            manager.drain()
        assert out.read_text() == "progress\n"


def test_check_counts_the_machines_that_share_the_directory(unshared, tmp_path):
    managers = {kind: {"type": kind} for kind in HTCONDOR_TYPES}
    report = check({"managers": {**managers, "spooled": {"type": "queued_htcondor", "spool": True}}})
    told = {s.name: [finding.message.partition(" (")[0] for finding in s.findings] for s in report.sections}
    assert told == {**dict.fromkeys(managers, ["0 of the pool's 1 machine(s) share this directory"]), "spooled": []}


@pytest.mark.core
@pytest.mark.parametrize(
    "settings",
    [{}, {"should_transfer_files": "IF_NEEDED"}, {"preserve_relative_paths": False}],
    ids=["default", "if-needed", "no-launcher"],
)
def test_the_wait_for_inputs_does_not_count_as_walltime(unshared, tmp_path, settings):
    slow = tmp_path / "pipe" / "slow"
    slow.parent.mkdir()
    os.mkfifo(slow)
    settings = {**settings, "request_walltime": 8}
    spec = shell("cp slow r", tmp_path, inputs=[f"file://{slow}"], outputs=["r"], settings=settings)
    with manager_of(directory=tmp_path / "state") as manager, open(slow, "r+b", buffering=0) as pipe:
        manager.launch({"job": spec})
        past_the_limit = "JobStatus == 2 && time() - EnteredCurrentStatus > 12"
        wait_for(lambda: pools.queue(unshared, f"JobStatus == 5 || {past_the_limit}"), what="the limit to pass")
        pipe.write(b"late\n")
        pipe.close()
        assert outcomes(finish(manager, ["job"])) == {"job": "complete"}
    assert (tmp_path / "r").read_text() == "late\n"
