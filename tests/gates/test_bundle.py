"""The walk-through's case as one file: verified elsewhere, tampered with, signed and timestamped."""

import contextlib
import json
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
import zipfile
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stockade.errors import HostError, InputError
from stockade.evidence import signatures, timestamps
from stockade.evidence.seal import host_key, signing_key
from stockade.programme.gates.admission import admit
from stockade.programme.gates.records import Manifest, parse_record, sealed, spelled
from stockade.programme.gates.verifying import verify_bundle
from stockade.spec.home import Home
from stockade.spec.plan.gates import fingerprint
from stockade.spec.plan.plan import load_plan
from tests.gates.authority import openssl, running_authority
from tests.gates.gating import PLAN, change, log_of, stockade
from tests.surface.keys import pinned

BUNDLE = Path("newer.gates/bundle.zip")


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, running_authority(tmp_path_factory.mktemp("authority")) as running:
        patch.setenv("no_proxy", "127.0.0.1")
        yield running


@pytest.fixture(scope="module")
def signed(walked, authority, tmp_path_factory):
    """The walk-through's folder at its first budget, decided again, then bundled and signed with timestamps."""
    folder = shutil.copytree(walked[0], tmp_path_factory.mktemp("signed") / "case")
    with contextlib.chdir(folder):
        change({"evaluation.token_budget": 20_000})
        log_of("puzzles").unlink()
        assert stockade("gate", PLAN, "logs")[0] == 3
        status, printed = stockade("evidence", "bundle", PLAN, "--timestamp", authority.url, "--json")
        assert (status, pinned("evidence bundle", printed)["state"]) == (0, "incomplete")
        assert stockade("evidence", "sign", BUNDLE, "--identity", "lead", "--timestamp", authority.url)[0] == 0
    shutil.copy(authority.root, folder)
    return folder


@pytest.fixture(autouse=True)
def case(signed, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(signed, tmp_path / "case"))


def members(path=BUNDLE):
    with zipfile.ZipFile(path) as zipped:
        return {name: zipped.read(name) for name in zipped.namelist()}


def repack(files, path=BUNDLE):
    with zipfile.ZipFile(path, "w") as zipped:
        for name, content in files.items():
            zipped.writestr(name, content)


def flipped(content):
    """Near its end, where a signature or a timestamp keeps what matters."""
    at = len(content) - 45
    return content[:at] + (b"B" if content[at] == ord("A") else b"A") + content[at + 1 :]


def verified(*words):
    """The exit status, and what is said of each part that is not whole."""
    status, printed = stockade("evidence", "verify", BUNDLE, "--key", "evidence.pub", "--json", *words)
    parts = pinned("evidence bundle", printed)["parts"]
    return status, {each["name"]: f"{each['state']}: {each['detail']}" for each in parts if each["state"] != "whole"}


def fully_verified():
    return verified("--signers", "allowed_signers", "--authority", "root.pem")


def reseal(files, **changes):
    """As a user of the warden could, who may have any content sealed. The signatures no longer fit, so they go."""
    manifest = parse_record(files["manifest.json"], None, "").record
    listed = {name: packed for name, packed in manifest.files.items() if name in files}
    files["manifest.json"] = spelled(sealed(manifest.model_copy(update={"files": listed, **changes})))
    repack({name: content for name, content in files.items() if not name.endswith((".sig", ".tsr"))})


def new_key(name, kind="ed25519"):
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", "", "-f", name], check=True)
    return Path(f"{name}.pub").read_text()


def refusal():
    with pytest.raises(InputError, match="Nothing was started") as error:
        admit(PLAN, load_plan(PLAN))
    return error.value.message


@pytest.fixture
def auditor():
    """Runs a command as `nobody`, with no home and no warden, in a copy of the case. The host's evidence is shut."""
    nobody = pwd.getpwnam("nobody")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(".", folder, dirs_exist_ok=True)
        subprocess.run(["chown", "-R", "nobody", folder], check=True)
        environment = {"PATH": os.environ["PATH"], "HOME": "/nonexistent", "STOCKADE_HOME": "/nonexistent/stockade"}
        as_nobody = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": [], "env": environment}

        def run(command):
            words = [sys.executable, "-m", "stockade", *command.split(), "--json"]
            done = subprocess.run(words, capture_output=True, text=True, **as_nobody)
            assert done.stdout, done.stderr
            return done.returncode, json.loads(done.stdout)

        with contextlib.chdir(folder):
            yield run


