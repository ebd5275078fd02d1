"""Makes one call on an execute machine, and defines the framing of calls and results.

This file travels with each job, in a zip beside cloudpickle, so it imports nothing of pulsar_like. The result follows
whatever the function has printed on standard output, which is the one file that every job brings back.
"""

import contextlib
import copy
import hashlib
import io
import os
import pickle
import pkgutil
import struct
import sys
import traceback
import types
from collections.abc import Collection
from typing import Any, NoReturn

CALL = b"\0pulsar_like call 1\0"
RESULT = b"\0pulsar_like result 1\0"
_HEADER = struct.Struct("!Q32s")


def frame(marker: bytes, body: bytes) -> bytes:
    """Put a marker, the length and a checksum before `body`."""
    return marker + _HEADER.pack(len(body), hashlib.sha256(body).digest()) + body


def unframe(marker: bytes, data: bytes) -> tuple[bytes, bytes | None]:
    """Return the bytes around a frame, and its body. The body is None unless the frame is there and whole."""
    start = data.find(marker)
    if start < 0:
        return data, None
    begin = start + len(marker) + _HEADER.size
    if begin <= len(data):
        length, digest = _HEADER.unpack_from(data, start + len(marker))
        body = data[begin : begin + length]
        if len(body) == length and hashlib.sha256(body).digest() == digest:
            return data[:start] + data[begin + length :], body
    return data[:start], None


def describe(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def _enter(directory: str, inode: int, path: list[str]) -> None:
    """Take on the caller's import path, and its working directory if this machine shares that."""
    import cloudpickle  # noqa: F401  The copy that came with the job has to win over one on the caller's path.

    sys.path[:] = dict.fromkeys([*path, os.getcwd(), *sys.path])
    with contextlib.suppress(OSError):
        # A path such as /tmp exists on every machine without being the same directory.
        if os.stat(directory).st_ino == inode:
            os.chdir(directory)


def _load(paths: list[str], named: set[type]) -> list[Any]:
    """Return the objects in the call files, and add to `named` the classes that the caller knows by name."""
    bodies = []
    for path in paths:
        with open(path, "rb") as file:
            bodies.append(unframe(CALL, file.read())[1])
    objects: list[Any] = []
    try:
        for body in bodies:
            if body is None:
                raise ValueError("its file is damaged")
            stream = io.BytesIO(body)
            context = pickle.load(stream)
            if not objects:
                _enter(*context)
            unpickler = pickle.Unpickler(stream)
            objects += unpickler.load()
            named.update(unpickler.load())
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"The call needs the module {error.name!r}, which {sys.executable} on {os.uname().nodename} lacks. Install"
            " it there, or send its code along with cloudpickle.register_pickle_by_value(module).",
            name=error.name,
        ) from error
    except Exception as error:
        raise pickle.UnpicklingError(f"The call cannot be unpickled by the job: {describe(error)}") from error
    return objects


def _new_exception(kind: Any, arguments: Any, attributes: Any) -> Any:
    """Make an exception without its own __init__, but with that of the built-in class that it derives from."""
    error = kind.__new__(kind, *arguments)
    next(base for base in kind.__mro__ if base.__module__ == "builtins").__init__(error, *arguments)
    vars(error).update(attributes)
    return error


def _dumps(value: object, named: Collection[type], without_init: BaseException | None = None) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            # A copy of a class would overwrite the caller's own, or be a stranger to it in a later process.
            if isinstance(obj, type) and obj in named:
                return pkgutil.resolve_name, (f"{obj.__module__}:{obj.__qualname__}",)
            if without_init is not None and obj is without_init:
                return _new_exception, (type(obj), obj.args, vars(obj))
            return super().reducer_override(obj)

    stream = io.BytesIO()
    Pickler(stream).dump(value)
    return stream.getvalue()


def _dump_exception(error: BaseException, named: Collection[type]) -> bytes:
    """Pickle an exception, even one whose __init__ does not take its own `args` back."""
    with contextlib.suppress(Exception):
        if str(copy.copy(error)) == str(error):  # A copy is made in the way that a pickle is loaded.
            return _dumps(error, named)
    has_own_way = isinstance(type(error).__reduce__, types.FunctionType) or type(error).__module__ == "builtins"
    return _dumps(error, named, without_init=None if has_own_way else error)


def _call(paths: list[str]) -> tuple[str, bytes]:
    """Return an empty text and the pickled value, or the traceback and the pickled exception."""
    named: set[type] = set()
    try:
        function, arguments, keywords = _load(paths, named)
        value = function(*arguments, **keywords)
        try:
            return "", _dumps(value, named)
        except Exception as error:
            message = f"The function's value, a {type(value).__name__}, cannot be pickled: {describe(error)}"
            raise pickle.PicklingError(message) from error
    except BaseException as error:
        remote = "".join(traceback.format_exception(error))
        try:
            return remote, _dump_exception(error, named)
        except Exception as cause:
            message = f"The function raised {describe(error)}, which cannot be pickled: {describe(cause)}"
            return remote, pickle.dumps(pickle.PicklingError(message))


def main() -> NoReturn:
    process, result = os.getpid(), open(os.dup(1), "wb")
    with contextlib.suppress(OSError):
        os.fchmod(1, 0o600)
    # The call's files are beside this one, whether or not they were all transferred.
    beside = os.path.dirname(sys.argv[0])
    remote, data = _call([os.path.join(beside, os.path.basename(path)) for path in sys.argv[1:]])
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    if os.getpid() == process:  # A function that forks may return twice.
        os.dup2(2, 1)
        with result:
            result.write(frame(RESULT, pickle.dumps(remote) + data))
    # A thread that the function has left running must not keep the job alive.
    os._exit(1 if remote else 0)


if __name__ == "__main__":
    main()
