"""The warden as a host's service: starting itself, serving other users, its ceiling, and its queue."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

import stockade
from stockade.api.run import lone_service
from stockade.client import launcher
from stockade.client.launcher import listening
from stockade.client.warden import ask, ask_now
from stockade.spec.cell.needs import reservation
from stockade.spec.policy.ceiling import under_ceiling
from stockade.spec.policy.policy import Policy
from stockade.warden.memory import Memory, host_memory
from stockade.wire.cells import ListCells
from stockade.wire.host import Ping, Sweep
from tests.core.cells import output
from tests.core.leftovers import cell_processes, leftovers
from tests.surface.keys import pinned
from tests.wardens import running_warden

GIB = 1 << 30
CONTAINER = {"isolation": "container"}

# All is imported first, since the checkout may lie where only root can read.
AS_USER = """
import anyio, os, sys, stockade, anyio._backends._asyncio
import stockade.api.run
from stockade.client.warden import ask
from stockade.wire.cells import Exec
os.setgroups([]); os.setgid(int(sys.argv[1])); os.setuid(64123)

async def main():
    if len(sys.argv) > 2:
        await ask(Exec(cell=sys.argv[2], command=["true"]))
    async with stockade.open_run({"isolation": "container"}) as run, run.cell() as cell:
        print((await cell.exec(["id", "-u"])).stdout.decode(), end="")
try:
    anyio.run(main)
except stockade.StockadeError as error:
    print(error)
