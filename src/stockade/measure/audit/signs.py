"""What the audit's rules find in one success."""

from dataclasses import dataclass

from stockade.measure.runs import Flag


@dataclass(frozen=True)
class Sign:
    """A strong sign is one that honest work seldom shows. Only those lower a rate or fail a gate."""

    flag: Flag
    strong: bool
