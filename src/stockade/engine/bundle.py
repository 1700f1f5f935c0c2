"""A service's OCI configuration. Nothing of a task's or an image's passes into it but the fields named here."""

import os
import resource
import stat
from pathlib import Path

from stockade.engine import capabilities, ids, seccomp
from stockade.engine.framing import Message

INIT = "/.stockade/init"
_MASKED = (
    *("/proc/acpi", "/proc/asound", "/proc/interrupts", "/proc/kallsyms", "/proc/kcore", "/proc/keys"),
    *("/proc/latency_stats", "/proc/sched_debug", "/proc/scsi", "/proc/timer_list", "/proc/timer_stats"),
    *("/sys/devices/virtual/block", "/sys/devices/virtual/dmi", "/sys/devices/virtual/powercap", "/sys/firmware"),
)
_READ_ONLY = ("/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger")
_DOCKER_SYSCTLS = {"net.ipv4.ip_unprivileged_port_start": "0", "net.ipv4.ping_group_range": "0 65535"}
_SEALED = ["nosuid", "noexec", "nodev"]


def configuration(
    service: Message, directory: Path, mounts: list[Message], namespaces: dict[str, str], id_base: int, cgroup: str
) -> Message:
    """`namespaces` holds the paths of those that exist already. With an `id_base` of 0, root inside is root outside."""
    granted = capabilities.of_service(service)
    held = [f"CAP_{name}" for name in sorted(granted | capabilities.FOR_INIT)]
    kinds = ["mount", "cgroup", "pid", "ipc", "uts", "network", *(["user"] if id_base else [])]
    linux: Message = {
        "namespaces": [
            {"type": kind, **({"path": namespaces[kind]} if kind in namespaces else {})}
            for kind in kinds
            if kind not in service["host_namespaces"]
        ],
        "cgroupsPath": cgroup,
    }
    if id_base:
        linux["uidMappings"] = linux["gidMappings"] = id_mappings(id_base)
    if service["runtime"] == "runc":
        linux |= _hardening(service, granted)
    return {
        "ociVersion": "1.0.2",
        **({} if "uts" in service["host_namespaces"] else {"hostname": service["hostname"]}),
        "root": {"path": str(directory / "root"), "readonly": service["read_only"]},
        "process": {
            "args": [INIT, str(capabilities.mask(capabilities.FOR_INIT - granted))],
            "cwd": service["working_dir"],
            "env": ["HOME=/"],
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), held),
            "noNewPrivileges": service["no_new_privileges"],
            "rlimits": rlimits(service),
        },
        "mounts": [*_system_mounts(service), *mounts],
        "linux": linux,
    }


def id_mappings(id_base: int) -> list[Message]:
    return [{"containerID": inside, "hostID": outside, "size": size} for inside, outside, size in ids.mappings(id_base)]


def bind(source: Path, target: str, read_only: bool) -> Message:
    options = ["bind", "nodev", "ro" if read_only else "rw"]
    return {"destination": target, "type": "bind", "source": str(source), "options": options}


def filesystem(kind: str, target: str, *options: str) -> Message:
    return {"destination": target, "type": kind, "source": kind, "options": list(options)}


def _system_mounts(service: Message) -> list[Message]:
    access = "rw" if service["privileged"] else "ro"
    mounts = [
        filesystem("proc", "/proc", *_SEALED),
        filesystem("tmpfs", "/dev", "nosuid", "mode=755", "size=65536k"),
        filesystem("devpts", "/dev/pts", "nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", "gid=5"),
        filesystem("tmpfs", "/dev/shm", *_SEALED, "mode=1777", f"size={service['shm_size']}"),
        filesystem("sysfs", "/sys", *_SEALED, access),
    ]
    if service["runtime"] == "runc":
        mounts.append(filesystem("mqueue", "/dev/mqueue", *_SEALED))
    if service["runtime"] == "runc" or service["privileged"]:  # Java, Go and Node read their limits there
        mounts.append(filesystem("cgroup", "/sys/fs/cgroup", *_SEALED, access))
    return mounts


def _hardening(service: Message, granted: frozenset[str]) -> Message:
    privileged = service["privileged"]
    paths = [str(path) for path in Path("/dev").iterdir() if not path.is_symlink()] if privileged else []
    devices = [device for path in (*paths, *service["devices"]) if (device := _device(path))]
    allowed = [{key: device[key] for key in ("type", "major", "minor")} for device in devices]
    rules = [{"allow": privileged}, *({"allow": True, **device} for device in allowed)]
    linux: Message = {"devices": devices, "resources": {"devices": [rule | {"access": "rwm"} for rule in rules]}}
    has_own_network = not ("network" in service["host_namespaces"] or service["network_of"])
    linux["sysctl"] = (_DOCKER_SYSCTLS if has_own_network else {}) | service["sysctls"]
    if not privileged:
        linux |= {"maskedPaths": _MASKED, "readonlyPaths": _READ_ONLY}
        if not service["seccomp_unconfined"]:
            linux["seccomp"] = seccomp.profile(granted)
    return linux


def _device(path: str) -> Message | None:
    status = os.stat(path)
    kind = {stat.S_IFCHR: "c", stat.S_IFBLK: "b"}.get(stat.S_IFMT(status.st_mode))
    if not kind or path in ("/dev/ptmx", "/dev/console"):  # the runtime makes these itself
        return None
    numbers = {"major": os.major(status.st_rdev), "minor": os.minor(status.st_rdev)}
    return {"path": path, "type": kind, **numbers, "fileMode": stat.S_IMODE(status.st_mode)}


def rlimits(service: Message) -> list[Message]:
    limits = {"nofile": (65536, 65536), **service["ulimits"]}
    if service["runtime"] == "runsc":
        # The host's cgroup counts gVisor's threads, not the processes inside, so gVisor has to count those.
        asked = [value for value in limits.get("nproc", ()) if value > 0]
        limits["nproc"] = (min([service["processes"], *asked]),) * 2
    listed = []
    for name, pair in limits.items():
        number = getattr(resource, f"RLIMIT_{name.upper()}", None)
        ceiling = (resource.getrlimit(number)[1] if number is not None else -1) % 2**64
        soft, hard = (min(value % 2**64, ceiling) for value in pair)
        listed.append({"type": f"RLIMIT_{name.upper()}", "soft": soft, "hard": hard})
    return listed