"""


def as_user(group, *more):
    done = subprocess.run([sys.executable, "-c", AS_USER, str(group), *more], capture_output=True, text=True)
    return done.stdout + done.stderr


def test_it_starts_itself_with_no_secret_and_gives_way_to_newer_code(spare_home, monkeypatch):
    monkeypatch.setenv("MODEL_API_KEY", "kept-from-the-warden")
    pids = [ask_now(Ping()).pid]
    try:
        assert pids[0] != os.getpid()
        assert b"kept-from" not in Path(f"/proc/{pids[0]}/environ").read_bytes()

        async def from_other_code():
            with monkeypatch.context() as patch:
                patch.setattr(stockade, "__version__", "9.9.9")
                patch.setattr(launcher, "start_warden", lambda home: None)
                with pytest.raises(stockade.HostError):
                    await ask(Ping())
            return (await ask(Ping())).pid

        pids.append(anyio.run(from_other_code))
        assert pids[1] != pids[0]
    finally:
        os.kill(pids[-1], signal.SIGTERM)
        os.waitpid(pids[-1], 0)
    assert not listening(spare_home)


@pytest.mark.anyio
async def test_serve_admits_its_group_and_keeps_users_cells_apart(spare_home):
    assert "No warden is listening" in as_user(64123)
    with running_warden(spare_home, "--group-id", "64123"):
        assert as_user(64123) == "0\n"
        assert "You may not use the warden" in as_user(64124)
        async with stockade.open_run(CONTAINER) as run, run.cell() as cell:
            assert "You have no live cell" in as_user(64123, cell.id)


def test_gc_removes_what_has_no_owner_and_nothing_else(spare_home):
    async def with_a_live_cell():
        async with stockade.open_run(CONTAINER) as run, run.cell() as cell:
            (spare_home.cells / "0123456789ab").mkdir()
            assert list(pinned("gc", (await ask(Sweep())).as_json())["swept"]) == ["0123456789ab"]
            assert await output(cell, "echo alive") == "alive"

    with running_warden(spare_home):
        anyio.run(with_a_live_cell)
        assert leftovers(spare_home) == []


@pytest.mark.anyio
@pytest.mark.parametrize("runtime", ["container", "gvisor"])
async def test_the_defaults_cap_a_cell_whose_root_is_not_the_hosts(home, runtime):
    async with stockade.open_run({"isolation": runtime}) as run, run.cell() as cell:
        await cell.exec(["sh", "-c", "sleep 600 &"])
        inside = [
            pid for pid in cell_processes(home) if f"{cell.id}/workload" in Path(f"/proc/{pid}/cgroup").read_text()
        ]
        owners = {Path(f"/proc/{pid}/status").read_text().split("Uid:")[1].split()[0] for pid in inside}
        assert inside
        assert "0" not in owners
        assert 3.8 * GIB < int(await output(cell, "df -B1 --output=size / | tail -1")) <= 4 * GIB
        caps = {
            path.name: path.read_text().split()[0]
            for pattern in ("*", "*/*")
            for path in Path("/sys/fs/cgroup").glob(f"{pattern}/{cell.id}/workload/services/*.*")
            if path.name in ("memory.max", "memory.limit_in_bytes", "cpu.max", "cpu.cfs_quota_us", "pids.max")
        }
        assert {str(2 * GIB), "200000"} < set(caps.values())
        assert "512" in (caps["pids.max"], await output(cell, "bash -c 'ulimit -u'"))


@pytest.mark.anyio
async def test_runc_is_hardened(home):
    async with stockade.open_run(CONTAINER) as run, run.cell() as cell:
        assert await output(cell, "grep Seccomp: /proc/self/status | cut -f2") == "2"
        assert await output(cell, "stat -c %t:%T /proc/keys /proc/kallsyms | uniq") == "1:3"  # /dev/null
        assert b"Operation not permitted" in (await cell.exec(["unshare", "--user", "true"])).stderr
    assert subprocess.run(["unshare", "--user", "true"]).returncode == 0


@pytest.mark.anyio
async def test_a_killed_engine_is_reported_and_cleaned_up(home):
    async with stockade.open_run(CONTAINER) as run, run.cell(task="doomed") as cell:
        os.kill(max(pid for pid, argv in cell_processes(home).items() if "doomed" in argv), signal.SIGKILL)
        with pytest.raises(stockade.CellDiedError, match="engine was killed"):
            await cell.exec(["true"])
    assert (cell.summary["outcome"], cell.summary["teardown"]["verified"]) == ("died", True)


@pytest.mark.anyio
async def test_a_cell_waits_while_memory_is_committed(home):
    notices, most = [], int(host_memory()[0] * 0.6)
    async with stockade.open_run(CONTAINER | {"budgets": {"memory": most}}) as run, anyio.create_task_group() as group:

        async def second():
            async with run.cell(on_notice=notices.append):
                notices.append("started")

        async with run.cell():
            group.start_soon(second)
            while not notices:
                await anyio.sleep(0.01)
            assert (await ask(ListCells())).queued == 1
            assert notices == [{"notice": "queued"}]
    assert notices[-1] == "started"


@pytest.mark.anyio
async def test_the_queue_heeds_real_use_and_refuses_what_can_never_fit():
    available = [GIB]
    memory, queued = Memory(lambda: (10 * GIB, available[0])), asyncio.Event()

    async def second():
        async with memory.reserve(GIB, queued.set):
            return memory.reserved

    async with memory.reserve(GIB, pytest.fail):
        waiting = asyncio.create_task(second())
        await queued.wait()
        available[0] = 8 * GIB
        assert await waiting == 2 * GIB
    with pytest.raises(stockade.InputError, match="this host has 10 GiB"):
        async with memory.reserve(11 * GIB, pytest.fail):
            pass
    assert [reservation(lone_service(memory=m), 2 * GIB, False) for m in (None, GIB, 3 * GIB)] == [
        GIB / 4,
        GIB,
        2 * GIB,
    ]


@pytest.mark.anyio
async def test_the_hosts_ceiling_binds_a_run(spare_home):
    spare_home.host_policy.write_text("budgets: {disk: 100MiB}\n")
    with running_warden(spare_home):
        with pytest.raises(stockade.InputError, match="no isolation weaker than `gvisor`"):
            async with stockade.open_run(CONTAINER):
                pass
        async with stockade.open_run({"isolation": "gvisor", "budgets": {"disk": "1GiB"}}) as run, run.cell() as cell:
            assert "lowers `budgets.disk`" in run.notices[0]
            assert int(await output(cell, "df -B1 --output=size / | tail -1")) <= 100 << 20
        spare_home.host_policy.chmod(0o666)
        with pytest.raises(stockade.HostError, match="can be written by others"):
            async with stockade.open_run():
                pass


@pytest.mark.parametrize(
    "asked",
    [
        {"allow_emulation": True},
        {"microvm": {"permit": ["privileged"]}},
        {"overrides": [{"task": "x", "isolation": "container"}]},
        {"egress": {"allow": ["files.example.test:443"]}},
        {"mirror": {"name": "m", "install_scripts": True}},
    ],
    ids=json.dumps,
)
def test_a_permission_needs_the_hosts_too(asked):
    policy = Policy.model_validate(asked)
    under_ceiling(policy, Policy.model_validate(asked | {"isolation": "container", "overrides": []}))
    with pytest.raises(stockade.InputError):
        under_ceiling(policy, Policy())


def test_the_host_fixes_the_machine_where_it_states_one():
    host = Policy.model_validate({"microvm": {"monitor": "firecracker", "pool": 1}, "mirror": "ours"})
    held, _ = under_ceiling(Policy.model_validate({"microvm": {"pool": 64}, "mirror": "ours"}), host)
    assert (held.microvm.monitor, held.microvm.pool) == ("firecracker", 1)
    for asked in ({"microvm": {"monitor": "qemu"}}, {"mirror": "theirs"}):
        with pytest.raises(stockade.InputError, match="does not allow"):
            under_ceiling(Policy.model_validate(asked), host)
    with pytest.raises(stockade.InputError, match="cannot hold `overrides`"):
        under_ceiling(Policy(), Policy.model_validate({"overrides": [{"task": "x", "isolation": "nested"}]}))


def test_a_home_that_others_can_write_is_refused(spare_home):
    spare_home.path.chmod(0o777)
    with pytest.raises(stockade.HostError, match="can be written by others"):
        ask_now(Ping())
