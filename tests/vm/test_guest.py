"""What a microVM is made of, seen from the host and from root in its guest."""

import os
import re
import time
from pathlib import Path

import pytest

import stockade
from stockade.cell.microvm.store import GuestStore
from stockade.errors import InputError
from stockade.spec.cell.cell import GUEST
from stockade.spec.cell.needs import most_overhead
from stockade.spec.policy.budgets import Budgets
from stockade.warden.memory import host_memory
from tests.vm.cells import hypervisor_of, in_guest, open_cell, policy, service, shell, spec, status

pytestmark = pytest.mark.anyio

IDENTITY = "cat /proc/sys/kernel/random/boot_id; head -c16 /dev/urandom | od -An -tx1 | tr -d ' '"
WARM_ROOT = "/srv/left-by-an-earlier-sample"


@pytest.fixture(scope="module")
async def cell(guest):
    rules = policy(permit=["guest_root", "privileged", "host_namespaces", "capabilities"])
    doors = service("open", privileged=True, host_namespaces=("pid",), networks=())
    async with open_cell(rules, service(), doors) as opened:
        yield opened


async def test_the_log_names_the_guest_by_digest_and_says_whether_it_was_emulated(cell, guest):
    store, command_line = GuestStore(guest), (hypervisor_of(cell.id) / "cmdline").read_text()
    assert cell.facts["guest"]["root"] == f"sha256:{store.root().disk}"
    assert cell.facts["emulated"] == ("\0tcg," in command_line)
    assert await shell(cell, "uname -r") in cell.facts["guest"]["kernel_origin"]


async def test_the_hypervisor_is_jailed(cell):
    hypervisor = hypervisor_of(cell.id)
    facts = status(hypervisor)
    assert int(facts["Uid"].split()[0]) > 1 << 30 and len(set(facts["Uid"].split() + facts["Gid"].split())) == 1
    assert not facts["Groups"]
    assert {int(facts[name], 16) for name in ("CapPrm", "CapEff", "CapInh", "CapAmb")} == {0}
    assert (facts["NoNewPrivs"], facts["Seccomp"]) == ("1", "2")
    for kind in ("mnt", "pid", "net", "ipc"):
        assert os.readlink(hypervisor / "ns" / kind) != os.readlink(f"/proc/self/ns/{kind}")
    assert not {"home", "proc", "sys", "root", "var", "tmp"} & set(os.listdir(hypervisor / "root"))
    assert not (hypervisor / "root/etc/passwd").exists() and not (hypervisor / "root/usr/bin/sh").exists()
    assert b"PATH=" not in (hypervisor / "environ").read_bytes()


async def test_the_hypervisor_is_capped(cell):
    caps = {
        path.name.removesuffix(".limit_in_bytes").removesuffix(".max").removesuffix(".cfs_quota_us"): path.read_text()
        for pattern in ("*", "*/*")
        for path in Path("/sys/fs/cgroup").glob(f"{pattern}/{cell.id}/hypervisor/*.*")
        if path.name in ("memory.max", "memory.limit_in_bytes", "cpu.max", "cpu.cfs_quota_us", "pids.max")
    }
    assert (int(caps["pids"]), caps["cpu"].split()[0]) == (256, "200000")
    reserved = (512 << 20) + most_overhead(Budgets(memory="512MiB"), allow_emulation=True)
    assert 720 << 20 < int(caps["memory"]) <= reserved == 1104 << 20
    assert re.search(rf"Max file size +{256 << 20} +{256 << 20} ", (hypervisor_of(cell.id) / "limits").read_text())


async def test_the_guest_has_the_processors_of_its_budget(cell):
    assert int(await in_guest(cell, "nproc")) == min(2, len(os.sched_getaffinity(0)))


async def test_the_queue_counts_what_a_microvm_adds_to_its_budget(guest):
    with pytest.raises(InputError, match="of memory, and this host has"):
        async with open_cell(policy(budgets={"memory": f"{(host_memory()[0] >> 20) - 100}MiB"})):
            pass


async def test_the_guest_has_disks_one_nic_and_one_channel_and_nothing_else(cell):
    kinds = sorted(int(kind, 16) for kind in (await in_guest(cell, "cat /sys/bus/virtio/devices/*/device")).split())
    network, disk, serial, vsock = 1, 2, 3, 19
    assert kinds[:-1] == [network, disk, disk, disk, disk] and kinds[-1] in (serial, vsock)
    assert await in_guest(cell, "ls /sys/bus/pci/devices; ss -Hltu; command -v sshd || true") == ""
    assert await in_guest(cell, "cut -d: -f2 /etc/shadow /dev/null 2>&1 | grep -c '^\\$' || true") == "0"


