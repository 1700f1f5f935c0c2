"""A plan's cells run under its policy: Inspect's own retry is refused, and the verdict finds one that got through."""

import json
import shutil
from pathlib import Path

import pytest
from inspect_ai import eval_retry
from inspect_ai.log import read_eval_log

from stockade.harness.evaluation import briefed
from stockade.programme.plans.policy_held import POLICY_KEY
from stockade.programme.plans.verdict import judge
from stockade.spec.plan.plan import PLAN_KEY
from stockade.spec.policy.policy import Policy
from tests.plan.plans import stockade, write_plan

CLAIM = "Every cell ran under the plan's policy"


def held(log):
    return next(each for each in judge(read_eval_log(log)).assumptions if each.claim == CLAIM)


@pytest.fixture(scope="module")
def finished(home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy")
    shutil.copy(Path(__file__).parents[1] / "tasks/unreliable.py", folder)
    evaluation = {"task": "unreliable.py", "model": "mockllm/model"}
    policy = {"isolation": "container", "canaries": ["/srv/key"]}
    write_plan(folder, evaluation, {"policy": policy, "monitoring": [], "stop_on": []})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        done = stockade(folder, "run", "plan.yaml", "--json")
        assert done.stdout, done.stderr
        yield json.loads(done.stdout)["log"]


def cut_short(location):
    log = read_eval_log(location)
    log.status, log.samples = "cancelled", log.samples[:1]
    return log


def test_inspect_may_not_retry_a_plans_log(finished):
    assert held(finished).held
    [log] = eval_retry(cut_short(finished), display="none")
    assert log.status == "error" and "`stockade run` command again" in log.error.message


@pytest.mark.parametrize(("for_the_plan", "said"), [(False, "was not started for this plan"), (True, "had the policy")])
def test_the_verdict_finds_a_cell_that_ran_under_another_policy(finished, for_the_plan, said):
    """The first is what a retry under 0.1.0 left."""
    log = cut_short(finished)
    if not for_the_plan:
        del log.eval.metadata[POLICY_KEY]
    with briefed(Policy(isolation="container"), {"plan": log.eval.metadata[PLAN_KEY]} if for_the_plan else {}):
        [retried] = eval_retry(log, display="none")
    assumption = held(retried.location)
    assert assumption.violated and assumption.detail.count(said) == 1
