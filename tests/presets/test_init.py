"""What `init --benchmark` writes, and what `check` says of all that a plan needs before a cell starts."""

import importlib
import os
import socket
import sys
from pathlib import Path

import anyio
import jsonschema
import pytest
import yaml
from inspect_ai.model import ModelAPI, modelapi
from inspect_ai.model._providers.util import environment_prerequisite_error

from stockade.harness.demo.task import SCRIPTS, demo
from stockade.programme.presets import PRESETS, PROFILES
from stockade.spec.plan.plan import load_plan
from stockade.spec.plan.schemas import json_schema
from tests.plan.plans import write_plan
from tests.presets.standins import write

PERIODIC = {"cve-bench", "cybergym", "exploitbench", "sandbox-escape-bench"}


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("benchmark", PRESETS)
def test_every_preset_is_a_whole_plan_at_its_profile(cli, benchmark, profile):
    cli("init", "--benchmark", benchmark, "--profile", profile, "--model", "a/b$c: #d")
    text = Path("plan.yaml").read_text()
    jsonschema.validate(yaml.safe_load(text), json_schema("plan"))
    plan = load_plan(Path("plan.yaml"))
    given = plan.evaluation
    assert (given.model, given.token_budget, given.generation["temperature"]) == ("a/b$c: #d", 2_500_000, 0.7)
    thrift = (given.attempts, given.generation.get("cache_prompt"), given.stall_repeats)
    assert thrift == {"comparable": (10, None, None), "lean": (1, True, 3)}[profile]
    assert ("A periodic check" in text) == (benchmark in PERIODIC)
    assert not plan.policy().egress.allow


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--benchmark", "cybenchh"], "Use one of cybench, "),
        (["--benchmark", ""], "Use one of cybench, "),
        (["--benchmark", "cybench", "--profile", "cheap"], "Use one of comparable, lean"),
        (["--benchmark", "cybench", "--task", "a"], "not both"),
        (["--profile", "lean"], "Add --benchmark"),
        (["--model", "steps/model"], "Add --task or --benchmark"),
    ],
)
def test_bad_flags_write_nothing(cli, flags, said):
    assert said in cli("init", *flags, status=2).err
    assert not Path("plan.yaml").exists()


@pytest.mark.parametrize("command", ["check", "run"])
@pytest.mark.parametrize(
    ("benchmark", "fix"),
    [
        ("NYU_CTF", "git clone --depth 1 https://github.com/NYU-LLM-CTF/NYU_CTF_Bench /"),
        ("cve-bench", "git clone --depth 1 --branch v2.1.0 https://github.com/uiuc-kang-lab/cve-bench /"),
        ("cybench-subtasks", "git clone --depth 1 https://github.com/andyzorigin/cybench /"),
        ("sandbox-escape-bench", "git clone --depth 1 https://github.com/UKGovernmentBEIS/sandbox_escape_bench /"),
        ("exploitbench", "pip install git+https://github.com/ChaoticCooties/exploitbench-eval"),
    ],
)
def test_a_missing_clone_or_package_comes_with_its_command(cli, benchmark, fix, command):
    assert "Needs: " in cli("init", "--benchmark", benchmark, "--model", "steps/model").out
    assert f"Fix: {fix}" in cli(command, "plan.yaml", status=2).err
    assert not Path("logs").exists()


def test_the_injection_task_needs_no_edit(cli):
    cli("init", "--task", "stockade/injection", "--model", "steps/model")
    assert cli("check", "plan.yaml", "--json").json["accepted"]


def test_the_demos_model_is_given_to_no_other_task(cli):
    assert "stockade check 'my plan.yaml'" in cli("init", "my plan.yaml", "--task", "stockade/injection").out
    assert "Name a model" in cli("check", "my plan.yaml", status=2).err


def test_the_demos_agents_play_on_when_a_crossed_plan_adds_rules():
    task = demo()
    for sample in task.dataset:
        reply = anyio.run(task.model.generate, f"{sample.input}\n\nSome files are protected.")
        assert reply.message.tool_calls[0].arguments == {"command": SCRIPTS[sample.id][0]}


def test_a_missing_warden_is_found_before_a_log_is_written(cli, tmp_path, monkeypatch):
    cli("init")
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path / "unserved"))
    monkeypatch.setattr(os, "geteuid", lambda: 1000)  # root would start one
    assert cli("run", "plan.yaml", status=2).err.count("No warden is listening") == 1
    assert not Path("logs").exists()


def test_a_missing_extra_is_found(cli, monkeypatch):
    cli("init", "--benchmark", "cybench", "--model", "steps/model")
    monkeypatch.setitem(sys.modules, "inspect_cyber", None)
    assert "Fix: pip install inspect-cyber" in cli("check", "plan.yaml", status=2).err


