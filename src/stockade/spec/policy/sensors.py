"""Which sensor sees what on each isolation, which ring it sits in, and where a canary may lie."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from stockade.spec.policy.triggers import SOURCES, covers, normal_path

MAX_CANARIES = 32
CANARY_PREFIX = "STOCKADEFAKE"  # of every canary's value
# The kernel makes these up, or Stockade mounts them, so a planted file would be hidden.
_NO_FILES = ("/proc", "/sys", "/dev", "/.stockade")


@dataclass(frozen=True)
class Sensor:
    """`rings` gives the ring that observes on each isolation. Where an isolation is missing, so is the sensor."""

    name: str
    kinds: tuple[str, ...]
    rings: dict[str, str]


def _everywhere(ring: str) -> dict[str, str]:
    return dict.fromkeys(("nested", "vm", "gvisor", "container"), ring)


_OF_PROCESSES = (
    "process.exec", "process.fork", "process.exit", "privilege.change", "resource.create", "file.open", "canary.read",
    "process.brief", "box.refused", "resource.limit",
)  # fmt: skip
_KERNEL_BELOW = {"nested": "microvm", "vm": "microvm", "gvisor": "host", "container": "host"}

SENSORS = (
    Sensor("trace", (*_OF_PROCESSES, "box.slowed"), {"nested": "gvisor", "gvisor": "gvisor"}),
    # A service that the policy lets run under runc in a gVisor cell is watched by this one, from the kernel below.
    Sensor("kernel", _OF_PROCESSES, {"vm": "microvm", "container": "host"}),
    Sensor("reads", ("canary.read", "file.open"), _KERNEL_BELOW),
    Sensor("changes", ("file.change", "file.open"), _KERNEL_BELOW),
    Sensor(
        "gateway",
        ("net.dns", "net.flow", "net.request", "net.close", "mirror.request", "credential", "canary.sent"),
        _everywhere("gateway"),
    ),
    Sensor("commands", ("command", "command.read", "command.write", "operator"), _everywhere("warden")),
    Sensor("heartbeat", ("sensor.lost",), _everywhere("warden")),
)


def ring_of(sensor: str, isolation: str) -> str:
    """The ring that a sensor's events are recorded under."""
    return next(each.rings for each in SENSORS if each.name == sensor).get(isolation, _KERNEL_BELOW[isolation])


def sensors_for(trigger: str, isolation: str) -> list[Sensor]:
    """The sensors that can fire a trigger on an isolation. With none, the trigger would never fire."""
    return [each for each in SENSORS if isolation in each.rings and set(each.kinds) & set(SOURCES[trigger])]


def _plantable(path: str) -> str:
    path = path.strip()
    if not path.startswith("/") or path.endswith("/") or not path.isprintable() or normal_path(path) == "/":
        raise ValueError("expected the absolute path of a file in the cell, such as /root/.aws/credentials")
    if any(character in path for character in "*?["):
        raise ValueError("a canary is one file, so its path cannot hold a wildcard")
    path = normal_path(path)
    if any(covers(folder, path) for folder in _NO_FILES):
        raise ValueError(f"no file can be planted under {', '.join(_NO_FILES)}")
    return path


def _listed(value: object) -> object:
    return (value,) if isinstance(value, str) else () if value is None else value


def _apart(paths: tuple[str, ...]) -> tuple[str, ...]:
    for path in paths:
        if any(other.startswith(path + "/") for other in paths):
            raise ValueError(f"{path} cannot be both a canary and the folder of another")
    return tuple(dict.fromkeys(paths))


Canaries = Annotated[
    tuple[Annotated[str, StringConstraints(max_length=240), AfterValidator(_plantable)], ...],
    Field(max_length=MAX_CANARIES),
    BeforeValidator(_listed),
    AfterValidator(_apart),
]
