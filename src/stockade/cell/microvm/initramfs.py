"""Packs the initramfs: busybox, the drivers that reach the root disk, and this very version of the engine."""

import hashlib
import marshal
import stat
import subprocess
import tempfile
import threading
from pathlib import Path

import stockade.engine
from stockade.cell.microvm.store import GuestStore, Kernel, Root
from stockade.tools.tree import Tree

GUEST_INIT_BINARY = "/stockade/init"

Files = dict[str, bytes]

_SCRIPT = Path(__file__).with_name("init.sh")
_packing = threading.Lock()


def boot_files(store: GuestStore, root: Root, kernel: Kernel) -> Files:
    files = {
        "init": _SCRIPT.read_bytes(),
        "busybox": store.blob(root.busybox).read_bytes(),
    }
    loaded = set(kernel.boot_modules["root"])
    for group, digests in kernel.boot_modules.items():
        for number, digest in enumerate(digests):
            if group == "root" or digest not in loaded:
                # Under any other ending, busybox first offers it as compressed, and the kernel complains.
                files[f"modules/{group}/{number:02}.ko"] = store.blob(digest).read_bytes()
    return files


def engine_files(init_binary: Path) -> Files:
    files = {"stockade/init": init_binary.read_bytes(), "stockade/stockade/__init__.py": b""}
    engine = Path(stockade.engine.__file__).parent
    for path in sorted(engine.rglob("*.py")):
        files[f"stockade/stockade/engine/{path.relative_to(engine)}"] = path.read_bytes()
    return files


def initramfs(store: GuestStore, root: Root, kernel: Kernel, kernel_name: str, init_binary: Path, tree: Tree) -> Path:
    """The archive, which is packed once for each digest of what goes into it."""
    engine = engine_files(init_binary)
    inputs = (_SCRIPT.read_bytes(), root.disk, kernel.boot_modules, engine)
    path = store.path / f"initramfs-{kernel_name}" / hashlib.sha256(marshal.dumps(inputs, 2)).hexdigest()
    with _packing:
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            for stale in path.parent.iterdir():
                stale.unlink()
            draft = path.with_suffix(".draft")
            draft.write_bytes(pack(boot_files(store, root, kernel) | engine | _bytecode(engine, tree, store.path)))
            draft.chmod(0o444)
            draft.replace(path)
    return path


def _bytecode(files: Files, tree: Tree, scratch: Path) -> Files:
    """Spares each guest the compiling. The tools have the guest's Python, which need not be the host's."""
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        for path, content in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)
        compiling = ["python3", "-m", "compileall", "-q", "--invalidation-mode=unchecked-hash", "-d", "/", name]
        subprocess.run([*tree.inside(writable=[folder]), *compiling], check=True)
        return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*.pyc"))}


def pack(files: Files) -> bytes:
    """A cpio archive in the kernel's `newc` format."""
    folders = {"dev", "proc", "lower", "scratch", "root"}
    folders |= {str(parent) for name in files for parent in Path(name).parents[:-1]}
    entries = [(name, stat.S_IFDIR | 0o755, b"") for name in sorted(folders)]
    entries += [(name, stat.S_IFREG | 0o755, data) for name, data in files.items()]
    archive = bytearray()
    for inode, (name, mode, data) in enumerate([*entries, ("TRAILER!!!", 0, b"")], 1):
        fields = (inode, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
        for part in (b"070701" + b"%08x" * 13 % fields + name.encode() + b"\0", data):
            archive += part
            archive += bytes(-len(archive) % 4)
    return bytes(archive)
