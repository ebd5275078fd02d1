"""Finds Debian's archive among the machine's apt sources."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ._commands import output_of

_SUITES = {"oldoldstable", "oldstable", "stable", "testing", "unstable", "sid"}
_SUITES |= {"bullseye", "bookworm", "trixie", "forky", "duke"}
_CLASSIC = re.compile(r"\s*deb\s+(?:\[(?P<options>[^\]]*)\]\s*)?(?P<uri>\S+)\s+(?P<suite>\S+)(?P<components>.*)")


class _Source(NamedTuple):
    uri: str
    suites: list[str]
    components: list[str]
    signed_by: str

    def is_debian(self) -> bool:
        """Say whether a source is Debian's. Vendors use the same names of suites, but sign with their own keys."""
        return (
            not _SUITES.isdisjoint(self.suites)
            and "main" in self.components
            and (not self.signed_by or "debian-archive" in self.signed_by)
        )


def debian_mirrors() -> list[str]:
    """Return the URIs that may be Debian's main archive, in the order in which apt reads them."""
    settings = output_of("apt-config", "shell", "LIST", "Dir::Etc::sourcelist/f", "PARTS", "Dir::Etc::sourceparts/d")
    places = dict(word.split("=", 1) for word in shlex.split(settings))
    parts = Path(places["PARTS"])
    sources: list[_Source] = []
    for path in [Path(places["LIST"]), *sorted([*parts.glob("*.list"), *parts.glob("*.sources")])]:
        try:
            text = path.read_text(errors="replace")
        except OSError:
            continue
        sources += _deb822(text) if path.suffix == ".sources" else _classic(text)
    return list(dict.fromkeys(s.uri for s in sources if s.is_debian() and not s.uri.startswith("cdrom:")))


def _classic(text: str) -> Iterator[_Source]:
    for line in text.splitlines():
        if entry := _CLASSIC.match(line.partition("#")[0]):
            key = re.search(r"signed-by=(\S+)", entry["options"] or "")
            yield _Source(entry["uri"], [entry["suite"]], entry["components"].split(), key[1] if key else "")


def _deb822(text: str) -> Iterator[_Source]:
    for stanza in re.split(r"\n\s*\n", re.sub(r"(?m)^#.*\n?", "", text)):
        unfolded = re.sub(r"\n[ \t]+", " ", stanza)
        fields = {name.lower(): value.split() for name, value in re.findall(r"(?m)^([\w-]+):(.*)", unfolded)}
        enabled = "".join(fields.get("enabled", [])).lower() not in ("no", "false")
        if enabled and "deb" in fields.get("types", []):
            key = " ".join(fields.get("signed-by", []))
            for uri in fields.get("uris", []):
                yield _Source(uri, fields.get("suites", []), fields.get("components", []), key)
