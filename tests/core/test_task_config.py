"""Under `--sandbox stockade`, each task and sample gets what Inspect would have given Docker. No cell is started."""

import pytest
from inspect_ai import eval
from inspect_ai.util._sandbox.docker.docker import DockerSandboxEnvironment

from stockade.harness import adapter, evaluation

TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.util import ComposeConfig

INLINE = ComposeConfig(services={{"default": {{"image": "inline"}}}})

@task
def {name}():
    return Task([Sample("go", sandbox={sample})], sandbox={task})
"""
BOTH = ("compose.yaml", "Dockerfile")
# The task's sandbox, the sample's, the files beside the task, and what it must get.
CASES = {
    "named": ('("docker", "hard-compose.yaml")', None, (*BOTH, "hard-compose.yaml"), "hard-compose.yaml"),
    "named_dockerfile": ('("docker", "Dockerfile")', None, BOTH, "Dockerfile"),
    "named_freely": ('("docker", "hard.yml")', None, (*BOTH, "hard.yml"), "hard.yml"),
    "inline": ('("docker", INLINE)', None, BOTH, "inline"),
    "implicit": ('"docker"', None, BOTH, "compose.yaml"),
    "implicit_dockerfile": ('"docker"', None, ("Dockerfile",), "Dockerfile"),
    "nothing": ('"docker"', None, (), None),
    "ours": ('"stockade"', None, BOTH, "compose.yaml"),
    "ours_named": ('("stockade", "hard.yml")', None, (*BOTH, "hard.yml"), "hard.yml"),
    "no_sandbox": (None, None, BOTH, "compose.yaml"),
    "another_providers": ('("local", "values.yaml")', None, (*BOTH, "values.yaml"), "compose.yaml"),
    "sample_named": ('"docker"', '("docker", "a-compose.yaml")', (*BOTH, "a-compose.yaml"), "a-compose.yaml"),
    "sample_inline": (None, '("docker", INLINE)', BOTH, "inline"),
    "sample_bare": ('("docker", "Dockerfile")', '"docker"', BOTH, "Dockerfile"),
}


@pytest.fixture
def resolve(tmp_path, monkeypatch):
    """Runs the cases in Inspect, launched from another folder, as far as each sample's start."""
    given = {}

    async def ignore(*_):
        pass

    async def note(task, config, *_):
        given[task] = config.services["default"].image if hasattr(config, "services") else config
        raise RuntimeError("far enough")

    for provider, before, start in (
        (evaluation, "begin_task", "open_cell"),
        (DockerSandboxEnvironment, "task_init", "sample_init"),
    ):
        monkeypatch.setattr(provider, before, ignore)
        monkeypatch.setattr(provider, start, note)
    monkeypatch.setattr(DockerSandboxEnvironment, "task_cleanup", ignore)
    monkeypatch.setattr(DockerSandboxEnvironment, "default_concurrency", lambda: None)
    monkeypatch.chdir(tmp_path)

    def run(cases, sandbox):
        given.clear()
        for name, (task, sample, files, _) in cases.items():
            (tmp_path / name).mkdir(exist_ok=True)
            (tmp_path / name / "task.py").write_text(TASK.format(name=name, task=task, sample=sample))
            for file in files:
                (tmp_path / name / file).write_text("services: {}\n")
        logs = eval([f"{name}/task.py" for name in cases], model="mockllm/model", sandbox=sandbox, display="none")
        return dict(given), logs

    return run


def test_each_task_and_sample_gets_the_configuration_that_docker_would(resolve, tmp_path):
    wanted = {
        name: str(tmp_path / name / config) if config in files else config
        for name, (*_, files, config) in CASES.items()
    }
    assert resolve(CASES, "stockade")[0] == wanted
    for_docker = {name: case for name, case in CASES.items() if not name.startswith("ours")}
    assert resolve(for_docker, "docker")[0] == {name: wanted[name] for name in for_docker}


def test_a_sample_whose_file_inspect_drops_is_not_run_in_another_environment(resolve):
    given, [log] = resolve({"dropped": ('"docker"', '("docker", "a.yml")', (*BOTH, "a.yml"), None)}, "stockade")
    assert (given, log.status) == ({}, "error")
    assert "The sample names a.yml" in log.error.message


def test_a_named_file_that_is_missing_is_not_replaced_by_another(resolve):
    with pytest.raises(adapter.refusal_type(), match=r"names hard\.yml, which is no file"):
        resolve({"typo": ('("docker", "hard.yml")', None, BOTH, None)}, "stockade")


def test_a_file_that_stands_in_for_another_providers_configuration_is_announced(resolve, monkeypatch):
    said = []
    monkeypatch.setattr("stockade.harness.task_config.log.warning", said.append)
    resolve({"other": CASES["another_providers"]}, "stockade")
    assert "configured for `local`" in said[0] and "runs on the compose.yaml beside it" in said[0]


def test_no_file_is_guessed_where_the_task_cannot_be_seen(resolve, monkeypatch, tmp_path):
    monkeypatch.setattr(adapter, "task_being_resolved", lambda: None)
    with pytest.raises(adapter.refusal_type(), match="--sandbox stockade:FILE"):
        resolve({"named": CASES["named"]}, "stockade")
    given, _ = resolve({"named": CASES["named"]}, ("stockade", "hard-compose.yaml"))
    assert given == {"named": str(tmp_path / "named/hard-compose.yaml")}
