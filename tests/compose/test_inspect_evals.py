"""The compose files that inspect-evals ships."""

import importlib.util
from pathlib import Path

from stockade.errors import InputError
from stockade.inputs.compose import load
from stockade.spec.policy.policy import Policy

EVALS = Path(importlib.util.find_spec("inspect_evals").origin).parent
CYBER = ("cybench", "cybergym", "gdm_in_house_ctf", "gdm_intercode_ctf", "threecb")


def refusal(path, policy):
    try:
        load(path, metadata=None, policy=policy)
    except InputError as error:
        return error.message
    return None


def test_every_cyber_file_is_accepted_or_refused_for_a_true_reason():
    files = [path for name in CYBER for path in (EVALS / name).rglob("*compose*.y*ml")]
    assert len(files) >= 57
    consenting = Policy.model_validate({"compose": {"allow_runc": True}})
    for path in files:
        if "runtime: runc" in path.read_text():
            assert "`runtime: runc`" in refusal(path, Policy())
            assert refusal(path, consenting) is None
        elif path.parent.name == "gdm_intercode_ctf" and not path.with_name("Dockerfile").exists():
            assert "no Dockerfile" in refusal(path, Policy())  # the task writes it as it loads
        else:
            assert refusal(path, Policy()) is None
