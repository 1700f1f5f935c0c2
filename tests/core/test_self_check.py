"""Inspect's own checks of a sandbox provider, as an ordinary user and as root."""

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

import stockade
from stockade.api.run import lone_service
from stockade.harness.guard import SampleGuard
from stockade.harness.provider import StockadeSandbox
from tests.core.cells import policy_for

pytestmark = pytest.mark.anyio

# Root may read and write a file whatever its mode, under Docker too.
BEYOND_ROOT = {
    "test_read_file_not_allowed",
    "test_write_text_file_without_permissions",
    "test_write_binary_file_without_permissions",
}


@pytest.fixture(scope="module", params=["agent", pytest.param("root", marks=pytest.mark.slow)])
def user(request):
    return request.param


@pytest.fixture(scope="module")
async def cell(isolation, user):
    spec = lone_service(user=user, working_dir="/home/agent")
    async with stockade.open_run(policy_for(isolation)) as run, run._cell(spec) as cell:
        yield cell


class Patient(StockadeSandbox):
    """Three checks give `adduser` 10 s to make their account, and under an emulated gVisor it takes longer."""

    async def exec(self, cmd, *arguments, **options):
        return await super().exec(cmd, *arguments, **options | ({"timeout": 120} if cmd[0] == "adduser" else {}))


@pytest.fixture
async def sandbox_env(request, cell, user):
    if user == "root" and request.node.originalname in BEYOND_ROOT:
        request.applymarker(pytest.mark.xfail(strict=True, reason="root ignores file modes"))
    slow = cell.facts["emulated"] and cell.facts["isolation"] == "nested"
    return (Patient if slow else StockadeSandbox)(cell, "default", SampleGuard())
