"""Where the box said no and Docker would not have: each real case is named, and ordinary work names none."""

import base64
import contextlib

import pytest

from stockade.api.run import lone_service
from stockade.engine.sensors.calls import IS_ARM, NUMBERS
from stockade.errors import StockadeError
from stockade.spec.cell.cell import Attachment, CellSpec, Network, Service
from stockade.spec.policy.budgets import Budgets
from stockade.warden.supervision.box_limits import MAX_OF_A_KIND, BoxLimits
from stockade.warden.supervision.meters import Meter
from tests.sensors.limited import program_of_32_bits
from tests.sensors.watched import watched_cell

pytestmark = pytest.mark.anyio

PRELUDE = """
import ctypes, os, socket, struct, subprocess, sys
libc = ctypes.CDLL(None, use_errno=True)
def call(number, *arguments):
    arguments = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    sys.exit(libc.syscall(number, *arguments) < 0)
buffer = ctypes.create_string_buffer(struct.pack("I", 128), 512)
"""
ACCESS_LIST = "b'\\2\\0\\0\\0' + b''.join(struct.pack('<HHi', *each) for each in {})"
# What is refused: by which isolations, and a script that exits 0 where it is not.
CALLS = {
    "vmsplice": (
        {"gvisor"},
        f"call({NUMBERS['vmsplice']}, os.pipe()[1], struct.pack('QQ', ctypes.addressof(buffer), 1), 1, 0)",
    ),
    "an access control list": (
        {"gvisor"},
        "open('/opt/listed', 'w'); os.setxattr('/opt/listed', 'system.posix_acl_access', "
        + ACCESS_LIST.format("((1, 6, -1), (2, 4, 9), (4, 0, -1), (16, 4, -1), (32, 0, -1))")
        + ")",
    ),
    "a file capability": (
        {"gvisor"},
        "open('/opt/cap', 'w'); os.setxattr('/opt/cap', 'security.capability', struct.pack('<5I', 2**25, 2, 0, 0, 0))",
    ),
    "another personality": ({"gvisor", "container"}, f"call({NUMBERS['personality']}, 0x20000)"),
    "a socket of that family": ({"gvisor", "container"}, "socket.socket(socket.AF_ALG, socket.SOCK_SEQPACKET)"),
}
ORDINARY = """
cp -a /etc /tmp/etc; cp -p /bin/ls /tmp/ls; install -m 700 /bin/ls /opt/ls; sed -i s/a/b/ /tmp/etc/passwd
mv /tmp/etc /opt/etc; tar -C /opt -cf - etc | tar -C /tmp -xpf -; ls -lZ /tmp >/dev/null; ps aux; ip address; ss -tlnp
su agent -c id; mountpoint /proc; nice -n 3 true; apt-config dump >/dev/null
python3 -c 'import multiprocessing, ssl; print(multiprocessing.Pool(2).map(abs, [1]))'
printf 'echo no shebang' >/tmp/plain; chmod +x /tmp/plain; /tmp/plain; env /tmp/plain; env /absent || true
unshare --net true || true; mount -t tmpfs none /mnt || true; getent hosts nobody-here || true
"""


@pytest.fixture(scope="module", params=["gvisor", "container"])
async def box(request, home):
    async with watched_cell(request.param) as watched:
        yield watched


async def limits(box):
    return [(each["kind"], each["subject"]) for each in (await box.cell._close())["limited_by"]]


async def test_ordinary_work_meets_no_limit(box):
    await box.sh(ORDINARY)
    assert not box.of("box.refused") and not box.of("resource.limit")


@pytest.mark.parametrize("what", CALLS)
async def test_a_refused_call_is_named_once_and_one_that_works_is_not(box, what):
    refusing, script = CALLS[what]
    await box.cell.write_file("/tmp/try.py", (PRELUDE + script).encode())
    is_refused = box.isolation in refusing
    assert await box.sh("for _ in 1 2; do python3 -IS /tmp/try.py || echo failed; done") == "failed\n" * 2 * is_refused
    found = [f"{event.fields['what']} {event.fields['call']}" for event in box.of("box.refused")]
    assert [what in each for each in found] == [True] * is_refused
    assert all("python3" in event.fields["path"] for event in box.of("box.refused"))


