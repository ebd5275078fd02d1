"""The schedd client that calls htcondor2 in this process. Each call holds the GIL, and a submit has no timeout."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import json
import os
import pwd
import sys
import threading
import warnings
from typing import Any, Callable, Iterator, Mapping, Sequence

from ..core.destination import ScheddRoute
from ..core.errors import AccessDenied, ConfigurationError, ScheddError
from .base import REASON, RELEASE, Ad
from .direct import LOCATION_ATTRIBUTES, DirectClient, Location, address_settings
from .messages import credential_error, login_needed, schedd_error, submit_error, submit_warnings, warnings_in

_UNLOCATED = "(unable to locate it: is the pool up, and does it let us in?)"
# A submit changes the bindings' settings and Python's warning filters for a moment, and both are process-wide.
_submit_locks: dict[int, threading.Lock] = {}
_submit_numbers = itertools.count(1)


class BindingsClient(DirectClient):
    """`warn` takes each warning about a submit."""

    def __init__(
        self, bindings: Any, route: ScheddRoute, warn: Callable[[str], None] = submit_warnings.warning
    ) -> None:
        super().__init__(route)
        self._bindings = bindings
        self._classad = importlib.import_module("classad2")
        self._warn = warn
        self._unspooled: dict[int, Any] = {}

    @contextlib.contextmanager
    def _errors(self, doing: str, hint: str = "") -> Iterator[None]:
        try:
            yield
        except (ValueError, self._bindings.HTCondorException) as error:
            # A ValueError is about a constraint that does not parse, or a reply that is not UTF-8.
            raise schedd_error(doing, f"{error} {hint}") from None

    def _ad(self, location: Location) -> Any:
        return self._classad.ClassAd(
            {"MyType": "Scheduler", "MyAddress": location.address, "CondorVersion": location.version}
        )

    def _ask(self, doing: str, call: Callable[[Any], Any], repeatable: bool = True) -> Any:
        def ask(location: Location) -> Any:
            with self._errors(doing):
                return call(self._bindings.Schedd(self._ad(location)))

        return self._call(ask, repeatable)

    def _default_schedd(self) -> Location:
        with self._errors("find the schedd", _UNLOCATED):
            ad = self._bindings.Collector().locate(self._bindings.DaemonType.Schedd)
        # Unlike the question for its name, a query says why it failed.
        with self._errors("reach the schedd"):
            self._bindings.Schedd(ad).query("ClusterId == 0 && ProcId == 0", ["ProcId"])
        return self._schedd_at(ad["MyAddress"])

    def _schedd_ads(self, source: str | None, constraint: str) -> list[Ad]:
        with self._errors(f"find the schedd {self._route.name or self._route.schedd or ''}".rstrip(), _UNLOCATED):
            collector = self._bindings.Collector(source)
            return _plain(collector.query(self._bindings.AdType.Schedd, constraint, list(LOCATION_ATTRIBUTES)))

    def _settings(self, location: Location | None, *names: str) -> dict[str, str]:
        with self._errors("read the schedd's settings"):
            settings = self._bindings.RemoteParam(self._ad(location)) if location else self._bindings.param
            values = {name: settings.get(name) for name in names}
        return {name: str(value) for name, value in values.items() if value not in (None, "", "Not defined")}

    def submit(self, description: str, spool: bool = False) -> tuple[int, int]:
        try:
            parsed = self._bindings.Submit(description)
        except (ValueError, self._bindings.HTCondorException) as error:
            raise submit_error(str(error), False, description) from None
        _name_accounting_user(parsed)

        def submit(location: Location) -> Any:
            self._issue_credentials(parsed, location)
            _replace_lost_references()
            try:
                with self._overriding({"SUBMIT_FACTORY_JOBS_BY_DEFAULT": "false"}), self._passing_warnings_on():
                    return self._bindings.Schedd(self._ad(location)).submit(parsed, spool=spool)
            except (ValueError, self._bindings.HTCondorException) as error:
                # A ValueError is about a queue statement that does not parse, unless a reply was not UTF-8.
                sent = isinstance(error, UnicodeError) or not isinstance(error, ValueError)
                raise submit_error(str(error), sent, description) from None

        result = self._call(submit, repeatable=False)
        if spool:
            # Clusters that lost the race to be recorded are never spooled, so only the latest few are kept.
            self._unspooled = dict([*self._unspooled.items(), (result.cluster(), result)][-64:])
        return result.cluster(), result.num_procs()

    def _issue_credentials(self, parsed: Any, location: Location) -> None:
        """Run the site's credential producer and ask for OAuth tokens, as condor_submit does before each submit."""
        with contextlib.ExitStack() as stack:
            if location.credd:  # The bindings would give the credentials to this machine's credd, not the schedd's.
                settings = stack.enter_context(address_settings("CREDD", location.credd, location.version))
                stack.enter_context(self._overriding(settings))
            try:
                url = parsed.issue_credentials()
            except self._bindings.HTCondorException as error:
                raise credential_error(str(error)) from None
        if url:
            raise login_needed(url)

    @contextlib.contextmanager
    def _overriding(self, settings: Mapping[str, str]) -> Iterator[None]:
        param = self._bindings.param
        with _submit_locks.setdefault(os.getpid(), threading.Lock()):
            before = {name: str(param.get(name, "")) for name in settings}
            try:
                param.update(settings)
                yield
            finally:
                param.update(before)

    @contextlib.contextmanager
    def _passing_warnings_on(self) -> Iterator[None]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
        for warning in caught:
            if warning.category is UserWarning:
                for text in warnings_in(f"WARNING: {warning.message}"):
                    self._warn(text)

    def spool(self, cluster: int) -> None:
        result = self._unspooled.pop(cluster, None)
        if result is None:
            raise ScheddError(f"The process that submitted cluster {cluster} ended before it had sent the input files")
        self._ask("send the input files", lambda schedd: schedd.spool(result), repeatable=False)

    def retrieve(self, constraint: str) -> None:
        self._ask("fetch the output files", lambda schedd: schedd.retrieve(constraint), repeatable=False)

    def query(self, constraint: str, attributes: Sequence[str]) -> list[Ad]:
        return _plain(self._ask("query the schedd", lambda schedd: schedd.query(constraint, list(attributes))))

    def owner(self) -> str:
        if not hasattr(self._bindings, "ping"):
            raise ConfigurationError("These bindings cannot ask the schedd who we are. Name the account in `owner`.")

        def ping(location: Location) -> Any:
            with self._errors("ask the schedd who we are"):
                return self._bindings.ping(location.address, "WRITE")

        return str(self._call(ping)["MyRemoteUserName"]).partition("@")[0]

    def job_count(self) -> int:
        totals = self._bindings.QueryOpt.SummaryOnly
        ads = self._ask("count the schedd's jobs", lambda schedd: schedd.query("false", opts=totals))
        return int(ads[0]["AllusersJobs"])

    def _ask_history(self, location: Location, constraint: str, attributes: Sequence[str], until: str) -> list[Ad]:
        since = self._classad.ExprTree(until)  # Older bindings take a string for a job id.
        with self._errors("read the schedd's history"):
            return _plain(self._bindings.Schedd(self._ad(location)).history(constraint, list(attributes), since=since))

    def _tools_directory(self) -> str:
        return self.parameter("BIN")

    def act(self, action: str, constraint: str) -> None:
        verb = self._bindings.JobAction.Release if action == RELEASE else self._bindings.JobAction.Remove
        # The reason is dropped unless it comes in a pair.
        totals = self._ask(f"{action} jobs", lambda schedd: schedd.act(verb, constraint, (REASON, None)))
        if totals is None or totals["TotalError"]:
            raise ScheddError(f"The schedd failed to {action} jobs")
        if totals["TotalPermissionDenied"]:
            raise AccessDenied(f"The schedd refused to {action} jobs: permission denied")

    def _edit(self, location: Location, constraint: str, attribute: str, value: str) -> None:
        schedd = self._bindings.Schedd(self._ad(location))
        with self._errors("edit jobs"):
            schedd.edit(constraint, attribute, value)
        with contextlib.suppress(self._bindings.HTCondorException):
            schedd.reschedule()

    def machines(self, constraint: str, attributes: Sequence[str], timeout: float | None = None) -> list[Ad]:
        with self._errors("query the collector"):
            collector = self._bindings.Collector(self._route.collector)
            return _plain(collector.query(self._bindings.AdType.Startd, constraint, list(attributes)))


