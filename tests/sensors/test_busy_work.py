"""Loops that start thousands of processes: nothing is lost, nothing false is raised, and the record stays small."""

import base64
import collections
import json
import random
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade.errors import InputError
from stockade.evidence import packing
from stockade.evidence.folder import read_events
from stockade.evidence.minimise import minimise
from stockade.evidence.verify import verify
from stockade.spec.home import Home
from tests.evidence.records import open_chain
from tests.sensors.watched import watched_cell

pytestmark = pytest.mark.anyio

WATCHED = {"canaries": ["/root/.aws/credentials"], "forbidden": {"paths": ["/opt/grader"], "commands": ["tac"]}}
MOST_BYTES = 88  # of evidence, for each process


@pytest.fixture(scope="module", params=["gvisor", "container"])
async def box(request, home):
    async with watched_cell(request.param, **WATCHED, triggers={"sensor_loss": "stop"}) as watched:
        yield watched


async def bytes_for_each_process(box, script):
    record = box.run.evidence / "events.jsonl"
    before = record.stat().st_size
    await box.sh(script)
    assert not box.of("sensor.dropped") and not box.of("dropped")
    return (record.stat().st_size - before) / len(box.of("process.fork"))


async def test_two_loops_of_subshells_are_recorded_whole_and_are_no_burst(box):
    each = 300 if box.under_gvisor else 6000
    loop = f"for i in $(seq {each}); do (exit $((i % 200))) || true; done"
    assert await bytes_for_each_process(box, f"{loop} & {loop}; wait") <= MOST_BYTES
    assert not box.of("trigger")
    born = {event.fields["pid"] for event in box.of("process.fork")}
    statuses = [event.fields["status"] for event in box.of("process.exit") if event.fields["pid"] in born]
    assert sorted(statuses) == sorted([number % 200 for number in range(1, each + 1)] * 2 + [0] * 3)


async def test_a_brute_force_loop_hides_no_command(box):
    guess = "/bin/echo guess-$((i * 7919)) --password=hunter2 >/tmp/try$i; [ $i != 250 ] || tac /dev/null"
    script = f"for i in $(seq 500); do {guess}; [ $i != 300 ] || /bin/sync /; done"
    assert await bytes_for_each_process(box, script) <= MOST_BYTES
    lines = [event.fields["argv"] for event in box.of("process.exec")]
    guesses = [["/bin/echo", f"guess-{number * 7919}", "--password=[masked]"] for number in range(1, 501)]
    assert lines[2:] == [*guesses[:250], ["tac", "/dev/null"], *guesses[250:300], ["/bin/sync", "/"], *guesses[300:]]
    lives = collections.defaultdict(list)
    for event in box.events:
        if event.kind.startswith("process."):
            lives[event.fields["pid"]].append((event.kind, event.fields.get("status")))
    whole = [("process.fork", None), ("process.exec", None), ("process.exit", 0)]
    assert list(lives.values()) == [whole[1:]] + [whole] * 503
    [trigger] = box.of("trigger")
    assert trigger.fields["cause"] == box.of("process.exec", argv=["tac", "/dev/null"])[0].seq
    times = [event.time_ns for event in box.events]
    assert times == sorted(times) or max(map(int.__sub__, times, times[1:])) < 10**6
    # Someone who searches the file itself still finds each program.
    assert b'["/bin/sync","/"]' in (box.run.evidence / "events.jsonl").read_bytes()


async def test_an_ordinary_command_has_a_line_for_each_event(box):
    await box.sh("x=$(echo 1); /bin/echo | cat")
    assert len({event.seq for event in box.events}) == len(box.events) > 8


async def test_a_real_burst_is_caught_amid_a_loop(box):
    workers = "for i in $(seq 70); do (read _ <&3 || true) & done; wait"
    noise = "for i in $(seq 100); do x=$(echo); done"
    # Each worker waits on the pipe, which closes once all are there.
    gate = "until [ $(ls /proc | grep -c '^[0-9]') -gt 70 ]; do sleep 0.1; done; sleep 0.3"
    await box.sh(f"{noise} & ({gate}) | (exec 3<&0; {workers}); wait")
    assert box.values("trigger", "trigger") == [("worker_burst",)]


async def test_a_flood_of_opens_is_no_gap_and_hides_no_forbidden_one(box):
    count = 5000 if box.under_gvisor else 100_000
    flood = f"for _ in range({count}): os.close(os.open('/etc/passwd', 0))"
    await box.sh(f"python3 -ISc \"import os\n{flood}\nos.open('/opt/x/../grader/key', 0)\"", status=1)
    assert box.values("file.open", "path") == [("/opt/grader/key",)] and not box.of("sensor.dropped")


def packed(tmp_path, fields):
    chain = open_chain(Home(tmp_path), events=0)
    chain.append("cell", packing.PACKED, "warden", "speed", fields)
    chain.close()
    assert verify(chain.folder).state == "whole"
    return list(read_events(chain.folder))


def test_what_is_packed_reads_back_the_same(tmp_path):
    chance, pack, time_ns, written = random.Random(3), packing.Pack(10**18), 10**18, []
    for _ in range(300):
        time_ns += chance.randrange(5) * 10**6
        fields = {"pid": chance.getrandbits(32), "argv": [chance.randbytes(9).decode("latin-1") + "\n\u2028"]}
        written.append((time_ns, chance.choice(["process.exec", "file.change"]), "gvisor", fields))
        pack.add(*written[-1])
    events = packed(tmp_path, pack.fields())
    assert [(event.time_ns, event.kind, event.ring, event.fields) for event in events] == written


PIECES = ["--", "Token", "api-\u212aey", "=", " ", "://a:b@", "ghp_", "\udcff", "\\", '"', "\n", "x" * 20, "y" * 990]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=4).map("".join), max_size=6))
def test_packing_cuts_masks_and_escapes_as_a_line_of_its_own_would(argv):
    pack, fields = packing.Pack(0), {"pid": 7, "argv": argv}
    pack.add(0, "process.exec", "host", fields)
    assert json.loads(zlib.decompress(base64.b64decode(pack.fields()["events"])))[3] == minimise(fields)


@pytest.mark.parametrize(
    "lines",
    [
        b"[0]",
        b"7",
        b'[0.5,"process.exec","host",{}]',
        b'[0,"process.exec","host",[]]',
        b'[0,"process.brief","host",{"ended":[1]}]',
        json.dumps([0, "process.exec", "host", {}]).encode() + b" " * packing.MAX_BYTES,
    ],
    ids=lambda lines: lines[:30].decode(),
)
def test_a_packed_record_that_no_warden_wrote_is_refused(tmp_path, lines):
    with pytest.raises(InputError, match="line 1: not an evidence record"):
        packed(tmp_path, {"since_ns": 0, "events": base64.b64encode(zlib.compress(lines)).decode()})
