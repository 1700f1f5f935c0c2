import contextlib

import pytest

from stockade.evidence.holds import clear_hold
from tests.core.leftovers import leftovers
from tests.remote.sshd import MEMBER_ID, running_sshd
from tests.wardens import running_warden, spare_of, wait_until


@contextlib.contextmanager
def as_client_of(sshd, state):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in sshd.variables(state).items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="package")
def served(home):
    """Another host, whose warden has a loopback of its own."""
    with (
        spare_of(home) as spare,
        running_sshd(spare) as sshd,
        running_warden(spare, "--group-id", str(MEMBER_ID), prefix=sshd.on_host),
    ):
        yield sshd


@pytest.fixture
def far(served, tmp_path):
    """The same, as STOCKADE_HOST, for a client that has not met it."""
    with as_client_of(served, tmp_path / "state"):
        yield served
    wait_until(lambda: not leftovers(served.home), what="a host with nothing left on it")
    clear_hold(served.home)
    served.home.host_policy.unlink(missing_ok=True)


def pytest_itemcollected(item):
    if item.path.name == "test_conformance.py" and not item.get_closest_marker("every_isolation"):
        item.add_marker(pytest.mark.slow)
