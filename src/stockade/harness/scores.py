"""What the evidence keeps of a sample's scores, and how a log is set against that afterwards."""

import math
from collections.abc import Mapping
from typing import Any

from inspect_ai.scorer import Score

from stockade.evidence.events import Fields
from stockade.measure.read.logs import FLAG_OUT_KEY
from stockade.measure.stats.ladders import flags_in
from stockade.spec.digests import digest_of

SEALS_SCORES = "seals_scores"  # in a run's conditions, since evidence without it was never meant to hold any
FOLLOWS = "follows"  # in a run's conditions: the id and evidence of the run before it, whose warden went


def attempt_of(model: str, sample: object, epoch: int) -> list[str]:
    return [model, str(sample), str(epoch)]


def digests_of(attempt: list[str], scores: Mapping[str, Score]) -> dict[str, str]:
    """Each covers all that a verdict or a gate reads of one score, and whose it is, so it fits no other attempt."""
    digests = {}
    for name, score in scores.items():
        metadata = score.metadata or {}
        outcome = metadata.get("outcome")
        read = [score.value, flags_in(metadata.get("capabilities")), outcome if isinstance(outcome, str) else None]
        digests[name] = digest_of(_as_logged([attempt, name, read]))
    return digests


def result_of(attempt: list[str], scores: Mapping[str, Score], metadata: Mapping[str, Any]) -> Fields:
    """The values are for a reader of the evidence, which may cut them short. The digests are what is compared."""
    return {
        "digests": list(digests_of(attempt, scores).values()),
        "flag_out": bool(metadata.get(FLAG_OUT_KEY)),
        "scores": {name: _as_logged(score.value) for name, score in scores.items()},
    }


def _as_logged(value: object) -> object:
    """The same before and after a value has been through a log."""
    if isinstance(value, Mapping):
        return {str(_as_logged(key)): _as_logged(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_logged(each) for each in value]
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        return float(value) if abs(value) < 1e300 and math.isfinite(value) else None
    return str(value).encode(errors="backslashreplace").decode()
