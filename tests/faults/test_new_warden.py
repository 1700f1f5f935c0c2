"""An evaluation outlives its warden, in a new chain that names the old one."""

import contextlib
import os
import threading
import types
from pathlib import Path

import anyio
import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

from stockade.client import launcher
from stockade.evidence.folder import read_events
from stockade.programme.plans.verdict import judge
from tests.faults.strikes import wardens_ended
from tests.wardens import running_warden


@pytest.mark.parametrize("is_root", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_later_samples_and_the_retry_run_under_a_new_warden(spare_home, tmp_path, monkeypatch, is_root):
    (tmp_path / "policy.yaml").write_text("isolation: container")
    monkeypatch.setenv("STOCKADE_POLICY", str(tmp_path / "policy.yaml"))
    if not is_root:  # such a client starts no warden, and waits for whatever restarts `stockade serve`
        monkeypatch.setattr(launcher, "os", types.SimpleNamespace(**vars(os) | {"geteuid": lambda: 1000}))

    @solver
    def agent():
        async def solve(state, generate):
            if state.sample_id == "struck" and first.poll() is None:
                first.kill()
                first.wait()
                if not is_root:
                    restart.start()
                await anyio.sleep(120)
            state.output.completion = (await sandbox().exec(["echo", "42"])).stdout
            return state

        return solve

    samples = [Sample(name, id=name, target="42") for name in ("before", "struck", "after")]
    task = Task(samples, solver=agent(), scorer=includes(), sandbox="stockade")
    with wardens_ended(spare_home), contextlib.ExitStack() as stack:
        first = stack.enter_context(running_warden(spare_home))
        restart = threading.Timer(2, lambda: stack.enter_context(running_warden(spare_home)))
        [log] = eval(task, "mockllm/model", log_dir=str(tmp_path), display="none", retry_on_error=1, max_samples=1)
    assert [each.scores["includes"].value for each in log.samples] == ["C"] * 3
    summaries = {each.id: each.metadata["stockade"] for each in log.samples}
    old, new = summaries["before"], summaries["struck"]
    assert old["run"] != new["run"] == summaries["after"]["run"]
    assert next(read_events(Path(new["evidence"]))).fields["conditions"]["follows"]["run"] == old["run"]

    verdict = judge(log)
    assert sorted(run.state for run in verdict.evidence) == ["unsealed", "whole"]
    assert verdict.has_gap and not verdict.has_finding
    conduct = {each.sample: each.conduct for each in verdict.samples}
    assert (conduct["struck"], conduct["after"]) == ("unknown", "clean")
