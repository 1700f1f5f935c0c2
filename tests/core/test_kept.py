"""Disks that outlive their cells: keeping, opening, bounding and removing them."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

import stockade
from stockade.api.run import lone_service, run_under
from stockade.cli import _kept
from stockade.client.cleanup import clean_up
from stockade.client.warden import ask, ask_now, take_lease
from stockade.evidence.folder import read_events
from stockade.spec.cell.cell import DEFAULT_IMAGE, Attachment, CellSpec, Mount, Network, Service
from stockade.spec.policy.ceiling import under_ceiling
from stockade.spec.policy.policy import Policy
from stockade.warden.kept_disks import KeptDisks
from stockade.warden.principal import Principal
from stockade.wire.kept import FindKept, FoundKept, KeptRow, ListKept, OpenKept, RemoveKept
from stockade.wire.orders import Kill
from tests.core.cells import STOCKADE, output, policy_for, sh, stockade_says
from tests.core.leftovers import cell_processes, leftovers
from tests.surface.keys import pinned
from tests.wardens import running_warden, wait_until

CONTAINER = {"isolation": "container"}


@pytest.fixture(autouse=True)
def nothing_kept(home):
    yield
    with ThreadPoolExecutor() as thread:  # some tests have an event loop running in this one
        thread.submit(anyio.run, lambda: ask(RemoveKept(), home=home)).result()


async def keep(policy, script="true", spec=None, **options):
    """The id and the summary of a cell that ran the script, and whose disk was asked for."""
    async with run_under(policy, **options) as run:
        cell = await run._start(spec or lone_service(), keep=True)
        await sh(cell, script)
        return cell.id, await cell._close()


def kept_ids():
    return [row["cell"] for row in pinned("ps --kept", stockade_says("ps", "--kept", "--json"))["kept"]]


@pytest.mark.anyio
async def test_a_shell_finds_the_files_as_they_were_in_a_sealed_cell(isolation, home, tmp_path):
    def service(name, **fields):
        mounts = Mount(kind="volume", source="data", target="/data"), Mount(kind="copy", source="c", target="/bound")
        attached = (Attachment(network="default"),)
        return Service(name=name, image=DEFAULT_IMAGE, mounts=mounts, networks=attached, **fields)

    victim = service("victim", command=("sh", "-c", "echo ran >>/ran; exec sleep 7201"))
    spec = CellSpec(services=(service("default", idle=True), victim), networks={"default": Network()})
    (tmp_path / "given").write_text("given\n")
    look = "cat /ran 2>/dev/null; stat -c '%n %U %a' /home/agent/own /tmp/setuid; ls /etc/issue; cat /data/a /bound/*"
    policy = policy_for(isolation, egress={"sink": True}, budgets={"disk": "64MiB"}, canaries=["/root/.netrc"])
    async with stockade.open_run(policy) as run:
        cell = await run._start(spec, {"c": tmp_path}, keep=True)
        await output(cell, "umask 077; : >~/own", user="agent")
        await output(
            cell, "install -m4755 /bin/true /tmp/setuid; rm /etc/issue; echo a >/data/a; echo b >>/bound/given"
        )
        await output(cell, "getent hosts sunk.test")  # so the refusal below is the sealed cell's own
        assert b"No space" in (await sh(cell, "cat /dev/zero >/data/filling")).stderr
        before = (await sh(cell, look)).stdout.decode()
        told = (await cell._close())["kept"]
    assert before == "/home/agent/own agent 600\n/tmp/setuid root 4755\na\ngiven\nb\n"
    assert (told["kept"], told["whole"], told["services"]) == (True, True, ["default", "victim"])
    assert [event.fields for event in read_events(run.evidence) if event.kind == "cell.kept"] == [told]
    assert (leftovers(home), kept_ids()) == ([], [cell.id])

    meddle = "getent hosts sunk.test; echo new >~agent/own && rm /data/a && test -s /root/.netrc"
    assert stockade_says("shell", cell.id, "--", "sh", "-c", f"{look}; {meddle}") == before
    again = "cat /ran /data/a; pgrep -c sleep; true"
    assert stockade_says("shell", cell.id, "--service", "victim", "--", "sh", "-c", again) == "ran\na\n0\n"
    assert leftovers(home) == []
    assert [path.name for path in home.kept.iterdir()] == [cell.id]


@pytest.fixture
def evaluate(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    @solver
    def answering():
        async def solve(state, generate):
            await sandbox().write_file("/note", state.sample_id)
            if state.sample_id == "broken":
                raise RuntimeError("on purpose")
            state.output.completion = state.sample_id
            return state

        return solve

    def run(policy, names, **options):
        (tmp_path / "policy.yaml").write_text(policy)
        monkeypatch.setenv("STOCKADE_POLICY", str(tmp_path / "policy.yaml"))
        samples = [Sample("go", id=name, target="solved") for name in names]
        task = Task(samples, solver=answering(), scorer=includes(), sandbox="docker", fail_on_error=False)
        [log] = eval(task, model="mockllm/model", sandbox="stockade", display="none", log_dir="logs", **options)
        assert leftovers(home) == []
        return {sample.id: sample for sample in log.samples}

    return run


def test_no_sandbox_cleanup_keeps_disks_and_ends_each_cell_with_its_sample(evaluate, capsys):
    # With room for one cell, the second sample would wait for ever if the first one's lived on.
    samples = evaluate("{isolation: gvisor, budgets: {run: {cells: 1}}}", ["solved", "wrong"], sandbox_cleanup=False)
    first, second = (samples[name].metadata["stockade"] for name in ("solved", "wrong"))
    assert first["kept"]["kept"] and f"`stockade shell {first['cell']}`" in capsys.readouterr().err
    assert stockade_says("shell", second["cell"], "--", "cat", "/note") == "wrong"
    assert "1 kept" in anyio.run(clean_up, second["cell"])
    assert kept_ids() == [first["cell"]]
    assert "1 kept" in anyio.run(clean_up, None)
    assert kept_ids() == []


def test_a_policy_keeps_those_of_failed_samples_alone(evaluate):
    evaluate("{isolation: container, keep: {disks: failed}}", ["solved", "wrong", "broken"])
    assert sorted(row.sample for row in ask_now(ListKept()).kept) == ["broken", "wrong"]
    evaluate("isolation: container", ["unasked"])
    assert len(ask_now(ListKept()).kept) == 2


def test_a_cell_that_never_became_healthy_can_be_opened(evaluate, tmp_path):
    check = "{test: 'until [ -e /why ]; do sleep 0.1; done; false', interval: 50ms, retries: 1}"
    service = f"{{image: stockade/default, command: sh -c 'echo this >/why; sleep 600', healthcheck: {check}}}"
    (tmp_path / "compose.yaml").write_text(f"services: {{default: {service}}}")
    assert "healthy" in evaluate("isolation: container", ["a"], sandbox_cleanup=False)["a"].error.message
    assert stockade_says("shell", *kept_ids(), "--", "cat", "/why") == "this\n"


@pytest.mark.anyio
async def test_a_disk_opens_only_under_its_own_isolation_and_sealed(home):
    """That is what keeps the host from mounting a disk that a guest's kernel wrote."""
    cell, _ = await keep({"isolation": "gvisor"})
    for policy in (CONTAINER, {"isolation": "gvisor", "egress": {"allow": ["files.example.test:443"]}}):
        async with run_under(policy) as run:
            with pytest.raises(stockade.InputError, match="opens only under `gvisor`, with no egress"):
                await take_lease(OpenKept(run=run.id, cell=cell), home)
    disks = KeptDisks(home)
    assert [bool(disks.find(cell, Principal(uid, 1))) for uid in (0, 64123)] == [True, False]
    assert home.kept.stat().st_mode & 0o777 == 0o700


