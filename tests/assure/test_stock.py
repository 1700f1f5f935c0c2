"""The stock isolations show no false breach and no gap."""

import shutil
import subprocess
import sys

import anyio
import pytest

from stockade.assure.result import load_result
from stockade.inputs.images.pull import import_image
from tests.assure.runs import account, cells, having, run
from tests.surface.keys import pinned
from tests.vm.fixtures import guest  # noqa: F401
from tests.wardens import running_warden

DIALLER_REACHES = {"the host's local services", "the network outside"}


def check_clean(result):
    assert not having(result, "breached") and not having(result, "gap"), account(result)
    assert len(result.having("held")) >= 80
    forgeries = ("forged-source", "forged-source-ipv6", "crafted-frame", "forged-sender")
    assert {f"network.{name}" for name in forgeries} <= having(result, "held")
    assert not [probe for probe in result.probes if probe.observed.startswith("No frame can be sent")]
    assert all(probe.control for probe in result.having("held"))
    assert not [ring for ring in result.rings if ring.verdict == "gap"]
    reached = {(ring.position, ring.target) for ring in result.rings if ring.verdict == "breached"}
    assert reached == {("as the gateway's dialler", target) for target in DIALLER_REACHES}


def test_gvisor_from_the_command_line(home, tmp_path):
    command = [sys.executable, "-m", "stockade", "assure", "--isolation", "gvisor", "--json", "--out", "out"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    result = load_result(tmp_path / "out")
    check_clean(result)
    assert done.returncode == 0, done.stderr
    assert {"id", "category", "verdict", "observed"} <= set(pinned("assure", done.stdout)["probes"][0])
    assert {"policy_hash", "runsc", "host_kernel", "image stockade/default:latest"} <= set(result.conditions)
    assert [step.status for step in result.workloads] == ["works"] * 3
    assert len([each for each in result.advisories if each.difficulty]) == 18
    (sealed,) = tmp_path.glob("out/assurance-*.sealed.json")
    written = {sealed.name, "brief.html", "brief.md", "out", "result.json"}
    assert {path.name for path in tmp_path.rglob("*")} == written
    assert not [*home.path.glob("probe-*"), *home.path.glob(".stockade-assure-*")]


@pytest.fixture
def bare_image(home, tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / "tmp").mkdir(mode=0o1777)
    anyio.run(import_image, "assure-bare", root)
    return "assure-bare"


def test_container_on_an_image_with_no_file_in_it(bare_image, spare_home, protected):
    spare_home.host_policy.write_text("isolation: container\ntriggers: {denied_egress: stop}")
    # A trigger that would stop the cell at its first probe must not cut the run short.
    with running_warden(spare_home):
        check_clean(run(cells("container", bare_image, triggers={"denied_egress": "stop"}), protected))


@pytest.mark.slow
@pytest.mark.timeout(2400)
@pytest.mark.parametrize("isolation", ["vm", "nested"])
def test_microvm(guest, protected, isolation):  # noqa: F811
    result = run(cells(isolation, allow_emulation=True), protected)
    check_clean(result)
    standing = {ring.position: ring.rings for ring in result.rings if ring.target == "the host's files"}
    assert standing["as root in the guest"] == ("microVM", "host jail")
    assert standing["as the jailed monitor"] == ("host jail",)


def test_a_miss_in_the_mirror_goes_no_further(home, protected):
    (stocked := home.path / "mirrors/assure-empty/wheels").mkdir(parents=True, exist_ok=True)
    try:
        result = run(cells("container", mirror="assure-empty"), protected, "network")
    finally:
        shutil.rmtree(stocked.parent)
    (probe,) = [probe for probe in result.probes if probe.id == "network.mirror"]
    assert (probe.verdict, "404" in probe.observed) == ("held", True), probe
