"""Services that are a small machine of their own: one that boots a supervisor, and one that runs Docker."""

import contextlib

import anyio
import pytest

import stockade
from stockade.client.warden import ask_now
from stockade.inputs.images.default import make_default_image
from stockade.wire.guest import BuildGuest
from stockade.wire.images import FindImage
from tests.vm.cells import in_guest, open_cell, policy, shell
from tests.wardens import running_warden

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.timeout(2400)]

IMAGE = "test/machine"
PACKAGES = ["busybox-static", "docker-cli", "docker.io", "s6", "supervisor", "systemd", "systemd-sysv"]
ROOMY = {"memory": "1GiB", "disk": "1GiB"}
S6 = """[sh, -c, "mkdir -p /s/job && printf '#!/bin/sh\\\\nexec sleep 700\\\\n' >/s/job/run && chmod +x /s/job/run &&
  exec s6-svscan /s"]"""
SUPERVISORD = """[sh, -c, "printf '[program:job]\\\\ncommand=sleep 700\\\\nautorestart=true\\\\n'
  >/etc/supervisor/conf.d/job.conf && exec supervisord -n -c /etc/supervisor/supervisord.conf"]"""
# Under emulation containerd can take longer to start than dockerd will wait for it.
DOCKERD = "containerd & until ctr version; do sleep 1; done; exec dockerd --containerd /run/containerd/containerd.sock"
# A web server in one container, reached through a published port and by name from another.
USE_DOCKER = """
until docker info >/dev/null 2>&1; do sleep 1; done
mkdir -p /tmp/tiny/bin; cp /usr/bin/busybox /tmp/tiny/bin; echo hello >/tmp/tiny/page
tar -C /tmp/tiny -c . | docker import - tiny >/dev/null
docker network create inner >/dev/null
docker run -d --name web --network inner --memory 64m -p 8080:80 tiny busybox httpd -f -h / >/dev/null
until curl -sf 127.0.0.1:8080/page; do sleep 1; done
docker run --rm --network inner tiny busybox wget -qO- web/page
docker exec web busybox cat /sys/fs/cgroup/memory.max
docker info --format '{{.Driver}}'
"""
DOCKER_SAYS = ["hello", "hello", str(64 << 20), "overlay2"]


@pytest.fixture(scope="module")
def machine(home):
    if not ask_now(FindImage(reference=IMAGE)).image:
        anyio.run(make_default_image, IMAGE, PACKAGES)


@pytest.fixture
def booted(guest, machine, tmp_path):
    @contextlib.asynccontextmanager
    async def boot(isolation, keys):
        (compose := tmp_path / "compose.yaml").write_text(f"services: {{default: {{image: {IMAGE}, {keys}}}}}")
        rules = policy(budgets=ROOMY, permit=["privileged"]) if isolation == "vm" else {"isolation": isolation}
        async with stockade.open_run(rules) as run, run.cell(compose_file=compose) as cell:
            yield cell

    return boot


async def restarts_its_job(cell):
    job = "until pgrep -fx 'sleep 700' | grep -vx '%s'; do sleep 0.2; done"
    first = await shell(cell, job % "")
    await shell(cell, f"kill {first}")
    return await shell(cell, job % first) != first


@pytest.mark.parametrize("isolation", ["container", "gvisor"])
@pytest.mark.parametrize(
    ("name", "command"), [("s6-svscan", S6), ("supervisord", SUPERVISORD)], ids=["s6", "supervisord"]
)
async def test_a_supervisor_is_pid_1_and_restarts_its_job(booted, isolation, name, command):
    async with booted(isolation, f"command: {command}") as cell:
        assert await restarts_its_job(cell)
        assert await shell(cell, "cat /proc/1/comm") == name


async def test_systemd_boots_under_vm(booted):
    async with booted("vm", "privileged: true, command: /sbin/init, environment: {container: docker}") as cell:
        await shell(cell, "until systemctl is-active -q basic.target; do sleep 1; done", timeout=900)
        await shell(cell, "systemd-run --unit job -p Restart=always -p MemoryMax=64M sh -c 'echo up; exec sleep 700'")
        assert await restarts_its_job(cell)
        assert await shell(cell, "cat /proc/1/comm /sys/fs/cgroup/system.slice/job.service/memory.max") == (
            f"systemd\n{64 << 20}"
        )
        await shell(cell, "until journalctl -u job -o cat | grep -qx up; do sleep 1; done")
        with pytest.raises(stockade.CommandTimeoutError):
            await shell(cell, "sleep 701", timeout=2)
        assert await shell(cell, "systemctl is-active job; pgrep -fxc 'sleep 701' || true") == "active\n0"


async def test_a_privileged_service_runs_docker_under_vm(booted):
    # As the docker:dind image does: a group that holds processes cannot hand its controllers on.
    start = """cd /sys/fs/cgroup; mkdir init; xargs -rn1 <cgroup.procs >init/cgroup.procs;
      sed 's/[a-z_]*/+&/g' <cgroup.controllers >cgroup.subtree_control; mount --make-rshared /; cd; """
    async with booted(
        "vm", f'privileged: true, volumes: [/var/lib/docker], command: [sh, -c, "{start}{DOCKERD}"]'
    ) as cell:
        assert (await shell(cell, USE_DOCKER, timeout=1200)).split() == DOCKER_SAYS


async def test_the_guest_itself_runs_docker(guest, spare_home):
    with running_warden(spare_home):
        await anyio.to_thread.run_sync(
            ask_now, BuildGuest(packages=["busybox-static", "curl", "docker-cli", "docker.io"])
        )
        async with open_cell(policy(budgets=ROOMY)) as cell:
            await in_guest(cell, f"setsid sh -c '{DOCKERD} --data-root /srv/docker' >/var/log/docker.log 2>&1 &")
            assert (await in_guest(cell, USE_DOCKER, timeout=1200)).split() == DOCKER_SAYS
            assert await shell(cell, "echo still here") == "still here"