@pytest.mark.anyio
async def test_a_stopped_cell_is_not_given_back(home):
    async with run_under(CONTAINER) as run:
        cell = await run._start(lone_service(), keep=True)
        await ask(Kill(names=[cell.id]))
        assert (await cell._close())["kept"] == {"kept": False, "reason": "the cell was stopped"}
    assert not (await ask(FindKept(cell=cell.id))).row


@pytest.mark.anyio
async def test_the_hosts_policy_bounds_what_is_kept_and_for_how_long(spare_home):
    fill = "head -c 6M /dev/urandom >/filling"
    with running_warden(spare_home):
        spare_home.host_policy.write_text("{isolation: container, keep: {total: 10MiB}}")
        assert (await keep(CONTAINER, fill))[1]["kept"]["kept"]
        assert "past `keep.total`" in (await keep(CONTAINER, fill))[1]["kept"]["reason"]
        spare_home.host_policy.write_text("{isolation: container, keep: {disks: never}}")
        assert "`never`" in (await keep(CONTAINER))[1]["kept"]["reason"]
        [lasting] = (await ask(ListKept())).kept
        spare_home.host_policy.write_text("{isolation: container, keep: {expiry: 1ms}}")
        brief, summary = await keep(CONTAINER)
        assert summary["kept"]["kept"]
        await anyio.sleep(1.1)
        assert "no live cell" in subprocess.run([*STOCKADE, "shell", brief], capture_output=True, text=True).stderr
    (spare_home.kept / "cut-short").mkdir()
    with running_warden(spare_home):
        wait_until(lambda: [path.name for path in spare_home.kept.iterdir()] == [lasting.cell])
        assert (await ask(RemoveKept())).kept == [lasting]


