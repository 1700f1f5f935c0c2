"""The part of the Compose specification that Stockade reads. A key that is not here is refused by name."""

from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from stockade.errors import InputError
from stockade.inputs.compose import forms, refusals
from stockade.spec.document import Frozen

Bytes = Annotated[int, BeforeValidator(forms.size)]
Seconds = Annotated[float, BeforeValidator(forms.duration)]
Words = Annotated[tuple[str, ...], BeforeValidator(forms.words)]
Assignments = Annotated[dict[str, str | None], BeforeValidator(forms.assignments)]
Listed = Annotated[tuple[str, ...], BeforeValidator(forms.listed)]
One = Annotated[int, AfterValidator(forms.one)]
External = Annotated[bool, BeforeValidator(lambda value: isinstance(value, dict) or value)]
Cpus = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def _short(key: str) -> BeforeValidator:
    """A bare string stands for a mapping with this one key."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


_mapping = partial(Field, default_factory=dict)


class Section(Frozen):
    model_config = ConfigDict(coerce_numbers_to_str=True)
    refused: ClassVar[dict[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, data: Any) -> Any:
        """Compose leaves `x-` keys to whoever knows them, and reads an empty value as no value."""
        if not isinstance(data, dict):
            return {} if data is None else data
        read = {field.alias for field in cls.model_fields.values()}
        kept = {key: value for key, value in data.items() if key in read or not str(key).startswith("x-")}
        for key, value in kept.items():
            if key in cls.refused and value not in (None, False, "false"):
                raise InputError(f"`{key}` is not supported.", cls.refused[key])
        return {key: value for key, value in kept.items() if value is not None and key not in cls.refused}


class BuildSection(Section):
    refused = refusals.BUILD
    context: str = "."
    dockerfile: str = "Dockerfile"
    dockerfile_inline: str | None = None
    additional_contexts: Annotated[dict[str, str], BeforeValidator(forms.assignments)] = _mapping()
    args: Assignments = _mapping()
    target: str | None = None
    no_cache: bool = False
    pull: bool = False


class Healthcheck(Section):
    test: Annotated[tuple[str, ...], BeforeValidator(forms.health_test)] = ()
    interval: Seconds = 0  # as to Docker, zero leaves the image's value
    timeout: Seconds = 0
    retries: int = Field(0, ge=0)
    start_period: Seconds = 0
    start_interval: Seconds | None = None
    disable: bool = False


class TmpfsOptions(Section):
    size: Bytes | None = None


class VolumeOptions(Section):
    nocopy: bool = False


class BindOptions(Section):
    create_host_path: bool = False  # a missing source is refused either way
    selinux: str | None = None  # a copy needs no relabelling


class Mount(Section):
    type: Literal["volume", "bind", "tmpfs"] = "volume"
    source: str | None = None
    target: str
    read_only: bool = False
    consistency: str | None = None  # only Docker Desktop reads it
    volume: VolumeOptions = Field(default_factory=VolumeOptions)
    bind: BindOptions | None = None
    tmpfs: TmpfsOptions | None = None


class Attachment(Section):
    aliases: tuple[str, ...] = ()
    ipv4_address: str | None = None


class Dependency(Section):
    condition: Literal["service_started", "service_healthy", "service_completed_successfully"] = "service_started"
    required: bool = True
    restart: bool = False  # concerns `docker compose restart`, which a cell never sees


class EnvFile(Section):
    path: str
    required: bool = True
    format: Literal["raw"] | None = None


class Grant(Section):
    """A service's use of a secret or a config."""

    source: str
    target: str | None = None
    uid: int | None = None
    gid: int | None = None
    mode: Annotated[int, BeforeValidator(forms.mode)] | None = None


class Ulimit(Section):
    soft: int = Field(ge=-1)
    hard: int = Field(ge=-1)


class Limits(Section):
    refused = refusals.RESERVATIONS
    cpus: Cpus | None = None
    memory: Bytes | None = None
    pids: int | None = None


class Resources(Section):
    limits: Limits = Field(default_factory=Limits)
    reservations: Limits | None = None


class RestartPolicy(Section):
    condition: Literal["none", "on-failure", "any"] = "any"
    max_attempts: int = Field(0, ge=0)
    # Only Swarm reads these.
    delay: Seconds | None = None
    window: Seconds | None = None


class Deploy(Section):
    mode: Literal["replicated"] = "replicated"
    replicas: One = 1
    restart_policy: RestartPolicy | None = None
    resources: Resources = Field(default_factory=Resources)


class Extends(Section):
    service: str
    file: str | None = None