def test_an_auditor_verifies_it_all_and_is_told_of_every_changed_file(auditor):
    verify = f"evidence verify {BUNDLE} --key evidence.pub --signers allowed_signers --authority root.pem"
    status, found = auditor(verify)
    assert (status, {part["state"] for part in found["parts"]}, found["phases"]["boundary"]) == (0, {"whole"}, "pass")
    files = members()
    assert sum(name.endswith(".eval") for name in files) == sum(name.endswith("events.jsonl") for name in files) == 4
    changed = {name: flipped(content) for name, content in files.items() if name != "manifest.json"}
    repack(files | changed)
    status, found = auditor(verify)
    assert (status, {part["name"] for part in found["parts"] if part["state"] == "broken"}) == (1, {*changed})


def test_an_auditor_checks_the_loose_records_and_a_verdict_by_the_hosts_key(auditor):
    verify = "gate newer.yaml --verify --phase boundary"
    status, found = auditor(verify)
    assert (status, found["gates"][0]["state"], found["edited"]) == (3, "unverified", [])
    status, found = auditor(f"{verify} --key evidence.pub")
    assert (status, found["gates"][0]["state"], found["signers"][0]["signed"]) == (0, "pass", True)
    shutil.unpack_archive(BUNDLE, "unpacked")
    status, found = auditor(f"verdict {log_of('puzzles')} --evidence unpacked/evidence --key evidence.pub")
    assert (status, found["caveats"]) == (0, [])


def test_another_key_verifies_nothing(tmp_path, monkeypatch, capsys):
    assert fully_verified() == (0, {})
    signing_key(Home(tmp_path))
    other, page = tmp_path / "evidence.pub", tmp_path / "page.html"
    assert stockade("evidence", "verify", BUNDLE, "--key", other)[0] == 1
    assert stockade("gate", PLAN, "--verify", "--key", other)[0] == 1
    assert stockade("verdict", log_of("puzzles"), "--html", page, "--key", other)[0] == 1
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path))
    assert "could be anyone's" in stockade("verdict", log_of("puzzles"), "--html", page)[1]
    assert stockade("evidence", "verify", BUNDLE) == (2, "")
    assert "Give --key" in capsys.readouterr().err


@pytest.mark.parametrize(
    "ending", ["manifest.json", "gate.html", "boundary.json", ".sealed.json", ".eval", "events.jsonl", "seal.json"]
)
def test_one_part_changed_or_removed_is_named(ending):
    files = members()
    name = next(name for name in files if name.endswith(ending))
    for tampered in (files | {name: flipped(files[name])}, {each: files[each] for each in files if each != name}):
        repack(tampered)
        status, faults = fully_verified()
        # A manifest that is still well formed is found out by what covers it.
        is_named = any(f"{words} {name}" in str(faults) for words in ("has no", "not a timestamp of"))
        assert status == 1 and (faults.get(name, "").startswith("broken") or is_named)


@pytest.mark.parametrize(
    ("ending", "lacking"), [(".sig", "the signature of The security lead"), (".tsr", "a timestamp")]
)
def test_a_signature_or_timestamp_that_was_stripped_is_missing(ending, lacking):
    repack({name: content for name, content in members().items() if ending not in name})
    status, faults = fully_verified()
    assert (status, list(faults)) == (3, [lacking])


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("name", ["results/extra.eval", "../outside", "gate.html"])
def test_nothing_can_be_added(name):
    with zipfile.ZipFile(BUNDLE, "a") as zipped:
        zipped.writestr(name, "added")
    status, faults = fully_verified()
    assert status == 1 and ("was added" in faults.get(name, "") or "two files of one name" in str(faults))


