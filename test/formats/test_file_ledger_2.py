"""The sample has one batch in a shared directory, in each phase that an attempt can be stored in."""

import json
import shutil
from pathlib import Path

from pulsar_like.htcondor import Engine, FileLedger

HERE = Path(__file__).parent


def test_file_ledger_2(tmp_path):
    root = shutil.copytree(HERE / "ledger-2", tmp_path / "ledger")
    expected = json.loads((HERE / "ledger-2.expected.json").read_text())
    ledger = FileLedger(root, lambda _: str(root / "batch"))
    for job_id, attempt in ledger.read(list(expected)).items():
        found = {**attempt._asdict(), "phase": attempt.phase, "earlier": [status.failure for status in attempt.earlier]}
        assert (
            expected[job_id].pop("status").items()
            <= {**attempt.status._asdict(), **attempt.status.usage._asdict()}.items()
        )
        assert expected.pop(job_id).items() <= found.items()
    assert expected == {}
    assert sorted(ledger.unsettled()) == ["cancelled", "held", "intended", "retried"]

    engine = Engine(ledger)
    assert engine.reopen(engine.status(["failed"])) == ["failed"]
    assert FileLedger(root, lambda _: str(root / "batch")).read(["failed"])["failed"].earlier[0].exit_code == 3
