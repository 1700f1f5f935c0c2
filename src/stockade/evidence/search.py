"""Finds the evidence that a log names, which may have been moved since the log was written."""

from collections.abc import Sequence
from pathlib import Path

from stockade.errors import InputError
from stockade.evidence.folder import EVENTS, SEAL
from stockade.evidence.verify import Verification, verify
from stockade.spec.hosts import evidence_homes

WHERE_FIX = "Name its folder with --evidence."


def find_evidence(
    run: str, recorded: Path, folders: Sequence[Path] = (), head: str | None = None
) -> tuple[Path, Verification] | None:
    """The first folder that holds the run, and how it verifies. None is a gap: it says nothing of tampering.

    Each of `folders` is the run's or the one above it. Then come the path in the log, this host's evidence,
    and the copies of other hosts'.
    """
    places = [place for folder in folders for place in (folder / run, folder)]
    refusal, nameless = None, None
    for place in [*places, recorded, *(home.evidence / run for home in evidence_homes())]:
        try:
            # A folder that was made for this run, and is still there, must hold it.
            is_its_own = (place.name == run and place.is_dir()) or (place == recorded and _holds_a_run(place))
            if not is_its_own and not _holds_a_run(place):
                continue
        except OSError as error:  # a later place may hold a copy
            refusal = refusal or InputError(f"{place}: {error.strerror}.", "Read it as root or as the user who ran it.")
            continue
        checked = verify(place, head=head, run=run)
        if is_its_own or checked.run == run:
            return place, checked
        if checked.run is None:  # too damaged to say whose it is, so it counts only if no other place holds the run
            nameless = nameless or (place, checked)
    if refusal and not nameless:
        raise refusal
    return nameless


def _holds_a_run(folder: Path) -> bool:
    return (folder / EVENTS).exists() or (folder / SEAL).exists()
