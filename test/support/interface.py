"""Describes the public interface of whichever pulsar_like is first on the path, and compares two descriptions.

To record a release, run this file with that release on PYTHONPATH, and save what it prints in test/formats.
"""

import ast
import importlib
import inspect
import json
import re
from pathlib import Path

import click

import pulsar_like
from pulsar_like import cli
from pulsar_like.htcondor import Destination

PACKAGES = ["", ".htcondor", ".jobs", ".managers", ".sandbox", ".hosts.kbase"]
#: These can be imported only in their hosts, whose own tests use them.
ADAPTERS = ["hosts/pulsar.py", "hosts/galaxy.py", "hosts/ganga/__init__.py"]
#: Only the library makes these, so their constructors are not public.
HANDLES = ["Job"]


def parameters(function):
    """Return each parameter's kind and default. Of a default that is not a plain value, only its presence is kept."""

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        return repr(value) if value is None or type(value) in (bool, int, float, str) else "optional"

    return {p.name: f"{p.kind.name} {default(p.default)}" for p in inspect.signature(function).parameters.values()}


def describe(value):
    if not callable(value):
        return {"value": value}
    if not inspect.isclass(value):
        return {"parameters": parameters(value)}
    if issubclass(value, Exception):
        return {"bases": [base.__name__ for base in value.__mro__[1:]]}
    fields = getattr(value, "_fields", ())
    names = [name for name in dir(value) if name[0] != "_" and name not in fields and not hasattr(tuple, name)]
    members = {name: getattr(value, name) for name in names}
    return {
        "fields": list(fields),
        "parameters": {} if value.__name__ in HANDLES else parameters(value),
        "abstract": sorted(getattr(value, "__abstractmethods__", ())),
        "members": {n: {"parameters": parameters(m)} if inspect.isroutine(m) else {} for n, m in members.items()},
    }


def commands(command, path):
    flags = {}
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            takes = "nothing" if parameter.is_flag or parameter.count else "a value"
            flags.update(dict.fromkeys([*parameter.opts, *parameter.secondary_opts], takes))
    found = {path: flags}
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            found.update(commands(command.get_command(context, name), f"{path} {name}"))
    return found


def exported(path):
    [names] = re.findall(r"(?ms)^__all__ = (\[.*?\])", (Path(pulsar_like.__file__).parent / path).read_text())
    return dict.fromkeys(ast.literal_eval(names), {})


def interface():
    modules = [importlib.import_module(f"pulsar_like{package}") for package in PACKAGES]
    settings = inspect.getmodule(Destination).SETTINGS
    names = {m.__name__: {n: describe(getattr(m, n)) for n in m.__all__ if n != "__version__"} for m in modules}
    described = {
        "names": {**names, **{path: exported(path) for path in ADAPTERS}},
        "commands": commands(cli.main, "pulsar-like"),
        "settings": {name: {"value": default} for name, (_, default) in settings.items()},
    }
    return json.loads(json.dumps(described))


def _positional(described):
    return [name for name, text in described.items() if text.startswith("POSITIONAL")]


def _broken_calls(old, new, where):
    if any(text.startswith("VAR_") for text in old.values()) and old.keys() != new.keys():
        return  # It passed its arguments on, so only a call can tell what it takes.
    if _positional(new)[: len(_positional(old))] != _positional(old):
        yield f"{where}: the positional arguments have changed"
    for name, text in old.items():
        if name not in new:
            yield f"{where}: {name} is gone"
        elif text.split()[1] not in ("required", "optional") and text.split()[1:] != new[name].split()[1:]:
            yield f"{where}: the default of {name} has changed"
    for name, text in new.items():
        if text.endswith(" required") and not text.startswith("VAR_") and not old.get(name, "").endswith(" required"):
            yield f"{where}: {name} is now required"


def breaks(old, new, where=""):
    """Yield a sentence for each difference that would break a program written against `old`."""
    for key, was in old.items():
        here = f"{where} {key}".strip()
        if key not in new:
            yield f"{here} is gone"
        elif key == "parameters":
            yield from _broken_calls(was, new[key], where) if was else ()
        elif key == "fields":
            yield from (f"{where} has no field {name}" for name in was if name not in new[key])
        elif key == "bases":
            yield from (f"{where} is no longer a {base}" for base in was if base not in new[key])
        elif key == "abstract":
            yield from (f"{where} now demands {name} of a subclass" for name in new[key] if name not in was)
        elif isinstance(was, dict):
            yield from breaks(was, new[key], here)
        elif was != new[key]:
            yield f"{here} has changed from {was!r} to {new[key]!r}"


if __name__ == "__main__":
    print(json.dumps(interface(), indent=1))
