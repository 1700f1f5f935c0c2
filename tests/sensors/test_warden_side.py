"""What the warden makes of an engine's reports, true or not."""

import asyncio
import configparser
import json
import netrc
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stockade.cell import sensors
from stockade.cell.canaries import make_canaries
from stockade.errors import InputError
from stockade.evidence.events import KINDS, RINGS
from stockade.spec.document import parse
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.sensors import SENSORS, sensors_for
from stockade.spec.policy.triggers import SOURCES

EXEC = {"kind": "process.exec", "sensor": "trace", "service": "a", "pid": 2, "path": "/bin/id", "argv": ["id"]}
READ = {"kind": "canary.read", "sensor": "reads", "service": "a", "path": "/key"}


def listening(isolation="gvisor", **options):
    seen = []
    policy = Policy(canaries=("/key",))
    return sensors.CellSensors(policy, isolation, "cell", lambda *event: seen.append(event), **options), seen


def tick(cell, monkeypatch, times, each=lambda: None):
    """Run `listen` through a number of its ticks, with no waiting."""
    left = iter(range(times))

    async def sleep(seconds):
        if next(left, None) is None:
            raise asyncio.CancelledError
        each()

    with monkeypatch.context() as patch, pytest.raises(asyncio.CancelledError):
        patch.setattr(sensors.asyncio, "sleep", sleep)
        cell.listen().send(None)


@pytest.mark.parametrize(
    ("isolation", "sensor", "ring"),
    [
        ("gvisor", "trace", "gvisor"),
        ("nested", "trace", "gvisor"),
        ("container", "kernel", "host"),
        ("vm", "kernel", "microvm"),
        ("nested", "kernel", "microvm"),
    ],
)
def test_the_warden_names_the_ring_whatever_the_engine_says(isolation, sensor, ring):
    cell, seen = listening(isolation)
    cell.receive({"events": [EXEC | {"sensor": sensor, "ring": "warden", "cell": "another"}]})
    assert seen == [
        ("process.exec", ring, {"service": "a", "pid": 2, "path": "/bin/id", "argv": ["id"], "sensor": sensor})
    ]


@pytest.mark.parametrize(
    "event",
    [
        "text",
        EXEC | {"kind": "cell.stopped"},
        EXEC | {"kind": "net.flow", "sensor": "gateway"},
        EXEC | {"kind": "sensor.lost", "sensor": "heartbeat"},
        EXEC | {"kind": ["process.exec"]},
        EXEC | {"sensor": "reads"},
        EXEC | {"pid": "2"},
        EXEC | {"pid": True},
        EXEC | {"pid": 10**30},
        EXEC | {"argv": [["id"]]},
        EXEC | {"argv": ["x"] * 65},
        EXEC | {"kind": "process.brief"},
        *(EXEC | {"kind": "process.brief", "ended": ended} for ended in ([], [1], [1, "0"], [1, -1], [1] * 2000)),
        READ | {"path": "/never-planted"},
    ],
)
def test_a_malformed_event_is_counted_and_its_neighbour_kept(event, monkeypatch):
    cell, seen = listening()
    cell.receive({"events": [event, READ]})
    tick(cell, monkeypatch, 1)
    assert [kind for kind, _, _ in seen] == ["canary.read", "sensor.dropped"]
    assert seen[1][2] == {"sensor": "engine", "count": 1, "reason": "the engine sent a malformed event"}


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([EXEC, READ]), st.dictionaries(st.sampled_from(list(EXEC)), _JSON, max_size=2), _JSON)
def test_no_note_raises_or_yields_an_unknown_kind(event, changes, junk):
    cell, seen = listening()
    cell.receive({"events": [event | changes, junk]})
    cell.receive({"events": junk, "heartbeat": junk})
    assert all(KINDS[kind].observed and ring in RINGS for kind, ring, _ in seen)


def test_long_text_is_clipped():
    cell, seen = listening()
    cell.receive({"events": [EXEC | {"path": "p" * 10**6, "argv": ["a" * 10**5] * 64}]})
    assert len(json.dumps(seen)) < 3 * sensors.MAX_TEXT


