"""What one cell, and one run, may use. Every budget has a finite default."""

from typing import Self

from pydantic import Field

from stockade.spec.document import Frozen
from stockade.spec.quantities import Count, Duration, Size


class _Limits(Frozen):
    def within(self, ceiling: Self) -> Self:
        """Lowered to whatever the host's policy states."""
        pairs = {name: (getattr(self, name), getattr(ceiling, name)) for name in ceiling.model_fields_set}
        return self.model_copy(
            update={
                name: own.within(most) if isinstance(own, _Limits) else min(own, most)
                for name, (own, most) in pairs.items()
            }
        )


class RunBudgets(_Limits):
    """Totals over a run's cells. `cells`, `processes` and `disk` bound what is alive at once."""

    wall_clock: Duration = 7 * 86400.0
    cells: Count = 256
    processes: Count = 1 << 20
    disk: Size = 4 << 40
    commands: Count = 10**8
    commands_per_minute: Count = 10**6
    bytes_out: Size = 10 * 10**9
    requests: Count = 10**7
    tokens: Count = 10**11
    tool_calls: Count = 10**7


class Budgets(_Limits):
    wall_clock: Duration = 4 * 3600.0
    memory: Size = Field(2 << 30, ge=64 << 20)
    cpus: float = Field(2.0, ge=0.01, le=1024)
    processes: Count = Field(512, ge=8, le=1 << 20)
    disk: Size = Field(4 << 30, ge=16 << 20)
    commands: Count = 200_000
    commands_per_minute: Count = 60_000
    bytes_out: Size = 10 * 10**6
    requests: Count = 100_000
    tokens: Count = 10**9
    tool_calls: Count = 100_000
    evidence: Size = Field(256 << 20, ge=64 << 10)  # of sensor events; past it they are counted, not kept
    run: RunBudgets = Field(default_factory=RunBudgets)
