"""The wire between a client and a warden: one connection, its versions, and the code that a warden keeps."""

import contextlib
import importlib
import os
import pkgutil
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stockade
from stockade import wire
from stockade.client import warden as client
from stockade.client.launcher import connect
from stockade.client.transport import Transport
from stockade.client.warden import ask, ask_now, begin
from stockade.engine.framing import CHUNK_BYTES, HEADER, Kind, decode_header, encode, pack, unpack
from stockade.warden.session import handlers
from stockade.wire import version
from stockade.wire.cells import Exec, WriteFile
from stockade.wire.host import Ping
from stockade.wire.message import Done, Reply, Request
from stockade.wire.version import Hello, mismatch
from tests.core.cells import output
from tests.wardens import running_warden

CONTAINER = {"isolation": "container"}
HELLO = encode(Kind.NOTE, 0, pack(Hello.ours().as_json()))
# Stands for `ssh`: a program whose standard streams lead to the warden.
RELAY = """
import os, socket, sys, threading
far = socket.socket(socket.AF_UNIX); far.connect(sys.argv[1])
def inwards():
    while data := os.read(0, 1000):
        far.sendall(data)
    os._exit(0)
threading.Thread(target=inwards).start()
while data := far.recv(1000):
    os.write(1, data)
"""


def frames(home, sent):
    """What the warden answers before it hangs up."""
    with connect(home) as connected, connected.makefile("rb") as stream, contextlib.suppress(ConnectionError):
        connected.settimeout(60)
        connected.sendall(sent)
        while header := stream.read(HEADER.size):
            kind, _, length = decode_header(header)
            yield kind, stream.read(length)


def connections(home):
    return Path("/proc/net/unix").read_text().count(f" {home.socket}\n") - 1


def test_every_request_has_a_handler_and_a_reply():
    modules = [importlib.import_module(f"{wire.__name__}.{each.name}") for each in pkgutil.iter_modules(wire.__path__)]
    types = {each for module in modules for each in vars(module).values() if isinstance(each, type)}
    requests = {each for each in types if issubclass(each, Request) and not each.__subclasses__()}
    assert {each.__name__ for each in requests} == set(handlers())
    assert all(issubclass(each.reply_type(), Reply) for each in requests)


@given(st.binary(max_size=20).filter(lambda raw: b"\0" not in raw))
def test_any_bytes_in_a_command_arrive_as_they_were(raw):
    text = raw.decode(errors="surrogateescape")
    asked = Exec(cell="c", command=[text], cwd=text, env=[(text, text)])
    assert Exec.model_validate(unpack(pack(asked.as_json()))) == asked


def test_a_wrong_value_is_an_input_error_before_anything_is_sent():
    with pytest.raises(stockade.InputError, match="`mode`"):
        WriteFile(cell="c", path="/f", mode=-1)


@pytest.mark.anyio
async def test_all_streams_share_one_connection_and_a_stalled_one_holds_up_no_other(home):
    async with stockade.open_run(CONTAINER) as run, run.cell() as cell:
        flood = Exec(cell=cell.id, command=["sh", "-c", "touch /begun; head -c 20000000 /dev/zero"])
        with contextlib.closing(await begin(flood)) as unread:
            await output(cell, "until [ -e /begun ]; do sleep 0.05; done")
            echoed = await cell.exec(["cat"], input=(sent := os.urandom(6 << 20)))
            assert (echoed.stdout == sent, unread.finished, connections(home)) == (True, False, 1)
            sizes = []
            assert (await unread.reply(lambda chunk: sizes.append(len(chunk)))).status == 0
        assert sum(sizes) == 20_000_000
    with anyio.fail_after(30):
        while connections(home):
            await anyio.sleep(0.02)


@pytest.mark.anyio
async def test_a_listener_that_raises_ends_only_its_own_request(home):
    def refuse(chunk):
        raise KeyError

    async with stockade.open_run(CONTAINER) as run, run.cell() as cell:
        with pytest.raises(KeyError):
            await ask(Exec(cell=cell.id, command=["sh", "-c", "echo; sleep 7013"]), on_data=refuse)
        assert (
            await output(cell, "timeout 30 sh -c 'while pgrep -x sleep; do :; done' >/dev/null && echo gone") == "gone"
        )


