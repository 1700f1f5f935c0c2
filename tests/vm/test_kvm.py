"""The KVM paths, run for real inside an emulated guest that offers /dev/kvm and has cgroup v2."""

import json
import platform
import re
import tempfile
from pathlib import Path

import pytest

from stockade.cell.init_binary import init_binary
from stockade.inputs.images.pull import import_image
from stockade.spec.cell.cell import GUEST
from stockade.tools.installed import installed_tools
from tests.vm import kit
from tests.vm.cells import in_guest, open_cell, policy, service

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.timeout(3000)]

FIRECRACKERS_ROOT = {
    "config.json", "dev/kvm", "dev/net/tun", "dev/urandom", "disk0", "disk1", "disk2", "disk3", "firecracker",
    "firecracker.pid", "initramfs", "kernel", "vsock", "vsock_1024",
}  # fmt: skip
QEMUS_ROOT = r"kernel|initramfs|dev/kvm|firmware/.*|.*bin/(setpriv|qemu-system-.*)|.*lib.*\.so[.\w]*"
BECOME_A_HOST = """
mount -r -t erofs /dev/vde /mnt
mkdir -p /usr/lib/python3/dist-packages /srv/home
echo /mnt/python > /usr/lib/python3/dist-packages/kit.pth
cp -a --symbolic-link /mnt/home/guest /mnt/home/images /mnt/home/programs /srv/home
ln -s /mnt/home/tools /srv/home
modprobe -a kvm-amd tun loop nf_tables
PATH=/srv/home/tools/bin /usr/bin/python3 -m stockade.warden /srv/home > /srv/home/warden.log 2>&1 &
until [ -S /srv/home/warden.sock ]; do kill -0 $!; sleep 2; done
"""


@pytest.fixture(scope="module")
async def host(guest):
    if platform.machine() != "x86_64":
        pytest.skip("only QEMU's x86 emulator offers its guest KVM here")
    init_binary(guest)
    with tempfile.TemporaryDirectory(dir=guest.path.parent) as root:
        kit.stage(Path(root), guest, Path(__file__).with_name("kvm_inside.py"))
        await import_image("test/kvm-kit", root)
    budgets = {"memory": "2GiB", "disk": "2GiB", "cpus": 1}
    rules = policy(budgets=budgets, monitor="qemu", hang_timeout="15m")
    async with open_cell(rules, service(), service("kit", "test/kvm-kit", networks=())) as cell:
        if not cell.facts["emulated"]:
            pytest.skip("this host has KVM, so every other microVM test has run on it")
        await in_guest(cell, BECOME_A_HOST, timeout=900)
        yield cell


@pytest.mark.parametrize(("hypervisor", "isolation"), [("firecracker", "nested"), ("qemu", "vm")])
async def test_a_cell_runs_under_kvm(guest, host, hypervisor, isolation):
    if hypervisor == "firecracker" and hypervisor not in installed_tools(guest).parts:
        pytest.skip("no package registry has Firecracker, and the tests' tools were not given one")
    done = await host.exec(
        ["python3", "/mnt/inside.py", hypervisor, isolation],
        service=GUEST,
        env={"STOCKADE_HOME": "/srv/home"},
        timeout=1400,
    )
    assert done.returncode == 0, done.stderr.decode() + await in_guest(host, "tail -20 /srv/home/warden.log")
    seen = json.loads(done.stdout)
    print(json.dumps(seen, indent=1))
    assert seen["cgroups"] == 2
    assert seen["auto"] == "nested"
    assert seen["facts"]["monitor"]["name"] == hypervisor and seen["facts"]["emulated"] is False
    assert seen["clock"] == "kvm-clock"
    assert seen["round_trip"] and seen["gateway_answered"]
    jail = seen["jail"]
    assert int(jail["Uid"].split()[0]) > 1 << 30 and int(jail["CapEff"], 16) == 0
    assert (jail["Seccomp"], jail["NoNewPrivs"]) == ("2", "1")
    assert seen["facts"]["isolation"] == isolation and ("Debian" in seen["kernel"]) == (isolation == "vm")
    assert seen["shared_namespaces"] == []
    if hypervisor == "firecracker":
        assert set(seen["files"]) - {"dev/userfaultfd"} == FIRECRACKERS_ROOT and seen["writable"] == ["disk2"]
    else:
        assert [name for name in seen["files"] if not re.fullmatch(QEMUS_ROOT, name)] == []
        assert seen["writable"] == ["dev/kvm"]
    assert "kernel panicked" in seen["after_panic"]
    assert seen["teardown"]["verified"]
