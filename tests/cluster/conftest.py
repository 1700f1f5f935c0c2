import pytest

from stockade.evidence.holds import clear_hold
from tests.cluster import programs
from tests.cluster.kubernetes import running_cluster
from tests.remote.conftest import as_client_of


@pytest.fixture(scope="package")
def kubernetes(home):
    if reason := programs.why_not():
        pytest.skip(reason)
    with running_cluster(home) as running:
        yield running


@pytest.fixture
def cluster(kubernetes, tmp_path):
    """The same, as STOCKADE_HOST, for a client that has not met it. Each test must leave nothing in it."""
    with as_client_of(kubernetes, tmp_path / "state"):
        yield kubernetes
    for node in kubernetes.nodes.values():
        clear_hold(node.home)
        node.home.host_policy.unlink(missing_ok=True)
    kubernetes.wait_for("a cluster with nothing left in it", lambda: not kubernetes.leftovers())


def pytest_itemcollected(item):
    if "kubernetes" in item.fixturenames:
        item.add_marker(pytest.mark.slow)
