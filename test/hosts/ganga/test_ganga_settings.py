"""Settings in a real Ganga."""

import pytest
from hosts.ganga.session import GangaError, Session
from support import wait_for
from support.scraping import Metrics


def test_python_values_outlive_the_session_and_mistakes_are_refused(pool, tmp_path):
    with Session(pool, tmp_path, {"metrics": str(tmp_path / "ganga.prom")}) as ganga:
        ganga.run("""
            import datetime, pathlib
            settings = {"request_walltime": datetime.timedelta(days=2), "shared_paths": [pathlib.Path("/data")]}
            j = Job(backend=HTCondor(settings={"cores": 2}), splitter=ArgSplitter(args=[["a"], ["b"]]))
            j.backend.settings.update(settings)
            unsubmitted = Job(backend=HTCondor(settings=settings))
        """)
        with pytest.raises(GangaError, match="request_cpus"):
            ganga.run("j.submit()")
        ganga.run("del j.backend.settings['cores']; j.submit()")
        assert ganga.ends("j")["status"] == "completed"
        wait_for(lambda: Metrics((tmp_path / "ganga.prom").read_text())("outcomes_total", state="complete") == 2)
    with Session(pool, tmp_path) as ganga:
        for job in ("jobs(0)", "jobs(0).subjobs(1)", "jobs(1)"):
            assert ganga.value(f"dict({job}.backend.settings)")["shared_paths"] == ["/data"]
