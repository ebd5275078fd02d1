"""Loading a configuration file."""

import re
import sys
from pathlib import Path

import pytest

from pulsar_like import ConfigurationError, build_managers
from pulsar_like.htcondor import Destination
from pulsar_like.htcondor.core.settings import SETTINGS
from pulsar_like.managers import load_config

SAMPLE = """\
# Réglages
store: jobs.sqlite
managers:
  _default_: &shared
    type: queued_htcondor
    request_walltime: 24:00:00
    max_idle_time: 90:00
    submit_request_memory: 30.40
    submit_should_transfer_files: YES
    submit_accounting_group_user: 0123
    submit_description: café
    submit_requirements: 'OpSys == "LINUX"'
  gpu:
    <<: *shared
    max_idle_time: 01:00:00
    htcondor_config: pools/gpu.conf
"""
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-le"),
    "a comment in windows-1252": lambda text: "# café\n".encode("cp1252") + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: text.replace("\n", " \n\n").encode(),
    "no-break spaces": lambda text: text.replace("  ", "\xa0\xa0").replace(": ", ":\xa0").encode(),
    "capitals": lambda text: (
        text.replace("managers", "Managers").replace("type", "TYPE").replace("max_", "MAX_").encode()
    ),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "pools.yml"


def refusal(path, text):
    path.write_text(text, encoding="utf-8")
    with pytest.raises(ConfigurationError) as raised:
        build_managers(path)
    assert str(path) in str(raised.value)
    return str(raised.value)


def test_a_value_that_does_not_decode_is_refused(path):
    path.write_bytes("manager:\n  description: café\n".encode("cp1252"))
    with pytest.raises(ConfigurationError, match="line 2 does not decode. Save the file as UTF-8"):
        load_config(path)


@pytest.mark.parametrize("how", SAVED)
def test_however_it_was_saved(path, how, caplog):
    path.write_bytes(SAVED[how](SAMPLE))
    config = load_config(path)
    expected = {
        "request_walltime": 86400,
        "max_idle_time": 5400,
        "request_memory": "31",
        "should_transfer_files": "YES",
        "accounting_group_user": "0123",
        "description": "café",
        "requirements": 'OpSys == "LINUX"',
    }
    assert {name: (m.type, Destination(m.settings).as_dict()) for name, m in config.managers.items()} == {
        "_default_": ("queued_htcondor", expected),
        "gpu": ("queued_htcondor", dict(expected, max_idle_time=3600, htcondor_config=f"{path.parent}/pools/gpu.conf")),
    }
    assert (config.store, caplog.text) == (str(path.parent / "jobs.sqlite"), "")


def test_the_manual_has_every_setting_and_its_example_loads(path, caplog):
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text(encoding="utf-8")
    assert set(re.findall(r"(?m)^\| `(\w+)` \|", page.partition("## Submit commands")[0])) == set(SETTINGS)
    path.write_text(re.search(r"(?s)```yaml\n(.*?)```", page)[1])
    assert Destination(load_config(path).manager("gpu").settings)["+Project"] == '"imaging"'
    assert not caplog.text


def test_choosing_a_manager():
    assert load_config({"managers": {"only": None}}).manager().name == "only"
    assert load_config({"manager": {"type": "local"}, "managers": {"b": None}}).manager().type == "local"
    with pytest.raises(ConfigurationError, match="Choose one of: a, b"):
        load_config({"managers": {"a": None, "b": None}}).manager()


@pytest.mark.parametrize(
    "text, words",
    [
        ("manager: {type: queued_condor, request_memory: lots}", "manager _default_: request_memory = 'lots'"),
        ("manager: {type: queued_htcondr}", "Did you mean queued_htcondor?"),
        ("manager: {request_cpus: 1, RequestCpus: 2}", "request_cpus and RequestCpus are the same"),
        ("manager:\n  spool: true\n  spool: false", "line 3: the key 'spool' is given twice"),
        ("manager: {}\nmanagers: {_default_: {}}", "the same manager"),
        ("managers: {a: {}}\nManagers: {b: {}}", "given twice"),
        ("mangers: {a: {}}", "Did you mean managers?"),
        ("type: queued_htcondor", "Settings go under managers"),
        ("manager: {type: local}\nrequest_memory: 4G", "Settings go under managers"),
        ("managers: {type: local}", "manager type = 'local': expected keys and values"),
        ("managers: [a, b]", "expected keys and values"),
        ("managers: {../a: {}}", "cannot be '../a'"),
        ("store: [a]", "MongoDB URL"),
        ("- a", "expected keys such as"),
        ("# nothing\n", "is empty"),
        (
            "manager:\n\ttype: local",
            "line 2: not valid YAML: found character '\\t' that cannot start any token; indent",
        ),
        ("manager:\n  requirements: !HasDocker", "quote a value that starts with"),
        ("manager: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("manager: !!bool maybe", "not valid YAML"),
        ("manager: !!int [1]", "not valid YAML"),
        ("? [a]\n: b", "not valid YAML"),
        ("manager: \0", "unacceptable character"),
    ],
)
def test_a_mistake_is_named(path, text, words):
    assert words in refusal(path, text)


def test_a_missing_file(path):
    with pytest.raises(ConfigurationError, match="pools.yml cannot be read: No such file"):
        load_config(path)


def aliases(first, count, width):
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * width}]\n" for n in range(count))


@pytest.mark.parametrize(
    "text, limit",
    [
        ("#" * (1024 * 1024 + 1), "1 MiB"),
        ("a: " + "[" * 5000, "32 levels"),
        ("a: &a [*a]", "32 levels"),
        (aliases("x", 400, 1), "32 levels"),
        (aliases("x", 12, 9), "200000 values"),
        (aliases("x" * 10_000, 4, 9), "16 MiB"),
    ],
    ids=range(6),
)
def test_past_a_limit(path, text, limit):
    assert limit in refusal(path, text)


@pytest.mark.parametrize(
    "text",
    [
        "store: mongodb://me:hunter2@db/jobs: x",
        "store: [mongodb://me:hunter2@db/jobs]",
        "managers: mongodb://me:hunter2@db/jobs",
        "managers: [{private_token: hunter2}]",
        "private_token: *hunter2",
        "private_token: !hunter2",
    ],
)
def test_no_secret_is_in_an_error(path, text):
    assert "hunter2" not in refusal(path, text)


def test_no_secret_is_in_a_repr():
    assert "hunter2" not in repr(load_config({"store": "mongodb://me:hunter2@db/jobs"}))


def test_a_misspelt_key_is_refused(path):
    assert "Did you mean request_walltime?" in refusal(path, "manager: {type: local, request_waltime: 1}")


def test_other_keys_pass_without_a_word(caplog):
    sound = {"+Memory": 1, "request_fpgas": 1, "retry_request_memory_max": 1, "cron_minute": 1, "submit_my_macro": 1}
    assert len(Destination(load_config({"manager": sound}).manager().settings).commands) == 5
    assert not caplog.text


def test_a_configured_pool_without_a_client_is_no_reason_to_run_locally(monkeypatch, tmp_path):
    monkeypatch.setenv("CONDOR_CONFIG", str(tmp_path / "pool.conf"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "htcondor2", None)
    with pytest.raises(ConfigurationError, match="neither its bindings nor its tools.*type: local"):
        build_managers()
