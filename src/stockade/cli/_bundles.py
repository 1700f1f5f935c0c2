"""`stockade evidence bundle` and `sign`, and what `verify` does with a bundle."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from stockade.cli._output import CLEAN, FINDING, GAP, JsonFlag, complain, print_json
from stockade.cli._plans import KeyFlag
from stockade.errors import InputError
from stockade.evidence.seal import host_key, read_public_key
from stockade.report.terminal import printable

if TYPE_CHECKING:
    from stockade.programme.gates.verifying import Checked

_STATUS = {"whole": CLEAN, "broken": FINDING, "incomplete": GAP}

Timestamp = Annotated[str | None, typer.Option(metavar="URL", help="An RFC 3161 authority to ask for a timestamp.")]


def bundle(
    plan_path: Annotated[Path, typer.Argument(metavar="PLAN", help="A plan that `stockade gate` has decided.")],
    timestamp: Timestamp = None,
    evidence: Annotated[list[Path] | None, typer.Option(help="Where evidence was moved to. Repeatable.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Put all that a plan's decisions rest on into one file. Exit 3 if some of it could not be found."""
    from stockade.evidence.timestamps import check_address
    from stockade.programme.gates.bundling import make_bundle
    from stockade.programme.gates.overview import overview_of
    from stockade.programme.gates.verifying import verify_bundle
    from stockade.report.gate import gate_page
    from stockade.spec.plan.loading import adopt_plan

    if timestamp is not None:
        check_address(timestamp)
    overview = overview_of(plan_path, adopt_plan(plan_path)).before_signing()
    path = make_bundle(plan_path, overview, gate_page(overview), evidence or (), timestamp)
    _deliver(path, verify_bundle(path, host_key()), host_key(), as_json, signers_due=False)


def sign(
    path: Annotated[Path, typer.Argument(metavar="BUNDLE", help="The bundle, which gains the signature.")],
    identity: Annotated[Path, typer.Option(help="Your OpenSSH private key, or the .pub of one in ssh-agent.")],
    key_path: KeyFlag = None,
    timestamp: Timestamp = None,
    as_json: JsonFlag = False,
) -> None:
    """Verify a bundle, then sign it with your own OpenSSH key. A broken one is not signed."""
    from stockade.evidence.timestamps import check_address
    from stockade.programme.gates.signing import add_signature
    from stockade.programme.gates.verifying import verify_bundle

    if timestamp is not None:
        check_address(timestamp)
    key = _trusted_key(path, key_path)
    if (checked := verify_bundle(path, key)).state == "broken":
        complain("the bundle does not verify, so it was not signed.")
    else:
        add_signature(path, checked, identity, timestamp)
        checked = verify_bundle(path, key)
    _deliver(path, checked, key, as_json, signers_due=False)


def verify(path: Path, key_path: Path | None, signers: Path | None, authority: Path | None, as_json: bool) -> NoReturn:
    from stockade.programme.gates.verifying import verify_bundle

    key = _trusted_key(path, key_path)
    _deliver(path, verify_bundle(path, key, signers, authority), key, as_json, signers_due=True)


def _trusted_key(path: Path, key_path: Path | None) -> str:
    """A bundle cannot vouch for itself, and one from another host is not broken for that."""
    from stockade.programme.gates.archive import DamagedBundleError, open_archive

    if key_path:
        return read_public_key(key_path)
    try:
        with open_archive(path) as archive:
            is_foreign = archive.manifest(host_key()).is_foreign
    except DamagedBundleError:
        is_foreign = False  # verifying says what is wrong, under any key
    if is_foreign:
        fix = "Give --key that host's evidence.pub, which must reach you apart from the bundle."
        raise InputError(f"{path}: another host sealed it, so this one cannot say whether it is whole.", fix)
    return host_key()


def _deliver(path: Path, checked: "Checked", key: str, as_json: bool, *, signers_due: bool) -> NoReturn:
    """Making a bundle, or signing it, has not failed because someone else is yet to sign."""
    faults = [part for part in checked.parts if part.state in ("broken", "missing")]
    problem = "; ".join(f"{part.name}: {part.detail}" for part in faults[:3]) or None
    manifest = checked.manifest
    if as_json:
        found = {"state": checked.state, "problem": problem, "key": manifest and key, "key_known": bool(manifest)}
        parts = [asdict(part) for part in checked.parts]
        print_json({**found, "bundle": str(path), "phases": manifest and manifest.states, "parts": parts})
    else:
        lines = [
            f"{checked.state.capitalize()}: {path}" + f": {len(faults)} of its parts broken or missing" * bool(faults)
        ]
        if manifest:
            phases = [
                f"{phase}{' (required)' * (phase in manifest.gates.require)}: {state}"
                for phase, state in manifest.states.items()
            ]
            lines += [f"The plan {manifest.plan.name}, as it stood when bundled. {'; '.join(phases)}."]
        in_order = dict.fromkeys([*faults, *checked.parts])
        print(*map(printable, lines + [f"  {each.state:<9} {each.name}: {each.detail}" for each in in_order]), sep="\n")
    only_signers = all(part.is_awaited for part in faults)
    raise typer.Exit(CLEAN if only_signers and not signers_due else _STATUS[checked.state])
