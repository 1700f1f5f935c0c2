"""The same Dockerfile gives the same files, owners, modes, links, capabilities and settings as under Docker.

docker_results.json holds what Docker's BuildKit made of each case. The slow test asks a real Docker again, and with
RECORD_DOCKER_RESULTS=1 it rewrites that file. It needs PEER_DOCKER_DIR's engine, with buildx.
"""

import json
import os
import subprocess
from pathlib import Path

import anyio
import pytest

from stockade.inputs.images.pull import import_image
from tests.images.docker_meaning import SINCE_DOCKER_26, by_docker, by_stockade, tiny_tree
from tests.images.dockerfile_cases import CASES

RESULTS = Path(__file__).with_name("docker_results.json")


@pytest.fixture(scope="module")
def tiny(bare_home, tmp_path_factory):
    anyio.run(import_image, "tiny", tree := tiny_tree(tmp_path_factory.mktemp("tiny")))
    return tree


@pytest.mark.parametrize(
    ("case", "isolation"),
    [
        pytest.param(case, isolation, marks=[pytest.mark.slow] * (isolation == "container" and case != "files"))
        for case in CASES
        for isolation in ("gvisor", "container")
    ],
)
def test_a_dockerfile_gives_what_it_gave_under_docker(tiny, tmp_path, case, isolation, capsys):
    ours = by_stockade(case, tmp_path, tiny, isolation)
    dockers = json.loads(RESULTS.read_text())[case]
    if (case, isolation) == ("files", "gvisor"):
        del dockers["files"]["pipe"]  # gVisor keeps a named pipe in memory, so it ends with its step
        assert "makes a named pipe" in capsys.readouterr().err
    dockers["files"] |= SINCE_DOCKER_26.get(case, {})
    for part in dockers:
        assert ours[part] == dockers[part]


@pytest.mark.slow
def test_docker_still_gives_the_recorded_results(tiny, tmp_path):
    if not os.environ.get("PEER_DOCKER_DIR") or subprocess.run(["docker", "buildx", "version"]).returncode:
        pytest.skip("needs a private Docker engine (PEER_DOCKER_DIR) with buildx")
    results = by_docker(tmp_path, tiny)
    if os.environ.get("RECORD_DOCKER_RESULTS"):
        RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
    assert results == json.loads(RESULTS.read_text())
