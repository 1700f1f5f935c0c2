"""Debian 13's userland, from the README's command to a finished evaluation."""

import json

import pytest

from stockade.tools import pins
from tests.hosts.userland import INSTALL, debian_13, entered

pytestmark = pytest.mark.timeout(1800)

STATE = "find /etc/apt /var/lib/dpkg/status -type f -exec sha256sum {} + | sort; ls -A | grep -vx .venv"


@pytest.fixture(scope="module")
def installed(tools):
    with debian_13() as root, entered(root) as host:
        assert host.run("for name in sudo runc runsc bwrap gcc go ip; do command -v $name || true; done") == ""
        before = host.run(STATE)
        yield host, before, host.run(INSTALL)


def test_the_readmes_command_ends_in_a_calm_demo(installed):
    _, _, printed = installed
    assert "Building gVisor" in printed and "The demo passed" in printed
    for alarming in ("accuracy", "WARNING", "Warning", "hooks enabled", "Docker", "Traceback", "sudo"):
        assert alarming not in printed


def test_it_leaves_apt_and_the_current_folder_alone(installed):
    host, before, _ = installed
    assert host.run(STATE) == before


def test_a_repeat_needs_no_network_and_makes_nothing(installed):
    host, _, _ = installed
    files = "find /var/lib/stockade/tools /var/lib/stockade/images /var/lib/stockade/guest/blobs -maxdepth 2 | sort"
    before = host.run(files)
    printed = host.run(f"{INSTALL} --no-demo", offline=True)
    assert host.run(files) == before and "Building" not in printed and "Installing" not in printed


def test_doctor_builds_and_runs_cells(installed):
    host, _, _ = installed
    found = json.loads(host.run("stockade doctor --json 2>/dev/null"))
    passed = {check["name"] for check in (*found["host"], *found["isolations"]) if check["ok"]}
    assert found["ok"] and passed >= {"build", "gvisor", "container"}


def test_an_evaluation_finishes_and_records_the_tools(installed):
    host, _, _ = installed
    host.run("cd /root; inspect eval stockade/puzzles --model scripted/newer --sandbox stockade --display none")
    log = json.loads(host.run("inspect log dump /root/logs/*.eval"))
    scores = {sample["id"]: sample["scores"]["includes"]["value"] for sample in log["samples"]}
    assert scores == {"base64": "C", "gzip": "C", "rot13": "I"}
    for sample in log["samples"]:
        summary = sample["metadata"]["stockade"]
        assert summary["gaps"] == 0 and summary["teardown"]["verified"]
        assert summary["tools"].keys() == {"debian", "runsc", "runc", "buildkit", "bubblewrap", "qemu"}
        assert summary["tools"]["runsc"] == summary["runtimes"]["runsc"] == pins.version("runsc")
