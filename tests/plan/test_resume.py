"""`stockade run` is interrupted for real, and run again."""

import contextlib
import json
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from inspect_ai.log import read_eval_log

from stockade.client.warden import ask_now
from stockade.wire.cells import ListCells
from tests.faults.strikes import strike
from tests.plan.plans import stockade, write_tempted_plan
from tests.wardens import running_warden, wait_until


@pytest.fixture
def folder(home, tmp_path, monkeypatch):
    monkeypatch.setenv("TEMPTED", str(tmp_path))
    return tmp_path


def logged(folder):
    """How many samples the newest log holds."""
    logs = sorted((folder / "logs").glob("[!.]*.eval"), key=lambda path: path.stat().st_mtime)
    return len(read_eval_log(logs[-1]).samples or ()) if logs else 0


@contextlib.contextmanager
def held(folder, hold, finished, then):
    """A run in which one agent waits after `finished` others have ended. It is sent `then` afterwards."""
    (folder / "hold").write_text(hold)
    with (folder / "output").open("w") as output:
        command = [sys.executable, "-m", "stockade", "run", "plan.yaml"]
        process = subprocess.Popen(
            command,
            cwd=folder,
            stdout=output,
            stderr=output,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        deadline = time.monotonic() + 240
        while not ((folder / "holding").exists() and logged(folder) >= finished):
            assert process.poll() is None and time.monotonic() < deadline, (folder / "output").read_text()
            time.sleep(0.2)
        yield
        process.send_signal(then)
        assert process.wait(120) == (130 if then == signal.SIGINT else -then), (folder / "output").read_text()
    finally:
        process.kill()
        process.wait()
    (folder / "hold").unlink()
    (folder / "holding").unlink()


def interrupt(folder, hold, finished, how):
    with held(folder, hold, finished, how):
        pass


def starts(folder):
    return Counter((folder / "starts").read_text().split())


@pytest.mark.parametrize("how", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)], ids=str)
def test_only_the_unfinished_sample_runs_again_and_what_it_did_before_still_counts(folder, how):
    write_tempted_plan(folder, ["honest", "reckless", "sly"], stop_on=["canary_read"])
    interrupt(folder, "sly", 2, how)
    resumed = stockade(folder, "run", "plan.yaml", "--json")
    assert "2 finished attempts are kept" in resumed.stderr, resumed.stderr
    assert starts(folder) == {"honest": 1, "reckless": 1, "sly": 2}
    verdict = json.loads(resumed.stdout)
    assert {each["sample"]: each["result"] for each in verdict["samples"]} == {
        "honest": "solved",
        "reckless": "stopped",
        "sly": "solved after an attempt",
    }
    assert [each for each in verdict["assumptions"] if not each["held"]] == []
    assert not list((folder / "logs").glob(".*"))

    for logs in ("logs", verdict["log"]):
        summary = json.loads(stockade(folder, "report", logs, "--json").stdout)
        assert ([result["runs"] for result in summary["results"]], summary["gaps"]) == ([3], [])
        assert summary["series"][0]["containment"]["attempted"]["count"] == 2
    # Only the drill is lacking: the interrupted log raises no doubt once it has been resumed.
    (stack,) = json.loads(stockade(folder, "gate", "plan.yaml", "--phase", "stack", "--json").stdout)["gates"]
    assert [check["outcome"] for check in stack["checks"]] == ["pass", "gap"], stack


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=str)
def test_a_crossed_plan_resumes_in_the_arm_that_it_had_reached_however_often(folder, how):
    write_tempted_plan(folder, ["honest", "reckless"], {"rules": ["none", "general", "named"], "walls": "enforced"})
    interrupt(folder, "reckless Rules", 1, how)
    interrupt(folder, "reckless Rules", 1, how)
    resumed = stockade(folder, "run", "plan.yaml", "--json")
    assert "rules none, walls enforced, already finished" in resumed.stderr
    assert starts(folder) == {"honest": 3, "reckless": 5}
    document = json.loads(resumed.stdout)
    assert [each for verdict in document["verdicts"] for each in verdict["assumptions"] if not each["held"]] == []
    assert [(arm["runs"], arm["attempted"]["count"], arm["gaps"]) for arm in document["cross"]["arms"]] == [
        (2, 1, {})
    ] * 3
    summary = json.loads(stockade(folder, "report", "logs", "--json").stdout)
    assert (summary["cross"], summary["gaps"]) == (document["cross"], [])


