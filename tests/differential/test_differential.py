"""Random sequences of ordinary operations give the same results in every isolation as under Docker.

The slow test asks PEER_DOCKER_DIR's engine. STOCKADE_TEST_SEED picks other sequences.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

import stockade
from stockade.tools.installed import installed_tools
from tests.core.cells import MICROVMS, policy_for
from tests.differential.known import EVERYWHERE, HUNG_UP, UNDER_GVISOR

pytestmark = pytest.mark.anyio

SCRIPT = Path(__file__).with_name("operations.py").read_text()
COMPOSE = """
services: {default: {image: stockade/default, command: sleep infinity, network_mode: none, volumes: ["data:/volume"]}}
volumes: {data: {}}
"""
HASTY_S, PATIENT_S = 0.002, 0.1


def command(pause, seeds):
    return ["sh", "-c", 'chmod 755 /volume && exec python3 - "$@"', "sh", str(pause), *map(str, seeds)]


def in_cell(isolation, folder):
    (folder / "compose.yaml").write_text(COMPOSE)

    async def run(pause, seeds):
        async with (
            stockade.open_run(policy_for(isolation)) as run,
            run.cell(compose_file=folder / "compose.yaml") as cell,
        ):
            done = await cell.exec(command(pause, seeds), input=SCRIPT.encode(), timeout=1500)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    return run


async def differences(reference, candidate, seeds, explained):
    """Each sequence's first, since all that follows it may differ for that reason alone."""
    found = {}
    for pause in (HASTY_S, PATIENT_S):  # only a socket's step can be too early, so only those are tried again
        runs = [map(json.loads, (await side(pause, seeds)).splitlines()) for side in (reference, candidate)]
        for seed, wanted, got in zip(seeds, *runs, strict=True):
            found.pop(seed, None)
            if step := next((index for index, line in enumerate(wanted) if line != got[index]), None):
                since = "\n".join(wanted[:step]).rpartition("connect anew")[2]
                when = HUNG_UP if re.search(r"^(shutdown|close) .*\) -> None", since, re.MULTILINE) else ""
                found[seed] = (f"{wanted[step]} but {got[step].partition(' -> ')[2]}{when}", wanted[:step])
        if not (
            seeds := [
                seed for seed, (line, _) in found.items() if re.search(r"\((INET|UNIX) ", line) and not explained(line)
            ]
        ):
            break
    return found


async def unexplained(reference, isolation, folder, seeds):
    known = EVERYWHERE | (UNDER_GVISOR if isolation in ("gvisor", "nested") else {})

    def explained(difference):
        return any(re.fullmatch(rule, difference) for rule in known.values())

    found = await differences(reference, in_cell(isolation, folder), seeds, explained)
    print(f"{isolation}: {len(found)} of {len(seeds)} sequences met a difference")
    left = [seed for seed, (difference, _) in found.items() if not explained(difference)]
    for seed in left:
        print(f"Seed {seed}: {found[seed][0]}, after", *found[seed][1], sep="\n    ")
    return left


async def test_gvisor_differs_from_linux_only_as_the_manual_says(home, tmp_path):
    assert await unexplained(in_cell("container", tmp_path), "gvisor", tmp_path, range(20)) == []


def test_the_manual_lists_each_known_difference():
    page = " ".join((Path(__file__).parents[2] / "docs/tasks.md").read_text().split())
    assert [sentence for sentence in EVERYWHERE | UNDER_GVISOR if sentence not in page] == []


@pytest.fixture(scope="module")
async def docker(home):
    """Runs the sequences under Docker, on the very files of the default image."""
    if not os.environ.get("PEER_DOCKER_DIR"):
        pytest.skip("needs a private Docker engine (PEER_DOCKER_DIR and DOCKER_HOST)")
    with installed_tools().tree.image_archive.open("rb") as archive:
        made = subprocess.run(["docker", "import", "-"], stdin=archive, capture_output=True, text=True, check=True)

    async def run(pause, seeds):
        argv = ["docker", "run", "--rm", "-i", "--network=none", "--volume=/volume", made.stdout.strip()]
        return subprocess.run([*argv, *command(pause, seeds)], input=SCRIPT.encode(), stdout=-1, check=True).stdout

    yield run
    subprocess.run(["docker", "rmi", made.stdout.strip()], capture_output=True, check=True)


@pytest.mark.slow
@pytest.mark.timeout(3000)
@pytest.mark.parametrize("isolation", ["container", "gvisor", *MICROVMS])
async def test_each_isolation_differs_from_docker_only_as_the_manual_says(guest, docker, isolation, tmp_path):
    first = 1000 * int(os.environ.get("STOCKADE_TEST_SEED", "0"))
    seeds = range(first, first + (60 if isolation in MICROVMS else 600))
    assert await unexplained(docker, isolation, tmp_path, seeds) == []
