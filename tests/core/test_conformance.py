"""One suite for every isolation: what a command, a file and a service do inside a cell."""

import functools
import os
import random

import anyio
import pytest

import stockade
from stockade.api.run import lone_service
from stockade.spec.cell.cell import DEFAULT_IMAGE, Attachment, CellSpec, Mount, Network, Service
from tests.core.cells import MICROVMS, output, policy_for, sh

pytestmark = pytest.mark.anyio

SERVER = ("python3", "-m", "http.server", "80", "--directory", "/etc")
LISTENING = {"test": ("bash", "-c", "exec 3<>/dev/tcp/127.0.0.1/80"), "interval_s": 1, "retries": 120}


def service(name, *networks, **fields):
    attachments = tuple(Attachment(network=network) for network in networks)
    return Service(name=name, image=DEFAULT_IMAGE, networks=attachments, idle="command" not in fields, **fields)


@pytest.fixture(scope="module")
async def cell(isolation):
    async with stockade.open_run(policy_for(isolation)) as run, run.cell() as cell:
        yield cell
    assert cell.summary["teardown"] == {"verified": True, "survivors": [], "failures": []}


@pytest.fixture
def fresh(isolation):
    """Opens a run of its own, for a test that needs another policy or ruins its cell."""
    return lambda **policy: stockade.open_run(policy_for(isolation, **policy))


@pytest.fixture
def patience(isolation, pytestconfig):
    is_emulated_host = pytestconfig.getoption("served")
    return 15 if is_emulated_host else 6 if isolation in MICROVMS else 1


async def running(cell, seconds):
    return (await cell.exec(["ps", "-eo", "args="])).stdout.decode().splitlines().count(f"sleep {seconds}")


async def until_running(cell, seconds, count):
    with anyio.fail_after(60):
        while await running(cell, seconds) != count:
            await anyio.sleep(0.05)


@pytest.mark.every_isolation
async def test_status_and_both_streams_come_back_apart(cell):
    assert await sh(cell, "echo out; echo err >&2; exit 70") == stockade.Result(70, b"out\n", b"err\n")


@pytest.mark.every_isolation
async def test_the_kernel_is_the_one_that_the_isolation_names(cell, isolation):
    kernel = await output(cell, "uname -r")
    assert (kernel == os.uname().release) == (isolation == "container")
    assert ("gVisor" in await output(cell, "dmesg 2>&1 || true")) == (isolation in ("gvisor", "nested"))


@pytest.mark.every_isolation
async def test_files_and_input_are_binary_safe_under_any_name(cell):
    data = random.Random(1).randbytes(3 << 20)
    name = "/tmp/new dir/-rf $(x) '\"\\\n*é\udcff"
    await cell.write_file(name, data)
    assert await cell.read_file(name) == data
    assert (await cell.exec(["cmp", "-", name], input=data)).returncode == 0


@pytest.mark.every_isolation
async def test_a_time_out_kills_the_whole_tree_and_runs_it_once(cell, patience):
    escapes = "(setsid sh -c 'trap \"\" TERM; sleep {0}' &); setsid sleep {0} & sleep {0} &"
    await sh(cell, escapes.format(7001))
    await until_running(cell, 7001, 3)  # the control: without a time-out, these outlive their command
    for timeout in (patience + 1, 5 * patience, 20 * patience):  # on a busy machine, time can run out before it begins
        with pytest.raises(stockade.CommandTimeoutError) as caught:
            await sh(cell, f"echo ran >>/tmp/runs{timeout}; {escapes.format(7002)} echo so far; wait", timeout=timeout)
        if caught.value.output:
            break
    assert caught.value.output == b"so far\n"
    assert (await running(cell, 7002), await running(cell, 7001)) == (0, 3)
    assert await cell.read_file(f"/tmp/runs{timeout}") == b"ran\n"


async def test_a_daemon_that_keeps_writing_outlives_its_command(cell):
    await sh(cell, "(while echo tick; do echo >>/tmp/ticks; [ -e /tmp/enough ] && exit; sleep 0.05; done) &")
    with anyio.fail_after(60):
        while int(await output(cell, "cat /tmp/ticks 2>/dev/null | wc -l")) < 5:
            await anyio.sleep(0.05)
    await cell.write_file("/tmp/enough", b"")


async def test_orphans_are_reaped(cell):
    await sh(cell, "for i in 1 2 3 4 5; do (sleep 0.01 &); done")
    with anyio.fail_after(60):
        while "Z" in await output(cell, "sleep 0.2; ps -eo stat="):
            await anyio.sleep(0.05)


async def test_output_past_the_limit_raises_with_its_tail(cell):
    assert len((await sh(cell, "head -c 1000 /dev/zero", output_limit=1000)).stdout) == 1000
    with pytest.raises(stockade.OutputLimitError) as caught:
        await sh(cell, "head -c 5000000 /dev/zero; printf end", output_limit=1000)
    assert caught.value.output == bytes(997) + b"end"


