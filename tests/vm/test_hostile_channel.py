"""Fuzzes what the warden reads from a guest: the engine's channel and the console."""

import asyncio
import json
import random
import tracemalloc
import types
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade.cell import channel as channel_module
from stockade.cell.channel import Channel, EngineRefusal
from stockade.cell.endings import service_ended
from stockade.cell.microvm.console import KEPT_BYTES, Console
from stockade.cell.microvm.launch import explain
from stockade.engine.framing import CHUNK_BYTES, HEADER, WINDOW_BYTES, Kind, encode
from stockade.spec.policy.budgets import Budgets

STREAMS = 3
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=6,
)
PAYLOADS = (
    st.binary(max_size=12)
    | JSON.map(lambda value: json.dumps(value).encode())
    | st.sampled_from([b"[" * 100_000, b'{"a":' + b"9" * 5000 + b"}", b'{"message":"\\ud800"}', b"\xff\xfe{\x00}\x00"])
)
FRAMES = st.builds(encode, st.integers(0, 10), st.integers(0, STREAMS + 1), PAYLOADS)


class Gone(Exception):
    pass


class Writer:
    def write(self, data):
        pass


async def receive(chunks):
    """Feed a channel with open requests. Returns its verdict, and how each request ended."""
    reader = asyncio.StreamReader()
    channel = Channel(reader, Writer())
    requests = [asyncio.create_task(channel.ask("ping")) for _ in range(STREAMS)]
    listening = asyncio.create_task(channel.listen())
    for chunk in chunks:
        await asyncio.sleep(0)
        if listening.done():
            break
        reader.feed_data(chunk)
    reader.feed_eof()
    verdict = await listening
    channel.fail(Gone())
    return verdict, await asyncio.gather(*requests, return_exceptions=True)


def check(chunks):
    verdict, outcomes = asyncio.run(receive(chunks))
    assert verdict is None or (verdict.isascii() and verdict.isprintable())
    assert all(isinstance(outcome, dict | EngineRefusal | Gone) for outcome in outcomes), outcomes
    return verdict, [outcome if isinstance(outcome, dict) else type(outcome) for outcome in outcomes]


HONEST = b"".join(
    [
        encode(Kind.NOTE, 0, b'{"ended":"web"}'),
        encode(Kind.DATA, 1, b"output"),
        encode(Kind.CREDIT, 2, b"\0\0\1\0"),
        encode(Kind.RESULT, 1, b'{"status":0}'),
        encode(Kind.ERROR, 2, b'{"message":"no"}'),
    ]
)


def test_an_honest_conversation_is_understood():
    assert check([HONEST]) == (None, [{"status": 0}, EngineRefusal, Gone])


@given(st.lists(FRAMES | st.binary(max_size=20), max_size=8))
def test_any_frames_end_in_an_answer_or_a_named_breach(chunks):
    check(chunks)


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_conversation_means_the_same_however_it_is_cut(seed):
    chance = random.Random(seed)
    for _ in range(150):
        data = bytearray(HONEST)
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(data))
            data[at : at + chance.randint(0, 2)] = chance.randbytes(chance.randint(0, 2))
        cuts = sorted(chance.sample(range(len(data)), 5))
        pieces = [bytes(data[start:end]) for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]
        assert check(pieces) == check([bytes(data)])


@pytest.mark.parametrize("length", [CHUNK_BYTES + 1, 2**32 - 1])
def test_a_length_is_refused_before_anything_is_set_aside_for_it(length):
    tracemalloc.start()
    try:
        verdict, _ = check([HEADER.pack(Kind.RESULT, 1, length)])
        assert "over the limit" in verdict and tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_notes_that_are_costly_to_decode_get_a_small_share_of_the_warden(monkeypatch):
    rests = []

    async def rest(seconds):
        rests.append(seconds)

    async def scenario():
        reader = asyncio.StreamReader()
        reader.feed_data(encode(Kind.NOTE, 0, b"{}") * 3)
        reader.feed_eof()
        return await Channel(reader, Writer()).listen()

    clock = [0.0]

    def slow_unpack(payload):
        clock[0] += 0.04
        return {}

    monkeypatch.setattr(channel_module, "time", types.SimpleNamespace(thread_time=lambda: clock[0]))
    monkeypatch.setattr(channel_module, "unpack", slow_unpack)
    monkeypatch.setattr(asyncio, "sleep", rest)
    assert asyncio.run(scenario()) is None
    assert rests == pytest.approx([0.36] * 3)


def test_output_that_nobody_reads_cannot_pile_up():
    async def scenario(frames):
        reader = asyncio.StreamReader()
        channel = Channel(reader, Writer())
        with channel.open("exec"):
            reader.feed_data(encode(Kind.DATA, 1, bytes(CHUNK_BYTES)) * frames)
            reader.feed_eof()
            return await channel.listen()

    assert asyncio.run(scenario(WINDOW_BYTES // CHUNK_BYTES)) is None
    assert "more output" in asyncio.run(scenario(WINDOW_BYTES // CHUNK_BYTES + 1))


@given(st.dictionaries(st.sampled_from(["cause", "code", "errno", "step", "log", "out_of_memory"]), JSON))
def test_any_account_of_a_service_ending_makes_a_short_message(how):
    config = SimpleNamespace(policy=SimpleNamespace(budgets=Budgets()), services={})
    assert len(str(service_ended("web", how, config))) < 1500


async def read_console(data, pause_after=None):
    reader, console = asyncio.StreamReader(), Console()
    reader.feed_data(data)
    reader.feed_eof()
    await asyncio.wait([asyncio.create_task(console.follow(reader))], timeout=pause_after)
    return console


@given(
    st.lists(st.binary(max_size=300) | st.just(b"\nKernel panic \x1b[2J\r"), max_size=8),
    st.none() | st.integers(-64, 255),
)
def test_the_console_reaches_a_message_only_as_a_short_printable_line(parts, status):
    words = explain("qemu", status, asyncio.run(read_console(b"".join(parts))), out_of_memory=False)
    assert words.isascii() and words.isprintable() and len(words) < 1000


def test_a_stall_is_quoted_without_its_register_dump():
    said = b"[ 31.2] watchdog: BUG: soft lockup - CPU#1 stuck for 22s!\n" + b"[ 31.3] RAX: 0000\n" * 9
    assert asyncio.run(read_console(said)).ending().endswith("soft lockup - CPU#1 stuck for 22s!")


def test_a_console_flood_is_neither_kept_nor_read_at_full_speed():
    console = asyncio.run(read_console(b"y\n" * (16 << 20), pause_after=0.3))
    assert len(console.tail) == KEPT_BYTES and 1 << 20 <= console.total_bytes < 4 << 20