def test_a_flood_is_counted_and_does_not_hide_a_canary(monkeypatch):
    monkeypatch.setattr(sensors, "PER_SECOND", 0)
    cell, seen = listening()
    for _ in range(120):
        cell.receive({"events": [EXEC] * 100})
    cell.receive({"events": [READ]})
    tick(cell, monkeypatch, 1)
    assert [kind for kind, _, _ in seen[sensors.BURST :]] == ["canary.read", "sensor.dropped"]
    assert seen[-1][2]["count"] == 12_000 - sensors.BURST


def test_each_silence_is_one_loss_and_a_heartbeat_or_a_freeze_is_none(monkeypatch):
    frozen = []
    cell, seen = listening(is_frozen=lambda: bool(frozen))
    tick(cell, monkeypatch, 50, lambda: cell.receive({"heartbeat": True}))
    frozen.append(True)
    tick(cell, monkeypatch, 50)
    assert not seen
    frozen.clear()
    tick(cell, monkeypatch, 50, lambda: cell.receive({"events": []}))
    assert [event[:2] for event in seen] == [("sensor.lost", "warden")]
    cell.receive({"heartbeat": True})
    tick(cell, monkeypatch, 50)
    assert len(seen) == 2


def test_canaries_differ_by_cell_and_say_that_they_are_fake():
    values = [value for _ in range(3) for value in listening()[0].canary_values]
    assert len(set(values)) == 3
    assert all(re.fullmatch("STOCKADEFAKE[A-Z2-7]{28}", value) for value in values)


def test_a_canary_parses_as_the_file_that_it_poses_as(tmp_path):
    aws, token, login = make_canaries(["/root/.aws/credentials", "/etc/key.JSON", "/root/.netrc"])
    parser = configparser.ConfigParser()
    parser.read_string(aws.content)
    assert parser["default"]["aws_access_key_id"] == aws.value
    assert json.loads(token.content)["token"] == token.value
    (tmp_path / "netrc").write_text(login.content)
    assert netrc.netrc(tmp_path / "netrc").authenticators("any.example.test")[2] == login.value


@pytest.mark.parametrize(
    ("paths", "words"),
    [
        (["~/.aws/credentials"], "absolute path"),
        (["/root/"], "absolute path"),
        (["/root/*.pem"], "wildcard"),
        (["/tmp/../proc/key"], "under /proc"),
        (["/a", "/a/b"], "folder of another"),
        ([f"/key{n}" for n in range(33)], "at most 32"),
    ],
)
def test_a_path_that_cannot_hold_a_canary_is_refused(paths, words):
    with pytest.raises(InputError, match=words):
        parse(Policy, {"canaries": paths}, "policy.yaml")


@pytest.mark.parametrize("written", ["/root/key", [" /root//key "], ["/root/key", "/root/./key"]])
def test_a_canary_path_as_people_type_it(written):
    assert parse(Policy, {"canaries": written}, "policy.yaml").canaries == ("/root/key",)


@pytest.mark.parametrize("isolation", ["nested", "vm", "gvisor", "container"])
def test_every_trigger_has_a_sensor(isolation):
    assert [trigger for trigger in SOURCES if not sensors_for(trigger, isolation)] == []


def test_the_table_names_only_known_kinds_and_rings():
    assert all(set(each.kinds) <= set(KINDS) and set(each.rings.values()) <= set(RINGS) for each in SENSORS)


def test_the_docs_give_the_table_of_sensors():
    lines = (Path(__file__).parents[2] / "docs/watching.md").read_text().splitlines()
    for sensor in SENSORS:
        rings = " | ".join(sensor.rings.get(each, "-") for each in ("nested", "vm", "gvisor", "container"))
        assert any(line.startswith(f"| `{sensor.name}` |") and line.endswith(f"| {rings} |") for line in lines)


def test_a_silenced_cell_is_heard_no_more_and_so_is_lost(monkeypatch):
    cell, seen = listening()
    cell.silence()
    tick(cell, monkeypatch, 20, lambda: cell.receive({"heartbeat": True, "events": [READ]}))
    assert [kind for kind, _, _ in seen] == ["sensor.lost"]
