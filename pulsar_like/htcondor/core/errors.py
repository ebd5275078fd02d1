"""Every error of the library, under one base class."""

from __future__ import annotations

import contextlib
import re
from typing import Any, Iterator, Sequence

_URL_PASSWORD = re.compile(r"(://[^\s:/@]*:)[^\s]*@")
_URL_OPTION = re.compile(r"(?i)([?&;,][\w.]*(?:password|secret|token|properties)\w*=)[^\s&]*")
_WEB_TOKEN = re.compile(r"eyJ[\w-]{6,}\.[\w-]{6,}(?:\.[\w-]*)?")


def redact(text: str) -> str:
    """Blank the passwords in URLs and the tokens in a text that is about to be shown or stored."""
    return _WEB_TOKEN.sub("***", _URL_OPTION.sub(r"\1***", _URL_PASSWORD.sub(r"\1***@", text)))


class PulsarLikeError(Exception):
    """Base of all errors that the library raises on purpose."""

    def __init__(self, message: str = "") -> None:
        super().__init__(redact(message))


class ConfigurationError(PulsarLikeError, ValueError):
    """A setting, a job description or another input is unusable."""


class ScheddError(PulsarLikeError):
    """The pool did not answer, or refused. This never means "no such job"; a submit's outcome is unknown."""


class HistoryIncomplete(ScheddError):
    """The schedd gave only a part of its history, or none. `ads` holds what it did give."""

    def __init__(self, message: str = "", ads: Sequence[dict[str, Any]] = ()) -> None:
        super().__init__(message)
        self.ads = list(ads)


class SubmitFailed(ScheddError):
    """A submit failed in words that fit both a refusal and a schedd that has died under it."""


class ScheddFull(ScheddError):
    """The schedd's queue has stayed full. The jobs can be sent again when some have left it."""


class ScheddUnreachable(ScheddError):
    """The request was not sent."""


class AccessDenied(ScheddUnreachable):
    """The pool refused our credentials, which waiting will not change."""


class SubmitRejected(PulsarLikeError):
    """HTCondor refused a submit description, and queued none of its jobs."""


class DescriptionRejected(SubmitRejected):
    """HTCondor refused something that all jobs of the description share, so a part of them would be refused too."""


class QueueFull(SubmitRejected):
    """The jobs would exceed one of the schedd's limits on its queue."""


class StoreError(PulsarLikeError):
    """A ledger or store cannot be read or written."""


class StoreUnavailable(StoreError):
    """A ledger or store did not answer. A write may or may not have been made, and can be repeated."""


@contextlib.contextmanager
def needs_part(part: str, what: str) -> Iterator[None]:
    """Surround the import of a part that a vendored copy may lack, so that such a copy refuses `what` by name."""
    try:
        yield
    except ModuleNotFoundError:
        raise ConfigurationError(f"{what} needs a part that this copy lacks. Vendor it `--with {part}`.") from None