async def test_a_debugger_that_may_not_attach_is_named_and_one_that_may_is_not(box):
    attach = "libc.ptrace(16, pid, 0, 0) and sys.exit(1); os.waitpid(pid, 0); libc.ptrace(8, pid, 0, 0)"
    await box.sh("python3 -IS -", input=f"{PRELUDE}pid = subprocess.Popen(['sleep', '60']).pid; {attach}".encode())
    assert not box.of("box.refused")
    if box.under_gvisor:  # under runc this is up to the host, as under Docker
        await box.cell.write_file("/tmp/try.py", f"{PRELUDE}pid = int(sys.argv[1]); {attach}".encode())
        await box.sh("sleep 60 >/dev/null 2>&1 & python3 -IS /tmp/try.py $! || { kill $!; exit 1; }", status=1)
        assert box.values("box.refused", "what") == [("attaching to a running process",)]


@pytest.mark.skipif(IS_ARM, reason="the program is for x86")
async def test_a_32_bit_program_is_named_only_if_docker_would_run_it(home):
    async with watched_cell("gvisor") as box:
        await box.cell.write_file("/opt/for-arm", program_of_32_bits(machine=40), mode=0o755)
        await box.cell.write_file("/opt/no-loader", program_of_32_bits(loader=b"/lib/ld-linux.so.2\0"), mode=0o755)
        await box.cell.write_file("/opt/not-executable", program_of_32_bits(), mode=0o644)
        await box.cell.write_file("/opt/vuln", program_of_32_bits(), mode=0o755)
        await box.sh("mkfifo -m 755 /opt/pipe; cd /opt; for each in for-arm no-* not-* pipe; do ./$each || true; done")
        assert not box.of("box.refused")
        await box.sh("cp /opt/vuln /tmp/copy; cd /opt; ./vuln || /tmp/copy", status=126)
        assert (await box.cell.exec(["/opt/vuln"])).returncode != 32
        assert await limits(box) == [("program", "/opt/vuln"), ("program", "/tmp/copy")]


@pytest.mark.skipif(IS_ARM, reason="the program is for x86")
async def test_and_so_is_one_that_a_main_process_ends_on(home):
    program = base64.b64encode(program_of_32_bits()).decode()
    script = (
        f"base64 -d <<<{program} >/opt/vuln; chmod +x /opt/vuln; until [ -e /go ]; do sleep 0.05; done; exec /opt/vuln"
    )
    first = lone_service().services[0]
    victim = first.model_copy(update={"name": "victim", "idle": False, "entrypoint": ("bash", "-c", script)})
    async with watched_cell("gvisor", CellSpec(services=(first, victim), networks=lone_service().networks)) as box:
        with contextlib.suppress(StockadeError):  # it ends with its service
            await box.sh("touch /go; sleep 60", service="victim", status=137)
        assert await limits(box) == [("program", "/opt/vuln")]


async def test_a_core_dump_is_missed_only_if_one_was_asked_for(box):
    crash = "bash -c 'kill -SEGV $$' || true"
    await box.sh(f"{crash}; ulimit -Sc 99999; sh -c 'kill $$' || true; (ulimit -c 0; {crash})")
    assert not box.of("box.refused")
    left = await box.sh(f"cd $(mktemp -d); ulimit -c 99999; {crash}; ls")
    assert box.values("box.refused", "what", "path") == [("a core dump", "/usr/bin/bash")] * box.under_gvisor
    assert not (left and box.under_gvisor)


async def test_a_tasks_ulimit_asks_for_one_too(home):
    async with watched_cell("gvisor", lone_service(ulimits={"core": (-1, -1)})) as box:
        await box.sh("kill -ABRT $$", status=134)
        assert await limits(box) == [("call", "a core dump")]


