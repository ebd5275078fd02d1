"""Pickles a call. This module is imported on first use, so that the package imports without cloudpickle."""

import contextlib
import functools
import io
import pickle
import sys
from typing import Any

from .worker import describe

try:
    import cloudpickle
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "Running functions needs cloudpickle: install pulsar_like with its extra `functions`.", name=error.name
    ) from None

__all__ = ["cloudpickle", "dumps", "unpicklable"]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.named: list[type] = []

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if reduced is not NotImplemented and isinstance(obj, type):
            with contextlib.suppress(AttributeError, KeyError):
                if functools.reduce(getattr, obj.__qualname__.split("."), sys.modules[obj.__module__]) is obj:
                    self.named.append(obj)
        return reduced


def unpicklable(error: Exception) -> pickle.PicklingError:
    return pickle.PicklingError(f"The function or its arguments cannot be pickled: {describe(error)}")


def dumps(objects: object) -> bytes:
    """Return two pickles: the objects, and those of their classes that a result can refer to by name."""
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    try:
        pickler.dump(objects)
        pickler.dump(list(pickler.named))
    except Exception as error:
        raise unpicklable(error) from error
    return stream.getvalue()
