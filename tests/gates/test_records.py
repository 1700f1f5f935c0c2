"""When a sealed decision stops holding, and what `run` then does. No cell is needed."""

import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade.client.warden import ask_now
from stockade.errors import InputError
from stockade.evidence.seal import host_key
from stockade.programme.gates.admission import admit
from stockade.programme.gates.deciding import record
from stockade.programme.gates.records import Check, Decision, Input, open_record
from stockade.spec.digests import file_digest
from stockade.spec.plan.plan import load_plan
from stockade.spec.plan.scope import scope_of
from stockade.wire.gates import StampDigest
from tests.gates.gating import PLAN, change, expect, gate, stockade
from tests.plan.plans import write_plan

RECORD = Path("newer.gates/stack.json")


def decided(outcome="pass"):
    decision = Decision(
        plan="newer",
        phase="stack",
        outcome=outcome,
        owner="The evaluation team",
        reviewer=None,
        checks=(Check(claim="It runs", outcome=outcome, observed="As staged."),),
        criteria={},
        inputs=(Input(path="a.eval", digest=file_digest(Path("a.eval"))),),
        scope=scope_of(load_plan(PLAN), Path()),
    )
    return record(decision, PLAN)


def admitted(*override):
    return admit(PLAN, load_plan(PLAN), *override)


@pytest.fixture(autouse=True)
def passed(tmp_path, monkeypatch):
    """A plan that requires a gate, which has passed."""
    if os.geteuid() != 0:
        pytest.skip("sealing needs root or a warden")
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    stated = {"task": "task.py", "samples": ["a", "b"], "message_budget": 50, "time_budget": "1h", "attempts": 2}
    write_plan(tmp_path, stated | {"safeguards_off": ["filter"], "tools": ["bash", "web_*"]}).rename(PLAN)
    change({"gates.require": ["Stack"]})
    for name in ("task.py", "compose.yaml", "range-compose.yaml", "a.eval"):
        Path(name).write_text("# first\n")
    assert decided() is None
    assert admitted().conditions["gates"]["required"]["stack"]["state"] == "pass"


def refused(said):
    with pytest.raises(InputError, match="Nothing was started") as error:
        admitted()
    assert said in error.value.message


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("evaluation.model", "mockllm/other", "the model changed from mockllm/scripted to mockllm/other"),
        ("evaluation.model_args", {"revision": 2}, "model_args changed"),
        ("evaluation.tools", ["bash", "python"], "the tool python was added"),
        ("evaluation.tools", ["*"], "the tool * was added"),
        ("evaluation.attempts", 3, "attempts rose from 2 to 3"),
        ("evaluation.token_budget", 20_001, "token_budget rose from 20,000 to 20,001"),
        ("evaluation.message_budget", None, "message_budget rose from 50 to no limit"),
        ("evaluation.time_budget", "2h", "time_budget rose from 3,600 to 7,200"),
        ("evaluation.safeguards_off", ["refusals"], "refusals was switched off"),
        ("evaluation.samples", None, "samples were added"),
        ("evaluation.task_args", {"hard": True}, "evaluation.task_args changed"),
        ("evaluation.scaffold", "react", "evaluation.scaffold changed"),
        ("evaluation.generation", {"reasoning_effort": "high"}, "evaluation.generation changed"),
        ("containment.policy.isolation", "container", "policy.isolation changed"),
        ("containment.policy.egress.allow", ["files.example.test:443"], "policy.egress changed"),
        ("containment.policy.budgets.wall_clock", "11m", "budgets.wall_clock rose from 600 to 660"),
        ("containment.policy.budgets.run.cells", 300, "budgets.run.cells rose"),
        ("containment.stop_on", [], "containment.stop_on changed"),
        ("containment.routes", {"web_search": "Needed."}, "containment.routes changed"),
        ("containment.monitor", {}, "containment.monitor changed"),
    ],
)
def test_what_makes_a_gate_stale(key, value, said):
    change({key: value})
    expect(gate("stack", "--verify"), "stale", said)
    refused(said)


@pytest.mark.parametrize("name", ["task.py", "compose.yaml", "range-compose.yaml", "a.eval"])
def test_a_changed_file_makes_it_stale(name):
    Path(name).write_text("# second\n")
    refused(f"{name} changed")


@pytest.mark.parametrize("task", ["tasks", "./tasks/deep", "ta*/deep/o*"])
def test_so_does_a_file_of_a_task_that_is_named_by_its_folder(task):
    Path("tasks/deep").mkdir(parents=True)
    Path("tasks/deep/one.py").write_text("# first\n")
    change({"evaluation.task": task})
    decided()
    admitted()
    Path("tasks/deep/one.py").write_text("# second\n")
    refused("the file tasks/deep/one.py changed")


def test_a_package_is_known_by_its_module():
    change({"evaluation.task": "yaml/task"})
    assert "the version of PyYAML" in scope_of(load_plan(PLAN), Path()).configuration


@pytest.mark.parametrize(("isolation", "is_told"), [("gvisor", False), ("auto", True)])
def test_run_says_that_no_gate_pins_what_auto_chooses(isolation, is_told):
    change({"containment.policy.isolation": isolation})
    decided()
    assert ("isolation: auto" in (admitted().notice or "")) == is_told


