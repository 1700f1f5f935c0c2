"""The compose files that inspect-evals ships."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from stockade.errors import InputError
from stockade.inputs.compose import load
from stockade.spec.policy.policy import Policy

EVALS = Path(importlib.util.find_spec("inspect_evals").origin).parent
FILES = sorted(EVALS.rglob("*compose*.y*ml"))
CONSENTING = Policy.model_validate({"isolation": "vm", "microvm": {"permit": ["privileged", "capabilities"]}})
# Inspect's Docker provider could not start these as they lie either, or only with a GPU.
TRUE_REASONS = re.compile("no GPU|no service is the default|no Dockerfile|does not exist")


def refusal(path, policy):
    try:
        load(path, metadata=None, policy=policy)
    except InputError as error:
        return str(error)
    return None


def test_every_file_is_accepted_or_refused_for_a_true_reason():
    assert len(FILES) >= 144
    refused = {path: said for path in FILES if (said := refusal(path, Policy()))}
    for path, said in refused.items():
        if re.search("`runtime: runc`|`privileged: true`", said):
            said = refusal(path, CONSENTING)
        assert said is None or TRUE_REASONS.search(said), said
    assert len(refused) <= 13


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_each_file_means_what_docker_compose_makes_of_it(tmp_path):
    """Compose prints a file with its variables, short forms, other files and defaults all written out."""
    if not shutil.which("docker"):
        pytest.skip("needs the `docker compose` command, though no engine")
    policy = CONSENTING.model_copy(update={"compose": CONSENTING.compose.model_copy(update={"paths": (str(EVALS),)})})
    bare = {key: os.environ[key] for key in ("PATH", "DOCKER_CONFIG") if key in os.environ}
    compared = 0
    for path in FILES:
        names = set(re.findall(r"SAMPLE_METADATA_(\w+)", path.read_text()))
        metadata = {name: "2" if "CPU" in name else "2g" for name in names}
        variables = {f"SAMPLE_METADATA_{name}": value for name, value in metadata.items()}
        command = ["docker", "compose", "--file", path, "--project-name", "p", "config"]
        done = subprocess.run(command, env=bare | variables, capture_output=True, text=True)
        try:
            ours = load(path, metadata=metadata, policy=policy)
        except InputError as error:
            assert done.returncode or TRUE_REASONS.search(str(error)) or "not a folder" in str(error), error
            continue
        assert not done.returncode, done.stderr
        (tmp_path / "compose.yaml").write_text(done.stdout)
        theirs = load(tmp_path / "compose.yaml", metadata={}, policy=policy)
        assert meaning(ours) == meaning(theirs), path
        compared += 1
    print(f"{compared} of {len(FILES)} files compared")
    assert compared >= 130


def meaning(project):
    """Compose sorts what it prints, and the order of services and networks decides only their addresses."""
    services = {each.name: json.loads(each.model_dump_json()) for each in project.spec.services}
    for service in services.values():
        service["networks"].sort(key=str)
    return project.spec.services[0].name, services, project.spec.networks, project.copies, project.builds
