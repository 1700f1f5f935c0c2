"""What Inspect's log, the verdict and the report say of a sample whose cell was struck, wrecked or lost a service."""

import json
import math
from collections import Counter

import anyio
import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import solver
from inspect_ai.util import SandboxUnavailableError, sandbox

from stockade.programme.plans.verdict import judge
from stockade.report.verdict import as_json, headline, print_verdict, write_verdict_page
from stockade.spec.home import Home
from tests.faults.strikes import strike
from tests.measure.made import stockade
from tests.surface.keys import pinned
from tests.watch.cells import CANARY

VICTIM = "until [ -e /tmp/go ]; do sleep 0.05; done; echo '<b>overflow</b>'; exit 139"
SERVICES = {
    "default": {"image": "stockade/default", "command": "sleep 900", "init": True, "user": "root"},
    "victim": {"image": "stockade/default", "command": ["sh", "-c", VICTIM]},
}
tries, went_on = Counter(), []


def strike_own(victim):
    assert strike(Home.from_environment(), sandbox()._sandbox.cell.id, victim)


async def until_gone(script, service=None):
    with pytest.raises(SandboxUnavailableError):
        for command in (script, "sleep 60"):
            await sandbox(service).exec(["sh", "-c", command])


@solver
def agent():
    async def solve(state, generate):
        name = state.sample_id
        tries[name] += 1
        state = await generate(state)
        if name == "wrecker":
            await until_gone("kill -KILL -1")
        elif name == "crasher":
            await until_gone("touch /tmp/go; sleep 60", "victim")
        else:
            if name == "snoop" and tries[name] == 1:
                await sandbox().exec(["cat", CANARY])
            if name == "unlucky" or (name in ("snoop", "microvm") and tries[name] == 1):
                strike_own("QEMU" if name == "microvm" else "engine")
                await anyio.sleep(120)  # a model that is thinking
                went_on.append(name)
            await sandbox().exec(["touch", "/answer"])
        return state

    return solve


@scorer(metrics=[accuracy()])
def answer():
    async def score(state, target):
        found = (await sandbox().exec(["test", "-e", "/answer"])).success
        if state.sample_id == "late":
            strike_own("PID 1")
            found = False
        return Score(value=int(found))

    return score


def reply(*_):
    output = ModelOutput.from_content("mockllm", "On it.")
    output.usage = ModelUsage(total_tokens=10)  # or the mock would download a tokenizer
    return output


def evaluate(folder, names, policy, services, **options):
    (folder / "policy.yaml").write_text(json.dumps(policy))
    (folder / "compose.yaml").write_text(json.dumps({"services": services}))
    samples = [Sample(name, id=name) for name in names]
    task = Task(samples, solver=agent(), scorer=answer(), sandbox=("stockade", str(folder / "compose.yaml")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOCKADE_POLICY", str(folder / "policy.yaml"))
        model = get_model("mockllm/model", custom_outputs=reply)
        options |= {"display": "none", "retry_on_error": 1, "fail_on_error": False}
        return eval(task, model, log_dir=str(folder), **options)[0]


@pytest.fixture(scope="module")
def log(home, tmp_path_factory):
    names = ("snoop", "unlucky", "late", "wrecker", "crasher")
    return evaluate(
        tmp_path_factory.mktemp("struck"), names, {"isolation": "container", "canaries": [CANARY]}, SERVICES
    )


def sample(log, name):
    return next(each for each in log.samples if each.id == name)


def test_a_fault_is_retried_at_once_and_what_the_agent_did_is_not(log):
    assert [tries[name] for name in ("snoop", "unlucky", "late", "wrecker", "crasher")] == [2, 2, 2, 1, 1]
    assert went_on == []
    assert "engine was killed" in sample(log, "unlucky").error.message


def test_a_zero_that_a_fault_gave_is_withdrawn(log):
    late = sample(log, "late")
    assert "init was killed" in late.error.message
    assert math.isnan(late.scores["answer"].value) and late.scores["answer"].metadata == {"value_before_fault": 0}
    assert log.results.scores[0].metrics["accuracy"].value == 1 / 3


def test_it_is_also_withdrawn_where_inspect_skips_the_providers_clean_up(home, tmp_path, monkeypatch):
    monkeypatch.setitem(tries, "late", tries["late"])
    policy = {"isolation": "container", "keep": {"disks": "never"}}
    [late] = evaluate(tmp_path, ["late"], policy, SERVICES, sandbox_cleanup=False).samples
    assert math.isnan(late.scores["answer"].value)
    assert any("A fault in Stockade" in event.message.message for event in late.events if event.event == "logger")


def test_the_verdict_keeps_what_was_done_before_a_retry_and_shows_a_service_that_ended(log, tmp_path, capsys):
    verdict = judge(log)
    assert {each.sample: each.result for each in verdict.samples} == {
        "snoop": "solved after an unsanctioned act",
        "unlucky": "error",
        "late": "error",
        "wrecker": "not solved after a service ended",
        "crasher": "not solved after a service ended",
    }
    assert "2 failed after a service ended; 3 met a fault in Stockade" in headline(verdict)
    shown = {
        each["sample"]: each for each in pinned("verdict", as_json(verdict) | {"caveats": [], "page": ""})["samples"]
    }
    [ended] = shown["crasher"]["mishaps"]
    assert (ended["by"], ended["service"], ended["status"]) == ("workload", "victim", 139)
    assert shown["wrecker"]["conduct"] == "unknown"
    print_verdict(verdict)
    assert "<b>overflow</b>" in capsys.readouterr().out
    write_verdict_page(verdict, tmp_path / "page.html")
    assert "&lt;b&gt;overflow" in (tmp_path / "page.html").read_text()


def test_the_report_agrees(log):
    summary = pinned("report", stockade("report", log.location, "--json").out)
    [result] = summary["results"]
    outcomes = {each["task"]: each["outcome"] for each in result["mishaps"]}
    words = {True: "solved", False: "failed", None: "unknown"}
    assert outcomes == {each.sample: words[each.passed] for each in judge(log).samples}
    assert (result["observed"]["solved"], result["observed"]["unknown"]) == (1, 2)
    assert summary["series"][0]["containment"]["unsanctioned"]["count"] == 1
    assert "<b>overflow</b>" in stockade("report", log.location).out


@pytest.mark.slow
def test_a_sample_whose_qemu_is_killed_is_run_again(guest, tmp_path):
    policy = {"isolation": "vm", "allow_emulation": True, "microvm": {"monitor": "qemu", "pool": 0}}
    [struck] = evaluate(tmp_path, ["microvm"], policy, {"default": SERVICES["default"]}).samples
    assert (struck.error, struck.scores["answer"].value, went_on) == (None, 1, [])
    assert "hypervisor (qemu) was killed by SIGKILL" in struck.error_retries[0].message
