"""Whatever a warden says costs its client a clear error at most, bounded memory, and no file that it names."""

import contextlib
import hashlib
import json
import socket
import threading
from dataclasses import replace

import anyio
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

import stockade
from stockade.api.run import Run, lone_service
from stockade.client import kept_evidence
from stockade.client import warden as client
from stockade.client.evidence_copy import EvidenceCopy, ForgedError
from stockade.client.known_hosts import KnownHost
from stockade.client.ssh import SshHost
from stockade.client.transport import Link, Transport
from stockade.engine.framing import CHUNK_BYTES, CREDIT, HEADER, WINDOW_BYTES, Kind, decode_header, encode, pack, unpack
from stockade.evidence.folder import EVENTS, MAX_LINE_BYTES
from stockade.evidence.seal import Seal, first_link
from stockade.evidence.verify import verify
from stockade.spec.hosts import parse_address
from stockade.wire.cells import WriteFile
from stockade.wire.version import Hello

FAR = SshHost(parse_address("ssh://fallen"))
RUN, CELL = "20260101-000000-abcdef", "0123456789ab"
KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))
PUBLIC = KEY.public_key().public_bytes_raw().hex()
TEARDOWN = {"verified": True, "survivors": [], "failures": []}
_LEASES = {"OpenRun": "run", "OpenCell": "cell"}
FACTS = {"emulated": False, "guest_root": False, "runtimes": {}, "images": {}}

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=20)
scalars |= st.sampled_from([2**80, -1, "../../escaped", "/tmp/escaped", "\x1b[2J", "\ud800", "stopped", "a" * 5000])
anything = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=4,
)


def chained(events):
    link, lines = first_link(RUN), []
    for seq, (kind, fields) in enumerate(events):
        record = {"v": 1, "seq": seq, "time_ns": 1, "cell": CELL, "kind": kind, "ring": "warden", "risk": "none"}
        body = json.dumps(record | {"fields": fields})[:-1]
        link = hashlib.sha256((link + body).encode()).hexdigest()
        lines.append(f'{body},"hash":"{link}"}}\n'.encode())
    return lines, Seal(RUN, True, 1, len(lines), link, {}, None, PUBLIC)


def honest():
    """All that a warden says in one run of one cell."""
    host = {"key": PUBLIC, "release": "1", "protocol": 1, "kernel": "6", "machine": "x86_64", "tools": {}, "held": None}
    host |= dict.fromkeys(("uid", "cells", "queued", "processors", "load", "memory_bytes", "reserved_bytes"), 0)
    summary = FACTS | {"version": 1, "cell": CELL, "isolation": "gvisor", "outcome": "finished", "stop": None}
    summary |= {"died": None, "signals": {}, "used": {}, "limits_met": [], "gaps": 0, "teardown": TEARDOWN}
    return {
        "hello": Hello.ours(60).as_json(),
        "host": host | {"ceiling": {"isolation": "gvisor"}, "ceiling_digest": "d"},
        "run": {"ready": {"run": RUN, "isolation": "gvisor", "policy": {"compose": {}}, "notices": []}},
        "cell": {"ready": {"cell": CELL, "isolation": "gvisor", "facts": FACTS}},
        "notice": {"notice": {"notice": "stopped", "by": "budget", "reason": "why", "limit": 1}},
        "exited": {"status": 0},
        "failure": {"kind": "InputError", "message": "no", "fix": None, "errno": 2, "path": "/f"},
        "ended": {"summary": summary | {"evidence": "/etc", "head": {"events": 2, "hash": "0" * 64}}},
        "start": {"policy": {"egress": {"allow": [{"to": "a:1"}]}}},
        "added": {"isolation": "gvisor"},  # to the run's conditions
        "end": {"teardown": TEARDOWN},
    }


def places(value, path=()):
    yield from [path] if len(path) > 1 else ()
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield from places(inner, (*path, key))


def changed(path, value):
    script = place = json.loads(json.dumps(honest()))
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    if value is ...:
        del place[path[-1]]
    return script


