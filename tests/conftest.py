import hashlib
import os
import shutil
from pathlib import Path

import anyio
import pytest
from hypothesis import settings

from stockade.inputs.images.default import ensure_default_image
from stockade.spec.home import Home
from tests.vm.fixtures import guest  # noqa: F401
from tests.wardens import TOOLS_HOME, running_warden, spare_of

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("quick")

# One home for each checkout and worker, kept between runs because its images take a while to make.
_OWNER = __file__ + os.environ.get("PYTEST_XDIST_WORKER", "")
HOME = Home(Path("/var/tmp/stockade-tests-" + hashlib.sha256(_OWNER.encode()).hexdigest()[:8]))
os.environ["STOCKADE_HOME"] = str(HOME.path)
os.environ.pop("STOCKADE_POLICY", None)
os.environ.pop("STOCKADE_HOST", None)
os.environ["XDG_STATE_HOME"] = f"{HOME.path}-state"
os.environ["PATH"] += f":{TOOLS_HOME.tools_bin}"  # for the tests' own networks and archives


def pytest_addoption(parser):
    parser.addoption("--served", action="store_true", help="on an emulated host: use the warden that serves it")


def pytest_itemcollected(item):
    """A folder's tests share costly fixtures, so one worker takes them all. Those that boot a guest share that too."""
    folder = item.path.parent.name
    item.add_marker(pytest.mark.xdist_group("core" if folder == "vm" else folder))


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def warden(pytestconfig):
    """The home of a warden that serves the whole session. STOCKADE_HOME names it."""
    if pytestconfig.getoption("served"):
        del os.environ["STOCKADE_HOME"]
        yield Home.from_environment()
        return
    if os.geteuid() != 0:
        pytest.skip("cells need root")
    shutil.rmtree(HOME.evidence, ignore_errors=True)
    with running_warden(HOME):
        yield HOME


@pytest.fixture(scope="session")
def home(warden):
    """The same, with the default image stocked."""
    anyio.run(ensure_default_image)
    return warden


@pytest.fixture
def spare_home(home, monkeypatch):
    """A home with the same images and no warden, for a test that kills one or starts it in its own way."""
    with spare_of(home) as spare:
        monkeypatch.setenv("STOCKADE_HOME", str(spare.path))
        yield spare
