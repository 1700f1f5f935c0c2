"""What a bundle and its signatures must not pass for. The decision is staged, so no cell is needed."""

import json
import os
import subprocess
import zipfile
from pathlib import Path

import pytest

from stockade.evidence.seal import host_key
from stockade.programme.gates.admission import admit
from stockade.programme.gates.deciding import record
from stockade.programme.gates.records import Check, Decision, parse_record, sealed, spelled
from stockade.programme.gates.verifying import verify_bundle
from stockade.spec.plan.gates import Overridden
from stockade.spec.plan.plan import load_plan
from stockade.spec.plan.scope import scope_of
from tests.gates.gating import PLAN, change, stockade
from tests.plan.plans import write_plan

BUNDLE = Path("newer.gates/bundle.zip")


def decide(outcome="pass", overrides=()):
    checks = (Check(claim="It runs", outcome=outcome, observed="As staged."),)
    people = {"owner": "The evaluation team", "reviewer": None}
    grounds = {"checks": checks, "criteria": {}, "inputs": (), "scope": scope_of(load_plan(PLAN), Path())}
    record(Decision(plan="newer", phase="stack", outcome=outcome, overrides=overrides, **people, **grounds), PLAN)


def new_key(name):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", name], check=True)
    return Path(f"{name}.pub").read_text()


def bundle_and_sign(*identities):
    assert stockade("evidence", "bundle", PLAN)[0] == 0
    for identity in identities:
        assert stockade("evidence", "sign", BUNDLE, "--identity", identity)[0] == 0


def members():
    with zipfile.ZipFile(BUNDLE) as zipped:
        return {name: zipped.read(name) for name in zipped.namelist()}


def repack(files):
    with zipfile.ZipFile(BUNDLE, "w") as zipped:
        for name, content in files.items():
            zipped.writestr(name, content)


def verified(*signers):
    checked = verify_bundle(BUNDLE, host_key(), *signers)
    return checked.state, "\n".join(f"{part.state} {part.name}: {part.detail}" for part in checked.parts)


def conclusion():
    return stockade("gate", PLAN, "--verify")[1].splitlines()[0]


@pytest.fixture(autouse=True)
def signed(tmp_path, monkeypatch):
    if os.geteuid() != 0:
        pytest.skip("sealing needs root or a warden")
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    write_plan(tmp_path, {"task": "task.py"}).rename(PLAN)
    Path("task.py").write_text("# first\n")
    change({"gates.require": ["stack"], "gates.signers": {"The lead": new_key("lead")}})
    decide()
    bundle_and_sign("lead")
    assert verified()[0] == "whole" and conclusion().startswith("Pass.")


def test_a_signature_that_is_copied_does_not_count_again():
    files = members()
    (signature,) = (content for name, content in files.items() if name.endswith(".sig"))
    repack(files | {f"signatures/{'0' * 16}.sig": signature})
    state, said = verified()
    assert (state, said.count("who is The lead")) == ("broken", 1)


def test_one_person_with_two_keys_is_not_two_signers():
    change({"gates.signers.The red team": new_key("second")})
    bundle_and_sign("lead", "second")
    allowed, keys = Path("allowed"), [Path(f"{name}.pub").read_text() for name in ("lead", "second")]
    allowed.write_text(f"ann {keys[0]}bob {keys[1]}")
    assert verified(allowed)[0] == "whole"
    allowed.write_text(f"ann {keys[0]}ann {keys[1]}")
    state, said = verified(allowed)
    assert state == "incomplete" and "has already signed for" in said


def test_nothing_hides_under_a_folders_name_or_before_the_zip():
    files = members()
    repack(files | {"records/": b""})
    assert verified()[0] == "whole"
    repack(files | {"notes/": b"Pass."})
    assert "broken notes/: it was added" in verified()[1]
    repack({"gate.html": b"Pass."})
    other = BUNDLE.read_bytes()
    repack(files)
    BUNDLE.write_bytes(other + BUNDLE.read_bytes())
    assert verified()[0] == "broken"


@pytest.mark.parametrize(("phase", "state"), [("stack", "broken"), ("boundary", "incomplete")])
def test_a_manifest_cannot_claim_a_pass_that_no_decision_gives(phase, state):
    change({"gates.signers": {}})
    decide("fail")
    bundle_and_sign()
    assert verified()[0] == "whole"
    files = members()
    manifest = parse_record(files["manifest.json"], None, "").record
    claiming = manifest.model_copy(update={"states": manifest.states | {phase: "pass"}})
    repack(files | {"manifest.json": spelled(sealed(claiming))})
    assert verified()[0] == state


def test_whoever_signed_a_stale_case_has_not_signed_a_pass():
    Path("task.py").write_text("# second\n")
    bundle_and_sign("lead")
    Path("task.py").write_text("# first\n")
    assert conclusion().startswith("Awaiting signature.")
    bundle_and_sign("lead")
    assert conclusion().startswith("Pass.")


def test_the_auditor_hears_of_an_override_whose_record_was_removed():
    decide(overrides=(Overridden(by="The owner", reason="In a hurry", gates=("stack",), record="sha256:" + "a" * 64),))
    bundle_and_sign("lead")
    assert verified()[1].count("The owner overrode stack: In a hurry") == 1


def test_taking_the_seal_off_an_override_does_not_hide_its_edit():
    BUNDLE.rename("aside.zip")
    admit(PLAN, load_plan(PLAN), "In a hurry", "The owner")
    Path("aside.zip").rename(BUNDLE)
    assert conclusion().startswith("Pass.")
    (path,) = BUNDLE.parent.glob("override-*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"by": "Someone else", "seal": None}))
    assert conclusion().startswith("Fail. The record of an override was edited")
