"""Turns a kernel package, or a bare kernel image, into what the hypervisors boot."""

import asyncio
import os
import re
import shutil
import struct
from collections.abc import Sequence
from pathlib import Path

from stockade.cell.microvm.store import GuestStore, Kernel
from stockade.cell.microvm.tool_runner import ToolRunner
from stockade.errors import HostError, InputError

# What the initramfs loads, by group. The guest's kernel loads any other module on demand from the modules disk.
BOOT_MODULES = {
    "root": ("virtio_mmio", "virtio_blk", "erofs", "overlay", "ext4"),
    "network": ("virtio_net", "veth", "bridge"),
    "serial": ("virtio_console",),
    "vsock": ("vmw_vsock_virtio_transport",),
}
_DECOMPRESSORS = {b"\x1f\x8b": "gzip", b"\xfd7zXZ": "xz", b"\x02\x21\x4c\x18": "lz4", b"\x28\xb5\x2f\xfd": "zstd"}
_KERNEL_FIX = (
    "Give the linux-image or linux-binary .deb that holds the kernel, or a bzImage, vmlinux or Arm Image that has its "
    "drivers built in."
)
_MODULES_FIX = (
    "If its modules are packaged apart, add each package with --modules: linux-modules-{0}, and with it Debian's "
    "linux-base-{0} or Ubuntu's linux-modules-extra-{0}."
)


async def add_kernel(runner: ToolRunner, store: GuestStore, name: str, files: Sequence[Path], origin: str) -> Kernel:
    """`files` are one bare kernel, or the packages that hold a kernel and its modules between them."""
    tree, file = runner.directory / "kernel", files[0]
    modules = tree / "usr/lib/modules"
    boot_modules: dict[str, tuple[str, ...]] = dict.fromkeys(BOOT_MODULES, ())
    with file.open("rb") as opened:
        packaged = opened.read(8) == b"!<arch>\n"
    if packaged or files[1:]:
        file, release = await _unpack(runner, files, tree)
        boot_modules = {group: await _boot_modules(runner, store, tree, release, group) for group in BOOT_MODULES}
    modules.mkdir(parents=True, exist_ok=True)

    uncompressed, disk = runner.directory / "vmlinux", runner.directory / "modules.erofs"
    uncompressed.write_bytes(await _uncompressed(runner, file.read_bytes()))
    await runner.run("mkfs.erofs", "--quiet", "-T0", disk, modules)
    image, vmlinux, modules_disk = [await asyncio.to_thread(store.add, path) for path in (file, uncompressed, disk)]
    kernel = Kernel(
        origin=origin, image=image, uncompressed=vmlinux, modules_disk=modules_disk, boot_modules=boot_modules
    )
    store.save(f"kernel-{name}", kernel)
    return kernel


async def _unpack(runner: ToolRunner, packages: Sequence[Path], tree: Path) -> tuple[Path, str]:
    for package in packages:
        try:
            await runner.run("dpkg-deb", "--extract", package, tree)
        except HostError as error:
            raise InputError(f"The kernel package cannot be unpacked. {error.message}", _KERNEL_FIX) from None
    # Packages put their modules under /lib or /usr/lib, and kmod looks under one of the two.
    modules = tree / "usr/lib/modules"
    if (tree / "lib").is_dir():
        shutil.copytree(tree / "lib", modules.parent, symlinks=True, copy_function=os.link, dirs_exist_ok=True)
        shutil.rmtree(tree / "lib")
    (tree / "lib").symlink_to("usr/lib")
    images = {path.name.partition("-")[2]: path for path in tree.glob("boot/vmlinu[xz]-*") if not path.is_symlink()}
    images |= {path.parent.name: path for path in modules.glob("*/vmlinuz") if not path.is_symlink()}
    if len(images) != 1:
        raise InputError(f"The package holds {len(images)} kernels, not one.", _KERNEL_FIX)
    [(release, image)] = images.items()
    if not (modules / release / "kernel").is_dir():
        raise InputError(f"The package holds no modules for {release}.", _MODULES_FIX.format(release))
    await runner.run("depmod", "--basedir", tree, release)
    return image, release


async def _boot_modules(runner: ToolRunner, store: GuestStore, tree: Path, release: str, group: str) -> tuple[str, ...]:
    listing = await runner.text(
        "modprobe", "--config=/dev/null", f"--dirname={tree}", f"--set-version={release}", "--show-depends", "--all",
        *BOOT_MODULES[group], check=False,
    )  # fmt: skip
    for name in BOOT_MODULES[group]:
        if not re.search(rf"(builtin |/){name}\b", listing):
            raise InputError(f"Kernel {release} lacks the driver `{name}`.", _MODULES_FIX.format(release))
    digests = []
    for path in dict.fromkeys(re.findall(r"^insmod (.+?) *$", listing, re.MULTILINE)):
        plain = runner.directory / "module"
        plain.write_bytes(await _decompress(runner, Path(path).read_bytes()))
        digests.append(store.add(plain))
    return tuple(digests)


async def _uncompressed(runner: ToolRunner, image: bytes) -> bytes:
    """Firecracker takes an ELF file on x86 and a plain Image on Arm."""
    if image[0x202:0x206] == b"HdrS" and len(image) > 0x250:
        # The x86 boot protocol: the payload follows the setup sectors, and ends with its own length.
        offset, length = struct.unpack_from("<II", image, 0x248)
        start = (image[0x1F1] + 1) * 512 + offset
        image = image[start : start + length]
        if not image.startswith(b"\x1f\x8b"):  # gzip's own trailer serves as that length
            image = image[:-4]
    try:
        image = await _decompress(runner, image)
    except HostError as error:
        raise InputError(f"The kernel cannot be decompressed. {error.message}", error.fix or _KERNEL_FIX) from None
    if not (image.startswith(b"\x7fELF") or image[0x38:0x3C] == b"ARM\x64"):
        raise InputError("That file is not a Linux kernel.", _KERNEL_FIX)
    return image


async def _decompress(runner: ToolRunner, data: bytes) -> bytes:
    for magic, tool in _DECOMPRESSORS.items():
        if data.startswith(magic):
            return await runner.run(tool, "-dc", stdin=data)
    return data
