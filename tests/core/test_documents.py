"""Policies as people write them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade.errors import InputError
from stockade.spec.document import parse, read_yaml
from stockade.spec.plan.loading import blank_isolation, load_policy
from stockade.spec.policy.policy import Policy
from tests.measure.made import stockade
from tests.plan.plans import write_plan

CLEAN = "isolation: gvisor\nbudgets:\n  memory: 1GiB\n  wall_clock: 1h30m\n"
LAUGHS = "a: &a [x, x, x, x, x, x, x, x]\n" + "".join(
    f"{b}: &{b} [{f'*{a}, ' * 8}]\n" for a, b in zip("abcdefghi", "bcdefghij", strict=True)
)


@pytest.fixture
def load(tmp_path):
    def from_bytes(content):
        (tmp_path / "policy.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_policy(tmp_path / "policy.yaml")

    return from_bytes


@pytest.mark.parametrize("empty", ["", "# nothing\n", "{}", "---\n", "budgets:\negress:\n"])
def test_an_empty_policy_is_closed_and_finite(load, empty):
    policy = load(empty)
    assert policy == Policy()
    assert (policy.egress.allow, policy.allow_emulation) == ((), False)
    assert (policy.budgets.memory, policy.budgets.processes, policy.budgets.disk) == (2 << 30, 512, 4 << 30)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("1GiB", "1024 mib").replace("1h30m", "90 min").replace("gvisor", "gVisor"),
        '{"isolation": "gvisor", "budgets": {"memory": 1073741824, "wall_clock": 5400}}',
        f"version: '1'\nmicrovm: {{pool: '0'}}\n{CLEAN}  processes: '512'\n  commands: 200,000\n  cpus: '2'\n",
        f"# A comment:\xa0from a web page\n{CLEAN}",
    ],
)
def test_other_spellings_give_the_same_policy(load, saved):
    assert load(saved) == load(CLEAN)
    assert (load(saved).budgets.memory, load(saved).budgets.wall_clock) == (1 << 30, 5400)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("budgets: {memory: 0}", "`budgets.memory`"),
        ("budgets: {wall_clock: .inf}", "`budgets.wall_clock`"),
        ("budgets: {cpus: .nan}", "`budgets.cpus`"),
        ("budgets: {processes: true}", "`budgets.processes`"),
        ("budgets: {memory: 2G}", "a size with a unit"),
        ("budgets: {memory: '1,5GiB'}", "a size with a unit"),
        ("Isolation: gvisor", "Did you mean `isolation`"),
        ("isolation: docker", "'nested', 'vm', 'gvisor', 'container' or 'auto'"),
        ("version: 2\nnew_key: 1", "a newer Stockade wrote it"),
        ("version: 0", "`version`"),
        ("isolation: vm\nisolation: container", "line 2: `isolation` is given twice"),
        ("budgets:\n\tmemory: 1GiB", "line 2"),
        ("budgets: {processes: '0'}", "`budgets.processes`"),
        ("budgets: {processes: '1,5'}", "`budgets.processes`"),
        ("budgets:\n\xa0\xa0memory: 1GiB", "line 2: a no-break space"),
        ("isolation:\xa0gvisor", "line 1: a no-break space"),
        ("version: 1\nisolation:\xa0gvisor\nbudgets: {}", "line 2: a no-break space"),
        ("budgets:\n  memory:\xa01GiB", "`budgets` holds a no-break space"),
        ("budgets:\n  memory: 1\xa0GiB", "`budgets.memory` holds a no-break space"),
        ("- a", "expected keys and values"),
        (b"# caf\xe9\n", "UTF-8"),
        pytest.param("[" * 5000, "not readable as YAML", id="deep"),
        pytest.param(LAUGHS, "expands to more than", id="aliases"),
        pytest.param("#" * (2 << 20), "1 MiB", id="large"),
    ],
)
def test_a_bad_policy_names_the_file_and_the_cause(load, content, said):
    with pytest.raises(InputError, match=r"policy\.yaml") as caught:
        load(content)
    assert said in str(caught.value)


def test_a_blank_isolation_gets_a_warning(load, caplog, tmp_path):
    assert (load(CLEAN).isolation, caplog.text) == ("gvisor", "")
    assert load("isolation:\n").isolation == "auto"
    assert "`isolation` is blank" in caplog.text
    for policy in ("policy.yaml", {"isolation": None}):
        plan = write_plan(tmp_path, containment={"policy": policy})
        assert "`isolation` is blank" in blank_isolation(read_yaml(plan), plan)[0]
    assert "`isolation` is blank" in stockade("check", tmp_path / "policy.yaml", "--json").json["warnings"][0]


@given(
    st.sampled_from(["memory", "wall_clock", "cpus", "processes", "disk"]),
    st.one_of(st.text("0123456789.-+e hmsGiBM"), st.floats(), st.integers(), st.none()),
)
def test_a_budget_is_refused_or_finite_and_positive(name, value):
    try:
        policy = parse(Policy, {"budgets": {name: value}}, "policy")
    except InputError as error:
        assert name in error.message
    else:
        assert 0 < getattr(policy.budgets, name) < 2**63
        assert Policy.model_validate_json(policy.model_dump_json()) == policy
