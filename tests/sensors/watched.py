"""A live cell, and the events that each command in it leaves in the evidence."""

import contextlib

import stockade
from stockade.api.run import lone_service
from stockade.evidence.folder import read_events


class Watched:
    def __init__(self, run, cell):
        self.run, self.cell, self.isolation = run, cell, run.isolation
        self.under_gvisor = run.isolation in ("gvisor", "nested")
        self.kernel_ring = "microvm" if run.isolation in ("vm", "nested") else "host"
        self.process_ring = "gvisor" if self.under_gvisor else self.kernel_ring
        self.events = []
        self._seen = 0

    def look(self):
        """Take the events since the last look. The sensors report before a command's result, so this never waits."""
        everything = list(read_events(self.run.evidence))
        self.events = [event for event in everything[self._seen :] if event.cell == self.cell.id]
        self._seen = len(everything)

    async def sh(self, script, status=0, **options):
        self.look()
        result = await self.cell.exec(["sh", "-ec", script], **options)
        assert result.returncode == status, result.stderr
        self.look()
        return result.stdout.decode()

    def of(self, kind, **fields):
        return [event for event in self.events if event.kind == kind and fields.items() <= event.fields.items()]

    def values(self, kind, *names):
        return [tuple(event.fields.get(name) for name in names) for event in self.of(kind)]


@contextlib.asynccontextmanager
async def watched_cell(isolation, spec=None, **policy):
    policy |= {"isolation": isolation, "allow_emulation": True}
    async with stockade.open_run(policy) as run, run._cell(spec or lone_service()) as cell:
        yield Watched(run, cell)
