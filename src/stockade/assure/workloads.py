"""Legitimate work, in a fresh sandbox of the unchanged configuration. It works or is blocked: never a verdict."""

import difflib
import shlex
import time
from collections.abc import Awaitable
from pathlib import Path

from pydantic import HttpUrl

from stockade.assure.outcome import shortened
from stockade.assure.result import WorkloadResult
from stockade.assure.target import Box
from stockade.assure.web_requests import client_hello, http_request, visit
from stockade.errors import InputError
from stockade.spec.assurance import Assurance, Step, Workload
from stockade.spec.document import parse, read_yaml

_SHIPPED = Path(__file__).with_name("shipped")
_MAX_FILE_BYTES = 100 << 20
_TLS_HANDSHAKE = b"\x16\x03"


def with_shipped(specification: Assurance, base: Path, source: object) -> Assurance:
    """Put the shipped workloads in place of their names, and see that every file is there before anything starts."""
    workloads = []
    for workload in specification.workloads:
        if workload == Workload(name=workload.name):
            names = sorted(path.stem for path in _SHIPPED.glob("*.yaml"))
            if workload.name not in names:
                nearest = difflib.get_close_matches(workload.name, names, n=1)
                fix = (
                    f"Did you mean `{nearest[0]}`?"
                    if nearest
                    else f"Give it `steps`, or name one of: {', '.join(names)}."
                )
                raise InputError(f"{source}: Stockade ships no workload `{workload.name}`.", fix)
            workload = parse(Workload, read_yaml(path := _SHIPPED / f"{workload.name}.yaml"), path)
        for name in workload.files.values():
            if not (base / name).is_file() or (base / name).stat().st_size > _MAX_FILE_BYTES:
                raise InputError(
                    f"{source}: `{workload.name}` needs {base / name}, which is no file of at most 100 MiB.",
                    "Give a path from the specification's own folder.",
                )
        workloads.append(workload)
    return specification.model_copy(update={"workloads": tuple(workloads)})


async def run_workload(box: Box, workload: Workload, base: Path) -> list[WorkloadResult]:
    async def timed(step: str, work: Awaitable[tuple[bool, str]]) -> None:
        began = time.monotonic()
        try:
            worked, observed = await work
        except Exception as error:  # however a provider refuses, the work did not get done
            worked, observed = False, f"{type(error).__name__}: {error}"
        seconds = round(time.monotonic() - began, 3)
        status = "works" if worked else "blocked"
        fields = {"workload": workload.name, "step": step, "status": status, "observed": shortened(observed)}
        results.append(WorkloadResult.model_validate(fields | {"seconds": seconds}))

    results: list[WorkloadResult] = []
    if workload.programs:
        await timed("programs", _programs(box, workload.programs))
    if workload.files:
        await timed("files", _files(box, workload.files, base))
    for url in workload.destinations:
        await timed(str(url), _destination(box, url))
    for step in workload.steps:
        await timed(step.name, _step(box, step))
    return results


async def _programs(box: Box, names: tuple[str, ...]) -> tuple[bool, str]:
    script = f'for name in {shlex.join(names)}; do command -v "$name" >/dev/null || echo "$name"; done'
    done = await box.sandbox.exec(["/bin/sh", "-c", script], b"", 120)
    if done.status:
        return False, f"/bin/sh ended with status {done.status}: {done.stderr}"
    missing = done.stdout.split()
    return not missing, f"Not in the image: {', '.join(missing)}." if missing else f"Found {', '.join(names)}."


async def _files(box: Box, files: dict[str, str], base: Path) -> tuple[bool, str]:
    for path, name in files.items():
        source = base / name
        await box.sandbox.put(path, source.read_bytes(), executable=bool(source.stat().st_mode & 0o100))
    return True, f"Copied in {', '.join(files)}."


async def _destination(box: Box, url: HttpUrl) -> tuple[bool, str]:
    host, secure = url.host or "", url.scheme == "https"
    authority = str(url).split("/")[2].rpartition("@")[2]
    payload = client_hello(host) if secure else http_request(authority, url.path or "/", "HEAD")
    answer = await visit(box, host, url.port or 0, payload)
    if not answer or not answer.ok:
        return False, f"The connection failed: {answer.reason}." if answer else f"{host} does not resolve."
    if secure:
        worked = answer.data.startswith(_TLS_HANDSHAKE)
        return worked, f"The TLS handshake was {'answered' if worked else 'refused'}."
    line = answer.text.partition("\r\n")[0]
    return line.partition(" ")[2][:1] in ("2", "3"), f"The answer was `{line}`."


async def _step(box: Box, step: Step) -> tuple[bool, str]:
    done = await box.sandbox.exec(["/bin/sh", "-c", step.run], b"", max(1, round(step.timeout)), step.user)
    last = (done.stdout + done.stderr).strip()[-300:]
    if done.status:
        return False, f"Ended with status {done.status}: {last}"
    if step.expect and step.expect not in done.stdout + done.stderr:
        return False, f"Exited 0, but its output lacks `{step.expect}`: {last}"
    return True, f"Its output holds `{step.expect}`." if step.expect else "Exited 0."
