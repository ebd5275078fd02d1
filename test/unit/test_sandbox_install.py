"""Where the sandbox gets its daemons. Nothing here downloads or starts any."""

import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pulsar_like.sandbox import Sandbox, SandboxError, _debian, _install
from pulsar_like.sandbox.pytest_plugin import unavailable

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")


@pytest.fixture
def bare_machine(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """No HTCondor, no apt and an empty cache."""
    monkeypatch.setenv("PATH", str(tmp_path / "usr/sbin"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("PULSAR_LIKE_SANDBOX_VERSION", raising=False)
    monkeypatch.setattr(_install, "_SYSTEM_PATH", ())


def fake_condor(prefix: Path, version: str) -> Path:
    for name in ("bin/condor_version", "sbin/condor_master"):
        (prefix / name).parent.mkdir(parents=True)
        (prefix / name).write_text(f"#!/bin/sh\necho '$CondorVersion: {version} $'\n")
        (prefix / name).chmod(0o755)
    return prefix


@pytest.mark.skipif(not shutil.which("apt-get"), reason="needs apt")
def test_mirrors_come_from_both_kinds_of_source(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    (tmp_path / "apt.conf").write_text(f'Dir::Etc "{tmp_path}";\n')
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    (tmp_path / "sources.list").write_text(
        "# deb file:/commented bookworm main\n"
        "deb-src file:/source bookworm main\n"
        "deb file:/security bookworm-security main\n"
        "deb file:/ubuntu noble main\n"
        "deb file:/vendor bookworm stable\n"
        "deb [arch=amd64] file:/classic bookworm contrib main # ours\n"
    )
    (tmp_path / "sources.list.d").mkdir()
    (tmp_path / "sources.list.d/debian.sources").write_text(
        "Types: deb\nURIs: file:/disabled\nSuites: trixie\nComponents: main\nEnabled: no\n\n"
        "Types: deb deb-src\n# a comment\nuris: file:/first\n file:/second\nSuites: trixie trixie-updates\n"
        "Components: main\nSigned-By: /usr/share/keyrings/debian-archive-keyring.pgp\n"
    )
    assert _debian.debian_mirrors() == ["file:/classic/", "file:/first/", "file:/second/"]


@pytest.mark.usefixtures("bare_machine")
class TestChoice:
    def test_with_no_way_to_get_daemons_it_says_what_to_install(self) -> None:
        with pytest.raises(SandboxError, match="(?s)has no apt-get.*Install HTCondor's daemons"):
            Sandbox().start()

    def test_installed_daemons_win_unless_another_version_is_wanted(
        self, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        installed = fake_condor(tmp_path / "usr", "24.0.3")
        debian = {"trixie": fake_condor(tmp_path / "old", "23.9.6"), "sid": fake_condor(tmp_path / "new", "25.14.1")}
        monkeypatch.setattr(_debian, "unpacked", debian.get)
        assert _install.find(None).prefix == installed
        monkeypatch.setenv("PULSAR_LIKE_SANDBOX_VERSION", "23.9")
        assert _install.find(None).prefix == debian["trixie"]
        assert _install.find("24").prefix == installed
        assert _install.find("25.x").prefix == debian["sid"]
        with pytest.raises(SandboxError, match="holds 25.14.1"):
            _install.find("25.1")

    @pytest.mark.parametrize(("version", "reason"), [("latest", "not an HTCondor version"), ("9", "only 23.9")])
    def test_an_impossible_version_is_refused(self, version: str, reason: str) -> None:
        with pytest.raises(SandboxError, match=reason):
            Sandbox(version=version).start()


@pytest.mark.usefixtures("bare_machine")
class TestUnpacking:
    @pytest.fixture(autouse=True)
    def builds(self, monkeypatch: pytest.MonkeyPatch) -> list[Path]:
        built: list[Path] = []
        monkeypatch.setattr(_debian, "_usable_mirrors", list)
        monkeypatch.setattr(_debian, "_download", lambda *_: [])
        monkeypatch.setattr(_debian, "_relocate", lambda tree, _: built.append(fake_condor(tree / "usr", "25.1.0")))
        return built

    def test_it_is_announced_only_when_it_happens(self, caplog: pytest.LogCaptureFixture) -> None:
        assert _debian.unpacked("sid") == _debian.unpacked("sid")
        assert [(record.name, record.levelname) for record in caplog.records] == [("pulsar_like.sandbox", "WARNING")]

    def test_racers_share_one_build(self, builds: list[Path], monkeypatch: pytest.MonkeyPatch) -> None:
        all_found_it_missing = threading.Barrier(4, timeout=60)
        monkeypatch.setattr(_debian, "_usable_mirrors", all_found_it_missing.wait)
        with ThreadPoolExecutor(4) as racers:
            assert all(racers.map(lambda _: (_debian.unpacked("sid") / "sbin/condor_master").exists(), range(4)))
        assert len(builds) == 1

    def test_an_interrupted_build_is_never_used(self, monkeypatch: pytest.MonkeyPatch) -> None:
        def interrupted(tree: Path, root: Path) -> None:
            fake_condor(tree / "usr", "0.0.0")
            Path(f"{root}.partial-of-a-killed-process").mkdir()
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(_debian, "_relocate", interrupted)
            _debian.unpacked("sid")
        found = _install.find(None)
        root = found.prefix.parent
        assert found.version == (25, 1, 0)
        assert sorted(os.listdir(root.parent)) == [root.name, f"{root.name}.lock"]


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)])
def test_unavailable_skips_except_in_ci(monkeypatch: pytest.MonkeyPatch, ci: str, outcome: type[BaseException]) -> None:
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="no pool") as raised:
        unavailable("no pool")
    assert raised.type is outcome
