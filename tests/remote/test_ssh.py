"""Stockade's commands and an evaluation, from a client that has nothing but `ssh`."""

import subprocess
from pathlib import Path

from stockade.evidence.folder import EVENTS, SEAL
from stockade.evidence.seal import public_key_path
from stockade.evidence.verify import verify
from stockade.spec.hosts import kept_home
from tests.core.cells import STOCKADE
from tests.remote.evaluations import SCORES, evaluate, scores_of


def run(*words, input=""):
    return subprocess.run([*STOCKADE, *map(str, words)], capture_output=True, text=True, input=input)


def test_exec_passes_input_output_and_status(far):
    done = run("exec", "--isolation", "gvisor", "--", "sh", "-c", "tr a-z A-Z; echo oh >&2; exit 3", input="far\n")
    assert (done.returncode, done.stdout) == (3, "FAR\n"), done.stderr
    assert done.stderr.endswith("is now pinned.\noh\n")


def test_an_evaluation_scores_and_its_evidence_is_on_the_client(far, tmp_path):
    log = evaluate(tmp_path)
    assert scores_of(log) == SCORES
    for sample in log.samples:
        summary = sample.metadata["stockade"]
        kept, original = Path(summary["evidence"]), far.home.evidence / summary["run"]
        assert (kept.parent, summary["host"]) == (kept_home("ssh://far").evidence, "ssh://far")
        assert verify(kept, public_key_path(far.home), summary["head"]["hash"]).state == "whole"
        assert all((kept / name).read_bytes() == (original / name).read_bytes() for name in (EVENTS, SEAL))
    assert not (tmp_path / "state/no-home").exists()
