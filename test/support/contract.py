"""What every manager type has to do."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from pulsar_like import ConfigurationError, JobSpec, PulsarLikeError

from . import until_file, wait_for
from .driving import finish, is_running, manager_of, noting, outcomes, python, reaches, shell, starts


class ManagerContract:
    """A subclass supplies the fixture `kind`."""

    @pytest.fixture
    def manager(self, kind):
        with manager_of(kind) as built:
            yield built

    def test_each_job_ends_as_its_program_did(self, manager, tmp_path):
        words = ["a b", "it's", '"', "$(HOME)", "", "é"]
        echo = ["sh", "-c", 'printf "%s|" "$@" "$GIVEN" "$(pwd -P)"; echo oops >&2', "sh", *words]
        jobs = {
            "echo": JobSpec(echo, cwd=str(tmp_path), env={"GIVEN": "x = y"}, stdout="out", stderr="err"),
            "exit": shell("exit 3", tmp_path),
            "signal": shell("kill -9 $$", tmp_path),
            "program": JobSpec(["no-such-program"], cwd=str(tmp_path)),
            "input": shell("true", tmp_path, inputs=["absent"]),
            "slow": shell("sleep 100", tmp_path, settings={"request_walltime": 1}),
        }
        assert list(manager.launch(jobs)) == list(jobs)
        ended = finish(manager, jobs)
        assert list(outcomes(ended).values()) == ["complete", "exit_code", "killed", "executable", "files", "walltime"]
        assert (ended["echo"].exit_code, ended["exit"].exit_code, ended["signal"].signal) == (0, 3, 9)
        assert all(status.message for status in ended.values() if status.failure)
        assert (tmp_path / "out").read_text().split("|") == [*words, "x = y", str(tmp_path), ""]
        assert (tmp_path / "err").read_text() == "oops\n"

    def test_each_job_of_a_batch_gets_its_own_words(self, manager, tmp_path):
        words = ["a b,c", " it's ", '"', "$(Process) $$(Arch)", "", "é\t", "back\\", "# )"]
        script = ["sh", "-c", 'printf "%s|%s" "$1" "$GIVEN"', "sh"]
        jobs = {
            f"j{number}": JobSpec([*script, word], cwd=str(tmp_path), env={"GIVEN": word}, stdout=f"out, {number}")
            for number, word in enumerate(words)
        }
        assert set(outcomes(finish(manager, manager.launch(jobs))).values()) == {"complete"}
        assert [(tmp_path / spec.stdout).read_text() for spec in jobs.values()] == [f"{w}|{w}" for w in words]

    def test_an_unknown_job_is_lost_and_no_jobs_are_no_error(self, manager):
        assert outcomes(manager.status(["never-launched"])) == {"never-launched": "lost"}
        assert manager.launch({}) == manager.status([]) == manager.kill([]) == manager.recover() == {}

    def test_unusable_ids_are_refused(self, manager, tmp_path):
        with pytest.raises(ConfigurationError, match="job id"):
            manager.launch({"good": noting(tmp_path, "good"), "../bad": shell("true", tmp_path)})
        assert outcomes(manager.status(["good"])) == {"good": "lost"}
        for call in (manager.status, manager.kill, manager.recover):
            with pytest.raises(ConfigurationError, match="list of job ids"):
                call("good")

    def test_kill_ends_what_is_live_and_nothing_else(self, manager, tmp_path):
        jobs = {"done": shell("true", tmp_path), "live": shell("echo $$ > pid; exec sleep 100", tmp_path)}
        manager.launch(jobs)
        finish(manager, ["done"])
        reaches(manager, "live", "running")
        pid = wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text().strip())
        killed = manager.kill(["done", "live", "later"])
        assert outcomes(killed) == {"done": "complete", "live": "cancelled", "later": "cancelled"}
        manager.drain()
        wait_for(lambda: not is_running(pid), 30)
        assert manager.launch({**jobs, "later": noting(tmp_path, "later")}) == killed == manager.kill(killed)
        assert not starts(tmp_path)

    def test_threads_that_launch_the_same_jobs_start_each_once(self, manager, tmp_path):
        def work(number):
            jobs = {name: noting(tmp_path, name) for name in ("a", "b", f"own{number}")}
            manager.launch(jobs)
            finish(manager, jobs)
            return manager.launch(jobs)

        with ThreadPoolExecutor(4) as threads:
            answers = list(threads.map(work, range(4)))
        assert all(status.state == "complete" for answer in answers for status in answer.values())
        assert len({answer["a"] for answer in answers}) == 1
        assert starts(tmp_path) == dict.fromkeys(["a", "b", "own0", "own1", "own2", "own3"], 1)

    def test_keep_going_decides_what_follows_a_refused_job(self, manager, tmp_path):
        for prefix, keep_going in (("on", True), ("off", False)):
            jobs = {f"{prefix}{number}": noting(tmp_path, f"{prefix}{number}") for number in range(3)}
            jobs[f"{prefix}1"] = jobs[f"{prefix}1"]._replace(settings={"request_walltime": "soon"})
            manager.launch(jobs, keep_going)
        ended = finish(manager, ["on0", "on1", "on2", "off0", "off1", "off2"])
        assert list(outcomes(ended).values()) == ["complete", "submit", "complete", "complete", "submit", "submit"]
        assert "request_walltime" in ended["off1"].message and "earlier job" in ended["off2"].message
        assert starts(tmp_path) == {"on0": 1, "on2": 1, "off0": 1}

    def test_after_a_crash_outcomes_stand_and_live_jobs_are_settled(self, kind, tmp_path):
        go = tmp_path / "go"
        crashing = python(
            f"""
            manager, here = manager_of({kind!r}), Path({str(tmp_path)!r})
            manager.launch({{"done": shell("exit 3", here), "live": noting(here, "live", {until_file(go)!r})}})
            finish(manager, ["done"])
            wait_for(lambda: starts(here))
            reaches(manager, "live", "running")  # The event log can be behind the program.
            os.kill(os.getpid(), signal.SIGKILL)
            """
        )
        assert crashing.wait() == -signal.SIGKILL
        with manager_of(kind) as manager:
            # Before recovery, too, the answer is the right one.
            assert manager.status(["done"])["done"].exit_code == 3
            if manager.durable:
                assert outcomes(manager.recover()) == {"live": "running"}
            go.touch()
            manager.recover()
            manager.launch({"live": noting(tmp_path, "live")})
            assert outcomes(finish(manager, ["live"])) == {"live": "complete" if manager.durable else "unknown"}
        assert starts(tmp_path) == {"live": 1}

    def test_a_reopened_job_is_a_new_attempt_once(self, manager, tmp_path):
        first = finish(manager, manager.launch({"job": noting(tmp_path, "job", "exit 1")}))
        assert manager.reopen(first) == ["job"]
        second = finish(manager, manager.launch({"job": noting(tmp_path, "job")}))["job"]
        assert (second.state, second.attempt) == ("complete", 2)
        assert manager.reopen(first) == []
        assert starts(tmp_path) == {"job": 2}

    def test_no_settings_are_shared(self, kind, tmp_path):
        given, own = {"shared_paths": ["/data"]}, {"request_walltime": 1}
        with manager_of(kind, tmp_path / "one", **given) as one, manager_of(kind, tmp_path / "two", **given) as two:
            before = repr(one.settings)
            given["shared_paths"].append("/given")
            two.settings["shared_paths"].append("/read")
            one.launch({"limited": shell("sleep 100", tmp_path, settings=own)})
            assert own == {"request_walltime": 1}
            own["request_walltime"] = 1000
            one.launch({"free": shell(until_file(tmp_path / "go"), tmp_path)})
            assert outcomes(finish(one, ["limited"])) == {"limited": "walltime"}
            (tmp_path / "go").touch()
            assert outcomes(finish(one, ["free"])) == {"free": "complete"}
            assert repr(one.settings) == repr(two.settings) == before and "walltime" not in before
            assert outcomes(two.status(["free"])) == {"free": "lost"}

    def test_shutdown_can_be_repeated_and_nothing_starts_after_it(self, manager, tmp_path):
        manager.shutdown()
        manager.shutdown()
        with pytest.raises(PulsarLikeError, match="shut down"):
            manager.launch({"job": noting(tmp_path, "job")})
