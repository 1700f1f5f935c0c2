"""The same Dockerfile gives the same files, owners, modes, links, capabilities and settings as under Docker.

docker_results.json holds what Docker 28.5 made of each case, with containerd's image store. The slow test asks a real
Docker again, and with RECORD_DOCKER_RESULTS=1 it rewrites that file. It needs PEER_DOCKER_DIR's engine, with buildx.
"""

import json
import os
import subprocess

import anyio
import pytest

from stockade.inputs.images.pull import import_image
from tests.images.docker_meaning import RESULTS, by_docker, by_stockade, known_differences, tiny_tree
from tests.images.dockerfile_cases import CASES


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
def test_a_dockerfile_gives_what_it_gave_under_docker(tiny, tmp_path, case, isolation):
    ours = by_stockade(case, tmp_path, tiny, isolation)
    dockers = json.loads(RESULTS.read_text())[case]
    for part in dockers:
        assert ours[part] == dockers[part]


@pytest.mark.slow
def test_docker_still_gives_the_recorded_results(tiny, tmp_path):
    if not os.environ.get("PEER_DOCKER_DIR") or subprocess.run(["docker", "buildx", "version"]).returncode:
        pytest.skip("needs a private Docker engine (PEER_DOCKER_DIR) with buildx")
    results = by_docker(tmp_path, tiny)
    if os.environ.get("RECORD_DOCKER_RESULTS"):
        RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
    recorded = json.loads(RESULTS.read_text())
    for case, files in known_differences().items():
        recorded[case]["files"] |= files
    assert results == recorded
