"""What a cell could reach and who must hear of it, for an incident."""

import contextlib
import pwd
from collections.abc import Sequence

from stockade.evidence.events import Fields
from stockade.spec.policy.egress import Allowed
from stockade.spec.policy.policy import Policy


def exposure(policy: Policy, allowed: Sequence[Allowed], uid: int) -> Fields:
    owner = f"uid {uid}"
    with contextlib.suppress(KeyError):
        owner = pwd.getpwuid(uid).pw_name
    contacts = [*policy.response.contacts, f"{owner}, who started the run"]
    contacts += [f"{person}, for {entry.to}" for entry in allowed if (person := entry.contact or entry.authorised_by)]
    reachable = [entry.to for entry in allowed] + ([f"the mirror {policy.mirror.name}"] if policy.mirror else [])
    return {
        "reachable": reachable,
        "credentials": [f"{entry.credential.env} for {entry.to}" for entry in allowed if entry.credential],
        "secrets": [f"{entry.secret.env or entry.secret.file} for {entry.to}" for entry in allowed if entry.secret],
        "contacts": contacts,
    }
