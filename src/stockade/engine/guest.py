"""Where the engine begins inside a microVM, once the initramfs has mounted its root."""

import contextlib
import fcntl
import mmap
import os
import resource
import socket
import struct
import threading
import time
from pathlib import Path

from stockade.engine import linux

VSOCK_PORT = 1024
READY = b"R"
SEED_BYTES = 64
GREETING = struct.Struct(f"!{SEED_BYTES}sQ")  # fresh entropy from the host, and its time in nanoseconds

_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207
_PORTS = "/sys/class/virtio-ports"
_MAP_LOCKED = 0x2000
_FILE_SYSTEMS = (
    ("proc", "/proc", ""),
    ("sysfs", "/sys", ""),
    ("cgroup2", "/sys/fs/cgroup", ""),
    ("devtmpfs", "/dev", ""),
    ("devpts", "/dev/pts", "ptmxmode=666"),
    ("tmpfs", "/dev/shm", ""),
)
_pinned: list[mmap.mmap] = []


def boot() -> None:
    for runtime in os.environ.pop("stockade_runtimes").split(","):
        threading.Thread(target=_pin, args=(runtime,), daemon=True).start()
    for kind, target, options in _FILE_SYSTEMS:
        os.makedirs(target, exist_ok=True)
        linux.mount(kind, target, kind, 0, options)
    linux.mount("/dev/vdb", "/usr/lib/modules", "erofs", linux.MS_RDONLY)
    # The kernel starts its first process with a ceiling of 4,096 open files, and no service could go above that.
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1 << 20))
    os.symlink("/proc/self/fd", "/dev/fd")
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.symlink(f"fd/{number}", f"/dev/{name}")
    from stockade.engine.main import serve  # which reads /proc as it loads

    await_drivers(int(os.environ.pop("stockade_drivers")), "/stockade/drivers-loaded")
    channel = _vsock() if os.environ.pop("stockade_channel") == "vsock" else _serial_port()
    os.write(channel, READY)
    greeting = b""
    while len(greeting) < GREETING.size:
        if not (part := os.read(channel, GREETING.size - len(greeting))):
            raise SystemExit("the host hung up")
        greeting += part
    seed, now_ns = GREETING.unpack(greeting)
    _reseed(seed)
    time.clock_settime_ns(time.CLOCK_REALTIME, now_ns)
    socket.sethostname("guest")
    serve(channel)


def await_drivers(loader: int, mark: str) -> None:
    """Behind a slow disk the initramfs's shell has already reaped the loader, so success is a file, not a status."""
    with contextlib.suppress(ChildProcessError):
        os.waitpid(loader, 0)
    if not os.path.exists(mark):
        raise SystemExit("the initramfs could not load the drivers")


def _pin(runtime: str) -> None:
    """Read a runtime in while the engine loads, and keep it.

    Charged to the services, its pages could always be evicted, and a full cell would thrash and not be killed.
    """
    program = next(filter(os.path.exists, (f"{folder}/{runtime}" for folder in os.get_exec_path())))
    beside = Path(program).resolve().with_name("gvisor-bin")  # where gVisor's kernel itself lies
    for path in (program, *(beside.glob("*") if runtime == "runsc" else ())):
        with open(path, "rb") as file:
            _pinned.append(mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | _MAP_LOCKED, mmap.PROT_READ))


def _vsock() -> int:
    connection = socket.socket(socket.AF_VSOCK)
    connection.connect((socket.VMADDR_CID_HOST, VSOCK_PORT))
    return connection.detach()


def _serial_port() -> int:
    """The port appears, and is then connected, a moment after its driver loads. The host keeps the deadline."""
    while True:
        for name in os.listdir(_PORTS):
            if os.path.exists(f"/dev/{name}"):
                return os.open(f"/dev/{name}", os.O_RDWR)  # a write waits for the connection
        time.sleep(0.005)


def _reseed(seed: bytes) -> None:
    """The guest has no entropy device, and must not depend on the processor's to differ from its neighbours."""
    with open("/dev/urandom", "wb") as device:
        fcntl.ioctl(device, _RNDADDENTROPY, struct.pack("ii", 8 * len(seed), len(seed)) + seed)
        fcntl.ioctl(device, _RNDRESEEDCRNG)