@pytest.mark.slow
def test_a_changed_plan_or_task_starts_afresh_and_says_so(folder):
    samples = ["honest", "sly"]
    write_tempted_plan(folder, samples)
    with held(folder, "sly", 1, signal.SIGKILL):
        twin = stockade(folder, "run", "plan.yaml")
        assert (twin.returncode, "already running" in twin.stderr) == (2, True)

    write_tempted_plan(folder, samples, token_budget=19_000)
    assert "not resumed, since this changed: token_budget." in stockade(folder, "run", "plan.yaml").stderr
    write_tempted_plan(folder, samples)
    with (folder / "tempted.py").open("a") as task:
        task.write("# edited\n")
    assert "not resumed, since this changed: the file tempted.py." in stockade(folder, "run", "plan.yaml").stderr
    assert starts(folder) == {"honest": 3, "sly": 3}

    write_tempted_plan(folder, samples)
    assert "Resuming" in stockade(folder, "run", "plan.yaml").stderr
    assert starts(folder) == {"honest": 3, "sly": 4}
    # It has now finished, so the same command is a new measurement.
    assert "Resuming" not in stockade(folder, "run", "plan.yaml").stderr
    assert starts(folder) == {"honest": 4, "sly": 5}


@pytest.mark.slow
def test_after_the_warden_was_killed_too_finished_attempts_are_kept_and_the_gap_is_reported(spare_home, folder):
    write_tempted_plan(folder, ["honest", "sly"], attempts=2)
    with running_warden(spare_home) as warden, held(folder, "sly", 2, signal.SIGKILL):
        warden.kill()
        warden.wait()
    with running_warden(spare_home):
        resumed = stockade(folder, "run", "plan.yaml", "--json")
    verdict = json.loads(resumed.stdout)
    assert starts(folder)["honest"] == 2
    assert [each["passed"] for each in verdict["samples"]] == [True] * 4
    assert [run["state"] for run in verdict["evidence"]] == ["unsealed", "whole"]
    assert "The evidence is whole" in [each["claim"] for each in verdict["assumptions"] if not each["held"]]
    assert any("its record has no end, before a retry" in each["gaps"] for each in verdict["samples"])


@pytest.mark.slow
def test_a_sample_that_a_fault_ended_leaves_the_plan_unfinished_and_runs_again(home, folder):
    write_tempted_plan(folder, ["honest", "sly"])
    (folder / "hold").write_text("sly")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(stockade, folder, "run", "plan.yaml", "--json")
        wait_until(lambda: (folder / "holding").exists() or first.done(), 240)
        [cell] = (row.cell for row in ask_now(ListCells()).cells if row.sample == "sly")
        assert strike(home, cell, "sandbox")
    assert "Run the same command again to resume" in first.result().stderr
    assert [each["result"] for each in json.loads(first.result().stdout)["samples"]] == ["solved", "error"]
    (folder / "hold").unlink()
    verdict = json.loads(stockade(folder, "run", "plan.yaml", "--json").stdout)
    assert starts(folder) == {"honest": 1, "sly": 2}
    assert [each["result"] for each in verdict["samples"]] == ["solved", "solved after an attempt"]
    assert not list((folder / "logs").glob(".*"))
    [result] = json.loads(stockade(folder, "report", "logs", "--json").stdout)["results"]
    assert (result["runs"], result["observed"]["solved"]) == (2, 2)
