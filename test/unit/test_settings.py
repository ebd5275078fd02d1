"""Settings and submit commands as people write them."""

import json
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.seeded import SEEDED

from pulsar_like.htcondor import ConfigurationError, Destination
from pulsar_like.htcondor.core.commands import KNOWN_COMMANDS
from pulsar_like.htcondor.core.mistakes import already_accepted
from pulsar_like.htcondor.core.settings import SETTINGS
from pulsar_like.htcondor.core.values import decode_text, format_duration, format_size, parse_duration, parse_size
from pulsar_like.htcondor.submitfile.description import Describer

SPELLINGS = {
    "request_walltime": {
        86400: ("24:00:00", 86400, "86400", "1-0:00:00", "1-00:00:00", "1d", "24 h", "1 Day", timedelta(days=1)),
        5400: ("90:00", "01:30:00", "90m", "1.5h", "1h 30m", "1h30m", " 90 minutes ", 5400.0, 5399.5),
        0: (0, "0", "", None),
    },
    "request_memory": {
        "4096": ("4G", "4 GiB", "4gb", "4Gi", "4096M", "4096 MB", 4096, 4096.0, "4\xa0G", "4.000000000000001G"),
        "11674": ("11.399999999999999G", "11.4G"),
        "31": ("30.40", 30.4),
        "ifThenElse(x, 1, 2)": ("ifThenElse(x, 1, 2)",),
        "2 * 1024": ("2 * 1024",),
    },
    "request_disk": {"1048576": ("1G", 1048576, "1024 MiB")},
    "request_cpus": {"3": (3, "3", "3.0", 3.0)},
    "request_gpus": {None: (0, "0", ""), "1": (1, "1")},
    "spool": {True: (True, "True", "YES", "on", 1), False: (False, "false", "NO", "0", "")},
    "stream_output": {"true": (True, "True", "yes"), "false": (False, "NO")},
    "should_transfer_files": {"YES": (True, "YES", "yes"), "NO": (False, "NO"), "IF_NEEDED": ("IF_NEEDED",)},
    "getenv": {"true": (True, "True"), "PATH, HOME": ("PATH, HOME", ["PATH", "HOME"])},
    "hold_grace": {"never": ("never", "Never"), 900: ("15m", 900), 0: (0,), None: ("",)},
    "allowed_job_duration": {"7200": ("2h", "2:00:00", 7200), "MY.Limit": ("MY.Limit",)},
    "requirements": {"A == True && (B != 1 || C == false)": ("A == True &&\n  (B != 1 || C == false)\n",), None: ("",)},
    "priority": {"-5": (-5, "-5")},
    "accounting_group_user": {"40123": (40123,)},
    "x509userproxy": {"/a/proxy": (Path("/a/proxy"),)},
    "+Group": {'""': ('""',), '"bio"': ('"bio"',), "true": (True,)},
}


@pytest.mark.parametrize("key", SPELLINGS)
def test_spellings_of_values(key):
    for expected, spellings in SPELLINGS[key].items():
        assert [Destination({key: value})[key] for value in spellings] == [expected] * len(spellings)


@pytest.mark.parametrize(
    "key",
    [
        "request_cpus",
        "REQUEST_CPUS",
        "RequestCpus",
        "request-cpus",
        "Submit_Request_CPUs",
        "submit_submit_request_cpus",
    ],
)
def test_spellings_of_keys(key):
    assert Destination({key: 2}).commands == {"request_cpus": "2"}


@pytest.mark.parametrize("sizes", ["2G, 8G", "2G,8G,", ["2G", 8192]])
def test_memory_steps(sizes):
    assert Destination({"request_memory": "1G", "retry_request_memory": sizes}).memory_steps == [1024, 2048, 8192]
    assert Destination({"request_memory": "4G", "retry_request_memory": sizes}).memory_steps == [4096, 8192]


def test_precedence():
    both = {"submit_request_cpus": 2, "request_cpus": 1}
    assert Destination(both)["request_cpus"] == Destination(dict(reversed(both.items())))["request_cpus"] == "2"
    assert Destination(both, {"request_cpus": 3})["request_cpus"] == "3"
    assert Destination(both, {"request_cpus": ""})["request_cpus"] == "2"
    assert Destination({"request_gpus": 1}, {"request_gpus": "0"}).commands == {}
    assert Destination({"+group": '"a"'}, {"MY.Group": '"b"'}).commands == {"+Group": '"b"'}


