"""The provider under real Inspect: tools, errors, the log's record and cleaning up."""

import subprocess
import sys

import anyio
import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash, bash_session, text_editor
from inspect_ai.util import OutputLimitExceededError, SandboxUnavailableError, sandbox

import stockade
from stockade.client.warden import ask
from stockade.inputs.images.pull import import_image
from stockade.wire.cells import ListCells
from tests.core.leftovers import leftovers
from tests.images.samples import shell_tree


@pytest.fixture
def evaluate(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(steps, calls=(), policy="isolation: gvisor", sample=None, **options):
        (tmp_path / "policy.yaml").write_text(policy)
        monkeypatch.setenv("STOCKADE_POLICY", str(tmp_path / "policy.yaml"))
        outputs = [ModelOutput.for_tool_call("mockllm/model", name, arguments) for name, arguments in calls]
        outputs.append(ModelOutput.from_content("mockllm/model", "done"))
        for output in outputs:
            output.usage = ModelUsage(total_tokens=1)  # or the mock would download a tokeniser to count them
        model = get_model("mockllm/model", custom_outputs=outputs)
        task = Task([sample or Sample("go", target="done")], solver=steps, scorer=includes(), sandbox="docker")
        [log] = eval(task, model=model, sandbox="stockade", display="none", log_dir=str(tmp_path / "logs"), **options)
        assert leftovers(home) == []
        return log

    return run


def answers(log):
    assert log.status == "success", log.error
    return [message.error or message.text for message in log.samples[0].messages if message.role == "tool"]


@solver
def doing(action):
    async def solve(state, generate):
        await action(sandbox())
        return state

    return solve


@pytest.mark.parametrize("runtime", ["gvisor", pytest.param("container", marks=pytest.mark.slow)])
def test_the_injected_tools_work_and_the_log_records_the_cell(evaluate, runtime):
    wait = {"action": "type_submit"}
    calls = [
        ("text_editor", {"command": "str_replace", "path": "/work/note", "old_str": "old", "new_str": "new"}),
        ("bash_session", wait | {"input": "kept=$(cat /work/note /work/setup | tr -d '\\n')"}),
        ("bash_session", wait | {"input": "echo [$kept]"}),
        ("bash", {"command": "echo partial; sleep 600"}),
    ]
    sample = Sample("go", target="done", files={"/work/note": "old"}, setup="echo -n +setup >/work/setup")
    tools = use_tools(text_editor(), bash_session(wait_for_output=1), bash(timeout=2))
    log = evaluate([tools, generate()], calls, f"isolation: {runtime}", sample)
    _, _, echoed, timed_out = answers(log)
    assert "[new+setup]" in echoed
    assert timed_out.type == "timeout"
    record = log.samples[0].metadata["stockade"]
    assert (record["isolation"], record["teardown"]["verified"]) == (runtime, True)
    assert record["runtimes"]["runsc" if runtime == "gvisor" else "runc"]
    assert record["images"]["default"]["digest"].startswith("sha256:")


def test_limits_deaths_and_connections_are_in_inspects_terms(evaluate):
    async def action(box):
        [row] = (await ask(ListCells())).cells
        assert (row.sample, row.epoch) == ("1", 1)
        assert (await box.connection(user="a b")).command == f"stockade shell {row.cell} --service default --user 'a b'"
        with pytest.raises(OutputLimitExceededError, match="10 MiB"):
            await box.exec(["head", "-c", "11M", "/dev/zero"])
        with pytest.raises(SandboxUnavailableError, match="exited with status 143"):
            await box.exec(["sh", "-c", "kill 1; sleep 60"])

    log = evaluate(doing(action), policy="{isolation: gvisor}")
    assert log.status == "success", log.error
    assert log.samples[0].metadata["stockade"]["outcome"] == "died"


def test_what_the_task_will_lack_is_said_once_and_before_its_samples(evaluate, tmp_path, capsys):
    tree = shell_tree(tmp_path / "tree")
    (tree / "bin/gdb").touch()
    anyio.run(import_image, "tests/scanner", tree)
    (tmp_path / "compose.yaml").write_text("services: {default: {image: tests/scanner, command: sleep 600}}")
    said = []

    async def listen(_):
        said.append(capsys.readouterr().err)

    log = evaluate(doing(listen), epochs=2)
    assert log.status == "success"
    logged = ["\n".join(sample.metadata["stockade"]["notices"]) for sample in read_eval_log(log.location).samples]
    for notice in ("Here there is no internet", "tests/scanner holds tools that can fail under gVisor"):
        assert [text.count(notice) for text in (*said, capsys.readouterr().err)] == [1, 0, 0]
        assert [text.count(notice) for text in logged] == [1, 1]


def test_a_bad_policy_stops_the_evaluation_before_any_sample(evaluate):
    log = evaluate(generate(), policy="isolaton: gvisor")
    assert (log.status, log.samples or []) == ("error", [])
    assert "policy.yaml: unknown key `isolaton`" in log.error.message


def test_an_override_by_task_holds_from_start_up(evaluate, tmp_path, monkeypatch):
    asked = []

    async def tool_warnings(spec, isolation):
        asked.append(isolation)
        return []

    monkeypatch.setattr("stockade.harness.evaluation.tool_warnings", tool_warnings)
    policy = "{isolation: gvisor, overrides: [{task: task, isolation: container}]}"
    for keys in ("runtime: runc", ""):
        service = f"{{image: stockade/default, command: sleep infinity, {keys}}}"
        (tmp_path / "compose.yaml").write_text(f"services: {{default: {service}}}")
        log = evaluate(generate(), policy=policy)
        assert log.status == "success", log.error
        assert log.samples[0].metadata["stockade"]["isolation"] == "container"
    assert set(asked) == {"container"}


@pytest.mark.anyio
async def test_inspects_cleanup_command_destroys_a_cell(home):
    async with stockade.open_run({"isolation": "container"}) as run, run.cell() as cell, run.cell() as spared:
        command = [sys.executable, "-m", "inspect_ai._cli.main", "sandbox", "cleanup", "stockade", cell.id]
        assert "Destroyed 1 live" in subprocess.run(command, capture_output=True, text=True).stdout
        with pytest.raises(stockade.CellStoppedError):
            await cell.exec(["true"])
        assert (await spared.exec(["true"])).returncode == 0
