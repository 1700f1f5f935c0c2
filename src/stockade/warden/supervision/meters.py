"""Counts what a cell or a run has used against its budgets."""

from collections import Counter, deque
from typing import NamedTuple

from stockade.spec.policy.budgets import Budgets, RunBudgets

REPORTED = ("tokens", "tool_calls")  # the harness's word: the warden cannot see them


class Overrun(NamedTuple):
    budget: str
    scope: str  # cell, run or user
    limit: float
    used: float

    def __str__(self) -> str:
        unit = " s" if self.budget == "wall_clock" else ""
        source = ", as the harness reports" if self.budget in REPORTED else ""
        if self.scope == "user":
            return f"the host's `budgets.run.{self.budget}` of {self.limit:.15g}, shared by your runs, ran out{source}"
        return f"the {self.scope}'s `{self.budget}` budget of {self.limit:.15g}{unit} ran out{source}"


class Meter:
    def __init__(self, budgets: Budgets | RunBudgets, scope: str = "cell") -> None:
        self.budgets, self._scope = budgets, scope
        self.used: Counter[str] = Counter()
        self.elsewhere: Counter[str] = Counter()  # what the run's parts on other nodes have used
        self._minute: deque[float] = deque()

    def overrun(self, budget: str, used: float) -> Overrun:
        return Overrun(budget, self._scope, getattr(self.budgets, budget), used)

    def add(self, budget: str, amount: int) -> Overrun | None:
        self.used[budget] += amount
        found = self.overrun(budget, self.used[budget] + self.elsewhere[budget])
        return found if found.used > found.limit else None

    def last_minute(self, now: float) -> int:
        while self._minute and self._minute[0] <= now - 60:
            self._minute.popleft()
        return len(self._minute)

    def command(self, now: float) -> Overrun | None:
        self._minute.append(now)
        rate = self.overrun("commands_per_minute", self.last_minute(now) + self.elsewhere["commands_per_minute"])
        return self.add("commands", 1) or (rate if rate.used > rate.limit else None)


class Bucket:
    """Lets a burst through, and then a steady rate."""

    def __init__(self, burst: int, per_second: float) -> None:
        self._burst, self._per_second = burst, per_second
        self._level, self._filled = float(burst), 0.0

    def take(self, now: float) -> bool:
        self._level = min(self._burst, self._level + (now - self._filled) * self._per_second)
        self._filled = now
        if self._level < 1:
            return False
        self._level -= 1
        return True
