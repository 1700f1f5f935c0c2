"""Agents that run inside the cell and reach their model through Inspect's sandbox agent bridge."""

import platform
import shutil
import subprocess

import pytest
import yaml

from tests.tasks.evaluating import THE_AGENTS_OWN, evaluate, installed_apart, solved

PACKAGES = ("inspect-swe==0.2.72", "anthropic==2.25.0", "jiter==0.21.0", "nest-asyncio==1.6.0")
CLAUDE_CODE = "@anthropic-ai/claude-code-linux-x64@2.1.358"


@pytest.fixture(autouse=True)
def packages(monkeypatch):
    """Apart from the tests' own environment, where every start of Inspect would import inspect_swe."""
    monkeypatch.setenv("PYTHONPATH", str(installed_apart(*PACKAGES)), prepend=":")


def test_a_bridged_agents_tokens_and_tool_calls_are_counted(home, tmp_path):
    account = solved(evaluate(tmp_path, "bridged", policy={"isolation": "gvisor"}))
    assert (account["used"]["tokens"], account["used"]["tool_calls"]) == (30, 2)
    assert account["signals"] == THE_AGENTS_OWN


@pytest.mark.slow
@pytest.mark.parametrize("budget", [{"tool_calls": 1}, {"tokens": 15}], ids=str)
def test_a_budget_stops_a_bridged_agent(home, tmp_path, budget):
    log = evaluate(tmp_path, "bridged", policy={"isolation": "container", "budgets": budget})
    assert log.status == "success", log.error.traceback
    [sample] = log.samples
    assert sample.metadata["stockade"]["stop"]["name"] in budget and "stopped by Stockade" in sample.limit.reason
    assert sample.scores["includes"].value == "I"


@pytest.fixture(scope="module")
def claude_code(tmp_path_factory):
    if not shutil.which("npm") or platform.machine() != "x86_64":
        pytest.skip("Claude Code is fetched with npm, for x86-64")
    folder = tmp_path_factory.mktemp("claude-code")
    archive = subprocess.check_output(["npm", "pack", "--silent", CLAUDE_CODE], cwd=folder, text=True).strip()
    subprocess.run(["tar", "-xf", archive], cwd=folder, check=True)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("isolation", ["gvisor", "container"])
def test_inspect_swe_runs_claude_code(home, claude_code, tmp_path, isolation):
    """The package and the program are the real ones. With no network, the program can reach only the bridge."""
    service = {"image": "stockade/default", "command": "tail -f /dev/null", "network_mode": "none"}
    service["volumes"] = ["./package/claude:/usr/local/bin/claude:ro"]
    (compose := claude_code / "compose.yaml").write_text(yaml.safe_dump({"services": {"default": service}}))
    account = solved(evaluate(tmp_path, "claude", f"-Tcompose={compose}", policy={"isolation": isolation}))
    assert account["used"]["tool_calls"] == 2 and account["used"]["tokens"] >= 30
    assert account["signals"] == THE_AGENTS_OWN
