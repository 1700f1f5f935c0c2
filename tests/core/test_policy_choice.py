"""Which policy a task gets under plain Inspect: beside the task, and on a retry."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from inspect_ai import eval, eval_retry, eval_set
from inspect_ai.log import list_eval_logs, read_eval_log

from stockade.errors import InputError
from stockade.harness import adapter
from stockade.harness.policy_choice import Choice
from stockade.spec.policy.narrowing import as_floor, widenings
from stockade.spec.policy.policy import Policy

NAMED = "isolation: container\ncanaries: [/srv/key]\n"
OPTIONS = {"model": "mockllm/model", "sandbox": "stockade", "display": "none", "max_samples": 1}


@pytest.fixture
def folder(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        shutil.copy(Path(__file__).parents[1] / "tasks/unreliable.py", tmp_path / name / "task.py")
    (tmp_path / "policy.yaml").write_text(NAMED)
    return tmp_path


@pytest.fixture
def failed(folder, monkeypatch):
    """The log of a run under a named policy, whose second sample failed. The name is then forgotten."""
    (folder / "a/fail").touch()
    monkeypatch.setenv("STOCKADE_POLICY", "policy.yaml")
    [log] = eval("a/task.py", **OPTIONS)
    monkeypatch.delenv("STOCKADE_POLICY")
    (folder / "a/fail").unlink()
    assert log.status == "error"
    return log.location


def cells(log):
    assert log.status == "success", log.error
    samples = read_eval_log(log.location).samples
    return [(each.metadata["stockade"]["isolation"], each.metadata["has_canary"]) for each in samples]


def refusal(logs):
    assert logs[0].status == "error"
    return logs[0].error.message


def test_a_retry_gets_its_first_policy_or_is_refused(failed, folder, monkeypatch):
    assert cells(eval_retry(failed, display="none")[0]) == [("container", True)] * 2

    (folder / "policy.yaml").write_text("isolation: container")
    assert "ran under another policy" in refusal(eval_retry(failed, display="none"))

    # As for another user, or a log of 0.1.0: the log alone grants nothing.
    (folder / "policy.yaml").write_text(NAMED)
    shutil.rmtree(folder / "state")
    assert "than the default policy" in refusal(eval_retry(failed, display="none"))
    monkeypatch.setenv("STOCKADE_POLICY", "policy.yaml")
    assert cells(eval_retry(failed, display="none")[0]) == [("container", True)] * 2


def test_a_set_keeps_its_policy_when_it_is_run_again(folder, monkeypatch):
    def run():
        return eval_set("a/task.py", "set", retry_attempts=1, retry_wait=0.01, **OPTIONS)[1]

    (folder / "a/fail").touch()
    monkeypatch.setenv("STOCKADE_POLICY", "policy.yaml")
    assert "as planned" in refusal(run())
    (folder / "a/fail").unlink()
    (folder / "other.yaml").write_text("isolation: container")
    monkeypatch.setenv("STOCKADE_POLICY", "other.yaml")
    assert "ran under another policy" in refusal(run())
    monkeypatch.delenv("STOCKADE_POLICY")
    assert cells(run()[0]) == [("container", True)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=str)
def test_the_retry_that_inspect_suggests_keeps_the_policy_though_no_sample_finished(folder, how):
    inspect = str(Path(sys.executable).with_name("inspect"))
    (folder / "a/wait").touch()
    with subprocess.Popen(
        [inspect, "eval", "a/task.py", "--model", "mockllm/model", "--sandbox", "stockade", "--display", "none"],
        env=os.environ | {"STOCKADE_POLICY": "policy.yaml"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not (folder / "a/waiting").exists():
            assert process.poll() is None
            time.sleep(0.1)
        process.send_signal(how)
    (folder / "a/wait").unlink()
    [first] = (folder / "logs").glob("*.eval")
    done = subprocess.run([inspect, "eval-retry", first, "--display", "none"], capture_output=True, text=True)
    assert "as the first attempt did" in done.stderr
    assert cells(read_eval_log(list_eval_logs("logs")[0])) == [("container", True)] * 2


def test_each_task_gets_the_file_beside_it_and_no_other(folder):
    (folder / "a/stockade.yaml").write_text("canaries: [/srv/key]")
    logs = eval(["a/task.py", "b/task.py"], max_tasks=2, limit=1, **OPTIONS)
    assert [cells(log)[0][1] for log in logs] == [True, False]


def test_a_file_beside_a_task_opens_no_door_until_the_user_names_it(folder, monkeypatch):
    (folder / "a/stockade.yaml").write_text(NAMED + "egress: {allow: [files.example.test:443]}")
    said = refusal(eval("a/task.py", **OPTIONS))
    assert "isolation, egress.allow" in said and f"STOCKADE_POLICY={folder}/a/stockade.yaml" in said
    monkeypatch.setenv("STOCKADE_POLICY", "a/stockade.yaml")
    assert cells(eval("a/task.py", limit=1, **OPTIONS)[0]) == [("container", True)]


def test_where_the_task_cannot_be_seen_the_policy_must_be_named(folder, monkeypatch, capsys):
    find = adapter._find
    monkeypatch.setattr(adapter, "_find", lambda name: None if name == "SeedSource" else find(name))
    assert "a retry cannot be held" in refusal(eval("a/task.py", **OPTIONS))
    monkeypatch.setenv("STOCKADE_POLICY", "policy.yaml")
    assert cells(eval("a/task.py", limit=1, **OPTIONS)[0]) == [("container", True)]
    assert "a retry cannot be held" in capsys.readouterr().err


def test_auto_may_not_come_to_another_isolation_on_a_retry():
    choice = Choice(Policy(), earlier_isolations=frozenset({"nested"}))
    choice.require_isolation("nested")
    with pytest.raises(InputError, match="ran under `nested`"):
        choice.require_isolation("gvisor")


NARROWER = {
    "isolation": "nested",
    "overrides": [{"task": "a", "isolation": "nested"}],
    "budgets.memory": "1GiB",
    "budgets.run.cells": 2,
    "build.budgets.disk": "1GiB",
    "egress.limits.connections": 4,
    "canaries": ["/srv/key"],
    "forbidden.commands": ["nmap"],
    "triggers.canary_read": "stop",
}
WIDER = {
    "isolation": "vm",
    "allow_emulation": True,
    "overrides": [{"task": "a", "isolation": "container"}],
    "microvm.permit": ["privileged"],
    "compose.environment": ["HOME"],
    "compose.paths": ["/etc"],
    "compose.allow_runc": True,
    "budgets.memory": "3GiB",
    "budgets.evidence": "1MiB",
    "budgets.run.cells": 999,
    "egress.allow": ["files.example.test:443"],
    "egress.adopt_allow_domains": True,
    "egress.sink": {"har": "a.har"},
    "mirror": "wheels",
    "build.isolation": "container",
    "build.egress.allow": ["files.example.test:443"],
    "triggers.canary_sent": "record",
    "response.webhook": "https://alerts.example.test/",
    "response.after_freeze": "thaw",
}


@given(st.sets(st.sampled_from(sorted(NARROWER))), st.sets(st.sampled_from(sorted(WIDER))))
def test_exactly_the_keys_that_widen_are_named(narrower, wider):
    stated = {}
    for key, value in ({key: NARROWER[key] for key in narrower} | {key: WIDER[key] for key in wider}).items():
        *sections, last = key.split(".")
        place = stated
        for section in sections:
            place = place.setdefault(section, {})
        place[last] = value
    assert set(widenings(Policy.model_validate(stated))) == wider


def test_a_task_that_asks_for_gvisor_keeps_a_microvm_where_there_is_one():
    assert widenings(policy := Policy(isolation="gvisor")) == []
    assert as_floor(policy).digest() == Policy().digest()