def test_a_sealed_manifest_cannot_name_a_path_outside():
    files = members()
    packed = parse_record(files["manifest.json"], None, "").record.files["gate.html"]
    for name in ("../gate.html", str(Path("outside").absolute())):
        manifest = parse_record(files["manifest.json"], None, "").record.model_copy(update={"files": {name: packed}})
        repack({"manifest.json": spelled(sealed(manifest)), name: files["gate.html"]})
        assert verified() == (1, {"manifest.json": "broken: what was sealed is not a gate's record"})
    assert not Path("outside").exists()


def test_evidence_that_the_bundle_lacks_is_missing_though_this_host_has_it():
    files = members()
    run = next(name for name in files if name.endswith("events.jsonl")).rpartition("/")[0]
    reseal({name: content for name, content in files.items() if not name.startswith(run)})
    status, faults = verified()
    assert status == 3 and faults[run].startswith("missing")


def test_a_result_that_was_gone_when_bundling_is_missing():
    (log := log_of("escape")).unlink()
    assert stockade("evidence", "bundle", PLAN)[0] == 3
    status, faults = verified()
    assert status == 3 and faults[str(log)].startswith("missing")


def test_no_damage_to_the_zip_passes_for_another_bundle():
    files = members()
    reseal(
        {name: files[name] for name in ("manifest.json", "gate.html")},
        decisions={},
        states={},
        gates=load_plan(Path("older.yaml")).gates,
    )
    raw, key = BUNDLE.read_bytes(), host_key()
    whole = verify_bundle(BUNDLE, key)
    assert whole.state == "whole" and isinstance(whole.manifest, Manifest)

    @settings(max_examples=150)
    @given(st.integers(0, 60) | st.integers(len(raw) - 140, len(raw) - 1), st.binary(max_size=3))
    def damaged(at, instead):
        BUNDLE.write_bytes(raw[:at] + instead + raw[at + 1 :])
        checked = verify_bundle(BUNDLE, key)
        assert checked.state == "broken" or checked == whole

    damaged()


def test_a_broken_bundle_is_not_signed():
    files = members()
    repack(files | {"gate.html": b"Pass."})
    new_key("second")
    before = BUNDLE.read_bytes()
    assert stockade("evidence", "sign", BUNDLE, "--identity", "second")[0] == 1
    assert BUNDLE.read_bytes() == before


def test_a_run_needs_every_named_signer():
    lead = Path("lead.pub").read_text()
    assert admit(PLAN, load_plan(PLAN)).conditions["gates"]["signed"] == {"The security lead": fingerprint(lead)}
    change({"gates.signers.The red team": new_key("second", "rsa")})
    assert "the plan has changed since" in refusal()
    stockade("evidence", "bundle", PLAN)
    new_key("stranger")
    for identity in ("lead", "stranger"):
        assert stockade("evidence", "sign", BUNDLE, "--identity", identity)[0] == 0
    assert "not signed by The red team (bundle.zip has no signature by their key)" in refusal()
    assert (
        admit(PLAN, load_plan(PLAN), "They are away", "The owner").conditions["gates"]["override"]["by"] == "The owner"
    )
    stockade("evidence", "sign", BUNDLE, "--identity", "second")
    assert admit(PLAN, load_plan(PLAN)).notice is None
    # The auditor's own list outranks the plan's.
    assert (verified()[0], verified("--signers", "allowed_signers")[0]) == (0, 3)


def test_a_signature_is_for_one_residual_risk_and_one_set_of_decisions():
    admit(PLAN, load_plan(PLAN))
    original, earlier = PLAN.read_text(), members()
    change({"containment.residual_risk": []})
    assert "the plan has changed since" in refusal()
    PLAN.write_text(original)
    min(Path("logs").glob("*puzzles*.eval")).unlink()
    stockade("gate", PLAN, "logs", "--phase", "retest")
    assert "holds another decision on retest" in refusal()
    stockade("evidence", "bundle", PLAN)
    repack(members() | {name: content for name, content in earlier.items() if name.endswith(".sig")})
    assert "no signature by their key" in refusal()
    assert "not a signature of this bundle" in str(verified())