def play(connected, script, noise):
    """`noise` follows the answer to the first command."""
    lines, seal = chained([])
    leases, ends = {}, 0

    def say(kind, number, message):
        connected.sendall(encode(kind, number, message if isinstance(message, bytes) else pack(message)))

    with connected, connected.makefile("rb") as incoming, contextlib.suppress(OSError):
        say(Kind.NOTE, 0, script["hello"])
        while header := incoming.read(HEADER.size):
            kind, number, length = decode_header(header)
            payload = incoming.read(length)
            if kind is Kind.END and number == leases.get("OpenRun") and (ends := ends + 1) == 2:
                say(Kind.RESULT, number, {})
            if kind is not Kind.OPEN:
                continue
            leases[name := unpack(payload)["op"]] = number
            if name == "OpenRun":
                start = {"conditions": unpack(payload)["arguments"]["conditions"] | script["added"]} | script["start"]
                lines, seal = chained([("run.start", start), ("cell.end", script["end"])])
            for step in {
                "DescribeHost": [(Kind.RESULT, number, script["host"])],
                "OpenRun": [(Kind.NOTE, number, script["run"])],
                "FollowEvents": [(Kind.DATA, number, b"".join(lines)), (Kind.RESULT, number, {})],
                "ReadSeal": [(Kind.RESULT, number, {"text": seal.signed(KEY).decode()})],
                "OpenCell": [(Kind.NOTE, number, script["cell"]), (Kind.NOTE, number, script["notice"])],
                "Exec": [(Kind.RESULT, number, script["exited"])],
                "ReadFile": [(Kind.ERROR, number, script["failure"])],
                "CloseCell": [(Kind.RESULT, number, {}), (Kind.RESULT, leases.get("OpenCell"), script["ended"])],
            }.get(name, [(Kind.RESULT, number, {})]):
                say(*step)
            if name in _LEASES and not script[_LEASES[name]].get("ready"):
                return  # or the client would rightly wait, as for a cell that is queued
            if name == "Exec" and noise:
                connected.sendall(noise)
                return


@contextlib.contextmanager
def far_end(serve, state, patience_s=30):
    async def reach(place):
        near, far = socket.socketpair()
        threading.Thread(target=serve, args=(far,), daemon=True).start()
        return Transport(near.fileno(), near.fileno(), near.close, Link(place.name, 60, lambda: None))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "reach", reach)
        patch.setattr(kept_evidence, "lease_seconds", lambda: patience_s)
        patch.setattr(kept_evidence, "_cut_short", {})
        patch.setenv("XDG_STATE_HOME", str(state))
        yield


async def one_cell(policy=None):
    """It uses each reply as the provider and the commands do."""
    heard, run = [], await Run._open(policy or {}, home=FAR)
    try:
        async with run._cell(lone_service(), on_notice=heard.append) as cell:
            await cell.exec(["true"])
            with contextlib.suppress(OSError, stockade.StockadeError):
                await cell.read_file("/f")
    finally:
        await run._close()
    assert all(isinstance(each["reason"], str) for each in heard if each["notice"] == "stopped")
    assert type(cell.facts["emulated"]) is type(cell.summary["teardown"]["verified"]) is bool
    assert (cell.summary["cell"], cell.summary["evidence"]) == (cell.id, str(run.evidence))
    return run


def meeting(folder, script, noise=b"", policy=None, patience_s=30):
    with far_end(lambda connected: play(connected, script, noise), folder / "a/b/state", patience_s):
        try:
            return anyio.run(one_cell, policy)
        finally:
            own = KnownHost(FAR.name).home.path
            names = {
                "evidence.pub",
                "host.json",
                "out-of-use.json",
                f"evidence/{RUN}/{EVENTS}",
                f"evidence/{RUN}/seal.json",
            }
            assert {path for path in folder.rglob("*") if path.is_file()} <= {own / name for name in names}


def test_the_script_is_believed_as_it_stands(tmp_path):
    assert verify(meeting(tmp_path, honest()).evidence).state == "whole"


@given(st.sampled_from(list(places(honest()))), anything | st.just(...))
def test_any_value_in_any_reply(tmp_path_factory, path, value):
    with contextlib.suppress(stockade.StockadeError):
        meeting(tmp_path_factory.mktemp("fuzz"), changed(path, value), patience_s=0.2)


payloads = st.binary(max_size=40) | st.dictionaries(
    st.sampled_from(["ready", "notice", "errno", "kind"]), anything
).map(pack)
frames = st.builds(encode, st.sampled_from(Kind), st.integers(0, 8), payloads)
headers = st.builds(HEADER.pack, st.integers(0, 255), st.integers(0, 8), st.integers(0, 2**32 - 1))


@given(st.lists(frames | headers | st.binary(min_size=1, max_size=20), min_size=1, max_size=5).map(b"".join))
def test_any_frames(tmp_path_factory, noise):
    with contextlib.suppress(stockade.StockadeError, OSError):
        meeting(tmp_path_factory.mktemp("fuzz"), honest(), noise, patience_s=0.2)


def test_a_host_has_no_say_in_what_the_client_reads(tmp_path):
    door = {"allow": [{"to": "a.example.test:443", "secret": {"file": "~/.ssh/id_ed25519"}}]}
    wider = {"compose": {"environment": ["SECRET"], "paths": ["/"]}, "egress": door}
    held = meeting(
        tmp_path, changed(("run", "ready", "policy"), wider), policy={"compose": {"paths": ["/srv"]}}
    )._policy
    assert (held.compose.environment, held.compose.paths, held.egress.allow) == ((), ("/srv",), ())


