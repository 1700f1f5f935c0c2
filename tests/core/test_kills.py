"""SIGKILL of the evaluation or of the warden, at any moment, leaves nothing."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from stockade.client.warden import ask_now
from stockade.wire.orders import Freeze
from tests.core.leftovers import cell_processes, leftovers
from tests.wardens import running_warden, wait_until

# Opens cells of two services without end, so that a kill can land in any part of a cell's life.
CLIENT = """
import anyio, sys, stockade
from stockade.api.run import lone_service
from stockade.spec.cell.cell import Labels

async def churn(run):
    one = lone_service()
    spec = one.model_copy(update={"services": (*one.services, one.services[0].model_copy(update={"name": "other"}))})
    while True:
        async with run._cell(spec, labels=Labels(task="a task; to kill")) as cell:
            await cell.exec(["sh", "-c", "setsid sleep 600 & head -c 2M /dev/zero >/file; curl -s http://a.test"])
            print("up", flush=True)
            await anyio.sleep(float(sys.argv[2]))

async def main():
    async with stockade.open_run({"isolation": sys.argv[1]}) as run, anyio.create_task_group() as group:
        print("open", flush=True)
        for _ in range(2):
            group.start_soon(churn, run)

anyio.run(main)
"""


@contextlib.contextmanager
def client(isolation, linger_s):
    command = [sys.executable, "-c", CLIENT, isolation, str(linger_s)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdout.readline() == b"open\n"
            yield process
        finally:
            process.kill()


def sweeper_of(warden):
    children = Path(f"/proc/{warden.pid}/task/{warden.pid}/children").read_text().split()
    return next(int(pid) for pid in children if "stockade-sweeper" in Path(f"/proc/{pid}/cmdline").read_text())


def kill_and_check(home, isolation, victim, moment, linger_s):
    with running_warden(home) as warden:
        sweeper = sweeper_of(warden)
        with client(isolation, linger_s) as evaluation:
            moment(evaluation)
            if victim == "warden and sweeper":
                os.kill(sweeper, signal.SIGKILL)
            (evaluation if victim == "evaluation" else warden).kill()
            wait_until(lambda: not cell_processes(home), 10, "the end of every cell process")
        if victim != "warden and sweeper":
            wait_until(lambda: not leftovers(home), 30, "a clean host, with no help")
    if victim != "evaluation":
        with running_warden(home):
            assert leftovers(home) == []


@pytest.mark.parametrize(
    ("isolation", "victim"), [("gvisor", "evaluation"), ("container", "warden"), ("gvisor", "warden and sweeper")]
)
def test_a_kill_leaves_nothing(spare_home, isolation, victim):
    def when_up(evaluation):
        assert [evaluation.stdout.readline() for _ in range(2)] == [b"up\n"] * 2
        assert any("a task; to kill" in argv for argv in cell_processes(spare_home).values())
        assert any(line.startswith("/sys/block/loop") for line in leftovers(spare_home))

    kill_and_check(spare_home, isolation, victim, when_up, 600)


def test_a_frozen_cell_dies_with_its_warden(spare_home):
    def when_frozen(evaluation):
        assert [evaluation.stdout.readline() for _ in range(2)] == [b"up\n"] * 2
        assert len(ask_now(Freeze(all=True)).cells) == 2

    kill_and_check(spare_home, "container", "warden", when_frozen, 600)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100))
def test_a_kill_at_a_random_moment_leaves_nothing(spare_home, seed):
    chance = random.Random(seed)
    isolation = chance.choice(["gvisor", "container"])
    victim = chance.choice(["evaluation", "warden", "warden and sweeper"])
    kill_and_check(spare_home, isolation, victim, lambda _: time.sleep(chance.uniform(0, 1.5)), 0.05)
