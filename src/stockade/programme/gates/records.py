"""The stored forms of a decision, an override, a receipt and a manifest, and how they are sealed and read back."""

import contextlib
import json
import os
import secrets
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, JsonValue, TypeAdapter, ValidationError

from stockade.assure.result import Advisory
from stockade.client.warden import ask_now
from stockade.errors import HostError, InputError
from stockade.evidence.seal import Stamp, replace_file, stamping_home
from stockade.spec.digests import digest_of, file_digest
from stockade.spec.document import Frozen
from stockade.spec.files import read_bytes
from stockade.spec.hosts import named_address
from stockade.spec.plan.gates import Gates, Overridden, Person, Phase, Reason
from stockade.spec.plan.plan import PlanRecord
from stockade.spec.plan.scope import PolicyScope, Scope
from stockade.spec.versions import check_version, doubt_of_version
from stockade.wire.gates import StampDigest

Outcome = Literal["pass", "fail", "gap"]
RECEIPT_SUFFIX = ".sealed.json"
MAX_RECORD_BYTES = 32 << 20


class Check(Frozen):
    claim: str
    outcome: Outcome
    observed: str
    command: str | None = None  # what would close a gap or a failure


class Input(Frozen):
    path: str  # from the plan's folder
    digest: str


class Decision(Frozen):
    version: Literal[1] = 1
    kind: Literal["decision"] = "decision"
    plan: str
    phase: Phase
    outcome: Outcome
    owner: Person
    reviewer: Person | None
    checks: tuple[Check, ...]
    criteria: dict[str, JsonValue]
    inputs: tuple[Input, ...]
    scope: Scope
    advisories: tuple[Advisory, ...] | None = None  # that the assurance raised. None: the record does not say
    overrides: tuple[Overridden, ...] = ()  # under which the logs that it read were made
    hosts: tuple[str, ...] = ()  # other than the machine that decided, whose assurance it read


class Override(Frozen):
    version: Literal[1] = 1
    kind: Literal["override"] = "override"
    plan: str
    by: Person
    reason: Reason
    overridden: dict[Phase, str]  # what was wrong with each gate
    scope: Scope


class Receipt(Frozen):
    """The result of assurance, of a drill or of `parity`, bound to the policy that was tested."""

    version: Literal[1] = 1
    kind: Literal["assurance", "drill", "parity"]
    scope: PolicyScope
    result: dict[str, Any]


def _inside(name: str) -> str:
    if {"", ".", ".."} & {*name.split("/")} or {*name} & {*"\\:\0"}:
        raise ValueError("expected a path inside the bundle")
    return name


class Packed(Frozen):
    digest: str
    size_bytes: int = Field(ge=0)


class Manifest(Frozen):
    """What a bundle holds. It is all that a reviewer's signature or a timestamp need cover."""

    version: Literal[1] = 1
    kind: Literal["bundle"] = "bundle"
    plan: PlanRecord  # the plan's own file may hold an API key
    gates: Gates
    states: dict[Phase, str]  # how each phase stood to the plan when the bundle was made
    decisions: dict[Phase, str]  # the digest that each record's seal covers
    files: dict[Annotated[str, AfterValidator(_inside)], Packed]
    hosts: dict[str, str] = Field(default_factory=dict)  # other hosts' names, by the key that their evidence has


Record = Decision | Override | Receipt | Manifest


@dataclass(frozen=True)
class Opened:
    """`record` is given only if it is whole."""

    state: Literal["whole", "broken", "unsealed"]
    problem: str | None = None
    record: Record | None = None
    stamp: Stamp | None = None
    is_foreign: bool = False  # it agrees with its own seal, and only the key is not the expected one


def folder_of(plan_path: Path) -> Path:
    return plan_path.with_suffix(".gates")


def decision_path(plan_path: Path, phase: Phase) -> Path:
    return folder_of(plan_path) / f"{phase}.json"


def solution_policy_path(plan_path: Path) -> Path:
    return folder_of(plan_path) / "solution.yaml"


def bundle_path(plan_path: Path) -> Path:
    return folder_of(plan_path) / "bundle.zip"


def sealed(record: Record) -> dict[str, Any]:
    """Raises HostError where the host's key is out of reach."""
    body, home = record.model_dump(mode="json"), stamping_home()
    if os.geteuid() != 0 and not named_address():
        return body | {"seal": asdict(ask_now(StampDigest(digest=digest_of(body))).stamp)}
    try:  # root can read the key, and need not start a warden to be told so
        home.path.mkdir(mode=0o755, parents=True, exist_ok=True)
        return body | {"seal": asdict(Stamp.issue(home, digest_of(body), os.geteuid()))}
    except OSError as error:
        raise HostError(f"Cannot use {home.path}: {error.strerror}.", "Set STOCKADE_HOME to a folder.") from None


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        fix = f"Make {path.parent} a folder that you can write to."
        raise InputError(f"Cannot write {path}: {error.strerror}.", fix) from None


def set_aside(path: Path) -> None:
    """What lay at `path` is kept, in `earlier`."""
    if path.exists():
        earlier = path.parent / "earlier"
        earlier.mkdir(exist_ok=True)
        path.rename(earlier / f"{path.stem}-{int(path.stat().st_mtime)}-{secrets.token_hex(2)}{path.suffix}")


def spelled(document: dict[str, Any]) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def keep(document: dict[str, Any], path: Path) -> None:
    with writing(path):
        set_aside(path)
        replace_file(path, spelled(document), 0o644)


def keep_receipt(receipt: Receipt, folder: Path) -> Path:
    document = sealed(receipt)
    keep(document, path := folder / f"{receipt.kind}-{document['seal']['digest'][7:15]}{RECEIPT_SUFFIX}")
    return path


def open_record(path: Path, key: str | None) -> Opened:
    """`key` must have signed it, if one is given. Layout is not signed, so line endings may change."""
    return parse_record(read_bytes(path, MAX_RECORD_BYTES), key, path)


def parse_record(raw: bytes, key: str | None, source: object) -> Opened:
    doubt = ""
    try:
        body = json.loads(raw, object_pairs_hook=_without_repeats)
        doubt = doubt_of_version(body.get("version"))
        seal = body.pop("seal")
        if seal is None:
            return Opened("unsealed", "it was written where no key could seal it")
        stamp = TypeAdapter(Stamp).validate_python(seal)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return Opened("broken", "it is not a sealed record" + doubt)
    if digest_of(asdict(stamp)) != digest_of(seal) or not stamp.is_genuine() or stamp.digest != digest_of(body):
        return Opened("broken", "it was changed after it was sealed" + doubt)
    if key not in (None, stamp.key):
        return Opened("broken", "another host's key sealed it", is_foreign=True)
    check_version(body, source)
    try:
        return Opened("whole", None, TypeAdapter(Record).validate_python(body), stamp)
    except ValidationError:
        return Opened("broken", "what was sealed is not a gate's record")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A person would read the first of two values, and the signature would cover the last."""
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return found


def altered_inputs(decision: Decision, plan_folder: Path) -> Iterator[str]:
    for each in decision.inputs:
        path = plan_folder / each.path
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            yield f"{each.path} is gone or unreadable"
        elif file_digest(path) != each.digest:
            yield f"{each.path} changed"
