"""The jail that parses images, and the way from a tar to a disk and back."""

import asyncio
import io
import os
import random
import subprocess
import tarfile
from pathlib import Path

import pytest

from stockade.images import reader_jail
from stockade.images.jailed.tars import members, opened
from stockade.images.unpack import export_layer, unpack_layer
from stockade.tools.installed import installed_tools
from tests.images.samples import tar_of
from tests.images.test_import import FILES
from tests.wardens import TOOLS_HOME

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(os.geteuid() != 0, reason="the jail needs root")]

OLD_DISK = next(Path(__file__).parents[1].glob("released/0.1.0/home/images/disks/8223*.erofs"))
LOOK = """
import os, socket
try:
    socket.socket(socket.AF_UNIX).close()
    print("socket made")
except PermissionError:
    print("socket refused")
print(os.getuid(), sorted(set(os.listdir("/")) - {"bin", "lib", "lib64", "sbin"}))
"""


class Place:
    id_base = 3_000_000_000

    def __init__(self, directory):
        self.directory, self.tools = directory, installed_tools(TOOLS_HOME)

    async def spawn(self, argv, pass_fds=()):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = {"PATH": str(self.tools.tree.bin)}
        return await asyncio.create_subprocess_exec(*argv, env=environment, pass_fds=pass_fds, **pipes)


async def to_disk(place, tar):
    async def chunks():
        yield tar

    return (await unpack_layer(place, chunks(), "the test", 1 << 26))[1]


def described(tar):
    with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
        return {
            each.name.removeprefix("./"): (
                (each.mode, each.uid, each.gid, int(each.mtime), each.linkname if each.issym() else None),
                {key: value for key, value in each.pax_headers.items() if "xattr" in key},
                archive.extractfile(each).read() if each.isreg() or each.islnk() else each.type,
            )
            for each in archive
            if each.name != "."
        }


def mounted(disk):
    script = 'mount -t erofs -o loop,ro "$0" /mnt && tar -cC /mnt --numeric-owner --xattrs --xattrs-include=* .'
    return described(subprocess.check_output(["unshare", "--mount", "sh", "-c", script, disk]))


async def test_the_jail_has_a_filter_no_privileges_and_none_of_the_hosts_files(tmp_path, monkeypatch):
    async def look():
        place = Place(tmp_path)
        process = await reader_jail.start_python(place, ["-c", LOOK], [], reader_jail.new_file(place), 0)
        return (await process.communicate())[0].decode().splitlines()

    assert await look() == ["socket refused", f"{Place.id_base} ['input', 'output', 'packages', 'tmp', 'usr']"]
    monkeypatch.setattr(reader_jail, "_REFUSED", ())
    assert (await look())[0] == "socket made"


async def test_a_random_tree_is_the_same_to_the_kernel_and_when_it_is_given_back(tmp_path):
    chance, files, folders = random.Random(1), {}, [""]
    for number in range(600):
        name = chance.choice(folders) + chance.choice(["a", "é", "\udcff", "n" * 120, " %41"]) + str(number)
        files[name] = facts = {"mode": chance.randrange(0o10000), "uid": chance.randrange(65536), "gid": number}
        facts["mtime"] = chance.choice([0, chance.randrange(1 << 31)])
        kind = chance.choice("fffdlp")
        if kind in "fd" and chance.random() < 0.3:
            facts["pax_headers"] = {f"SCHILY.xattr.user.{key}": chance.choice(["\udc80\0=", name]) for key in "ab"}
        if kind == "f":
            facts["data"] = chance.randbytes(chance.choice([0, 1, 4095, 4096, 4097, 70_000]))
        elif kind == "l":
            facts |= {"type": tarfile.SYMTYPE, "linkname": "t" * chance.choice([1, 100, 3000]), "mode": 0o777}
        else:
            facts["type"] = tarfile.DIRTYPE if kind == "d" else tarfile.FIFOTYPE
            folders += [f"{name}/"] * (kind == "d")
    disk = await to_disk(place := Place(tmp_path), tar := tar_of(files))
    assert mounted(disk) == described(tar)
    assert described((await export_layer(place, disk)).read_bytes()) == described(tar)


async def test_a_layer_that_is_given_back_makes_the_same_disk(tmp_path):
    place, hiding = Place(tmp_path), {".wh.gone": b"", "old/.wh..wh..opq": b""}
    disk = await to_disk(place, tar_of(FILES | hiding))
    assert hiding.keys() <= described(tar := (await export_layer(place, disk)).read_bytes()).keys()
    assert await to_disk(place, tar) == disk


async def test_a_disk_of_the_first_release_is_given_back_whole(tmp_path):
    given = described((await export_layer(Place(tmp_path), OLD_DISK)).read_bytes())
    assert given and given == mounted(OLD_DISK)


async def test_a_layer_cannot_set_the_attributes_that_steer_overlayfs(tmp_path):
    wanted = {f"SCHILY.xattr.{name}": "/other" for name in ("trusted.overlay.redirect", "user.kept")}
    disk = await to_disk(Place(tmp_path), tar_of({"folder": {"type": tarfile.DIRTYPE, "pax_headers": wanted}}))
    assert mounted(disk)["folder"][1] == {"SCHILY.xattr.user.kept": "/other"}


def test_a_tar_is_refused_wherever_it_is_cut_before_its_end(tmp_path):
    tar = tar_of({"a": b"1" * 512, "n" * 200: b"2" * 700, "b": b""})
    end = len(tar.rstrip(b"\0")) // 512 * 512 + 1024

    def read(size, needs_end=True):
        (tmp_path / "cut").write_bytes(tar[:size])
        with opened(tmp_path / "cut") as archive:
            return len(list(members(archive, needs_end=needs_end)))

    assert read(end) == read(end - 512, needs_end=False) == 3
    for size in range(0, end, 64):
        with pytest.raises(ValueError, match=r"cut short|not look like a tar"):
            read(size)
