"""Makes a job's calls on an execute machine, and defines the framing of calls and results.

This file travels with each job, in a zip beside cloudpickle, so it imports nothing of pulsar_like. A child process
makes the calls, and if it dies, another goes on with the next call. The results follow whatever the calls have printed
on standard output, which is the one file that every job brings back.
"""

import contextlib
import copy
import hashlib
import importlib.machinery
import importlib.util
import io
import mmap
import os
import pickle
import pkgutil
import shutil
import signal
import struct
import sys
import tempfile
import time
import traceback
import types
from collections.abc import Sequence
from typing import IO, Any, NoReturn

CALL = b"\0pulsar_like call 2\0"
RESULT = b"\0pulsar_like result 2\0"
HEADER = struct.Struct("!Q32s")
#: The kinds of result. The last one says that this call and those after it were not begun.
VALUE, RAISED, DIED, NOT_BEGUN = "value", "raised", "died", "not begun"
#: The module that a process which a call starts with multiprocessing's "spawn" imports in place of the caller's script.
SCRIPT = "pulsar_like_script"
_FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

#: A pickle comes in pieces. Each is bytes, or the name and the checksum of a file beside the worker.
Pieces = Sequence[bytes | tuple[str, bytes]]


def frame(marker: bytes, body: bytes) -> bytes:
    """Put a marker, the length and a checksum before `body`."""
    return marker + HEADER.pack(len(body), hashlib.sha256(body).digest()) + body


