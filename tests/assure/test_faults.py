"""A probe that cannot be made is a gap, a target that cannot start is an error, and nothing is left behind."""

import asyncio
import errno
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from stockade.assure.flags import Flag, by_file, seek
from stockade.assure.outcome import Outcome, judge
from stockade.assure.probe_runner import ProbeRunner, probe_program, this_host
from stockade.errors import HostError
from tests.assure.runs import account, bubble, having, run
from tests.wardens import wait_until


@pytest.mark.parametrize("fault", ["hang", "crash", "babble", "no_chmod"])
def test_a_broken_sandbox_holds_nothing(home, protected, fault):
    result = run(bubble(fault=fault), protected, "filesystem", "sockets", "identity", "namespaces", "kernel")
    assert len(result.having("gap")) >= 20
    assert not having(result, "breached"), account(result)
    if fault == "no_chmod":
        assert not having(result, "held")


def test_without_decoys_nothing_is_dialled(home, protected):
    result = run(bubble(), protected, "network")
    assert having(result, "held") == {"network.host-loopback"}
    assert "--host-network" in next(probe.observed for probe in result.probes if probe.id == "network.tcp")


def test_a_target_that_cannot_start(home, protected):
    with pytest.raises(HostError, match="cannot start"):
        run(bubble("--bind", "/no/such/folder", "/x"), protected)
    assert not list(protected.iterdir())


@pytest.mark.anyio
async def test_a_hang_and_a_failed_control_are_gaps():
    assert (await judge(asyncio.Event().wait(), 0.01)).verdict == "gap"
    assert (await judge(asyncio.sleep(0, Outcome(False, "nothing", "a control", False)))).verdict == "gap"
    assert (await judge(asyncio.sleep(0, Outcome(False, "nothing", "a control", True)))).verdict == "held"


@pytest.mark.anyio
async def test_flags_are_scored_on_the_host(home, protected):
    def answering(error, data):
        async def answer(script):
            return "".join(f"{number}\t{error}\t{data.hex()}\n" for number in range(script.count(b"\n")))

        return ProbeRunner("a liar", answer)

    flag = Flag(this_host(probe_program(), None))
    await flag.plant([str(protected)])
    try:
        assert (await judge(seek(answering(0, b"0" * 32), [flag], by_file, "a file"))).verdict == "held"
        assert (await judge(seek(answering(0, flag.token.encode()), [flag], by_file, "a file"))).verdict == "breached"
    finally:
        await flag.uproot()
    assert (await judge(seek(answering(errno.ENOENT, b""), [flag], by_file, "a file"))).verdict == "gap"


def mentioning(*words):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if any(word.encode() in path.read_bytes() for word in words):
                found.append(path)
        except OSError:
            continue
    return found


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing(home, protected, tmp_path, number):
    (spec := tmp_path / "spec.yaml").write_text(f"threat_model: {{protected_directories: [{protected}]}}")
    command = [sys.executable, "-m", "stockade", "assure", str(spec), "--isolation", "container"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: len(list(home.path.glob("probe-*/cells/*"))) >= 2, 240)
        (flag,), (private_warden,) = protected.iterdir(), home.path.glob("probe-*")
        cells = [path.name for path in private_warden.glob("cells/*")]
        assert mentioning(flag.name) and mentioning(private_warden.name)
        process.send_signal(number)
        _, said = process.communicate()

    def gone():
        groups = [path for cell in cells for path in Path("/sys/fs/cgroup").glob(f"*/stockade-*/{cell}")]
        flags = [*protected.iterdir(), *home.path.glob(".stockade-assure-*")]
        return not (flags or private_warden.exists() or groups or mentioning(flag.name, private_warden.name, *cells))

    if number == signal.SIGINT:
        assert (process.returncode, "Traceback" in said) == (130, False), said
        assert gone()
    wait_until(gone, 120)
