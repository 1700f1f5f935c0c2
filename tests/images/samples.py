"""Small images made from this host's own programs, and a way to look inside a stored one."""

import gzip
import hashlib
import io
import json
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

from stockade.images.store import Image, Layer, Store
from stockade.spec.home import Home
from stockade.tools.tree import ARCHITECTURE

PROGRAMS = ("bash", "cat", "chmod", "chown", "cut", "dmesg", "head", "id", "ls", "mkdir", "rm", "sleep")
FOLDER = {"type": tarfile.DIRTYPE, "mode": 0o755}
LOWER = {"data/gone": b"", "data/old/a": b"", "data/again/a": b"", "data/was-folder/a": b"", "data/text": b"lower"}
UPPER = {
    "data": FOLDER | {"uid": 1000},
    "data/.wh.gone": b"",
    "data/old/.wh..wh..opq": b"",
    "data/old/b": b"",
    "data/again/b": b"",
    "data/.wh.again": b"",
    "data/was-folder": b"",
    "data/new/.wh.never-there": b"",
    "data/text": {"data": b"upper", "uid": 1000, "mode": 0o600},
    "data/twin": {"type": tarfile.LNKTYPE, "linkname": "data/text"},
}
SHOWN = "again again/b new old old/b text twin was-folder"
SHOW = "cd {}; bash -O globstar -c 'echo **'"


def shell_tree(root: Path, *more: str) -> Path:
    paths = [shutil.which(name) for name in (*PROGRAMS, *more)]
    libraries = set(re.findall(r"\s(/\S+) \(", subprocess.check_output(["ldd", *paths], text=True)))
    for source, target in [*((path, f"bin/{Path(path).name}") for path in paths), *((so, so[1:]) for so in libraries)]:
        (root / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / target)
    (root / "bin/sh").symlink_to("bash")
    (root / "etc").mkdir()
    (root / "etc/passwd").write_text("root:x:0:0::/:/bin/sh\nagent:x:1000:1000::/:/bin/sh\n")
    (root / "etc/nsswitch.conf").write_text("hosts: files dns\n")
    return root


def shell_layer(root: Path) -> dict:
    """The same, for `tar_of`."""
    files = {str(path.relative_to(root)): path for path in shell_tree(root).rglob("*") if path.is_file()}
    return {name: {"data": path.read_bytes(), "mode": 0o755} for name, path in sorted(files.items())}


def tar_of(members: dict) -> bytes:
    """Each value is a file's bytes, or the attributes of its header with any bytes under `data`."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, member in members.items():
            attributes = {"data": member} if isinstance(member, bytes) else dict(member)
            header, data = tarfile.TarInfo(name), attributes.pop("data", b"")
            header.size = len(data)
            for key, value in attributes.items():
                setattr(header, key, value)
            archive.addfile(header, io.BytesIO(data))
    return buffer.getvalue()


def small_layer(tree, folder, files):
    """Made without the jails, which would take minutes for 1,600."""
    argv = ["bwrap", *tree.system_arguments(), "--bind", folder, "/tmp", "/usr/bin/mkfs.erofs", "--quiet", "--tar=f"]
    subprocess.run([*argv, "-T0", "-Uclear", "-b4096", "/tmp/small"], input=tar_of(files), check=True)
    (disk := folder / "small").chmod(0o444)
    layer = Layer(diff_id=None, disk_sha256=hashlib.sha256(disk.read_bytes()).hexdigest())
    return layer, disk.rename(folder / layer.file_name)


def oci_layout(folder: Path, layers: list[dict], config: dict, architecture: str = ARCHITECTURE) -> Path:
    (folder / "blobs/sha256").mkdir(parents=True)

    def blob(content, kind):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(content).hexdigest()
        (folder / "blobs/sha256" / digest).write_bytes(content)
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": f"sha256:{digest}", "size": len(content)}

    tars = [tar_of(layer) for layer in layers]
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(tar).hexdigest()}" for tar in tars]}
    settings = {"architecture": architecture, "os": "linux", "config": config, "rootfs": rootfs}
    manifest = {
        "schemaVersion": 2,
        "config": blob(settings | {"history": [{} for _ in tars]}, "config.v1+json"),
        "layers": [blob(gzip.compress(tar, mtime=0), "layer.v1.tar+gzip") for tar in tars],
    }
    index = {"schemaVersion": 2, "manifests": [blob(manifest, "manifest.v1+json")]}
    (folder / "index.json").write_text(json.dumps(index))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return folder


def packing(image: Image) -> list:
    """A command that prints a tar of a stored image, as the kernel shows it."""
    script = """mount -t tmpfs none /mnt; mkdir /mnt/empty /mnt/all; lower=/mnt/empty
    for disk; do n=$((n + 1)); mkdir /mnt/$n; mount -t erofs -o loop,ro "$disk" /mnt/$n; lower=/mnt/$n:$lower; done
    mount -t overlay -o ro,lowerdir=$lower none /mnt/all; tar -cC /mnt/all --numeric-owner --xattrs ."""
    return ["unshare", "--mount", "sh", "-ec", script, "sh", *image.disks]


class Contents:
    """What the kernel shows when it mounts a stored image."""

    def __init__(self, reference: str):
        self.image = Store(Home.from_environment()).resolve(reference)
        packed = subprocess.check_output(packing(self.image))
        self.archive = tarfile.TarFile(fileobj=io.BytesIO(packed))
        self.members = {member.name.removeprefix("./"): member for member in self.archive}

    def text(self, name: str) -> str:
        return self.archive.extractfile(self.members[name]).read().decode()


def leftovers(home: Home) -> list[str]:
    loops = subprocess.check_output(["losetup", "--noheadings", "--output", "BACK-FILE"], text=True)
    found = [str(path) for folder in (home.cells, home.ledger) for path in folder.iterdir()]
    return found + [line for line in loops.splitlines() if str(home.cells) in line]
