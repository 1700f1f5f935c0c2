"""The trace sink, fed what a sandbox that is flooded or broken might send."""

import random
import socket

import pytest

from stockade.engine.sensors import trace
from stockade.engine.sensors.protobuf import Message
from stockade.engine.sensors.refusals import Refusals
from stockade.engine.sensors.report import Report
from stockade.engine.sensors.tree import Tree


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def encoded(*fields):
    return b"".join(
        varint(field << 3) + varint(value)
        if isinstance(value, int)
        else varint(field << 3 | 2) + varint(len(value)) + value
        for field, value in fields
    )


CONTEXT = encoded((4, 7), (7, encoded((1, 1000), (2, 1000))), (8, b"/work"))
EXEC = encoded((1, CONTEXT), (2, b"/bin/id"), (3, b"id"), (3, b"-u"), (4, b"TOKEN=private"))
OPEN = encoded((1, CONTEXT), (2, encoded((1, 3))), (4, 2**64 - 100), (6, b"../srv//key"))


@pytest.fixture
def send():
    near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
    report = Report(["/srv/key"], [])
    sink = trace.Sink(report, "box", Refusals(Tree("box", 0, {"/": None}), True, ()), near)
    far.send(b"\x08\x01")

    def sent(kind, body, dropped=0, header=b""):
        far.send(trace.HEADER.pack(8 + len(header), kind, dropped) + header + body)
        sink.drain()
        return report.take()

    with near, far:
        yield sent


def test_an_exec_is_read_without_its_environment(send):
    [event] = send(trace.EXEC, EXEC, header=b"a longer header of a later version")
    assert (event["pid"], event["uid"], event["argv"], event["cwd"]) == (7, 1000, ["id", "-u"], "/work")
    assert "private" not in str(event)


def test_a_relative_open_is_resolved(send):
    assert [(event["kind"], event["path"]) for event in send(trace.OPEN, OPEN)] == [("canary.read", "/srv/key")]


def test_each_drop_is_counted_once_even_out_of_order(send):
    counts = [event["count"] for total in (5, 5, 4, 9) for event in send(99, b"", dropped=total)]
    assert counts == [5, 4]


def test_a_packet_cut_short_is_a_drop(send):
    assert [event["kind"] for event in send(trace.EXEC, EXEC[:10])] == ["sensor.dropped"]


def test_no_damaged_packet_stops_the_sink(send):
    chance = random.Random(1)
    for _ in range(3000):
        body = bytearray(chance.choice([EXEC, OPEN]))
        for _ in range(chance.randrange(4)):
            body[chance.randrange(len(body))] = chance.randrange(256)
        send(chance.choice([2, 3, 4, 6, 7, 10, 11, 16, 21, 24]), bytes(body))
    assert "process.exec" in [event["kind"] for event in send(trace.EXEC, EXEC)]


def test_fields_read_back_as_written():
    chance = random.Random(2)
    for _ in range(300):
        number, strings = chance.getrandbits(chance.randrange(1, 65)), [chance.randbytes(chance.randrange(300))] * 2
        message = Message(encoded((1, number), *((20, each) for each in strings)))
        assert (message.number(1), message.strings(20), message.string(1)) == (number, strings, b"")
