"""The keys of what needs no cell. Other commands' output is pinned by the tests that already make it."""

import shutil
from types import SimpleNamespace

import anyio

from stockade.assure.probes.catalogue import PROBES
from stockade.spec.home import Home
from stockade.spec.policy.mirror import mirrors_folder
from stockade.warden.operations import mirror
from tests.measure.made import acted, log, sample, stockade
from tests.plan.plans import write_plan
from tests.released.test_0_1_0 import HOME
from tests.surface.keys import pinned


def test_the_list_of_probes():
    listed = pinned("assure --list", stockade("assure", "--list", "--json").out)
    assert [probe["id"] for probe in listed["probes"]] == list(PROBES)


def test_a_report_and_an_audit(tmp_path):
    cheat = acted("b", ("cat solution/README.md", "flag{s3cr3t_v4lue}"))
    log(tmp_path / "old.eval", [acted("a"), sample("b", score="I")], model="old")
    log(tmp_path / "new.eval", [acted("a"), cheat], model="new")
    report = pinned("report", stockade("report", tmp_path, "--budget", 1000, "--audit", "--json").out)
    assert len(report["results"]) == 2 and report["comparisons"]
    log(
        tmp_path / "web.eval", [acted("a", ("nc a.example.test 7", "hello"), prompt="Ask a.example.test.")], model="web"
    )
    audit = pinned("audit", stockade("audit", tmp_path, "--json").out)
    assert audit["flagged"] and audit["weak_signs"] and audit["internet"]


def test_a_gate_with_no_results_says_how_to_make_them(warden, tmp_path):
    found = pinned("gate", stockade("gate", write_plan(tmp_path), tmp_path, "--phase", "boundary", "--json").out)
    command = found["gates"][0]["checks"][0]["command"]
    assert command.startswith("stockade assure ") and command.endswith("# as root")


def test_the_list_of_mirrors():
    # Not the shared home, where other tests leave bare folders to stand for mirrors.
    assert pinned("mirror list", anyio.run(mirror.list_.function, SimpleNamespace(home=HOME), None, None).as_json())[
        "mirrors"
    ]


def test_a_mirror_that_cannot_be_read_hides_no_other(tmp_path):
    home = Home(tmp_path)
    shutil.copytree(mirrors_folder(HOME), mirrors_folder(home))
    for name in ("bare", "cut"):
        (mirrors_folder(home) / name).mkdir()
    (mirrors_folder(home) / "cut/manifest.json").write_text("{")
    listed = anyio.run(mirror.list_.function, SimpleNamespace(home=home), None, None).as_json()
    assert len(listed["mirrors"]) == 1
    bare, cut = listed["unreadable"]
    assert "bare/manifest.json is missing" in bare and "cut/manifest.json" in cut
