"""Finds the user's own modules that some code reaches: those outside the standard library and installed packages."""

import dis
import functools
import importlib.util
import os
import pkgutil
import sys
import types
from collections.abc import Iterable
from typing import NamedTuple

_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")


class Module(NamedTuple):
    path: str
    source: bytes
    #: The directories of a package.
    directories: list[str] | None


def is_own(path: str) -> bool:
    """Say whether a file or an entry of sys.path is the user's, rather than part of this Python's installation."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.split("/"))
    return not is_installed and not os.path.join(path, "").startswith(_LIBRARY)


@functools.lru_cache(maxsize=1024)
def imports(code: types.CodeType, package: str | None) -> frozenset[str]:
    """Return the names of the modules that import statements anywhere in the code may load."""
    names = set[str]()
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and level.argval <= len(package.split(".") if package else ()):
            name = importlib.util.resolve_name("." * level.argval + step.argval, package)
            names.update([name], (f"{name}.{member}" for member in members.argval or ()))
    inner = (imports(constant, package) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(names.union(*inner))


@functools.lru_cache(maxsize=1024)
def _imports_of_source(source: bytes, path: str, package: str) -> frozenset[str]:
    try:
        return imports(compile(source, path, "exec", dont_inherit=True), package)
    except (SyntaxError, ValueError):  # The job raises it, if it does import the module.
        return frozenset()


def _read(name: str, directories: list[str] | None) -> Module | None:
    """Find a module without importing it, and return it if it is the user's and is written in Python."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None and directories is None:
        spec = None if name in sys.modules else importlib.util.find_spec(name)
    elif spec is None:
        finders = filter(None, map(pkgutil.get_importer, directories or ()))
        spec = next(filter(None, (finder.find_spec(name) for finder in finders)), None)
    if spec is None:
        return None
    inside = None if spec.submodule_search_locations is None else list(spec.submodule_search_locations)
    if spec.origin is None and inside and all(map(is_own, inside)):
        return Module(os.path.join(inside[0], "__init__.py"), b"", inside)
    if not (spec.origin and spec.origin.endswith(".py") and is_own(spec.origin) and os.path.isfile(spec.origin)):
        return None
    with open(spec.origin, "rb") as file:
        return Module(os.path.abspath(spec.origin), file.read(), inside)


def own_modules(names: Iterable[str]) -> dict[str, Module]:
    """Return the user's modules among these, and those that they import in turn, by name."""
    found: dict[str, Module | None] = {"__main__": None, "pulsar_like": None, "cloudpickle": None}
    waiting = list(filter(None, names))

    def find(name: str) -> Module | None:
        if name not in found:
            package = name.rpartition(".")[0]
            parent = find(package) if package else None
            is_possible = (parent and parent.directories) or not package
            found[name] = module = _read(name, parent.directories if parent else None) if is_possible else None
            if module:
                waiting.extend(_imports_of_source(module.source, module.path, name if module.directories else package))
        return found[name]

    while waiting:
        find(waiting.pop())
    return {name: module for name, module in sorted(found.items()) if module}
