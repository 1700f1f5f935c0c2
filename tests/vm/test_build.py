"""`stockade guest`: building, checking, and other kernels."""

import subprocess
import sys

import anyio
import pytest

from stockade.cell.microvm.store import GuestStore
from stockade.spec.cell.cell import DEFAULT_IMAGE
from stockade.tools.installed import installed_tools
from tests.surface.keys import pinned
from tests.vm.cells import open_cell, policy, service, shell
from tests.wardens import running_warden


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "stockade", "guest", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a Linux kernel"),
        (b"kernel: linux\n", "not a Linux kernel"),
        (b"\x1f\x8b cut short", "cannot be decompressed"),
        (b"!<arch>\n cut short", "cannot be unpacked"),
    ],
)
def test_what_is_not_a_kernel_is_refused_by_name(guest, tmp_path, content, cause):
    (tmp_path / "vmlinuz").write_bytes(content)
    done = command("add-kernel", "wrong", tmp_path / "vmlinuz")
    assert done.returncode == 2 and f"{tmp_path}/vmlinuz: " in done.stderr and cause in done.stderr
    assert "wrong" not in GuestStore(guest).kernels()


def test_a_changed_file_is_found_by_its_digest(guest, spare_home):
    store = GuestStore(spare_home)
    busybox = store.blob(store.root().busybox)
    content = busybox.read_bytes()
    busybox.unlink()  # it is a link to the shared home's
    busybox.write_bytes(content + b"\0")
    with running_warden(spare_home):
        done = command("status", "--json")
    assert (
        done.returncode == 1
        and "does not match its digest" in pinned("guest status", done.stdout)["problem"]["message"]
    )


@pytest.fixture
def split_kernel(guest, tmp_path):
    """The stock kernel as two packages, the way that Ubuntu and Debian's 7.x kernels come."""
    for package in installed_tools(guest).tree.kernel_packages.iterdir():
        subprocess.run(["dpkg-deb", "--extract", package, tmp_path / "modules"], check=True)
    (tmp_path / "image").mkdir()
    (tmp_path / "modules/boot").rename(tmp_path / "image/boot")
    (tmp_path / "modules/usr/lib").rename(tmp_path / "modules/lib")
    for name in ("image", "modules"):
        (tmp_path / name / "DEBIAN").mkdir()
        control = f"Package: linux-{name}\nVersion: 1\nArchitecture: all\nMaintainer: tests\nDescription: a part\n"
        (tmp_path / name / "DEBIAN/control").write_text(control)
        subprocess.run(["dpkg-deb", "-Znone", "--build", tmp_path / name], check=True, capture_output=True)
    return tmp_path / "image.deb", tmp_path / "modules.deb"


def test_a_kernel_whose_modules_are_packaged_apart_is_taken_with_them(guest, split_kernel, spare_home):
    image, modules = split_kernel
    with running_warden(spare_home):
        alone = command("add-kernel", "split", image)
        assert alone.returncode == 2 and "holds no modules" in alone.stderr and "--modules" in alone.stderr
        assert command("add-kernel", "split", image, "--modules", modules).returncode == 0
    split, stock = (GuestStore(spare_home).kernel(name) for name in ("split", "stock"))
    assert (split.image, split.boot_modules) == (stock.image, stock.boot_modules)


@pytest.mark.slow
@pytest.mark.anyio
async def test_another_kernel_boots(guest, spare_home, tmp_path):
    """The kernel is the full one of this host's distribution, whose configuration differs from the stock guest's."""
    architecture = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    depends = subprocess.check_output(["apt-cache", "depends", f"linux-image-{architecture}"], text=True)
    package = depends.split("Depends: ")[1].split()[0]
    subprocess.run(["apt-get", "download", package], cwd=tmp_path, check=True, capture_output=True)
    with running_warden(spare_home):
        done = await anyio.to_thread.run_sync(command, "add-kernel", "full", next(tmp_path.glob("*.deb")))
        assert done.returncode == 0, done.stderr
        async with open_cell(policy(kernel="full"), service(image=DEFAULT_IMAGE)) as cell:
            assert f"linux-image-{await shell(cell, 'uname -r')}" == package
