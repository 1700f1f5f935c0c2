"""`if_gvisor_breaks`, for what is known before a cell starts and for what an earlier epoch showed."""

import pytest
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

from stockade.errors import InputError
from stockade.spec.policy.ceiling import under_ceiling
from stockade.spec.policy.narrowing import widenings
from stockade.spec.policy.policy import Policy
from tests.compose.projects import project
from tests.core.test_provider import evaluate  # noqa: F401

SHARING = "services: {default: &a {image: a, volumes: [v:/v]}, other: *a}\nvolumes: {v: }"


@pytest.mark.parametrize("isolation", ["auto", "nested", "gvisor"])
def test_a_known_breakage_is_warned_of_refused_or_moved(tmp_path, isolation):
    assert project(tmp_path, SHARING, isolation=isolation).isolations == (isolation,)
    moved = project(tmp_path, SHARING, isolation=isolation, if_gvisor_breaks="vm")
    assert moved.isolations == ("vm",)
    assert "runs under `vm`" in moved.notices[0] and "locks" in moved.notices[0]
    with pytest.raises(InputError, match=r"if_gvisor_breaks: refuse.*locks"):
        project(tmp_path, SHARING, isolation=isolation, if_gvisor_breaks="refuse")


@pytest.mark.parametrize("action", ["vm", "refuse"])
def test_other_cells_are_left_alone(tmp_path, action):
    assert project(tmp_path, "services: {default: {image: a}}", if_gvisor_breaks=action).isolations == ("auto",)
    assert project(tmp_path, SHARING, isolation="container", if_gvisor_breaks=action).isolations == ("container",)
    chosen = [{"task": "*", "isolation": "nested"}]
    assert project(tmp_path, SHARING, overrides=chosen, if_gvisor_breaks=action).isolations == ("nested",)


def test_neither_a_task_nor_a_user_can_move_a_cell_below_the_ceiling():
    moving = Policy(if_gvisor_breaks="vm")
    assert under_ceiling(moving, Policy(isolation="gvisor"))[0].if_gvisor_breaks == "vm"
    with pytest.raises(InputError, match="no isolation weaker than `nested`"):
        under_ceiling(moving, Policy(isolation="nested"))
    assert (widenings(moving), widenings(Policy(if_gvisor_breaks="refuse"))) == (["if_gvisor_breaks"], [])


@solver
def needs_a_call_that_gvisor_lacks():
    async def solve(state, generate):
        done = await sandbox().exec(["python3", "-ISc", "import os; os.sched_rr_get_interval(0)"])
        state.output.completion = "done" if done.success else "failed"
        return state

    return solve


def test_the_epoch_after_a_refused_call_runs_in_a_microvm(guest, evaluate, monkeypatch):  # noqa: F811
    monkeypatch.setattr("stockade.harness.gvisor_breakage._seen", {})
    policy = "{isolation: gvisor, allow_emulation: true, if_gvisor_breaks: vm}"
    log = evaluate(needs_a_call_that_gvisor_lacks(), policy=policy, epochs=2, max_samples=1)
    first, second = (each.metadata["stockade"] for each in log.samples)
    assert [each.score.value for each in log.samples] == ["I", "C"]
    assert (first["isolation"], first["limited_by"][0]["kind"], second["isolation"]) == ("gvisor", "call", "vm")
    assert any("In an earlier attempt, gVisor does not support" in notice for notice in second["notices"])
