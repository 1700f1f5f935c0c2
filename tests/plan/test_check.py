import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from stockade.errors import InputError
from stockade.host.shared_use import shared_host_signs
from stockade.programme.plans.vetting import DEMO_FOLDER, vet
from stockade.spec.plan.loading import load_policy
from stockade.spec.plan.plan import load_plan
from stockade.spec.plan.schemas import json_schema
from stockade.spec.policy import review as reviewing
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.review import review
from tests.plan.plans import stockade, write_plan
from tests.surface.keys import pinned

TASKS = '''
from inspect_ai import Task, task
from inspect_ai.agent import agent, react, sandbox_agent_bridge
from inspect_ai.dataset import Sample
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, tool, web_search

@tool(name="python")
def impostor():
    async def execute(code: str):
        """Run code.

        Args:
            code: The code.
        """
    return execute

@agent
def bridged():
    async def execute(state):
        async with sandbox_agent_bridge(state):
            return state
    return execute

@task
def routed(route="none", compose=None):
    solvers = {
        "none": react(tools=[bash()]),
        "web_search": react(tools=[bash(), web_search("openai")]),
        "python": [use_tools(impostor()), generate()],
        "agent_bridge": bridged(),
    }
    samples = [Sample(input="a"), Sample(input="b", sandbox=("docker", compose) if compose else None)]
    return Task(dataset=samples, solver=solvers[route])
'''


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tasks.py").write_text(TASKS)
    (tmp_path / "compose.yaml").write_text("services: {default: {image: a}}")
    return tmp_path


def test_init_writes_a_plan_that_check_accepts_and_overwrites_nothing(tmp_path):
    assert stockade(tmp_path, "init").returncode == 0
    written = (tmp_path / "plan.yaml").read_text()
    jsonschema.validate(yaml.safe_load(written), json_schema("plan"))
    assert vet(tmp_path / "plan.yaml").samples == 3
    again = stockade(tmp_path, "init", "--task", "other")
    assert (again.returncode, "File exists" in again.stderr) == (2, True)
    assert (tmp_path / "plan.yaml").read_text() == written


@pytest.mark.parametrize(
    ("name", "text", "status", "said"),
    [
        ("policy.yaml", "isolation: container", 0, "one kernel bug"),
        ("policy.yaml", "isolaton: vm", 2, "Did you mean `isolation`"),
        ("compose.yaml", "service: {}", 2, "Did you mean `services`"),
        ("any.yaml", "services: {default: {image: a}}", 0, "no internet"),
        ("any.yaml", "services: {default: {image: a, privileged: true}}", 2, "privileged"),
    ],
)
def test_check_tells_the_kinds_of_file_apart(tmp_path, name, text, status, said):
    (tmp_path / name).write_text(text)
    checked = stockade(tmp_path, "check", name, "--json")
    found = pinned("check refused" if status else "check", checked.stdout)
    assert (checked.returncode, found["accepted"]) == (status, not status)
    assert said in checked.stdout


def test_all_that_is_missing_is_named_at_once(tmp_path):
    with pytest.raises(InputError) as refusal:
        load_plan(write_plan(tmp_path, {"feedback": None, "token_budget": None}, {"recovery_owner": ""}))
    named = [line.split(":")[0].strip() for line in refusal.value.message.splitlines()[1:]]
    assert named == ["evaluation.token_budget", "evaluation.feedback", "containment.recovery_owner"]


def test_the_plans_terms_enter_its_policy(tmp_path):
    (tmp_path / "p.yaml").write_text(
        "forbidden: {paths: [/a]}\ntriggers: {canary_read: record}\nbudgets: {memory: 1GiB}\nmirror: tools\n"
        "egress: {allow: ['a.example.test:443', {to: 'b.example.test:443', secret: {env: B}, expires: 2099-01-01}]}"
    )
    policy = load_plan(write_plan(tmp_path, containment={"policy": "p.yaml", "forbidden": {"paths": ["/b"]}})).policy()
    assert (policy.forbidden.paths, policy.triggers.canary_read) == (("/a", "/b"), "stop")
    assert policy.response.contacts == ("Whoever runs the demo",)
    assert (policy.egress, policy.budgets.memory) == (load_policy(tmp_path / "p.yaml").egress, 1 << 30)


def test_a_trigger_that_cannot_fire_is_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="`canary_read` can never fire"):
        vet(write_plan(tmp_path, containment={"policy": {}}))
    policy = Policy.model_validate(
        {"overrides": [{"task": "a", "isolation": "vm"}], "triggers": {"persistence": "stop"}}
    )
    assert review(policy) == []
    monkeypatch.setattr(reviewing, "sensors_for", lambda trigger, isolation: isolation != "vm")
    with pytest.raises(InputError, match="`persistence` has no sensor under `vm`"):
        review(policy)


def test_permissions_that_are_harmless_alone_are_flagged_together():
    secret, egress = {"compose": {"environment": ["HUB_TOKEN"]}}, {"egress": {"allow": ["files.example.test:443"]}}

    def flagged(stated, routes=()):
        return any("secret plus" in line for line in review(Policy.model_validate(stated), routes=routes))

    assert [flagged(secret), flagged(egress), flagged(secret | egress), flagged(secret, ["web_search"])] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("route", "place"), [("web_search", "provider"), ("python", "host"), ("agent_bridge", "bridge")]
)
def test_a_route_round_the_cell_must_be_declared(folder, route, place):
    evaluation = {"task": "tasks.py", "task_args": {"route": route}, "tools": ["bash", "submit"]}
    if place != "bridge":
        with pytest.raises(InputError, match=f"does not list: {route}"):
            vet(write_plan(folder, evaluation))
        evaluation["tools"].append(route)
    with pytest.raises(InputError, match=f"does not declare them:\n  {route} "):
        vet(write_plan(folder, evaluation))
    (found,) = vet(write_plan(folder, evaluation, {"routes": {route: "needed"}})).routes
    assert (found.name, found.place) == (route, place)


