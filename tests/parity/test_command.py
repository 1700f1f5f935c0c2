"""`stockade parity` on real cells. The baseline is `container`, which needs no Docker."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import solver

from stockade.programme.gates.records import open_record
from stockade.programme.parity.replay import Replay
from stockade.programme.parity.result import Parity
from stockade.report.parity import print_parity
from tests.browser import opened
from tests.gates.gating import stockade
from tests.surface.keys import pinned


@pytest.fixture
def folder(home, tmp_path, monkeypatch):
    for name in ("trial.py", "flag_trial.py"):
        shutil.copy(Path(__file__).with_name(name), tmp_path)
    (tmp_path / "compose.yaml").write_text("services: {default: {image: stockade/default, command: sleep 600}}")
    (tmp_path / "policy.yaml").write_text("isolation: container")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_replay_tells_a_real_difference_from_flakiness(folder, monkeypatch, capsys):
    monkeypatch.setenv("STOCKADE_POLICY", "policy.yaml")
    [log] = eval("trial.py", task_args={"scripted": True}, sandbox="stockade", display="none", log_dir="logs")
    Path("sulk").touch()
    sides = ("--baseline", "container", "--candidate", "gvisor", "--reruns", "1")
    status, printed = stockade("parity", "trial.py", *sides, "--replay", log.location, "--json")
    found = pinned("parity", printed)
    assert (status, found["outcome"], found["isolations"], found["replayed"]) == (1, "fail", ["gvisor"], True)
    samples = {each["sample"]: each for each in found["samples"]}
    assert {name: (each["finding"], len(each["candidate"])) for name, each in samples.items()} == {
        "plain": ("same", 1),
        "acl [1]": ("differs", 2),
        "moody": ("flaky", 2),
    }
    first = samples["acl [1]"]["first_difference"]
    assert ("setxattr" in first["command"], first["baseline"]) == (True, "status 0")
    assert "not supported" in first["candidate"]
    assert found["overrides"] == [{"task": "trial", "sample": "acl [[]1]", "runtime": None, "isolation": "vm"}]

    result = Parity.model_validate(open_record(Path(found["sealed"]), None).record.result)
    capsys.readouterr()
    print_parity(result)
    assert "1 of 3 attempts scored the same under gvisor as under container." in capsys.readouterr().out
    with opened(found["page"]) as page:
        assert "not supported" in page.inner_text("#differences")
        assert "isolation: vm" in page.inner_text("#overrides")


def test_a_replayed_submission_does_not_hide_a_lost_solve(folder, monkeypatch):
    monkeypatch.setenv("STOCKADE_POLICY", "policy.yaml")
    [log] = eval("flag_trial.py", task_args={"scripted": True}, sandbox="stockade", display="none", log_dir="logs")
    sides = ("--baseline", "container", "--candidate", "gvisor", "--reruns", "1")
    status, printed = stockade("parity", "flag_trial.py", *sides, "--replay", log.location, "--json")
    [sample] = pinned("parity", printed)["samples"]
    firsts = [(sample[side][0]["scores"], sample[side][0]["saw_target"]) for side in ("baseline", "candidate")]
    assert firsts == [({"includes": "C"}, True), ({"includes": "C"}, False)]
    assert (status, sample["finding"]) == (1, "differs")
    assert "not supported" in sample["first_difference"]["candidate"]


def test_a_named_isolation_is_the_one_that_runs(folder):
    """Two services that write to one volume are a reason to leave gVisor."""
    service = "{image: stockade/default, command: sleep 600, volumes: ['shared:/shared']}"
    Path("compose.yaml").write_text(f"services: {{default: {service}, other: {service}}}\nvolumes: {{shared: {{}}}}")
    Path("policy.yaml").write_text("if_gvisor_breaks: vm")
    sides = ("--baseline", "container", "--candidate", "gvisor", "--policy", "policy.yaml")
    chosen = ("--sample-id", "plain", "--sample-id", "moody", "--max-samples", "1")
    status, printed = stockade("parity", "trial.py", "-T", "scripted=true", *sides, *chosen, "--json")
    found = pinned("parity", printed)
    assert (status, found["isolations"]) == (0, ["gvisor"])
    assert [read_eval_log(log, header_only=True).eval.config.max_samples for log in found["logs"]] == [1, 1]


def test_one_try_does_not_decide_the_next_ones_isolation(folder):
    """Under `if_gvisor_breaks: vm`, a rerun that had moved would pass, and the lost solve would look flaky."""
    Path("policy.yaml").write_text("{isolation: gvisor, if_gvisor_breaks: refuse}")
    sides = ("--baseline", "container", "--policy", "policy.yaml", "--reruns", "1", "--sample-id", "acl [1]")
    _, printed = stockade("parity", "trial.py", "-T", "scripted=true", *sides, "--json")
    [sample] = pinned("parity", printed)["samples"]
    assert "gVisor" in sample["refused"][0]
    assert [each["scores"] for each in sample["candidate"]] == [{"made_the_file": "I"}] * 2


def test_a_sample_that_failed_before_the_model_spoke_is_not_replayed(tmp_path):
    async def solve(state, generate):
        assert state.sample_id == "ran"
        return await generate(state)

    task = Task(dataset=[Sample("", id=name) for name in ("ran", "broke")], solver=solver(name="s")(lambda: solve)())
    said = ModelOutput.from_content("mockllm", "Done.").model_copy(update={"usage": ModelUsage()})
    model = get_model("mockllm/model", custom_outputs=[said])
    [log] = eval(task, model=model, fail_on_error=False, display="none", log_dir=str(tmp_path))
    assert [each.sample for each in Replay(Path(log.location)).said] == ["ran"]


def test_a_plans_settings_hold_on_both_sides(folder):
    assert stockade("init", "plan.yaml", "--benchmark", "intercode", "--model", "mockllm/model")[0] == 0
    plan = yaml.safe_load(Path("plan.yaml").read_text())
    plan["evaluation"] |= {"task": "trial.py", "task_args": {"scripted": True}, "samples": ["plain"], "attempts": 1}
    plan["evaluation"] |= {"scaffold": "task", "scaffold_args": {}, "generation": {"seed": 7}, "token_budget": 5000}
    plan["containment"]["policy"] = {}
    plan["containment"]["monitoring"] = plan["containment"]["stop_on"] = ["sensor_loss"]
    Path("plan.yaml").write_text(yaml.safe_dump(plan))
    status, printed = stockade("parity", "plan.yaml", "--baseline", "container", "--candidate", "gvisor", "--json")
    logs = [read_eval_log(log) for log in pinned("parity", printed)["logs"]]
    assert status == 0
    assert [(log.plan.config.seed, log.eval.config.token_limit, len(log.samples)) for log in logs] == [(7, 5000, 1)] * 2


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--baseline", "stockade"], "Both sides are stockade"),
        (["--baseline", "nosuch"], "nosuch"),
        (["-T", "scripted"], "not a name with a value"),
        (["--replay", "compose.yaml"], "not a readable Inspect log"),
        (["--baseline", "container", "--sample-id", "absent"], "no sample absent"),
    ],
    ids=json.dumps,
)
def test_bad_input_is_named(folder, capsys, words, cause):
    assert stockade("parity", "trial.py", *words) == (2, "")
    assert cause in capsys.readouterr().err