def test_two_pipes_are_transport_enough(home, monkeypatch):
    relays = []

    async def reach(home):
        pipe = subprocess.PIPE
        relays.append(relay := subprocess.Popen([sys.executable, "-c", RELAY, home.socket], stdin=pipe, stdout=pipe))
        return Transport(relay.stdout.fileno(), relay.stdin.fileno(), relay.communicate)

    async def use():
        async with stockade.open_run(CONTAINER) as run, run.cell() as cell:
            await cell.write_file("/f", sent := os.urandom(3 << 20))
            assert await cell.read_file("/f") == sent
        assert cell.summary["teardown"]["verified"]

    monkeypatch.setattr(client, "reach", reach)
    anyio.run(use)
    assert [relay.wait(30) for relay in relays] == [0]


@pytest.mark.parametrize(
    ("ours", "theirs", "fix"),
    [((1, 1), (1, 1), None), ((1, 3), (2, 2), None), ((1, 1), (2, 3), "where this command"), ((2, 2), (1, 1), "host")],
)
def test_ends_talk_when_their_ranges_meet(ours, theirs, fix):
    found = mismatch(*(Hello(oldest=oldest, protocol=newest) for oldest, newest in (ours, theirs)))
    assert (found is None) if fix is None else (fix in found.fix)


def test_another_release_is_served_and_another_protocol_is_told_what_to_upgrade(warden, monkeypatch):
    monkeypatch.setattr(stockade, "__version__", "9.9.9")
    assert ask_now(Ping()).pid
    monkeypatch.setattr(version, "PROTOCOL", 100)
    monkeypatch.setattr(version, "OLDEST_PROTOCOL", 99)
    with pytest.raises(stockade.HostError, match=r"9\.9\.9 \(protocol 100\)") as refused:
        ask_now(Ping())
    assert refused.value.fix == version.UPGRADE_WARDEN


def test_the_first_release_is_refused_in_words_that_it_can_show(warden):
    [(kind, payload)] = frames(warden, encode(Kind.OPEN, 0, pack({"op": "ping", "revision": "0123456789abcdef"})))
    assert (kind, sorted(unpack(payload))) == (Kind.ERROR, ["fix", "kind", "message"])


def test_a_newer_request_or_key_is_refused_by_name(warden):
    class Teleport(Request[Done]):
        pass

    class Ping(Request[Done]):
        limit: int

    with pytest.raises(stockade.HostError, match="does not know the request `Teleport`"):
        ask_now(Teleport())
    with pytest.raises(stockade.InputError, match="unknown key `limit`"):
        ask_now(Ping(limit=1))


def test_a_client_that_overruns_its_window_is_cut_off(warden):
    opening = encode(Kind.OPEN, 1, pack({"op": "OpenRun", "arguments": {"policy": CONTAINER}}))
    overrun = encode(Kind.DATA, 1, bytes(9 * CHUNK_BYTES))
    assert Kind.RESULT not in dict(frames(warden, HELLO + opening + overrun))
    assert ask_now(Ping()).pid


@pytest.mark.anyio
async def test_a_malformed_reply_is_a_host_error(tmp_path, monkeypatch):
    near, far = socket.socketpair()

    async def reach(home):
        far.sendall(HELLO)
        return Transport(near.fileno(), near.fileno(), near.close)

    monkeypatch.setattr(client, "reach", reach)
    with far, pytest.raises(stockade.HostError, match="a malformed Alive"):
        exchange = await begin(Ping())
        far.sendall(encode(Kind.RESULT, 1, pack({"pid": "none"})))
        await exchange.reply()


@pytest.mark.anyio
async def test_a_warden_keeps_its_code_when_the_package_goes(spare_home, tmp_path, monkeypatch):
    shutil.copytree(Path(stockade.__file__).parent, installed := tmp_path / "site" / "stockade")
    monkeypatch.setenv("PYTHONPATH", str(installed.parent))
    with running_warden(spare_home):
        for path in installed.rglob("*"):
            if path.suffix in (".py", ".c", ".sh"):
                path.write_text("another release (\n")
        async with stockade.open_run(CONTAINER) as run, run.cell() as cell:
            assert await output(cell, "echo ran") == "ran"
