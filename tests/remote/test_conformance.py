"""The suite that every isolation passes, over SSH. By default it takes only the tests marked `every_isolation`."""

import pytest

from tests.core.test_conformance import *  # noqa: F403
from tests.remote.conftest import as_client_of


@pytest.fixture(scope="module", params=["gvisor", pytest.param("container", marks=pytest.mark.slow)])
def isolation(request, served, tmp_path_factory):
    with as_client_of(served, tmp_path_factory.mktemp("state")):
        yield request.param
