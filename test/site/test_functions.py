"""Functions on an execute host that has neither the user's files nor the user's Python."""

import json

from support import scripts


def test_a_script_prints_what_it_does_on_cpythons_executor(submit_host):
    program = scripts.write(submit_host.directory, {"manager": submit_host.settings})
    assert json.loads(submit_host.cli(program=program)[0]) == scripts.EXPECTED


def test_a_map_takes_its_modules_along_and_runs_again_after_an_edit(access_point):
    scripts.write(access_point.directory)
    script = f"""
        import helper, pulsar_like
        with pulsar_like.Client({str(access_point.config)!r}) as client:
            print(list(client.map(helper.double, [1, 2], name="m", chunksize=2, update=True)))
    """
    assert access_point.python(script) == "[2, 4]\n"
    (access_point.directory / "package/constants.py").write_text("FACTOR = 30\n")
    assert access_point.python(script) == "[30, 60]\n"
