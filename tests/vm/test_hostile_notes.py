"""Fuzzes a guest's notes along their whole way: the channel, the cell, its sensors, the triggers and the evidence."""

import asyncio
import json
import tempfile
from pathlib import Path
from unittest.mock import Mock

from hypothesis import given
from hypothesis import strategies as st

from stockade.api.run import lone_service
from stockade.cell import sensors, teardown
from stockade.cell.cell import Cell
from stockade.cell.channel import Channel
from stockade.engine.framing import Kind, encode
from stockade.evidence.folder import read_events
from stockade.evidence.seal import public_key_path
from stockade.evidence.verify import verify
from stockade.spec.cell.cell import Labels
from stockade.spec.home import Home
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.triggers import Triggers
from stockade.warden.supervision.run_supervisor import RunSupervisor
from tests.vm.test_hostile_channel import JSON, Writer

CANARY = "/root/.aws/credentials"
POLICY = Policy(canaries=[CANARY], triggers=dict.fromkeys(Triggers.model_fields, "alert"))
SERVICE = lone_service().services[0].name
WORDS = [SERVICE, CANARY, "/etc/crontab", "docker", "namespace", "memory", "processes", "execve", "exited", "died"]
TEXT = st.sampled_from([*WORDS, "main failed", "", "\0", "\ud800", "\udcff", "\x1b[2J\n", "x" * 5000]) | st.text()
NUMBER = st.integers(0, 300) | st.integers(0, 2**32 - 1)
FITTING = {
    str: TEXT,
    int: NUMBER,
    bool: st.booleans(),
    list: st.lists(TEXT, max_size=3),
    tuple: st.lists(NUMBER, min_size=1, max_size=2).map(lambda half: half * 2),
}
ANYTHING = JSON | TEXT | NUMBER


@st.composite
def events(draw):
    """Mostly well formed, since a malformed event gets no further than the first check."""
    sensor = draw(st.sampled_from(sorted(sensors._REPORTS)))
    kind = draw(st.sampled_from(sorted(sensors._REPORTS[sensor] & sensors._FIELD_TYPES.keys())))
    forms = sensors._FIELD_TYPES[kind]
    event = {"sensor": sensor, "kind": kind}
    event |= draw(st.fixed_dictionaries({}, optional={name: FITTING[form] for name, form in forms.items()}))
    if draw(st.integers(0, 3)) == 3:
        event[draw(st.sampled_from(["sensor", "kind", "alert", "ring", *forms]))] = draw(ANYTHING)
    return event


HOW = st.dictionaries(st.sampled_from(["cause", "code", "errno", "step", "log", "out_of_memory"]), ANYTHING)
NOTES = st.one_of(
    st.lists(events(), min_size=1, max_size=8).map(lambda some: {"sensed": {"events": some}}),
    st.dictionaries(st.sampled_from(["events", "heartbeat"]), JSON).map(lambda some: {"sensed": some}),
    st.fixed_dictionaries({"ended": st.just(SERVICE), "how": HOW}),
    st.fixed_dictionaries({"restarted": st.just(SERVICE), "code": ANYTHING}),
    st.dictionaries(st.sampled_from(["sensed", "ended", "how", "restarted"]), ANYTHING),
)
LAST = {"sensed": {"events": [{"sensor": "reads", "kind": "canary.read", "path": CANARY, "pid": 2**32 - 2}]}}


def cell_on(channel, run):
    """A real cell, with stand-ins for the machine beneath it."""
    spec = lone_service()
    config = Mock(spec_set=["spec", "policy", "labels", "isolation", "services", "describe_images"])
    config.configure_mock(policy=POLICY, labels=Labels(), isolation="nested", services={SERVICE: spec.services[0]})
    config.spec, config.describe_images = spec, dict
    engine = Mock(channel=channel, allocation=Mock(id="cell-1"), launch=Mock(facts={}, slowness=1))
    cell = Cell(config, engine, run.observe, lambda notice: notice.as_json())
    cell.gateway = Mock(counters={})
    return cell


async def hear(home, notes):
    reader = asyncio.StreamReader()
    reader.feed_data(b"".join(encode(Kind.NOTE, 0, json.dumps(note).encode()) for note in notes))
    reader.feed_eof()
    async with RunSupervisor(home, "run-1", POLICY, {}, 0) as run:
        run.attach(cell := cell_on(channel := Channel(reader, Writer()), run))
        breach = await channel.listen()
        return breach, run.detach(cell, teardown.unverified(), cell.died)


@given(st.lists(NOTES, min_size=1, max_size=6))
def test_any_notes_leave_a_whole_record_and_a_cell_that_is_still_heard(notes):
    with tempfile.TemporaryDirectory() as folder:
        home = Home(Path(folder))
        breach, summary = asyncio.run(hear(home, [*notes, LAST]))
        assert verify(home.evidence / "run-1", public_key_path(home)).state == "whole"
        record = list(read_events(home.evidence / "run-1"))
    assert breach is None and summary["signals"]["canary_read"]
    assert any(each.kind == "canary.read" and each.fields.get("pid") == 2**32 - 2 for each in record)
    assert {each.kind for each in record if each.fields.get("alert")} <= {"trigger"}
    assert {each.kind for each in record if each.ring == "warden"} <= {
        *("run.start", "cell.start", "trigger", "packed", "cell.end", "run.end")
    }
