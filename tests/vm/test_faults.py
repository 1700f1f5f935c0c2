"""A microVM that fails gives a clear error in time, leaves nothing behind, and is never replaced by less."""

import contextlib
import os
import signal
import types

import pytest

import stockade
from stockade.cell.microvm import choice
from stockade.cell.microvm.store import GuestStore
from stockade.errors import CellDiedError, HostError
from stockade.spec.cell.cell import GUEST
from stockade.spec.home import Home
from stockade.spec.policy.microvm import MicroVM
from stockade.tools.installed import installed_tools
from tests.vm.cells import hypervisor_of, open_cell, policy, processes_of, spec
from tests.wardens import lend_tools, running_warden, wait_until

pytestmark = pytest.mark.anyio

FREEZE_THE_ENGINE = (
    "echo its last line > /dev/console; cd /sys/fs/cgroup; mkdir ice; "
    "echo 1 > ice/cgroup.procs; echo 1 > ice/cgroup.freeze"
)
# Left to itself the kernel would kill the writer, and the guest would live.
EXHAUST_MEMORY = "echo 1 > /proc/sys/vm/panic_on_oom; mount -t ramfs none /mnt; cat /dev/zero > /mnt/all"


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo c > /proc/sysrq-trigger", "kernel panicked.*sysrq triggered crash"),
        pytest.param(FREEZE_THE_ENGINE, "guest hung.*its last line", marks=pytest.mark.slow),
        pytest.param(EXHAUST_MEMORY, "guest ran out of memory", marks=pytest.mark.slow),
        pytest.param("echo b > /proc/sysrq-trigger", "shut itself down", marks=pytest.mark.slow),
    ],
    ids=["panic", "hang", "memory", "reboot"],
)
async def test_a_failed_guest_is_named_and_torn_down(guest, script, cause):
    rules = policy(budgets={"memory": "64MiB"}, hang_timeout="10s" if script == FREEZE_THE_ENGINE else "2m")
    async with open_cell(rules) as cell:
        with pytest.raises(CellDiedError, match=cause):
            await cell.exec(["sh", "-c", f"{script}; sleep 600"], service=GUEST)
        with pytest.raises(CellDiedError, match=cause):
            await cell.exec(["true"])
    assert cell.summary["teardown"]["verified"] and not processes_of(cell.id)


async def test_a_killed_hypervisor_is_named_and_torn_down(guest):
    async with open_cell(policy()) as cell:
        os.kill(int(hypervisor_of(cell.id).name), signal.SIGKILL)
        with pytest.raises(CellDiedError, match=r"hypervisor \(\w+\) was killed by SIGKILL"):
            await cell.exec(["sleep", "600"])
    assert cell.summary["teardown"]["verified"] and not processes_of(cell.id)


@pytest.mark.slow
async def test_a_hypervisor_dies_with_its_warden(guest, spare_home):
    with running_warden(spare_home) as warden:
        run = await stockade.Run._open(policy())
        cell = await run._start(spec())
        assert hypervisor_of(cell.id)
        warden.kill()
        wait_until(lambda: not processes_of(cell.id), what="the hypervisor's end")
        for held in (cell, run):
            with contextlib.suppress(stockade.StockadeError):
                await held._close()
    with running_warden(spare_home):
        wait_until(lambda: not list(spare_home.cells.iterdir()), what="the sweep")


async def test_a_boot_that_runs_out_of_time_is_torn_down(guest):
    before = set(guest.cells.iterdir())
    with pytest.raises(CellDiedError, match=r"did not boot within 0\.05 s"):
        async with open_cell(policy(boot_timeout="50ms")):
            pass
    assert set(guest.cells.iterdir()) <= before


async def test_a_missing_kernel_says_how_to_add_it(guest):
    with pytest.raises(HostError, match="stockade guest add-kernel old FILE"):
        async with open_cell(policy(kernel="old")):
            pass


async def choose(home, *, allow_emulation=False, **settings):
    return await choice.choose_hypervisor(GuestStore(home), None, MicroVM(**settings), allow_emulation=allow_emulation)


async def test_without_kvm_only_consent_gives_emulation(guest, monkeypatch, tmp_path):
    monkeypatch.setattr(choice, "KVM_DEVICE", tmp_path / "kvm")
    assert not (await choose(guest, allow_emulation=True)).kvm
    with pytest.raises(HostError, match=r"(?s)needs KVM.*has no .*kvm.*allow_emulation"):
        await choose(guest)
    isolation, (notice,) = await choice.auto_isolation(GuestStore(guest), None, MicroVM())
    assert isolation == "gvisor" and "has no" in notice
    with pytest.raises(HostError, match="needs KVM"):
        await choice.auto_isolation(GuestStore(guest), None, MicroVM(monitor="qemu"))


async def test_a_failed_probe_is_tried_again_and_a_success_is_kept(guest, spare_home, monkeypatch, tmp_path):
    answers, now = ["too slow", "too slow", None], [0]

    async def boot(*_):
        return answers.pop(0)

    monkeypatch.setattr(choice, "KVM_DEVICE", tmp_path)
    monkeypatch.setattr(choice, "boot_failure", boot)
    monkeypatch.setattr(choice, "time", types.SimpleNamespace(time=lambda: now[0]))
    store, seen = GuestStore(spare_home), []
    (store.path / "probe-qemu.json").unlink(missing_ok=True)
    for now[0] in (0, 599, 601, 4000, 4300, 10**9):
        await choice.kvm_failure(store, contextlib.nullcontext, choice.installed("qemu", installed_tools(guest)))
        seen.append(len(answers))
    assert seen == [2, 2, 1, 1, 0, 0]


async def test_a_missing_guest_or_hypervisor_says_what_to_install(guest, tmp_path):
    lend_tools(Home(tmp_path))
    with pytest.raises(HostError, match=r"(?s)has not been built.*stockade setup"):
        await choose(Home(tmp_path))
    if "firecracker" not in installed_tools(guest).parts:
        with pytest.raises(HostError, match="stockade setup --firecracker PATH"):
            await choose(guest, allow_emulation=True, monitor="firecracker")
