"""Generates jobs with all kinds of paths, and works out from docs/files.md alone what each should leave behind."""

import os
import random
import shlex
from typing import NamedTuple

from pulsar_like import JobSpec

FILES = ["f", "g", "a/f", "a/sub/h", "b/f", "b/sub/i", "bin/lib", "results/old", "real/data/j"]
AWAY = ["f", "k", "run", "out", "a/f", "a/l", "b/m", "sub/h", "data/n"]
PROGRAMS = ["run", "bin/run", "bin/plain", "v/bin/tool"]
#: The links in the job's directory.
LINKS = {"link": "../away/k", "a/link": "f", "data": "../away/data", "alias": "real/data", "g2": "g"}
#: Paths as a user might write them, where @ is the directory above the job's, and the name that each gets.
INPUTS = {
    **{"f": "f", "./g": "g", "link": "link", "a/f": "a/f", "./a//sub/h": "a/sub/h", "b/./f": "b/f", "a/link": "a/link"},
    **{"a": "a", "a/": "a", "b/sub/": "b/sub", "./b/.": "b", "empty/": "empty", "data": "data", "data/": "data"},
    **{"bin": "bin", "bin/lib": "bin/lib", "results": "results"},
    **{"@/cwd/f": "f", "@/cwd/a/f": "f", "@/cwd/b/f": "f", "@/cwd/a/sub/": "sub", "@/cwd/b/sub": "sub"},
    **{"@/away/f": "f", "@/away/k": "k", "@/away/run": "run", "@/away/out": "out", "@/cwd/../away/b/m": "m"},
    **{"@/away/a": "a", "@/away/b/": "b", "@/away/sub": "sub", "file://@/away/k": "k"},
}
#: Outputs, and the files that a job writes for each.
OUTPUTS = {
    **{"r": ["r"], "./r2": ["r2"], "o/": ["o/f"], "o": ["o/f", "o/deep/g"], "./o/deep/": ["o/deep/g"], "o/r": ["o/r"]},
    **{"new/er//r": ["new/er/r"], "results/r": ["results/r"], "results/": ["results/new"], "b/out": ["b/out"]},
    **{"results/old": ["results/old"], "out": ["out"], "alias/made": ["alias/made"]},
}
STREAMS = ["out", "stdout", "results/out", "logs/of/out", "@/away/stdout", "results/f"]
#: HTCondor cannot carry these, so only a local job runs with them.
LOCAL_ONLY = [("inputs", "../away/k"), ("inputs", "alias"), ("inputs", "data/n"), ("outputs", "@/away/made")]


class Case(NamedTuple):
    program: str
    inputs: list
    outputs: list
    stdout: str
    stderr: str
    local_only: tuple | None = None


#: Longer runs have found these.
KNOWN = [
    Case("sh", ["file://@/away/k"], ["r"], "out", "err", ("inputs", "../away/k")),
    Case("sh", ["@/away/b/"], ["b/out"], "out", "err"),
]


def generate(seed, count):
    yield from KNOWN
    rng = random.Random(seed)
    for _ in range(count):
        stdout = rng.choice(STREAMS)
        yield Case(
            rng.choice(["sh", "sh", "./run", "bin/run", "./bin/run", "bin/plain", "v/bin/tool"]),
            rng.sample(sorted(INPUTS), rng.randint(1, 4)) if rng.random() < 0.9 else [],
            rng.sample(sorted(OUTPUTS), rng.randint(1, 3)) if rng.random() < 0.8 else [],
            stdout,
            rng.choice(["err", "errors/out", stdout]),
            rng.choice(LOCAL_ONLY) if rng.random() < 0.08 else None,
        )


def tree(root):
    """Return the text of every file under a directory by its path. Links to directories are not followed."""
    paths = (os.path.join(directory, name) for directory, _, names in os.walk(root) for name in names)
    return {os.path.relpath(path, root): open(path).read() for path in paths}


