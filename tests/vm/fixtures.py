import pytest

from stockade.client.warden import ask_now
from stockade.wire.guest import BuildGuest


@pytest.fixture(scope="session")
def guest(home):
    """The test home, with the microVM's guest built."""
    ask_now(BuildGuest())
    return home
