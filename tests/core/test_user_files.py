"""Files that a user names: none can hang a command, or swell in its memory."""

import os
import threading
from pathlib import Path

import pytest

from stockade.errors import InputError
from stockade.inputs.images.tools import read_file
from stockade.spec import files
from stockade.spec.plan.loading import load_policy
from tests.compose.projects import project
from tests.measure.made import stockade

LONG = "x" * 900_000


@pytest.fixture
def fifo(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PIPE_PATIENCE_S", 0.05)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path / "home"))
    os.mkdir("run")
    for name in ("pipe.yaml", "Dockerfile", "run/events.jsonl"):
        os.mkfifo(name)
    (tmp_path / "compose.yaml").write_text("include: [pipe.yaml]")
    (tmp_path / "policy.yaml").write_text(
        "egress: {allow: [{to: 'a.example.test:443', ca_file: pipe.yaml}]}",
    )


@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    "command",
    [
        "check pipe.yaml",
        "check Dockerfile",
        "check compose.yaml",
        "check policy.yaml",
        "run pipe.yaml",
        "evidence show run",
        "evidence verify run --key pipe.yaml",
        "guest add-kernel mine pipe.yaml",
        "mirror stock ours --from pipe.yaml",
    ],
)
def test_a_pipe_that_nothing_writes_to_is_refused(fifo, command):
    done = stockade(*command.split())
    assert done.status == 2 and any(name in done.err for name in ("pipe.yaml", "Dockerfile", "events.jsonl")), done


def test_a_pipe_with_a_writer_is_read_but_never_taken_for_an_empty_policy(tmp_path):
    os.mkfifo(named := tmp_path / "policy.yaml")
    threading.Thread(target=named.write_text, args=("isolation: nested",), daemon=True).start()
    assert load_policy(named).isolation == "nested"

    reading, writing = os.pipe()  # as in `--policy <(command)`
    with open(reading):
        with open(writing, "w") as writer:
            writer.write("isolation: nested")
        assert load_policy(f"/dev/fd/{reading}").isolation == "nested"
        with pytest.raises(InputError, match="gave nothing"):
            load_policy(f"/dev/fd/{reading}")


@pytest.mark.timeout(120)
@pytest.mark.anyio
async def test_an_image_is_not_awaited_from_such_a_pipe(fifo):
    with pytest.raises(InputError, match="gave nothing"):
        await anext(read_file(Path("pipe.yaml")))


def services(count, keys):
    return "".join(f"  s{number}: {{image: debian, {keys}}}\n" for number in range(count))


SWELLING = {
    "aliases": lambda n: f"x-long: &a {LONG}\nservices:\n  default: {{image: debian, command: [{'*a, ' * n}]}}",
    "variables": lambda n: f"services:\n  default: {{image: debian, command: ['{'$SAMPLE_METADATA_A' * n}']}}",
    "extends": lambda n: (
        f"services:\n  default: {{image: debian, command: [{LONG}]}}\n" + services(n, "extends: default")
    ),
    "env_file": lambda n: f"services:\n  default: {{image: debian, env_file: [{'long.env, ' * n}]}}",
}


@pytest.mark.parametrize("way", SWELLING)
def test_a_compose_file_that_swells_is_refused(tmp_path, way):
    (tmp_path / "long.env").write_text(f"A={LONG}")
    assert project(tmp_path, SWELLING[way](2), metadata={"a": LONG}).spec.services
    # Aliases must be refused as the file is read. A later limit would refuse them too, but only after they had swelled.
    with pytest.raises(InputError, match="expands to more than" if way == "aliases" else r"compose\.yaml.*more than"):
        project(tmp_path, SWELLING[way](15), metadata={"a": LONG})
