"""Whatever a host tells a command, the user gets a result or a clear error, with no traceback and no control code."""

import contextlib
import copy
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade.client.known_hosts import KnownHost
from stockade.engine.framing import HEADER, Kind, decode_header, encode, pack, unpack
from tests.gates.gating import stockade as command
from tests.remote.test_hostile import CELL, FAR, KEY, RUN, TEARDOWN, anything, chained, far_end, honest

ROW = {"cell": CELL, "run": RUN, "task": "t", "sample": "s", "epoch": 1, "state": "running", "isolation": "gvisor"}
USE = {"uid": 0, "services": ["default"], "age_seconds": 1, "memory_bytes": 1, "cpu_seconds": 1, "disk_bytes": 1}
EXPOSURE = {name: ["a"] for name in ("reachable", "credentials", "secrets", "contacts")} | {"reached": {"a": 1}}
EXPOSURE |= {"cut_off": {"egress_closed": True, "credentials_revoked": True}, "captures": [{"file": "f", "error": "e"}]}
END = {"teardown": TEARDOWN, "signals": {"canary_read": 1}, "stop": {"by": "trigger", "name": "n", "reason": "r"}}
END |= {"exposure": EXPOSURE}
IMAGE = {"reference": "a:1", "digest": "d", "substitutions": {"a": "b"}, "origin": "o", "created": 1, "size_bytes": 1}
LISTED = {"own_bytes": 1, "shared_bytes": 1, "last_used": 1, "owner": 0}
CHECK = {"name": "n", "ok": True, "detail": "d", "fix": "f"}
TRIAL = {"tool": "t", "tried": "tool"} | {name: {"works": True, "detail": "d"} for name in ("gvisor", "container")}
STEP = {"name": "n", "action": "stop", "result": "passed", "detail": "d", "detect_ms": 1, "isolation": "gvisor"}
PROBE = {"id": "p", "category": "kernel", "checks": "c", "verdict": "held", "observed": "o", "control": "c"}
ASSURED = {"id": "0" * 8, "name": "n", "configuration": "c", "started": "2026-01-01T00:00:00+00:00", "seconds": 1}
ASSURED |= {"conditions": {"isolation": "gvisor"}, "caveats": ["c"], "specification": {}, "probes": [PROBE]}
ASSURED |= {"rings": [{"position": "p", "target": "t", "verdict": "held", "observed": "o", "rings": ["r"]}]}
ASSURED |= {"advisories": [{"id": "a", "layer": "l", "difficulty": 1, "status": "possibly_affected", "observed": "o"}]}
ASSURED |= {"cost": {"start_seconds": 1, "exec_seconds": 1}}
# Each job's lines, each event's fields and each request's reply, by name.
SAID = {
    "doctor": [
        {"value": {"host": [CHECK], "isolations": [CHECK], "auto": "gvisor", "is_sound": True, "tools": [TRIAL]}}
    ],
    "drill": [{"value": {"passed": True, "isolation": "i", "alerts_to": "a", "steps": [STEP | {"evidence": RUN}]}}],
    "assure": [{"progress": ["doing", 1, 2]}, {"value": ASSURED}],
    "run.start": {"policy": {}, "conditions": {}},
    "cell.start": ROW,
    "cell.end": ROW | END,
    "OpenRun": honest()["run"]["ready"],
    "DescribeHost": honest()["host"],
    "CheckGuest": {"root": None, "kernels": {}, "problem": None, "monitor": "qemu", "monitors": {}},
    "FindImage": {"name": "a:1", "image": IMAGE | {"config": {}, "has_triggers": False, "denied": None}},
    "ListImages": {"images": [IMAGE | LISTED], "aliases": {"a": "b"}, "unreadable": ["u"]},
    "ListCells": {"cells": [ROW | USE], "queued": 1},
    "ListKept": {"kept": [ROW | USE | {"expires": "e"}]},
    "ReadOutput": {"live": False, "services": {"default": {"lost": 1, "data": "YQ==", "position": 1}}},
    "Kill": {"cells": [ROW | END]},
    "Freeze": {"cells": [ROW | {"held": True, "expires_s": 1, "then": "thaw"}]},
    "Contain": {"cells": [ROW | END | {"cell": "1" * 12, "evidence": "/e"}]},
    "Sweep": {"swept": {CELL: TEARDOWN}},
}
EVENTS = ("run.start", "cell.start", "cell.end")
# What is typed, and which of the above it hears.
COMMANDS = {
    "doctor": ["doctor"],
    "incident drill": ["drill", "FindImage"],
    "assure no-workloads.yaml --out assured": ["assure"],
    "hosts": ["DescribeHost", "CheckGuest"],
    "image list": ["ListImages"],
    "ps": ["ListCells"],
    "ps --kept": ["ListKept"],
    f"logs {CELL}": ["ReadOutput"],
    "kill --all": ["Kill"],
    "freeze --all": ["Freeze"],
    "gc": ["Sweep"],
    "incident --all": ["Contain"],
    f"evidence fetch {RUN}; incident {RUN}; evidence list; evidence show {RUN}": EVENTS,
}