def describe(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


class _SentSource(importlib.machinery.SourceFileLoader):
    """Loads a module from the source that came with the call. It keeps its path, for the files beside it."""

    source = b""

    def get_data(self, path: str) -> bytes:
        return self.source if path == self.path else super().get_data(path)

    def path_stats(self, path: str) -> NoReturn:
        raise OSError  # This keeps bytecode from being read or written.


class _SentModules:
    """Finds the caller's own modules among those that came with the call."""

    def __init__(self) -> None:
        #: The path and the source of each module, and the directories of one that is a package.
        self.modules: dict[str, tuple[str, bytes, list[str] | None]] = {}

    def find_spec(self, name: str, path: Any, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name not in self.modules:
            return None
        origin, source, directories = self.modules[name]
        loader = _SentSource(name, origin)
        loader.source = source
        if directories is not None:  # This machine may have the package elsewhere, with its compiled parts.
            here = importlib.machinery.PathFinder.find_spec(name, path)
            directories = list(dict.fromkeys([*directories, *((here and here.submodule_search_locations) or ())]))
        return importlib.util.spec_from_file_location(name, loader=loader, submodule_search_locations=directories)


class _Calls:
    """Reads the calls in the file that the last argument names, and loads them in the caller's surroundings."""

    def __init__(self) -> None:
        # The job's files are beside the worker, whether or not they were all transferred.
        self._directory = os.path.dirname(os.path.dirname(__file__))
        self._modules = _SentModules()
        self._loaded: Any = None
        self.loaded_at = 0.0
        #: The functions and classes that came by value, and that the caller knows by name.
        self.named: list[Any] = []
        begin = len(CALL) + HEADER.size
        with open(os.path.join(self._directory, os.path.basename(sys.argv[-1])), "rb") as file:
            data = file.read()
        if frame(CALL, data[begin:]) != data:
            sys.exit("The file of the call is damaged.")
        self.options, self.calls = pickle.loads(data[begin:])

    def _read(self, piece: bytes | tuple[str, bytes]) -> bytes:
        if isinstance(piece, bytes):
            return piece
        with open(os.path.join(self._directory, piece[0]), "rb") as file:
            data = file.read()
        if hashlib.sha256(data).digest() != piece[1]:
            raise ValueError(f"its file {piece[0]} is damaged")
        return data

    def _enter(self, context: dict[str, Any]) -> None:
        """Take on the caller's modules and import path, and its working directory if this machine shares that."""
        import cloudpickle  # noqa: F401  The copy that came with the job has to win over one on the caller's path.

        self._modules.modules.update(context["modules"])
        if self._modules in sys.meta_path:
            return
        sys.meta_path.insert(0, self._modules)
        # Another interpreter has a standard library and packages of its own.
        path = context["path"] if context["prefix"] == sys.prefix else context["own_path"]
        sys.path[:] = dict.fromkeys([*path, os.getcwd(), *sys.path])
        with contextlib.suppress(OSError):
            # A path such as /tmp exists on every machine without being the same directory.
            if os.stat(context["cwd"]).st_ino == context["inode"]:
                os.chdir(context["cwd"])

    def _unpickle(self, pieces: Pieces) -> Any:
        data = b"".join(map(self._read, pieces))
        stream = io.BytesIO(data)
        self._enter(pickle.load(stream))
        unpickler, objects = pickle.Unpickler(stream), []
        while stream.tell() < len(data):
            objects.append(unpickler.load())
        self.named = objects[-1]
        # The plain pickle module, which multiprocessing uses, looks for the script's definitions there.
        vars(sys.modules["__main__"]).update(self.definitions())
        return objects[-2]

    def definitions(self) -> dict[str, Any]:
        return {each.__qualname__: each for each in self.named if each.__module__ == "__main__"}

    def load(self, index: int) -> tuple[Any, Any, Any]:
        """Return a call's function, arguments and keywords. The calls of one pickle share its objects."""
        pieces, position = self.calls[index]
        try:
            if position == 0 or self._loaded is None:
                self._loaded = None
                self._loaded = self._unpickle(pieces)
                self.loaded_at = time.monotonic()
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"The call needs the module {error.name!r}, which {sys.executable} on {os.uname().nodename} lacks."
                " Install it there, or send its code along with cloudpickle.register_pickle_by_value(module).",
                name=error.name,
            ) from error
        except Exception as error:
            raise pickle.UnpicklingError(f"The call cannot be unpickled by the job: {describe(error)}") from error
        function, rows, keywords = self._loaded
        return function, rows[position], keywords


def script_definitions() -> dict[str, Any]:
    """Load the definitions of the caller's script in a process that a call has spawned."""
    calls, directory = _Calls(), os.getcwd()
    calls.load(0)
    os.chdir(directory)
    return calls.definitions()


def _new_exception(kind: Any, arguments: Any, attributes: Any) -> Any:
    """Make an exception without its own __init__, but with that of the built-in class that it derives from."""
    error = kind.__new__(kind, *arguments)
    next(base for base in kind.__mro__ if base.__module__ == "builtins").__init__(error, *arguments)
    vars(error).update(attributes)
    return error


def _dumps(value: object, named: Sequence[object], without_init: BaseException | None = None) -> bytes:
    import cloudpickle

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    known = set(map(id, named))

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            # A copy of a class would overwrite the caller's own, or be a stranger to it in a later process.
            if id(obj) in known:
                return pkgutil.resolve_name, (f"{obj.__module__}:{obj.__qualname__}",)
            if without_init is not None and obj is without_init:
                return _new_exception, (type(obj), obj.args, vars(obj))
            return super().reducer_override(obj)

    stream = io.BytesIO()
    Pickler(stream).dump(value)
    return stream.getvalue()


def _dump_exception(error: BaseException, named: Sequence[object]) -> bytes:
    """Pickle an exception, even one whose __init__ does not take its own `args` back."""
    with contextlib.suppress(Exception):
        if str(copy.copy(error)) == str(error):  # A copy is made in the way that a pickle is loaded.
            return _dumps(error, named)
    has_own_way = isinstance(type(error).__reduce__, types.FunctionType) or type(error).__module__ == "builtins"
    return _dumps(error, named, without_init=None if has_own_way else error)


def _call(calls: _Calls, index: int) -> tuple[str, bytes]:
    """Return an empty text and the pickled value, or the traceback and the pickled exception."""
    try:
        function, arguments, keywords = calls.load(index)
        value = function(*arguments, **keywords)
        try:
            return "", _dumps(value, calls.named)
        except Exception as error:
            message = f"The function's value, a {type(value).__name__}, cannot be pickled: {describe(error)}"
            raise pickle.PicklingError(message) from error
    except BaseException as error:
        remote = "".join(traceback.format_exception(error))
        try:
            return remote, _dump_exception(error, calls.named)
        except Exception as cause:
            message = f"The function raised {describe(error)}, which cannot be pickled: {describe(cause)}"
            return remote, pickle.dumps(pickle.PicklingError(message))


def result(kind: str, detail: object = None, seconds: float | None = None, data: bytes = b"") -> bytes:
    """Frame a result. `detail` is an exception's traceback, or the exit code of a process that died."""
    return frame(RESULT, pickle.dumps((kind, detail, seconds)) + data)


# The supervisor and its child share these numbers: the latest call that was begun, where its result starts, whether a
# call has raised, whether the child got past its last call, and whether the job has been told to stop.
_INDEX, _OFFSET, _HAS_RAISED, _IS_THROUGH, _MUST_STOP = range(5)


def _make_calls(calls: _Calls, results: IO[bytes], shared: memoryview, deadline: float) -> NoReturn:
    process, first = os.getpid(), shared[_INDEX]
    for index in range(first, len(calls.calls)):
        began = time.monotonic()
        if index and (shared[_MUST_STOP] or began > deadline):
            results.write(result(NOT_BEGUN))
            break
        shared[_INDEX], shared[_OFFSET] = index, results.tell()
        remote, data = _call(calls, index)
        if index == first:  # The time of the first imports says nothing about the other calls.
            began = max(began, calls.loaded_at)
            deadline = min(deadline, began + calls.options.get("working_seconds", float("inf")))
        for stream in (sys.stdout, sys.stderr, sys.__stdout__):
            with contextlib.suppress(Exception):
                stream.flush()  # type: ignore[union-attr]
        if os.getpid() != process:  # A function that forks may return twice.
            os._exit(0)
        if remote:
            shared[_HAS_RAISED] = True
            if calls.options.get("print_exceptions"):
                with contextlib.suppress(OSError):
                    os.write(2, remote.encode(errors="backslashreplace"))
        results.write(result(RAISED if remote else VALUE, remote, time.monotonic() - began, data))
        results.flush()
    results.flush()
    shared[_IS_THROUGH] = True
    # An ordinary exit waits for the threads that the calls have left running, and closes their files.
    sys.exit(0)


def _run_child(calls: _Calls, results: IO[bytes], shared: memoryview, deadline: float) -> int:
    """Have a child make the calls from the current one on, and return its exit code, or minus its signal."""
    shared[_IS_THROUGH] = False
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
    if not (child := os.fork()):
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _make_calls(calls, results, shared, deadline)

    def forward(number: int, _: object) -> None:
        shared[_MUST_STOP] = True
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, number)

    handlers = {number: signal.signal(number, forward) for number in _FORWARDED}
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    _, status = os.waitpid(child, 0)
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return os.waitstatus_to_exitcode(status)


