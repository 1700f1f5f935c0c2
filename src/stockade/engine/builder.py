"""Runs the builder, in a runc container with a user namespace and a system call filter of its own.

It sees its own program, the bases, the runtime for its steps and its cache disk. The steps are containers inside it.
"""

import contextlib
import fcntl
import json
import os
import shutil
import struct
import subprocess
import time
from pathlib import Path
from typing import IO

from stockade.engine import bundle, capabilities, disks, linux, network, runtimes, seccomp
from stockade.engine.cgroups import Cgroup
from stockade.engine.framing import CHUNK_BYTES, Kind, Message
from stockade.engine.streams import Stream

_CACHE = disks.WORKSPACE / "cache"
_MS_REMOUNT, _FITRIM = 32, 0xC0185879
_WORTH_TRIMMING_S = 20  # a shorter build cannot have deleted much, and a trim can take a second
_ROUTER, _ROUTER_6, _ADDRESS = "172.17.0.1", "fd53:7ade:0:1::1", "172.17.0.2"
_NETWORK = {"bridge": "br0", "mac": "02:53:00:00:00:00", "routers": [f"{_ROUTER}/16", f"{_ROUTER_6}/64"]}
_LINK = {"bridge": "br0", "port": "builder", "addresses": [f"{_ADDRESS}/16"], "routers": [_ROUTER]}
_ENVIRONMENT = ["PATH=/usr/bin", "HOME=/tmp", "TMPDIR=/cache/temp", "SSL_CERT_FILE=/run/authorities.pem"]
_GO_SETTINGS = ["GOGC=300", "GODEBUG=memprofilerate=0"]
# The profile grants these with SYS_ADMIN, and making a container needs none of them.
_NEEDLESS_CALLS = {"bpf", "fanotify_init", "fanotify_mark", "perf_event_open", "quotactl", "syslog"}
# These succeed and do nothing. A cache is kept only once `finish` has written all of it, so they would only cost time.
_SYNCS = ["fdatasync", "fsync", "sync", "sync_file_range", "syncfs"]
_QUIET = "--log=/dev/null"  # runc's warnings would pass for a step's output; its errors still do
_STEP_FLAGS = {
    "runc": ["--rootless=true", _QUIET],
    "runsc": ["--ignore-cgroups", "--net-raw"],
}


def _trim() -> None:
    """Give the room of deleted files back to the host. Doing it at each deletion would slow every step."""
    folder = os.open(_CACHE, os.O_RDONLY)
    with contextlib.suppress(OSError):  # not every hypervisor's disks can
        fcntl.ioctl(folder, _FITRIM, struct.pack("QQQ", 0, (1 << 64) - 1, 0))
    os.close(folder)


def _read_ahead(program: Path) -> None:
    """Its disk is newly mounted, so the program would otherwise wait for each of its own pages as it starts."""
    with contextlib.suppress(OSError), program.open("rb") as source, open(os.devnull, "wb") as nowhere:
        while os.sendfile(nowhere.fileno(), source.fileno(), None, 1 << 30):
            pass


