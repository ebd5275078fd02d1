"""A program that prints, as JSON, the commands of each proc of a submit file: submit_file_procs.py FILE [NAME=VALUE...]

HTCondor's bindings do the parsing and expand the macros. They can end their process on a bad file or configuration, so
this has a process of its own, and imports nothing else of ours.
"""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any

_QUEUE = re.compile(r"(?ims)^[ \t]*queue\b(?![ \t]*[=.])(?:[^\n(]*\([^\n)]*\n.*?^[ \t]*\)|(?:\\\n|[^\n])*)")
_SLICE = re.compile(r"(?i)(?:^|\s)(?:in|from|matching)(?:\s+(?:files?|dirs?|any|table\S*))?\s*\[([-\d: ]*)\]")
_COUNT = re.compile(r"(?is)(.*?)(?:(?:^|[\s,]+)[A-Za-z_][\w.]*)*?(?:^|\s)(?:in|from|matching)(?![\w.])")
#: A comment that is not ASCII may be in any encoding.
_COMMENT = re.compile(rb"(?m)^[ \t]*#.*[\x80-\xff].*")
_MACRO = re.compile(r"(?<!\$)\$(\w*)\(\s*([\w.]*)")
#: HTCondor gives these their values when a proc is submitted, so they are left as they are.
_LATE = {"cluster", "clusterid", "jobid", "node", "dollar", "submit_time", "year", "month", "day"}
_HIDDEN_DOLLAR = "\ue024"
_HIDDEN_CLUSTER = re.compile(rf"(?i){_HIDDEN_DOLLAR}\(cluster(id)?\)")
_HIDDEN_PATH_FUNCTION = re.compile(rf"{_HIDDEN_DOLLAR}(F[a-z]*\(([\w.]+)\))")
_EMPTY_ITEM = "its items have an empty line, for which condor_submit would run the item before it again. Delete it."


def _statements(text: str) -> Iterator[str]:
    """Yield the file once for each queue statement, without the others. The bindings stop at the first one."""
    found = list(_QUEUE.finditer(text))
    if len(found) < 2:
        yield text
        return
    for statement in found:
        before = _QUEUE.sub(lambda other: "\n" * other[0].count("\n"), text[: statement.start()])
        rest = _QUEUE.sub("", text[statement.end() :])
        yield f"pl_skipped = true\n{before}pl_skipped = false\n{statement[0]}{rest}"


def _expanded(submit: Any, text: str) -> str:
    submit["pl_value"] = f"{text}$(pl_nothing)"
    try:
        return str(submit.expand("pl_value"))
    except KeyError:  # It has expanded to nothing.
        return ""


def _steps(submit: Any) -> Iterator[dict[str, str]]:
    """Yield the variables of each proc. The bindings give the items, and ignore a count or a slice."""
    arguments = _expanded(submit, submit.getQArgs())
    has_items, sliced = _COUNT.match(arguments), _SLICE.search(arguments)
    try:
        items = list(enumerate(submit.itemdata() or ([] if has_items else [""])))
    except ValueError as error:
        raise ValueError(_EMPTY_ITEM) if str(error) == "invalid qargs" else error from None
    if sliced:
        bounds = [int(bound) if bound.strip() else None for bound in sliced[1].split(":")]
        items = items[slice(*bounds)] if len(bounds) > 1 else items[bounds[0] :][:1]
    submit["pl_count"] = (has_items[1] if has_items else arguments).strip() or "1"
    count = int(_expanded(submit, "$INT(pl_count)"))
    for row, item in items:
        for step in range(count):
            variables = item if isinstance(item, dict) else {"Item": item}
            yield {**variables, "Row": str(row), "ItemIndex": str(row), "Step": str(step)}


def _hide_late_macros(submit: Any, commands: dict[str, str]) -> None:
    late = set(_LATE) - {key.lower() for key in commands}

    def hidden(macro: re.Match[str]) -> str:
        is_late = macro[1].upper().startswith("RANDOM_") or macro[2].lower() in late
        return _HIDDEN_DOLLAR + macro[0][1:] if is_late else macro[0]

    # A function such as $INT cannot be worked out here if its argument has such a macro in it.
    while found := {key.lower() for key, value in commands.items() if _MACRO.sub(hidden, value) != value} - late:
        late |= found
    for key, value in commands.items():
        submit[key] = _MACRO.sub(lambda m: hidden(m) if m[1] or m[2].lower() in _LATE else m[0], value)


def _value(submit: Any, key: str) -> str:
    """Expand a command. The cluster's id is only digits, so a function such as $Fn need not wait for it."""

    def worked_out(function: re.Match[str]) -> str:
        argument = _HIDDEN_CLUSTER.sub("1", _expanded(submit, f"$({function[2]})"))
        must_wait = function[2].lower() in _LATE or _HIDDEN_DOLLAR in argument
        return function[0] if must_wait else _expanded(submit, f"${function[1]}")

    return _HIDDEN_PATH_FUNCTION.sub(worked_out, _expanded(submit, f"$({key})")).replace(_HIDDEN_DOLLAR, "$")


def procs(path: str, assignments: list[str]) -> Iterator[dict[str, str]]:
    import htcondor2

    with open(path, "rb") as file:
        own_text = _COMMENT.sub(b"#", file.read()).decode("utf-8-sig").replace("\r\n", "\n")
    text = "".join(f"{line}\n" for line in (f"SUBMIT_FILE = {path}", *assignments)) + own_text
    number = 0
    for statement in _statements(text):
        submit = htcondor2.Submit(statement)
        commands = {key: submit[key] for key in submit if key != "SUBMIT_FILE"}
        if commands.pop("pl_skipped", "") == "true":
            continue
        _hide_late_macros(submit, commands)
        for variables in _steps(submit):
            submit.update({**variables, "Process": str(number), "ProcId": str(number)})
            own = {key: value for key, value in variables.items() if key not in ("Row", "ItemIndex", "Step", "Item")}
            yield {key: _value(submit, key) if "$" in value else value for key, value in {**commands, **own}.items()}
            number += 1


if __name__ == "__main__":
    try:
        for proc in procs(sys.argv[1], sys.argv[2:]):
            print(json.dumps(proc))
    except (ValueError, OSError, ImportError) as error:
        sys.exit(str(error))