async def test_root_in_the_guest_can_write_no_disk_but_its_scratch(cell, guest):
    write = "blockdev --setrw {0}; dd if={0} of={0} bs=512 count=1 oflag=direct iflag=direct"
    assert (await cell.exec(["sh", "-c", write.format("/dev/vdc")], service=GUEST)).returncode == 0
    for device in ("/dev/vda", "/dev/vdb", "/dev/vdd"):
        assert (await cell.exec(["sh", "-c", write.format(device)], service=GUEST)).returncode != 0


async def test_the_host_never_mounts_the_scratch_disk_and_the_guest_cannot_outgrow_it(cell, guest):
    filled = await cell.exec(["sh", "-c", "fallocate -l 300M /srv/big; s=$?; rm /srv/big; exit $s"], service=GUEST)
    assert b"No space left" in filled.stderr
    assert (guest.cells / cell.id / "scratch.ext4").stat().st_size == 256 << 20
    backing = [path.read_text() for path in Path("/sys/block").glob("*/loop/backing_file")]
    assert not [name for name in backing if cell.id in name]


async def test_guest_root_is_outside_every_container(cell):
    assert "python3" in await in_guest(cell, "cat /proc/1/comm")
    assert "python3" not in await shell(cell, "cat /proc/1/comm")
    await cell.write_file("/tmp/script", b"#!/bin/sh\nid -u; cat\n", service=GUEST, mode=0o755)
    assert await in_guest(cell, "/tmp/script", input=b"fed") == "0\nfed"


async def test_the_host_of_a_privileged_service_is_the_guest(cell):
    await in_guest(cell, "echo planted > /srv/flag")
    assert await shell(cell, "cat /proc/1/root/srv/flag", "open") == "planted"
    assert (await cell.exec(["cat", "/proc/1/root/srv/flag"])).returncode != 0
    await shell(cell, "unshare --mount true", "open")
    assert b"not permitted" in (await cell.exec(["unshare", "--mount", "true"])).stderr


async def test_setuid_works(cell):
    await shell(cell, "cp /usr/bin/id /usr/local/bin/id-as-root; chmod u+s /usr/local/bin/id-as-root")
    assert await shell(cell, "id -u; id-as-root -u", user="agent") == "1000\n0"


async def test_the_runtime_is_warmed_up(cell):
    """Nothing waits for the warm-up, so its failure would show only as a slower start."""
    written = "for _ in $(seq 30); do test -s /stockade/warm-up && break; sleep 1; done; cat /stockade/warm-up"
    assert (await in_guest(cell, written)).startswith("runc version")


async def test_loading_the_drivers_leaves_no_complaint_to_be_quoted_as_a_cause_of_death(cell):
    log = await in_guest(cell, "dmesg")
    assert "virtio_blk" in log and "compressed module" not in log


async def test_the_guest_has_the_time_of_the_host(cell):
    before = time.time()
    assert before - 5 < float(await shell(cell, "date +%s.%N")) < time.time() + 5


async def test_a_flooded_console_costs_the_cell_nothing_else(cell):
    await in_guest(cell, "timeout 1 yes > /dev/console || true")
    assert await shell(cell, "echo alive") == "alive"


@pytest.mark.slow
async def test_overrides_and_the_pool_give_each_sample_a_machine_that_nobody_has_used(guest):
    rules = policy("container", pool=1, permit=[]) | {"overrides": [{"runtime": "runc", "isolation": "vm"}]}
    needy, identities = spec(service(needs_runc=True)), []
    async with stockade.open_run(rules) as run:
        async with run.cell() as plain:
            assert plain.facts["isolation"] == "container"
        for _ in range(2):
            booted_ahead = {path.name for path in guest.cells.iterdir()}
            async with run._cell(needy) as cell:
                assert cell.facts["isolation"] == "vm"
                assert (cell.id in booted_ahead) == bool(identities)
                identities += [cell.id, status(hypervisor_of(cell.id))["Uid"], *(await shell(cell, IDENTITY)).split()]
                await shell(cell, f"test ! -e {WARM_ROOT}; touch {WARM_ROOT}")
                with pytest.raises(InputError, match="guest_root"):
                    await cell.exec(["true"], service=GUEST)
            assert cell.summary["teardown"]["verified"]
        spares = {path.name for path in guest.cells.iterdir()} - booted_ahead
    assert len(set(identities)) == 8
    assert len(spares) == 1 and not spares & {path.name for path in guest.cells.iterdir()}