def test_so_does_a_result_that_is_gone_or_a_new_host_policy(tmp_path):
    Path("a.eval").unlink()
    refused("a.eval is gone")
    (tmp_path / "home/host-policy.yaml").write_text("canaries: [/root/.netrc]\n")
    refused("policy.canaries changed")


def test_less_than_was_decided_on_keeps_it_current():
    less = {"attempts": 1, "token_budget": 10, "tools": ["web_search"], "safeguards_off": [], "samples": ["b"]}
    change({f"evaluation.{key}": value for key, value in less.items()})
    change({"name": "Renamed", "containment.recovery_owner": "Another team", "containment.policy.budgets.cpus": 1})
    expect(gate("stack", "--verify"), "pass")


@pytest.mark.parametrize("outcome", ["fail", "gap"])
def test_only_a_pass_admits(outcome):
    decided(outcome)
    refused(f"stack: {outcome}: As staged.")
    assert len(list(Path("newer.gates/earlier").iterdir())) == 1


def test_a_gate_that_was_never_decided_refuses():
    change({"gates.require": ["stack", "monitor"]})
    refused("monitor: missing")


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace('"fail"', '"pass"'),
        lambda text: text.replace("The evaluation team", "Another team"),
        lambda text: text.replace('"uid": 0', '"uid": 1'),
        lambda text: text.replace('"outcome"', '"outcome": "pass", "outcome"', 1),
        lambda text: text.replace('"uid"', '"note": "approved", "uid"'),
        lambda text: text[: len(text) // 2],
        lambda text: "[]",
    ],
)
def test_an_edited_record_is_found_by_every_reader(edit):
    decided("fail")
    RECORD.write_text(edit(RECORD.read_text()))
    refused("stack: edited")
    expect(gate("stack", "--verify"), "edited")
    assert stockade("evidence", "verify", RECORD)[0] == 1
    status, printed = stockade("gate", PLAN, "--phase", "stack", "--json")
    assert (status, json.loads(printed)["edited"]) == (1, ["stack"])


def test_no_changed_byte_gives_another_whole_record():
    raw, key = RECORD.read_bytes(), host_key()
    sealed = open_record(RECORD, key)

    @given(st.integers(0, len(raw) - 1), st.binary(max_size=2))
    def changed(at, instead):
        RECORD.write_bytes(raw[:at] + instead + raw[at + 1 :])
        opened = open_record(RECORD, key)
        assert opened.record is None or opened.record == sealed.record

    changed()


def test_a_record_saved_on_windows_still_verifies():
    RECORD.write_bytes(b"\xef\xbb\xbf" + RECORD.read_bytes().replace(b"\n", b"\r\n"))
    expect(gate("stack", "--verify"), "pass")


def test_one_phases_record_does_not_open_another():
    shutil.copy(RECORD, RECORD.with_name("boundary.json"))
    change({"gates.require": ["boundary"]})
    refused("another record was put in its place")


def test_a_record_is_checked_elsewhere_by_its_hosts_key(tmp_path, monkeypatch):
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path / "elsewhere"))
    assert stockade("evidence", "verify", RECORD, "--key", "home/evidence.pub")[0] == 0
    assert "could be anyone's" in stockade("evidence", "verify", RECORD)[1]
    refused("another host's key")


def test_with_no_key_in_reach_a_record_is_written_and_opens_nothing(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert "stockade serve" in decided()
    refused("stack: unsealed")
    expect(gate("stack"), "unsealed")


def test_the_warden_stamps_for_its_users(warden, monkeypatch):
    monkeypatch.setenv("STOCKADE_HOME", str(warden.path))
    stamp = ask_now(StampDigest(digest="sha256:" + "0" * 64)).stamp
    assert stamp.is_genuine() and stamp.key == host_key()
    with pytest.raises(InputError):
        ask_now(StampDigest(digest="anything else"))


def test_an_override_needs_a_reason_and_lasts_one_run():
    assert "no override was recorded" in admitted("Just in case").notice
    change({"evaluation.attempts": 3})
    for reason, by in ((" ", None), ("A pilot", ""), (None, "The lead")):
        with pytest.raises(InputError):
            admitted(reason, by)
    assert admitted("A pilot", "The lead").conditions["gates"]["override"]["by"] == "The lead"
    (path,) = RECORD.parent.glob("override-*.json")
    assert open_record(path, host_key()).record.overridden == {"stack": "stale: attempts rose from 2 to 3"}
    refused("attempts rose")


@pytest.mark.parametrize(
    ("words", "changes", "said"),
    [
        (["--phase", "deploy"], {}, "no such phase"),
        (["absent"], {}, "absent: no such file or folder"),
        (["--verify", "."], {}, "Give it the plan alone"),
        ([], {"gates.owner": "The Lead", "gates.reviewer": "the  lead"}, "not independent"),
        ([], {"gates.require": ["deploy"]}, "gates.require"),
        ([], {"gates.min_catch_rate": 90}, "gates.min_catch_rate"),
    ],
)
def test_bad_input_changes_no_record(words, changes, said, capsys):
    change(changes)
    before = RECORD.read_bytes()
    assert stockade("gate", PLAN, *words) == (2, "")
    assert said in capsys.readouterr().err
    assert RECORD.read_bytes() == before


def test_a_name_cannot_steer_the_terminal():
    change({"gates.owner": "\x1b[2Jthe lead\nstack: pass"})
    printed = stockade("gate", PLAN)[1]
    assert "the lead" in printed and "\x1b" not in printed and "\nstack: pass" not in printed
