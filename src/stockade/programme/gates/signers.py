"""Whether the people whom a plan names have signed its bundle, and whether that bundle is of the case as it stands."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stockade.errors import InputError
from stockade.evidence.seal import host_key
from stockade.evidence.signatures import signer_of
from stockade.programme.gates.archive import DamagedBundleError, open_archive
from stockade.programme.gates.records import Manifest, bundle_path
from stockade.programme.gates.status import PhaseStatus
from stockade.spec.plan.gates import fingerprint
from stockade.spec.plan.plan import Plan


@dataclass(frozen=True)
class SignOff:
    name: str
    fingerprint: str
    signed: bool
    detail: str


def sign_offs(plan_path: Path, plan: Plan, statuses: Sequence[PhaseStatus], key: str | None = None) -> list[SignOff]:
    """`statuses` include every required phase."""
    if not plan.gates.signers:
        return []
    path = bundle_path(plan_path)
    try:
        keys, problem = _signing_keys(path, plan, statuses, key or host_key())
    except DamagedBundleError as error:
        keys, problem = set(), f"{path.name} is damaged: {error}"
    except InputError as error:  # an override must still be possible
        keys, problem = set(), error.message.rstrip(".")
    wanted = {name: fingerprint(public_key) for name, public_key in plan.gates.signers.items()}
    return [
        SignOff(name, each, each in keys, f"signed {path.name}" if each in keys else problem)
        for name, each in wanted.items()
    ]


def _signing_keys(path: Path, plan: Plan, statuses: Sequence[PhaseStatus], key: str) -> tuple[set[str | None], str]:
    """Their fingerprints, and what to say of a signer who is not among them."""
    if not path.is_file():
        return set(), "there is no bundle: make one with `stockade evidence bundle`"
    with open_archive(path) as archive:
        opened = archive.manifest(key)
        if not isinstance(manifest := opened.record, Manifest):
            return set(), f"the manifest of {path.name} does not verify: {opened.problem or 'it is another record'}"
        if manifest.plan.digest != plan.record().digest:
            return set(), f"the plan has changed since {path.name} was made"
        for each in statuses:
            if each.phase not in plan.gates.require:
                continue
            if manifest.decisions.get(each.phase) != each.digest:
                return set(), f"{path.name} holds another decision on {each.phase}"
            if each.state == "pass" != (then := manifest.states.get(each.phase)):  # its signers were shown no pass
                return set(), f"{each.phase} was {then} when {path.name} was made"
        keys = {signer_of(archive.manifest_bytes, archive.read(name)) for name in archive.signatures}
    return keys, f"{path.name} has no signature by their key"
