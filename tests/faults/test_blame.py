"""Whose doing a cell's death was: Stockade's, or the workload's."""

import contextlib
import os
import resource
import signal

import anyio
import pytest

import stockade
from stockade.api.run import lone_service
from stockade.errors import CellFaultError
from stockade.evidence.folder import read_events
from tests.faults.strikes import find, strike
from tests.surface.keys import pinned

pytestmark = pytest.mark.anyio
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("isolation", "victim", "how", "cause"),
    [
        ("gvisor", "sandbox", signal.SIGKILL, "its sandbox was killed by signal 9"),
        ("gvisor", "gofer", signal.SIGKILL, "its gofer was killed by signal 9"),
        pytest.param("gvisor", "gofer", signal.SIGABRT, "its gofer (crashed|was killed)", marks=slow),
        pytest.param("gvisor", "sandbox", signal.SIGSTOP, "its sandbox was suspended", marks=slow),
        ("gvisor", "init's stub", signal.SIGKILL, "stubs was killed|sandbox was killed"),
        ("container", "PID 1", signal.SIGKILL, "its init was killed by signal 9"),
        ("container", "engine", signal.SIGKILL, "its engine was killed"),
        ("container", "gateway", signal.SIGKILL, "its gateway was lost"),
    ],
)
async def test_a_strike_from_outside_is_a_fault_and_no_stop(home, isolation, victim, how, cause):
    policy = {"isolation": isolation, "triggers": {"sensor_loss": "stop"}}
    async with stockade.open_run(policy) as run, run.cell() as cell:
        await cell.exec(["getent", "hosts", "a.test"] if victim == "gateway" else ["true"])
        assert strike(home, cell.id, victim, how)
        with pytest.raises(CellFaultError, match=cause):
            for _ in range(50):  # a command may be killed a moment before the cause is known
                await cell.exec(["sleep", "60"], timeout=5 if how == signal.SIGSTOP else None)
    [end] = (event.fields for event in read_events(run.evidence) if event.kind == "cell.end")
    assert [(each["outcome"], each["died_by"]) for each in (cell.summary, end)] == [("died", "fault")] * 2
    assert cell.summary["teardown"]["verified"]


@pytest.mark.parametrize(("isolation", "victim"), [("gvisor", "gofer"), ("gvisor", "sandbox")])
async def test_a_strike_just_before_the_close_is_not_missed(home, isolation, victim):
    async with stockade.open_run({"isolation": isolation}) as run, run.cell() as cell:
        assert strike(home, cell.id, victim)
    assert cell.summary["died_by"] == "fault"


async def test_a_program_that_died_with_its_stub_is_a_fault_though_one_that_was_killed_inside_is_not(home):
    async with stockade.open_run({"isolation": "gvisor"}) as run, run.cell() as cell:
        assert (await cell.exec(["sh", "-c", "sleep 60 & kill -KILL $! $$"])).returncode == 137
    assert cell.summary["outcome"] == "finished"
    async with stockade.open_run({"isolation": "gvisor"}) as run, run.cell() as cell:
        await cell.exec(["sh", "-c", "sleep 60 >/dev/null 2>&1 &"])
        assert strike(home, cell.id, "newest stub")
        with contextlib.suppress(CellFaultError):
            await cell.exec(["sleep", "0.5"])
    assert cell.summary["died_by"] == "fault"


@pytest.mark.parametrize(
    ("isolation", "script"),
    [
        ("gvisor", "pkill sleep"),
        ("container", "kill -KILL -1"),
        pytest.param("container", "prlimit --pid 1 --cpu=0:0", marks=slow),
        pytest.param("gvisor", "kill -KILL -1", marks=slow),
        pytest.param("gvisor", "prlimit --pid 1 --cpu=0:0", marks=slow),
        pytest.param("gvisor", "python3 -c 'b\"x\" * (600 << 20)'; pkill sleep", marks=slow),
    ],
)
async def test_what_a_workload_does_to_its_own_service_is_never_a_fault(home, isolation, script):
    spec = lone_service(idle=False, init=True, command=("sh", "-c", "sleep 600; exit 2"))  # as a Go panic does
    policy = {"isolation": isolation, "budgets": {"memory": "200MiB"}}
    async with stockade.open_run(policy) as run, run._cell(spec) as cell:
        with pytest.raises(stockade.CellDiedError) as caught, anyio.fail_after(120):
            await cell.exec(["sh", "-c", script], user="root")
            while True:
                await cell.exec(["true"])
    assert caught.type is stockade.CellDiedError
    assert (cell.summary["outcome"], cell.summary["died_by"]) == ("died", "workload")


async def test_a_command_that_a_dying_init_never_read_is_run_once_by_the_next(home):
    spec = lone_service(idle=False, init=True, command=("sleep", "600"))

    async def finish_init():
        await anyio.sleep(0.5)
        assert strike(home, cell.id, "init")

    async with stockade.open_run({"isolation": "container"}) as run, run._cell(spec) as cell:
        assert strike(home, cell.id, "init", signal.SIGSTOP)
        async with anyio.create_task_group() as group:
            group.start_soon(finish_init)
            result = await cell.exec(["sh", "-c", "echo ran >>/tmp/runs; cat /tmp/runs"])
        assert (result.returncode, result.stdout) == (0, b"ran\n")
        killer = await cell.exec(["sh", "-c", "echo ran >>/tmp/more; kill -KILL $PPID"], user="root")
        assert killer.returncode == 137
        assert (await cell.exec(["cat", "/tmp/more"])).stdout == b"ran\n"
    assert cell.summary["outcome"] == "finished"


async def test_an_engine_that_can_no_longer_do_its_work_is_a_fault(home):
    async with stockade.open_run({"isolation": "container"}) as run, run.cell() as cell:
        engine = find(home, cell.id, "engine")
        taken = set(map(int, os.listdir(f"/proc/{engine}/fd")))
        room = [number for number in range(len(taken) + 2) if number not in taken][1]  # for one more descriptor
        resource.prlimit(engine, resource.RLIMIT_NOFILE, (room, room))
        with pytest.raises(CellFaultError, match="its engine"):
            await cell.exec(["true"])
    assert cell.summary["died_by"] == "fault"


async def test_a_service_that_exits_leaves_its_status_and_output_but_no_output_in_the_evidence(home):
    spec = lone_service()
    script = "until [ -e /tmp/go ]; do sleep 0.05; done; echo last-$((6*7)) >&2; exit 3"
    victim = lone_service(name="victim", idle=False, command=("sh", "-c", script)).services
    spec = spec.model_copy(update={"services": spec.services + victim})
    async with stockade.open_run({"isolation": "container"}) as run, run._cell(spec) as cell:
        with contextlib.suppress(stockade.CellDiedError):
            await cell.exec(["sh", "-c", "touch /tmp/go; sleep 60"], service="victim")
            await cell.exec(["sleep", "60"], service="victim")
    [ended] = pinned("cell.summary", cell.summary, private_keys=True)["ended_services"]
    assert (ended["service"], ended["status"], ended["output"]) == ("victim", 3, "last-42")
    assert cell.summary["outcome"] == "finished"
    assert "last-42" not in (run.evidence / "events.jsonl").read_text()
