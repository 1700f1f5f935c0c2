"""Verifies a bundle by itself and the keys that an auditor supplies. Nothing else on this machine counts."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from cryptography import x509

from stockade.errors import HostError
from stockade.evidence.signatures import check_allowed_signers, principal_of, signer_of
from stockade.evidence.timestamps import is_timestamp_of, read_authority, time_of
from stockade.programme.gates.archive import (
    EVIDENCE,
    MANIFEST,
    RECORDS,
    TIMESTAMP_SUFFIX,
    Archive,
    DamagedBundleError,
    open_archive,
    signature_name,
)
from stockade.programme.gates.bundling import is_log, result_name
from stockade.programme.gates.records import Decision, Manifest, Override, open_record
from stockade.programme.plans.logs import read_log
from stockade.programme.plans.verdict import judge
from stockade.spec.plan.gates import fingerprint

_SIGNATURE_OF = "the signature of "
_Whose = dict[str, str]  # a signature's file -> who made it


@dataclass(frozen=True)
class Part:
    name: str
    state: Literal["whole", "broken", "missing", "unchecked"]
    detail: str

    @property
    def is_awaited(self) -> bool:
        return self.state == "missing" and self.name.startswith(_SIGNATURE_OF)


@dataclass(frozen=True)
class Checked:
    parts: list[Part]
    manifest: Manifest | None = None
    manifest_bytes: bytes = field(default=b"", repr=False)

    @property
    def state(self) -> Literal["whole", "broken", "incomplete"]:
        states = {part.state for part in self.parts}
        return "broken" if "broken" in states else "incomplete" if "missing" in states else "whole"


def verify_bundle(path: Path, key: str, allowed_signers: Path | None = None, authority: Path | None = None) -> Checked:
    """`key` is the host's. `authority` holds the certificates that a timestamp must chain to."""
    roots = read_authority(authority) if authority else None
    if allowed_signers:
        check_allowed_signers(allowed_signers)
    try:
        with open_archive(path) as archive, tempfile.TemporaryDirectory(prefix="stockade-bundle-") as folder:
            opened = archive.manifest(key)
            if not opened.stamp or not isinstance(manifest := opened.record, Manifest):
                return Checked([Part(MANIFEST, "broken", opened.problem or "it is another kind of record")])
            whose: _Whose = {}
            parts = [
                Part(MANIFEST, "whole", f"sealed at {opened.stamp.time} on {opened.stamp.host}"),
                *(faults := list(_unpack(archive, manifest, Path(folder)))),
                *_records(manifest, Path(folder), key, {part.name for part in faults}),
                *_signatures(archive, manifest, allowed_signers, whose),
                *_timestamps(archive, roots, whose),
            ]
            return Checked(list(dict.fromkeys(parts)), manifest, archive.manifest_bytes)
    except DamagedBundleError as error:
        return Checked([Part(path.name, "broken", str(error))])


def _unpack(archive: Archive, manifest: Manifest, folder: Path) -> Iterator[Part]:
    """Yields only what is wrong."""
    if (size := sum(packed.size_bytes for packed in manifest.files.values())) > shutil.disk_usage(folder).free:
        fix = "Set TMPDIR to a folder with more room."
        raise HostError(f"{archive.path} unpacks to {size:,} bytes, more than is free in {folder.parent}.", fix)
    for name, packed in manifest.files.items():
        if name not in archive.names:
            yield Part(name, "broken", "it was removed from the bundle")
        elif not archive.unpack(name, packed, folder):
            yield Part(name, "broken", "it was changed after the bundle was sealed")
    for name in sorted(archive.names - {MANIFEST, *manifest.files, *archive.signatures_and_timestamps}):
        yield Part(name, "broken", "it was added after the bundle was sealed")


def _records(manifest: Manifest, folder: Path, key: str, faulty: set[str]) -> Iterator[Part]:
    """`faulty` files have been named already."""
    decisions = []
    decided = [phase for phase, state in manifest.states.items() if state != "missing"]
    for phase in dict.fromkeys([*manifest.decisions, *decided, *manifest.gates.require]):
        if (name := f"{RECORDS}/{phase}.json") not in manifest.files:
            yield Part(name, "missing", f"no decision on {phase} is in the bundle")
        elif name not in faulty:
            opened, state = open_record(folder / name, key), manifest.states.get(phase)
            sealed = opened.stamp and opened.stamp.digest == manifest.decisions.get(phase)
            if not (sealed and isinstance(decision := opened.record, Decision) and decision.phase == phase):
                yield Part(name, "broken", opened.problem or "another record was put in its place")
            elif state not in (decision.outcome, "stale"):
                yield Part(name, "broken", f"it says {decision.outcome}, and the manifest says {state}")
            else:
                decisions.append(decision)
                yield Part(name, "whole", decision.outcome + ", and stale when it was bundled" * (state == "stale"))
    yield from _overrides(manifest, decisions, folder, key, faulty)
    for result in dict.fromkeys(result for decision in decisions for result in decision.inputs):
        if not (packed := manifest.files.get(name := result_name(result))):
            yield Part(result.path, "missing", "a decision read it, but it had gone or changed before it was bundled")
        elif packed.digest != result.digest:
            yield Part(name, "broken", "it is not the result that the decision read")
        elif name not in faulty:
            yield from _log(name, folder, key, manifest) if is_log(result) else [_receipt(name, folder, key)]


