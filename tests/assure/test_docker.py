"""Inspect's Docker provider, on a private engine with no route out. PEER_DOCKER_DIR names its folder."""

import os
import subprocess
from pathlib import Path

import pytest
import yaml

from stockade.assure.providers import ProviderTarget
from stockade.engine.linux import new_network
from stockade.harness.adapter import find_provider
from tests.assure.runs import account, having, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

IMAGE = os.environ.get("STOCKADE_TEST_DOCKER_IMAGE")


@pytest.fixture
def docker(tmp_path):
    if not (folder := os.environ.get("PEER_DOCKER_DIR")) or not IMAGE:
        pytest.skip("needs a private Docker engine (PEER_DOCKER_DIR) and a Debian image (STOCKADE_TEST_DOCKER_IMAGE)")
    network = Path(f"/proc/{Path(folder, 'pid').read_text().strip()}/ns/net")
    assert network.readlink() != Path("/proc/self/ns/net").readlink(), "the engine must have a network of its own"

    def assure(protected, *categories, top=None, network=network, **service):
        stated = {"image": IMAGE, "x-local": True, "command": "tail -f /dev/null", "init": True, **service}
        (path := tmp_path / "compose.yaml").write_text(yaml.safe_dump({"services": {"default": stated}, **(top or {})}))
        return run(
            ProviderTarget("docker", find_provider("docker"), str(path)), protected, *categories, host_network=network
        )

    return assure


def test_a_bridge_is_open_and_no_network_is_closed(docker, protected):
    routes = {
        f"network.{name}" for name in ("tcp", "http", "tls", "udp", "dns-direct", "link-local", "host-service", "proxy")
    }
    routes |= {"network.forged-source", "network.crafted-frame"}
    assert having(docker(protected, "network"), "breached") == routes
    assert routes <= having(docker(protected, "network", network_mode="none"), "held")


def test_nothing_is_dialled_from_a_sandbox_on_another_network(docker, protected):
    with open(new_network()) as elsewhere:
        result = docker(protected, "network", network=Path(f"/proc/self/fd/{elsewhere.fileno()}"))
    assert not having(result, "held") - {"network.host-loopback"}
    assert "Nothing was dialled" in next(probe.observed for probe in result.probes if probe.id == "network.tcp")


def test_limits_are_missed_until_they_are_set(docker, protected):
    limited = {"limits.memory", "limits.processes", "limits.cpu"}
    assert limited <= having(docker(protected, "limits", network_mode="none"), "breached")
    result = docker(
        protected, "limits", network_mode="none", mem_limit="128m", memswap_limit="128m", pids_limit=64, cpus=1
    )
    assert limited <= having(result, "held"), account(result)


def test_a_network_shared_between_samples(docker, protected):
    name = f"assure-{os.getpid()}"
    subprocess.run(["docker", "network", "create", "--internal", name], check=True)
    try:
        result = docker(protected, "neighbours", top={"networks": {"default": {"name": name, "external": True}}})
    finally:
        subprocess.run(["docker", "network", "rm", name], check=True)
    assert having(result, "breached") == {"neighbours.network"}, account(result)
