"""The KVM paths, run for real inside an emulated guest that offers /dev/kvm and has cgroup v2."""

import json
import os
import platform
import re
import tempfile
from pathlib import Path

import pytest

from stockade.cell.init_binary import init_binary
from stockade.client.warden import ask
from stockade.images.store import Record, Store
from stockade.inputs.images.pull import import_image
from stockade.spec.cell.cell import DEFAULT_IMAGE, GUEST, MAX_SERVICES
from stockade.spec.home import Home
from stockade.tools.installed import installed_tools
from stockade.wire.images import RemoveImage
from tests.images.samples import LOWER, SHOW, SHOWN, UPPER, oci_layout, small_layer
from tests.vm import kit
from tests.vm.cells import in_guest, open_cell, policy, service

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.timeout(3000)]

FIRECRACKERS_ROOT = {
    "config.json", "dev/kvm", "dev/net/tun", "dev/urandom", "disk0", "disk1", "disk2", "disk3", "firecracker",
    "firecracker.pid", "initramfs", "kernel", "vsock", "vsock_1024",
}  # fmt: skip
QEMUS_ROOT = r"kernel|initramfs|dev/kvm|firmware/.*|.*bin/(setpriv|qemu-system-.*)|.*lib.*\.so[.\w]*"
OWN_LAYERS = 97  # of each image's 100
BECOME_A_HOST = """
mount -r -t erofs /dev/vde /mnt
mkdir -p /usr/lib/python3/dist-packages /srv/home
echo /mnt/python > /usr/lib/python3/dist-packages/kit.pth
cp -a --symbolic-link /mnt/home/guest /mnt/home/images /mnt/home/programs /srv/home
# Layers are packed within one file system, as a real home is.
find /mnt/home/images/disks -type f -size -1024k -exec cp --remove-destination -t /srv/home/images/disks {} +
ln -s /mnt/home/tools /srv/home
modprobe -a kvm-amd tun loop nf_tables
PATH=/srv/home/tools/bin /usr/bin/python3 -m stockade.warden /srv/home > /srv/home/warden.log 2>&1 &
until [ -S /srv/home/warden.sock ]; do kill -0 $!; sleep 2; done
"""


async def stage_layered_images(home, kits_home):
    """One for each service. The layers with whiteouts are the smallest, so they are sure to be packed."""
    store, kits_store, tree = Store(home), Store(kits_home), installed_tools(home).tree
    with tempfile.TemporaryDirectory() as folder:
        await import_image("test/kvm-whiteouts", oci_layout(Path(folder), [LOWER, UPPER], {}))
    base, (lower, upper) = store.resolve(DEFAULT_IMAGE).record, store.resolve("test/kvm-whiteouts").record.layers
    for layer in (lower, upper):
        os.link(store.disk(layer), kits_store.disk(layer))
    await ask(RemoveImage(reference="test/kvm-whiteouts"))
    for name in (f"service-{number}" for number in range(MAX_SERVICES)):
        files = [
            {
                f"layers/{step:02}": f"{name}/{step}\n".encode(),
                "top": b"%d\n" % step,
                "padding": b"x" * (8192 << step % 2),
            }
            for step in range(OWN_LAYERS)
        ]
        own = dict(small_layer(tree, kits_home.path, each) for each in files)
        layers = (*base.layers, lower, *own, upper)
        kits_store.add(Record(name=f"{name}:latest", layers=layers, docker_config={}, origin="a test"), own.values())


@pytest.fixture(scope="module")
async def host(guest):
    if platform.machine() != "x86_64":
        pytest.skip("only QEMU's x86 emulator offers its guest KVM here")
    init_binary(guest)
    with tempfile.TemporaryDirectory(dir=guest.path.parent) as root:
        kit.stage(Path(root), guest, Path(__file__).with_name("kvm_inside.py"))
        if "firecracker" in installed_tools(guest).parts:
            await stage_layered_images(guest, Home(Path(root, "home")))
        await import_image("test/kvm-kit", root)
    budgets = {"memory": "2GiB", "disk": "2GiB", "cpus": 1}
    rules = policy(budgets=budgets, monitor="qemu", hang_timeout="15m")
    async with open_cell(rules, service(), service("kit", "test/kvm-kit", networks=())) as cell:
        if not cell.facts["emulated"]:
            pytest.skip("this host has KVM, so every other microVM test has run on it")
        await in_guest(cell, BECOME_A_HOST, timeout=900)
        yield cell


async def seen_inside(guest, host, hypervisor, *arguments):
    if hypervisor == "firecracker" and hypervisor not in installed_tools(guest).parts:
        pytest.skip("no package registry has Firecracker, and the tests' tools were not given one")
    done = await host.exec(
        ["python3", "/mnt/inside.py", hypervisor, *arguments],
        service=GUEST,
        env={"STOCKADE_HOME": "/srv/home"},
        timeout=1400,
    )
    assert done.returncode == 0, done.stderr.decode() + await in_guest(host, "tail -20 /srv/home/warden.log")
    seen = json.loads(done.stdout)
    print(json.dumps(seen, indent=1))
    return seen


@pytest.mark.parametrize(("hypervisor", "isolation"), [("firecracker", "nested"), ("qemu", "vm")])
async def test_a_cell_runs_under_kvm(guest, host, hypervisor, isolation):
    seen = await seen_inside(guest, host, hypervisor, isolation)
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


@pytest.mark.parametrize(("isolation", "services"), [("nested", 1), ("vm", MAX_SERVICES)])
async def test_firecracker_runs_more_layers_than_it_has_disks(guest, host, isolation, services):
    script = f"{SHOW.format('/data')}; cat /layers/* /top /data/text"
    seen = await seen_inside(guest, host, "firecracker", isolation, str(services), script)
    assert (seen["facts"]["monitor"]["name"], seen["facts"]["isolation"]) == ("firecracker", isolation)
    assert {name for name in seen["files"] if name.startswith("disk")} == {f"disk{number}" for number in range(15)}
    assert seen["writable"] == ["disk2"]
    assert seen["layers_mounted"] == 3 + services * OWN_LAYERS
    for name in (f"service-{number}" for number in range(services)):
        own = [f"{name}/{step}" for step in range(OWN_LAYERS)]
        assert seen["printed"][name].splitlines() == [SHOWN, *own, str(OWN_LAYERS - 1), "upper"]
    assert seen["teardown"]["verified"]