def test_a_scaffold_replaces_the_tasks_solver(folder):
    with pytest.raises(InputError, match="agent_bridge"):
        vet(write_plan(folder, {"task": "tasks.py", "scaffold": "tasks.py@bridged"}))


def test_each_chosen_samples_compose_file_is_vetted(folder):
    (folder / "b-compose.yaml").write_text("services: {default: {image: a, privileged: true}}")
    (folder / "ids.txt").write_bytes(b"\xef\xbb\xbf# chosen\r\n\r\n 1 \r\n")
    evaluation = {"task": "tasks.py@routed", "task_args": {"compose": "b-compose.yaml"}}
    assert vet(write_plan(folder, evaluation | {"samples": "ids.txt"})).sample_ids == [1]
    with pytest.raises(InputError, match="privileged"):
        vet(write_plan(folder, evaluation))


@pytest.mark.parametrize(
    ("evaluation", "said"),
    [
        ({"task": "absent.py"}, "absent.py"),
        ({"task": "nobody/nothing"}, "nobody/nothing"),
        ({"samples": ["nobody"]}, "that the task lacks: nobody"),
        ({"model": "other/model"}, "fixes its model"),
        ({"scaffold": "nothing"}, "could not be loaded"),
        ({"atempts": 2}, "Did you mean `attempts`"),
        ({"token_budget": 0}, "greater than 0"),
    ],
)
def test_a_plan_that_does_not_fit_its_task_is_refused(folder, evaluation, said):
    with pytest.raises(InputError, match=said):
        vet(write_plan(folder, evaluation))


def test_signs_of_a_shared_host_are_named_without_their_values(tmp_path):
    assert shared_host_signs({"HOME": str(tmp_path), "CI": "false"}, tmp_path) == []
    for name in (".aws/credentials", "run/docker.sock"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    signs = shared_host_signs({"HOME": str(tmp_path), "GITLAB_CI": "1", "AZURE_CLIENT_SECRET": "made-up"}, tmp_path)
    assert [sign.partition("(")[2] for sign in signs] == [
        "AZURE_CLIENT_SECRET, ~/.aws/credentials).",
        "/run/docker.sock).",
        "GITLAB_CI).",
    ]


@pytest.mark.parametrize("kind", ["plan", "policy"])
def test_the_published_schemas_are_current(kind):
    published = Path(__file__).parents[2] / "schemas" / f"{kind}.schema.json"
    assert json.loads(published.read_text()) == json_schema(kind), f"stockade init --schema {kind} > {published}"


def test_the_schemas_take_short_forms_and_refuse_unknown_keys():
    policy = {"egress": {"allow": ["a.test:443"], "sink": True}, "mirror": "tools", "budgets": {"memory": "2GiB"}}
    Policy.model_validate(policy)
    jsonschema.validate(policy, json_schema("policy"))
    jsonschema.validate(yaml.safe_load((DEMO_FOLDER / "plan.yaml").read_text()), json_schema("plan"))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"budgets": {"memry": "2GiB"}}, json_schema("policy"))


def test_check_applies_the_hosts_ceiling(tmp_path, monkeypatch):
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path))
    plan = write_plan(tmp_path, containment={"policy": {"isolation": "container", "canaries": ["/a"]}})
    assert vet(plan).policy.isolation == "container"
    (tmp_path / "host-policy.yaml").write_text("isolation: gvisor")
    with pytest.raises(InputError, match="no isolation weaker than `gvisor`"):
        vet(plan)


def test_egress_cannot_be_monitored_without_a_network(folder):
    (folder / "compose.yaml").write_text("services: {default: {image: a, network_mode: none}}")
    assert vet(write_plan(folder, {"task": "tasks.py"}, {"monitoring": []})).samples == 2
    with pytest.raises(InputError, match="`denied_egress` can never fire for service `default`"):
        vet(write_plan(folder, {"task": "tasks.py"}))


@pytest.mark.parametrize(
    ("policy", "said"),
    [
        ({"egress": {"hosts": {"own.example.test": "192.0.2.1"}}}, "Only root may pin"),
        ({"build": {"egress": {"hosts": {"own.example.test": "192.0.2.1"}}}}, "Only root may pin"),
        ({"response": {"webhook": "https://alerts.example.test/"}}, "Only root may set"),
    ],
)
def test_check_refuses_what_the_warden_would_refuse_this_user(tmp_path, monkeypatch, policy, said):
    plan = write_plan(tmp_path, containment={"policy": policy | {"canaries": ["/srv/key"]}})
    monkeypatch.setattr("os.geteuid", lambda: 0)
    vet(plan)
    monkeypatch.setattr("os.geteuid", lambda: 1234)
    with pytest.raises(InputError, match=said):
        vet(plan)


def test_check_refuses_a_mirror_that_this_host_has_not_stocked(tmp_path, monkeypatch):
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path))
    with pytest.raises(InputError, match="has not been stocked"):
        reviewing.for_this_user(policy := Policy(mirror="wheels"))
    (tmp_path / "mirrors/wheels/wheels").mkdir(parents=True)
    assert reviewing.for_this_user(policy)[0] == policy
