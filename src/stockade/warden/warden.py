"""What the warden holds while it lives."""

from typing import Any

from stockade.cell.cell import Cell
from stockade.errors import CellDiedError, HostError, InputError
from stockade.evidence.holds import read_hold
from stockade.spec.home import Home
from stockade.spec.policy.ceiling import under_ceiling
from stockade.spec.policy.host_policy import read_host_policy
from stockade.spec.policy.policy import Policy
from stockade.warden.ledger import Ledger
from stockade.warden.memory import Memory
from stockade.warden.principal import Principal
from stockade.warden.remains import Remains
from stockade.warden.run import LiveRun
from stockade.warden.supervision.allowance import Allowance


class Warden:
    def __init__(self, home: Home) -> None:
        self.home = home
        self.ledger = Ledger(home)
        self.memory = Memory()
        self.remains = Remains(home)
        self.swept_at_start: dict[str, Any] = {}  # for the first `gc`, which may be what started this warden
        self.runs: dict[str, LiveRun] = {}
        self._allowances: dict[int, Allowance] = {}

    @property
    def cells(self) -> dict[str, Cell]:
        return {cell.id: cell for run in self.runs.values() for cell in run.cells.values()}

    def limit(self, policy: Policy) -> tuple[Policy, list[str]]:
        """A client's policy under the host's ceiling, if there is one, and what that took from it."""
        ceiling = read_host_policy(self.home)
        return under_ceiling(policy, ceiling) if ceiling else (policy, [])

    def require_in_use(self, caller: Principal) -> None:
        """Those on the host itself may still start cells, since they have to find out what happened."""
        if caller.is_remote and (held := read_hold(self.home)):
            fix = "Find out what happened. If the host is sound, run `sudo stockade hosts clear` on it."
            raise HostError(f"This host is out of use: {held.reason}.", fix)

    def allowance(self, caller: Principal) -> Allowance:
        """Root's has no limit, since root can change the ceiling."""
        if caller.is_root:
            return Allowance()
        if caller.uid not in self._allowances:
            self._allowances[caller.uid] = Allowance(self.home.path / "allowances" / f"{caller.uid}.json")
        self._allowances[caller.uid].limit_to((read_host_policy(self.home) or Policy()).budgets.run)
        return self._allowances[caller.uid]

    def find_run(self, name: str, caller: Principal) -> LiveRun:
        if (run := self.runs.get(name)) and caller.may_use(run.uid) and not run.closing:
            return run
        raise InputError(f"You have no open run {name}.", "`stockade ps` lists what is running.")

    def find_cell(self, name: str, caller: Principal) -> tuple[LiveRun, Cell]:
        for run in self.runs.values():
            if caller.may_use(run.uid):
                if name in run.cells:
                    return run, run.cells[name]
                if name in run.gone:
                    raise run.gone[name]
        raise CellDiedError(f"You have no live cell {name}.", "`stockade ps` lists what is running.")