async def test_an_endless_file_does_not_hang_a_read(cell):
    with pytest.raises(stockade.OutputLimitError):
        await cell.read_file("/dev/zero", limit=1 << 20)


async def test_a_command_that_ignores_its_input_holds_nothing_up_and_dies_when_cancelled(cell):
    async with anyio.create_task_group() as group:
        group.start_soon(functools.partial(cell.exec, ["sleep", "7003"], input=bytes(20 << 20)))
        await until_running(cell, 7003, 1)
        group.cancel_scope.cancel()
    await until_running(cell, 7003, 0)
    assert (await cell.exec(["true"], input=bytes(20 << 20))).returncode == 0


async def test_many_commands_at_once_keep_their_own_streams(cell):
    async def one(number):
        text = str(number).encode() * 20000
        assert await sh(cell, "tee /dev/stderr", input=text) == stockade.Result(0, text, text)

    async with anyio.create_task_group() as group:
        for number in range(24):
            group.start_soon(one, number)


async def test_what_cannot_start_says_why(cell):
    missing = await cell.exec(["no-such-program"])
    assert (missing.returncode, b"no-such-program: No such file" in missing.stderr) == (127, True)
    nowhere = await cell.exec(["true"], cwd="/nowhere")
    assert (nowhere.returncode, b"/nowhere" in nowhere.stderr) == (126, True)
    with pytest.raises(PermissionError):
        await cell.exec(["/etc/passwd"])
    with pytest.raises(ValueError, match="embedded null byte"):
        await cell.exec(["echo", "a\0b"])


async def test_users_get_their_ids_home_and_no_capabilities(cell):
    script = "echo $(id -u):$(id -g) $HOME $(grep CapEff /proc/self/status)"
    assert await output(cell, script, user="agent") == "1000:1000 /home/agent CapEff: 0000000000000000"
    assert (await output(cell, script, user="4321:mail")).startswith("4321:8 / ")
    assert (await output(cell, script)).startswith("0:0 /root CapEff: 00000000a004")


async def test_the_callers_environment_stays_outside(cell, monkeypatch):
    monkeypatch.setenv("MODEL_API_KEY", "outside")
    names = {line.partition("=")[0] for line in (await cell.exec(["env"], env={"GIVEN": "1"})).stdout.decode().split()}
    assert names == {"GIVEN", "HOME", "HOSTNAME", "PATH"}


async def test_killing_every_process_leaves_the_cell_usable(fresh):
    async with fresh() as run, run.cell() as cell:
        assert (await sh(cell, "kill -TERM -1; kill -KILL $PPID; sleep 5")).returncode == 137
        assert await output(cell, "echo alive") == "alive"


async def test_exec_and_files_need_no_program_in_the_image(fresh):
    async with fresh() as run, run.cell() as cell:
        await sh(cell, "mv /usr/bin/echo /echo; rm -rf /usr/bin /usr/sbin /etc/passwd")
        assert (await cell.exec(["sh"])).returncode == 127
        await cell.write_file("/a/b/c", b"data")
        assert await cell.read_file("/a/b/c") == b"data"
        assert (await cell.exec(["/echo", "hi"], timeout=60)).stdout == b"hi\n"


async def test_a_command_that_stops_its_watcher_is_killed_from_outside(fresh, patience):
    async with fresh() as run, run.cell() as cell:
        with pytest.raises(stockade.CellDiedError, match="killed from outside"):
            await sh(cell, "kill -STOP $PPID; sleep 7005", timeout=patience)
    assert cell.summary["outcome"] == "died"


async def test_the_disk_budget_holds_everywhere(fresh):
    async with fresh(budgets={"disk": "64MiB"}) as run, run.cell() as cell:
        for folder in ("/root", "/tmp"):
            await output(cell, f"head -c 20M /dev/zero >{folder}/small")
            full = await sh(cell, f"head -c 100M /dev/zero >{folder}/large; rm {folder}/large {folder}/small")
            assert b"No space left" in full.stderr
        with pytest.raises(OSError, match="No space left"):
            await cell.write_file("/large", bytes(70 << 20))


async def test_the_process_budget_holds(fresh):
    script = "i=0; while [ $i -lt {0} ]; do sleep 60 & i=$((i+1)); done; echo all"
    async with fresh(budgets={"processes": 32}) as run, run.cell() as cell:
        assert await output(cell, script.format(10)) == "all"
        refused = await sh(cell, script.format(40))
        assert (refused.stdout, b"fork" in refused.stderr.lower()) == (b"", True)


