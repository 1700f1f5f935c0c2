"""An evaluation that repeats itself has its next engine started ahead."""

import os

import pytest

import stockade
from stockade.api.run import lone_service
from stockade.spec.cell.cell import Labels
from tests.core.leftovers import leftovers
from tests.faults.strikes import find, strike
from tests.watch.receivers import until

pytestmark = pytest.mark.anyio


async def test_a_spare_serves_one_sample_and_a_dead_one_serves_none(home):
    def others(cell):
        return set(os.listdir(home.cells)) - {cell.id}

    async def spare_beside(cell):
        await until(lambda: [each for each in others(cell) if find(home, each, "engine")])
        [spare] = others(cell)
        return spare

    async with stockade.open_run({"isolation": "container"}) as run:
        async with run._cell(lone_service(), labels=Labels(epoch=1)) as cell:
            await cell.exec(["true"])
            assert not others(cell)
        async with run._cell(lone_service(), labels=Labels(epoch=2)) as cell:
            spare = await spare_beside(cell)
        async with run._cell(lone_service(), labels=Labels(epoch=3)) as cell:
            assert cell.id == spare
            spare = await spare_beside(cell)
            assert strike(home, spare, "engine")
            await until(lambda: not find(home, spare, "engine's namespaces"))
        async with run._cell(lone_service(), labels=Labels(epoch=4)) as cell:
            assert cell.id != spare and (await cell.exec(["true"])).returncode == 0
    assert leftovers(home) == []
