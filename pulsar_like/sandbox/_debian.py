"""Unpacks Debian's HTCondor into the user's cache, without root and without touching apt's own state."""

import fcntl
import logging
import os
import platform
import shutil
import tempfile
from pathlib import Path

from ._commands import output_of
from ._config import check_path
from ._errors import SandboxError

_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_SUITES = {"oldoldstable", "oldstable", "stable", "testing", "unstable", "sid"}
_SUITES |= {"bullseye", "bookworm", "trixie", "forky", "duke"}

# apt reads this after the machine's settings, so their proxies and credentials apply, but not their hooks or pins.
_APT_CONFIG = """\
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear APT::Default-Release;
APT::Update::Error-Mode "any";
APT::Sandbox::User "root";
Acquire::Languages "none";
Dir::Etc::sourcelist "{apt}/sources.list";
Dir::Etc::sourceparts "{apt}/empty";
Dir::Etc::preferences "{apt}/status";
Dir::Etc::preferencesparts "{apt}/empty";
Dir::State "{apt}";
Dir::State::lists "{apt}/lists";
Dir::State::status "{apt}/status";
Dir::Cache "{apt}";
Dir::Cache::archives "{apt}/archives";
Dir::Log "{apt}";
"""

log = logging.getLogger("pulsar_like.sandbox")


def unpacked(suite: str) -> Path:
    """Return the `usr` directory of that suite's HTCondor, which is fetched on first use.

    The tree gets its final name in one rename, so whatever has that name is complete.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "pulsar-like"
    root = cache / f"htcondor-{suite}-{platform.machine()}"
    check_path(root, "set XDG_CACHE_HOME to another directory")
    if not root.exists():
        mirrors = _usable_mirrors()
        cache.mkdir(parents=True, exist_ok=True)
        with open(f"{root}.lock", "w") as lock:
            log.warning("Unpacking HTCondor from Debian %s into %s (once; about 160 MB)", suite, root)
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not root.exists():
                _build(root, suite, mirrors)
    return root / "usr"


def debian_mirrors() -> list[str]:
    """Return the URIs that may be Debian's main archive. A vendor's may be among them, and fails on its signature."""
    wanted = ("--format", "$(RELEASE) $(REPO_URI)", "Target-Of: deb", "Component: main")
    listed = output_of("apt-get", "indextargets", "--no-release-info", *wanted)
    sources = (line.partition(" ") for line in listed.splitlines())
    uris = (uri.replace(" ", "%20") for suite, _, uri in sources if suite in _SUITES and not uri.startswith("cdrom:"))
    return list(dict.fromkeys(uris))


def _usable_mirrors() -> list[str]:
    missing = [tool for tool in ("apt-get", "dpkg-deb") if not shutil.which(tool)]
    if missing:
        raise SandboxError(f"this machine has no {', '.join(missing)}")
    mirrors = debian_mirrors()
    if not mirrors:
        raise SandboxError("apt's sources name no Debian mirror")
    if not _KEYRING.exists():
        raise SandboxError("the package debian-archive-keyring is not installed")
    return mirrors


def _build(root: Path, suite: str, mirrors: list[str]) -> None:
    # Each attempt has a directory of its own, since the apt-get of a killed one may still be writing.
    prefix = f"{root.name}.partial-"
    for abandoned in root.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=root.parent, ignore_cleanup_errors=True) as work:
        tree = Path(work, "tree")
        for package in _download(Path(work, "apt"), suite, mirrors):
            if package.name.startswith(("condor_", "patchelf_", "lib", "zlib")):
                output_of("dpkg-deb", "-x", package, tree)
        _relocate(tree, root)
        tree.rename(root)


def _download(apt: Path, suite: str, mirrors: list[str]) -> list[Path]:
    """Fetch condor and all that it depends on: an empty status file tells apt that nothing is installed."""
    for name in ("empty", "lists/partial", "archives/partial"):
        (apt / name).mkdir(parents=True)
    (apt / "status").touch()
    (apt / "apt.conf").write_text(_APT_CONFIG.format(apt=apt))
    apt_get = ("apt-get", "-qq", "-c", str(apt / "apt.conf"))
    failures = []
    for mirror in mirrors:
        (apt / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirror} {suite} main\n")
        try:
            output_of(*apt_get, "update")
            output_of(*apt_get, "install", "-y", "--download-only", "--no-install-recommends", "condor", "patchelf")
        except SandboxError as error:
            failures.append(str(error))
        else:
            return sorted(apt.glob("archives/*.deb"))
    raise SandboxError("\n".join(failures))


def _relocate(tree: Path, root: Path) -> None:
    """Make the programs in `tree` load its libraries, libc included, once it has been renamed to `root`.

    LD_LIBRARY_PATH would not do: jobs, and the system's programs that the daemons run, must keep the system's libc.
    """
    loader = next(tree.glob("usr/lib/*-linux-*/ld*.so.[0-9]"), None)
    if loader is None:
        raise SandboxError("Debian's packages hold no dynamic loader")
    patchelf = (str(loader), "--library-path", str(loader.parent), str(tree / "usr/bin/patchelf"))
    final_loader = root / loader.relative_to(tree)
    for pattern in ("usr/bin/condor_*", "usr/sbin/condor_*", "usr/libexec/condor/*"):
        for program in tree.glob(pattern):
            if program.is_symlink() or not program.is_file() or not _is_dynamic_program(program):
                continue
            output_of(*patchelf, "--set-interpreter", final_loader, program)
            output_of(*patchelf, "--force-rpath", "--set-rpath", f"{root}/usr/lib:{final_loader.parent}", program)


def _is_dynamic_program(path: Path) -> bool:
    content = path.read_bytes()
    return content.startswith(b"\x7fELF") and b"\0.interp\0" in content
