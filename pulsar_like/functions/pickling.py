"""Pickles calls. This module is imported on first use, so that the package imports without cloudpickle.

A call is a series of pickles from one pickler, so an object that two of them hold stays one object. A large argument
has a pickle of its own at the start, whose bytes are the same in every call. That is how it comes to be stored once.
"""

import contextlib
import dataclasses
import functools
import os
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from .calls import LARGE_BYTES, Call, CallFiles, Piece, current_directory, import_cloudpickle
from .modules import imports, is_own, own_modules
from .worker import describe

cloudpickle = import_cloudpickle()

_CACHED_FUNCTION = type(functools.cache(abs))
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
#: The pickler writes a long string or an array's data in one go. One of this size is a piece by itself.
_BUFFER_BYTES = 256 * 1024
#: No more than so many parts of one object are given pickles or pieces of their own.
_MOST_PARTS = 16


class _TooLargeError(Exception):
    pass


class _Runs:
    """Keeps what a pickler writes, without copying it, as runs of bytes that are to become one piece each."""

    def __init__(self, limit: float = float("inf")) -> None:
        self.runs: list[list[Any]] = [[]]
        self._room = limit

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        self._room -= view.nbytes
        if self._room < 0:
            raise _TooLargeError
        if view.nbytes >= _BUFFER_BYTES and len(self.runs) < 2 * _MOST_PARTS:
            self.runs += [[view], []]
        else:
            self.runs[-1].append(view)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc, name-defined]
    """Also pickles what a script may define and only an import would otherwise bring, and notes what it has met."""

    def __init__(self, stream: object) -> None:
        super().__init__(stream)
        #: The functions and classes that go by value, though this process knows them by name.
        self.named: list[object] = []
        self.modules: set[str] = set()

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        kind = type(obj)
        if kind is _CACHED_FUNCTION and (obj.__module__ == "__main__" or "<locals>" in obj.__qualname__):
            arguments = (obj.__wrapped__, obj.cache_parameters())
            reduced = (lambda function, options: functools.lru_cache(**options)(function)), arguments
        elif kind is functools.cached_property:
            return kind, (obj.func,), {"attrname": obj.attrname}
        elif kind is weakref.WeakKeyDictionary:  # A function with functools.singledispatch has one.
            return kind, (dict(obj),)
        elif kind in _LOCKS and any(obj is value for value in list(vars(sys.modules["__main__"]).values())):
            return _LOCKS[kind], ()
        self.modules.add(obj.__name__ if issubclass(kind, types.ModuleType) else kind.__module__)
        if not issubclass(kind, type | types.FunctionType | _CACHED_FUNCTION):
            return reduced
        if reduced is NotImplemented:
            self.modules.add(obj.__module__)
            return reduced
        if kind is types.FunctionType:
            self.modules.update(imports(obj.__code__, obj.__globals__.get("__package__")))
        with contextlib.suppress(AttributeError, KeyError):
            if functools.reduce(getattr, obj.__qualname__.split("."), sys.modules[obj.__module__]) is obj:
                self.named.append(obj)
        return reduced


def unpicklable(error: Exception) -> pickle.PicklingError:
    return pickle.PicklingError(f"The function or its arguments cannot be pickled: {describe(error)}")


def modules_reached(value: object) -> set[str]:
    """Return the names of the modules that a value refers to, or that its functions import."""
    pickler = Pickler(types.SimpleNamespace(write=id))
    pickler.dump(value)
    return pickler.modules


def _large_parts(value: Any, depth: int = 5) -> list[object]:
    """Return the innermost large objects that short lists, dicts, partials and dataclasses hold in `value`."""
    try:
        Pickler(_Runs(LARGE_BYTES)).dump(value)
        return []
    except _TooLargeError:
        inner: Any = ()
    except Exception:  # It may be a part that its owner does not pickle.
        return []
    if type(value) is functools.partial:
        inner = (value.func, value.args, value.keywords)
    elif type(value) in (tuple, list, dict):
        inner = value.values() if type(value) is dict else value
    elif dataclasses.is_dataclass(type(value)):
        inner = getattr(value, "__dict__", {}).values()
    if depth == 0 or len(inner) > _MOST_PARTS:
        return [value]
    return [part for each in inner for part in _large_parts(each, depth - 1)][:_MOST_PARTS] or [value]


def shared_parts(function: object, first: Sequence[object] = (), last: Sequence[object] = ()) -> list[object]:
    """Return what the calls of a map have in common, going by the arguments of its first and its last."""
    in_last = set(map(id, _large_parts(last)))
    large = [part for part in _large_parts(first) if id(part) in in_last]
    return [*large, *_large_parts(function), (function, *map(type, first))]


@functools.lru_cache(maxsize=1)
def _import_paths(cwd: str, *entries: str) -> dict[str, list[str]]:
    """Return sys.path for a job that has this interpreter, and for one that has another."""
    path = [os.path.join(cwd, entry) if entry else cwd for entry in entries]
    return {"path": path, "own_path": list(filter(is_own, path))}


class CallPickler:
    """Pickles calls of one function. The `shared` objects are pickled only once, and begin every call."""

    def __init__(self, files: CallFiles, function: object, shared: Sequence[object] = ()) -> None:
        self._files, self._function, self._shared = files, function, shared
        #: The pickler that has written the shared objects, and its pieces.
        self._start: tuple[Pickler, list[Piece]] | None = None
        self._contexts: dict[frozenset[str], tuple[str, Piece]] = {}

    def _dump(self, objects: Iterable[object], limit: float = float("inf")) -> tuple[Pickler, list[Piece]]:
        """Go on from the shared start with a pickle of each object, and one of the definitions that have names."""
        stream = _Runs(limit)
        pickler, pieces = Pickler(stream), list[Piece]()
        if self._start:
            start, pieces = self._start[0], list(self._start[1])
            pickler.memo, pickler.globals_ref = start.memo, dict(start.globals_ref)
            pickler.named, pickler.modules = list(start.named), set(start.modules)
        for each in (*objects, pickler.named):
            try:
                pickler.dump(list(each) if each is pickler.named else each)
            except _TooLargeError:
                raise
            except Exception as error:
                raise unpicklable(error) from error
            pieces += [self._files.piece(run) for run in stream.runs if run]
            stream.runs = [[]]
        return pickler, pieces

    def _context(self, names: frozenset[str]) -> tuple[str, Piece]:
        """Return the current directory, and the pickle of all that a job needs before it can load a call."""
        if names not in self._contexts:
            cwd, inode = current_directory()
            paths = _import_paths(cwd, *(entry for entry in sys.path if isinstance(entry, str)))
            modules = {name: tuple(module) for name, module in own_modules(names).items()}
            context = {"cwd": cwd, "inode": inode, "prefix": sys.prefix, "modules": modules, **paths}
            self._contexts[names] = cwd, self._files.piece([pickle.dumps(context)])
        return self._contexts[names]

    def calls(self, rows: Sequence[tuple[Any, ...]], keywords: dict[str, Any]) -> list[Call]:
        """Return a call for each row of arguments. They are in one pickle. Raises PicklingError or StoreError."""
        if self._shared and not self._start:
            self._start = self._dump(self._shared)
        whole = (self._function, rows, keywords)
        try:
            pickler, pieces = self._dump([whole], LARGE_BYTES)
        except _TooLargeError:
            pickler, pieces = self._dump([*_large_parts(whole), whole])
        cwd, context = self._context(frozenset(pickler.modules))
        all_pieces = (context, *pieces)
        return [Call(cwd, all_pieces, position) for position in range(len(rows))]
