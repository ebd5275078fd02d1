"""The adapters stand on the shared module's public names alone."""

import ast
from pathlib import Path

from pulsar_like import hosts, htcondor


def test_no_adapter_imports_anything_else_from_the_shared_module():
    imported = {
        (path.name, node.module, alias.name)
        for path in Path(hosts.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and "htcondor" in (node.module or "").split(".")
        for alias in node.names
    }
    private = {entry for entry in imported if not entry[1].endswith("htcondor") or entry[2] not in htcondor.__all__}
    assert imported and not private