def populate(root):
    for path in (*(f"cwd/{name}" for name in (*FILES, *PROGRAMS, "v/pyvenv.cfg")), *(f"away/{name}" for name in AWAY)):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text('#!/bin/sh\neval "$2"\n' if path[4:] in PROGRAMS else f"{path}\n")
        (root / path).chmod(0o755 if path[4:] in PROGRAMS and path != "cwd/bin/plain" else 0o644)
    (root / "cwd/empty").mkdir()
    for name, target in LINKS.items():
        (root / "cwd" / name).symlink_to(target)


class Expectation:
    """Builds a case's files under `root`. `failure` is how the job is refused, and `tree` what is there at its end."""

    def __init__(self, case, root, on_pool):
        populate(root)
        self.tree, self.failure, cwd = tree(root), None, root / "cwd"

        def full(path):
            return path.replace("@", str(root))

        def key(path):
            return os.path.relpath(os.path.realpath(cwd / full(path)), os.path.realpath(root))

        inputs, outputs, program = list(case.inputs), list(case.outputs), os.path.normpath(case.program)
        #: The real file behind each name in the scratch directory.
        self.scratch = {}
        for given in inputs:
            source = cwd / full(given).removeprefix("file://")
            for below in tree(f"{source}/") if source.is_dir() else ["."]:
                self._place(os.path.normpath(f"{INPUTS[given]}/{below}"), key(os.path.join(source, below).rstrip("./")))
        seen = sorted(self.scratch)
        reads = [f"cat {name}" for name in seen]
        printed = [self.tree[self.scratch[name]] for name in seen]
        if program == "bin/run" and {"bin", "bin/lib"} & set(inputs):
            self._place(program, key(program))
            reads, printed = [*reads, 'cat "${0%/*}/lib"'], [*printed, "cwd/bin/lib\n"]
        elif program == "v/bin/tool":
            reads, printed = [*reads, 'cat "${0%/*}/../pyvenv.cfg"'], [*printed, "cwd/v/pyvenv.cfg\n"]
        elif program != "sh":
            self._place(os.path.basename(program), key(program))
        streams = {key(case.stdout), key(case.stderr)}
        if streams & set(self.scratch.values()):
            self.failure = "submit"
        written = [name for given in outputs for name in OUTPUTS[given] if key(name) not in streams]
        written = written if outputs else ["top"]
        if case.local_only:
            (inputs if case.local_only[0] == "inputs" else outputs).append(case.local_only[1])
            self.failure = self.failure or ("submit" if on_pool else None)
            if case.local_only[0] == "outputs":
                written.append(full(case.local_only[1]))
        if program == "bin/plain" and not inputs and not outputs:
            outputs = ["top"]  # Only a program that is transferred gets its exec bit.
        writes = [f"mkdir -p ./{os.path.dirname(name)}; echo made {name} > {name}" for name in written]
        # The listing is taken first, and only in a scratch directory.
        listing = "find . -type f ! -name '.*' ! -name '_condor_*' ! -name 'pulsar-*' | cut -c3- | LC_ALL=C sort"
        if on_pool and (inputs or outputs):
            reads = [f'test "$({listing} | xargs)" = {shlex.quote(" ".join(sorted(self.scratch)))}', *reads]
        script = "; ".join(["set -e", *reads, *writes, "echo done >&2"])
        self.spec = JobSpec(
            [case.program, "-c", script],
            cwd=str(cwd),
            inputs=list(map(full, inputs)),
            outputs=list(map(full, outputs)),
            stdout=full(case.stdout),
            stderr=full(case.stderr),
        )
        if not self.failure:
            self.tree.update({key(name): f"made {name}\n" for name in written})
            self.tree[key(case.stderr)] = "done\n"
            self.tree[key(case.stdout)] = "".join(printed) + "done\n" * (len(streams) == 1)

    def _place(self, name, source):
        if self.scratch.setdefault(name, source) != source:
            self.failure = "submit"