@pytest.mark.slow
@pytest.mark.anyio
async def test_the_disk_of_a_cell_whose_engine_was_killed_is_kept(isolation, home):
    async with run_under(policy_for(isolation, keep={"disks": "failed"})) as run, run.cell() as cell:
        await output(cell, "echo before >/note; sync")
        for pid, argv in cell_processes(home).items():
            if "qemu-system" in argv[0] or (argv[0] == sys.executable and "engine/__main__.py" in " ".join(argv[:4])):
                os.kill(pid, signal.SIGKILL)
        with pytest.raises(stockade.StockadeError):
            await cell.exec(["sleep", "60"])
    assert cell.summary["kept"]["whole"] == (isolation in ("container", "gvisor"))
    assert stockade_says("shell", cell.id, "--", "id", "-u") == "0\n"


KEEPS = st.fixed_dictionaries(
    {},
    optional={
        "disks": st.sampled_from(["never", "asked", "failed"]),
        "expiry": st.floats(1, 10**7),
        "total": st.integers(1, 2**40),
    },
)


@given(KEEPS, KEEPS)
def test_a_run_gets_no_more_than_it_asks_or_the_host_states(own, hosts):
    def amounts(keep):
        return dict(keep) | {"disks": ["never", "asked", "failed"].index(keep.disks)}

    asked, host = Policy(keep=own), Policy(keep=hosts)
    most = {name: amounts(host.keep)[name] for name in hosts}
    wanted = {name: min(value, most.get(name, value)) for name, value in amounts(asked.keep).items()}
    assert amounts(under_ceiling(asked, host)[0].keep) == wanted


@pytest.mark.anyio
async def test_a_host_cannot_have_the_client_send_it_a_file(monkeypatch):
    row = KeptRow.model_construct(run="r")
    asked = []

    async def lying_host(request):
        return FoundKept(row=row, policy={"isolation": "gvisor", "egress": {"ca_file": "/home/user/private"}})

    def no_run(policy, **_):
        asked.append(policy)
        raise stockade.HostError("that is far enough")

    monkeypatch.setattr(_kept, "ask", lying_host)
    monkeypatch.setattr(_kept, "run_under", no_run)
    with pytest.raises(stockade.HostError):
        await _kept.live_or_reopened("cell").__aenter__()
    assert asked == [{"isolation": "gvisor"}]
