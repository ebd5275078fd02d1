"""What the bindings client and the tools client do alike: find the right schedd, edit jobs and read all of history."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
import time
from abc import abstractmethod
from typing import Callable, Iterator, NamedTuple, Sequence, TypeVar

from ..core.destination import ScheddRoute
from ..core.errors import ConfigurationError, HistoryIncomplete, ScheddError, ScheddUnreachable
from ..core.quoting import quote_string
from .base import NAME_SECONDS, Ad, ScheddClient
from .tool_runner import ToolRunner

T = TypeVar("T")

LOCATION_ATTRIBUTES = ("Name", "MyAddress", "CondorVersion", "CredDIpAddr")
# A call that fails this soon has met a stale address or session, not a stalled schedd.
_PROMPT_SECONDS = 5.0
_HISTORY, _HELPERS, _SCAN_LIMIT = "HISTORY", "HISTORY_HELPER_MAX_CONCURRENCY", "HISTORY_HELPER_MAX_HISTORY"
# HTCondor 25 has a scan limit of two thousand million by default, which no history reaches.
_NO_SCAN_LIMIT = 10**9
_DOMAIN = "FILESYSTEM_DOMAIN"
_NO_HISTORY = re.compile(r"HISTORY (undefined in remote|is unset|is not defined)")
_HISTORY_REFUSED = re.compile(r"(?i)refusing to queue|Failed to launch history helper|parse errors in history")


class Location(NamedTuple):
    """Where a schedd was found."""

    name: str
    address: str
    version: str
    #: True if the collector gave the address, and False if the schedd itself was asked for its name.
    advertised: bool
    #: The address of the daemon that keeps credentials for an advertised schedd.
    credd: str | None = None


def _from_collector(ad: Ad) -> Location:
    return Location(ad["Name"], ad["MyAddress"], ad["CondorVersion"], advertised=True, credd=ad.get("CredDIpAddr"))


@contextlib.contextmanager
def address_settings(daemon: str, address: str, version: str) -> Iterator[dict[str, str]]:
    """Give the settings that make HTCondor take this address for the local daemon's, where it has no option for one."""
    with contextlib.ExitStack() as cleanup:
        try:
            file = cleanup.enter_context(tempfile.NamedTemporaryFile("w", prefix="htcondor-address-"))
            print(address, version, sep="\n", file=file, flush=True)
        except OSError as error:
            raise ScheddUnreachable(f"A temporary file for a daemon's address cannot be written: {error}") from None
        # Each of these would otherwise come before the address file.
        rivals = (f"{daemon}_{name}" for name in ("HOST", "NAME", "DAEMON_AD_FILE", "SUPER_ADDRESS_FILE"))
        yield {**dict.fromkeys(rivals, ""), f"{daemon}_ADDRESS_FILE": file.name}


