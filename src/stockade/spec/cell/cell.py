"""What a client asks a cell to hold. A compose file becomes one of these; nothing in it names a host path."""

import posixpath
from typing import Annotated, Literal

from pydantic import Field, StringConstraints, model_validator

from stockade.spec.cell.cross import Arm
from stockade.spec.document import Frozen

DEFAULT_IMAGE = "stockade/default"
MAX_SERVICES = 16
GUEST = "@guest"  # in place of a service: root in the microVM itself, outside every container
LEAN_SHELL = ("bash", "--login", "-c", 'eval "$__shell"', "bash")  # what the lean scaffold puts before a command

Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,62}$")]
HostName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}$")]
GuestPath = Annotated[str, StringConstraints(pattern=r"^/[^\x00]*$", max_length=4096)]
Address = Annotated[str, StringConstraints(pattern=r"^[0-9A-Fa-f.:]{2,45}$")]
Setting = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.:-]{0,127}$")]
Capability = Annotated[str, StringConstraints(pattern=r"^[A-Z_]{2,32}$")]  # NET_ADMIN or ALL, without CAP_


def may_cover(target: str) -> bool:
    """Whether a mount can go at this guest path. The runtime keeps /proc to itself, and init lies in /.stockade."""
    return posixpath.normpath("/" + target.lstrip("/")).split("/")[1] not in ("", "proc", ".stockade")


class Healthcheck(Frozen):
    test: tuple[str, ...]  # a command line; the shell form is already wrapped in /bin/sh -c
    interval_s: float = 30
    timeout_s: float = 30
    retries: int = 3
    start_period_s: float = 0

    def over(self, image: "Healthcheck | None") -> "Healthcheck | None":
        """As under Docker, whatever is zero or empty here is the image's, and failing that the default."""
        merged = {key: value for check in (image, self) if check for key, value in check if value}
        return Healthcheck(**merged) if "test" in merged else None


class TextFile(Frozen):
    """A secret or a config whose text the compose file gives."""

    path: GuestPath
    text: str
    mode: int = Field(0o444, ge=0, le=0o777)
    uid: int = Field(0, ge=0, lt=1 << 16)
    gid: int = Field(0, ge=0, lt=1 << 16)


class Mount(Frozen):
    """`volume` starts as what the image holds at the target. `copy` holds files that the client streams."""

    kind: Literal["volume", "copy", "tmpfs"]
    source: Name | None = None  # mounts with one kind and source share their files
    target: GuestPath
    read_only: bool = False
    size: int | None = Field(None, gt=0)  # of a tmpfs
    seeded: bool = True  # false keeps this image's files out of a volume

    @model_validator(mode="after")
    def _has_a_source(self) -> "Mount":
        if self.kind != "tmpfs" and self.source is None:
            raise ValueError(f"a {self.kind} needs a source")
        return self


class Attachment(Frozen):
    network: Name
    aliases: tuple[HostName, ...] = ()
    address: Address | None = None


class Resolver(Frozen):
    servers: tuple[Address, ...] = ()  # only those on the service's own networks are used
    search: tuple[HostName, ...] = ()
    options: tuple[Setting, ...] = ()


class Network(Frozen):
    internal: bool = False
    subnet: str | None = None


class Service(Frozen):
    """None, in a field that an image can set, leaves the image's value."""

    name: Name
    image: str
    entrypoint: tuple[str, ...] | None = None
    command: tuple[str, ...] | None = None
    idle: bool = False  # run no main process; stay up for commands
    init: bool = False  # PID 1 is a reaper that passes signals on, and not the main process itself
    stdin_open: bool = False  # the main process's input never ends, so a bare shell stays up
    restart: Literal["no", "always", "on-failure"] = "no"
    max_restarts: int | None = Field(None, gt=0)
    environment: dict[str, str] = Field(default_factory=dict)
    working_dir: str | None = None
    user: str | None = None
    hostname: HostName | None = None
    networks: tuple[Attachment, ...] = ()  # none at all is `network_mode: none`
    network_of: Name | None = None  # the service whose network namespace it shares
    extra_hosts: dict[HostName, Address] = Field(default_factory=dict)
    links: dict[HostName, Name] = Field(default_factory=dict)  # further names, known to it alone, for other services
    domain: HostName | None = None
    resolver: Resolver = Field(default_factory=Resolver)
    sysctls: dict[Setting, Annotated[str, Field(pattern=r"^[ -~\t]{1,256}$")]] = Field(default_factory=dict)
    text_files: tuple[TextFile, ...] = ()
    mounts: tuple[Mount, ...] = ()
    read_only: bool = False
    healthcheck: Healthcheck | Literal["none"] | None = None
    depends_on: dict[Name, Literal["started", "healthy", "completed"]] = Field(default_factory=dict)
    memory: int | None = Field(None, gt=0)
    cpus: float | None = Field(None, gt=0)
    processes: int | None = Field(None, gt=0)
    shm_size: int = Field(64 << 20, gt=0)
    ulimits: dict[Name, tuple[int, int]] = Field(default_factory=dict)
    cap_add: tuple[Capability, ...] = ()
    cap_drop: tuple[Capability, ...] = ()
    no_new_privileges: bool = False
    seccomp_unconfined: bool = False
    needs_runc: bool = False
    privileged: bool = False
    devices: tuple[GuestPath, ...] = ()
    host_namespaces: tuple[Literal["pid", "ipc", "network", "uts"], ...] = ()


class CellSpec(Frozen):
    services: tuple[Service, ...] = Field(min_length=1, max_length=MAX_SERVICES)  # the first is the default
    networks: dict[Name, Network] = Field(default_factory=dict, max_length=MAX_SERVICES)
    allow_domains: tuple[str, ...] = ()  # what the task says it needs; a policy may adopt it
    gvisor_breaks: tuple[str, ...] = ()  # what the client found in its images, or saw in an earlier attempt
    arm: Arm | None = None  # of a crossed plan


class Labels(Frozen):
    """Whose cell this is, for `stockade ps` and the evidence."""

    task: str = Field("exec", max_length=200)
    sample: str | None = Field(None, max_length=200)
    epoch: int | None = None
