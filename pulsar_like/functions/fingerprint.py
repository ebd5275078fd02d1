"""Tells whether two processes ask for the same calls.

Pickles cannot be compared: they differ in the order of sets, in which equal objects are one object, in the random ids
that cloudpickle gives classes, and in the file and line of each function. The fingerprint leaves these out.
"""

import contextlib
import dis
import hashlib
import pickle
import types
from typing import Any, TypeVar

from .pickling import Pickler, unpicklable

_METHOD_TYPES = (types.FunctionType, staticmethod, classmethod, property)
_SMALL, _LONG = (int, float, bool, type(None), pickle.PickleBuffer), 1000


def _global_names(code: types.CodeType) -> set[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return own.union(*map(_global_names, inner))


def _function_parts(function: types.FunctionType) -> object:
    cells = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            cells.append(cell.cell_contents)
    used = sorted(_global_names(function.__code__) & function.__globals__.keys() - {"__doc__", "__file__"})
    values = [(name, function.__globals__[name]) for name in used]
    return function.__code__, function.__defaults__, function.__kwdefaults__, cells, values, vars(function)


def _class_parts(cls: type) -> object:
    members = [
        (name, member)
        for name, member in sorted(vars(cls).items())
        if isinstance(member, _METHOD_TYPES) or not name.startswith(("__", "_abc_"))
    ]
    return cls.__qualname__, cls.__bases__, members


class _Hasher(Pickler):
    def __init__(self, digests: "_Digests", fast: bool) -> None:
        self.digest = hashlib.sha256()
        super().__init__(types.SimpleNamespace(write=self.digest.update))
        #: Without the memo, equal objects give equal bytes whether or not they are one object.
        self.fast = fast
        self._digests, self._has_begun = digests, False

    def persistent_id(self, obj: Any) -> str | None:
        is_whole, self._has_begun = not self._has_begun, True
        if type(obj) in _SMALL or (type(obj) in (str, bytes) and len(obj) < _LONG):
            return None
        digests = self._digests
        if type(obj) in (set, frozenset):
            if digests.by_parts and not is_whole:
                return digests.of(obj)
            return digests.of(sorted(map(digests.of, obj)))
        if isinstance(obj, types.CodeType):
            arguments = (obj.co_argcount, obj.co_kwonlyargcount, obj.co_varnames)
            return digests.of((obj.co_code, obj.co_consts, obj.co_names, arguments))
        if isinstance(obj, TypeVar):
            return obj.__name__
        if isinstance(obj, type | types.FunctionType):
            if id(obj) not in digests.definitions and super().reducer_override(obj) is NotImplemented:
                return None  # The job imports it by name.
            return digests.of_definition(obj)
        return digests.of_part(obj) if digests.by_parts and self.fast and not is_whole else None


class _Digests:
    """With `by_parts`, each object is hashed once, however often it is held, and its digest stands for it."""

    def __init__(self, by_parts: bool) -> None:
        self.by_parts = by_parts
        #: These hold on to each object, so that no other gets its id. A part that is being hashed has no digest yet.
        self.definitions: dict[int, tuple[object, str]] = {}
        self._parts: dict[int, tuple[object, str | None]] = {}

    def _hash(self, value: object, fast: bool) -> str:
        hasher = _Hasher(self, fast)
        hasher.dump(value)
        return hasher.digest.hexdigest()

    def of(self, value: object) -> str:
        try:
            return self.of_part(value) if self.by_parts else self._hash(value, fast=True)
        except Exception:  # Data that contains itself needs the memo. Any other error comes again.
            return self._hash(value, fast=False)

    def of_part(self, value: object) -> str:
        if id(value) not in self._parts:
            self._parts[id(value)] = value, None
            self._parts[id(value)] = value, self._hash(value, fast=True)
        if digest := self._parts[id(value)][1]:
            return digest
        raise RecursionError("The object contains itself")

    def of_definition(self, obj: type | types.FunctionType) -> str:
        if id(obj) not in self.definitions:
            # The name stands in for a definition that refers to itself.
            self.definitions[id(obj)] = (obj, obj.__qualname__)
            try:
                digest = self.of(_class_parts(obj) if isinstance(obj, type) else _function_parts(obj))
            finally:
                del self.definitions[id(obj)]
            self.definitions[id(obj)] = (obj, digest)
        return self.definitions[id(obj)][1]


def fingerprint(*values: object, by_parts: bool = True) -> str:
    """Return a digest of functions and data that is the same in every process. Raises PicklingError.

    The maps of earlier releases were stored under the digest without `by_parts`.
    """
    digests = _Digests(by_parts)
    try:
        return digests.of([digests.of(value) for value in values])
    except Exception as error:
        raise unpicklable(error) from error