class Service(Section):
    refused = refusals.SERVICE
    extends: Annotated[Extends, _short("service")] | None = None
    image: str | None = None
    build: Annotated[BuildSection, _short("context")] | None = None
    pull_policy: str | None = None
    platform: str | None = None
    local: bool = Field(False, alias="x-local")
    default: bool = Field(False, alias="x-default")
    profiles: tuple[str, ...] = ()

    entrypoint: Words | None = None
    command: Words | None = None
    working_dir: str | None = None
    user: str | None = None
    environment: Assignments = _mapping()
    env_file: Annotated[tuple[Annotated[EnvFile, _short("path")], ...], BeforeValidator(forms.listed)] = ()
    init: bool = False
    stdin_open: bool = False
    tty: bool = False
    restart: str = Field("no", pattern=r"^(no|false|always|unless-stopped|on-failure(:[0-9]{1,9})?)$")
    healthcheck: Healthcheck | None = None
    depends_on: Annotated[dict[str, Dependency], BeforeValidator(forms.named)] = _mapping()

    hostname: str | None = None
    networks: Annotated[dict[str, Attachment], BeforeValidator(forms.named)] = _mapping()
    network_mode: str | None = None
    extra_hosts: Annotated[dict[str, str], BeforeValidator(forms.hosts)] = _mapping()
    domainname: str | None = None
    links: tuple[str, ...] = ()
    dns: Listed = ()
    dns_search: Listed = ()
    dns_opt: tuple[str, ...] = ()
    sysctls: Annotated[dict[str, str], BeforeValidator(forms.assignments)] = _mapping()

    volumes: tuple[Annotated[Mount, BeforeValidator(forms.mount)], ...] = ()
    tmpfs: Annotated[tuple[Annotated[Mount, BeforeValidator(forms.tmpfs)], ...], BeforeValidator(forms.listed)] = ()
    volumes_from: tuple[str, ...] = ()
    secrets: tuple[Annotated[Grant, _short("source")], ...] = ()
    configs: tuple[Annotated[Grant, _short("source")], ...] = ()
    read_only: bool = False

    mem_limit: Bytes | None = None
    cpus: Cpus | None = None
    cpu_quota: int | None = None
    cpu_period: int | None = Field(None, ge=0)
    scale: One = 1
    pids_limit: int | None = None
    shm_size: Bytes | None = None
    ulimits: dict[str, Annotated[Ulimit, BeforeValidator(forms.ulimit)]] = _mapping()
    deploy: Deploy = Field(default_factory=Deploy)

    runtime: Literal["runc", "runsc", "gvisor"] | None = None
    cap_add: tuple[str, ...] = ()
    cap_drop: tuple[str, ...] = ()
    security_opt: tuple[str, ...] = ()
    privileged: bool = False
    devices: tuple[str, ...] = ()
    pid: Literal["host"] | None = None
    ipc: Literal["host", "private", "shareable"] | None = None
    uts: Literal["host"] | None = None
    cgroup: Literal["private"] | None = None

    # Every cell already gives what these ask for: open ports between services, and a prompt end.
    expose: tuple[str, ...] = ()
    stop_grace_period: Seconds | None = None

    # These have no effect, and a notice says so.
    ports: Any = None
    labels: Any = None
    logging: Any = None
    stop_signal: Any = None
    mem_reservation: Any = None
    memswap_limit: Any = None
    mem_swappiness: Any = None
    oom_kill_disable: Any = None
    oom_score_adj: Any = None
    cpu_shares: Any = None
    cpu_count: Any = None
    cpu_percent: Any = None
    cpuset: Any = None
    blkio_config: Any = None
    storage_opt: Any = None
    annotations: Any = None
    develop: Any = None


class Subnet(Section):
    subnet: str
    gateway: str | None = None


class Ipam(Section):
    driver: Literal["default"] = "default"
    config: tuple[Subnet, ...] = Field(default=(), max_length=1)


class Network(Section):
    name: str | None = None
    external: External = False
    driver_opts: dict[str, str] = _mapping()
    attachable: bool = False  # nothing else could attach
    labels: Any = None
    driver: Literal["bridge"] = "bridge"
    internal: bool = False
    ipam: Ipam = Field(default_factory=Ipam)


class Volume(Section):
    refused = refusals.VOLUME
    name: str | None = None
    external: External = False
    labels: Any = None
    driver: Literal["local"] = "local"


class Content(Section):
    """A secret or a config."""

    refused = refusals.CONTENT
    name: str | None = None
    file: str | None = None
    environment: str | None = None
    content: str | None = None


class Include(Section):
    path: str
    project_directory: str | None = None


class KubernetesOptions(Section):
    model_config = ConfigDict(extra="ignore")  # the rest is that provider's business
    allow_domains: tuple[str, ...] = ()


class File(Section):
    version: str | None = None
    name: str | None = None
    include: tuple[Annotated[Include, _short("path")], ...] = ()
    services: dict[str, Any] = _mapping()  # each is parsed apart, so that a message can name it
    networks: dict[str, Network] = _mapping()
    volumes: dict[str, Volume] = _mapping()
    secrets: dict[str, Content] = _mapping()
    configs: dict[str, Content] = _mapping()
    kubernetes: KubernetesOptions = Field(default_factory=KubernetesOptions, alias="x-inspect_k8s_sandbox")
