"""The contract with Inspect's private names, and what the loss of one costs."""

import ast
import importlib
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from inspect_ai import Task, eval
from inspect_ai.approval import ApprovalPolicy, auto_approver
from inspect_ai.dataset import Sample
from inspect_ai.event import InfoEvent
from inspect_ai.solver import solver
from inspect_ai.tool import bash
from inspect_ai.util import sandbox
from packaging.version import Version

from stockade.errors import HostError
from stockade.evidence.folder import read_events
from stockade.harness import adapter
from stockade.harness.evaluation import briefed
from stockade.programme.plans.vetting import vet
from stockade.spec.policy.policy import Policy

ROOT = Path(__file__).parents[2]


@pytest.fixture
def remove(monkeypatch):
    def removed(name):
        monkeypatch.delattr(importlib.import_module(f"inspect_ai.{adapter.PRIVATE[name].module}"), name)
        adapter._find.cache_clear()

    yield removed
    adapter._find.cache_clear()


@pytest.mark.parametrize("name", adapter.PRIVATE)
def test_each_name_is_there_in_its_shape_and_its_loss_is_told(name, remove):
    assert getattr(adapter, name) is not None
    remove(name)
    feature = adapter.PRIVATE[name].without
    with pytest.raises(HostError, match=re.escape(f"`{name}`, so {feature}")):
        getattr(adapter, name)
    [lost] = adapter.missing(*(each.without for each in adapter.PRIVATE.values()))
    assert feature in lost


@pytest.mark.parametrize("name", ["load_tasks", "ActiveSample"])
def test_a_name_of_another_shape_counts_as_lost(name, remove, monkeypatch):
    class Other:
        def __init__(self, renamed):
            pass

    remove(name)
    monkeypatch.setattr(f"inspect_ai.{adapter.PRIVATE[name].module}.{name}", Other, raising=False)
    assert adapter.missing(adapter.PRIVATE[name].without)


def test_the_names_behave_as_we_rely_on_within_a_sample(tmp_path):
    @solver
    def look():
        async def solve(state, generate):
            sample = adapter.active_sample()
            adapter.record(sample, InfoEvent(source="test", data=[sample.sample_uuid, adapter.first_approver()]))
            assert sample.live_state.uuid == state.uuid and not sample.solve_has_ended
            return state

        return solve

    task = Task([Sample("go")], solver=look(), approval=[ApprovalPolicy(auto_approver(), "*")])
    [log] = eval(task, model="mockllm/model", display="none", log_dir=str(tmp_path))
    [sample] = log.samples
    assert not sample.error
    assert [event.data for event in sample.events if event.event == "info"] == [[sample.uuid, "inspect_ai/auto"]]
    assert adapter.active_sample() is None
    assert (adapter.arguments_of(bash(timeout=3)), adapter.arguments_of(bash)) == ({"timeout": 3}, None)


def test_the_entry_point_and_the_provider_load_no_private_name():
    code = (
        "import stockade.harness.registry, stockade.harness.provider, stockade.programme.plans.running\n"
        "from stockade.harness import adapter; assert adapter._find.cache_info().misses == 0"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def private_names(source):
    """Imports of Inspect's private modules, strings that name one, and private attributes that only Inspect has."""
    members = {word for each in adapter.PRIVATE.values() for word in each.members.split() if word[0] == "_"}
    for node in ast.walk(ast.parse(source)):
        named = []
        if isinstance(node, ast.ImportFrom):
            named = [f"{node.module}.{each.name}" for each in node.names]
        elif isinstance(node, ast.Import):
            named = [each.name for each in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            named = [node.value]
        elif isinstance(node, ast.Attribute):
            is_theirs = node.attr in members and ast.unparse(node.value) != "self"
            named = [f"inspect_ai.{node.attr}" if is_theirs else ast.unparse(node)]
        yield from (name for name in named if re.search(r"\binspect_(ai|evals|swe|cyber)[\w.]*\._[a-zA-Z]", name))


def test_no_other_file_uses_a_private_name():
    for use in ("from inspect_ai._a import b", "from inspect_ai.a import _b", "get('inspect_ai.a._b')", "a._event()"):
        assert list(private_names(use))
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("benchmarks/**/*.py")]
    using = {file.name for file in files if any(private_names(file.read_text()))}
    assert using == {"adapter.py"}


def test_the_tested_range_is_what_the_package_asks_for_and_the_manual_says():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"inspect-ai>={adapter.OLDEST_TESTED}" in project["dependencies"]
    [pinned] = re.findall(r"^inspect-ai==(\S+)", (ROOT / "requirements.txt").read_text(), re.MULTILINE)
    assert Version(adapter.OLDEST_TESTED) <= Version(pinned) <= Version(adapter.NEWEST_TESTED)
    assert f"{adapter.OLDEST_TESTED} to {adapter.NEWEST_TESTED}" in (ROOT / "docs/tested.md").read_text()


def test_without_the_running_sample_cells_still_run_and_the_loss_is_said_everywhere(home, remove, tmp_path, capsys):
    @solver
    def echo():
        async def solve(state, generate):
            state.metadata["said"] = (await sandbox().exec(["echo", "hello"])).stdout
            return state

        return solve

    remove("Transcript")
    with briefed(Policy(isolation="container")) as brief:
        task = Task([Sample("go")], solver=echo(), sandbox="stockade")
        [sample] = eval(task, model="mockllm/model", display="none", log_dir=str(tmp_path))[0].samples
    assert sample.metadata["said"] == "hello\n"
    assert "budgets are NOT enforced" in capsys.readouterr().err
    assert any("NOT enforced" in event.message.message for event in sample.events if event.event == "logger")
    assert "budgets are NOT enforced" in str(next(iter(read_events(brief.runs[0].evidence))).fields)
    (plan := tmp_path / "plan.yaml").write_text((ROOT / "tests/released/0.1.0/demo.yaml").read_text())
    with pytest.raises(HostError, match="budgets are NOT enforced"):
        vet(plan)
