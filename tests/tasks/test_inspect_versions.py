"""Both ends of the range of Inspect that Stockade states, on the tests that lean on its private names."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from stockade.harness import adapter
from tests.tasks.evaluating import installed_apart

TESTS = (
    "tests/core/test_adapter.py",
    "tests/core/test_task_config.py",
    "tests/watch/test_inspect.py",
    "tests/monitor/test_run.py::test_a_tasks_own_approvers_still_have_their_say",
    "tests/plan/test_resume.py::test_only_the_unfinished_sample_runs_again_and_what_it_did_before_still_counts",
    "tests/tasks/test_checkpoints.py::test_eval_retry_resumes_in_a_fresh_cell_under_the_first_policy",
    "tests/tasks/test_bridge.py",
)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("version", [adapter.OLDEST_TESTED, adapter.NEWEST_TESTED])
def test_an_end_of_the_range(version):
    path = [str(installed_apart(f"inspect-ai=={version}")), *filter(None, [os.environ.get("PYTHONPATH")])]
    # The worker's name gives the inner run a home and a warden of its own.
    environment = os.environ | {"PYTHONPATH": ":".join(path), "PYTEST_XDIST_WORKER": "inspect-versions"}

    def python(*arguments):
        command, root = [sys.executable, *arguments], Path(__file__).parents[2]
        return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)

    found = python("-c", "import inspect_ai; print(inspect_ai.__version__, inspect_ai.__file__)").stdout
    assert found.startswith(f"{version} {path[0]}/")
    done = python("-m", "pytest", "--quiet", "--tb=short", *TESTS)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