def _overrides(
    manifest: Manifest, decisions: list[Decision], folder: Path, key: str, faulty: set[str]
) -> Iterator[Part]:
    """A decision names those of the runs that it read, so removing an override's own record hides nothing."""
    unlisted = {each.record: each for decision in decisions for each in decision.overrides}
    for name in (name for name in manifest.files if name.startswith(f"{RECORDS}/override-") and name not in faulty):
        opened = open_record(folder / name, key)
        if opened.stamp and isinstance(override := opened.record, Override):
            unlisted.pop(opened.stamp.digest, None)
            yield Part(name, "whole", f"{override.by} overrode {', '.join(override.overridden)}: {override.reason}")
        else:
            yield Part(name, "broken", opened.problem or "another record was put in its place")
    for each in unlisted.values():
        said = f"{each.by} overrode {', '.join(each.gates)}: {each.reason}"
        yield Part("an override that only a decision tells of", "whole", said)


def _receipt(name: str, folder: Path, key: str) -> Part:
    opened = open_record(folder / name, key)
    return (
        Part(name, "whole", f"sealed at {opened.stamp.time}")
        if opened.stamp
        else Part(name, "broken", str(opened.problem))
    )


def _log(name: str, folder: Path, key: str, manifest: Manifest) -> Iterator[Part]:
    (evidence := folder / EVIDENCE).mkdir(exist_ok=True)
    verdict = judge(read_log(folder / name), [evidence], key, manifest.hosts)
    inside = [run for run in verdict.evidence if Path(run.folder).parent == evidence]
    scores = verdict.scores_held if inside == verdict.evidence else None
    if not scores:
        yield Part(name, "unchecked", "the decision read this very log, but no seal of its scores is in the bundle")
    elif scores.held:
        yield Part(name, "whole", scores.detail)
    else:
        yield Part(name, "broken" if scores.violated else "missing", scores.detail)
    for run in verdict.evidence:
        place = f"{EVIDENCE}/{Path(run.folder).name}"
        if run not in inside:  # even if it was found elsewhere on this machine
            yield Part(place, "missing", "a log names this run, but its evidence is not in the bundle")
        elif run.state == "whole":
            host = manifest.hosts.get(run.key or "")
            yield Part(place, "whole", f"{run.events} events" + f", signed by {host}" * bool(host))
        else:
            yield Part(place, "missing" if run.state == "unsealed" else "broken", str(run.problem))


def _signatures(archive: Archive, manifest: Manifest, allowed: Path | None, whose: _Whose) -> Iterator[Part]:
    named = {fingerprint(public_key): name for name, public_key in manifest.gates.signers.items()}
    counted = set()
    signed_for: dict[str, str] = {}  # a person in `allowed` -> the plan's signer whom they stand for
    for name in archive.signatures:
        signature = archive.read(name)
        if not (key := signer_of(archive.manifest_bytes, signature)):
            yield Part(name, "broken", "it is not a signature of this bundle")
            continue
        if name != signature_name(key):  # or one signature could be listed many times
            yield Part(name, "broken", f"it is a copy of the signature by {key}, under another name")
            continue
        principal = allowed and principal_of(archive.manifest_bytes, signature, allowed)
        known = [f"{principal} in {allowed}"] * bool(principal) + [f"{named.get(key)} in the plan"] * (key in named)
        whose[name] = principal or named.get(key, key)
        if principal and key in named and signed_for.setdefault(principal, named[key]) != named[key]:
            said = f"signed by {key}, but {principal} has already signed for {signed_for[principal]}"
            yield Part(name, "unchecked", said)
        elif principal or (known and not allowed):
            counted.add(key)
            yield Part(name, "whole", f"signed by {key}, who is {' and '.join(known)}")
        else:
            yield Part(name, "unchecked", f"signed by {key}, which {allowed or 'the plan'} does not name")
    for key in (key for key in named if key not in counted):
        yield Part(_SIGNATURE_OF + named[key], "missing", f"the plan requires one by {key}")
    if allowed and not counted and not named:
        yield Part("a signature", "missing", f"nobody in {allowed} has signed")


def _timestamps(archive: Archive, roots: list[x509.Certificate] | None, whose: _Whose) -> Iterator[Part]:
    vouched = False
    for stamped in archive.stamped:
        message = archive.manifest_bytes if stamped == MANIFEST else archive.read(stamped)
        raw = archive.read(name := stamped + TIMESTAMP_SUFFIX)
        what = "the bundle" if stamped == MANIFEST else f"the signature of {whose.get(stamped, 'nobody')}"
        if not is_timestamp_of(message, raw):
            yield Part(name, "broken", f"it is not a timestamp of {stamped}")
        elif not roots:
            yield Part(name, "unchecked", "anyone could have made it. Give the authority's certificate as --authority")
        elif time := time_of(message, raw, roots):
            vouched |= stamped == MANIFEST or stamped in whose
            yield Part(name, "whole", f"{what} existed at {time.isoformat(timespec='seconds')}")
        else:
            yield Part(name, "broken", "it was changed, or no authority in --authority signed it")
    if roots and not vouched:
        yield Part("a timestamp", "missing", "none by that authority is in the bundle")
