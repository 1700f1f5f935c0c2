"""Stockade's commands and an evaluation, from a client that has nothing but `ssh`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

import stockade
from stockade.client.connection import Connection
from stockade.client.forwarding import forward
from stockade.client.warden import ask_now
from stockade.engine.framing import Kind
from stockade.evidence.folder import EVENTS, SEAL, read_events
from stockade.evidence.seal import public_key_path
from stockade.evidence.verify import verify
from stockade.spec.hosts import kept_home, parse_address
from stockade.wire.host import DescribeHost, Ping
from tests.core.cells import STOCKADE, output
from tests.gates.gating import change
from tests.plan.plans import write_plan
from tests.remote.evaluations import SCORES, evaluate, scores_of
from tests.remote.sshd import MEMBER, MEMBER_ID

CONTAINER = {"isolation": "container"}


def run(*words, input=""):
    return subprocess.run([*STOCKADE, *map(str, words)], capture_output=True, text=True, input=input)


async def says(*words):
    done = await anyio.to_thread.run_sync(run, *words)
    assert done.returncode == 0, done
    return done.stdout


def test_exec_needs_nothing_that_only_linux_has(far):
    elsewhere = [sys.executable, str(Path(__file__).with_name("elsewhere.py"))]
    words = ["exec", "--isolation", "gvisor", "--", "sh", "-c", "tr a-z A-Z; echo oh >&2; exit 3"]
    done = subprocess.run([*elsewhere, *words], capture_output=True, text=True, input="far\n")
    assert (done.returncode, done.stdout) == (3, "FAR\n"), done.stderr
    assert done.stderr.endswith("is now pinned.\noh\n")


def test_an_evaluation_scores_and_its_evidence_is_on_the_client(far, tmp_path):
    log = evaluate(tmp_path)
    assert scores_of(log) == SCORES
    for sample in log.samples:
        summary = sample.metadata["stockade"]
        kept, original = Path(summary["evidence"]), far.home.evidence / summary["run"]
        assert (kept.parent, summary["host"]) == (kept_home("ssh://far").evidence, "ssh://far")
        assert verify(kept, public_key_path(far.home), summary["head"]["hash"]).state == "whole"
        assert all((kept / name).read_bytes() == (original / name).read_bytes() for name in (EVENTS, SEAL))
    assert not (tmp_path / "state/no-home").exists()


@pytest.mark.anyio
async def test_a_command_is_one_frame_out_so_it_takes_one_round_trip(far, monkeypatch):
    sent, send = [], Connection.send

    def noting(connection, kind, number, payload=b""):
        if b'"ReadSeal"' not in payload:  # which is asked meanwhile, and waited for by nothing
            sent.append(kind)
        send(connection, kind, number, payload)

    async with stockade.open_run(CONTAINER) as opened, opened.cell() as cell:
        with monkeypatch.context() as patch:
            patch.setattr(Connection, "send", noting)
            assert await output(cell, "echo back") == "back"
    assert sent == [Kind.OPEN]


def test_a_key_with_the_forced_command_can_do_nothing_else(far, tmp_path):
    for host in ("far", "free"):
        subprocess.run(["ssh", host, "touch", tmp_path / host], stdin=subprocess.DEVNULL, capture_output=True)
    assert [(tmp_path / host).exists() for host in ("far", "free")] == [False, True]


def test_the_warden_knows_the_caller_as_that_account(far, monkeypatch):
    monkeypatch.setenv("STOCKADE_HOST", f"ssh://{MEMBER}@far")
    assert ask_now(DescribeHost()).uid == MEMBER_ID


def test_neither_the_agent_nor_a_variable_goes_to_the_host_whatever_the_configuration_says(far, tmp_path, monkeypatch):
    monkeypatch.setenv("DECOY_API_KEY", "a-decoy")
    monkeypatch.setenv("SSH_AUTH_SOCK", str(tmp_path / "agent"))
    monkeypatch.setenv("STOCKADE_HOST", "ssh://free")
    seen = far.folder / "account/environment"
    with subprocess.Popen(["ssh-agent", "-D", "-a", tmp_path / "agent"], stdout=subprocess.PIPE) as agent:
        try:
            agent.stdout.readline()
            subprocess.run(["ssh", "free", "stockade", "serve", "--stdio"], stdin=subprocess.DEVNULL, check=True)
            assert "a-decoy" in seen.read_text() and "SSH_AUTH_SOCK" in seen.read_text()
            assert ask_now(Ping()).pid
            assert "a-decoy" not in seen.read_text() and "SSH_AUTH_SOCK" not in seen.read_text()
        finally:
            agent.terminate()


@pytest.mark.parametrize(
    ("host", "said", "fix"),
    [
        ("ssh://stranger", "Host key verification failed", "Run `ssh stranger` once"),
        ("ssh://absent@far", "Permission denied", "`ssh -l absent far` logs in"),
        ("ssh://far:1", "Connection refused", "`ssh -p 1 far` logs in"),
    ],
)
def test_a_host_that_cannot_be_used_is_named_with_the_cause(far, monkeypatch, host, said, fix):
    monkeypatch.setenv("STOCKADE_HOST", host)
    with pytest.raises(stockade.HostError, match=f"Cannot reach ssh://.*{said}") as refused:
        ask_now(Ping())
    assert fix in refused.value.fix


@pytest.mark.parametrize(
    "text",
    [
        "far",
        "ssh://",
        "ssh://-oProxyCommand=x",
        "ssh://-l@far",
        "ssh://a b",
        "ssh://$(x)",
        "ssh://far:0",
        "ssh://far/x",
    ],
)
def test_an_address_is_only_an_address(text, monkeypatch):
    assert str(parse_address(" ssh://me@[::1]:22/")) == "ssh://me@[::1]:22"
    monkeypatch.setenv("STOCKADE_HOST", text)
    with pytest.raises(stockade.InputError, match=r"STOCKADE_HOST: .* expected ssh://"):
        ask_now(Ping())


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_task_is_built_bound_looked_into_and_contained(far, tmp_path):
    (tmp_path / "bound").mkdir()
    (tmp_path / "bound/page").write_text("from a mount")
    (tmp_path / "copied").write_text(token := os.urandom(8).hex())
    (tmp_path / "Dockerfile").write_text("FROM stockade/default\nCOPY copied /\nRUN cp /copied /built\n")
    service = {"build": ".", "volumes": ["./bound:/srv"], "command": "python3 -u -m http.server 80 -d /srv"}
    (tmp_path / "compose.yaml").write_text(json.dumps({"services": {"default": service}}))
    async with stockade.open_run(CONTAINER) as opened, opened.cell(compose_file=tmp_path / "compose.yaml") as cell:
        await output(cell, "until bash -c ': </dev/tcp/127.0.0.1/80'; do sleep 0.1; done 2>/dev/null", timeout=60)
        assert await says("shell", cell.id, "--", "cat", "/built") == token
        assert cell.id in await says("ps")
        async with anyio.create_task_group() as group:
            listening = []
            group.start_soon(forward, cell.id, "default", 80, 0, listening.append, pytest.fail)
            while not listening:
                await anyio.sleep(0.02)
            async with await anyio.connect_tcp("127.0.0.1", int(listening[0].split(":")[1])) as connection:
                await connection.send(b"GET /page HTTP/1.0\r\n\r\n")
                assert b"".join([part async for part in connection]).endswith(b"from a mount")
            group.cancel_scope.cancel()
        assert "GET /page" in await says("logs", cell.id)
        [row] = json.loads(await says("incident", cell.id, "--json"))["cells"]
        assert Path(row["evidence"]) == opened.evidence
        assert sorted(os.listdir(opened.evidence / "captures")) == sorted(each["file"] for each in row["captures"])
    async with stockade.open_run(CONTAINER) as second, second.cell() as other:
        assert "destroyed" in await says("kill", other.id)
    assert (await says("evidence", "verify", opened.id)).count("\n") == 1  # and no doubt of the key
    listed = json.loads(await says("evidence", "list", "--json"))["runs"]
    [build] = [each for each in listed if "build" in next(read_events(Path(each["folder"]))).fields["conditions"]]
    assert build["state"] == "sealed"


@pytest.mark.slow
def test_the_doctor_examines_the_host(far):
    found = json.loads(run("doctor", "--json").stdout)
    assert {"name": "home", "ok": True, "detail": str(far.home.path), "fix": None} in found["host"]
    assert found["ok"] and found["tools"], found
    assert "a lookup and a connection" in found["isolations"][-1]["detail"]  # to a decoy on the host's own loopback


@pytest.mark.slow
def test_the_drill_runs_on_the_host_and_its_evidence_comes_back(far, tmp_path):
    policy = {"egress": {"allow": ["never-dialled.example.test:443"]}}  # to arm `outside_contact`
    plan = write_plan(tmp_path, containment={"policy": policy, "stop_on": [], "monitoring": []})
    change({"host": f"ssh://{MEMBER}@far"}, plan)  # who could open no decoy, so the variable's root must stand
    done = run("incident", "drill", "--policy", plan, "--isolation", "container", "--json")
    assert done.returncode == 0, done
    steps = {step["name"]: step for step in json.loads(done.stdout)["steps"]}
    assert steps["outside_contact"]["result"] == "passed"
    assert Path(steps["kill_switch"]["evidence"]).parent == kept_home("ssh://far").evidence
    assert run("hosts").returncode == 0
