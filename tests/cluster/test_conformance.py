"""The suite that every isolation passes, on a cluster."""

import pytest

from tests.core.test_conformance import *  # noqa: F403
from tests.remote.conftest import as_client_of


@pytest.fixture(scope="module", params=["gvisor", "container"])
def isolation(request, kubernetes, tmp_path_factory):
    with as_client_of(kubernetes, tmp_path_factory.mktemp("state")):
        yield request.param
