"""A host is told of a script's end only when the script cannot run again."""

from support import pools, wait_for

from pulsar_like.htcondor import Script, ScriptEngine


def test_a_failed_script_that_is_held_and_released_has_not_ended(pool, tmp_path):
    script = Script("7", str(tmp_path), *(str(tmp_path / name) for name in ("sh", "out", "err", "log", "code")))
    (tmp_path / "sh").write_text(
        "#!/bin/sh\nif [ -e code ]; then code=0; else code=3; fi\necho $code > code\nexit $code\n"
    )
    (tmp_path / "sh").chmod(0o755)
    engine = ScriptEngine(str(tmp_path / "removals"), {"on_exit_hold": "ExitCode != 0", "periodic_release": "MayGoOn"})
    engine.start(script, {})

    def status():
        return engine.poll([script])["7"]

    try:
        wait_for(lambda: status().exit_code is not None)
        assert status().state == "held"
        pool.run("condor_qedit", status().external_id, "MayGoOn", "true")
        wait_for(lambda: status().final)
        assert (status().state, status().exit_code) == ("complete", 0)
        pools.assert_empty(pool)
    finally:
        engine.shutdown()
