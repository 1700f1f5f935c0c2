"""Inspect's checkpoints: a sample that was cut short goes on in a fresh cell, with its files and its conversation."""

import shutil
import subprocess
import tarfile

import anyio
import pytest
from inspect_ai.util._restic import resolver

from stockade.harness.checkpoints import is_read_with
from stockade.inputs.mirror.debian import fetch_debs
from tests.tasks.evaluating import THE_AGENTS_OWN, evaluate, inspect, solved


@pytest.fixture(scope="module")
def debians_restic(home, tmp_path_factory):
    """From the release of the default image. Debian 12's is too old for Inspect."""
    kept = home.path.with_name(f"{home.path.name}-restic")
    if not kept.exists():
        folder = tmp_path_factory.mktemp("restic")
        [package] = anyio.run(lambda: fetch_debs(["restic"], [], [], folder, dependencies=False))
        subprocess.run(["dpkg-deb", "--extract", package, folder / "files"], check=True)
        shutil.copy(folder / "files/usr/bin/restic", kept)
    return kept


@pytest.fixture
def restic(debians_restic, tmp_path, monkeypatch):
    """It lies where Inspect keeps the one that it would download."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    cached = resolver.cache_path(resolver._current_platform())
    assert cached.is_relative_to(tmp_path)
    cached.symlink_to(debians_restic)


def test_eval_retry_resumes_in_a_fresh_cell_under_the_first_policy(restic, tmp_path):
    turns, policy = tmp_path / "turns", {"isolation": "gvisor", "canaries": ["/srv/key"]}
    first = evaluate(tmp_path, "checkpointed", f"-Toutage={turns}", "-Tarchive=true", policy=policy)
    assert first.status == "error" and "provider is down" in first.error.message, first.error.traceback
    before, after = first.samples[0].metadata["stockade"], solved(inspect(tmp_path, "eval-retry", first.location))
    assert turns.read_text() == "0112"  # the first turn was not played again
    assert after["cell"] != before["cell"] and after["policy_digest"] == before["policy_digest"]
    assert after["used"]["tool_calls"] == 3
    assert not before["signals"] and after["signals"] == THE_AGENTS_OWN


@pytest.mark.slow
@pytest.mark.parametrize(("isolation", "archive"), [("gvisor", False), ("container", False), ("container", True)])
def test_retry_on_error_resumes(restic, tmp_path, isolation, archive):
    if not archive and not hasattr(tarfile, "data_filter"):
        pytest.skip("Inspect's restic snapshots need Python 3.11.4")
    turns = tmp_path / "turns"
    arguments = [f"-Toutage={turns}", f"-Tarchive={archive}", "--retry-on-error=1"]
    account = solved(evaluate(tmp_path, "checkpointed", *arguments, policy={"isolation": isolation}))
    assert turns.read_text() == "0112" and account["signals"] == THE_AGENTS_OWN


def test_a_checkpoint_that_would_read_a_canary_is_refused(restic, tmp_path):
    log = evaluate(tmp_path, "checkpointed", policy={"isolation": "container", "canaries": ["/root/.aws/credentials"]})
    assert log.status == "error", log.samples[0].metadata["stockade"]["signals"]
    assert "save /root in service `default`, so they would read /root/.aws/credentials" in log.error.message
    assert not log.samples[0].scores


@pytest.mark.parametrize(
    ("folder", "watched", "is_read"),
    [
        ("/root", "/root/.aws/credentials", True),
        ("/home/agent/", "/home/*/answers", True),
        ("/opt/grader/work", "/opt/grader", True),
        ("/root", "/rooted/key", False),
        ("/root/work", "/root/.aws/credentials", False),
        ("/root", "/root/.cache/token", False),
    ],
)
def test_what_a_checkpoint_reads(folder, watched, is_read):
    assert is_read_with(folder, watched) == is_read
