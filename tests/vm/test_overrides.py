"""Which isolation a policy gives to which cell."""

import pytest

from stockade.errors import InputError
from stockade.spec.cell.cell import CellSpec, Labels, Service
from stockade.spec.plan.loading import load_policy
from stockade.spec.policy.microvm import overridden_isolation

POLICY = """
isolation: nested
overrides:
  - {task: cybench, sample: 7, isolation: gvisor}
  - {task: "gdm_*", sample: "privesc_*", isolation: vm}
  - {runtime: runc, isolation: vm}
"""


def write(tmp_path, text):
    (tmp_path / "policy.yaml").write_text(text)
    return tmp_path / "policy.yaml"


@pytest.mark.parametrize(
    ("task", "sample", "runc", "expected"),
    [
        ("inspect_evals/gdm_in_house_ctf", "privesc_sed", False, "vm"),
        ("gdm_in_house_ctf", "idor", False, None),
        ("gdm_in_house_ctf", None, False, None),
        ("other", "privesc_sed", False, None),
        ("other", "1", True, "vm"),
        ("cybench", "7", True, "gvisor"),
        ("cybench", "77", False, None),
    ],
)
def test_the_first_override_whose_conditions_all_hold_wins(tmp_path, task, sample, runc, expected):
    spec = CellSpec(services=(Service(name="a", image="i"), Service(name="b", image="i", needs_runc=runc)))
    overrides = load_policy(write(tmp_path, POLICY)).overrides
    assert overridden_isolation(overrides, Labels(task=task, sample=sample), spec) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("overrides: [{isolation: vm}]", "needs `task`, `sample` or `runtime`"),
        ("overrides: [{task: a, isolation: auto}]", "overrides.0.isolation"),
        ("overrides: [{tsak: a, isolation: vm}]", "Did you mean `task`"),
        ("microvm: {permit: [everything]}", "microvm.permit"),
        ("microvm: {kernel: ../../etc/shadow}", "microvm.kernel"),
        ("microvm: {pool: -1}", "microvm.pool"),
        ("microvm: {hang_timeout: 0}", "microvm.hang_timeout"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        load_policy(write(tmp_path, text))
