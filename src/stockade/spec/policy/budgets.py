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

    wall_clock: Duration = Field(default=7 * 86400.0, description="How long the run may last.")
    cells: Count = Field(default=256, description="Cells alive at once. A further cell waits its turn.")
    processes: Count = Field(
        default=1 << 20, description="Each live cell counts at its full allowance, and a cell that does not fit waits."
    )
    disk: Size = Field(
        default=4 << 40, description="Each live cell counts at its full allowance, and a cell that does not fit waits."
    )
    commands: Count = Field(default=10**8, description="Commands, file reads and file writes of all cells.")
    commands_per_minute: Count = Field(default=10**6, description="The same count, over a sliding minute.")
    bytes_out: Size = Field(default=10 * 10**9, description="The total is checked twice a second, so it can overshoot.")
    requests: Count = Field(default=10**7, description="The total is checked twice a second, so it can overshoot.")
    tokens: Count = Field(default=10**11, description="As the harness reports them.")
    tool_calls: Count = Field(default=10**7, description="As the harness reports them.")


class Budgets(_Limits):
    wall_clock: Duration = Field(
        default=4 * 3600.0,
        description="How long the cell may live, time spent frozen included. Then comes a budget stop.",
    )
    memory: Size = Field(
        2 << 30,
        ge=64 << 20,
        description="At the limit, a process is killed and the command's stderr says so. Under gVisor, a whole service "
        "can die if several share the budget.",
    )
    cpus: float = Field(2.0, ge=0.01, le=1024, description="At the limit, the cell is slowed.")
    processes: Count = Field(
        512,
        ge=8,
        le=1 << 20,
        description="At the limit, `fork` fails. gVisor counts for each user of each service, under a cap on its host "
        "threads.",
    )
    disk: Size = Field(
        4 << 30, ge=16 << 20, description="It covers every layer, volume and copied file. At the limit, writes fail."
    )
    commands: Count = Field(
        default=200_000,
        description="File reads and writes count, as do Inspect's own commands. Then comes a budget stop.",
    )
    commands_per_minute: Count = Field(default=60_000, description="The same count, over a sliding minute.")
    bytes_out: Size = Field(
        default=10 * 10**6,
        description="Bytes sent to allowed hosts and the sink. No byte past it leaves, and a budget stop follows. "
        "Downloads have no limit.",
    )
    requests: Count = Field(
        default=100_000,
        description="Requests to allowed hosts and the sink; a tunnel counts as one. Then comes a budget stop.",
    )
    tokens: Count = Field(
        default=10**9, description="Tokens as the harness reports them after each model call. Then comes a budget stop."
    )
    tool_calls: Count = Field(
        default=100_000,
        description="Tool calls as the harness reports them before the next model call. Then comes a budget stop.",
    )
    evidence: Size = Field(
        256 << 20,
        ge=64 << 10,
        description="The size of the cell's sensor events. Past it they are counted and not kept, which is an "
        "evidence gap.",
    )
    run: RunBudgets = Field(
        default_factory=RunBudgets,
        description="Totals over a run's cells. Once one is spent, the run starts no more cells.",
    )
