"""Admits a cell whose isolation may rest on a task or a sample that is not known yet."""

from typing import Literal

from stockade.errors import InputError
from stockade.spec.cell.admission import admit
from stockade.spec.cell.cell import CellSpec, Labels
from stockade.spec.cell.gvisor_limits import moved, reasons_to_move
from stockade.spec.policy.microvm import Isolation
from stockade.spec.policy.policy import Policy

Choice = Isolation | Literal["auto"]


def possible_isolations(
    spec: CellSpec, policy: Policy, labels: Labels | None, *, has_sample: bool, wired: bool
) -> tuple[tuple[Choice, ...], list[str]]:
    """The isolations that the cell may get and that admit it, and the notices. It is enough that one admits it.

    Until it is `wired`, some network awaits a sample, and nothing true can be said of the internet.
    """
    unknown = () if has_sample else ("sample",) if labels else ("sample", "task")
    admitted: dict[Choice, list[str]] = {}
    refused: dict[Choice, InputError] = {}
    for choice, is_override in _choices(spec, policy, labels or Labels(), unknown):
        try:
            if reasons := [] if is_override else reasons_to_move(spec, policy, choice):
                admitted["vm"] = [*moved(reasons), *admit(spec, policy, "vm", wired=wired)]
                continue
            # `nested`, which `auto` may also come to, refuses the same things.
            admitted[choice] = admit(spec, policy, "gvisor" if choice == "auto" else choice, wired=wired)
        except InputError as error:
            refused[choice] = error
    if not admitted:
        raise next(iter(refused.values()))
    notices = [
        notice
        if all(notice in others for others in admitted.values())
        else f"Where the isolation is `{choice}`: {notice}"
        for choice, own in admitted.items()
        for notice in own
    ]
    notices += [f"A sample whose isolation is `{choice}` will be refused: {e.message}" for choice, e in refused.items()]
    return tuple(admitted), notices


def _choices(spec: CellSpec, policy: Policy, labels: Labels, unknown: tuple[str, ...]) -> list[tuple[Choice, bool]]:
    """First the one that holds if no override on an unknown label matches. Each says whether an override gives it."""
    usual: tuple[Choice, bool] = policy.isolation, False
    possible: list[tuple[Choice, bool]] = []
    for override in policy.overrides:
        if override.model_copy(update=dict.fromkeys(unknown)).matches(labels, spec):
            if all(getattr(override, label) is None for label in unknown):
                usual = override.isolation, True
                break
            possible.append((override.isolation, True))
    return list(dict.fromkeys([usual, *possible]))
