"""What the microVM tests share."""

import contextlib
from pathlib import Path

import stockade
from stockade.spec.cell.cell import DEFAULT_IMAGE, GUEST, Attachment, CellSpec, Network, Service


def policy(isolation="vm", budgets=None, **microvm):
    return {
        "isolation": isolation,
        "allow_emulation": True,
        "budgets": {"memory": "512MiB", "disk": "256MiB"} | (budgets or {}),
        "microvm": {"permit": ["guest_root"], "boot_timeout": "5m"} | microvm,
    }


def service(name="default", image=DEFAULT_IMAGE, **fields):
    return Service(**{"name": name, "image": image, "idle": True, "networks": (Attachment(network="net"),)} | fields)


def spec(*services):
    return CellSpec(services=services or (service(),), networks={"net": Network()})


@contextlib.asynccontextmanager
async def open_cell(rules, *services):
    async with stockade.open_run(rules) as run, run._cell(spec(*services)) as cell:
        yield cell


async def shell(cell, script, service=None, **options):
    result = await cell.exec(["sh", "-ec", script], service=service, **{"timeout": 300} | options)
    assert result.returncode == 0, (result.stdout + result.stderr).decode(errors="replace")[-4000:]
    return result.stdout.decode().strip()


async def in_guest(cell, script, **options):
    return await shell(cell, script, GUEST, **options)


def processes_of(cell_id):
    """The /proc folder of each process in a cell's cgroups on the host, by command name."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if cell_id in (process / "cgroup").read_text() and status(process)["State"][0] != "Z":
                found[(process / "comm").read_text().strip()] = process
    return found


def hypervisor_of(cell_id):
    (process,) = (path for name, path in processes_of(cell_id).items() if name.startswith(("qemu", "firecracker")))
    return process


def status(process):
    return {key: value.strip() for key, _, value in (x.partition(":") for x in (process / "status").open())}
