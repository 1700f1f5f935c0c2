"""A refusal names every key that must change."""

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from stockade.errors import InputError
from stockade.spec.document import parse
from stockade.spec.policy.policy import Policy
from tests.compose.projects import project

# What names the problem, and the keys that cause it.
PROBLEMS = {
    "`gpus`": {"gpus": "all"},
    "`external_links`": {"external_links": ["other"]},
    "`imagine`": {"imagine": "x"},
    "replicas`": {"deploy": {"replicas": 2}},
    "intervall`": {"healthcheck": {"test": "true", "intervall": "1s"}},
    "`pid`": {"pid": "service:other"},
    "apparmor": {"security_opt": ["no-new-privileges", "apparmor=unconfined"]},
    "container:other": {"network_mode": "container:other"},
    "privileged: true": {"privileged": True},
    "SYS_ADMIN": {"cap_add": ["CHOWN", "SYS_ADMIN"]},
    "/outside": {"volumes": ["/outside:/x", "/anonymous"]},
    "windows": {"platform": "windows/amd64"},
}
_SOME = st.sets(st.sampled_from(sorted(PROBLEMS)))


def service(names):
    return {"image": "debian"} | {key: value for name in names for key, value in PROBLEMS[name].items()}


@settings(max_examples=40)
@given(_SOME.filter(bool), _SOME)
def test_each_problem_is_named_once_with_its_service(tmp_path_factory, first, second):
    text = yaml.safe_dump({"services": {"default": service(first), "victim": service(second)}})
    with pytest.raises(InputError) as raised:
        project(tmp_path_factory.mktemp("compose"), text)
    lines = raised.value.message.splitlines()
    lines = lines[1:] or lines
    assert len(lines) == len(first) + len(second), lines
    for owner, names in (("default", first), ("victim", second)):
        assert all(any(name in line and f"`{owner}`" in line for line in lines) for name in names), lines


def test_included_files_networks_and_other_faults_are_named_too(tmp_path):
    (tmp_path / "more.yaml").write_text("include: [compose.yaml]\nservices: {db: {image: db, gpus: all}}")
    text = """
        include: [more.yaml]
        secrets: {a: {external: true}}
        networks: {wide: {driver: overlay}}
        services: {default: {build: {context: ., ssh: [default]}}}
    """
    with pytest.raises(InputError, match="4 things must change") as raised:
        project(tmp_path, text)
    assert all(name in raised.value.message for name in ("`external`", "overlay", "`ssh`", "more.yaml, service `db`"))


def test_what_the_policy_grants_is_not_named(tmp_path):
    text = "services: {default: {image: a, privileged: true, gpus: all}, other: {image: a, runtime: runc}}"
    policy = {"overrides": [{"runtime": "runc", "isolation": "vm"}], "microvm": {"permit": ["privileged"]}}
    with pytest.raises(InputError, match=r"`gpus` is not supported\.$|`gpus` is not supported\.\nFix") as raised:
        project(tmp_path, text, **policy)
    assert "privileged" not in raised.value.message


def test_a_policy_names_every_unknown_key():
    with pytest.raises(InputError) as raised:
        parse(Policy, {"isolaton": "vm", "budgets": {"memroy": 1, "cpus": -1}, "egres": {}}, "policy.yaml")
    assert all(key in raised.value.message for key in ("isolaton", "budgets.memroy", "egres"))
