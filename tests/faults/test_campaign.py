"""However Stockade's processes are struck, an `eval-set` with retries ends with the model's own scores."""

import itertools
import json
import os
import random
from collections import Counter

import pytest

from stockade.programme.plans.verdict import judge
from tests.core.leftovers import leftovers
from tests.faults.campaign import KINDS, Campaign, Fault, due_score, every_fault, harmless_faults, microvm_faults
from tests.faults.strikes import wardens_ended
from tests.measure.made import stockade
from tests.wardens import wait_until


def scores(log):
    return {sample.id: (sample.error, sample.scores["answer"].value) for sample in log.samples}


def survive(campaign, faults, folder, monkeypatch, **options):
    with wardens_ended(campaign.home):
        log = campaign.run(folder, monkeypatch, **options)
        wait_until(lambda: not leftovers(campaign.home), what="a clean host")
    assert campaign.wrong == []
    assert scores(log) == {name: (None, due_score(name)) for name in campaign.ids}
    assert Counter(campaign.struck) == Counter(faults)

    verdict = judge(log)
    assert {each.sample: each.passed for each in verdict.samples} == {
        name: bool(value) for name, (_, value) in scores(log).items()
    }
    assert not verdict.has_finding and {run.state for run in verdict.evidence} <= {"whole", "unsealed"}
    [result] = json.loads(stockade("report", log.location, "--json").out)["results"]
    assert (result["observed"]["solved"], result["observed"]["unknown"]) == (
        sum(each.passed for each in verdict.samples),
        0,
    )
    assert Counter((each["task"], each["what"]) for each in result["mishaps"]) == Counter(
        (sample.sample, each.what) for sample in verdict.samples for each in sample.mishaps
    )
    return log, verdict


def test_a_few_faults_change_no_score(spare_home, tmp_path, monkeypatch):
    faults = [
        Fault("thinking", "warden", kind="fails"),
        Fault("in a command", "dialler", 0.02, "fetches"),
        Fault("before scoring", "gofer", kind="writes"),
        Fault("closing", "victim's sandbox", kind="attacks"),
    ]
    _, verdict = survive(Campaign(spare_home, len(KINDS), faults), faults, tmp_path / "struck", monkeypatch)
    # With no retry in place, each fault fails the task, and its next try has a log of its own.
    for sample in verdict.samples:
        if not sample.sample.startswith("wrecks"):
            assert [each.retried for each in sample.mishaps if each.by == "fault"], sample.sample
    assert sorted(run.state for run in verdict.evidence)[0] == "unsealed"


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_200_faults_change_no_score(guest, spare_home, tmp_path, monkeypatch):
    seed, samples = int(os.environ.get("STOCKADE_TEST_SEED", "1")), 20
    faults = microvm_faults(chance := random.Random(seed)) + harmless_faults(chance)
    faults += itertools.islice(every_fault(chance), 200 - len(faults))
    calm, _ = survive(Campaign(spare_home, samples, microvm=True), [], tmp_path / "calm", monkeypatch)
    assert not any(sample.error_retries for sample in calm.samples)
    # Most samples meet more faults than they may retry in place, so the task is retried too.
    campaign = Campaign(spare_home, samples, faults, seed, microvm=True)
    log, verdict = survive(campaign, faults, tmp_path / "struck", monkeypatch, retry_on_error=4)
    assert scores(log) == scores(calm)
    assert log.results.scores[0].metrics == calm.results.scores[0].metrics
    print("Victims:", Counter(fault.victim for fault in faults))
    print("Stages:", Counter(fault.stage for fault in faults))
    print("Recorded:", Counter(each.by for sample in verdict.samples for each in sample.mishaps))
    print("Runs:", Counter(run.state for run in verdict.evidence), "Scores:", Counter(scores(log).values()))
