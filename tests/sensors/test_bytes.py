"""Bytes that are not text: every sensor records them, none raises an alarm, and every reader shows them."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade.evidence.folder import read_events
from stockade.evidence.minimise import minimise
from tests.evidence.records import stockade
from tests.sensors.watched import watched_cell

pytestmark = pytest.mark.anyio

ODD = b"\xef\xbe\xad\xde\n\x1b[2J\xc3\xa9\xed\xa0\x80\\ (deleted)"
FOLDER = b"/opt/" + ODD
WORK = f"""
import ctypes, os, socket, subprocess
odd, folder = {ODD!r}, {FOLDER!r}
os.mkdir(folder); os.chdir(folder)
open(odd, "w").close()
os.symlink("/bin/true", b"link" + odd); os.link(b"/bin/true", b"run" + odd)
subprocess.run([folder + b"/run" + odd, odd, b"", rb"\\xff"], env={{odd.replace(b"=", b""): odd}})
socket.socket(socket.AF_UNIX).bind(folder + b"/s")
os.chroot(folder + b"/../..")
try:
    open(b"/usr/share/common-licenses/absent" + odd)
except OSError:
    pass
open(b"/usr/share/common-licenses/" + odd, "w").write("text")
os.symlink(b"/usr/share/common-licenses/" + odd, "/tmp/way")
"""


def raw(event, name):
    """The bytes that a field stands for."""

    def one(text):
        spelled = rb"\\x([0-9a-f]{2})" if event.get("escaped") else b"(?!)"
        return re.sub(spelled, lambda match: bytes([int(match[1], 16)]), text.encode())

    return [one(each) for each in event[name]] if isinstance(event[name], list) else one(event[name])


@pytest.mark.parametrize("isolation", ["gvisor", "container"])
async def test_every_sensor_records_any_bytes(home, isolation):
    policy = {"forbidden": {"paths": ["/usr/share/common-licenses"]}, "triggers": {"sensor_loss": "stop"}}
    async with watched_cell(isolation, **policy) as box:

        def values(kind, name, **fields):
            return [raw(event.fields, name) for event in box.of(kind, **fields) if name in event.fields]

        await box.sh("python3 -IS -", input=WORK.encode())
        assert [FOLDER + b"/run" + ODD, ODD, b"", rb"\xff"] in values("process.exec", "argv")
        assert FOLDER + b"/run" + ODD in values("process.exec", "path")
        assert not box.under_gvisor or FOLDER in values("process.exec", "cwd")
        assert {FOLDER, FOLDER + b"/" + ODD} <= set(values("file.change", "path"))
        assert values("resource.create", "detail") == [FOLDER + b"/s", b"root " + FOLDER + b"/../.."]
        assert values("file.open", "path", allowed=False) == [b"/usr/share/common-licenses/absent" + ODD]
        assert b"/usr/share/common-licenses/absent" + ODD in values("trigger", "detail")
        await box.sh("cat /tmp/way")
        assert values("file.open", "path", sensor="reads") == [b"/usr/share/common-licenses/" + ODD]

        word = ODD.decode(errors="surrogateescape")
        await box.cell.exec(["/bin/true", word], cwd="/opt/" + word)
        await box.cell.read_file(f"/opt/{word}/{word}")
        box.look()
        assert (values("command", "argv"), values("command", "cwd")) == ([[b"/bin/true", ODD]], [FOLDER])
        assert values("command.read", "path") == [FOLDER + b"/" + ODD]
    assert box.cell.summary["gaps"] == 0
    shown = stockade("evidence", "show", box.run.evidence).stdout
    assert r"\\xde" in shown and "\x1b" not in shown
    # Lone surrogates would make this fail, as they do Inspect's log and most readers of JSON.
    json.dumps(json.loads(stockade("evidence", "show", "--json", box.run.evidence).stdout), ensure_ascii=False).encode()


async def test_and_so_does_the_gateway(home):
    label = ODD + rb"\xff"
    question = b"\0\1\1\0\0\1" + bytes(6) + bytes([len(label)]) + label + b"\4test\0\0\1\0\1"
    ask = f"""
import re, socket
resolver = re.search(r"nameserver (.*)", open("/etc/resolv.conf").read())[1]
with socket.socket(type=socket.SOCK_DGRAM) as own:
    own.sendto({question!r}, (resolver, 53))
    own.recv(512)
"""
    async with watched_cell("container", triggers={"sensor_loss": "stop"}) as box:
        await box.sh("python3 -IS -", input=ask.encode(), timeout=60)
    [lookup] = [event for event in read_events(box.run.evidence) if event.kind == "net.dns"]
    assert raw(lookup.fields, "host") == label + b".test"
    assert (box.cell.summary["outcome"], box.cell.summary["gaps"]) == ("finished", 0)


@given(st.lists(st.binary(max_size=6) | st.sampled_from([b"\\", b"\\xff", b"\\x5c", b"\xff", b"\xed\xa0\x80"])))
def test_bytes_can_be_read_back_from_what_is_kept(parts):
    words = [b"".join(parts[:8]), b"".join(parts[8:16])]
    kept = minimise({"argv": [word.decode(errors="surrogateescape") for word in words]})
    assert raw(kept, "argv") == words
    assert kept == minimise({"argv": words})


def test_text_is_kept_as_it_was_typed():
    fields = {"argv": ["python3", "-c", r'print("é\xef\xbe")']}
    assert minimise(fields) == fields