class Builder:
    def __init__(self, request: Message) -> None:
        self._request, self._layout = request, request["layout"]
        self._directory, self._began = disks.WORKSPACE / "builder", time.monotonic()
        self._cgroup = Cgroup(self._layout["cgroup"]).child("builder", **request["budgets"])
        await_hub = linux.in_background(lambda: network.make_hub([_NETWORK]))
        users, net = runtimes.new_namespaces(disks.make_workspace(self._layout["init"]), self._layout["id_base"])
        assert users is not None
        mounts = self._mount(users)
        paths = {
            kind: runtimes.namespace_file(number, self._directory / f"{kind}-namespace")
            for kind, number in {"user": users, "network": net}.items()
        }
        (self._directory / "config.json").write_text(json.dumps(self._configuration(mounts, paths)))
        await_hub()
        network.attach(net, [_LINK], forwarding=False)

    def run(self, stream: Stream) -> Message:
        argv = [*self._layout["runtimes"]["runc"], _QUIET, f"--root={disks.WORKSPACE}/state", "run", "builder"]
        pipe = subprocess.PIPE
        process = subprocess.Popen(argv, cwd=self._directory, stdin=pipe, stdout=pipe, stderr=pipe)

        def feed() -> None:
            assert process.stdin
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.writelines(stream.input())

        def forward(output: IO[bytes] | None, kind: Kind) -> None:
            assert output
            while chunk := os.read(output.fileno(), CHUNK_BYTES):
                stream.send(kind, chunk)

        linux.in_background(feed)
        await_progress = linux.in_background(lambda: forward(process.stderr, Kind.STDERR))
        forward(process.stdout, Kind.DATA)
        await_progress()
        return {"status": process.wait()}

    def finish(self) -> Message:
        """End whatever still runs, and leave the cache disk whole. It raises if the disk is not."""
        deadline = time.monotonic() + self._request["grace_s"]
        spent = {"out_of_memory": self._cgroup.oom_kills() > 0, "out_of_processes": self._cgroup.refused_forks() > 0}
        while True:
            self._cgroup.kill()
            try:
                linux.mount("", _CACHE, flags=_MS_REMOUNT | linux.MS_RDONLY)
                if time.monotonic() - self._began > _WORTH_TRIMMING_S:
                    _trim()
                return spent
            except OSError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def _mount(self, users: int) -> list[Message]:
        id_base, store = self._layout["id_base"], disks.Disks(self._layout)
        root = store.mount_root(self._directory, self._request["layers"], users, id_base)
        linux.in_background(lambda: _read_ahead(root / "builder"))
        disks.write_files(root, self._request["files"], "/", id_base)
        _CACHE.mkdir()
        options = "nobarrier,noinit_itable,no_prefetch_block_bitmaps"
        linux.mount(self._layout["cache"], _CACHE, "ext4", linux.MS_NODEV | linux.MS_NOATIME, options)
        # The disk outlives this block of user ids, so it holds the ids that the steps see.
        mounts = [bundle.bind(store.shifted(_CACHE, self._directory / "cache", users), "/cache", read_only=False)]
        for number, (name, layers) in enumerate(self._request["bases"].items()):
            base = store.mount_root(disks.WORKSPACE / f"base-{number}", layers, users, id_base)
            mounts.append(bundle.bind(base, f"/bases/{name}", read_only=True))
        runtime = shutil.which(self._layout["runtimes"][self._request["runtime"]][0])
        assert runtime
        return [*mounts, bundle.bind(Path(runtime).parent, "/runtime", read_only=True)]

    def _configuration(self, mounts: list[Message], namespaces: dict[str, str]) -> Message:
        runtime = self._request["runtime"]
        step_command = [f"/runtime/{runtime}", *self._layout["runtimes"][runtime][1:], *_STEP_FLAGS[runtime]]
        ids = bundle.id_mappings(self._layout["id_base"])
        held = [f"CAP_{name}" for name in capabilities.ALL]
        profile = seccomp.profile({"SYS_ADMIN", "SYS_CHROOT", "SYS_PTRACE"})
        for rule in profile["syscalls"]:
            rule["names"] = [name for name in rule["names"] if name not in (*_NEEDLESS_CALLS, *_SYNCS)]
        profile["syscalls"].append({"names": _SYNCS, "action": "SCMP_ACT_ERRNO", "errnoRet": 0})
        return {
            "ociVersion": "1.0.2",
            "hostname": "builder",
            "root": {"path": str(self._directory / "root")},
            "process": {
                "args": ["/builder", *step_command],
                "cwd": "/",
                "env": _ENVIRONMENT + _GO_SETTINGS,
                "user": {"uid": 0, "gid": 0},
                "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), held),
                "rlimits": bundle.rlimits({"ulimits": {}, "runtime": "runc"}),
            },
            "mounts": [
                # Nothing may cover a part of these two, or the kernel would let no step mount its own.
                bundle.filesystem("proc", "/proc", "nosuid", "noexec", "nodev"),
                bundle.filesystem("sysfs", "/sys", "nosuid", "noexec", "nodev", "ro"),
                *(bundle.filesystem("tmpfs", path, "nosuid", "mode=755") for path in ("/dev", "/run", "/tmp")),
                *mounts,
            ],
            "linux": {
                "namespaces": [
                    {"type": kind, **({"path": namespaces[kind]} if kind in namespaces else {})}
                    for kind in ("mount", "cgroup", "pid", "ipc", "uts", "network", "user")
                ],
                "uidMappings": ids,
                "gidMappings": ids,
                "cgroupsPath": self._cgroup.path,
                "resources": {"devices": [{"allow": False, "access": "rwm"}]},
                "seccomp": profile,
            },
        }
