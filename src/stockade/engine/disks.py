"""A cell's files: read-only images, and one capped scratch disk under every layer, volume and copy."""

import binascii
import contextlib
import os
import stat
import subprocess
from collections.abc import Iterator
from pathlib import Path

from stockade.engine import linux
from stockade.engine.framing import Message
from stockade.engine.layers import Layers
from stockade.engine.streams import EngineError

# It lies in the engine's own mount namespace, so the kernel removes all of it when the engine ends.
WORKSPACE = Path("/run/cell")
SCRATCH = WORKSPACE / "scratch"


class Disks:
    def __init__(self, layout: Message) -> None:
        self._layers = Layers(WORKSPACE, layout["layers"], layout["packs"])
        SCRATCH.mkdir(mode=0o700)
        # The disk is thrown away after one use, so nothing is gained by ordering or preparing its writes.
        flags, options = linux.MS_NODEV | linux.MS_NOATIME, "nobarrier,noinit_itable,no_prefetch_block_bitmaps"
        linux.mount(layout["scratch"], SCRATCH, "ext4", flags, options)
        for name in ("layers", "volume", "copy"):
            (SCRATCH / name).mkdir()

    def mount_root(
        self, directory: Path, layers: list[int], user_namespace: int | None, id_base: int, kept: Path | None = None
    ) -> Path:
        image, root, layer = directory / "image", directory / "root", SCRATCH / "layers" / directory.name
        for path in (image, root, layer / "upper", layer / "work"):
            path.mkdir(parents=True)
        self._layers.show(layers, image)  # for the sensors, which tell a new file from a changed one
        lower = (f"{kept}:" if kept else "") + self._layers.stack(layers, user_namespace)
        os.chown(layer / "upper", id_base, id_base)
        options = f"lowerdir={lower},upperdir={layer}/upper,workdir={layer}/work,index=off,metacopy=off,volatile"
        linux.mount("overlay", root, "overlay", linux.MS_NODEV, options)
        return root

    def shifted(self, source: Path, target: Path, user_namespace: int | None) -> Path:
        if user_namespace is None:
            return source
        if source.is_dir():
            target.mkdir()
        else:
            target.touch()
        linux.bind_with_ids(source, target, user_namespace)
        return target

    def make_volume(self, name: str, layers: list[int], target: str | None) -> None:
        """An empty volume takes what an image holds at its target, as under Docker.

        Root copies here without confinement, so it is done before any service runs and could plant a link.
        """
        volume, image = SCRATCH / "volume" / name, WORKSPACE / "seed"
        for path in (volume, image):
            path.mkdir(exist_ok=True)
        if target and not any(volume.iterdir()):
            self._layers.show(layers, image)
            try:
                _seed(volume, image, target)
            finally:
                linux.unmount(image)

    def source(self, mount: Message) -> Path:
        path = SCRATCH / str(mount["kind"]) / str(mount["source"])
        if path.is_symlink() or not path.exists():
            raise EngineError(f"the files for {mount['target']} were not sent")
        return path

    def unpack_copies(self, chunks: Iterator[bytes]) -> None:
        """Unpack the client's tar, whose top-level entries are the copies, with their folder as the root."""
        import tarfile

        archive = SCRATCH / "copies.tar"
        with archive.open("w+b") as file:
            archive.unlink()
            file.writelines(chunks)
            file.seek(0)
            with tarfile.open(fileobj=file, mode="r:") as tar:
                setattr(tar, "extraction_filter", lambda member, _: member)  # noqa: B010 (absent before 3.11.4)
                plain = [each for each in tar if each.isreg() or each.isdir() or each.issym() or each.islnk()]
                linux.chrooted(SCRATCH / "copy", lambda: tar.extractall("/", plain, numeric_owner=True))


def _seed(volume: Path, image: Path, target: str) -> None:
    try:
        source = linux.open_inside(image, target, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError):
        return
    try:
        done = subprocess.run(["cp", "-a", f"/proc/self/fd/{source}/.", volume], pass_fds=[source], capture_output=True)
    finally:
        os.close(source)
    if done.returncode:
        raise EngineError(f"the volume at {target} could not be filled: {done.stderr.decode(errors='replace')[:300]}")


def write_files(root: Path, files: dict[str, Message], working_dir: str, id_base: int) -> None:
    """Put Stockade's own files into a service's root. The image's links resolve inside that root."""

    def make_directory(path: Path) -> None:
        for each in reversed([path, *path.parents]):
            if not each.exists():
                each.mkdir()
                os.chown(each, id_base, id_base)

    def write() -> None:
        make_directory(Path(working_dir))
        for name, file in files.items():
            path = Path(name)
            make_directory(path.parent)
            path.unlink(missing_ok=True)
            path.write_bytes(binascii.a2b_base64(file["content"]))
            path.chmod(file["mode"])
            os.chown(path, id_base + file["uid"], id_base + file["gid"])

    linux.chrooted(root, write)


def has_own_tmp(root: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return stat.S_ISDIR((root / "tmp").lstat().st_mode)
    return False


def occupy_tmp(root: Path, id_base: int) -> None:
    """gVisor would cover an empty /tmp with a file system in memory. Init removes this file as it starts."""

    def occupy() -> None:
        with contextlib.suppress(OSError), open("/tmp/.stockade-placeholder", "xb") as file:
            os.fchown(file.fileno(), id_base, id_base)

    linux.chrooted(root, occupy)


def make_workspace(init: str) -> Path:
    """Returns a copy of init that no other cell shares."""
    program = Path(init).read_bytes()
    linux.mount("tmpfs", WORKSPACE.parent, "tmpfs", linux.MS_NODEV, "mode=755,size=64m")
    WORKSPACE.mkdir()
    copy = WORKSPACE / "program/init"
    copy.parent.mkdir()
    copy.write_bytes(program)
    copy.chmod(0o555)
    return copy
