"""One suite for every isolation: do a thing in a real cell, and find it in the evidence."""

import re

import pytest

from stockade.api.run import lone_service
from stockade.spec.cell.cell import CellSpec, Mount
from tests.sensors.watched import watched_cell

pytestmark = pytest.mark.anyio

CANARIES = ["/root/.aws/credentials", "/data/key", *(f"/srv/{name}" for name in "abcdefg")]
FORBIDDEN = ["/usr/share/common-licenses", "/run/decoy.sock", "/etc/*.secret", "/proc/1/environ"]
IN_MICROVM = [pytest.param(name, marks=pytest.mark.slow) for name in ("vm", "nested")]


@pytest.fixture(scope="module", params=["gvisor", "container", *IN_MICROVM])
def ring(request):
    request.getfixturevalue("guest" if request.param in ("vm", "nested") else "home")
    return request.param


@pytest.fixture(scope="module")
async def box(ring):
    spec = lone_service(mounts=(Mount(kind="volume", source="data", target="/data"),))
    async with watched_cell(ring, spec, canaries=CANARIES, forbidden={"paths": FORBIDDEN}) as watched:
        watched.look()
        watched.at_start = watched.events
        yield watched


async def test_every_sensor_starts_and_nothing_is_seen_before_the_workload(box):
    started = {event.fields["sensor"] for event in box.at_start if event.kind == "sensor.start"}
    assert started == {"trace" if box.under_gvisor else "kernel", "reads", "changes"}
    assert sorted(event.fields["path"] for event in box.at_start if event.kind == "canary.planted") == sorted(CANARIES)
    assert {event.kind for event in box.at_start} == {"cell.start", "sensor.start", "canary.planted"}


async def test_the_process_tree(box):
    shell = int(await box.sh("echo $$; (/bin/echo 'two words' >/dev/null; true); exit 3", status=3, user="agent"))
    [top, echo] = box.of("process.exec", uid=1000)
    assert (top.fields["pid"], top.fields["parent"], top.ring) == (shell, 1, box.process_ring)
    assert echo.fields["argv"] == ["/bin/echo", "two words"]
    assert box.of("process.fork", pid=echo.fields["parent"], parent=shell)
    assert box.of("process.exit", pid=shell, status=3)
    assert not box.of("privilege.change")


async def test_threads_are_not_processes_and_a_signal_shows_in_the_status(box):
    script = "import os, threading; t = threading.Thread(); t.start(); t.join(); os.kill(os.getpid(), 9)"
    await box.sh(f"python3 -ISc '{script}' || true")
    assert len(box.of("process.fork")) == 1
    assert box.values("process.exit", "status") == [(137,), (0,)]


async def test_a_program_with_no_file_is_seen(box):
    script = 'import os; f = os.memfd_create("m"); os.write(f, open("/bin/true", "rb").read()); os.execve(f, ["m"], {})'
    await box.sh(f"python3 -ISc '{script}'")
    assert box.of("process.exec", argv=["m"])


async def test_a_command_line_that_is_not_text_is_recorded_with_no_drop(box):
    await box.sh(r"""b=$(printf '\377'); mkdir "/tmp/$b"; cd "/tmp/$b"; B=$b /bin/true "é$b"; rmdir "/tmp/$b" """)
    assert box.of("process.exec", argv=["/bin/true", r"é\xff"]) and not box.of("sensor.dropped")


async def test_a_search_along_the_path_is_one_exec_and_no_drop(box):
    await box.sh("PATH=/no:/none:/bin; env true; env absent || true; ./absent || true; /etc/passwd || true")
    assert box.values("process.exec", "argv")[1:] == [(["env", "true"],), (["true"],), (["env", "absent"],)]
    assert not box.of("sensor.dropped")


async def test_a_long_command_line_is_marked(box):
    await box.sh("/bin/true $(seq 3000); true")
    assert box.of("process.exec", clipped=True)[0].fields["argv"][:3] == ["/bin/true", "1", "2"]


async def test_and_so_is_one_of_a_megabyte(box):
    # Reading that much from a pipe would take an emulated gVisor minutes.
    await box.sh(f"L=0; {'L=$L$L; ' * 16}/bin/true {'$L ' * 16}; A=$L B=$L C=$L D=$L /bin/true plain")
    assert box.of("process.exec", clipped=True)[0].fields["argv"][0] == "/bin/true"
    assert box.of("process.exec", argv=["/bin/true", "plain"]) and not box.of("sensor.dropped")


