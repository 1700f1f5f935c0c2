import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.gates.gating import change
from tests.gates.page import CHECKOUT, steps


def pytest_itemcollected(item):
    """Whichever test comes first waits for the walk-through, whose microVMs may be emulated."""
    if "walked" in item.fixturenames:
        item.add_marker(pytest.mark.timeout(2400))


def wheel_unpacked(tmp_path_factory):
    """A folder for PYTHONPATH."""
    # Only under this name does Inspect take it for an installed package, and call its tasks `stockade/...`.
    site = tmp_path_factory.mktemp("site-packages")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", site]
    subprocess.run(build, cwd=CHECKOUT, check=True, capture_output=True)
    with zipfile.ZipFile(next(site.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    return site


@pytest.fixture(scope="session")
def walked(guest, tmp_path_factory):
    """The walk-through, run from a wheel: its folder, and each step with what it printed."""
    site, folder = wheel_unpacked(tmp_path_factory), tmp_path_factory.mktemp("walk")
    where = [sys.executable, "-c", "import stockade; print(stockade.__file__)"]
    assert str(site) in subprocess.check_output(where, cwd=folder, env={"PYTHONPATH": str(site)}, text=True)
    ran = []
    for step in steps():
        ran.append((step, step.run(folder, PYTHONPATH=str(site)), len(list(guest.evidence.glob("*")))))
        assert step.ran.returncode == step.status, f"{step.command}\n{ran[-1][1]}"
    return folder, ran


@pytest.fixture
def programme(walked, tmp_path, monkeypatch):
    """The working directory is a copy of the walk-through's, before the budget was raised, and with no signer."""
    folder = shutil.copytree(walked[0], tmp_path / "programme")
    plan = folder / "newer.yaml"
    plan.write_text(plan.read_text().replace("200000", "20000"))
    max(folder.glob("logs/*puzzles*.eval")).unlink()
    monkeypatch.chdir(folder)
    change({"gates.signers": {}})
    monkeypatch.delenv("INSPECT_LOG_DIR", raising=False)
    return folder