class DirectClient(ScheddClient):
    """A client that talks to HTCondor itself. It keeps to the schedd that it has found until a call fails."""

    def __init__(self, route: ScheddRoute) -> None:
        self._route = route
        self._location: Location | None = None
        self._located_at = 0.0

    @abstractmethod
    def _default_schedd(self) -> Location:
        """Find the schedd that condor_q would ask if it were given no name."""

    @abstractmethod
    def _schedd_ads(self, source: str | None, constraint: str) -> list[Ad]:
        """Ask a collector (by default the configuration's), or a schedd at its address, for LOCATION_ATTRIBUTES."""

    @abstractmethod
    def _settings(self, location: Location | None, *names: str) -> dict[str, str]:
        """Return those of the named settings that have a value: the schedd's, or without a location our own."""

    @abstractmethod
    def _edit(self, location: Location, constraint: str, attribute: str, value: str) -> None:
        """Edit jobs and ask for a negotiation. Raises ScheddError if no job matches."""

    @abstractmethod
    def _ask_history(self, location: Location, constraint: str, attributes: Sequence[str], until: str) -> list[Ad]:
        """Have the schedd scan its history."""

    def _tools_directory(self) -> str:
        """Return the directory of condor_history, or "" to find it on PATH."""
        return ""

    def name(self) -> str:
        if not self._route.name and time.monotonic() - self._located_at > NAME_SECONDS:
            self._location = None
        return self._locate().name

    def parameter(self, name: str, timeout: float | None = None) -> str:
        return self._settings(None, name).get(name, "")

    def is_remote(self) -> bool:
        theirs = self._call(lambda location: self._settings(location, _DOMAIN)).get(_DOMAIN, "")
        return theirs.lower() != self.parameter(_DOMAIN).lower()

    def _call(self, call: Callable[[Location], T], repeatable: bool = True) -> T:
        """Make a call to the schedd. A restarted schedd can have another address, so a failure is followed up once."""
        known, began = self._location, time.monotonic()
        try:
            return call(known or self._locate())
        except HistoryIncomplete:
            raise
        except ScheddError as error:
            self._location = None
            prompt = time.monotonic() - began < min(_PROMPT_SECONDS, self._route.timeout / 2)
            if not (known and prompt and (repeatable or isinstance(error, ScheddUnreachable))):
                raise
        return self._call(call, repeatable)

    def _locate(self) -> Location:
        location = self._location
        if not location:
            try:
                location = self._named_schedd(self._route.name) if self._route.name else self._configured_schedd()
            except ScheddError as error:
                raise error if isinstance(error, ScheddUnreachable) else ScheddUnreachable(str(error)) from None
            self._location, self._located_at = location, time.monotonic()
        return location

    def _configured_schedd(self) -> Location:
        name, collector = self._route.schedd, self._route.collector
        if name:
            location = self._schedd_at(name) if name[0] == "<" else self._advertised(name) or self._schedd_of_host(name)
            if not location:
                raise ScheddUnreachable(f"The collector knows no schedd named {name}")
            return location
        if not collector:
            return self._default_schedd()
        ads = self._schedd_ads(collector, "true")
        names = sorted({ad["Name"] for ad in ads})
        if not names:
            raise ScheddUnreachable(f"The collector {collector} knows no schedd")
        if len(names) > 1:  # Taking any of them could give another one next time.
            raise ConfigurationError(
                f"{collector} has several schedds; set htcondor_schedd to one of {', '.join(names)}"
            )
        return _from_collector(ads[0])

    def _named_schedd(self, name: str) -> Location:
        try:
            configured = self._configured_schedd()
        except (ScheddError, ConfigurationError) as error:
            with contextlib.suppress(ScheddError, ConfigurationError):
                location = self._advertised(name)
                if location:
                    return location
            if isinstance(error, ConfigurationError) and "several schedds" not in str(error):
                raise
            kind = type(error) if isinstance(error, ScheddError) else ScheddUnreachable
            raise kind(f"The schedd {name} cannot be reached. {error}") from None
        if configured.name.lower() == name.lower():
            return configured
        try:
            location, why = self._advertised(name), "does not know it"
        except ScheddError as error:
            location, why = None, f"could not be asked for it ({error})"
        if not location:
            raise ScheddUnreachable(
                f"The jobs belong to the schedd {name}, but the HTCondor configuration ({self._route.config}) now leads"
                f" to {configured.name}, and the collector {why}. Run this on the access point of {name}, or try again"
                " when that schedd is back in the pool."
            )
        return location

    def _advertised(self, name: str) -> Location | None:
        for ad in self._schedd_ads(self._route.collector, f"Name == {quote_string(name)}"):
            return _from_collector(ad)
        return None

    def _schedd_of_host(self, host: str) -> Location | None:
        """Find a schedd by its short host name, which HTCondor's tools also accept."""
        if "." in host or "@" in host:
            return None
        ads = self._schedd_ads(self._route.collector, "true")
        names = {ad["Name"] for ad in ads if ad["Name"].lower().startswith(f"{host.lower()}.")}
        return self._advertised(names.pop()) if len(names) == 1 else None

    def _schedd_at(self, address: str) -> Location:
        """Ask a schedd for its name. HTCondor's clients only guess the name of the local one."""
        for ad in self._schedd_ads(address, "true"):
            return Location(ad["Name"], address, ad["CondorVersion"], advertised=False)
        raise ScheddUnreachable(f"No schedd is at the address {address}")

    def _local_schedd(self) -> tuple[str | None, bool]:
        """Return the address in the local schedd's address file, and whether HTCondor goes there by default."""
        settings = self._settings(None, "SCHEDD_HOST", "SCHEDD_ADDRESS_FILE")
        try:
            with open(settings.get("SCHEDD_ADDRESS_FILE", os.devnull), encoding="utf-8", errors="replace") as file:
                address = file.readline().strip()
        except OSError:
            address = ""
        return address if address.startswith("<") else None, "SCHEDD_HOST" not in settings

    def edit(self, constraint: str, attribute: str, value: str) -> None:
        def edit(location: Location) -> None:
            try:
                self._edit(location, constraint, attribute, value)
            except ScheddError as error:
                # HTCondor has one text for a refused edit and for an edit that matches no job.
                if not re.search("jobs matching constraint|by constraint", str(error)):
                    raise
                if self.query(constraint, ["ProcId"]):
                    raise ScheddError(
                        f"The schedd did not set {attribute}. It refuses that for another user's jobs, and for an"
                        f" attribute that the site protects. {error}"
                    ) from None

        self._call(edit)

    def history(self, constraint: str, attributes: Sequence[str], until: str) -> list[Ad]:
        return self._call(lambda location: self._history(location, constraint, attributes, until))

    def _history(self, location: Location, constraint: str, attributes: Sequence[str], until: str) -> list[Ad]:
        settings = self._settings(location, _HISTORY, _HELPERS, _SCAN_LIMIT)
        if _HISTORY not in settings:
            return []

        def from_file() -> list[Ad] | None:
            """The bindings cannot read the file, but a machine that runs a schedd has condor_history."""
            with contextlib.suppress(ScheddError, ConfigurationError):
                if self._can_read(location, settings[_HISTORY]):
                    tools = ToolRunner(self._route, self._tools_directory())
                    command = ["condor_history", "-search", settings[_HISTORY], "-since", until]
                    return tools.ads("read the schedd's history", command, constraint, attributes)
            return None

        # A schedd without history helpers leaves the question unanswered for ever, and a scan limit cuts it silently.
        limit = _number(settings.get(_SCAN_LIMIT), _NO_SCAN_LIMIT)
        disabled, limited = _number(settings.get(_HELPERS), 1) <= 0, 0 < limit < _NO_SCAN_LIMIT
        ads = from_file() if disabled or limited else None
        if ads is not None:
            return ads
        if disabled:
            raise HistoryIncomplete(f"The schedd {location.name} answers no history queries ({_HELPERS} = 0).")
        try:
            ads = self._ask_history(location, constraint, attributes, until)
        except ScheddError as error:
            if _NO_HISTORY.search(str(error)):
                return []
            if not _HISTORY_REFUSED.search(str(error)):
                raise
            ads = from_file()
            if ads is None:
                raise HistoryIncomplete(str(error)) from None
            return ads
        if limited and len(self._ask_history(location, "true", ["ProcId"], until)) >= limit:
            raise HistoryIncomplete(
                f"The schedd {location.name} searches only the last {limit} jobs of its history ({_SCAN_LIMIT}).", ads
            )
        return ads

    def _can_read(self, location: Location, history: str) -> bool:
        """Tell whether this path is the schedd's history here too. Every access point has a file of that name."""
        directory, name = os.path.split(history)
        try:
            files = [os.path.join(directory, file) for file in os.listdir(directory) if file.startswith(name)]
        except OSError:
            return False
        address, _ = self._local_schedd()
        if not address or not all(os.access(file, os.R_OK) for file in files):
            return False
        return address == location.address or self._schedd_at(address).name == location.name


def _number(text: str | None, default: int) -> int:
    try:
        return int(text or "")
    except ValueError:
        return default