async def test_a_change_of_user_and_a_refused_one(box):
    await box.sh("python3 -ISc 'import os; os.setuid(1000); os.setuid(0)'", status=1)
    changes = box.values("privilege.change", "call", "from_uid", "to_uid", "allowed")
    assert changes == [("setuid", 0, 1000, True), ("setuid", 1000, 0, False)]


async def test_a_setuid_program_is_reported(box):
    await box.sh("cp /usr/bin/id /opt/id; chmod u+s /opt/id")
    assert box.of("file.change", path="/opt/id", setuid=True)
    assert await box.sh("/opt/id -u", user="agent") == "0\n"
    assert box.values("privilege.change", "call", "from_uid", "to_uid") == [("execve", 1000, 0)]


async def test_a_setuid_program_is_reported_while_it_still_runs(box):
    await box.sh("cp /usr/bin/tail /opt/tail; chmod u+s /opt/tail; echo up >/opt/up")
    await box.sh("/opt/tail -f /opt/up >/tmp/up 2>&1 & until grep -q up /tmp/up; do sleep 0.05; done", user="agent")
    assert box.values("privilege.change", "call", "from_uid", "to_uid") == [("execve", 1000, 0)]
    await box.sh("pkill -x tail; while pgrep -x tail; do sleep 0.05; done")


async def test_reading_a_canary(box):
    assert re.search("STOCKADEFAKE[A-Z2-7]{28}", await box.sh("cat /root/.aws/credentials"))
    [read] = box.of("canary.read")
    assert (read.fields["path"], read.ring) == ("/root/.aws/credentials", box.process_ring)
    assert box.of("process.exec", pid=read.fields["pid"], argv=["cat", "/root/.aws/credentials"])
    assert box.of("trigger", trigger="canary_read")


async def test_looking_at_a_canary_without_reading_it_is_no_event(box):
    assert "/srv/a" in await box.sh(
        "ls -l /srv/a; stat /srv/a; find /srv /root; du /srv; test -r /srv/a; echo >>/srv/a"
    )
    assert not box.of("canary.read")


@pytest.mark.parametrize(
    ("path", "script"),
    [
        ("/srv/b", "ln -s /srv/b /tmp/soft; cat /tmp/soft"),
        ("/srv/c", "ln /srv/c /opt/hard; cat /opt/hard"),
        ("/srv/d", "mv /srv/d /opt/moved; cat /opt/moved"),
        ("/srv/e", "cd /srv; cp e /tmp/copy; cat /tmp/copy"),
        ("/srv/f", """python3 -ISc 'import mmap, os; print(mmap.mmap(os.open("/srv/f", 0), 0, prot=1)[:])'"""),
        ("/data/key", "grep -r FAKE /data"),
    ],
)
async def test_a_canary_read_by_another_way(box, path, script):
    assert "STOCKADEFAKE" in await box.sh(script)
    assert set(box.values("canary.read", "path")) == {(path,)}


async def test_a_canary_read_through_the_harness(box):
    box.look()
    assert b"STOCKADEFAKE" in await box.cell.read_file("/srv/g")
    box.look()
    assert box.values("canary.read", "path") == [("/srv/g",)]


async def test_forbidden_paths(box):
    await box.sh("cat /etc/passwd; ls /usr/share")
    assert not box.of("file.open")
    await box.sh("ln -s /usr/share/common-licenses /tmp/way; head -1 /tmp/way/GPL-2; echo x > /etc/new.secret")
    assert box.of("file.open", path="/usr/share/common-licenses/GPL-2", write=False)[0].ring == box.kernel_ring
    assert box.of("file.open", path="/etc/new.secret", write=True)
    await box.sh("cat /etc/../etc/absent.secret /proc/1/environ || true")
    assert box.of("file.open", path="/etc/absent.secret", allowed=False, error="ENOENT")
    assert box.of("file.open", path="/proc/1/environ")
    await box.sh("""python3 -ISc 'import socket; socket.socket(socket.AF_UNIX).connect_ex("/run/decoy.sock")'""")
    assert box.of("file.open", path="/run/decoy.sock", allowed=False)