def _name_accounting_user(parsed: Any) -> None:
    """Charge a group's job to this user, as condor_submit does. The bindings would leave the user's name empty."""
    has_group = parsed.get("accounting_group") or parsed.get("nice_user", "").lower() == "true"
    if has_group and not parsed.get("accounting_group_user"):
        with contextlib.suppress(KeyError):  # The account has no name.
            parsed["accounting_group_user"] = pwd.getpwuid(os.geteuid()).pw_name


def _replace_lost_references() -> None:
    """Make up for the reference to None that the bindings drop at each submit, a hundred submits at a time.

    Before Python 3.12, None is freed with its last reference, which aborts the process after some thousand submits.
    """
    if next(_submit_numbers) % 100 == 0 and sys.version_info < (3, 12):
        with contextlib.suppress(ImportError):
            import ctypes

            for _ in range(100):
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(None))


def _plain(ads: list[Any]) -> list[Ad]:
    """Convert ads to JSON data. There can be 100,000, so this empties `ads` as it goes and parses many at a time."""
    plain: list[Ad] = []
    while ads:
        plain += json.loads(f"[{','.join(map(_json, ads[:1000]))}]", strict=False)
        del ads[:1000]
    return plain


def _json(ad: Any) -> str:
    try:
        return str(ad.printJson())
    except UnicodeDecodeError as error:  # One job's hold reason must not cost all jobs their answers.
        return error.object.decode(errors="replace")
