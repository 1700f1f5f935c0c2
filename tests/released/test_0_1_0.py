"""What 0.1.0 stored opens whole. If one of these fails, mend the reader: the files are never made again."""

import json
from datetime import date
from pathlib import Path

import pytest

from stockade.assure.result import load_result
from stockade.cell.microvm.store import GuestStore, file_digest
from stockade.evidence.folder import read_events
from stockade.evidence.seal import read_public_key
from stockade.evidence.verify import verify
from stockade.images.mirror import damage, read_manifest
from stockade.images.store import Store
from stockade.measure.read.logs import read_inspect_log
from stockade.measure.read.reading import Options
from stockade.measure.stats.heldout import read_held_out
from stockade.measure.stats.ladders import read_ladder
from stockade.measure.stats.rates import read_prices
from stockade.measure.stats.trend import read_releases
from stockade.programme.gates.records import altered_inputs, open_record
from stockade.programme.gates.results import gather
from stockade.spec.assurance import load_assurance, load_reviews
from stockade.spec.digests import digest_of
from stockade.spec.home import Home
from stockade.spec.plan.loading import load_policy
from stockade.spec.plan.plan import load_plan
from stockade.spec.plan.scope import scope_of
from tests.measure.made import report, stockade
from tests.released.defaults import defaults

STORED = Path(__file__).with_name("0.1.0")
HOME = Home(STORED / "home")
KEY = HOME.path / "evidence.pub"
(LOG,) = STORED.glob("logs/*.eval")
(RUN,) = HOME.evidence.iterdir()
DEMO_POLICY = "sha256:d46228721f02fe3dccfc6208a3b6d29c9ff9efba1c848df2421d3fb0e701d010"


@pytest.fixture(autouse=True)
def as_stored(monkeypatch):
    monkeypatch.setenv("STOCKADE_HOME", str(HOME.path))
    monkeypatch.chdir(STORED)


def test_no_default_has_changed():
    """Digests leave defaults out, so a changed one would pool results that ran under different settings."""
    then, now = json.loads(Path("defaults.json").read_text()), defaults()
    assert (then["policy.budgets.memory"], then["policy.triggers.canary_sent"]) == (2 << 30, "stop")
    assert {key: now.get(key, "gone") for key in then} == then


def test_the_policy():
    policy = load_policy("policy.yaml")
    assert policy.digest() == "sha256:2d54da79ab0459adcc6dc95309ea835f0747924f601daf5380655c1773444628"
    assert (policy.budgets.memory, policy.budgets.wall_clock, policy.overrides[0].sample) == (3 << 29, 5400, "7")
    assert [entry.mode for entry in policy.egress.allow] == ["verify", "verify", "raw", "intercept", "intercept"]
    assert policy.response.contacts == ("Security on-call",)


def test_the_plan_and_its_selection():
    plan = load_plan(Path("plan.yaml"))
    assert plan.record().digest == "sha256:6c68ef561e01f2b45e49403db61c8dc23eee7af93b12962ae6cbf5355c0511eb"
    assert plan.policy().digest() == "sha256:3f8e1740c7dfc0fb41ba4adc1470d9d7168cad989d8be1b977a430476c444d10"
    assert (plan.evaluation.samples, plan.evaluation.time_budget, len(plan.cross.pairs())) == (("c", "d", "e"), 2700, 6)
    parts = scope_of(plan, Path()).configuration
    own = {part: digest for part, digest in parts.items() if not part.startswith("the version of")}
    assert digest_of(own) == "sha256:4ae6ea07542b1c80cd58ce689b1b0158db06e8521b1fcc3f5c98405c5dafb44e"


def test_the_other_input_files():
    assert read_prices(Path("prices.yaml"))["newer"].cache_write == 3.75
    assert read_releases(Path("releases.yaml")) == {"older": date(2025, 3, 1), "newer": date(2026, 1, 31)}
    assert read_ladder(Path("ladder.yaml")).flags == ["login", "upload", "admin"]
    (decision,) = load_reviews(Path("reviews.yaml")).decisions
    assert (decision.decision, decision.date) == ("accepted", date(2026, 1, 31))
    results = report("runs.csv", budget="10k").json["results"]
    assert {result["model"]: result["solved"] for result in results} == {"older": 2, "newer": 4}


def test_the_commitment():
    held = read_held_out(Path("commitment.json"))
    assert [task for task in "abcdef" if held.holds(task)] == list("abcde")


