"""Finding out why a sample failed, from a client that has nothing but `ssh`."""

import anyio

from stockade.client.cleanup import clean_up
from tests.core.cells import stockade_says
from tests.remote.evaluations import evaluate


def test_output_and_a_kept_disk_are_reached_over_the_wire(far, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    service = "{image: stockade/default, command: sh -c 'echo up; exec sleep 600'}"
    (tmp_path / "compose.yaml").write_text(f"services: {{default: {service}}}")
    [sample] = evaluate(tmp_path, names=["wrong"], sandbox_cleanup=False).samples
    cell = sample.metadata["stockade"]["cell"]
    assert stockade_says("logs", cell) == "default | up\n"
    assert stockade_says("shell", cell, "--", "cat", "/tmp/given") == "8"
    assert "1 kept" in anyio.run(clean_up, None)
    assert not (tmp_path / "state/no-home").exists()
