"""A link that stalls, is cut or is long, and a client or a warden that is killed."""

import subprocess
import sys
import time
from pathlib import Path

import anyio
import pytest

import stockade
from stockade.client.warden import ask_now
from stockade.evidence.folder import read_events
from stockade.evidence.seal import public_key_path
from stockade.evidence.verify import verify
from stockade.spec.hosts import kept_home
from stockade.wire import version
from stockade.wire.host import Ping
from tests.core.cells import STOCKADE, output
from tests.core.leftovers import cell_processes, leftovers
from tests.remote.conftest import as_client_of
from tests.remote.evaluations import SCORES, evaluate, scores_far_and_near, scores_of
from tests.remote.sshd import DELAYED_PORT, ROUND_TRIP_S, running_sshd
from tests.wardens import running_warden, spare_of, wait_until

CONTAINER = {"isolation": "container"}
LEASE_S = 4


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setenv("STOCKADE_LEASE", f"{LEASE_S}s")


def relays(sshd):
    """Whatever is logged in to the host."""
    listed = subprocess.run(["pgrep", "-f", "stockade serve --stdio"], capture_output=True, text=True).stdout
    network = Path(sshd.host_network).readlink()
    return [
        pid for pid in listed.split() if (path := Path(f"/proc/{pid}/ns/net")).exists() and path.readlink() == network
    ]


async def until(condition):
    await anyio.to_thread.run_sync(wait_until, condition)


@pytest.mark.anyio
async def test_a_short_stall_kills_nothing_and_a_silent_lease_does(far, short_lease):
    with pytest.raises(stockade.HostError, match=f"ssh://far was silent for {LEASE_S} s"):
        async with stockade.open_run(CONTAINER) as run, run.cell() as cell, anyio.create_task_group() as group:
            with far.cut():
                group.start_soon(cell.write_file, "/kept", b"here")
                await anyio.sleep(LEASE_S / 8)
            assert await output(cell, "until [ -s /kept ]; do sleep 0.05; done; cat /kept") == "here"
            with far.cut():
                began = time.monotonic()
                await until(lambda: not cell_processes(far.home))
                assert time.monotonic() - began > 0.9 * LEASE_S
                await until(lambda: not leftovers(far.home) and not relays(far) and run._is_over)
    assert f"silent for {LEASE_S} s" in far.home.log.read_text()
    assert verify(run.evidence).state == "unsealed"
    async with stockade.open_run(CONTAINER):  # the next run on that host completes the copy
        pass
    assert verify(run.evidence, public_key_path(far.home)).state == "whole"
    assert [each.fields["teardown"]["verified"] for each in read_events(run.evidence) if each.kind == "cell.end"] == [
        True
    ]


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_solver_that_blocks_the_event_loop_keeps_its_cell(far, short_lease):
    async with stockade.open_run(CONTAINER) as run, run.cell() as cell:
        time.sleep(2 * LEASE_S)
        assert await output(cell, "echo alive") == "alive"


@pytest.mark.slow
@pytest.mark.parametrize("retries", [0, 1])
def test_a_lost_link_is_a_sample_error_and_a_retry_scores_as_ever(far, short_lease, tmp_path, retries):
    cuts = []

    async def cut_once(state):
        if not cuts:
            cuts.append(state.sample_id)
            with far.cut(), anyio.CancelScope(shield=True):
                await until(lambda: not leftovers(far.home))
                await anyio.sleep(LEASE_S / 2)

    log = evaluate(tmp_path, cut_once, max_samples=1, fail_on_error=False, retry_on_error=retries)
    [struck] = [sample for sample in log.samples if sample.id in cuts]
    [error] = struck.error_retries if retries else [struck.error]
    assert "ssh://far was silent" in error.message
    assert scores_of(log) == {name: score for name, score in SCORES.items() if retries or name not in cuts}
    assert [verify(folder).state for folder in kept_home("ssh://far").evidence.iterdir()] == ["whole", "whole"]


@pytest.mark.slow
def test_scores_are_the_same_over_a_long_link_and_on_this_machine(far, home, tmp_path, monkeypatch):
    monkeypatch.setenv("STOCKADE_HOST", f"{far.url}:{DELAYED_PORT}")
    there, here = scores_far_and_near(ROUND_TRIP_S, home, tmp_path, monkeypatch)
    assert there == here == SCORES


def test_nothing_outlives_a_killed_client_and_its_copy_can_be_completed(far):
    words = ["exec", "--isolation", "container", "--", "sh", "-c", "echo; sleep 600"]
    with subprocess.Popen([*STOCKADE, *words], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as client:
        assert client.stdout.readline() and cell_processes(far.home) and relays(far)
        client.kill()
    [copy] = kept_home("ssh://far").evidence.iterdir()
    wait_until(lambda: not leftovers(far.home) and not relays(far))
    wait_until(lambda: verify(far.home.evidence / copy.name).state == "whole")
    assert verify(copy).state == "unsealed"
    fetched = subprocess.run([*STOCKADE, "evidence", "fetch", copy.name], capture_output=True, text=True)
    assert (fetched.returncode, fetched.stdout[:6]) == (0, "Whole:"), fetched


@pytest.mark.slow
def test_a_killed_warden_costs_a_retry_and_root_starts_another(home, tmp_path):
    with spare_of(home) as spare, running_sshd(spare) as sshd, as_client_of(sshd, tmp_path / "state"):
        with running_warden(spare) as first:

            async def kill_once(state):
                if first.poll() is None:
                    first.kill()
                    first.wait()
                    await anyio.sleep(60)  # the fault ends the sample

            log = evaluate(tmp_path, kill_once, max_samples=1, retry_on_error=1)
        try:
            assert scores_of(log) == SCORES
            assert sum(len(sample.error_retries) for sample in log.samples) == 1
            assert not leftovers(spare)
        finally:
            subprocess.run(["kill", str(ask_now(Ping()).pid)], check=True)
            wait_until(lambda: not spare.socket.exists())


def test_another_release_is_served_and_another_protocol_is_told_what_to_upgrade(far, monkeypatch):
    monkeypatch.setattr(stockade, "__version__", "9.9.9")
    assert ask_now(Ping()).pid
    monkeypatch.setattr(version, "PROTOCOL", 100)
    monkeypatch.setattr(version, "OLDEST_PROTOCOL", 99)
    with pytest.raises(stockade.HostError, match=r"ssh://far: .*9\.9\.9 \(protocol 100\)") as refused:
        ask_now(Ping())
    assert refused.value.fix == version.UPGRADE_WARDEN


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("echo 'No such option: --stdio' >&2; exit 2", "too old"),
        ("exec no-such-program", "Install Stockade there"),
        ("echo Welcome to this host; cat", "login scripts print nothing"),
        (
            f'{sys.executable} -c \'import os; os.write(1, b"\\5\\0\\0\\0\\0\\0\\0\\0\\16{{\\"protocol\\":1}}")\'; cat',
            "Upgrade",
        ),
    ],
    ids=["old", "absent", "chatty", "no leases"],
)
def test_a_far_end_that_is_no_warden_of_ours_is_explained(far, script, said):
    program = far.folder / "far-bin/stockade"
    real = program.read_text()
    program.write_text(f"#!/bin/sh\n{script}\n")
    try:
        with pytest.raises(stockade.HostError, match=said):
            ask_now(Ping())
    finally:
        program.write_text(real)