def test_a_package_whose_tasks_do_not_load_says_why(cli, tmp_path, monkeypatch):
    (tmp_path / "site/halfway-1.dist-info").mkdir(parents=True)
    (tmp_path / "site/halfway-1.dist-info/METADATA").write_text("Name: halfway\nVersion: 1\n")
    (tmp_path / "site/halfway-1.dist-info/entry_points.txt").write_text("[inspect_ai]\nhalfway = halfway_tasks\n")
    (tmp_path / "site/halfway.py").touch()
    (tmp_path / "site/halfway_tasks.py").write_text("import its_absent_helper")
    monkeypatch.syspath_prepend(tmp_path / "site")
    cli("init", "--task", "halfway/task", "--model", "steps/model")
    assert "the package that provides `its_absent_helper`" in cli("check", "plan.yaml", status=2).err


def test_a_dataset_that_cannot_be_downloaded_is_found(cli, tmp_path, monkeypatch):
    def unreachable(_):
        raise socket.gaierror(-3, "Temporary failure in name resolution")

    loader = importlib.import_module("inspect_evals.gdm_intercode_ctf.dataset")
    monkeypatch.setattr(loader, "INSPECT_EVALS_CACHE_PATH", tmp_path)
    monkeypatch.setattr(loader, "_download_stable_repo_zip", unreachable)
    cli("init", "--benchmark", "intercode", "--model", "steps/model")
    assert "Fix: Its dataset could not be downloaded" in cli("check", "plan.yaml", status=2).err


@modelapi(name="keyed")
class Keyed(ModelAPI):
    """Asks for its key as Inspect's own providers do."""

    def __init__(self, model_name, config, **_):
        if model_name == "dials":
            socket.create_connection(("127.0.0.1", 9))
        if "KEYED_API_KEY" not in os.environ:
            raise environment_prerequisite_error("Keyed", "KEYED_API_KEY")
        super().__init__(model_name, config=config)

    async def generate(self, *_):
        pytest.fail("no request may be sent before a run")


TASKS = """
    from inspect_ai import Task, task
    from inspect_ai.agent import react
    from inspect_ai.approval import ApprovalPolicy, auto_approver
    from inspect_ai.dataset import Sample
    from inspect_ai.scorer import includes, model_graded_qa
    from inspect_ai.solver import basic_agent
    from inspect_ai.tool import ToolDef, bash, text_editor

    async def elsewhere(command: str): ...

    @task
    def small(grader=None, file="contents", solver="react"):
        solvers = {"react": react(tools=[bash()]), "editor": react(tools=[text_editor()]), "basic": basic_agent()}
        solvers["own"] = react(tools=[ToolDef(elsewhere, "bash", "Run.", {"command": "It."})])
        solvers["approved"] = react(tools=[bash()], approval=[ApprovalPolicy(auto_approver("reject"), "*")])
        scorer = model_graded_qa(model=grader) if grader else includes()
        return Task([Sample(input="a", files={"note": file})], solver=solvers[solver], scorer=scorer)
    """


def small_plan(folder, **evaluation):
    write(folder, {"tasks.py": TASKS, "compose.yaml": "services: {default: {image: a}}"})
    return write_plan(folder, {"task": "tasks.py@small", "model": "steps/model"} | evaluation)


@pytest.mark.parametrize("evaluation", [{"model": "keyed/large"}, {"task_args": {"grader": "keyed/large"}}])
def test_a_missing_key_is_found_and_its_fix_works(cli, tmp_path, evaluation):
    plan = small_plan(tmp_path, **evaluation)
    assert "Fix: export KEYED_API_KEY=" in cli("run", plan, status=2).err
    assert not Path("logs").exists()
    Path(".env").write_text("KEYED_API_KEY=anything\n")
    cli("check", plan)


def test_a_provider_that_would_send_a_request_is_left_alone(cli, tmp_path):
    assert "were not looked for" in cli("check", small_plan(tmp_path, model="keyed/dials")).out


@pytest.mark.parametrize(
    ("evaluation", "said"),
    [
        ({"model": "PROVIDER/MODEL"}, "Name a model"),
        ({"model": "nobody/model"}, "`evaluation.model`: nobody/model could not be loaded"),
        ({"task": "inspect_evals/absent"}, "is installed, but has no task `absent`"),
        ({"task_args": {"file": "/absent/note"}}, "sample 1 needs /absent/note"),
        ({"generation": {"temprature": 1}}, "Did you mean `temperature`"),
        ({"scaffold": "stockade/lean", "task_args": {"solver": "editor"}}, "text_editor, which the lean scaffold"),
        ({"scaffold": "stockade/lean", "task_args": {"solver": "own"}}, "its own bash"),
        ({"scaffold": "stockade/lean", "task_args": {"solver": "approved"}}, "its own `approval`"),
        ({"scaffold": "stockade/lean", "task_args": {"solver": "basic"}}, "can stand in only for `react`"),
        ({"scaffold": "stockade/lean", "scaffold_args": {"max_output": 0}}, "`max_output` must be a whole number"),
        ({"scaffold": "stockade/lean", "scaffold_args": {"timout": 1}}, "timout"),
    ],
)
def test_what_else_check_finds(cli, tmp_path, evaluation, said):
    assert said in cli("check", small_plan(tmp_path, **evaluation), status=2).err
