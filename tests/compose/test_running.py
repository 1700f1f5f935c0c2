"""Compose's behaviour that only a real cell shows."""

import pytest

import stockade
from stockade.evidence.folder import read_events
from stockade.inputs.images.pull import import_image
from stockade.spec.cell.image import read_config
from tests.core.cells import output, sh
from tests.images.samples import shell_tree

pytestmark = pytest.mark.anyio

# The build takes the default image's name, which is never pulled, so a fault here contacts no registry.
BUILT = """
services:
  default:
    image: stockade/default
    command: sleep infinity
    read_only: true
    depends_on: {maker: {condition: service_healthy}, heir: {condition: service_completed_successfully}}
  heir:
    build: {dockerfile_inline: "FROM stockade/default"}
    command: sh -c 'test -e /data/seed'
  maker:
    image: stockade/default
    command: sleep infinity
    read_only: true
    build:
      dockerfile_inline: |
        FROM compose-shell
        RUN mkdir /data && echo built >/data/seed && chown 1000 /data
        VOLUME /data
        HEALTHCHECK --interval=100ms CMD true
"""
ONE_SHOT = """
services:
  default:
    image: stockade/default
    command: sleep infinity
    depends_on: {once: {condition: service_%s}}
  once:
    image: stockade/default
    restart: on-failure:%d
    command: sh -c 'echo >>/tries; test $$(wc -l </tries) = 3'
"""
NAMED = """
x-idle: &idle {image: stockade/default, command: sleep infinity}
services:
  default: {<<: *idle, networks: [front, back]}
  My_web: {<<: *idle, networks: {back: {aliases: [db.test], ipv4_address: 10.5.0.7}}}
  stranger: {<<: *idle, networks: [front]}
networks:
  front:
  back: {internal: true, ipam: {config: [{subnet: 10.5.0.0/24}]}}
"""
# Asks the cell's own resolver, as dig would, and so does not read /etc/hosts.
LOOK_UP = """
import socket, sys
resolver = sys.argv.pop(1) or open("/etc/resolv.conf").read().split()[1]
for name, kind in zip(sys.argv[1::2], sys.argv[2::2]):
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    with socket.socket(type=socket.SOCK_DGRAM) as asker:
        asker.settimeout(60)
        asker.sendto(b"id\\1\\0\\0\\1" + bytes(6) + labels + bytes([0, 0, int(kind), 0, 1]), (resolver, 53))
        answer, sender = asker.recvfrom(512)
    assert sender == (resolver, 53)
    print(socket.inet_ntoa(answer[-4:]) if answer[7] else {0: "empty", 3: "unknown"}[answer[3] & 15])
"""
FURNISHED = """
x-idle: &idle {image: stockade/default, command: sleep infinity, init: true}
services:
  default:
    <<: *idle
    links: ["store:db"]
    volumes_from: ["store:ro"]
    hostname: box
    domainname: task.test
    dns: [10.5.0.7, 192.0.2.1]
    dns_search: task.test
    secrets: [token]
    configs: [{source: settings, target: /etc/app/settings, uid: "1000", mode: 0400}]
  store: {<<: *idle, volumes: [/data], networks: {default: {ipv4_address: 10.5.0.7}}}
networks: {default: {ipam: {config: [{subnet: 10.5.0.0/24, gateway: 10.5.0.1}]}}}
secrets: {token: {file: token.txt}}
configs: {settings: {content: "a: $$1"}}
"""
SIDECAR = """
services:
  default: {image: stockade/default, command: sleep infinity, network_mode: "service:web"}
  web:
    image: stockade/default
    command: python3 -m http.server --bind 127.0.0.1 80
    sysctls: {net.core.somaxconn: 77, net.ipv4.ip_forward: 1, net.ipv4.conf.eth0.arp_ignore: 1}
    healthcheck: {test: curl -s 127.0.0.1, interval: 200ms, retries: 150}
"""
GVISOR_AND_SLOWLY_RUNC = ["gvisor", pytest.param("container", marks=pytest.mark.slow)]


@pytest.fixture
def written(home, tmp_path):
    def write(text):
        (tmp_path / "compose.yaml").write_text(text)
        return tmp_path / "compose.yaml"

    return write


