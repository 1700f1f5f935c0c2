"""Which of a cell's observations go into its run's record, and in what form."""

from collections import Counter, defaultdict

from stockade.evidence.chain import now_ns
from stockade.evidence.events import Fields
from stockade.evidence.minimise import minimise
from stockade.evidence.packing import BRIEF, PACKED, Pack, counts_of, spelled_out
from stockade.warden.supervision.meters import Bucket
from stockade.warden.supervision.record import Record

BURST_EVENTS, EVENTS_PER_SECOND = 20_000, 2000  # of each kind that is not packed, so that one cannot hide another
# An ordinary command's events each get a line, as does the first run of each program. Busy work's are packed.
PLAIN_EVENTS, PLAIN_PROGRAMS, QUIET_S = 24, 256, 10
PACK_S = 10  # the longest that a packed event waits to be written
_PACKABLE = frozenset(
    {"process.exec", "process.fork", "process.exit", BRIEF, "file.change", "privilege.change", "resource.create"}
)


class CellRecord:
    def __init__(self, record: Record, cell: str, budget_bytes: int) -> None:
        self._record, self._cell, self._bytes_left = record, cell, budget_bytes
        self.counts: Counter[str] = Counter()  # of all that was observed
        self.dropped = 0
        self._unreported: Counter[str] = Counter()
        self._buckets: defaultdict[str, Bucket] = defaultdict(lambda: Bucket(BURST_EVENTS, EVENTS_PER_SECOND))
        self._pack: Pack | None = None
        self._plain_left, self._busy_at = PLAIN_EVENTS, 0.0
        self._programs: set[object] = set()

    def keep(self, kind: str, ring: str, fields: Fields, now: float, *, wanted: bool) -> int | None:
        """Returns the event's number, if it has a record of its own. A `wanted` one has, whatever the budget."""
        counts = counts_of(kind, fields)
        for name, count in counts.items():
            self.counts[name] += count
        if kind == "command" or now - self._busy_at > QUIET_S:
            self._plain_left = PLAIN_EVENTS
        is_packed = kind in _PACKABLE and not self._is_plain(kind, fields, sum(counts.values()), now)
        if wanted or self._bytes_left > 0:
            if is_packed and not wanted:
                self._add_to_pack(kind, ring, fields)
                return None
            if wanted or self._buckets[kind].take(now):
                return self._write(kind, ring, fields, is_free=wanted)
        self._unreported.update(counts)
        self.dropped += sum(counts.values())
        return None

    def flush(self) -> None:
        if pack := self._pack:
            self._pack = None
            del self._record.before_next[self._cell]
            self._add(PACKED, "warden", pack.fields(), is_free=False)

    def tick(self) -> None:
        """Write what has waited long enough, and say what was left out."""
        if self._pack and now_ns() - self._pack.since_ns > PACK_S * 10**9:
            self.flush()
        if self._unreported:
            counts, self._unreported = dict(self._unreported), Counter()
            reason = "the cell's `evidence` budget is spent" if self._bytes_left <= 0 else "they came too fast"
            self._record.add(self._cell, "dropped", {"counts": counts, "reason": reason})

    def _is_plain(self, kind: str, fields: Fields, events: int, now: float) -> bool:
        self._plain_left -= events
        self._busy_at = now
        if kind == "process.exec" and fields.get("path") not in self._programs and len(self._programs) < PLAIN_PROGRAMS:
            self._programs.add(fields.get("path"))
            return True
        return self._plain_left >= 0

    def _write(self, kind: str, ring: str, fields: Fields, is_free: bool) -> int | None:
        self.flush()
        seq = None
        for name, each in spelled_out(kind, fields):
            kept = minimise(each)
            kept.pop("alert", None)
            written = self._add(name, ring, kept, is_free)
            seq = written if name == kind else seq
        return seq

    def _add(self, kind: str, ring: str, fields: Fields, is_free: bool) -> int | None:
        before = self._record.chain.tip[2]
        seq = self._record.add(self._cell, kind, fields, ring=ring)
        self._bytes_left -= 0 if is_free else self._record.chain.tip[2] - before
        return seq

    def _add_to_pack(self, kind: str, ring: str, fields: Fields) -> None:
        time_ns = now_ns()
        if self._pack is None:
            self._pack = Pack(time_ns)
            self._record.before_next[self._cell] = self.flush
        self._pack.add(time_ns, kind, ring, fields)
        if self._pack.is_full(self._bytes_left):
            self.flush()
