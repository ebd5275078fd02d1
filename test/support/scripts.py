"""One script of a user's, with modules beside it, that has to print the same on ProcessPoolExecutor and on ours."""

import json
import sys

FILES = {
    "helper.py": "from package import inner\n\ndef double(x):\n    return inner.FACTOR * x\n",
    "package/__init__.py": "",
    "package/inner.py": "from .constants import FACTOR\n",
    "package/constants.py": "FACTOR = 2\n",
    "plain/late.py": "WORD = 'late'\n",
    "sub/.keep": "",
    "script.py": """
import concurrent.futures, dataclasses, functools, gc, json, multiprocessing, os, pickle, subprocess, sys
import threading, time, weakref
import helper

LOCK = threading.Lock()

@dataclasses.dataclass
class Point:
    x: int

    @functools.cached_property
    def square(self):
        return self.x * self.x

@functools.lru_cache(maxsize=None)
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

@functools.singledispatch
def kind(value):
    return "other"

@kind.register(int)
def _(value):
    return "int"

def decorated():
    with LOCK:
        return fibonacci(80), fibonacci.cache_info().hits, kind(1), kind(""), Point(3).square

def shifted(point):
    return Point(helper.double(point.x))

def inner_pool(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return [point.x for point in pool.map_async(shifted, [Point(1), Point(2)]).get(60)]

def leave_a_thread():
    def finish(file):
        time.sleep(0.5)
        file.write("second half")
        file.close()
    file = open("halves", "w")
    file.write("first half, ")
    file.flush()
    threading.Thread(target=finish, args=(file,)).start()

def own_modules():
    from plain import late
    return helper.double(21), late.WORD, pickle.loads(pickle.dumps(Point(1))) == Point(1)

def interpreter():
    return subprocess.check_output([sys.executable, "-c", "print('found')"], text=True)

def spoil(shared, item):
    shared.append(item)
    return len(shared), item is shared[0]

def fussy(n):
    if n == 3:
        raise LookupError(n)
    return n

if __name__ == "__main__":
    if sys.argv[1:]:
        import pulsar_like
        executor = pulsar_like.Executor(json.loads(sys.argv[1]))
    else:
        executor = concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("fork"))
    os.chdir("sub")
    with executor:
        futures = {call.__name__: executor.submit(call) for call in (decorated, own_modules, interpreter)}
        futures.update({method: executor.submit(inner_pool, method) for method in ("fork", "spawn")})
        executor.submit(leave_a_thread)
        large = [[n] for n in range(20_000)]
        spoilt = executor.map(spoil, [large] * 40, [large[0]] * 40)
        points, fussed = executor.map(shifted, map(Point, range(2))), executor.map(fussy, range(6))
        seen = {name: future.result() for name, future in futures.items()}
        seen["fresh arguments"] = list(set(spoilt))
        gc.collect()
        seen["freed"] = weakref.ref(next(points))() is None
        seen["before the exception"] = [next(fussed) for _ in range(3)]
        try:
            next(fussed)
        except LookupError as error:
            seen["exception"] = error.args
    seen["files"] = {name: open(name).read() for name in os.listdir()}
    print(json.dumps(seen))
""",
}
EXPECTED = {
    "decorated": [23416728348467685, 78, "int", "other", 9],
    "own_modules": [42, "late", True],
    "interpreter": "found\n",
    "fork": [2, 4],
    "spawn": [2, 4],
    "fresh arguments": [[20_001, True]],
    "freed": True,
    "before the exception": [0, 1, 2],
    "exception": [3],
    "files": {".keep": "", "halves": "first half, second half"},
}


def write(directory, config=None):
    """Write the files, and return the command that runs the script: on ours if it has a configuration."""
    for name, text in FILES.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text)
    return [sys.executable, "script.py", *([json.dumps(config)] if config else [])]