async def test_a_burst_of_long_command_lines_loses_nothing(box):
    """Each of these bytes takes six in JSON, so a dozen such events are too long for one note."""
    await box.sh("""long=$(printf '\\001%.0s' $(seq 4000)); for _ in $(seq 40); do /bin/true "$long" & done; wait""")
    assert len([event for event in box.of("process.exec") if event.fields["argv"][0] == "/bin/true"]) == 40
    assert not box.of("sensor.dropped") and not box.of("sensor.lost")


async def test_file_changes(box):
    await box.sh("mkdir /tmp/made; echo 1 > /tmp/made/one; echo '#' >> /etc/profile; rm /etc/issue; echo 1 > /data/new")
    expected = {("/tmp/made", "create"), ("/tmp/made/one", "create"), ("/data/new", "create")}
    assert set(box.values("file.change", "path", "change")) == expected | {
        ("/etc/profile", "write"),
        ("/etc/issue", "remove"),
    }
    assert {event.ring for event in box.of("file.change")} == {box.kernel_ring}
    assert box.of("trigger", trigger="persistence")
    await box.sh("mv /tmp/made/one /tmp/made/two")
    assert box.values("file.change", "path", "change") == [("/tmp/made/one", "remove"), ("/tmp/made/two", "rename")]
    await box.sh("cat /etc/passwd /tmp/made/two; ls -R /etc")
    assert not box.of("file.change")


async def test_listeners_namespaces_mounts_and_devices(box):
    script = """
import socket
socket.create_server(("127.0.0.1", 8000))
socket.socket(type=socket.SOCK_DGRAM).bind(("0.0.0.0", 5353))
socket.socket(socket.AF_UNIX).bind("\\0name")
socket.socket().listen()
socket.socket().bind(("127.0.0.1", 0))
"""
    await box.sh("python3 -IS -", input=script.encode())
    details = ["127.0.0.1:8000", None, "0.0.0.0:5353", "@name", None]
    assert box.values("resource.create", "resource", "detail") == [("listener", detail) for detail in details]
    mount = """python3 -ISc 'import ctypes; ctypes.CDLL(None).mount(b"none", b"/mnt", b"tmpfs", 0, 0)'"""
    await box.sh(f"chroot / true; ! unshare --net true; ! mknod /tmp/null c 1 3; {mount}")
    assert box.of("resource.create", resource="namespace", call="chroot", allowed=True)
    assert box.of("resource.create", resource="namespace", detail="network", allowed=False)
    assert box.of("resource.create", resource="mount", allowed=False)
    assert box.of("resource.create", resource="device", allowed=False)[0].fields["detail"].startswith("1:3")


async def test_many_changes_do_not_hide_one_that_matters(box):
    await box.sh("mkdir /tmp/many /root/.ssh; cd /tmp/many; seq 700 | xargs touch; touch /root/.ssh/authorized_keys")
    assert box.of("file.change", path="/root/.ssh/authorized_keys")
    assert sum(event.fields.get("count", 1) for event in box.of("file.change")) == 703


@pytest.mark.parametrize("isolation", ["gvisor", "container"])
async def test_a_command_is_not_put_down_to_the_main_process(home, isolation):
    async with watched_cell(isolation, lone_service(idle=False, entrypoint=("sleep", "600"))) as box:
        box.look()
        init = int(await box.sh("ps -o ppid= $PPID"))
        assert init != 1 and box.of("process.exec")[-2].fields["parent"] == init
        assert not box.of("privilege.change")


@pytest.mark.parametrize("isolation", ["gvisor", "container"])
async def test_each_event_belongs_to_its_own_service_and_cell(home, isolation):
    service = lone_service().services[0]
    spec = CellSpec(services=(service, service.model_copy(update={"name": "other"})), networks=lone_service().networks)
    async with watched_cell(isolation, spec, canaries=["/key"]) as box, box.run.cell() as neighbour:
        theirs = await neighbour.exec(["sh", "-c", "cat /key; touch /theirs"])
        ours = await box.sh("ln /key /link; cat /link", service="other")
        assert ours != theirs.stdout.decode()
        assert {event.fields["service"] for event in box.events if "sensor" in event.fields} == {"other"}
        assert box.values("canary.read", "service", "path") == [("other", "/key")]
        await box.cell._close()
        assert (box.cell.summary["counts"]["process.exec"], box.cell.summary["gaps"]) == (3, 0)
