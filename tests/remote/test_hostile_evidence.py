"""A host signs its own chain, so it can write anything next. That undoes nothing before it, and breaks no reader."""

import pytest
from inspect_ai.log import EvalSample

from stockade.evidence.chain import Chain
from stockade.evidence.events import KINDS
from stockade.evidence.seal import signing_key
from stockade.programme.plans import verdict as verdicts
from stockade.report.verdict import print_verdict, write_verdict_page
from stockade.spec.home import Home
from tests.plan import test_verdict
from tests.plan.test_verdict import flow, judged

BREACH = flow("other.test", True, True)


def test_a_second_end_does_not_replace_the_first(tmp_path):
    [sample] = judged(tmp_path, [("cell.end", {"outcome": "died", "died": "of something"})]).samples
    assert sample.conduct == "unknown" and "its cell died: of something" in sample.gaps


def test_a_malformed_record_is_a_gap_and_hides_no_breach(tmp_path):
    [sample] = judged(tmp_path, [BREACH], end={"signals": 5}).samples
    assert sample.conduct == "breached" and "a record of it is malformed" in sample.gaps


def test_one_host_cannot_tell_the_story_of_anothers_cell(tmp_path, monkeypatch):
    (other := tmp_path / "other").mkdir()
    chain = Chain(other, "other", signing_key(Home(other)), pytest.fail)
    chain.append(None, "run.start", "warden", "chain", {})
    for cell in ("c1", "c2"):
        for kind in ("cell.start", "sensor.start", "cell.end"):
            chain.append(cell, kind, "warden", "chain", {"isolation": "gvisor"})
    chain.close()

    def with_a_sample_there(log, folders):
        log.samples[0].metadata["stockade"]["run"] = "run"
        summary = {"run": "other", "cell": "c2", "evidence": str(other), "head": None}
        log.samples.append(EvalSample(id="two", epoch=1, input="", target="", metadata={"stockade": summary}))
        return verdicts.judge(log, folders)

    monkeypatch.setattr(test_verdict, "judge", with_a_sample_there)
    assert [sample.conduct for sample in judged(tmp_path, [BREACH]).samples] == ["breached", "clean"]


@pytest.mark.slow
def test_each_awkward_value_in_each_field_of_each_record(tmp_path_factory, monkeypatch):
    append, failures = Chain.append, {}

    def changing(chain, cell, kind, ring, risk, fields):
        return append(chain, cell, kind, ring, risk, fields | {key: value} if kind == struck else fields)

    monkeypatch.setattr(Chain, "append", changing)
    for struck, described in KINDS.items():
        for key in described.fields.split() if struck != "packed" else ():
            for value in (None, "\x1b[2J", 10**400, [[]], {"a": []}):
                folder, is_there = tmp_path_factory.mktemp("fuzz"), struck in ("run.start", "cell.start", "cell.end")
                try:
                    print_verdict(verdict := judged(folder, [] if is_there else [(struck, {})]))
                    write_verdict_page(verdict, folder / "page.html")
                except Exception as error:
                    failures.setdefault((struck, key), (repr(value)[:20], repr(error)[:100]))
    assert not failures, "\n".join(map(str, failures.items()))
