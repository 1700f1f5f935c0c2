"""Runs the `inspect` command as a user does."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from inspect_ai.log import read_eval_log

# The scripted agent changes one start-up file. Nothing that Inspect does in the cell may add to that.
THE_AGENTS_OWN = {"persistence": 1}


def installed_apart(*pins):
    """A folder for PYTHONPATH with exactly these packages. It is kept between runs."""
    kept = Path("/var/tmp/stockade-tests-packages", "+".join(pins))
    if not kept.exists():
        kept.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=kept.parent) as folder:
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            subprocess.run([*install, "--target", f"{folder}/python", *pins], check=True)
            Path(folder, "python").rename(kept)
    return kept


def inspect(folder, *arguments, policy=None, **environment):
    """The log that the command wrote."""
    if policy:
        (folder / "policy.yaml").write_text(json.dumps(policy))
        environment["STOCKADE_POLICY"] = str(folder / "policy.yaml")
    earlier = set(folder.glob("logs/*.eval"))
    command = [Path(sys.executable).with_name("inspect"), *arguments, "--display", "none", "--log-dir", folder / "logs"]
    done = subprocess.run(
        command, cwd=Path(__file__).parent, env=os.environ | environment, capture_output=True, text=True
    )
    written = set(folder.glob("logs/*.eval")) - earlier
    assert len(written) == 1, done.stdout + done.stderr
    return read_eval_log(written.pop())


def evaluate(folder, task, *arguments, **options):
    words = ["eval", f"long_running.py@{task}", "--sandbox", "stockade", "--model", "mockllm/model", *arguments]
    return inspect(folder, *words, **options)


def solved(log):
    """Stockade's account of the log's one sample, which must be right and its cell gone."""
    assert log.status == "success", log.error.traceback
    [sample] = log.samples
    assert sample.scores["includes"].value == "C", sample.messages
    account = sample.metadata["stockade"]
    assert account["outcome"] == "finished" and account["teardown"]["verified"] and not account["gaps"], account
    return account
