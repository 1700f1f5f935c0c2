"""The pool's bookkeeping, with items that are quick to make. test_guest.py runs it with real microVMs."""

import asyncio
import contextlib
import random

import pytest

from stockade.cell.microvm.pool import Pool


class Factory:
    def __init__(self):
        self.made, self.live, self.dead, self.failures = [], set(), set(), 0

    @contextlib.asynccontextmanager
    async def make(self, key):
        item = (key, len(self.made))
        self.made.append(item)
        self.live.add(item)
        try:
            for _ in range(3):
                await asyncio.sleep(0)
            if self.failures:
                self.failures -= 1
                raise RuntimeError("no boot")
            yield item
        finally:
            self.live.remove(item)

    def pool(self, size):
        return Pool(size, self.make, lambda item: item not in self.dead)


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


def test_a_spare_is_handed_out_once_and_destroyed():
    async def scenario():
        factory = Factory()
        pool = factory.pool(1)
        pool.refill("a")
        await settle()
        assert [spare.made.done() for spare in pool._spares] == [True]
        async with pool.take("a") as first, pool.take("a") as second:
            assert (first, second) == (("a", 0), ("a", 1))
        assert not factory.live

    asyncio.run(scenario())


def test_a_spare_of_another_shape_is_never_used_and_gives_way():
    async def scenario():
        factory = Factory()
        pool = factory.pool(2)
        pool.refill("a")
        await settle()
        async with pool.take("b") as item:
            assert item == ("b", 2)
        pool.refill("b")
        await settle()
        assert factory.live == {("a", 1), ("b", 3)}
        await pool.close()
        assert not factory.live

    asyncio.run(scenario())


def test_the_whole_pool_follows_a_lasting_change_of_shape():
    async def scenario():
        factory = Factory()
        pool = factory.pool(4)
        for key in "aabbbb":
            async with pool.take(key):
                pool.refill(key)
            await settle()
        assert [key for key, _ in factory.live] == ["b"] * 4
        await pool.close()

    asyncio.run(scenario())


@pytest.mark.parametrize("fault", ["died", "never booted"])
def test_a_broken_spare_is_passed_over(fault):
    async def scenario():
        factory = Factory()
        pool = factory.pool(1)
        factory.failures, factory.dead = (0, {("a", 0)}) if fault == "died" else (1, set())
        pool.refill("a")
        await settle()
        async with pool.take("a") as item:
            assert item == ("a", 1)
        await pool.close()
        assert not factory.live

    asyncio.run(scenario())


@pytest.mark.parametrize("seed", range(40))
def test_nothing_is_shared_or_left_however_takers_are_cancelled(seed):
    async def scenario():
        chance, factory, used = random.Random(seed), Factory(), []
        pool = factory.pool(chance.randint(0, 3))

        async def use(key):
            async with pool.take(key) as item:
                assert item[0] == key and item in factory.live
                used.append(item)
                pool.refill(key)
                await asyncio.sleep(0)

        tasks = []
        for _ in range(60):
            tasks.append(asyncio.create_task(use(chance.choice("aab"))))
            for _ in range(chance.randint(0, 4)):
                await asyncio.sleep(0)
            if chance.random() < 0.3 and (victim := chance.choice(tasks[-3:])).cancelling() == 0:
                victim.cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
        assert not [result for result in results if isinstance(result, Exception)]
        await pool.close()
        assert used and len(used) == len(set(used))
        assert not factory.live

    asyncio.run(scenario())