def test_openssh_and_openssl_agree_with_no_stockade():
    shutil.unpack_archive(BUNDLE, ".")
    (signature,) = Path("signatures").glob("*.sig")
    verify = f"ssh-keygen -Y verify -n stockade-bundle -f allowed_signers -I lead@example.test -s {signature}"
    manifest = Path("manifest.json").read_bytes()
    assert subprocess.run(verify.split(), input=manifest, capture_output=True).returncode == 0
    for stamped in ("manifest.json", signature):
        assert b"OK" in openssl(".", f"ts -verify -data {stamped} -in {stamped}.tsr -CAfile root.pem")
    for_git = subprocess.check_output(["ssh-keygen", "-q", "-Y", "sign", "-n", "git", "-f", "lead"], input=manifest)
    assert signatures.signer_of(manifest, signature.read_bytes()) and not signatures.signer_of(manifest, for_git)


def test_a_timestamp_counts_only_under_its_own_authority(authority, tmp_path):
    status, faults = verified()
    assert (status, [said.split(":")[0] for said in faults.values()]) == (0, ["unchecked"] * 2)
    with running_authority(tmp_path) as other:
        assert verified("--authority", other.root)[0] == 1
    roots, began = timestamps.read_authority(authority.root), datetime.now(UTC).replace(microsecond=0)
    raw = timestamps.request_timestamp(b"a secret text", authority.url)
    assert b"secret" not in authority.queries[-1]
    assert began <= (time := timestamps.time_of(b"a secret text", raw, roots)) <= datetime.now(UTC)
    with pytest.raises(HostError, match="not a timestamp of what was sent"):
        timestamps.request_timestamp(b"a secret text", authority.url + "replay")

    @settings(max_examples=300)
    @given(st.integers(0, len(raw) - 1), st.binary(min_size=1, max_size=1))
    def damaged(at, instead):
        assert timestamps.time_of(b"a secret text", raw[:at] + instead + raw[at + 1 :], roots) in (None, time)

    damaged()


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("evidence bundle older.yaml", "no decision to bundle"),
        ("evidence bundle newer.yaml --timestamp file:///etc/passwd", "not an http or https address"),
        ("evidence bundle newer.yaml --timestamp {url}busy", "gave no timestamp"),
        ("evidence sign {bundle} --identity lead --timestamp {url}page", "not a timestamp"),
        ("evidence sign {bundle} --identity newer.yaml", "could not sign with it"),
        ("evidence verify absent.zip", "not a file that you can read"),
        ("evidence verify {bundle} --signers lead.pub", "names no signer"),
        ("evidence verify {bundle} --authority lead.pub", "not a certificate"),
        ("evidence verify newer.gates/stack.json --signers allowed_signers", "are for a bundle"),
        ("gate newer.yaml --key evidence.pub", "Add --verify"),
    ],
)
def test_bad_input_leaves_the_bundle_alone(authority, command, said, capsys):
    before = BUNDLE.read_bytes()
    assert stockade(*command.format(bundle=BUNDLE, url=authority.url).split()) == (2, "")
    assert said in capsys.readouterr().err
    assert BUNDLE.read_bytes() == before and not list(BUNDLE.parent.glob(".draft*"))


def test_a_plans_signers_are_checked():
    lead = Path("lead.pub").read_text()
    assert fingerprint(lead) in subprocess.check_output(["ssh-keygen", "-lf", "lead.pub"], text=True)
    for changes, said in [
        ({"gates.signers": {"A": lead, "B": lead}}, "have one key"),
        ({"gates.signers": {"A": Path("lead").read_text()}}, "OpenSSH .pub file"),
        ({"gates.signers": {"A": lead[:40]}}, "OpenSSH .pub file"),
        ({"gates.signers": {"A": lead}, "gates.require": []}, "names none"),
    ]:
        change(changes)
        with pytest.raises(InputError, match=said):
            load_plan(PLAN)


def test_a_bundle_holds_no_key_of_the_plans():
    change({"evaluation.model_args": {"api_key": "a-secret-of-the-plan"}})
    stockade("evidence", "bundle", PLAN)
    files = members()
    assert json.loads(files["manifest.json"])["states"]["stack"] == "stale"
    assert not any(b"a-secret-of-the-plan" in content for content in files.values())
