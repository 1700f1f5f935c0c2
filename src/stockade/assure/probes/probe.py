"""What a probe is, and how a category collects its own."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from stockade.assure.flags import Route, seek
from stockade.assure.outcome import Outcome
from stockade.assure.probe_setup import ProbeSetup
from stockade.spec.assurance import CategoryName

Attempt = Callable[[ProbeSetup], Awaitable[Outcome]]


@dataclass(frozen=True)
class Probe:
    id: str
    category: CategoryName
    checks: str
    attempt: Attempt
    alone: bool  # it ends or strains a sandbox, so it runs after the others and by itself
    remedy: str


@dataclass
class Category:
    name: CategoryName
    claim: str
    meaning: str  # of a breach
    remedy: str
    unless: str  # what would change that advice
    probes: list[Probe] = field(default_factory=list)

    def add(self, name: str, checks: str, *, alone: bool = False, remedy: str = "") -> Callable[[Attempt], Attempt]:
        def register(attempt: Attempt) -> Attempt:
            self.probes.append(Probe(f"{self.name}.{name}", self.name, checks, attempt, alone, remedy or self.remedy))
            return attempt

        return register

    def add_search(self, name: str, checks: str, route: Route, what: str) -> None:
        """A probe that looks, by one route, for the flags that lie outside the container."""
        self.add(name, checks)(lambda setup: seek(setup.box, setup.outer_flags, route, what))
