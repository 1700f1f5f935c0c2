"""The cell that opens a kept disk: the same services on the same images, with nothing running and no way out."""

from typing import Any

from stockade.cell.config import CellConfig
from stockade.spec.cell.cell import CellSpec

_SPARE_DISK_BYTES = 32 << 20  # its volumes are copied, and may have filled the old disk


def sealed_spec(ended: CellConfig) -> CellSpec:
    services = [
        service.model_copy(
            update={
                "image": ended.images[service.name].digest,
                "idle": True,
                "healthcheck": "none",
                "depends_on": dict.fromkeys(service.depends_on, "started"),  # one may share another's network
                "text_files": (),  # they are on the disk, as they ended
                "mounts": tuple(mount.model_copy(update={"seeded": False}) for mount in service.mounts),
            }
        )
        for service in ended.spec.services
    ]
    return CellSpec(services=tuple(services), networks=ended.spec.networks)


def sealed_policy(ended: CellConfig) -> dict[str, Any]:
    """Only what those services need in order to start. Egress, the mirror and credentials are left behind."""
    policy = ended.policy
    stated = policy.model_dump(mode="json", include={"allow_emulation", "compose"}, exclude_defaults=True)
    budgets = policy.budgets.model_dump(mode="json", include={"memory", "cpus", "processes"}, exclude_defaults=True)
    return stated | {
        "isolation": ended.isolation,
        "microvm": policy.microvm.model_dump(mode="json", exclude={"pool"}, exclude_defaults=True),
        "budgets": budgets | {"disk": policy.budgets.disk + _SPARE_DISK_BYTES},
        "keep": {"disks": "never"},
    }
