"""Tells whether two processes ask for the same calls.

Pickles cannot be compared: they differ in the order of sets, in which equal objects are one object, in the random ids
that cloudpickle gives classes, and in the file and line of each function. The fingerprint leaves these out.
"""

import contextlib
import dis
import hashlib
import types
from typing import Any, TypeVar

from .pickling import cloudpickle, unpicklable

_METHOD_TYPES = (types.FunctionType, staticmethod, classmethod, property)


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


class _Hasher(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, definitions: dict[int, tuple[object, str]], fast: bool) -> None:
        self.digest = hashlib.sha256()
        super().__init__(types.SimpleNamespace(write=self.digest.update))
        #: Without the memo, equal objects give equal bytes whether or not they are one object.
        self.fast = fast
        self._definitions = definitions

    def _hash(self, value: object) -> str:
        return _hash(value, self._definitions)

    def persistent_id(self, obj: Any) -> str | None:
        if type(obj) in (set, frozenset):
            return self._hash(sorted(map(self._hash, obj)))
        if isinstance(obj, types.CodeType):
            arguments = (obj.co_argcount, obj.co_kwonlyargcount, obj.co_varnames)
            return self._hash((obj.co_code, obj.co_consts, obj.co_names, arguments))
        if isinstance(obj, TypeVar):
            return obj.__name__
        if isinstance(obj, type | types.FunctionType) and id(obj) not in self._definitions:
            if super().reducer_override(obj) is NotImplemented:  # The job imports it by name.
                return None
            # The name stands in for a definition that refers to itself.
            self._definitions[id(obj)] = (obj, obj.__qualname__)
            try:
                digest = self._hash(_class_parts(obj) if isinstance(obj, type) else _function_parts(obj))
            finally:
                del self._definitions[id(obj)]
            self._definitions[id(obj)] = (obj, digest)
        return self._definitions[id(obj)][1] if id(obj) in self._definitions else None


def _hash(value: object, definitions: dict[int, tuple[object, str]]) -> str:
    hasher = _Hasher(definitions, fast=True)
    try:
        hasher.dump(value)
    except Exception:  # Data that contains itself needs the memo. Any other error comes again.
        hasher = _Hasher(definitions, fast=False)
        hasher.dump(value)
    return hasher.digest.hexdigest()


def fingerprint(*values: object) -> str:
    """Return a digest of functions and data that is the same in every process. Raises PicklingError."""
    definitions: dict[int, tuple[object, str]] = {}
    try:
        return _hash([_hash(value, definitions) for value in values], definitions)
    except Exception as error:
        raise unpicklable(error) from error
