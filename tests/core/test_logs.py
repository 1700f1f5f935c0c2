"""`stockade logs`, as a user runs it."""

import os
import random
import subprocess
import time

import anyio
import pytest

import stockade
from stockade.api.run import lone_service
from stockade.cell.output import ServiceOutput, Tail
from stockade.engine import output as engine_output
from stockade.engine.framing import CHUNK_BYTES, ProtocolError, pack
from stockade.evidence.folder import read_events
from stockade.spec.cell.cell import DEFAULT_IMAGE, CellSpec, Service
from stockade.spec.home import Home
from stockade.warden import kept_output
from stockade.warden.principal import Principal
from tests.core.cells import STOCKADE, output, policy_for, stockade_says
from tests.surface.keys import pinned

pytestmark = pytest.mark.anyio


def talking(name, script):
    return Service(name=name, image=DEFAULT_IMAGE, command=("bash", "-c", script))


async def test_output_is_shown_live_and_after_the_end_capped_and_escaped(isolation):
    chat = r"printf 'one\r\n\033[2J\xff two\n'; until [ -e /tmp/go ]; do sleep 0.1; done; echo three >&2; sleep 600"
    spec = CellSpec(services=(talking("chat", chat), talking("flood", "seq 1000000")))
    said = ["chat | one", r"chat | \x1b[2J\xff two", "chat | three"]
    async with stockade.open_run(policy_for(isolation)) as run, run._cell(spec) as cell:
        command = [*STOCKADE, "logs", cell.id, "--follow", "--service", "chat"]
        following = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert [following.stdout.readline().rstrip("\n") for _ in range(2)] == said[:2]
        await output(cell, "touch /tmp/go")
        assert following.stdout.readline() == said[2] + "\n"
        while not pinned("logs", stockade_says("logs", cell.id, "--json"))["services"][1]["output"].endswith(
            "1000000\n"
        ):
            await anyio.sleep(0.1)
    assert (following.communicate(timeout=60)[0], following.returncode) == ("", 0)
    lines = stockade_says("logs", cell.id).splitlines()
    assert lines[:4] == [*(line.replace(" |", "  |") for line in said), "flood ! 6.32 MiB are not kept"]
    assert lines[-1] == "flood | 1000000"
    assert sum(len(line) - len("flood |") for line in lines[4:]) == 256 << 10
    assert "999999" not in (run.evidence / "events.jsonl").read_text()


async def test_an_unhealthy_service_is_quoted_and_the_rest_can_be_read(isolation):
    script = r"seq 2000; printf 'no \033[1mdatabase\n'; touch /tmp/said; sleep 600"
    sick = {"test": ("sh", "-c", "until [ -e /tmp/said ]; do sleep 0.1; done; false"), "interval_s": 0.1, "retries": 2}
    async with stockade.open_run(policy_for(isolation)) as run:
        with pytest.raises(stockade.CellDiedError, match="did not become healthy") as caught:
            async with run._cell(lone_service(idle=False, command=("bash", "-c", script), healthcheck=sick)):
                pass
    assert caught.value.message.endswith("\n2000\nno \\x1b[1mdatabase")
    assert "database" not in next(e for e in read_events(run.evidence) if e.kind == "cell.end").fields["died"]
    words = caught.value.fix.partition("`stockade ")[2].partition("`")[0].split()
    assert stockade_says(*words).startswith("default | 1\ndefault | 2\n")


def test_a_cell_that_is_not_there_is_refused_plainly(home):
    done = subprocess.run([*STOCKADE, "logs", "../ledger"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.startswith("stockade: You have no cell ../ledger")) == (2, True)


@pytest.mark.parametrize("seed", range(5))
def test_a_reader_gets_every_byte_in_order_or_is_told_how_many_it_lost(seed, monkeypatch):
    monkeypatch.setattr(engine_output, "_BATCH_S", 0.001)
    chance, copy, written, position = random.Random(seed), ServiceOutput(["a"]), b"", 0

    def announce(note):
        assert len(pack(note)) <= CHUNK_BYTES
        copy.receive(note)

    source = engine_output.Output("a", announce)
    for _ in range(40):
        for _ in range(chance.randrange(4)):
            source._add(chunk := chance.randbytes(chance.choice([1, 100, 128 << 10])))
            written += chunk
        source.flush()
        if chance.random() < 0.5:
            lost, data = copy.tails["a"].since(position)
            assert data == written[position + lost :]
            assert not lost or len(data) == engine_output.KEPT_BYTES
            position = len(written)


@pytest.mark.parametrize("wrong", [{"output": "b"}, {"data": "é"}, {"data": "a"}, {"skipped": -1}, {"skipped": "1"}])
def test_a_malformed_note_is_a_breach(wrong):
    with pytest.raises(ProtocolError):
        ServiceOutput(["a"]).receive({"output": "a", "data": "", "skipped": 0} | wrong)


def test_kept_output_is_its_owners_and_the_oldest_goes_first(tmp_path, monkeypatch):
    monkeypatch.setattr(kept_output, "MAX_CELLS", 2)
    kept, names = kept_output.KeptOutput(home := Home(tmp_path)), [f"{number:012x}" for number in range(4)]
    for name, days in zip(names, (8, 3, 2, 1), strict=True):
        kept.add(name, 1000, {"a": Tail(bytearray(b"text"), 4)})
        os.utime(home.output / f"{name}.json", (0, time.time() - days * 86400))
    assert [bool(kept.find(names[3], Principal(uid, 1))) for uid in (1000, 0, 1001)] == [True, True, False]
    kept.expire()
    assert [bool(kept.find(name, Principal(0, 1))) for name in names] == [False, False, True, True]
