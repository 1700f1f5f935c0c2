"""Makes a bundle: a plan's decisions, the results that they read, and the evidence behind those."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from stockade.errors import InputError
from stockade.evidence.folder import CAPTURES, EVENTS, SEAL, check_folders
from stockade.evidence.seal import pinned_keys, read_seal
from stockade.evidence.timestamps import request_timestamp
from stockade.programme.gates.archive import (
    EVIDENCE,
    MANIFEST,
    PAGE,
    RECORDS,
    RESULTS,
    TIMESTAMP_SUFFIX,
    drafting,
    pack,
)
from stockade.programme.gates.overview import Overview, override_paths
from stockade.programme.gates.records import (
    RECEIPT_SUFFIX,
    Input,
    Manifest,
    bundle_path,
    decision_path,
    sealed,
    set_aside,
    spelled,
)
from stockade.programme.plans.logs import read_log
from stockade.programme.plans.verdict import judge
from stockade.spec.digests import file_digest


def result_name(result: Input) -> str:
    """Two results may share a name, and a path may lead out of the plan's folder."""
    return f"{RESULTS}/{result.digest[7:19]}-{_portable(Path(result.path).name)}"


def is_log(result: Input) -> bool:
    return not result.path.lower().endswith(RECEIPT_SUFFIX)


def make_bundle(
    plan_path: Path, overview: Overview, page: str, evidence: Sequence[Path] = (), authority: str | None = None
) -> Path:
    """What is gone or changed is left out, for verifying to name. `authority` is the URL to ask for a timestamp."""
    check_folders(evidence)
    if doubted := [each for each in overview.statuses if not each.decision and each.state != "missing"]:
        raise InputError(
            f"The record of {doubted[0].phase} is {doubted[0].state}: {doubted[0].detail}.",
            "Run `stockade gate` again on the host that made the runs, and bundle there.",
        )
    if not any(each.decision for each in overview.statuses):
        raise InputError(f"{plan_path} has no decision to bundle.", "Run `stockade gate` on it first.")
    path = bundle_path(plan_path)
    with drafting(path) as zipped:
        files = {PAGE: pack(zipped, PAGE, iter([page.encode()]))}
        sources = dict(_sources(plan_path, overview, evidence))
        signers = {read_seal(source).key for name, source in sources.items() if _is_seal(name)}
        for name, source in sources.items():
            files[name] = pack(zipped, name, _chunks(source))
        manifest = Manifest(
            plan=overview.plan.record(),
            gates=overview.plan.gates,
            states={each.phase: each.state for each in overview.statuses},
            decisions={each.phase: each.digest for each in overview.statuses if each.digest},
            files=files,
            hosts={key: host for key, host in pinned_keys().items() if key in signers},
        )
        zipped.writestr(MANIFEST, stated := spelled(sealed(manifest)))
        if authority:
            zipped.writestr(MANIFEST + TIMESTAMP_SUFFIX, request_timestamp(stated, authority))
        set_aside(path)  # it may carry signatures
    return path


def _sources(plan_path: Path, overview: Overview, evidence: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    results: dict[Input, None] = {}
    for decision in (each.decision for each in overview.statuses if each.decision):
        yield f"{RECORDS}/{decision.phase}.json", decision_path(plan_path, decision.phase)
        results |= dict.fromkeys(decision.inputs)
    for path in override_paths(plan_path):
        yield f"{RECORDS}/{_portable(path.name)}", path
    for result in results:
        path = plan_path.parent / result.path
        if os.path.isfile(path) and file_digest(path) == result.digest:
            yield result_name(result), path
            for run in judge(read_log(path), evidence).evidence if is_log(result) else ():
                if run.key:
                    yield from _run_files(Path(run.folder))


def _is_seal(name: str) -> bool:
    return name.split("/")[::2] == [EVIDENCE, SEAL]


def _run_files(folder: Path) -> Iterator[tuple[str, Path]]:
    run = _portable(read_seal(folder / SEAL).run)  # the folder may have been renamed
    for path in (folder / SEAL, folder / EVENTS, *sorted((folder / CAPTURES).glob("*"))):
        if path.is_file():
            yield "/".join([EVIDENCE, run, *map(_portable, path.relative_to(folder).parts)]), path


def _portable(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9._+-]|^\.", "_", name[-200:])


def _chunks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from iter(lambda: file.read(1 << 20), b"")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.", "Bundle as root, or as the user who made the runs.") from None