@pytest.mark.parametrize("isolation", GVISOR_AND_SLOWLY_RUNC)
async def test_a_built_image_serves_other_services_and_its_volume_is_writable(written, isolation, tmp_path):
    await import_image("compose-shell", shell_tree(tmp_path / "shell"))
    async with stockade.open_run({"isolation": isolation}) as run, run.cell(compose_file=written(BUILT)) as cell:
        assert await output(cell, "echo new >/data/new; cat /data/seed /data/new", user="agent") == "built\nnew"
        assert await output(cell, "echo /data/*", service="maker") == "/data/seed"
        assert b"Read-only" in (await sh(cell, "echo >/new")).stderr


def test_an_image_gets_no_volume_where_a_service_could_have_none():
    written = ["data/", "//data", "/", "/proc/x", "/a/../.stockade", "/nul\0", "/" + "x" * 5000]
    assert read_config({"Volumes": {path: {} for path in written}}, "test").volumes == ("/data",)


async def test_restarts_are_counted_and_health_needs_a_check(written):
    async with stockade.open_run({"isolation": "container"}) as run:
        async with run.cell(compose_file=written(ONE_SHOT % ("completed_successfully", 2))) as cell:
            assert await output(cell, "echo up") == "up"
        with pytest.raises(stockade.CellDiedError, match=r"`once` has ended.* status 1"):
            async with run.cell(compose_file=written(ONE_SHOT % ("completed_successfully", 1))):
                pass
        with pytest.raises(stockade.InputError, match="nor its image has a health check"):
            async with run.cell(compose_file=written(ONE_SHOT % ("healthy", 2))):
                pass


@pytest.mark.parametrize("isolation", ["gvisor", "container"])
async def test_the_resolver_knows_the_askers_neighbours_and_no_others(written, isolation):
    async with stockade.open_run({"isolation": isolation}) as run, run.cell(compose_file=written(NAMED)) as cell:

        async def look_up(service, questions, at=""):
            done = await cell.exec(["python3", "-c", LOOK_UP, at, *questions.split()], service=service)
            return (done.stdout + done.stderr).decode().split()

        assert await look_up("default", "my_WEB 1 db.test 1 db.test 28") == ["10.5.0.7", "10.5.0.7", "empty"]
        assert await look_up("default", "db.test 1", at="127.0.0.11") == ["10.5.0.7"]
        assert await look_up("My_web", "default 1 stranger 1") == ["10.5.0.2", "unknown"]
        assert await look_up("stranger", "db.test 1") == ["unknown"]
    recorded = [each.fields for each in read_events(run.evidence) if each.kind == "net.dns"]
    assert [(each["host"], each["allowed"]) for each in recorded] == [("stranger", False), ("db.test", False)]


@pytest.mark.parametrize("isolation", GVISOR_AND_SLOWLY_RUNC)
async def test_links_secrets_configs_and_the_resolver_are_as_the_file_says(written, isolation, tmp_path):
    (tmp_path / "token.txt").write_text("sesame")
    async with stockade.open_run({"isolation": isolation}) as run, run.cell(compose_file=written(FURNISHED)) as cell:
        assert (await output(cell, "getent hosts db")).split()[0] == "10.5.0.7"
        assert await output(cell, "hostname -f; cat /etc/resolv.conf") == (
            "box.task.test\nnameserver 10.5.0.7\nsearch task.test"
        )
        assert await output(cell, "cat /run/secrets/token /etc/app/settings") == "sesamea: $1"
        assert await output(cell, "stat -c '%u %a' /etc/app/settings") == "1000 400"
        await output(cell, "echo kept >/data/note", service="store")
        done = await sh(cell, "cat /data/note; echo >/data/note")
        assert (done.stdout, b"Read-only" in done.stderr) == (b"kept\n", True)


async def test_a_service_can_share_anothers_network_and_its_settings(written):
    async with stockade.open_run({"isolation": "container"}) as run, run.cell(compose_file=written(SIDECAR)) as cell:
        assert await output(cell, "curl -so /dev/null -w '%{http_code} ' 127.0.0.1; hostname") == "200 web"
        settings = "cd /proc/sys/net; cat core/somaxconn ipv4/ip_forward ipv4/conf/eth0/arp_ignore"
        assert (await output(cell, settings)).split() == ["77", "1", "1"]