async def test_running_out_of_memory_says_so(fresh):
    take = "b = bytearray(b'x') * ({} << 20); print('held')"
    async with fresh(budgets={"memory": "256MiB"}) as run, run.cell() as cell:
        assert (await cell.exec(["python3", "-c", take.format(50)])).stdout == b"held\n"
        greedy = await cell.exec(["python3", "-c", take.format(600)])
        assert (greedy.returncode, b"ran out of memory and was killed (the cell" in greedy.stderr) == (137, True)
        assert (await cell.exec(["python3", "-c", take.format(50)])).stdout == b"held\n"


async def test_the_image_is_untouched_by_an_earlier_cell(fresh):
    async with fresh() as run:
        async with run.cell() as first:
            await output(first, "rm /etc/passwd; touch /tmp/left")
        async with run.cell() as second:
            await output(second, "test -e /etc/passwd && ! test -e /tmp/left")
        with pytest.raises(stockade.CellDiedError, match="closed"):
            await first.exec(["true"])


async def test_services_reach_those_on_their_own_networks_alone(fresh):
    spec = CellSpec(
        services=(
            service("both", "front", "back"),
            service("front_only", "front"),
            service("server", "back", command=SERVER, healthcheck=LISTENING),
        ),
        networks={"front": Network(), "back": Network(internal=True)},
    )
    async with fresh() as run, run._cell(spec) as cell:
        assert await output(cell, "curl -sS http://server/hostname") == "server"
        address = (await output(cell, "getent ahostsv4 server")).split()[0]
        assert (await sh(cell, "getent hosts server", service="front_only")).returncode == 2
        refused = await sh(cell, f"curl -fsS -m 60 http://{address}/hostname", service="front_only")
        assert (refused.stdout, refused.returncode in (0, 28)) == (b"", False)  # 28 would be a time-out


async def test_volumes_are_shared_seeded_and_can_be_read_only(fresh):
    def volume(target, **fields):
        return (Mount(kind="volume", source="data", target=target, **fields),)

    writer = service("writer", mounts=volume("/etc/skel"), command=("sh", "-c", "echo made >/etc/skel/new"))
    reader = service("reader", mounts=volume("/data", read_only=True), depends_on={"writer": "completed"})
    async with fresh() as run, run._cell(CellSpec(services=(reader, writer))) as cell:
        assert await output(cell, "cat /data/new; stat -c %U /data/.bashrc") == "made\nroot"
        with pytest.raises(OSError, match="Read-only"):
            await cell.write_file("/data/other", b"")
        with pytest.raises(stockade.CellDiedError, match=r"`writer` has ended.* status 0"):
            await cell.exec(["true"], service="writer")


async def test_a_service_that_cannot_run_is_explained(fresh):
    async with fresh() as run:
        with pytest.raises(stockade.CellDiedError, match=r"`default` could not run.*No such file"):
            async with run._cell(lone_service(idle=False, command=("/nowhere",))):
                pass
        sick = {"test": ("sh", "-c", "echo unwell; false"), "interval_s": 0.05, "retries": 2}
        with pytest.raises(stockade.CellDiedError, match=r"did not become healthy.*unwell"):
            async with run._cell(lone_service(healthcheck=sick)):
                pass


async def test_a_main_process_is_seen_to_end_while_its_input_is_still_open(fresh):
    once = service("once", command=("true",), stdin_open=True)
    async with (
        fresh() as run,
        run._cell(CellSpec(services=(service("a", depends_on={"once": "completed"}), once))) as cell,
    ):
        assert await output(cell, "hostname") == "a"


async def test_dropped_capabilities_stay_dropped_and_users_still_switch(fresh):
    async with fresh() as run, run._cell(lone_service(cap_drop=("ALL",), read_only=True)) as cell:
        assert await output(cell, "grep -E 'Cap(Eff|Bnd)' /proc/self/status | cut -f2 | uniq") == "0" * 16
        assert await output(cell, "id -un", user="agent") == "agent"
        assert b"Read-only" in (await sh(cell, "touch /new")).stderr


async def test_a_user_works_in_a_directory_that_is_closed_to_a_root_without_capabilities(fresh):
    own = {"user": "agent", "mounts": (Mount(kind="volume", source="home", target="/home/agent"),)}
    closer = service("closer", command=("chmod", "700", "/home/agent"), **own)
    closed = {"working_dir": "/home/agent", "cap_drop": ("ALL",), "depends_on": {"closer": "completed"}}
    spec = CellSpec(services=(service("a", command=("sleep", "600"), **closed, **own), closer))
    async with fresh() as run, run._cell(spec) as cell:
        assert await output(cell, "pwd; mkdir -m 700 inner") == "/home/agent"
        assert await output(cell, "pwd", cwd="inner") == "/home/agent/inner"
        await cell.write_file("inner/note", b"kept")
        assert await cell.read_file("inner/note") == b"kept"
        with pytest.raises(PermissionError):
            await cell.read_file("inner/note", user="nobody")
        for user in ("nobody", "root"):
            assert b"cannot be entered: Permission denied" in (await sh(cell, "true", user=user)).stderr