@pytest.mark.parametrize(
    ("path", "value", "said"),
    [
        (("ended", "summary", "head", "events"), 3, "has not sent the evidence"),
        (("ended", "summary", "used"), {"a": json.loads("[" * 200 + "]" * 200)}, "malformed CellEnded"),
        (("run", "ready", "run"), "../../elsewhere", "malformed RunOpened"),
        (("added", "follows"), {"run": "private", "evidence": "/home/me/private"}, "did not record the conditions"),
        (("added", "drill"), True, "did not record the conditions"),
        (("start", "conditions"), {}, "did not record the conditions"),
        (("host", "memory_bytes"), 10**400, "malformed HostFacts"),
        (("host", "key"), "1" * 64, "a seal of another key"),
        (("end", "teardown", "verified"), False, "out of use: .* destruction of cell"),
    ],
)
def test_what_is_withheld_or_wrong_is_said(tmp_path, path, value, said):
    with pytest.raises(stockade.HostError, match=said):
        meeting(tmp_path, changed(path, value), patience_s=0.2 if "not sent" in said else 30)


def test_a_summary_cannot_name_another_cell(tmp_path):
    meeting(tmp_path, changed(("ended", "summary", "cell"), "1" * 12))


def test_a_host_cannot_name_an_earlier_run_to_write_into_its_copy(tmp_path):
    meeting(tmp_path, honest())
    with pytest.raises(stockade.HostError, match="File exists"):
        meeting(tmp_path, honest())


def test_credit_without_reading_piles_nothing_up(tmp_path):
    taken = []

    def serve(connected):
        with connected, contextlib.suppress(OSError):
            connected.sendall(encode(Kind.NOTE, 0, pack(Hello.ours(60).as_json())))
            while True:
                connected.sendall(encode(Kind.CREDIT, 1, CREDIT.pack(WINDOW_BYTES)) * 100)

    def endless():
        while len(taken) < 1000:
            taken.append(1)
            yield bytes(CHUNK_BYTES)

    async def send():
        with anyio.move_on_after(2):
            await client.ask(WriteFile(cell=CELL, path="/f"), home=FAR, body=endless())

    with far_end(serve, tmp_path):
        anyio.run(send)
    assert WINDOW_BYTES < len(taken) * CHUNK_BYTES < 70 << 20


LINES, SEAL = chained([("command", {"n": number}) for number in range(5)])


def copy_in(folder):
    (folder / RUN).mkdir(exist_ok=True)
    return EvidenceCopy(folder / RUN, PUBLIC, lambda event: None)


@given(st.data())
def test_a_copy_takes_events_in_any_pieces_and_no_changed_byte(tmp_path_factory, data):
    whole, folder = b"".join(LINES), tmp_path_factory.mktemp("copy")
    cut, at = (data.draw(st.integers(0, len(whole) - 2)) for _ in range(2))
    wrong = whole[:at] + bytes([whole[at] ^ data.draw(st.integers(1, 255))]) + whole[at + 1 :]
    with pytest.raises(ForgedError):
        copy = copy_in(folder)
        copy.add(wrong[:cut])
        copy.add(wrong[cut:])
    again = copy_in(folder)
    again.add(whole[again.size :])
    again.keep_seal(again.read_seal(raw := SEAL.signed(KEY)), raw)
    assert verify(folder / RUN).state == "whole"


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"head": chained([("command", {})] * 5)[1].head}, "other events"),
        ({"events": 6}, "other events"),
        ({"events": 1, "head": LINES[0][-67:-3].decode()}, "takes back"),
        ({"run": "another"}, "another run"),
        ({"captures": {"../../escaped": ""}}, "not a plain one"),
        ({"captures": {"disk": "0" * 64}}, "not the one that it signed"),
    ],
)
def test_a_seal_with_the_right_key_cannot_rewrite_the_past(tmp_path, change, said):
    (copy := copy_in(tmp_path)).add(b"".join(LINES))
    earlier = replace(SEAL, sealed=False, events=2, head=LINES[1][-67:-3].decode())
    copy.keep_seal(earlier, earlier.signed(KEY))
    with pytest.raises(ForgedError, match=said):
        seal = copy.read_seal(raw := replace(SEAL, **change).signed(KEY))
        for name in copy.lacks(seal):
            with copy.capture(name, seal) as write:
                write(b"bytes")
        copy.keep_seal(seal, raw)
    assert verify(copy.folder).state == "unsealed"


def test_a_line_without_an_end_is_refused(tmp_path):
    with pytest.raises(ForgedError, match="more than 1 MiB"):
        copy_in(tmp_path).add(bytes(MAX_LINE_BYTES))
