"""What gVisor breaks: trials of it in real cells, and a warning for an image that holds such tools."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib import resources
from typing import Any

import anyio

from stockade.api.run import open_run
from stockade.client.transport import WardenLocation
from stockade.client.warden import ask
from stockade.errors import HostError, StockadeError
from stockade.host.compatibility.signs import SIGNS, affected
from stockade.inputs.images.default import make_default_image
from stockade.spec.cell.cell import DEFAULT_IMAGE, Attachment, CellSpec, Labels, Network, Service
from stockade.wire.images import FindImage, LookForFiles

TOOLS_IMAGE = "stockade/tools"
TOOL_PACKAGES = ("cron", "gdb", "nmap", "python3-pwntools", "python3-scapy", "sudo", "tcpdump")
_TRIALS_TIMEOUT_S = 600
_CORE_BYTES = 16 << 20

_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin", "/usr/lib", "/lib")


@dataclass(frozen=True)
class Outcome:
    works: bool | None  # None where there was no result
    detail: str


@dataclass(frozen=True)
class Row:
    tool: str
    tried: str  # "tool"; or, where the image lacks it, its "system calls" or "nothing"
    gvisor: Outcome
    container: Outcome

    @property
    def verdict(self) -> str:
        """`container` is the control: what fails there too says nothing about gVisor."""
        if self.gvisor.works:
            return "works"
        return "broken by gVisor" if self.gvisor.works is False and self.container.works else "unknown"

    def describe(self) -> dict[str, Any]:
        return asdict(self) | {"verdict": self.verdict}


async def make_tools_image() -> None:
    """The default image with the real tools added. It takes a few minutes and about 500 MB."""
    await make_default_image(TOOLS_IMAGE, TOOL_PACKAGES)


async def try_tools(image: str | None = None) -> list[Row]:
    """Try each tool under both isolations, in `image`, else the tools image if it was made, else the default one."""
    if image is None:
        image = TOOLS_IMAGE if (await ask(FindImage(reference=TOOLS_IMAGE))).image else DEFAULT_IMAGE
    results: dict[str, list[dict[str, Any]]] = {}
    failures: list[StockadeError] = []

    async def under(isolation: str) -> None:
        try:
            results[isolation] = await run_trials({"isolation": isolation}, image)
        except StockadeError as error:
            failures.append(error)

    async with anyio.create_task_group() as group:
        group.start_soon(under, "gvisor")
        group.start_soon(under, "container")
    if failures:
        raise failures[0]
    return [
        Row(ours["tool"], ours["tried"], *(Outcome(each["works"], each["detail"]) for each in (ours, control)))
        for ours, control in zip(results["gvisor"], results["container"], strict=True)
    ]


def trial_cell(image: str, **fields: Any) -> CellSpec:
    """A service in which to try things as root, and a neighbour for it to scan. `fields` change the first."""
    shared = {"image": image, "user": "root", "networks": (Attachment(network="trials"),)}
    first = {"name": "default", "idle": True, "ulimits": {"core": (_CORE_BYTES, _CORE_BYTES)}}
    neighbour = {"name": "neighbour", "entrypoint": ("python3", "-c", _trials_source(), "serve")}
    services = (Service.model_validate(shared | first | fields), Service.model_validate(shared | neighbour))
    return CellSpec(services=services, networks={"trials": Network(internal=True)})


def _trials_source() -> str:
    return resources.files("stockade.host.compatibility").joinpath("trials.py").read_text()


async def run_trials(
    policy: Mapping[str, Any], image: str, names: Sequence[str] = (), **fields: Any
) -> list[dict[str, Any]]:
    """With no `names`, all of them."""
    spec, isolation = trial_cell(image, **fields), policy["isolation"]
    async with open_run(policy) as run, run._cell(spec, labels=Labels(task="doctor")) as cell:
        done = await cell.exec(["python3", "-", *names], input=_trials_source().encode(), timeout=_TRIALS_TIMEOUT_S)
    try:
        if not done.returncode:
            return [json.loads(line) for line in done.stdout.splitlines()]
    except ValueError:
        pass
    reason = done.stderr.decode(errors="replace").strip()[-300:]
    raise HostError(f"The trials did not run in {image} under {isolation}: {reason}", "Use an image with Python 3.9+.")


async def tool_warnings(spec: CellSpec, isolation: str, home: WardenLocation | None = None) -> list[str]:
    """A sentence for each stocked image that holds tools which the warden's runsc breaks. No cell is started."""
    if isolation not in ("gvisor", "nested"):
        return []
    warnings = []
    for image in dict.fromkeys(service.image for service in spec.services if not service.needs_runc):
        question = LookForFiles(reference=image, names=[sign.file for sign in SIGNS], folders=tuple(_FOLDERS))
        answer = await ask(question, home=home)
        held = [sign for sign in affected(answer.runsc) if sign.file in answer.names]
        if held:
            warnings.append(
                f"The image {image} holds tools that can fail under gVisor (runsc {answer.runsc}), which can lower "
                f"a score with no sign: {'; '.join(sign.what for sign in held)}."
            )
    return warnings
