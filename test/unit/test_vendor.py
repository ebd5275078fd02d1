"""pulsar-like vendor, and the rules that make the shared module fit to be copied."""

import ast
import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from pulsar_like import htcondor, vendoring
from pulsar_like.cli import main

SOURCE = Path(htcondor.__file__).parent
ALL_PARTS = [f"--with={part}" for part in vendoring.PARTS]


def vendor(*arguments):
    return CliRunner().invoke(main, ["vendor", *map(str, arguments)], catch_exceptions=False)


def contents(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def listed(directory, *options):
    result = vendor(directory, *options, "--check")
    lines = [line.split() for line in result.stdout.splitlines()]
    assert result.exit_code == bool(lines)
    return {name: how for how, name in lines}


@pytest.fixture
def copy(tmp_path):
    assert vendor(tmp_path / "host/condor", *ALL_PARTS).exit_code == 0
    return tmp_path / "host/condor"


@pytest.fixture
def other_release(tmp_path, monkeypatch):
    """Makes a copy as a release would that lacks one file, has one more, and differs in a third."""

    def make(version):
        source = shutil.copytree(SOURCE, tmp_path / "release")
        (source / "core/retrying.py").rename(source / "retired.py")
        (source / "engine/engine.py").write_text("# another engine\n")
        with monkeypatch.context() as patch:
            patch.setattr(vendoring, "_SOURCE", source)
            patch.setattr(htcondor, "__version__", version)
            vendoring.mirror(tmp_path / "condor")
        return tmp_path / "condor"

    return make


def test_the_copy_is_the_module_byte_for_byte(copy):
    files = contents(copy)
    assert json.loads(files.pop("VENDORED.json"))["version"] == htcondor.__version__
    assert files == contents(SOURCE)
    assert b"MIT" in files["LICENSE"]
    assert all(words in files["__init__.py"] for words in (b"__version__ = ", b"Python 3.7", b"upstream"))


def run_beside(copy, code):
    command = [sys.executable, "-S", "-c", code]
    done = subprocess.run(command, cwd=copy.parent, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_new_copy_has_only_what_a_host_needs_to_run(tmp_path):
    assert vendor(tmp_path / "condor").exit_code == 0
    names = run_beside(tmp_path / "condor", "from condor import *; print(*dir())").split()
    assert set(htcondor.__all__) - set(names) == {"Clusters", "FoundProcs", "Proc", "NO_RECORD", "explain", "summarize"}
    assert not (tmp_path / "condor/testing").exists()


@pytest.mark.parametrize("part", vendoring.PARTS)
def test_each_part_works_without_the_others_and_the_copy_remembers_it(copy, part):
    needed = (part, "bindings") if part == "log_reader" else (part,)
    assert vendor(copy, *(f"--without={other}" for other in vendoring.PARTS if other not in needed)).exit_code == 0
    chosen = contents(copy)
    assert listed(copy) == {} and vendor(copy).exit_code == 0 and contents(copy) == chosen
    modules = ["condor." + name.removesuffix(".py").replace("/", ".") for name in chosen if name.endswith(".py")]
    run_beside(copy, f"import {', '.join(modules)}")


@pytest.mark.parametrize(("part", "client"), [("bindings", "helper"), ("tools", "tools")])
def test_a_copy_without_a_client_says_which_to_use_or_add(copy, part, client):
    assert vendor(copy, f"--without={part}").exit_code == 0
    engine = f"condor.Engine(condor.MemoryLedger(), condor.Destination(dict(htcondor_client={client!r})))"
    said = run_beside(copy, f"import condor\ntry: {engine}.sweep()\nexcept condor.ConfigurationError as e: print(e)")
    assert "htcondor_client: tools" in said and f"--with {part}" in said


@pytest.mark.parametrize(
    ("part", "engine", "spec"),
    [
        ("files", "", "outputs=['result']"),
        ("files", "condor.Destination({'spool': True}), log_directory='logs'", ""),
        ("submit_files", "", "submit_commands={'executable': '/bin/true'}"),
    ],
)
def test_a_job_that_needs_a_missing_part_fails_unsent_and_names_it(tmp_path, part, engine, spec):
    assert vendor(tmp_path / "condor", "--with=fake").exit_code == 0
    code = f"""
import condor, condor.testing
with condor.testing.FakeSchedd() as schedd:
    engine = condor.Engine(condor.MemoryLedger(), {engine})
    status = engine.launch(dict(job=condor.JobSpec(["/bin/true"], log="log", {spec})))["job"]
    print(len(schedd.jobs), status.state, status.failure, status.message)
"""
    refusal = run_beside(tmp_path / "condor", code)
    assert refusal.startswith("0 failed submit") and f"--with {part}`" in refusal
    assert vendor(tmp_path / "condor", f"--with={part}").exit_code == 0
    assert run_beside(tmp_path / "condor", code).startswith("1 queued")


def test_without_the_part_idle_a_job_still_fails_at_max_idle_time(tmp_path):
    assert vendor(tmp_path / "condor", "--with=fake").exit_code == 0
    code = """
import condor, condor.testing
with condor.testing.FakeSchedd() as schedd:
    engine = condor.Engine(condor.MemoryLedger(), condor.Destination({"max_idle_time": 60}))
    engine.launch(dict(job=condor.JobSpec(["/bin/true"], log="log")))
    try: engine.why_idle(["job"])
    except condor.ConfigurationError as error: print(error)
    for _ in range(20):
        schedd.timer.sleep(10)
        status = engine.status(["job"])["job"]
    print(status.state, status.failure, status.message)
"""
    refusal, outcome = run_beside(tmp_path / "condor", code).splitlines()
    assert outcome.startswith("failed hold The job did not start in time")
    assert "--with idle" in refusal and "--with idle" in outcome


def test_a_copy_keeps_what_a_later_release_makes_a_part_of(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.delitem(vendoring.PARTS, "files")
        vendoring.mirror(tmp_path / "condor")
    assert vendoring.mirror(tmp_path / "condor") == {}
    assert (tmp_path / "condor/submitfile/launcher.py").exists()


def test_repeating_it_changes_nothing(copy):
    before = contents(copy)
    (copy / "__pycache__").mkdir()
    assert vendor(copy).exit_code == 0
    assert contents(copy) == before
    assert listed(copy) == {}


def test_check_lists_each_difference_and_changes_nothing(copy):
    (copy / "engine/engine.py").write_bytes((copy / "engine/engine.py").read_bytes().replace(b"\n", b"\r\n"))
    (copy / "core/spec.py").unlink()
    (copy / "mine.py").touch()
    before = contents(copy)
    assert listed(copy) == {"engine/engine.py": "edited", "core/spec.py": "missing", "mine.py": "extra"}
    assert contents(copy) == before


def test_check_of_no_copy_fails_and_makes_none(tmp_path):
    assert listed(tmp_path / "absent", *ALL_PARTS) == dict.fromkeys(contents(SOURCE), "missing")
    assert not (tmp_path / "absent").exists()


def test_an_unedited_older_copy_upgrades(other_release):
    copy = other_release("0.0.1")
    assert listed(copy) == {"core/retrying.py": "missing", "engine/engine.py": "outdated", "retired.py": "outdated"}
    assert vendor(copy).exit_code == 0
    assert listed(copy) == {}


def test_an_interrupted_upgrade_can_be_finished(other_release):
    copy = other_release("0.0.1")
    shutil.copy(SOURCE / "engine/engine.py", copy / "engine")
    assert vendor(copy).exit_code == 0
    assert listed(copy) == {}


@pytest.mark.parametrize(
    ("version", "damaged", "named"),
    [
        ("0.0.1", "engine/engine.py", "local edits: engine/engine.py"),
        ("0.0.1", "retired.py", "local edits: retired.py"),
        ("0.0.1", "core/retrying.py", "local edits: core/retrying.py"),
        ("0.0.1", "VENDORED.json", "other files: engine/engine.py"),
        ("99.0", None, "99.0, which is newer"),
    ],
)
def test_only_force_overwrites_somebodys_work(other_release, version, damaged, named):
    copy = other_release(version)
    if damaged:
        (copy / damaged).write_text("# mine\n")
    before = contents(copy)
    result = vendor(copy)
    assert result.exit_code == 2 and named in result.stderr and "--force" in result.stderr
    assert contents(copy) == before
    assert vendor(copy, "--force").exit_code == 0
    assert set(listed(copy).values()) <= {"extra"}


def test_another_package_is_refused_and_even_force_deletes_none_of_it(tmp_path):
    package = tmp_path / "package"
    (package / "data").mkdir(parents=True)
    (package / "app.py").write_text("mine")
    assert "other files: app.py, data" in vendor(package).stderr
    assert contents(package) == {"app.py": b"mine"}
    for _ in range(2):
        assert "app.py, data" in vendor(package, "--force").stderr
    assert listed(package) == {"app.py": "extra", "data": "extra"}


def test_force_does_not_write_through_a_link(copy, tmp_path):
    (tmp_path / "elsewhere").write_text("mine")
    (copy / "engine/engine.py").unlink()
    (copy / "engine/engine.py").symlink_to(tmp_path / "elsewhere")
    assert vendor(copy, "--force").exit_code == 0
    assert (tmp_path / "elsewhere").read_text() == "mine"
    assert listed(copy) == {}


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["my-condor"], "not a Python name"),
        (["class"], "not a Python name"),
        (["file", "--force"], "Not a directory"),
        (["file/condor"], "Not a directory"),
        ([SOURCE, "--check"], "the shared module itself"),
        (["condor", "--check", "--force"], "takes no --force"),
        (["condor", "--with=fake", "--without=fake"], "both with and without fake"),
        (["condor", "--with=all"], "clusters"),
    ],
)
def test_bad_usage_names_the_cause(tmp_path, monkeypatch, arguments, named):
    monkeypatch.chdir(tmp_path)
    Path("file").write_text("mine")
    result = vendor(*arguments)
    assert result.exit_code == 2 and named in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_shared_module_imports_only_the_standard_library_and_its_own_files():
    outside = set()
    for path in SOURCE.rglob("*.py"):
        tree = ast.parse(path.read_bytes(), feature_version=(3, 7))
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        on_first_use = {node for function in functions for node in ast.walk(function)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and not 0 < node.level <= len(path.relative_to(SOURCE).parts):
                names = ["." * node.level + (node.module or "")]
            else:
                continue
            allowed = sys.stdlib_module_names | ({"htcondor2", "classad2"} if node in on_first_use else set())
            outside |= {(path.name, name) for name in names if name.split(".")[0] not in allowed}
    assert outside == set()


def test_the_flat_copy_of_the_first_release_upgrades_and_leaves_no_old_file(tmp_path):
    copy = tmp_path / "condor"
    (copy / "__pycache__").mkdir(parents=True)
    record = json.loads((Path(__file__).parents[1] / "formats/vendored-1.json").read_text())
    for name in record["sha256"]:
        (copy / name).write_text(name)
        (copy / "__pycache__" / name.replace(".py", ".cpython-311.pyc")).touch() if name.endswith(".py") else None
        record["sha256"][name] = hashlib.sha256(name.encode()).hexdigest()
    (copy / "VENDORED.json").write_text(json.dumps(record))
    assert listed(copy)["engine.py"] == "outdated"
    assert vendor(copy).exit_code == 0
    assert contents(copy).keys() == {*contents(SOURCE), "VENDORED.json"}
    assert [path.name for path in copy.rglob("*.pyc")] == ["__init__.cpython-311.pyc"]


def test_a_missing_or_linked_sub_package_is_noticed(copy, tmp_path):
    shutil.move(copy / "policy", tmp_path / "mine")
    assert listed(copy) == {f"policy/{name}": "missing" for name in contents(SOURCE / "policy")}
    (tmp_path / "mine/outcomes.py").write_text("mine")
    (copy / "policy").symlink_to(tmp_path / "mine")
    assert "local edits: policy" in vendor(copy).stderr
    assert vendor(copy, "--force").exit_code == 0
    assert listed(copy) == {} and (tmp_path / "mine/outcomes.py").read_text() == "mine"


def test_a_retired_sub_package_goes_whole(copy):
    (copy / "retired").mkdir()
    (copy / "retired/__init__.py").touch()
    record = json.loads((copy / "VENDORED.json").read_text())
    record["sha256"]["retired/__init__.py"] = hashlib.sha256(b"").hexdigest()
    (copy / "VENDORED.json").write_text(json.dumps(record))
    assert vendor(copy).exit_code == 0
    assert not (copy / "retired").exists()