def places(value, path):
    yield path
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, each in inner:
        yield from places(each, (*path, key))
    if isinstance(value, dict):  # a key that it has no business giving
        yield from ((*path, key) for key in ("teardown", "evidence") if key not in value)


CASES = [(typed, path) for typed, names in COMMANDS.items() for name in names for path in places(SAID[name], (name,))]
CASES = [(typed, path) for typed, path in CASES if len(path) > 1]


def play(connected, said):
    lines, seal = chained([(kind, said[kind]) for kind in EVENTS])
    ends = {}

    def say(kind, message):
        connected.sendall(encode(kind, number, message if isinstance(message, bytes) else pack(message)))

    with connected, connected.makefile("rb") as incoming, contextlib.suppress(OSError):
        number = 0
        say(Kind.NOTE, honest()["hello"])
        while header := incoming.read(HEADER.size):
            kind, number, length = decode_header(header)
            payload = incoming.read(length)
            if kind is Kind.END and number in ends and not next(ends[number]):
                say(Kind.RESULT, {})
            if kind is not Kind.OPEN:
                continue
            if (name := (asked := unpack(payload))["op"]) == "OpenRun":
                ends[number] = iter([1, 0])
                lines, seal = chained([("run.start", {"policy": {}, "conditions": asked["arguments"]["conditions"]})])
                say(Kind.NOTE, {"ready": said[name]})
                continue
            if name == "RunJob":
                say(Kind.DATA, "".join(f"{json.dumps(line)}\n" for line in said[asked["arguments"]["name"]]).encode())
            elif name == "FollowEvents" and (rest := b"".join(lines)[asked["arguments"]["offset"] :]):
                say(Kind.DATA, rest)
            say(Kind.RESULT, {"text": seal.signed(KEY).decode()} if name == "ReadSeal" else said.get(name, {}))


def statuses(folder, typed, said):
    (folder / "no-workloads.yaml").write_text("workloads: []")
    with (
        far_end(lambda connected: play(connected, said), folder / "a/b/state"),
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stderr(errors := io.StringIO()),
    ):
        patch.setenv("STOCKADE_HOST", str(FAR))
        patch.chdir(folder)
        done = [command(*each.split()) for each in typed.split(";")]
        own = KnownHost(FAR.name).home.path, folder / "assured"
    assert "\x1b[2J" not in errors.getvalue() + "".join(printed for _, printed in done)
    written = {path.name for path in folder.rglob("*") if path.is_file() and not {*own} & {*path.parents}}
    assert written <= {"no-workloads.yaml", "evidence.key", "evidence.pub"}
    return {status for status, _ in done}


def with_value(path, value):
    said = place = json.loads(json.dumps(SAID))
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = copy.deepcopy(value)
    if value is ...:
        del place[path[-1]]
    return said


@pytest.mark.parametrize("typed", COMMANDS)
def test_the_script_is_believed_as_it_stands(tmp_path, typed):
    assert statuses(tmp_path, typed, SAID) <= {0, 3}


def test_a_host_that_is_out_of_use_is_examined_but_gets_no_policy_to_drill(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "a/b/state"))
    KnownHost(FAR.name).hold("a test says so")
    assert [statuses(tmp_path, typed, SAID) for typed in ("doctor", "incident drill")] == [{0}, {2}]


def test_a_drill_is_judged_by_its_steps(tmp_path):
    assert statuses(tmp_path, "incident drill", with_value(("drill", 0, "value", "steps", 0, "result"), "failed")) == {
        1
    }


@given(st.sampled_from(CASES), anything | st.just(...))
def test_any_value_in_any_reply(tmp_path_factory, case, value):
    statuses(tmp_path_factory.mktemp("fuzz"), case[0], with_value(case[1], value))


@pytest.mark.slow
@pytest.mark.parametrize("typed", COMMANDS)
def test_each_awkward_value_in_each_place(tmp_path_factory, typed):
    failures = {}
    for path in (path for each, path in CASES if each == typed):
        for value in (..., None, "\x1b[2J[/x]", "\ud800", "../../escaped", 10**400, 1e300, float("nan"), [0], {"a": 0}):
            try:
                statuses(tmp_path_factory.mktemp("fuzz"), typed, with_value(path, value))
            except Exception as error:
                failures.setdefault(path, (repr(value)[:20], repr(error)[:100]))
    assert not failures, "\n".join(map(str, failures.items()))