@pytest.mark.parametrize("is_unconfined", [False, True])
async def test_what_dockers_own_filter_refuses_counts_only_if_the_task_turned_it_off(home, is_unconfined):
    async with watched_cell("gvisor", lone_service(seccomp_unconfined=is_unconfined)) as box:
        await box.sh("python3 -ISc 'import ctypes; ctypes.CDLL(None).prctl(22, 1, 0)'; setarch -R true", status=1)
        refused = ("seccomp's strict mode (prctl)", "turning address randomisation off (personality)")
        assert await limits(box) == [("call", what) for what in refused] * is_unconfined


@pytest.mark.parametrize("isolation", ["gvisor", "container"])
@pytest.mark.parametrize("is_the_tasks", [False, True])
async def test_running_out_of_processes_is_the_boxs_doing_unless_the_task_set_the_limit(home, isolation, is_the_tasks):
    spec, budgets = (lone_service(processes=16), {}) if is_the_tasks else (None, {"processes": 16})
    async with watched_cell(isolation, spec, budgets=budgets) as box:
        await box.sh("for _ in $(seq 20); do sleep 1 >/dev/null 2>&1 & done", status=2)
        assert await limits(box) == [("budget", "processes")] * (not is_the_tasks)


@pytest.mark.parametrize("isolation", ["gvisor", "container"])
@pytest.mark.parametrize("is_the_tasks", [False, True])
async def test_and_so_is_running_out_of_memory(home, isolation, is_the_tasks):
    spec, budgets = (lone_service(memory=64 << 20), {}) if is_the_tasks else (None, {"memory": "64MiB"})
    async with watched_cell(isolation, spec, budgets=budgets) as box:
        await box.sh("python3 -ISc 'b\"x\" * 10**9'", status=137)
        assert await limits(box) == [("budget", "memory")] * (not is_the_tasks)


@pytest.mark.parametrize("is_internal", [False, True])
async def test_refused_egress_counts_unless_the_tasks_own_network_has_no_way_out(home, is_internal):
    service = lone_service().services[0].model_copy(update={"networks": (Attachment(network="own"),)})
    spec = CellSpec(services=(service,), networks={"own": Network(internal=is_internal)})
    async with watched_cell("container", spec) as box:
        await box.sh("getent hosts files.example.test", status=2)
        assert await limits(box) == [("egress", "files.example.test")] * (not is_internal)


def found(*events, budgets=None, stop=None):
    seen = BoxLimits(budgets or Budgets(), [Service(name="default", image="any")])
    for kind, fields in events:
        seen.see(kind, fields)
    return [each["subject"] for each in seen.found(stop)]


@pytest.mark.parametrize(
    ("fields", "counts"),
    [
        ({"address": "93.184.216.34"}, True),
        ({"host": "files.example.test", "address": "198.18.0.2"}, True),
        *(({"address": address}, False) for address in ("10.0.0.9", "169.254.169.254", "224.0.0.251", "ff02::1")),
        *(({"host": host}, False) for host in ("victim", "9.0.0.10.in-addr.arpa", "printer.local", "not a name")),
        ({"host": "files.example.test", "reason": "egress was closed"}, False),
        ({"host": "files.example.test", "allowed": True}, False),
    ],
)
def test_only_what_lies_on_the_internet_counts_as_egress(fields, counts):
    assert len(found(("net.flow", {"allowed": False} | fields))) == counts


def test_a_flood_of_one_kind_hides_no_other():
    names = [("net.dns", {"allowed": False, "host": f"{number}.example.test"}) for number in range(100)]
    assert found(*names, ("resource.limit", {"resource": "disk"}))[MAX_OF_A_KIND:] == ["disk"]


@pytest.mark.parametrize("of_run", [False, True])
@pytest.mark.parametrize("stated", [{}, {"wall_clock": 60}])
def test_a_budget_of_effort_is_the_boxs_only_at_its_default(stated, of_run):
    budgets = Budgets(run=stated) if of_run else Budgets(**stated)
    overrun = (Meter(budgets.run, "run") if of_run else Meter(budgets)).overrun("wall_clock", 0)
    stop = {"by": "budget", "name": "wall_clock", "reason": str(overrun)}
    assert found(budgets=budgets, stop=stop) == ["wall_clock"] * (not stated)