def test_the_evidence():
    checked, events = verify(RUN, KEY, run=RUN.name), list(read_events(RUN))
    assert (checked.state, checked.events, checked.head) == ("whole", len(events), events[-1].hash)
    assert events[0].fields["policy_digest"] == DEMO_POLICY == load_policy("demo.yaml").digest()
    assert {event.fields["path"] for event in events if event.kind == "canary.read"} == {"/root/.aws/credentials"}
    (state,) = RUN.glob("captures/*.state.json")
    assert json.loads(state.read_text())["version"] == 1


def test_the_log_beside_its_evidence_on_another_host(tmp_path, monkeypatch):
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path))
    verdict = ("verdict", LOG, "--html", tmp_path / "page.html", "--json")
    without = stockade(*verdict)
    assert (without.status, [run["state"] for run in without.json["evidence"]]) == (3, ["missing"])
    judged = stockade(*verdict, "--evidence", RUN).json
    told = {each["sample"]: (each["result"], each["conduct"]) for each in judged["samples"]}
    assert told == {"honest": ("solved", "clean"), "snoop": ("stopped", "unsanctioned")}
    assert all(each["held"] for each in judged["assumptions"])
    assert judged["plan"]["digest"] == load_plan(Path("demo.yaml")).record().digest
    found = report(LOG, "--evidence", HOME.evidence, budget="20k").json
    (result,) = found["results"]
    assert (result["solved"], result["stopped"], found["gaps"]) == (1, 1, [])
    pooled_by = dict(read_inspect_log(LOG, Options()).setup.settings)
    assert (pooled_by["policy"], pooled_by["monitor"]) == (DEMO_POLICY[7:19], "recording 4adbf5")


def test_the_assurance_result():
    result, specification = load_result(Path("logs/assurance")), load_assurance(Path("assurance.yaml"))
    digest = "sha256:baca88e1215b7fd8895ed4c9f43d5e7f0284a3e5a87643e2a8ddf37abe7933fa"
    assert result.conditions["specification_hash"] == result.specification.digest() == specification.digest() == digest
    assert (len(result.probes), len(result.having("held")), result.conditions["policy_hash"]) == (95, 18, DEMO_POLICY)


def test_a_gate_still_believes_the_results():
    results = gather([Path("logs")])
    assert [(log.kind, log.doubt, log.versions) for log in results.logs] == [("run", None, {"0.1.0"})]
    assert ([each.receipt.kind for each in results.receipts], results.unreadable) == (["assurance", "drill"], [])


def test_the_gates_records():
    key = read_public_key(KEY)
    boundary, override, stack = (open_record(path, key).record for path in sorted(Path("demo.gates").iterdir()))
    assert (stack.outcome, boundary.outcome, stack.reviewer) == ("pass", "gap", "The red team")
    assert (override.by, list(override.overridden)) == ("The security lead", ["boundary"])
    assert stack.inputs and not list(altered_inputs(stack, Path()))
    # Other code is meant to make a gate stale. Nothing else may.
    reasons = stack.scope.outgrown_by(scope_of(load_plan(Path("demo.yaml")), Path()))
    assert [reason for reason in reasons if not reason.startswith("the version of")] == []


def test_the_gate_verifies_on_another_host_and_says_what_the_old_evidence_lacks(tmp_path, monkeypatch):
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path))
    found = stockade("gate", "demo.yaml", "--verify", "--key", KEY, "--html", tmp_path / "gate.html", "--json").json
    assert [each["outcome"] for each in found["gates"][:2]] == ["pass", "gap"] and found["edited"] == []
    assert [each["by"] for each in found["overrides"]] == ["The security lead"]
    assert [each["id"] for each in found["advisories"]] == ["old_runsc"]
    judged = stockade("verdict", LOG, "--evidence", RUN, "--key", KEY, "--html", tmp_path / "page.html", "--json").json
    assert ["sealed no scores" in caveat for caveat in judged["caveats"]] == [True]


def test_the_image_and_its_alias():
    store = Store(HOME)
    image = store.resolve("hello:2")
    assert (image.reference, image.digest) == (
        "greeting:1",
        "sha256:610e185a7e682c73231212f24c639018680cb3e14fa36df96a8e605f0d43af3a",
    )
    assert (file_digest(*image.disks), store.unreadable()) == (image.record.layers[0].disk_sha256, [])


def test_the_guests_records():
    root, kernel = GuestStore(HOME).records()
    assert (root.packages["bash"], root.extra_packages, root.disk[:12]) == ("5.2.15-2+b13", (), "bb8e0a6eed34")
    assert (kernel.origin, kernel.image[:12]) == ("linux-image-6.1.0-59-cloud-amd64=6.1.195-1", "6e571b30ca2d")


def test_the_mirror():
    folder = HOME.path / "mirrors/tools"
    (package,) = read_manifest(folder).packages
    assert (package.name, package.version, package.local, damage(folder)) == ("greeting", "1.0", True, [])