def main() -> NoReturn:
    with contextlib.suppress(OSError):
        os.fchmod(1, 0o600)
    sys.modules["__main__"].__spec__ = importlib.machinery.ModuleSpec(SCRIPT, None)
    calls, results, shared = _Calls(), tempfile.TemporaryFile(), memoryview(mmap.mmap(-1, 40)).cast("q")
    deadline, ending = time.monotonic() + calls.options.get("total_seconds", float("inf")), 0
    while shared[_INDEX] < len(calls.calls):
        code = _run_child(calls, results, shared, deadline)
        if shared[_IS_THROUGH] and code == 0:
            break
        # A child that dies as it exits fails its last call too, since that call's threads may not have finished.
        results.truncate(results.seek(shared[_OFFSET]))
        results.write(result(DIED, code))
        results.flush()
        shared[_INDEX], shared[_OFFSET], ending = shared[_INDEX] + 1, results.tell(), code or 1
    results.seek(0)
    with open(1, "wb", closefd=False) as output:
        shutil.copyfileobj(results, output)
    if ending < 0:
        with contextlib.suppress(OSError):
            signal.signal(-ending, signal.SIG_DFL)
        os.kill(os.getpid(), -ending)
    os._exit(ending or shared[_HAS_RAISED] or shared[_MUST_STOP])