@pytest.mark.parametrize(
    "key, value",
    [
        *(("request_walltime", value) for value in ("soon", "-5", "1:60", "1:60:00", "1-12:00", "1h30", True, "nan")),
        *(("submit_request_memory", value) for value in ("lots", "{mem}G", "4,5G", "4 GG", 0, -1, "inf", ["4G"])),
        ("request_cpus", 2.5),
        ("max_held_count", -1),
        ("spool", "maybe"),
        ("hold_grace", "forever"),
        ("query_interval", 0),
        ("allowed_job_duration", "long"),
        ("retry_request_memory", "8G, 2G"),
        ("shared_paths", "data"),
        ("htcondor_client", "rest"),
        ("htcondor_schedd", "-name other"),
        ("hold_rules", [{"failure": "memory"}]),
        ("hold_rules", [{"failure": "cpu", "code": 26}]),
        ("hold", True),
        ("submit_log", "mine.log"),
        ("queue", 3),
        ("pl_c0", "x"),
        ("+PeriodicRelease", True),
        ("+PulsarLikeTag", '"x"'),
        ("description", "a\nqueue 3"),
        ("a\nb", 1),
    ],
)
def test_an_unusable_value_is_named(key, value):
    with pytest.raises(ConfigurationError) as raised:
        Destination({key: value}, source="app.yml")
    assert str(raised.value).startswith(f"app.yml: {key} = {value!r}: ")


@pytest.mark.parametrize(
    "key, value",
    [
        ("+Token", "hunter2\nx"),
        ("db_password", ["hunter2"]),
        ("environment", "A=1 API_KEY=hunter2\nx"),
        ("environment", {"SECRET": "hunter2\nx"}),
        ("+Url", "x" * 160 + "mongodb://me:hunter2" + "2" * 50 + "@db/\nx"),
        ("htcondor_config", ["eyJhunter2.hunter2x.y"]),
    ],
)
def test_no_secret_is_in_an_error(key, value):
    with pytest.raises(ConfigurationError) as raised:
        Destination({key: value})
    assert key in str(raised.value) and "hunter2" not in str(raised.value)


def test_a_hosts_own_keys_do_not_break_a_lenient_destination():
    mixed = {"tmp_dir": True, "container": [{"type": "docker"}], "docker_volumes": "$defaults", "request_cpus": "4"}
    destination = Destination(mixed, lenient=True)
    assert (destination["request_cpus"], destination.skipped) == ("4", ("container",))
    with pytest.raises(ConfigurationError, match="lots"):
        Destination({**mixed, "request_memory": "lots"}, lenient=True)


def test_our_settings_are_never_submitted_and_getenv_is_no_default():
    ours = {"request_walltime": "1h", "max_held_count": 1, "htcondor_schedd": "a", "htcondor_collector": "b:9618"}
    submitted = Describer(Destination(ours)).base
    assert not submitted.keys() & {*SETTINGS, "getenv"}
    assert "3600" in submitted["periodic_hold"]


@SEEDED
@given(st.integers(0, 10**8))
def test_every_form_of_a_duration_gives_its_seconds(seconds):
    minutes, s = divmod(seconds, 60)
    hours, m = divmod(minutes, 60)
    days, h = divmod(hours, 24)
    forms = (
        seconds,
        f"{minutes}:{s:02}",
        f"{hours}:{m:02}:{s:02}",
        f"{days}-{h}:{m:02}:{s:02}",
        format_duration(seconds),
    )
    assert set(map(parse_duration, forms)) == {seconds}


@SEEDED
@given(
    st.integers(1, 10**6), st.sampled_from("mgtMGT"), st.sampled_from(["", "B", "b", "iB"]), st.sampled_from(["", " "])
)
def test_every_form_of_a_size_gives_its_mebibytes(number, unit, suffix, space):
    assert parse_size(f"{number}{space}{unit}{suffix}") == number * 1024 ** "mgt".index(unit.lower())
    assert parse_size(format_size(number)) == number


_PLAUSIBLE = st.text("0123456789:-., dhmsGMiB()\n", max_size=8) | st.sampled_from(["never", "yes", "/a", "tools"])
_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | _PLAUSIBLE
_VALUES = _SCALARS | st.lists(_SCALARS, max_size=2) | st.dictionaries(_SCALARS, _SCALARS, max_size=2)
_KEYS = st.sampled_from(sorted(SETTINGS)) | st.sampled_from(sorted(KNOWN_COMMANDS)) | _SCALARS


@SEEDED
@given(st.dictionaries(_KEYS, _VALUES, min_size=1, max_size=2))
def test_any_mapping_is_refused_or_survives_being_stored_and_adds_no_line(mapping):
    try:
        destination = Destination(mapping)
    except ConfigurationError:
        return
    assert Destination(json.loads(json.dumps(destination.as_dict()))).as_dict() == destination.as_dict()
    assert Destination(already_accepted(json.loads(destination.terms))).terms == destination.terms
    for key, value in Describer(destination).base.items():
        assert not {"\n", "\r", "\0"} & set(key + value) and not value.endswith("\\")


@SEEDED
@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), max_size=20),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_text_is_decoded_however_it_was_saved(value, encoding, newline):
    text = f"managers:\n  _default_:\n    description: {value}\n"
    assert decode_text(text.replace("\n", newline).encode(encoding)) == text
